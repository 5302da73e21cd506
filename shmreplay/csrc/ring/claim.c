#include "ring/claim.h"

#include "base/faults.h"

/* Swaps a slot that nobody has for one that is ours. Dying after this leaves a slot that
 * recovery erases: its old row was due for eviction, or was ours to rewrite. */
bool ring_claim_stamp(struct ring *ring, struct row *row, u64 stamp, enum state state) {
    if (!compare_swap(&row->stamp, &stamp, restamp(raised(stamp), state, ring->seats->number)))
        return false;
    atomic_thread_fence(memory_order_release); /* no new byte is seen before the new stamp */
    FAULT("claim: slot taken");
    return true;
}

bool ring_slot_has_notice(struct ring *ring, u64 slot, u64 stamp) {
    const struct step *step = (const struct step *)row_at(ring, slot);
    return stamp & REMOVED && ring->episodes &&
           load_acquire(&step->next) == notice_for(load_relaxed(&step->row.id)) &&
           token_is_alive(ring->seats, step->writer);
}

static bool claim_busy_slot(struct ring *ring, struct claim claim, struct run *run) {
    struct row *row = row_at(ring, claim.slot);
    for (u32 recovered = SEATS;;) {
        u64 stamp = load_acquire(&row->stamp);
        if (!is_taken(stamp)) {
            if (load_relaxed(&row->id) > claim.id) break;     /* we were lapped */
            if (row_was_removed(row, stamp, claim.id)) break; /* see ring_mark_removed */
            /* Unless it finds no other slot, or the notices' own writers could never go on. */
            if (run->skipped < ring->capacity && ring_slot_has_notice(ring, claim.slot, stamp))
                break;
            if (ring_claim_stamp(ring, row, stamp, WRITING)) return true;
            continue;
        }
        u32 seat = seat_of(stamp);
        if (seat + 1 == run->living || seat == recovered) break;
        if (seat_recover(ring->seats, seat)) recovered = seat;
        else run->living = seat + 1;
    }
    raise_to(&ring->head->gaps_end, claim.id + 1);
    run->skipped++;
    return false;
}

/* Up to `*n` ids whose slots hold no row that has yet to be sent. */
static i64 take_free_ids(struct ring *ring, size_t *n) {
    for (i64 id = atomic_load(&ring->head->cursor);;) {
        u64 backlog = (u64)id - (u64)load_acquire(&ring->gate->sent);
        u64 room = (i64)backlog < (i64)ring->capacity ? ring->capacity - backlog : 0;
        size_t taken = *n < room ? *n : room;
        if (compare_swap(&ring->head->cursor, &id, (i64)((u64)id + taken))) return *n = taken, id;
    }
}

/* Dying with ids taken but no slots leaves those slots their old rows for another lap. */
void ring_take_ids(struct ring *ring, size_t n, struct run *run) {
    i64 first =
        ring->gate ? take_free_ids(ring, &n) : atomic_fetch_add(&ring->head->cursor, (i64)n);
    u64 id = (u64)first & (LINK_CUT - 1);
    FAULT("claim: ids taken");
    run->next = (struct claim){(i64)id, id % ring->capacity, id / ring->capacity};
    run->left = n;
}

size_t ring_claim(struct ring *shared, struct run *run, size_t most, struct claim *claims) {
    struct ring ring = geometry_of(shared);
    struct claim next = run->next;
    size_t got = 0, n = most < run->left ? most : run->left;
    for (size_t i = 0; i < n; i++) {
        prefetch_for_writing(&ring, next.slot);
        struct row *row = row_at(&ring, next.slot);
        u64 stamp = load_acquire(&row->stamp);
        bool claimed = is_unclaimed(stamp) && load_relaxed(&row->id) <= next.id &&
                       ring_claim_stamp(&ring, row, stamp, WRITING);
        if (claimed || claim_busy_slot(shared, next, run)) claims[got++] = next;
        next.id++;
        if (++next.slot == ring.capacity) next.slot = 0, next.lap++;
    }
    run->next = next;
    run->left -= n;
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
