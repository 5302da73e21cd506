/* Staging: putting a call's values into the stores before their rows' slots are claimed.
 *
 * All that can refuse a row comes before anything is evicted for it. Its scratch memory is had when
 * the call begins, and it is compressed whole, so that its size is known. */
#pragma once

#include "python/py_form.h"
#include "python/py_store.h"
#include "queue/turn.h"

/* Why staging stopped. All zeros: it did not. */
struct shortage {
    struct store *store;
    u64 size, missing, row_bytes; /* the store's bytes; those that found no room; the row's */
};

/* One call's. */
struct staging {
    Ring *ring;
    char *scratch;
    size_t scratch_bytes;
    u64 largest[STORES];         /* no row of the call takes more */
    u64 replaced[STORES];        /* by an update: the old values stay until the new ones are in */
    const struct values *values; /* of the row that lies packed in the scratch, or NULL */
    size_t row;
    u64 row_bytes[STORES];
    struct turn turn; /* in a queue */
    alignas(16) char small[16 << 10];
};

void staging_begin(struct staging *staging, Ring *self);
void staging_expect(struct staging *staging, const struct values *values, size_t rows);
bool staging_allocate(struct staging *staging); /* after all are expected; or an error is set */
void staging_end(struct staging *staging);

/* Whether no row up to the `largest` could be refused for its size. */
bool staging_is_sure(const struct staging *staging, struct shortage *shortage);
/* Raises `largest` to these rows' sizes once they are compressed, where their raw ones are not sure
 * to fit. */
void staging_measure(struct staging *staging, const struct values *values, size_t rows);

size_t most_staged_rows(const Ring *self);
/* Copies or compresses up to n rows from `first` on into the stores, within a job. Returns how
 * many. To make room for the first, it may evict any row but `spared`. */
size_t stage_rows(struct staging *staging, const struct values *values, size_t first, size_t n,
                  struct reference *staged, i64 spared, struct shortage *shortage);
PyObject *shortage_as_object(Ring *self, struct shortage shortage); /* or NULL, with an error */
