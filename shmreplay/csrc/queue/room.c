/* Finding free slots. A slot is free once its row has been delivered, unless it is held.
 *
 * Producers go round the slots, so that rows are mostly neighbours. Rows leave in the order of
 * their commits, which may differ, so a free slot can also lie a little behind.
 *
 * A seat's `held` counts the slots that it has and that are not in the order. It is raised late and
 * lowered early, so that a stopped process never makes the queue look fuller than it is. */
#include "queue/room.h"

#include "base/faults.h"

enum { HEAD_START = 64, LONGEST_STEP_BACK = 1024 };

static inline u64 after(const struct ring *ring, u64 slot) {
    return slot + 1 < ring->capacity ? slot + 1 : 0;
}

static inline u64 before(const struct ring *ring, u64 slot) {
    return (slot ? slot : ring->capacity) - 1;
}

static inline bool is_free(const struct ring *ring, u64 slot, u64 first, u64 *stamp) {
    const struct row *row = row_at(ring, slot);
    *stamp = load_acquire(&row->stamp);
    return state_of(*stamp) == EMPTY ||
           (state_of(*stamp) == READY && (u64)load_relaxed(&row->id) < first);
}

static bool looks_full(const struct queue *queue) {
    const struct seats *seats = queue->ring->seats;
    u64 used = order_size(queue);
    for (u32 number = 0, count = seats_used(seats); number < count; number++)
        used += load_acquire(&seats->all[number].held);
    return used >= queue->ring->capacity;
}

static u64 start_of_run(const struct ring *ring, u64 slot, u64 first) {
    u64 stamp, steps = 0;
    while (steps++ < LONGEST_STEP_BACK && is_free(ring, before(ring, slot), first, &stamp))
        slot = before(ring, slot);
    return slot;
}

/* Moves `*slot` to a free one: the next, or else the nearest run in either direction. */
static bool search(const struct queue *queue, u64 *slot) {
    const struct ring *ring = queue->ring;
    u64 first = order_first(queue), behind = *slot, stamp;
    for (u64 steps = 0; steps < ring->capacity; steps++, *slot = after(ring, *slot)) {
        if (is_free(ring, *slot, first, &stamp)) return true;
        if (steps == HEAD_START && looks_full(queue)) return false;
        if (steps < HEAD_START || is_taken(stamp)) continue;
        if (!is_free(ring, behind = before(ring, behind), first, &stamp)) continue;
        *slot = start_of_run(ring, behind, first);
        return true;
    }
    return false;
}

static size_t claim_run(struct queue *queue, u64 slot, size_t n, struct claim *claims) {
    struct ring *ring = queue->ring;
    u64 first = order_first(queue), stamp;
    size_t got = 0;
    for (; got < n && is_free(ring, slot, first, &stamp); slot = after(ring, slot)) {
        prefetch_for_writing(ring, slot);
        if (!ring_claim_stamp(ring, row_at(ring, slot), stamp, WRITING)) break;
        claims[got++] = (struct claim){.slot = slot};
    }
    return got;
}

size_t queue_claim(struct queue *queue, size_t n, struct claim *claims) {
    struct ring *ring = queue->ring;
    u64 hint = load_relaxed(&queue->head->next_slot), slot = hint < ring->capacity ? hint : 0;
    size_t got;
    for (bool recovered = false; !(got = claim_run(queue, slot, n, claims));) {
        if (search(queue, &slot)) continue;
        if (recovered) return 0;
        seats_patrol(ring->seats, MID_CALL);
        recovered = true;
    }
    count_up(&ring->seats->mine->held, (u32)got);
    compare_swap(&queue->head->next_slot, &hint, after(ring, claims[got - 1].slot));
    return got;
}

/* Dying before the append leaves a slot that recovery empties; dying after it, a row that
 * consumers can copy already, and whose stamp recovery commits. */
i64 queue_commit(struct queue *queue, struct claim claim) {
    struct seat *seat = queue->ring->seats->mine;
    struct row *row = row_at(queue->ring, claim.slot);
    count_up(&seat->held, (u32)-1);
    FAULT("append: copied");
    if (!order_append(queue, claim.slot)) {
        store_release(&row->stamp, restamp(load_relaxed(&row->stamp), EMPTY, 0));
        return -1;
    }
    i64 id = load_relaxed(&row->id);
    count_up(&seat->added, 1);
    ring_commit_stamp(queue->ring, claim);
    return id;
}
