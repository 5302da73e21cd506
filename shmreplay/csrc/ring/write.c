/* Claim and commit. Between the two the caller copies its fields in, and nothing can fail. */
#include "ring/write.h"

#include "base/faults.h"
#include "ring/priority.h"

/* Swaps a slot that nobody has for one that is ours. Dying after this leaves a slot that
 * recovery erases: its old row was due for eviction, or was ours to rewrite. */
bool ring_claim_stamp(struct ring *ring, struct row *row, u64 stamp, enum state state) {
    if (!compare_swap(&row->stamp, &stamp, restamp(raised(stamp), state, ring->seats->number)))
        return false;
    atomic_thread_fence(memory_order_release); /* no new byte is seen before the new stamp */
    FAULT("claim: slot taken");
    return true;
}

/* `living` is a seat already found alive, which saves a probe for each slot of a long view. */
static bool claim_slot(struct ring *ring, struct claim claim, u32 *living) {
    struct row *row = row_at(ring, claim.slot);
    for (u32 recovered = SEATS;;) {
        u64 stamp = load_acquire(&row->stamp);
        if (!is_taken(stamp)) {
            if (load_relaxed(&row->id) > claim.id) return false; /* we were lapped */
            if (ring_claim_stamp(ring, row, stamp, WRITING)) return true;
            continue;
        }
        u32 seat = seat_of(stamp);
        if (seat == *living || seat == recovered) return false;
        if (seat_recover(ring->seats, seat)) recovered = seat;
        else *living = seat;
    }
}

/* Dying with ids taken but no slots leaves those slots their old rows for another lap. */
size_t ring_claim(struct ring *ring, size_t n, struct claim *claims) {
    size_t got = 0;
    u32 living = SEATS;
    for (u64 skipped = 0; got < n && skipped <= ring->capacity;) {
        size_t wanted = n - got;
        u64 id = (u64)atomic_fetch_add(&ring->head->cursor, (i64)wanted) & (LINK_CUT - 1);
        FAULT("claim: ids taken");
        struct claim next = {(i64)id, id % ring->capacity, id / ring->capacity};
        for (size_t i = 0; i < wanted; i++) {
            prefetch_for_writing(ring, next.slot);
            if (claim_slot(ring, next, &living)) {
                claims[got++] = next;
            } else {
                raise_to(&ring->head->gaps_end, next.id + 1);
                skipped++;
            }
            next.id++;
            if (++next.slot == ring->capacity) next.slot = 0, next.lap++;
        }
    }
    return got;
}

bool ring_claim_stored(struct ring *ring, i64 id, struct claim *claim) {
    return id >= ring_floor(ring) && ring_claim_row(ring, id, claim);
}

bool ring_claim_row(struct ring *ring, i64 id, struct claim *claim) {
    *claim = (struct claim){id, slot_of(ring, id), lap_of(ring, id)};
    struct row *row = row_at(ring, claim->slot);
    u64 stamp = load_acquire(&row->stamp);
    if (is_taken(stamp) && seat_recover(ring->seats, seat_of(stamp)))
        stamp = load_acquire(&row->stamp);
    return state_of(stamp) == READY && load_relaxed(&row->id) == id &&
           ring_claim_stamp(ring, row, stamp, UPDATING);
}

void ring_commit_stamp(struct ring *ring, struct claim claim) {
    struct row *row = row_at(ring, claim.slot);
    FAULT("commit: only the stamp is left");
    store_release(&row->stamp, restamp(load_relaxed(&row->stamp), READY, 0));
}

/* Only an open link can be swapped, and it spells its own row's id, so a writer that comes late
 * cannot touch the slot's next occupant. */
static void link_from(const struct ring *ring, i64 id, i64 next) {
    if (id < 0) return;
    i64 open = ~id;
    compare_swap(&((struct step *)row_at(ring, slot_of(ring, id)))->next, &open, next);
}

/* Carries out the journal's commit. Recovery calls this too, so each step can be repeated. */
static inline void apply_journal(struct ring *ring, struct seat *owner, u64 slot) {
    struct row *row = row_at(ring, slot);
    u64 stamp = load_relaxed(&owner->journal.stamp), current = load_acquire(&row->stamp);
    i64 id = load_relaxed(&owner->journal.id);
    if (same_count(current, stamp) && state_of(current) >= WRITING) {
        store_relaxed(&row->id, id);
        FAULT("commit: id stored");
        store_release(&row->stamp, stamp);
        FAULT("commit: stamped");
    }
    store_release(&owner->size, load_relaxed(&owner->journal.size));
    FAULT("commit: counted");
    if (ring->episodes && state_of(stamp) == READY) {
        i64 previous = load_relaxed(&((struct step *)row)->previous);
        if (row_still_is(row, id)) link_from(ring, previous, stamp & COUNTED ? id : id | LINK_CUT);
        FAULT("commit: linked");
    }
    store_release(&owner->journal.slot, 0);
}

/* A commit changes the stamp, the id, the length and a link. They cannot change as one, so they
 * are first written to the journal: dying before that erases the row, dying after completes it. */
static inline void commit(struct ring *ring, struct seat *owner, u64 slot, i64 id, u64 flags) {
    struct row *row = row_at(ring, slot);
    u64 claimed = load_relaxed(&row->stamp);
    i64 floor = ring_floor(ring);
    if (load_relaxed(&owner->floor) != floor) {
        store_relaxed(&owner->size, 0);
        FAULT("commit: count restarted");
        store_release(&owner->floor, floor);
    }
    bool before = claimed & COUNTED && load_relaxed(&row->id) >= floor;
    bool after = flags & COUNTED && id >= floor;
    store_relaxed(&owner->journal.size, (i64)((u64)load_relaxed(&owner->size) + after - before));
    store_relaxed(&owner->journal.id, id);
    store_relaxed(&owner->journal.stamp, claimed >> COUNT_SHIFT << COUNT_SHIFT | flags);
    FAULT("commit: journal written");
    store_release(&owner->journal.slot, slot + 1);
    atomic_signal_fence(memory_order_seq_cst); /* death cuts the program in this order */
    FAULT("commit: journal sealed");
    apply_journal(ring, owner, slot);
}

void ring_finish_commit(struct ring *ring, struct seat *owner) {
    u64 slot = load_acquire(&owner->journal.slot) - 1;
    if (slot < ring->capacity) apply_journal(ring, owner, slot);
}

static void join_chain(struct step *step, i64 id, bool counted, struct chain *chain) {
    store_relaxed(&step->previous, chain->tail);
    store_relaxed(&step->next, ~id);
    step->writer = (u64)chain->writer;
    if (!counted) step->reward = 0, step->terminated = step->truncated = 0;
    step->index = counted ? (u32)chain->index : 0;
    chain->tail = id;
    chain->index = !counted ? 0 : step->terminated || step->truncated ? -1 : chain->index + 1;
}

void ring_commit(struct ring *ring, struct claim claim, bool counted, u32 value,
                 struct chain *chain) {
    FAULT("commit: copied");
    if (chain) join_chain((struct step *)row_at(ring, claim.slot), claim.id, counted, chain);
    if (ring->tree.leaves)
        store_relaxed(&ring->tree.leaves[claim.slot], counted ? leaf_of(claim.lap, value) : 0);
    commit(ring, ring->seats->mine, claim.slot, claim.id, counted ? READY | COUNTED : READY);
}

/* Tells samplers and sleepers about committed rows. If we die first, recovery dirties the whole
 * tree, and sleepers look again by themselves. */
void ring_announce(struct ring *ring, const struct claim *claims, size_t n, size_t counted) {
    /* A locked add, because it is also the fence between the leaves and the loads below. */
    if (ring->tree.leaves) {
        atomic_fetch_add(&ring->seats->mine->added, counted);
        fence_after_locked_instruction();
        i64 floor = ring_floor(ring);
        for (size_t i = 0; i < n; i++) {
            if (claims[i].id < floor) priority_drop_cleared(ring, claims[i].slot, floor);
            tree_touch(&ring->tree, claims[i].slot);
        }
    } else {
        count_up(&ring->seats->mine->added, counted);
    }
    FAULT("commit: announced");
    bell_ring(ring->seats->control);
}

void ring_erase(struct ring *ring, struct seat *owner, u64 slot) {
    pool_release(&ring->pool, slot, references_at(ring, slot));
    if (ring->tree.leaves) {
        atomic_store(&ring->tree.leaves[slot], 0);
        tree_touch(&ring->tree, slot);
    }
    commit(ring, owner, slot, load_relaxed(&row_at(ring, slot)->id), EMPTY);
}

void ring_abandon(struct ring *ring, struct claim claim) {
    raise_to(&ring->head->gaps_end, claim.id + 1);
    ring_erase(ring, ring->seats->mine, claim.slot);
}

/* Dying here changes nothing: a dead writer's open link counts as cut, and recovery undefers. */
void ring_end_chain(struct ring *ring, struct chain *chain, bool deferring) {
    link_from(ring, chain->tail, LINK_CUT);
    FAULT("chain: cut");
    for (i64 id = chain->tail; deferring && id >= 0;) {
        struct step *step = (struct step *)row_at(ring, slot_of(ring, id));
        if (!row_still_is(&step->row, id)) break;
        i64 previous = load_relaxed(&step->previous);
        priority_undefer(ring, id);
        id = row_still_is(&step->row, id) && previous < id ? previous : -1;
    }
    chain->tail = chain->index = -1;
}
