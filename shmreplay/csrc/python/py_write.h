/* The methods of Ring that write rows. */
#pragma once

#include "python/py_seats.h"

PyObject *py_write_one(Ring *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *py_write_many(Ring *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *py_update(Ring *self, PyObject *args);
