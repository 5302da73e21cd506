/* Between Python's numbers and C's. */
#pragma once

#include "python/binding.h"

/* Python looks at the shape of anything larger before it copies it. */
enum { MOST_TO_COPY = 1 << 20 };

enum type type_of(PyArray_Descr *descr);
/* The numbers in a contiguous array of this type, and of *n elements unless *n is -1. */
void *array_data(PyObject *array, int numpy_type, npy_intp *n, bool writable);
PyObject *new_vector(npy_intp n, int numpy_type, void *data_pointer);
PyObject *vector_of(const i64 *items, size_t n); /* a copy */
bool parse_shape(PyObject *tuple, int *ndim, npy_intp *shape, size_t *count);

bool numbers_of(PyObject *value, struct numbers *numbers); /* false sets no error */
PyObject *py_cast(PyObject *module, PyObject *args);
