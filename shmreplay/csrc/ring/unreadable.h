/* Counting the steps that are stored and cannot be read, because a frame before them is not.
 *
 * They are among the first rows of what is left of a writer's chain. Such a first row lies within
 * the longest link of the oldest id, or of a gap. That is usually a few rows. A slow writer's link
 * may span the ring, so a handle notes how far back each block of ids leads, and passes over most.
 */
#pragma once

#include "ring/ring.h"

struct block_note {
    i64 block; /* its number, plus one */
    i64 least_previous;
    u64 sweeps; /* so far: recovery may erase a row anywhere */
};

size_t unreadable_notes(const struct ring *ring); /* how many a handle needs, zeroed at first */
/* Calls `visit` with each such first row, and maybe again unless it returns true. */
void visit_fronts(const struct ring *ring, struct block_note *notes,
                  bool (*visit)(void *argument, i64 id), void *argument);
/* Serial. `stack` is the number of rows in an observation. It sets their bits in `slots`, if any.
 */
i64 unreadable_steps(const struct ring *ring, struct block_note *notes, u32 stack, u64 *slots);
/* Lists the other steps, or the plain rows, in the slots of so many ids. Returns their number. */
size_t readable_ids(const struct ring *ring, const u64 *unreadable, i64 first, u64 span, i64 *ids);
