/* Undoing what a dead process left in a ring, and checking that nothing is left. */
#pragma once

#include "ring/ring.h"

u64 ring_mend(struct ring *ring, u32 number); /* see `mend` in struct seats */
/* For readers: the dead may have left the tree behind its leaves, or steps deferred. */
void ring_patrol_now_and_then(struct ring *ring);
/* For a ring that nobody is changing: the broken invariant, or NULL. `slot` is where, or -1. */
const char *ring_check(struct ring *ring, i64 *slot);
