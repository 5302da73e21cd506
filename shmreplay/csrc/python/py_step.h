#pragma once

#include "python/py_seats.h"

/* Gymnasium's ways to restart an environment. */
enum autoreset { NEXT_STEP, SAME_STEP, DISABLED };

PyObject *py_write_step(Ring *self, PyObject *const *args, Py_ssize_t nargs);
