/* What the ring holds: the floor, the length, and the rate limiter that reads them. */
#include "ring/ring.h"

#include "base/faults.h"

/* A clear first posts a request, and the floor is then a cursor read *after* the request. So a
 * writer that took its id and still saw the old floor is certainly below the new one, and can
 * count its row under the old. Anyone settles a request, so its sender may die. */
i64 ring_settle_floor(const struct ring *ring) {
    i64 floor = atomic_load(&ring->head->floor);
    while (floor < 0) {
        i64 cursor = atomic_load(&ring->head->cursor) & INT64_MAX;
        FAULT("clear: cursor read");
        if (compare_swap(&ring->head->floor, &floor, cursor)) return cursor;
    }
    return floor;
}

void ring_seek(struct ring *ring, i64 id) {
    i64 cursor = atomic_load(&ring->head->cursor);
    if (id <= cursor) return;
    if (!cursor) atomic_store(&ring->head->floor, id);
    atomic_store(&ring->head->gaps_end, id);
    atomic_store(&ring->head->cursor, id);
}

u64 ring_span(const struct ring *ring, i64 *first) {
    i64 floor = ring_floor(ring), cursor = atomic_load(&ring->head->cursor);
    u64 span = cursor > floor ? (u64)(cursor - floor) : 0;
    if (span > ring->capacity) span = ring->capacity;
    *first = span ? cursor - (i64)span : floor;
    return span;
}

i64 ring_tally(const struct ring *ring) {
    i64 floor = ring_floor(ring);
    u64 size = 0;
    for (u32 number = 0, used = seats_used(ring->seats); number < used; number++) {
        struct seat *seat = &ring->seats->all[number];
        if (load_acquire(&seat->floor) == floor) size += (u64)load_acquire(&seat->size);
    }
    return (i64)size;
}

i64 ring_size(const struct ring *ring) {
    i64 size = ring_tally(ring); /* seats are read one by one, so it can be off while they write */
    return size<0 ? 0 : size>(i64) ring->capacity ? (i64)ring->capacity : size;
}

/* A row that is being updated is stored, though it cannot be read just now. */
i64 ring_id_at(const struct ring *ring, u64 slot, i64 floor, u64 *stamp) {
    struct row *row = row_at(ring, slot);
    *stamp = load_acquire(&row->stamp);
    i64 id = load_relaxed(&row->id);
    return (is_readable(*stamp) || state_of(*stamp) == UPDATING) && id >= floor ? id : -1;
}

/* Opening frames take slots but do not count, and compressed bytes may run out before the slots. */
bool ring_is_full(const struct ring *ring) {
    i64 floor = ring_floor(ring), cursor = atomic_load(&ring->head->cursor);
    if (atomic_load(&ring->head->crowded) > floor || (u64)ring_size(ring) == ring->capacity)
        return true;
    u64 laps = cursor > floor ? (u64)(cursor - floor) / ring->capacity : 0, stamp;
    if (!ring->episodes || !laps) return false;
    /* The rows that end the first lap may still be on their way. */
    return laps > 1 || ring_id_at(ring, slot_of(ring, cursor - 1), floor, &stamp) == cursor - 1;
}

struct traffic {
    u64 added, sampled;
};

static struct traffic traffic_of(const struct ring *ring) {
    struct traffic sum = {0};
    for (u32 number = 0, used = seats_used(ring->seats); number < used; number++) {
        sum.added += load_relaxed(&ring->seats->all[number].added);
        sum.sampled += load_relaxed(&ring->seats->all[number].sampled);
    }
    return sum;
}

/* Samples that are due beyond the ideal: the limiter keeps this within its tolerance of 0. */
static double backlog(const struct limiter *limiter, struct traffic traffic) {
    return ((double)traffic.added - (double)limiter->min_size) * limiter->samples_per_insert -
           (double)traffic.sampled;
}

static bool has_min_size(const struct ring *ring) {
    return ring_size(ring) >= ring->limiter.min_size || ring_is_full(ring);
}

void ring_starve(const struct ring *ring) {
    atomic_store(&ring->head->starved_at, traffic_of(ring).sampled + 1);
    bell_ring(ring->seats->control);
}

/* A write that does not fit still passes when samplers are waiting for it, or can draw nothing
 * without it, since otherwise the two sides could block each other for good. */
bool ring_may_add(const struct ring *ring, i64 n) {
    const struct limiter *limiter = &ring->limiter;
    if (!limiter->samples_per_insert) return true;
    struct traffic traffic = traffic_of(ring);
    double due = backlog(limiter, traffic);
    return due + (double)n * limiter->samples_per_insert <= limiter->tolerance ||
           due - load_relaxed(&ring->head->largest_batch) < -limiter->tolerance ||
           load_relaxed(&ring->head->starved_at) == traffic.sampled + 1 || !has_min_size(ring);
}

bool ring_may_sample(const struct ring *ring, u32 n) {
    const struct limiter *limiter = &ring->limiter;
    if (!limiter->samples_per_insert) return true;
    u32 largest = load_relaxed(&ring->head->largest_batch);
    while (largest < n && !compare_swap(&ring->head->largest_batch, &largest, n)) {}
    if (largest < n) bell_ring(ring->seats->control);
    return has_min_size(ring) && backlog(limiter, traffic_of(ring)) - n >= -limiter->tolerance;
}
