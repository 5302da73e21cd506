/* A learner's private account of where steps stand in their episodes. It follows the cursor, so
 * each row is looked at about once. It may name too much, never too little: readers check. */
#pragma once

#include "read/marks.h"
#include "read/window.h"

struct catalogue {
    u32 stride;
    i64 end;      /* ids below have been looked at */
    u64 *aligned; /* a bit for each slot: its step's index may be a multiple of the stride */
    u32 *largest; /* the largest index in each block of ids */
    struct {
        i64 *ids; /* that had no row yet, or never will, and whose slots may hold older ones */
        size_t n, room;
    } unsettled;
    u32 largest_unsettled;
    struct marks marks;
};

/* Brings it up to the cursor; stride 0 keeps the one that it has. False for want of memory. */
bool catalogue_update(struct catalogue *catalogue, const struct ring *ring, u32 stride);
u32 catalogue_largest_index(const struct catalogue *catalogue, const struct ring *ring);
void catalogue_free(struct catalogue *catalogue);
