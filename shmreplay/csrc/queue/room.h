/* Taking a queue's slots, and giving them back. All serial. */
#pragma once

#include "queue/order.h"
#include "ring/write.h"

/* A producer's, within a job: up to n neighbouring slots, and none only if none is free. Each must
 * be committed. */
size_t queue_claim(struct queue *queue, size_t n, struct claim *claims);
i64 queue_commit(struct queue *queue, struct claim claim); /* the row's id; -1 if it is damaged */

/* Removes what order_peek gave, and keeps the slots for a view or a long copy: all, or nothing. */
bool queue_keep(struct queue *queue, u64 first, size_t n, const u32 *slots);
void queue_release(struct queue *queue, size_t n, const u32 *slots);
/* Frees the stored values of those of these slots that are delivered. NULL stands for 0, 1, ... */
void queue_tidy(struct queue *queue, size_t n, const u32 *slots);
/* For a producer whose store is full and cannot grow, once a second. The queue is stuck if that
 * happens twice with no row in or out: then it will not get longer until a consumer takes some. */
void queue_make_do(struct queue *queue);
bool queue_is_stuck(const struct queue *queue);
