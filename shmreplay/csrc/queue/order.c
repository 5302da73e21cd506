#include "queue/order.h"

#include "base/faults.h"

/* With this many, a stopped producer would need to sleep through 2 ** 42 rows to mistake a lap. */
enum { LEAST_BITS = 10 };

size_t order_place(struct queue *queue, u64 capacity, char *at) {
    for (queue->bits = LEAST_BITS; (u64)1 << queue->bits < capacity;) queue->bits++;
    if (at) {
        queue->head = (struct queue_head *)at;
        queue->entries = (_Atomic u64 *)(queue->head + 1);
    }
    return sizeof(struct queue_head) + (sizeof(u64) << queue->bits);
}

static inline _Atomic u64 *entry_at(const struct queue *queue, u64 id) {
    return &queue->entries[id & (((u64)1 << queue->bits) - 1)];
}

/* 0 if the entry is free for this id, 1 if it is this id's, and more if the id is long gone. */
static inline u32 laps_ahead(const struct queue *queue, u64 entry, u64 id) {
    return (u32)(entry >> 32) - (u32)(id >> queue->bits);
}

/* An id that is not beyond the end. The hint may lag, or be stored late by a stopped producer. */
static inline u64 near_end(const struct queue *queue, u64 *first) {
    u64 hint = load_acquire(&queue->head->end);
    *first = order_first(queue);
    return hint - *first <= queue->ring->capacity ? hint : *first;
}

u64 order_size(const struct queue *queue) {
    u64 first, end = near_end(queue, &first);
    while (end - first < queue->ring->capacity &&
           laps_ahead(queue, atomic_load(entry_at(queue, end)), end) == 1)
        end++;
    return end - first;
}

bool order_has(const struct queue *queue, u64 id, u64 slot) {
    return id - order_first(queue) < queue->ring->capacity &&
           (atomic_load(entry_at(queue, id)) & ~(u64)PUT_BACK) == entry_of(id >> queue->bits, slot);
}

/* The row gets its id before each try, so that recovery can look up whether the try succeeded. */
bool order_append(struct queue *queue, u64 slot, i64 first_id) {
    u64 flag = first_id >= 0 && queue->first_ids ? PUT_BACK : 0;
    if (flag) store_relaxed(&queue->first_ids[slot], first_id);
    for (u64 first, id = near_end(queue, &first);;) {
        u64 entry = load_acquire(entry_at(queue, id));
        u32 ahead = laps_ahead(queue, entry, id);
        if (!ahead) {
            store_relaxed(&row_at(queue->ring, slot)->id, (i64)id);
            FAULT("append: id chosen");
            if (!compare_swap(entry_at(queue, id), &entry,
                              entry_of(id >> queue->bits, slot) | flag))
                continue;
            FAULT("append: entered");
            store_release(&queue->head->end, id + 1);
            return true;
        }
        if (ahead == 1 && ++id - first < queue->ring->capacity) continue;
        u64 before = first; /* consumers must have moved on since we read it */
        id = near_end(queue, &first);
        if (first == before) return false;
    }
}

size_t order_peek(const struct queue *shared, size_t n, u64 *start, u32 *slots, i64 *ids) {
    const struct queue copy = *shared, *queue = &copy; /* which then stays in registers */
    for (u64 capacity = queue->ring->capacity;;) {
        u64 first = order_first(queue);
        size_t found = 0;
        for (u64 id = *start = *start > first ? *start : first; found < n; found++, id++) {
            u64 entry = atomic_load(entry_at(queue, id));
            if (laps_ahead(queue, entry, id) != 1) break;
            if ((slots[found] = (u32)entry & ~PUT_BACK) >= capacity) break;
            bool was_put_back = entry & PUT_BACK && queue->first_ids;
            ids[found] = was_put_back ? load_relaxed(&queue->first_ids[slots[found]]) : (i64)id;
        }
        FAULT("take: peeked");
        if (order_stands(queue, *start)) return found;
    }
}

bool order_remove(struct queue *queue, u64 first, size_t n) {
    if (!compare_swap(&queue->head->first, &first, first + n)) return false;
    FAULT("take: removed");
    bell_ring(queue->ring->seats->control);
    return true;
}
