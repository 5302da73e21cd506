/* A ring's stores, as the binding uses them: staging values, and finding room for them. */
#pragma once

#include "python/py_form.h"
#include "python/py_seats.h"

enum { MOST_STAGED = 1024 }; /* references */

/* Why staging stopped. All zeros: it did not. */
struct shortage {
    struct store *store;
    u64 size, missing, row_bytes; /* the store's bytes; those that found no room; the row's */
    bool no_memory;
};

bool stores_open(Ring *self, PyObject *places);
void stores_close(Ring *self);
bool stores_catch_up(Ring *self);   /* with what others have added; or an error is set */
bool stores_are_mapped(Ring *self); /* as far as they have been needed; or an error is set */

size_t most_staged_rows(const Ring *self);
/* Copies or compresses up to n rows from `first` on into the stores, within a job. Returns how
 * many. To make room for the first, it may evict any row but `spared`. */
size_t stage_rows(Ring *self, const struct values *values, size_t first, size_t n,
                  struct reference *staged, i64 spared, struct shortage *shortage);
PyObject *shortage_as_object(Ring *self, struct shortage shortage); /* or NULL, with an error */

PyObject *py_load_lz4(PyObject *module, PyObject *args);
PyObject *py_store_heads_bytes(PyObject *module, PyObject *args);
PyObject *py_grow(Ring *self, PyObject *args);
PyObject *py_make_do(Ring *self, PyObject *args);
PyObject *py_store_totals(Ring *self, PyObject *unused);
PyObject *py_stored_bytes(Ring *self, PyObject *args);
