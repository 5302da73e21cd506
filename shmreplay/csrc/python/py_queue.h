/* Queue: a ring whose slots are handed out, and read, in a queue's order. */
#pragma once

#include "python/binding.h"

extern PyTypeObject QueueType;
PyObject *py_order_bytes(PyObject *module, PyObject *args);
