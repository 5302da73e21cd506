/* The methods of Ring that read rows: at random, and by id. */
#pragma once

#include "python/py_seats.h"

PyObject *py_sample(Ring *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *py_refill(Ring *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *py_read(Ring *self, PyObject *args);
PyObject *py_newest(Ring *self, PyObject *args);
PyObject *py_fetch(Ring *self, PyObject *args);
