/* Holding back Python's signal handlers during a call. _shm/interrupts.py says why. */
#pragma once

#include "python/binding.h"

extern PyTypeObject ShieldedType;

PyObject *py_set_main_thread(PyObject *module, PyObject *ident);
PyObject *py_safe_point(PyObject *module, PyObject *unused);
