#include "queue/mend.h"

#include "base/faults.h"
#include "ring/stored.h"

static bool take_back(struct queue *queue, u32 number, u64 slot) {
    struct row *row = row_at(queue->ring, slot);
    u64 stamp = load_acquire(&row->stamp);
    if (!is_taken(stamp) || seat_of(stamp) != number) return false;
    bool whole = state_of(stamp) == HELD || order_has(queue, (u64)load_relaxed(&row->id), slot);
    if (!whole) stored_forget(queue->ring, slot);
    store_release(&row->stamp, restamp(stamp, whole ? READY : EMPTY, 0));
    FAULT("recover: queue's slot taken back");
    return true;
}

/* `held` goes first, since it must not count a free slot; `busy` then marks the job as undone. */
u64 queue_mend(struct queue *queue, u32 number) {
    struct seat *seat = &queue->ring->seats->all[number];
    if (!load_acquire(&seat->busy) && !load_acquire(&seat->held)) return 0;
    store_release(&seat->busy, 1);
    store_release(&seat->held, 0);
    u64 slots = 0;
    for (u64 slot = 0; slot < queue->ring->capacity; slot++)
        slots += take_back(queue, number, slot);
    stored_mend(queue->ring, seat);
    store_release(&seat->busy, 0);
    return slots;
}

static const char *check_slot(const struct queue *queue, u64 slot, u64 *waiting, u64 *held) {
    const struct row *row = row_at(queue->ring, slot);
    u64 stamp = load_acquire(&row->stamp), id = (u64)load_relaxed(&row->id);
    if (state_of(stamp) > WRITING) return "a stamp has a known state";
    if (is_taken(stamp) && !seat_is_alive(queue->ring->seats, seat_of(stamp)))
        return "a taken slot has a living owner";
    if (state_of(stamp) == WRITING) return "no row is being written (is the queue quiet?)";
    *held += state_of(stamp) == HELD;
    if (state_of(stamp) == EMPTY || id < order_first(queue)) return NULL;
    ++*waiting;
    return order_has(queue, id, slot) ? NULL : "a row that is not yet delivered is in the order";
}

const char *queue_check(struct queue *queue, i64 *slot) {
    struct seats *seats = queue->ring->seats;
    seats_patrol(seats, EVERYONE);
    u64 waiting = 0, held = 0;
    for (*slot = 0; (u64)*slot < queue->ring->capacity; ++*slot) {
        const char *broken = check_slot(queue, (u64)*slot, &waiting, &held);
        if (broken) return broken;
    }
    *slot = -1;
    if (waiting != order_size(queue)) return "every entry of the order has its row";
    for (u32 number = 0; number < seats_used(seats); number++)
        held -= atomic_load(&seats->all[number].held);
    return held ? "the seats account for every held slot" : stored_check(queue->ring, slot);
}
