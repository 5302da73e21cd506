/* A row's values that lie in the stores. */
#pragma once

#include "ring/ring.h"

/* Values are staged before the claim: a reference for each of the ring's stored fields, to a chain
 * under our seat's mark. Its version is STAGED, or 0 for a field that is not given. */
enum { STAGED = 1 };

/* These need the slot. A new row also gives up the fields that are not given. */
void stored_adopt(struct ring *ring, u64 slot, struct reference *staged);
void stored_free(struct ring *ring, u64 slot);
void stored_discard(struct ring *ring, struct reference *staged, size_t rows); /* unless adopted */

/* No less than the room that a slot's values take in this store, with the holes beside them. */
u64 stored_room(const struct ring *ring, u64 slot, const struct store *store);

/* For recovery: first each slot that the seat was writing, whose chains may be half freed. */
void stored_forget(struct ring *ring, u64 slot);
void stored_mend(struct ring *ring, struct seat *seat);

const char *stored_check(struct ring *ring, i64 *slot); /* the broken invariant, or NULL */
