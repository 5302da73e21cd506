/* Recovery, and the invariants that it restores. */
#pragma once

#include "queue/order.h"

u64 queue_mend(struct queue *queue, u32 number);         /* see `mend` in base/seats.h */
const char *queue_check(struct queue *queue, i64 *slot); /* the broken invariant, or NULL */
