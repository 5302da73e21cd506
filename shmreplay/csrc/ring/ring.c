/* What the ring holds: the floor and the length. */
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

void ring_mark_removed(struct ring *ring, i64 id) {
    struct row *row = row_at(ring, slot_of(ring, id));
    if (load_relaxed(&row->stamp)) return;
    store_relaxed(&row->id, id);
    store_relaxed(&row->stamp, raised(REMOVED));
    if (!ring->episodes) return;
    store_relaxed(&((struct step *)row)->previous, -1);
    store_relaxed(&((struct step *)row)->next, LINK_CUT);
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
    i64 emptied = load_acquire(&ring->head->emptied);
    if (emptied > floor) floor = emptied < cursor ? emptied : cursor;
    u64 span = cursor > floor ? (u64)cursor - (u64)floor : 0;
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
    if (size < 0) return 0;
    return size > (i64)ring->capacity ? (i64)ring->capacity : size;
}

/* Opening frames take slots but do not count, and a store may run out before the slots. */
bool ring_is_full(const struct ring *ring) {
    i64 floor = ring_floor(ring), cursor = atomic_load(&ring->head->cursor);
    i64 crowded = atomic_load(&ring->head->crowded);
    if ((crowded > floor && (u64)cursor - (u64)crowded < ring->capacity) ||
        (u64)ring_size(ring) == ring->capacity)
        return true;
    u64 laps = cursor > floor ? (u64)(cursor - floor) / ring->capacity : 0, stamp;
    if (!laps || (!ring->episodes && !load_relaxed(&ring->head->removals))) return false;
    /* The rows that end the first lap may still be on their way. */
    u64 slot = slot_of(ring, cursor - 1);
    return laps > 1 || ring_id_at(ring, slot, floor, &stamp) == cursor - 1 ||
           row_was_removed(row_at(ring, slot), stamp, cursor - 1);
}
