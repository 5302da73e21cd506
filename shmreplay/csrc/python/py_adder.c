#include "python/py_adder.h"

#include "python/py_arrays.h"
#include "python/py_ring.h"
#include "python/write_rows.h"

typedef struct {
    PyObject_HEAD
    Ring *ring;
    Form *form; /* NULL: every call goes to Python */
} Adder;

static bool take_real(PyObject *value, double *real) {
    struct numbers numbers;
    if (!numbers_of(value, &numbers)) return false;
    bool scalar = !numbers.ndim && cast(real, F64, numbers.data, numbers.type, 1);
    Py_XDECREF(numbers.owner);
    return scalar;
}

static bool take_option(const struct ring *ring, PyObject *name, PyObject *value, struct job *job,
                        u32 *leaf_value) {
    bool is_priority = !PyUnicode_CompareWithASCIIString(name, "priority");
    if (!is_priority && PyUnicode_CompareWithASCIIString(name, "timeout")) return false;
    if (value == Py_None) return true;
    double real;
    if (!take_real(value, &real)) return false;
    if (!is_priority) return real >= 0;
    job->rows.values = leaf_value;
    return ring->tree.leaves && priority_value(ring, real, leaf_value);
}

/* The new row's id, or -1 if the call needs Python: to convert, to wait, or to raise. */
static i64 try_add(Ring *ring, const Form *form, PyObject *const *args, Py_ssize_t nargs,
                   PyObject *keywords) {
    PyObject *arguments[PyTuple_GET_SIZE(form->names)];
    struct job job = {0};
    u32 leaf_value;
    if (!form_place_positional(form, arguments, args, nargs)) return -1;
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        PyObject *name = PyTuple_GET_ITEM(keywords, i), *value = args[nargs + i];
        bool last_are_options = nargs + i >= PyTuple_GET_SIZE(form->names);
        if (last_are_options && take_option(&ring->ring, name, value, &job, &leaf_value)) continue;
        if (!form_place(form, arguments, name, value, nargs + i) &&
            !take_option(&ring->ring, name, value, &job, &leaf_value))
            return -1;
    }
    struct values values;
    struct source sources[form->columns];
    if (!values_take(&values, form, arguments, false, sources)) return -1;
    i64 id = -1;
    if (!may_write(&ring->base)) PyErr_Clear();
    else if (ring_may_add(&ring->ring, 1)) write_rows(ring, &values, &job, 1, &id);
    values_release(&values);
    return id;
}

static PyObject *adder_add(Adder *self, PyObject *const *args, Py_ssize_t nargs,
                           PyObject *keywords) {
    if (self->form && !look_around_now_and_then(&self->ring->base)) return NULL;
    i64 id = self->form ? try_add(self->ring, self->form, args, nargs, keywords) : -1;
    if (id >= 0) return PyLong_FromLongLong(id);
    PyObject *slow = PyObject_GetAttrString((PyObject *)self, "_add_slowly");
    PyObject *result = slow ? PyObject_Vectorcall(slow, args, (size_t)nargs, keywords) : NULL;
    Py_XDECREF(slow);
    return result;
}

static PyObject *adder_bind(Adder *self, PyObject *args) {
    PyObject *ring, *form;
    if (!PyArg_ParseTuple(args, "O!O", &RingType, &ring, &form) || !form_suits((Ring *)ring, form))
        return NULL;
    if (self->form || ((Ring *)ring)->ring.episodes)
        return PyErr_Format(PyExc_ValueError, "cannot bind to this ring");
    self->ring = (Ring *)Py_NewRef(ring);
    self->form = (Form *)Py_NewRef(form);
    Py_RETURN_NONE;
}

static void adder_dealloc(Adder *self) {
    Py_XDECREF(self->ring);
    Py_XDECREF(self->form);
    Py_TYPE(self)->tp_free(self);
}

PyDoc_STRVAR(add_doc,
             "add($self, /, *values, priority=None, timeout=None, **named)\n--\n\n"
             "Store one row, given by name or in schema order, and return its id.\n\n"
             "The values are copied. A refused call changes nothing. It waits only for a\n"
             "rate limiter, or while every slot is taken, and for at most `timeout` seconds.");

static PyMethodDef adder_methods[] = {
    {"add", (PyCFunction)(void (*)(void))adder_add, METH_FASTCALL | METH_KEYWORDS, add_doc},
    METHOD("_bind", adder_bind, METH_VARARGS),
    {0},
};

PyTypeObject AdderType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Adder",
    .tp_basicsize = sizeof(Adder),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)adder_dealloc,
    .tp_methods = adder_methods,
};

PyDoc_STRVAR(enqueue_doc,
             "add($self, /, *values, timeout=None, **named)\n--\n\n"
             "Append one row, given by name or in schema order, and return its id.\n\n"
             "The values are copied. While the queue is full this waits, for at most `timeout`\n"
             "seconds.");

static PyMethodDef queue_adder_methods[] = {
    {"add", (PyCFunction)(void (*)(void))adder_add, METH_FASTCALL | METH_KEYWORDS, enqueue_doc},
    {0},
};

/* The same call under a queue's signature. */
PyTypeObject QueueAdderType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.QueueAdder",
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_base = &AdderType,
    .tp_methods = queue_adder_methods,
};
