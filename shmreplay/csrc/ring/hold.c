/* Holds keep rows still for a view. They leave the count alone, since no byte changes.
 * Dying with slots held leaves them to recovery, which releases them with their rows intact. */
#include "ring/hold.h"

#include "base/faults.h"
#include "base/random.h"

enum { RANDOM_TRIES = 64 };

bool slot_hold(struct ring *ring, u64 slot, u64 stamp) {
    u64 held = restamp(stamp, HELD, ring->seats->number);
    if (state_of(stamp) != READY || !compare_swap(&row_at(ring, slot)->stamp, &stamp, held))
        return false;
    FAULT("hold: slot held");
    return true;
}

void slot_release(struct ring *ring, u64 slot) {
    struct row *row = row_at(ring, slot);
    u64 stamp = load_relaxed(&row->stamp);
    if (state_of(stamp) == HELD && seat_of(stamp) == ring->seats->number)
        store_release(&row->stamp, restamp(stamp, READY, 0));
    FAULT("hold: slot released");
}

void grid_release(struct ring *ring, struct grid grid) {
    for (u64 i = 0; i < grid.n; i++) slot_release(ring, grid.first + i * grid.step);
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
        if (!ready || !follows || !slot_hold(ring, first + i, stamp)) {
            grid_release(ring, (struct grid){first, 1, i});
            return ready && !follows ? i : i + 1;
        }
        previous = id;
    }
    return 0;
}

bool hold_neighbours(struct ring *ring, struct grid *grid, u64 *random) {
    i64 first, floor = ring_floor(ring);
    u64 span = ring_span(ring, &first), n = grid->n;
    if (span < n) return false;
    grid->step = 1;
    for (int tries = 0; tries < RANDOM_TRIES; tries++) {
        grid->first = slot_of(ring, first + (i64)random_below(random, span - n + 1));
        if (!try_run(ring, grid->first, n, floor)) return true;
    }
    for (u64 age = 0, skip; age < span; age += skip) {
        grid->first = slot_of(ring, first + (i64)age);
        if (!(skip = try_run(ring, grid->first, n, floor))) return true;
    }
    return false;
}

bool ring_hold(struct ring *ring, struct grid *grid, grid_finder *find, u64 *random) {
    struct seats *seats = ring->seats;
    seats_patrol(seats, MID_CALL);
    /* Declare first and add up second, so that of two rivals at least one sees the other. */
    atomic_fetch_add(&seats->mine->held, (u32)grid->n);
    FAULT("hold: declared");
    u64 held = 0;
    for (u32 number = 0, used = seats_used(seats); number < used; number++)
        held += atomic_load(&seats->all[number].held);
    if (held > ring->capacity / 2 || !find(ring, grid, random)) {
        atomic_fetch_sub(&seats->mine->held, (u32)grid->n);
        return false;
    }
    count_up(&seats->mine->sampled, grid->n);
    bell_ring(seats->control);
    return true;
}

void ring_release(struct ring *ring, struct grid grid) {
    grid_release(ring, grid);
    atomic_fetch_sub(&ring->seats->mine->held, (u32)grid.n);
    bell_ring(ring->seats->control);
}
