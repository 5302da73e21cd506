/* Changes to leaves. Each is one compare-and-swap on a word that names the row's lap, so it
 * cannot land on a newer row. Dying before the dirty bit is set is mended by recovery. */
#include "ring/priority.h"

#include "base/bytes.h"
#include "base/faults.h"
#include "ring/changes.h"

static u32 given(float mass) {
    u32 bits;
    memcpy(&bits, &mass, sizeof bits);
    return bits | GIVEN;
}

bool priority_value(const struct ring *ring, double priority, u32 *value) {
    if (!(priority >= 0 && priority <= DBL_MAX)) return false;
    double base = priority + ring->eps, exact = power_of(base, ring->alpha);
    if (!(exact <= FLT_MAX)) return false;
    *value = given(base > 0 && exact < FLT_MIN ? FLT_MIN : (float)exact); /* small is not never */
    return true;
}

size_t priority_values(const struct ring *ring, const double *priorities, size_t n, u32 *values) {
    for (size_t i = 0; i < n; i++)
        if (!priority_value(ring, priorities[i], &values[i])) return i;
    return n;
}

static bool update_leaf(const struct ring *ring, i64 id, u32 value) {
    u64 slot = slot_of(ring, id), lap = lap_of(ring, id);
    _Atomic u64 *place = &ring->tree.leaves[slot];
    u64 leaf = atomic_load(place);
    do {
        if (!leaf || !leaf_has_lap(leaf, lap) || id < ring_floor(ring)) return false;
    } while (!compare_swap(place, &leaf, leaf_of(lap, value)));
    FAULT("priority: leaf swapped");
    tree_touch(&ring->tree, slot);
    return true;
}

/* Laps repeat after 2**32, so an id from long before the cursor, or after it, is checked against
 * its row. The others are spared that cache miss. */
static bool may_be_stored(const struct ring *ring, i64 id, i64 cursor) {
    return (u64)cursor - (u64)id - 1 < (u64)1 << 31 ||
           load_relaxed(&row_at(ring, slot_of(ring, id))->id) == id;
}

size_t priority_update(struct ring *ring, size_t n, const i64 *ids, const u32 *values) {
    size_t applied = 0, stale = 0;
    i64 cursor = atomic_load(&ring->head->cursor);
    ring_begin(ring);
    for (size_t i = 0; i < n; i++) {
        if (i + 16 < n) prefetch_to_write(&ring->tree.leaves[slot_of(ring, ids[i + 16])]);
        i64 id = ids[i];
        if (id < 0) continue;
        if (may_be_stored(ring, id, cursor) && update_leaf(ring, id, values[i])) applied++;
        else stale++;
    }
    changes_note(ring, ids, n, ONLY_PRIORITY);
    ring_end(ring);
    count_up(&ring->seats->mine->updated, applied);
    count_up(&ring->seats->mine->stale_updates, stale);
    return applied;
}

/* A deferred step has no mass and none given. It gets the default when its writer ends. */
void priority_undefer(const struct ring *ring, i64 id) {
    u64 slot = slot_of(ring, id), deferred = leaf_of(lap_of(ring, id), 0);
    if (!compare_swap(&ring->tree.leaves[slot], &deferred, deferred | priority_default(ring)))
        return;
    FAULT("priority: undeferred");
    tree_touch(&ring->tree, slot);
    changes_note(ring, &id, 1, ONLY_PRIORITY);
}

void priority_drop_cleared(const struct ring *ring, u64 slot, i64 floor) {
    _Atomic u64 *place = &ring->tree.leaves[slot];
    for (u64 leaf = atomic_load(place); leaf;) {
        i64 id = atomic_load(&row_at(ring, slot)->id);
        /* A leaf ahead of its row belongs to a writer that has yet to look at the floor. In a
         * slot that was never written the id reads 0, which has the first lap but no row. */
        if (id >= floor || slot_of(ring, id) != slot || !leaf_has_lap(leaf, lap_of(ring, id)))
            return;
        if (!compare_swap(place, &leaf, 0)) continue;
        FAULT("priority: leaf dropped");
        tree_touch(&ring->tree, slot);
        return;
    }
}
