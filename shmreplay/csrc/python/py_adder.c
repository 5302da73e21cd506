/* Adder: the base of ReplayBuffer and SharedQueue that makes `add` one call into C. */
#include "python/exports.h"

#include "python/py_arrays.h"
#include "python/write_rows.h"

typedef struct {
    PyObject_HEAD
    Ring *ring;
    Form *form;
} Adder;

static bool take_real(PyObject *value, double *real) {
    struct numbers numbers;
    if (!numbers_of(value, &numbers)) return false;
    bool scalar = !numbers.ndim && cast(real, F64, numbers.data, numbers.type, 1);
    Py_XDECREF(numbers.owner);
    return scalar;
}

static bool take_option(PyObject *name, PyObject *value, struct write *write, u32 *leaf_value) {
    const struct ring *ring = &write->ring->ring;
    bool is_priority = !PyUnicode_CompareWithASCIIString(name, "priority");
    if (!is_priority && PyUnicode_CompareWithASCIIString(name, "timeout")) return false;
    if (value == Py_None) return true;
    double real;
    if (!take_real(value, &real)) return false;
    if (!is_priority) return write->timeout = value, real >= 0;
    write->passes->rows.values = leaf_value;
    return ring->tree.leaves && priority_value(ring, real, leaf_value);
}

/* The new row's id, or None if the arguments are unusual. */
static PyObject *try_add(Ring *ring, const Form *form, PyObject *const *args, Py_ssize_t nargs,
                         PyObject *keywords) {
    PyObject *arguments[PyTuple_GET_SIZE(form->names)];
    struct values values;
    i64 id;
    u32 leaf_value;
    struct pass pass = {&values, .n = 1, .ids = &id};
    struct write write = write_of(ring, Py_None, 1, &pass);
    if (!form_place_positional(form, arguments, args, nargs)) return unusual();
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        PyObject *name = PyTuple_GET_ITEM(keywords, i), *value = args[nargs + i];
        bool last_are_options = nargs + i >= PyTuple_GET_SIZE(form->names);
        if (last_are_options && take_option(name, value, &write, &leaf_value)) continue;
        if (!form_place(form, arguments, name, value, nargs + i) &&
            !take_option(name, value, &write, &leaf_value))
            return unusual();
    }
    struct source sources[form->columns];
    if (!values_take(&values, form, arguments, false, sources)) return unusual();
    bool written = write_all(write);
    values_release(&values);
    return counted_result(written ? PyLong_FromLongLong(id) : NULL, pass.done);
}

static PyObject *adder_add(Adder *self, PyObject *const *args, Py_ssize_t nargs,
                           PyObject *keywords) {
    if (!self->form) return PyErr_Format(PyExc_TypeError, "this is no open buffer");
    if (!warn_if_unlinked_now_and_then(&self->ring->base)) return counted_result(NULL, 0);
    PyObject *result = try_add(self->ring, self->form, args, nargs, keywords);
    if (result != Py_None) return result;
    Py_SETREF(result, PyObject_GetAttrString((PyObject *)self, "_add_unusual"));
    if (result) Py_SETREF(result, call_counted(result, args, (size_t)nargs, keywords));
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
             "rate limiter, or while all room is taken, and for at most `timeout` seconds.");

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
