/* Filling a batch with whole windows. Safe without the GIL: all state is in the request. */
#pragma once

#include "read/group.h"

/* Both return how many positions stay unfilled, or -1 for want of memory. */

/* Draws windows, and draws again for those that are incomplete or change while being read, which
 * leaves the distribution over the rest exact. Gives up when a scan would have been cheaper. */
i64 sample_fill(struct ring *ring, struct request *request);
/* Reads the windows at these ids, where they are not -1; or with `any_lap`, in their slots. */
i64 sample_read(struct ring *ring, struct request *request, const i64 *wanted, bool any_lap);
