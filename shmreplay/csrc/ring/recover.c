/* Cleaning up after a seat's owner, with that seat's lock held. Every step can be repeated, and
 * `busy` and `held` are cleared last, so a recoverer that dies leaves the job to the next. */
#include "ring/recover.h"

#include "base/faults.h"
#include "base/linux.h"
#include "ring/priority.h"
#include "ring/tree_lock.h"
#include "ring/write.h"

static bool take_back(struct ring *ring, u32 number, u64 slot) {
    struct row *row = row_at(ring, slot);
    u64 stamp = load_acquire(&row->stamp);
    if (!is_taken(stamp) || seat_of(stamp) != number) return false;
    if (state_of(stamp) == HELD) {
        store_release(&row->stamp, restamp(stamp, READY, 0));
    } else {
        pool_sweep(&ring->pool, slot);
        ring_erase(ring, &ring->seats->all[number], slot);
    }
    FAULT("recover: slot taken back");
    return true;
}

static void undefer_if_written_by(struct ring *ring, u64 token, u64 slot, i64 floor) {
    struct step *step = (struct step *)row_at(ring, slot);
    u64 stamp;
    i64 id = ring_id_at(ring, slot, floor, &stamp);
    if (id >= 0 && same_stay(step->writer, token) && row_still_is(&step->row, id))
        priority_undefer(ring, id);
}

static u64 sweep(struct ring *ring, u32 number) {
    struct seat *seat = &ring->seats->all[number];
    u64 token = token_of(number, load_relaxed(&seat->generation), 0), slots = 0;
    i64 floor = ring_floor(ring), cursor = atomic_load(&ring->head->cursor);
    raise_to(&ring->head->gaps_end, cursor); /* it may have taken ids and used none */
    ring_finish_commit(ring, seat);
    for (u64 slot = 0; slot < ring->capacity && (i64)slot < cursor; slot++) {
        slots += take_back(ring, number, slot);
        if (!ring->tree.leaves) continue;
        if (floor) priority_drop_cleared(ring, slot, floor);
        if (ring->episodes) undefer_if_written_by(ring, token, slot, floor);
    }
    return slots;
}

u64 ring_mend(struct ring *ring, u32 number) {
    struct seat *seat = &ring->seats->all[number];
    bool unfinished = load_acquire(&seat->busy) || load_acquire(&seat->held);
    bool locked = lock_is_held_by(ring, number);
    u64 slots = unfinished ? sweep(ring, number) : 0;
    if (ring->tree.leaves && (unfinished || locked)) tree_touch_all(&ring->tree);
    if (unfinished) pool_forget_full(&ring->pool);
    FAULT("recover: swept");
    if (locked) lock_release(ring);
    store_release(&seat->held, 0);
    store_release(&seat->busy, 0);
    return slots;
}

void ring_patrol_now_and_then(struct ring *ring) {
    i64 now = clock_now();
    if (now < load_relaxed(&ring->next_patrol)) return;
    store_relaxed(&ring->next_patrol, now + 10 * MILLISECOND);
    seats_patrol(ring->seats, AND_SOME_MORE);
}
