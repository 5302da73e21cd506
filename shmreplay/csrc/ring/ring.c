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

/* Samples that are due beyond the ideal: the limiter keeps this within its tolerance of 0. */
static double backlog(const struct ring *ring) {
    u64 added = 0, sampled = 0;
    for (u32 number = 0, used = seats_used(ring->seats); number < used; number++) {
        added += load_relaxed(&ring->seats->all[number].added);
        sampled += load_relaxed(&ring->seats->all[number].sampled);
    }
    const struct limiter *limiter = &ring->limiter;
    return ((double)added - (double)limiter->min_size) * limiter->samples_per_insert -
           (double)sampled;
}

/* A write that does not fit still passes when samplers are waiting for it, since otherwise two
 * batches that each fit the window alone could block each other for good. */
bool ring_may_add(const struct ring *ring, i64 n) {
    const struct limiter *limiter = &ring->limiter;
    if (!limiter->samples_per_insert) return true;
    double due = backlog(ring);
    return due + (double)n * limiter->samples_per_insert <= limiter->tolerance ||
           due - load_relaxed(&ring->head->largest_batch) < -limiter->tolerance ||
           ring_size(ring) < limiter->min_size;
}

bool ring_may_sample(const struct ring *ring, u32 n) {
    const struct limiter *limiter = &ring->limiter;
    if (!limiter->samples_per_insert) return true;
    u32 largest = load_relaxed(&ring->head->largest_batch);
    while (largest < n && !compare_swap(&ring->head->largest_batch, &largest, n)) {}
    if (largest < n) bell_ring(ring->seats->control);
    return ring_size(ring) >= limiter->min_size && backlog(ring) - n >= -limiter->tolerance;
}
