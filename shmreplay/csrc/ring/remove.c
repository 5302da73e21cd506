/* A clear raises the floor. Any other removal is a claim and a commit like a write's; it is for a
 * store that runs out of room before the ring's slots do. */
#include "ring/remove.h"

#include "base/faults.h"
#include "ring/priority.h"
#include "ring/stored.h"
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
    bool claimed = ring_claim_row(ring, id, &claim);
    if (claimed) stored_free(ring, claim.slot), ring_erase(ring, ring->seats->mine, claim.slot);
    ring_end(ring);
    return claimed;
}

/* Returns the id of the row that it evicted from the slots of these ids, or -1. */
static i64 evict_first(struct ring *ring, bool resume, i64 end, i64 spared) {
    i64 cursor = atomic_load(&ring->head->cursor), passed = atomic_load(&ring->head->evicted);
    i64 id = cursor > (i64)ring->capacity ? cursor - (i64)ring->capacity : 0;
    for (id = resume && passed > id ? passed : id; id < end && id < cursor; id++) {
        u64 stamp;
        i64 stored = ring_id_at(ring, slot_of(ring, id), 0, &stamp);
        if (stored < 0 || stored > id || stored == spared || state_of(stamp) != READY) continue;
        raise_to(&ring->head->evicted, id + 1); /* first, so that a missing row is explained */
        if (ring_remove(ring, stored)) return stored;
    }
    return -1;
}

bool ring_evict_cleared(struct ring *ring) {
    i64 floor = ring_floor(ring);
    if (evict_first(ring, true, floor, -1) >= 0) return true;
    raise_to(&ring->head->evicted, floor);
    return false;
}

/* Rows that were busy or held when their turn came go last, after the dead have been recovered. */
bool ring_evict_oldest(struct ring *ring, i64 spared) {
    i64 id = evict_first(ring, true, INT64_MAX, spared);
    if (id < 0)
        seats_patrol(ring->seats, MID_CALL), id = evict_first(ring, false, INT64_MAX, spared);
    u64 age = (u64)atomic_load(&ring->head->cursor) - (u64)id;
    if (id >= ring_floor(ring) && age < ring->capacity) { /* the next write would take the oldest */
        raise_to(&ring->head->crowded, id + 1);
        atomic_fetch_add(&ring->head->evicted_early, 1);
    }
    return id >= 0;
}
