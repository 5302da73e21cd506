/* What all of the Python binding shares. _core.pyi documents what it exports. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL shmreplay_numpy
#ifndef OWNS_NUMPY_API
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include "base/cast.h"

enum { MAX_DIMS = 20 };

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

/* A value seen as contiguous numbers. */
struct numbers {
    const char *data;
    enum type type;
    int ndim;
    const npy_intp *shape;
    PyObject *owner; /* a reference that keeps `data` alive, or NULL */
    union {
        i64 integer;
        double real;
    } scalar;
};

/* An OSError. It takes over `message`, which is NULL if making that failed. */
static inline void raise_cannot_map(PyObject *message) {
    PyObject *details = Py_BuildValue("iN", ENOMEM, message);
    if (details) PyErr_SetObject(PyExc_OSError, details);
    Py_XDECREF(details);
}
