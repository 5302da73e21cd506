/* Removing rows and keeping their slots, for a view or a long copy. Both serial. */
#pragma once

#include "queue/order.h"

/* For what order_peek gave: all of it, or nothing. See queue_release. */
bool queue_keep(struct queue *queue, u64 first, size_t n, const u32 *slots);
void queue_release(struct queue *queue, size_t n, const u32 *slots);
