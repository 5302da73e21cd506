/* A ring's stores, as the binding uses them: opening, mapping and growing them. */
#pragma once

#include "python/py_seats.h"

enum { MOST_STAGED = 1024 }; /* references */

bool stores_open(Ring *self, PyObject *places);
void stores_close(Ring *self);
/* Both are false with an error set. */
bool stores_are_whole(Ring *self); /* as far as they have been read */
bool stores_map_all(Ring *self);   /* which a change to them needs */
u64 stores_used(const Ring *self); /* bytes; a death may leave it a little off */

PyObject *py_load_lz4(PyObject *module, PyObject *args);
PyObject *py_store_heads_bytes(PyObject *module, PyObject *args);
PyObject *py_map_store(Ring *self, PyObject *args);
PyObject *py_grow(Ring *self, PyObject *args);
PyObject *py_make_do(Ring *self, PyObject *args);
PyObject *py_store_totals(Ring *self, PyObject *unused);
PyObject *py_stored_bytes(Ring *self, PyObject *args);
