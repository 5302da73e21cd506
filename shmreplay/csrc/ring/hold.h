/* Keeping rows still. All serial. */
#pragma once

#include "ring/ring.h"

/* n slots, each `step` beyond the one before. */
struct grid {
    u64 first, step, n;
};

bool slot_hold(struct ring *ring, u64 slot, u64 stamp); /* if it is READY, and that is its stamp */
void slot_release(struct ring *ring, u64 slot);

/* The slots that no grid of the chosen block has: `before` from `start` on, and the rest after it.
 */
struct leftover {
    u64 start, before, slots;
    u64 taken; /* of them, in place of some of this grid's; then it must be copied */
};

/* Evenly spaced rows, among which every stored one is equally likely. False: no spacing suits. */
bool spread_choose(const struct ring *ring, struct grid *grid, struct leftover *leftover,
                   u64 *random);
void spread_slots(struct grid grid, struct leftover leftover, i64 *slots, u64 *random);
/* Holds the grid if it is `chosen`, or else finds `grid->n` neighbours. All, or nothing. */
bool ring_hold(struct ring *ring, struct grid *grid, bool chosen, u64 *random);
void ring_release(struct ring *ring, struct grid grid);
