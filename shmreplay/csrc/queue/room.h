/* Taking a queue's slots, and giving them back. All serial. */
#pragma once

#include "queue/order.h"
#include "ring/write.h"

/* A producer's, within a job: up to n neighbouring slots, and none only if none is free. Each must
 * be committed. */
size_t queue_claim(struct queue *queue, size_t n, struct claim *claims);
i64 queue_commit(struct queue *queue, struct claim claim); /* the row's id; -1 if it is damaged */

size_t queue_free_slots(struct queue *queue, size_t most); /* a guess that is never too low */
u64 queue_held(const struct queue *queue);                 /* slots that are not free or in order */

/* Removes what order_peek gave, and keeps the slots for a view or a long copy: all, or nothing. */
bool queue_keep(struct queue *queue, u64 first, size_t n, const u32 *slots);
/* Each slot that is kept gets one of these two. A row that is put back goes to the queue's end. */
void queue_put_back(struct queue *queue, u32 slot, i64 id);
void queue_release(struct queue *queue, size_t n, const u32 *slots);
/* Frees the stored values of those of these slots that are delivered. NULL stands for 0, 1, ... */
void queue_tidy(struct queue *queue, size_t n, const u32 *slots);
/* Claims every free slot, so that no producer can append, if all but `in_order` of them are free.
 * `slots` has room for that many. Within a job, and queue_resume must follow if it succeeds. */
bool queue_pause(struct queue *queue, size_t in_order, u32 *slots);
void queue_resume(struct queue *queue, size_t n, const u32 *slots);

/* For a producer whose store is full and cannot grow: each time that it finds so, and the second
 * once a second. The queue is stuck if no row has come or gone in that second, and it is the rows
 * in it, not other producers', that take the room. It cannot get longer then until some are taken.
 */
void queue_note_shortage(struct queue *queue);
void queue_make_do(struct queue *queue, struct store *store, u64 row_bytes);
bool queue_is_short(const struct queue *queue); /* a producer is waiting for room in a store */
bool queue_is_stuck(const struct queue *queue);
