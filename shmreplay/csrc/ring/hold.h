/* Keeping rows still. All serial. */
#pragma once

#include "ring/ring.h"

/* n slots, each `step` beyond the one before. */
struct grid {
    u64 first, step, n;
};

bool slot_hold(struct ring *ring, u64 slot, u64 stamp); /* if it is READY, and that is its stamp */
void slot_release(struct ring *ring, u64 slot);

/* Evenly spaced rows, among which every stored one is about equally likely. False: none is fair. */
bool spread_choose(const struct ring *ring, struct grid *grid, u64 *random);
/* Holds the grid if it is `chosen`, or else finds `grid->n` neighbours. All, or nothing. */
bool ring_hold(struct ring *ring, struct grid *grid, bool chosen, u64 *random);
void ring_release(struct ring *ring, struct grid grid);
