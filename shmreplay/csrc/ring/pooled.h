/* A row's compressed fields, in a ring that has a pool. */
#pragma once

#include "ring/write.h"

/* A field's new bytes. With none, it keeps those that it has. */
struct piece {
    const char *data;
    u32 length;
};

/* Stores a piece for each of the pool's fields in a slot that we have claimed, and evicts the
 * oldest rows if blocks run out. False, with the row as it was, if no row can be evicted. Serial.
 */
bool pooled_store(struct ring *ring, u64 slot, const struct piece *pieces);

/* Copies a value out. False if its row has been rewritten since `reference` was read from it. */
bool pooled_fetch(const struct ring *ring, u32 field, struct reference reference, char *to);
