/* The methods of Ring that move a heap's bytes. _ring/heap.py describes the protocol. */
#pragma once

#include "python/py_seats.h"

PyObject *py_heap_store(Ring *self, PyObject *args);
PyObject *py_heap_fetch(Ring *self, PyObject *args);
