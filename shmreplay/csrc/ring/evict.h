/* Taking the oldest rows out before the cursor comes round. All serial. */
#pragma once

#include "ring/ring.h"

void ring_clear(struct ring *ring);
bool ring_evict(struct ring *ring, i64 id);
/* These make room in the stores. False if there is no such row, or each is taken. */
bool ring_evict_cleared(struct ring *ring);
bool ring_evict_oldest(struct ring *ring, i64 spared);
/* Asked first, within a job: false if views and other writes keep so much of this store that
 * evicting would be in vain. */
bool ring_can_free(struct ring *ring, const struct store *store, u64 bytes, i64 spared);
