/* The order of a queue: a circle of entries, each naming the slot of the row with one id.
 *
 * A producer appends an entry with one compare-and-swap, after it has written the row, and that
 * gives the row its id. So the order has no holes, and nobody waits for a slow producer. A consumer
 * removes any number of entries with one compare-and-swap of `first`. Neither step can be left half
 * done. There are at least as many entries as slots, so a producer with a slot always finds one. */
#pragma once

#include "ring/ring.h"

/* One handle's private view. */
struct queue {
    struct ring *ring; /* the slots, and their stamps */
    struct queue_head *head;
    _Atomic u64 *entries;
    _Atomic i64 *first_ids; /* by slot; NULL in an older segment, where such a row gets a new id */
    u32 bits;               /* there are 2 ** bits entries */
    u64 short_at; /* when this handle last found a store that could not grow: see room.c */
};

size_t order_place(struct queue *queue, u64 capacity, char *at); /* returns its bytes */

static inline u64 order_first(const struct queue *queue) {
    return atomic_load(&queue->head->first);
}
u64 order_size(const struct queue *queue);
bool order_has(const struct queue *queue, u64 id, u64 slot); /* and has not delivered it */

/* Sets the row's id. `first_id` is -1 for a new row. False only if the entries are damaged. */
bool order_append(struct queue *queue, u64 slot, i64 first_id);
/* The slots and ids of up to n rows, from `*start` on or else from the first, which it then names.
 * The slots stay those rows' for as long as no row from there on is removed. */
size_t order_peek(const struct queue *queue, size_t n, u64 *start, u32 *slots, i64 *ids);
/* Whether none has been, so that what was read from those slots is whole. */
static inline bool order_stands(const struct queue *queue, u64 start) {
    atomic_thread_fence(memory_order_acquire);
    return order_first(queue) <= start;
}
bool order_remove(struct queue *queue, u64 first, size_t n); /* false if a rival was quicker */
