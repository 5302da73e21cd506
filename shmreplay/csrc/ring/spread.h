/* Choosing evenly spaced rows to hold, so that every stored row is about equally likely. */
#pragma once

#include "ring/hold.h"

bool hold_spread(struct ring *ring, struct grid *grid, u64 *random); /* a grid_finder */
