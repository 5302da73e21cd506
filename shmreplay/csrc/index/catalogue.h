/* A learner's private account of where steps stand in their episodes. It follows the cursor, so
 * each row is looked at about once. */
#pragma once

#include "walk/window.h"

enum { MILESTONE_SPACING = 16 };

/* Every 16th step of each episode, in about the order of their ids. Those with a high index lead to
 * the long episodes, however rare those are. */
struct milestones {
    i64 *ids;
    u32 *indices;            /* in their episodes: multiples of the spacing, but not 0 */
    size_t start, end, room; /* those before the start have been evicted */
};

/* Whether one of the steps from this milestone up to the next may lie `gap` steps into its episode.
 */
static inline bool milestone_reaches(u32 index, u32 gap) {
    return (u64)index + MILESTONE_SPACING > gap;
}
/* About how many steps lie `gap` or more into their episodes. */
size_t milestones_estimate(const struct milestones *milestones, u32 gap, u64 *random);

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
    struct milestones milestones;
};

/* Brings it up to the cursor; stride 0 keeps the one that it has. False for want of memory. */
bool catalogue_update(struct catalogue *catalogue, const struct ring *ring, u32 stride);
u32 catalogue_largest_index(const struct catalogue *catalogue, const struct ring *ring);
void catalogue_free(struct catalogue *catalogue);
