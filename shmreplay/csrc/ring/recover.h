/* Undoing what a dead process left in a ring. */
#pragma once

#include "ring/ring.h"

u64 ring_mend(struct ring *ring, u32 number); /* see `mend` in struct seats */
/* For readers: the dead may have left the tree behind its leaves, or steps deferred. */
void ring_patrol_now_and_then(struct ring *ring);
