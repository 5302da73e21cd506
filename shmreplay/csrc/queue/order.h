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
    u32 bits; /* there are 2 ** bits entries */
};

size_t order_place(struct queue *queue, u64 capacity, char *at); /* returns its bytes */

static inline u64 order_first(const struct queue *queue) {
    return atomic_load(&queue->head->first);
}
u64 order_size(const struct queue *queue);
bool order_has(const struct queue *queue, u64 id, u64 slot); /* and has not delivered it */

/* Sets the row's id. False only if the entries are damaged. */
bool order_append(struct queue *queue, u64 slot);
/* The slots of up to n rows from `*first` on. They stay those rows' for as long as it is first. */
size_t order_peek(const struct queue *queue, size_t n, u64 *first, u32 *slots);
bool order_remove(struct queue *queue, u64 first, size_t n); /* false if a rival was quicker */
