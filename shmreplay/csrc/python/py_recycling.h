/* Keeps the memory of large batches that were dropped, for the next ones. */
#pragma once

#include "python/binding.h"

enum { WORTH_RECYCLING = 32 << 10 }; /* bytes */

/* NumPy's arrays come from recycled memory between these two calls. The first returns what the
 * second needs, or NULL with an error set. */
PyObject *recycling_begin(void);
bool recycling_end(PyObject *previous);
