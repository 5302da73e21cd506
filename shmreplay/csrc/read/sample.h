/* Filling a batch with whole windows. Safe without the GIL: all state is in the request. */
#pragma once

#include "read/group.h"

/* Both return how many positions stay unfilled, or -1 for want of memory. */

/* Draws windows, and draws again for those that are incomplete or change while being read, which
 * leaves the distribution over the rest exact. Once the misses have cost as much as a list of all
 * that can be drawn, it makes that list, and ends with a full batch or with the reasons. */
i64 sample_fill(struct ring *ring, struct request *request);
/* Reads the windows at these ids, or with `any_lap` in their slots. Where it cannot, the id that it
 * gives is the complement of the obstacle. */
i64 sample_read(struct ring *ring, struct request *request, const i64 *wanted, bool any_lap);
