/* A clear raises the floor. An eviction is a claim and a commit like a write's; it is for a
 * store that runs out of room before the ring's slots do. */
#include "ring/evict.h"

#include "base/faults.h"
#include "ring/changes.h"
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

bool ring_evict(struct ring *ring, i64 id) {
    struct claim claim;
    ring_begin(ring);
    bool claimed = ring_claim_row(ring, id, &claim);
    if (claimed) {
        stored_free(ring, claim.slot);
        ring_erase(ring, ring->seats->mine, claim.slot, 0);
        changes_note(ring, &id, 1, 0);
    }
    ring_end(ring);
    return claimed;
}

/* Where the ids begin whose slots may have rows, cleared ones too. */
static i64 first_in_use(const struct ring *ring, i64 cursor) {
    i64 lapped = cursor > (i64)ring->capacity ? cursor - (i64)ring->capacity : 0;
    i64 emptied = atomic_load(&ring->head->emptied);
    return emptied > lapped ? emptied : lapped;
}

/* Whether this id's slot is empty for the rest of its lap. A writer that has taken the id may be
 * slow, or dead. So a slot that it has not claimed gets a later id, and the writer skips it. */
static bool empty_for_good(struct ring *ring, i64 id, i64 floor) {
    struct row *row = row_at(ring, slot_of(ring, id));
    u64 stamp = load_acquire(&row->stamp);
    i64 last = load_relaxed(&row->id);
    if (last > id) return true;
    if (state_of(stamp) != EMPTY) return false;
    if (id < floor || (last == id && stamp)) return row_unchanged(row, stamp);
    if (ring_slot_has_notice(ring, slot_of(ring, id), stamp)) return false;
    ring_begin(ring);
    bool claimed = ring_claim_stamp(ring, row, stamp, WRITING);
    if (claimed) {
        store_relaxed(&row->id, id + 1);
        FAULT("evict: unused id closed");
        store_release(&row->stamp, restamp(raised(stamp), EMPTY, 0));
    }
    ring_end(ring);
    return claimed;
}

/* So that readers need not look at the slots that eviction has left behind. */
static void note_emptied(struct ring *ring) {
    i64 cursor = atomic_load(&ring->head->cursor), passed = atomic_load(&ring->head->evicted);
    i64 id = first_in_use(ring, cursor), floor = ring_floor(ring);
    while (id < passed && id < cursor && empty_for_good(ring, id, floor)) id++;
    raise_to(&ring->head->emptied, id);
}

/* The row in this id's slot, if it is no newer and could be evicted now; or -1. */
static i64 evictable(const struct ring *ring, i64 id, i64 spared) {
    u64 stamp;
    i64 stored = ring_id_at(ring, slot_of(ring, id), 0, &stamp);
    return stored > id || stored == spared || state_of(stamp) != READY ? -1 : stored;
}

/* Returns the id of the row that it evicted from the slots of ids below `end`, or -1. To `resume`
 * is to look only at the oldest of those that were passed over before. */
static i64 evict_first(struct ring *ring, bool resume, i64 end, i64 spared) {
    i64 cursor = atomic_load(&ring->head->cursor), passed = atomic_load(&ring->head->evicted);
    i64 kept = ring->gate ? load_acquire(&ring->gate->sent) : cursor;
    for (i64 id = first_in_use(ring, cursor); id < end && id < kept;
         id = resume && passed > id ? passed : id + 1) {
        i64 stored = evictable(ring, id, spared);
        if (stored < 0) continue;
        raise_to(&ring->head->evicted, id + 1); /* first, so that a missing row is explained */
        if (ring_evict(ring, stored)) return note_emptied(ring), stored;
    }
    return -1;
}

bool ring_evict_cleared(struct ring *ring) {
    i64 floor = ring_floor(ring);
    if (evict_first(ring, true, floor, -1) >= 0) return true;
    raise_to(&ring->head->evicted, floor);
    if (floor) note_emptied(ring);
    return false;
}

static bool others_keep_room(const struct ring *ring) {
    for (u32 number = 0, used = seats_used(ring->seats); number < used; number++) {
        const struct seat *seat = &ring->seats->all[number];
        u32 jobs = load_acquire(&seat->busy) % DEFERRING;
        if (load_acquire(&seat->held) || jobs > (seat == ring->seats->mine)) return true;
    }
    return false;
}

bool ring_can_free(struct ring *ring, const struct store *store, u64 bytes, i64 spared) {
    if (!others_keep_room(ring)) return true;
    i64 cursor = atomic_load(&ring->head->cursor);
    u64 found = 0;
    for (i64 id = first_in_use(ring, cursor); id < cursor && found < bytes; id++)
        if (evictable(ring, id, spared) >= 0) found += stored_room(ring, slot_of(ring, id), store);
    return found >= bytes || (seats_patrol(ring->seats, MID_CALL) && !others_keep_room(ring));
}

/* Rows that were busy or held when their turn came are looked for again, and the dead recovered. */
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
