/* Keeping rows still. All serial. */
#pragma once

#include "ring/ring.h"

/* n slots, each `step` beyond the one before. */
struct grid {
    u64 first, step, n;
};

bool slot_hold(struct ring *ring, u64 slot, u64 stamp); /* if it is READY, and that is its stamp */
void slot_release(struct ring *ring, u64 slot);
void grid_release(struct ring *ring, struct grid grid);

/* Holds some grid of `grid->n` slots and says which, or holds nothing. */
typedef bool grid_finder(struct ring *ring, struct grid *grid, u64 *random);
bool hold_neighbours(struct ring *ring, struct grid *grid, u64 *random);

bool ring_hold(struct ring *ring, struct grid *grid, grid_finder *find, u64 *random);
void ring_release(struct ring *ring, struct grid grid);
