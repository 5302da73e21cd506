/* Reading a CPU tensor where it lies. */
#pragma once

#include "python/binding.h"

bool numbers_of_tensor(PyObject *value, struct numbers *numbers); /* false sets no error */
PyObject *py_bytes_of(PyObject *module, PyObject *value);
