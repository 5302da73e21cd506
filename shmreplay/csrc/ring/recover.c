/* Cleaning up after a seat's owner, with that seat's lock held. Every step can be repeated, and
 * `busy` and `held` are cleared last, so a recoverer that dies leaves the job to the next. */
#include "ring/recover.h"

#include <math.h>

#include "base/faults.h"
#include "base/linux.h"
#include "ring/priority.h"
#include "ring/stored.h"
#include "ring/tree_lock.h"
#include "ring/write.h"

static bool take_back(struct ring *ring, u32 number, u64 slot) {
    struct row *row = row_at(ring, slot);
    u64 stamp = load_acquire(&row->stamp);
    if (!is_taken(stamp) || seat_of(stamp) != number) return false;
    if (state_of(stamp) == HELD) {
        store_release(&row->stamp, restamp(stamp, READY, 0));
    } else {
        stored_forget(ring, slot);
        ring_erase(ring, &ring->seats->all[number], slot, has_head(stamp) ? REMOVED : 0);
    }
    FAULT("recover: slot taken back");
    return true;
}

/* A writer that died before it could drop a step: see look_for_notice. This takes that for it. */
static void claim_if_unwanted(struct ring *ring, u32 number, u64 token, u64 slot) {
    struct step *step = (struct step *)row_at(ring, slot);
    u64 stamp = load_acquire(&step->row.stamp);
    i64 previous = load_relaxed(&step->previous);
    if (state_of(stamp) != READY || !(stamp & COUNTED) || !same_stay(step->writer, token) ||
        load_relaxed(&step->next) >= 0 || previous < 0)
        return;
    struct step *before = (struct step *)row_at(ring, slot_of(ring, previous));
    if (load_acquire(&before->next) == notice_for(previous))
        compare_swap(&step->row.stamp, &stamp, restamp(raised(stamp), UPDATING, number));
}

static void undefer_if_written_by(struct ring *ring, u64 token, u64 slot, i64 floor) {
    struct step *step = (struct step *)row_at(ring, slot);
    u64 stamp;
    i64 id = ring_id_at(ring, slot, floor, &stamp);
    if (id >= 0 && same_stay(step->writer, token) && row_still_is(&step->row, id))
        priority_undefer(ring, id);
}

static u64 sweep(struct ring *ring, u32 number) {
    struct seat *seat = &ring->seats->all[number];
    u64 token = token_of(number, load_relaxed(&seat->generation), 0), slots = 0;
    i64 floor = ring_floor(ring), cursor = atomic_load(&ring->head->cursor);
    raise_to(&ring->head->gaps_end, cursor); /* it may have taken ids and used none */
    ring_finish_commit(ring, seat);
    for (u64 slot = 0; slot < ring->capacity && (i64)slot < cursor; slot++) {
        if (ring->episodes) claim_if_unwanted(ring, number, token, slot);
        slots += take_back(ring, number, slot);
        if (!ring->tree.leaves) continue;
        if (floor) priority_drop_cleared(ring, slot, floor);
        if (ring->episodes) undefer_if_written_by(ring, token, slot, floor);
    }
    atomic_fetch_add(&ring->head->sweeps, 1);
    return slots;
}

u64 ring_mend(struct ring *ring, u32 number) {
    struct seat *seat = &ring->seats->all[number];
    bool unfinished = load_acquire(&seat->busy) || load_acquire(&seat->held);
    bool locked = lock_is_held_by(ring, number);
    u64 slots = unfinished ? sweep(ring, number) : 0;
    if (ring->tree.leaves && (unfinished || locked)) tree_touch_all(&ring->tree);
    stored_mend(ring, seat);
    FAULT("recover: swept");
    if (locked) lock_release(ring);
    store_release(&seat->held, 0);
    store_release(&seat->busy, 0);
    return slots;
}

void ring_patrol_now_and_then(struct ring *ring) {
    i64 now = clock_now();
    if (now < load_relaxed(&ring->next_patrol)) return;
    store_relaxed(&ring->next_patrol, now + 10 * MILLISECOND);
    seats_patrol(ring->seats, AND_SOME_MORE);
}

/* The invariants that all this restores */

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
    i64 first;
    u64 span = ring_span(ring, &first);
    if (id >= 0 && (slot + ring->capacity - slot_of(ring, first)) % ring->capacity >= span)
        return "every row is in a slot that readers look at";
    const char *broken = ring->tree.leaves ? check_leaf(ring, slot, id, counted) : NULL;
    return broken || id < 0 || !ring->episodes ? broken : check_links(ring, slot, id, floor);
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
    return stored_check(ring, slot);
}
