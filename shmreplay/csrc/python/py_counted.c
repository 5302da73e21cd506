/* Counted: a call that writes rows, and whose errors say how many it has stored.
 *
 * This is in C because Ctrl-C can land anywhere in Python code. One that has come by the call's end
 * is raised here, where the count is known, and not in the caller a moment later. */
#include "python/exports.h"

static _Thread_local size_t stored_rows;

void note_stored(size_t rows) { stored_rows = rows; }

PyObject *py_note_stored(PyObject *module, PyObject *rows) {
    note_stored(PyLong_AsSize_t(rows));
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *counted_result(PyObject *result, size_t rows) {
    if (result && !PyErr_CheckSignals()) return result;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *count = PyLong_FromSize_t(rows);
    if (!count || PyObject_SetAttrString(error, "stored", count)) PyErr_Clear();
    Py_XDECREF(count), Py_XDECREF(result);
    PyErr_Restore(type, error, traceback);
    return NULL;
}

PyObject *call_counted(PyObject *function, PyObject *const *args, size_t nargs,
                       PyObject *keywords) {
    stored_rows = 0;
    PyObject *result = PyObject_Vectorcall(function, args, nargs, keywords);
    return counted_result(result, stored_rows);
}

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *function, *attributes;
} Counted;

static PyObject *counted_call(PyObject *self, PyObject *const *args, size_t nargs,
                              PyObject *keywords) {
    return call_counted(((Counted *)self)->function, args, nargs, keywords);
}

static PyObject *counted_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *function;
    if (!PyArg_ParseTuple(args, "O", &function)) return NULL;
    Counted *self = (Counted *)type->tp_alloc(type, 0);
    if (self) self->call = counted_call, self->function = Py_NewRef(function);
    return (PyObject *)self;
}

static void counted_dealloc(Counted *self) {
    Py_XDECREF(self->function);
    Py_XDECREF(self->attributes);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject CountedType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Counted",
    .tp_basicsize = sizeof(Counted),
    .tp_flags = Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_dictoffset = offsetof(Counted, attributes),
    .tp_vectorcall_offset = offsetof(Counted, call),
    .tp_new = counted_new,
    .tp_dealloc = (destructor)counted_dealloc,
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = wrapper_bind,
    .tp_methods = wrapper_methods,
    .tp_getset = wrapper_attributes,
};
