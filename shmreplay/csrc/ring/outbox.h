/* An outbox is a ring whose rows are sent on to another, in the order of their ids.
 *
 * Its gate keeps writers off the rows that have not been stored there. So those cannot change, and
 * are copied without validation. Writers stop at `admitted` between calls, which keeps the backlog
 * short; only calls that are large, or many at once, meet the end of the room in their middle. */
#pragma once

#include "ring/ring.h"

/* A row on its way is its slot's bytes, but for the stamp and each reference. */
struct sent_row {
    u32 leaf_value, is_counted;
    i64 id;
};
struct sent_reference {
    u64 at : 63, lz4 : 1; /* where its bytes begin, among those of the rows' values */
    u32 length, bytes;    /* unpacked, and as they are stored */
};
static_assert(sizeof(struct sent_row) == sizeof(struct row) &&
                  sizeof(struct sent_reference) == sizeof(struct reference),
              "each takes the other's place");

/* The rows from one id up to another. */
struct parcel {
    i64 start, end;
    size_t rows, value_bytes;
};

static inline bool outbox_admits(const struct ring *ring) {
    return !ring->gate || load_relaxed(&ring->head->cursor) < load_relaxed(&ring->gate->admitted);
}

/* Brings `end` forward to the first id that may yet get a row, or to about so many bytes. */
void outbox_measure(const struct ring *ring, struct parcel *parcel, size_t most_bytes);
/* False if a store is damaged. */
bool outbox_copy(const struct ring *ring, struct parcel parcel, char *rows, char *values);
/* Sees to it that an id gets no row; or false if it has one, or is being written. Its writer may be
 * dead; one that is only slow takes another. Serial. */
bool outbox_give_up(struct ring *ring, i64 id);
