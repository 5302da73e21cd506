/* Keeping a run of rows still. Both serial. */
#pragma once

#include "ring/ring.h"

i64 ring_hold(struct ring *ring, u64 n, u64 *random); /* the first slot, or -1; see ring_release */
void ring_release(struct ring *ring, u64 first_slot, u64 n);
