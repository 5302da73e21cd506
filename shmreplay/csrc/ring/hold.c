/* Holds keep a run of rows still for a view. They leave the count alone, since no byte changes.
 * Dying with slots held leaves them to recovery, which releases them with their rows intact. */
#include "ring/hold.h"

#include "base/faults.h"
#include "base/random.h"

enum { RANDOM_TRIES = 64 };

static void release_slots(struct ring *ring, u64 first, u64 n) {
    for (u64 slot = first; slot < first + n; slot++) {
        struct row *row = row_at(ring, slot);
        u64 stamp = load_relaxed(&row->stamp);
        if (state_of(stamp) == HELD && seat_of(stamp) == ring->seats->number)
            store_release(&row->stamp, restamp(stamp, READY, 0));
        FAULT("hold: slot released");
    }
}

/* Holds all n slots from `first`, or none. Returns 0, or how many slots on the next run can start.
 * The ids must follow each other: a slot that writers stepped over is a lap older than the next. */
static u64 try_run(struct ring *ring, u64 first, u64 n, i64 floor) {
    if (first + n > ring->capacity) return ring->capacity - first;
    i64 previous = -1;
    for (u64 i = 0; i < n; i++) {
        u64 stamp;
        i64 id = ring_id_at(ring, first + i, floor, &stamp);
        bool ready = id >= 0 && state_of(stamp) == READY, follows = !i || id - 1 == previous;
        if (!ready || !follows ||
            !compare_swap(&row_at(ring, first + i)->stamp, &stamp,
                          restamp(stamp, HELD, ring->seats->number))) {
            release_slots(ring, first, i);
            return ready && !follows ? i : i + 1;
        }
        previous = id;
        FAULT("hold: slot held");
    }
    return 0;
}

static i64 find_run(struct ring *ring, u64 n, u64 *random) {
    i64 first, floor = ring_floor(ring);
    u64 span = ring_span(ring, &first);
    if (span < n) return -1;
    for (int tries = 0; tries < RANDOM_TRIES; tries++) {
        u64 slot = slot_of(ring, first + (i64)random_below(random, span - n + 1));
        if (!try_run(ring, slot, n, floor)) return (i64)slot;
    }
    for (u64 age = 0; age < span;) {
        u64 slot = slot_of(ring, first + (i64)age), skip = try_run(ring, slot, n, floor);
        if (!skip) return (i64)slot;
        age += skip;
    }
    return -1;
}

i64 ring_hold(struct ring *ring, u64 n, u64 *random) {
    struct seats *seats = ring->seats;
    seats_patrol(seats, false);
    /* Declare first and add up second, so that of two rivals at least one sees the other. */
    atomic_fetch_add(&seats->mine->held, (u32)n);
    FAULT("hold: declared");
    u64 held = 0;
    for (u32 number = 0, used = seats_used(seats); number < used; number++)
        held += atomic_load(&seats->all[number].held);
    i64 slot = held > ring->capacity / 2 ? -1 : find_run(ring, n, random);
    if (slot < 0) atomic_fetch_sub(&seats->mine->held, (u32)n);
    else count_up(&seats->mine->sampled, n);
    if (slot >= 0) bell_ring(seats->control);
    return slot;
}

void ring_release(struct ring *ring, u64 first_slot, u64 n) {
    release_slots(ring, first_slot, n);
    atomic_fetch_sub(&ring->seats->mine->held, (u32)n);
    bell_ring(ring->seats->control);
}
