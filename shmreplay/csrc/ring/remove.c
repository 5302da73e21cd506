/* A clear raises the floor. Any other removal is a claim and a commit like a write's; it is for a
 * ring whose compressed fields run out of room before its slots do. */
#include "ring/remove.h"

#include "base/faults.h"
#include "ring/priority.h"
#include "ring/write.h"

void ring_clear(struct ring *ring) {
    ring_begin(ring);
    atomic_store(&ring->head->floor, atomic_fetch_add(&ring->head->clears, 1) | INT64_MIN);
    FAULT("clear: requested");
    i64 floor = ring_floor(ring);
    if (ring->tree.leaves) {
        /* Samplers reject leaves that outlive their rows; recovery finishes this sweep. */
        for (u64 slot = 0; slot < ring->capacity; slot++) priority_drop_cleared(ring, slot, floor);
        store_relaxed(&ring->head->top_priority, 0);
    }
    ring_end(ring);
    bell_ring(ring->seats->control);
}

bool ring_remove(struct ring *ring, i64 id) {
    struct claim claim;
    ring_begin(ring);
    bool claimed = ring_claim_stored(ring, id, &claim);
    if (claimed) ring_erase(ring, ring->seats->mine, claim.slot);
    ring_end(ring);
    return claimed;
}

/* A row that is passed over, being busy or out of order, is removed by the first to read it. */
void ring_evict(struct ring *ring, size_t birth_at, i64 oldest_byte) {
    i64 id, floor = ring_floor(ring), resume = atomic_load(&ring->head->evicted);
    u64 span = ring_span(ring, &id), stamp;
    i64 end = id + (i64)span;
    if (resume > id) id = resume;
    i64 start = id;
    for (; id < end; id++) {
        u64 slot = slot_of(ring, id);
        i64 stored = ring_id_at(ring, slot, floor, &stamp), birth;
        if (stored < 0 || stored > id) continue;
        memcpy(&birth, (char *)row_at(ring, slot) + birth_at, sizeof birth);
        if (birth >= oldest_byte) break;
        raise_to(&ring->head->evicted, id + 1); /* first, so that a missing row is explained */
        raise_to(&ring->head->crowded, stored + 1);
        ring_remove(ring, stored);
    }
    if (id > start) raise_to(&ring->head->evicted, id);
}

static bool evict_first(struct ring *ring, i64 from, i64 end) {
    for (i64 id = from; id < end; id++) {
        u64 stamp;
        struct claim claim;
        i64 stored = ring_id_at(ring, slot_of(ring, id), 0, &stamp); /* cleared rows have blocks */
        if (stored < 0 || stored > id || state_of(stamp) != READY) continue;
        raise_to(&ring->head->evicted, id + 1); /* first, so that a missing row is explained */
        if (!ring_claim_row(ring, stored, &claim)) continue;
        raise_to(&ring->head->crowded, stored + 1);
        ring_erase(ring, ring->seats->mine, claim.slot);
        return true;
    }
    return false;
}

/* Rows that were busy or held when their turn came go last, after the dead have been recovered. */
bool ring_evict_oldest(struct ring *ring) {
    i64 end = atomic_load(&ring->head->cursor), resume = atomic_load(&ring->head->evicted);
    i64 start = end > (i64)ring->capacity ? end - (i64)ring->capacity : 0;
    if (evict_first(ring, resume > start ? resume : start, end)) return true;
    seats_patrol(ring->seats, MID_CALL);
    return evict_first(ring, start, end);
}
