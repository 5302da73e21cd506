/* Holds keep rows still for a view. They leave the count alone, since no byte changes.
 * Dying with slots held leaves them to recovery, which releases them with their rows intact. */
#include "ring/hold.h"

#include "base/faults.h"
#include "base/linux.h"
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

static void grid_release(struct ring *ring, struct grid grid) {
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

static bool hold_neighbours(struct ring *ring, struct grid *grid, u64 *random) {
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

/* Spread rows. With one spacing d, the d grids that start side by side cover a block of n * d slots
 * exactly once. The spacing is nearly the widest, so that the block is nearly the whole stretch. It
 * is a prime, since environments write in turn, and a common factor would pick only some of them.
 *
 * The slots beside the block get their due in a copy now and then, where they replace a quarter of
 * a grid's. The choice looks at nothing that is in the way, or the rows beside that would come more
 * often. */

enum { PATIENCE = MILLISECOND, SPINS = 2000, SPACINGS = 4 };
enum {
    UNCOVERED = 16,
    VARIATION = 128
}; /* parts of a stretch that a block may, and likes to, omit */

static bool is_prime(u64 number) {
    for (u64 factor = 2; factor * factor <= number; factor++)
        if (number % factor == 0) return false;
    return number > 1;
}

/* The widest spacings that are fair in so many slots: two if there are, and more that are close. */
static size_t spacings(u64 length, u64 n, u64 found[SPACINGS]) {
    size_t count = 0;
    for (u64 step = length / n; step && count < SPACINGS; step--) {
        u64 omitted = length - n * step;
        if (omitted > length / (count < 2 ? UNCOVERED : VARIATION)) break;
        if (step == 1 || is_prime(step)) found[count++] = step;
    }
    return count;
}

/* After a clear, the stored rows may wrap round the ring's end, which no grid can. Each side is
 * then chosen by its length, so both must have a grid. */
bool spread_choose(const struct ring *ring, struct grid *grid, struct leftover *leftover,
                   u64 *random) {
    i64 first;
    u64 span = ring_span(ring, &first), start = span < ring->capacity ? slot_of(ring, first) : 0;
    u64 wrapped = start + span > ring->capacity ? start + span - ring->capacity : 0;
    u64 lengths[] = {span - wrapped, wrapped}, steps[2][SPACINGS], n = grid->n;
    size_t counts[] = {spacings(lengths[0], n, steps[0]), spacings(wrapped, n, steps[1])};
    if (!counts[0] || (wrapped && !counts[1])) return false;
    bool side = random_below(random, span) < wrapped;
    grid->step = steps[side][random_below(random, counts[side])];
    u64 omitted = lengths[side] - n * grid->step, before = random_below(random, omitted + 1);
    *leftover = (struct leftover){side ? 0 : start, before, omitted, 0};
    grid->first = leftover->start + before + random_below(random, grid->step);
    /* Each row is due n / length times a view, and such a copy has `taken` of the omitted ones. */
    u64 taken = (n + 3) / 4 < omitted ? (n + 3) / 4 : omitted;
    if (taken && random_below(random, lengths[side] * taken) < n * omitted) leftover->taken = taken;
    return true;
}

void spread_slots(struct grid grid, struct leftover leftover, i64 *slots, u64 *random) {
    for (u64 i = 0; i < grid.n; i++) slots[i] = (i64)(grid.first + i * grid.step);
    if (!leftover.taken) return;
    u64 replaced = random_below(random, grid.n), chosen = random_below(random, leftover.slots);
    u64 step = leftover.slots / leftover.taken;
    while (step > 1 && !is_prime(step)) step--;
    for (u64 i = 0; i < leftover.taken; i++) {
        u64 at = (chosen + i * step) % leftover.slots;
        slots[(replaced + i) % grid.n] =
            (i64)(leftover.start + at + (at < leftover.before ? 0 : grid.n * grid.step));
    }
}

/* A running writer's chunk is in the way of most grids, and only for a moment. */
static bool hold_when_written(struct ring *ring, u64 slot, i64 floor, i64 gives_up) {
    for (u64 stamp, spins = 0;; spins++) {
        bool ready = ring_id_at(ring, slot, floor, &stamp) >= 0 && state_of(stamp) == READY;
        if (ready && slot_hold(ring, slot, stamp)) return true;
        if ((!ready && state_of(stamp) < WRITING) || clock_now() > gives_up) return false;
        if (spins > SPINS) clock_sleep(PATIENCE / 50);
    }
}

static bool hold_chosen(struct ring *ring, struct grid *grid) {
    i64 floor = ring_floor(ring), gives_up = clock_now() + PATIENCE;
    for (u64 i = 0; i < grid->n; i++) {
        u64 slot = grid->first + i * grid->step;
        if (i + 8 < grid->n) __builtin_prefetch(row_at(ring, slot + 8 * grid->step), 1);
        if (hold_when_written(ring, slot, floor, gives_up)) continue;
        grid_release(ring, (struct grid){grid->first, grid->step, i});
        return false;
    }
    return true;
}

bool ring_hold(struct ring *ring, struct grid *grid, bool chosen, u64 *random) {
    struct seats *seats = ring->seats;
    seats_patrol(seats, MID_CALL);
    /* Declare first and add up second, so that of two rivals at least one sees the other. */
    atomic_fetch_add(&seats->mine->held, (u32)grid->n);
    FAULT("hold: declared");
    u64 held = 0;
    for (u32 number = 0, used = seats_used(seats); number < used; number++)
        held += atomic_load(&seats->all[number].held);
    if (held > ring->capacity / 2 ||
        !(chosen ? hold_chosen(ring, grid) : hold_neighbours(ring, grid, random))) {
        atomic_fetch_sub(&seats->mine->held, (u32)grid->n);
        return false;
    }
    return true;
}

void ring_release(struct ring *ring, struct grid grid) {
    grid_release(ring, grid);
    atomic_fetch_sub(&ring->seats->mine->held, (u32)grid.n);
    bell_ring(ring->seats->control);
}
