/* Mapping: memory that lives as long as any array over it. */
#include "python/py_seats.h"

#include "base/linux.h"

static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    int fd;
    Py_ssize_t size;
    u64 start = 0;
    if (!PyArg_ParseTuple(args, "in|K", &fd, &size, &start)) return NULL;
    if (size < 1) return PyErr_Format(PyExc_ValueError, "nothing to map");
    Mapping *self = (Mapping *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->size = (size_t)size;
    if ((self->base = memory_map(fd, start, self->size))) return (PyObject *)self;
    if (errno == ENOMEM)
        raise_cannot_map(PyUnicode_FromFormat(
            "this process cannot map %zd more bytes; raise the limit on address space (ulimit -v)",
            size));
    else PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(self);
    return NULL;
}

static void mapping_dealloc(Mapping *self) {
    if (self->base) memory_unmap(self->base, self->size);
    Py_TYPE(self)->tp_free(self);
}

static int mapping_get_buffer(Mapping *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->base, (Py_ssize_t)self->size, false,
                             flags);
}

static PyObject *mapping_use_huge_pages(Mapping *self, PyObject *unused) {
    PyThreadState *state = PyEval_SaveThread();
    memory_use_huge_pages(self->base, self->size);
    PyEval_RestoreThread(state);
    Py_RETURN_NONE;
}

static PyObject *mapping_expect_random(Mapping *self, PyObject *unused) {
    memory_expect_random(self->base, self->size);
    self->is_random = true;
    Py_RETURN_NONE;
}

static PyMethodDef mapping_methods[] = {
    METHOD("use_huge_pages", mapping_use_huge_pages, METH_NOARGS),
    METHOD("expect_random", mapping_expect_random, METH_NOARGS),
    {0},
};

PyTypeObject MappingType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Mapping",
    .tp_basicsize = sizeof(Mapping),
    .tp_new = mapping_new,
    .tp_dealloc = (destructor)mapping_dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = (getbufferproc)mapping_get_buffer},
    .tp_methods = mapping_methods,
};
