/* The invariants of a quiet ring. */
#include "ring/check.h"

#include <math.h>

#include "ring/tree_lock.h"

static const char *check_leaf(const struct ring *ring, u64 slot, i64 id, bool counted) {
    u64 leaf = atomic_load(&ring->tree.leaves[slot]);
    if (!counted) return leaf ? "a slot with nothing to draw has no leaf" : NULL;
    if (!leaf_has_lap(leaf, lap_of(ring, id))) return "a leaf has its row's lap";
    return isfinite(leaf_mass(leaf)) ? NULL : "a mass is finite";
}

static const char *check_links(const struct ring *ring, u64 slot, i64 id, i64 floor) {
    struct step *step = (struct step *)row_at(ring, slot);
    i64 previous = load_relaxed(&step->previous), next = load_relaxed(&step->next);
    if (previous >= id || (next < 0 ? next != ~id : next != LINK_CUT && (next & ~LINK_CUT) <= id))
        return "links lead back to older rows and on to newer ones";
    u64 stamp, before_slot = slot_of(ring, previous);
    if (previous < 0 || ring_id_at(ring, before_slot, floor, &stamp) != previous) return NULL;
    struct step *before = (struct step *)row_at(ring, before_slot);
    if (before->writer != step->writer || (load_relaxed(&before->next) & ~LINK_CUT) != id)
        return "linked rows have one writer and name each other";
    bool counted = load_relaxed(&step->row.stamp) & COUNTED;
    if (counted && stamp & COUNTED && step->index != before->index + 1)
        return "an episode's steps are numbered in order";
    return NULL;
}

static const char *check_slot(const struct ring *ring, u64 slot, i64 floor, i64 *size, u64 *held) {
    u64 stamp;
    i64 id = ring_id_at(ring, slot, floor, &stamp);
    if (state_of(stamp) > UPDATING) return "a stamp has a known state";
    if (is_taken(stamp) && !seat_is_alive(ring->seats, seat_of(stamp)))
        return "a taken slot has a living owner";
    if (state_of(stamp) >= WRITING) return "no row is being written (is the buffer quiet?)";
    *held += state_of(stamp) == HELD;
    bool counted = id >= 0 && stamp & COUNTED;
    *size += counted;
    if (id >= 0 && slot_of(ring, id) != slot) return "a row is in the slot that its id names";
    if (id >= atomic_load(&ring->head->cursor)) return "every id is below the cursor";
    const char *broken = ring->tree.leaves ? check_leaf(ring, slot, id, counted) : NULL;
    return broken || id < 0 || !ring->episodes ? broken : check_links(ring, slot, id, floor);
}

static const char *check_pool(const struct ring *ring, i64 *slot) {
    const struct pool *pool = &ring->pool;
    i64 linked = 0;
    for (*slot = 0; pool->fields && (u64)*slot < ring->capacity; ++*slot) {
        for (u32 field = 0; field < pool->fields; field++) {
            struct reference reference = references_at(ring, (u64)*slot)[field];
            u32 blocks = pool_blocks_for(pool, reference.length);
            if (blocks && (blocks > pool->blocks || reference.slot != *slot ||
                           !pool_copy(pool, reference, NULL)))
                return "a compressed value's blocks belong to its slot";
            linked += blocks;
        }
    }
    *slot = -1;
    return linked == pool_census(pool) ? NULL : "every block is in a value, or can be found free";
}

static bool tree_is_sound(struct ring *ring) {
    struct tree spare, fresh;
    const struct tree *tree = tree_acquire(ring, &spare);
    if (!tree) return true;
    bool sound = true;
    if (tree_build_private(tree, &fresh)) {
        sound = tree_same_nodes(tree, &fresh);
        tree_free_private(&fresh);
    }
    tree_release(ring, tree, &spare);
    return sound;
}

const char *ring_check(struct ring *ring, i64 *slot) {
    seats_patrol(ring->seats, EVERYONE);
    i64 floor = ring_floor(ring), size = 0;
    u64 held = 0;
    for (*slot = 0; (u64)*slot < ring->capacity; ++*slot) {
        const char *broken = check_slot(ring, (u64)*slot, floor, &size, &held);
        if (broken) return broken;
    }
    *slot = -1;
    if (floor > atomic_load(&ring->head->cursor)) return "the floor is not above the cursor";
    if (size != ring_tally(ring)) return "the length is the number of stored rows";
    for (u32 number = 0; number < seats_used(ring->seats); number++)
        held -= atomic_load(&ring->seats->all[number].held);
    if (held) return "the seats account for every held slot";
    if (ring->tree.leaves && !tree_is_sound(ring)) return "every node is the sum of its children";
    return check_pool(ring, slot);
}
