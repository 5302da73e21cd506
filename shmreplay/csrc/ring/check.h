/* Verifying a ring that nobody is changing. */
#pragma once

#include "ring/ring.h"

/* The broken invariant, or NULL. `slot` is where, or -1. */
const char *ring_check(struct ring *ring, i64 *slot);
