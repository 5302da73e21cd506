#include "ring/write.h"

#include "base/faults.h"
#include "base/vectors.h"
#include "ring/changes.h"
#include "ring/figures.h"
#include "ring/priority.h"
#include "ring/stored.h"

void ring_commit_stamp(struct ring *ring, u64 slot) {
    struct row *row = row_at(ring, slot);
    FAULT("commit: only the stamp is left");
    store_release(&row->stamp, restamp(load_relaxed(&row->stamp), READY, 0));
}

/* Only an open link can be swapped, and it spells its own row's id, so a writer that comes late
 * cannot touch the slot's next occupant. */
static inline bool link_from(struct row *row, i64 id, i64 next) {
    i64 open = ~id;
    return compare_swap(&((struct step *)row)->next, &open, next);
}

/* Whether the episode of this row was removed. Its slot is then free for other writers. */
static inline bool take_notice(struct row *row, i64 id) {
    i64 notice = notice_for(id);
    _Atomic i64 *next = &((struct step *)row)->next;
    return load_relaxed(next) == notice && compare_swap(next, &notice, LINK_CUT);
}

static inline struct row *row_before(const struct ring *ring, u64 slot, i64 id, i64 previous) {
    return row_at(ring, slot_near(ring, previous, slot, id));
}

/* What a commit does, as the journal has it. */
struct commit {
    u64 slot, stamp;
    i64 id, size;
};

static inline void stamp_row(struct row *row, struct commit commit) {
    store_relaxed(&row->id, commit.id);
    FAULT("commit: id stored");
    store_release(&row->stamp, commit.stamp);
    FAULT("commit: stamped");
}

/* The rest of a commit. `previous` is the step to link from, or -1. False if that failed. */
static inline bool count_and_link(const struct ring *ring, struct seat *owner, struct commit commit,
                                  i64 previous) {
    store_release(&owner->size, commit.size);
    FAULT("commit: counted");
    bool linked = true;
    if (previous >= 0) {
        linked =
            link_from(row_before(ring, commit.slot, commit.id, previous), previous,
                      commit.stamp & (COUNTED | WAS_COUNTED) ? commit.id : commit.id | LINK_CUT);
        FAULT("commit: linked");
    }
    store_release(&owner->journal.slot, 0);
    return linked;
}

/* Returns the floor, under which the seat's size is then counted. */
static inline i64 count_under_floor(const struct ring *ring, struct seat *owner) {
    i64 floor = ring_floor(ring);
    if (load_relaxed(&owner->floor) != floor) {
        store_relaxed(&owner->size, 0);
        FAULT("commit: count restarted");
        store_release(&owner->floor, floor);
    }
    return floor;
}

/* A commit changes the stamp, the id, the length and a link. They cannot change as one, so they
 * are first written to the journal: dying before that erases the row, dying after completes it. */
static inline bool commit(const struct ring *ring, struct seat *owner, i64 floor, u64 slot, i64 id,
                          u64 flags, i64 previous) {
    struct row *row = row_at(ring, slot);
    u64 claimed = load_relaxed(&row->stamp);
    bool before = claimed & COUNTED && load_relaxed(&row->id) >= floor;
    bool after = flags & COUNTED && id >= floor;
    struct commit commit = {slot, claimed >> COUNT_SHIFT << COUNT_SHIFT | flags, id,
                            (i64)((u64)load_relaxed(&owner->size) + after - before)};
    store_relaxed(&owner->journal.size, commit.size);
    store_relaxed(&owner->journal.id, id);
    store_relaxed(&owner->journal.stamp, commit.stamp);
    FAULT("commit: journal written");
    store_release(&owner->journal.slot, slot + 1);
    atomic_signal_fence(memory_order_seq_cst); /* death cuts the program in this order */
    FAULT("commit: journal sealed");
    stamp_row(row, commit);
    return count_and_link(ring, owner, commit, previous);
}

/* Each step can be repeated, and is left out if the slot has gone on to another row. */
void ring_finish_commit(struct ring *ring, struct seat *owner) {
    struct commit commit = {load_acquire(&owner->journal.slot) - 1,
                            load_relaxed(&owner->journal.stamp), load_relaxed(&owner->journal.id),
                            load_relaxed(&owner->journal.size)};
    if (commit.slot >= ring->capacity) return;
    struct row *row = row_at(ring, commit.slot);
    u64 current = load_acquire(&row->stamp);
    atomic_thread_fence(memory_order_release); /* as after a claim of our own */
    if (same_count(current, commit.stamp) && state_of(current) >= WRITING) stamp_row(row, commit);
    bool links = ring->episodes && state_of(commit.stamp) == READY;
    i64 previous = links ? load_relaxed(&((struct step *)row)->previous) : -1;
    count_and_link(ring, owner, commit, row_still_is(row, commit.id) ? previous : -1);
}

static inline void join_chain(struct step *step, i64 id, bool counted, struct chain *chain) {
    store_relaxed(&step->previous, chain->tail);
    store_relaxed(&step->next, ~id);
    step->writer = (u64)chain->writer;
    if (!counted) step->reward = 0, step->terminated = step->truncated = 0;
    step->index = counted ? (u32)chain->index : 0;
    chain->tail = id;
    bool ends = step->terminated || step->truncated || chain->index == EARLIER_FRAME;
    chain->index = ends ? -1 : counted ? chain->index + 1 : 0;
}

static inline void add_to_return(const struct ring *ring, const struct step *step,
                                 struct chain *chain) {
    chain->total = (step->index ? chain->total : 0) + step->reward;
    if (step->terminated || step->truncated)
        figures_note_episode(ring, step->index + 1ULL, chain->total);
}

/* A row that replaces a counted one changes neither the length nor a link, so it needs no journal.
 * Dying between its two stores erases it, and either id then tells recovery the same: `floor` was
 * read after the ids were taken, so a later floor lies above both. */
static inline bool replace(struct row *row, i64 id, i64 floor) {
    u64 claimed = load_relaxed(&row->stamp);
    if (!(claimed & COUNTED) || load_relaxed(&row->id) < floor) return false;
    store_relaxed(&row->id, id);
    FAULT("commit: id replaced");
    store_release(&row->stamp, restamp(claimed, READY, 0));
    return true;
}

/* A step of a removed episode is committed as removed. */
static void drop_step(struct ring *ring, i64 floor, struct claim claim, i64 previous) {
    stored_free(ring, claim.slot);
    if (ring->tree.leaves) store_relaxed(&ring->tree.leaves[claim.slot], 0);
    FAULT("commit: dropping");
    if (!commit(ring, ring->seats->mine, floor, claim.slot, claim.id, REMOVED | WAS_COUNTED,
                previous))
        take_notice(row_at(ring, slot_of(ring, previous)), previous);
}

/* For a row that could not be linked: the notice may have come while it was being committed. If we
 * die before we have taken that, recovery removes the step. */
static void look_for_notice(struct ring *ring, struct claim claim, struct chain *chain,
                            i64 previous, bool is_step) {
    struct row *before = row_at(ring, slot_of(ring, previous));
    if (load_acquire(&((struct step *)before)->next) != notice_for(previous)) return;
    FAULT("commit: notice found");
    if (is_step && ring_claim_row(ring, claim.id, &claim)) {
        stored_free(ring, claim.slot);
        ring_erase(ring, ring->seats->mine, claim.slot, REMOVED);
        changes_note(ring, &claim.id, 1, 0);
    }
    chain->dropping = is_step;
    take_notice(before, previous);
}

INLINED size_t commit_each(struct ring *shared, const struct claim *claims, size_t n,
                           const struct rows rows, size_t first) {
    const struct ring ring = geometry_of(shared);
    _Atomic u64 *leaves = shared->tree.leaves;
    struct seat *mine = ring.seats->mine;
    i64 floor = count_under_floor(shared, mine);
    i64 longest_link = rows.chains ? load_relaxed(&shared->head->longest_link) : 0;
    size_t counted_rows = 0;
    for (size_t at = first; at < first + n; at++) {
        FAULT("commit: copied");
        struct claim claim = *claims++;
        struct row *row = row_at(&ring, claim.slot);
        struct chain *chain = rows.chain_of ? &rows.chains[rows.chain_of[at]] : rows.chains;
        if (rows.indexes) {
            bool is_reset = rows.indexes[at] < 0 && chain->index > 0; /* in mid-episode */
            if (is_reset && !rows.are_imported && !chain->dropping)
                figures_note_episode(shared, (u64)chain->index, chain->total);
            chain->index = rows.indexes[at];
        }
        bool counted = !chain || chain->index >= 0;
        i64 previous = chain ? chain->tail : -1;
        if (previous >= 0 && claim.id - previous > longest_link)
            raise_to(&shared->head->longest_link, longest_link = claim.id - previous);
        counted_rows += counted;
        if (chain) {
            join_chain((struct step *)row, claim.id, counted, chain);
            if (counted && !rows.are_imported) add_to_return(shared, (struct step *)row, chain);
            bool is_told = previous >= 0 &&
                           take_notice(row_before(&ring, claim.slot, claim.id, previous), previous);
            /* An outbox's steps are dropped at the other end, and count there. */
            if ((is_told || chain->dropping) && (chain->dropping = counted) && !shared->gate) {
                drop_step(shared, floor, claim, previous);
                continue;
            }
        }
        if (leaves) {
            if (claim.slot % 8 == 0 && claim.slot + 2 * WRITE_AHEAD < ring.capacity)
                prefetch_to_write(&leaves[claim.slot + 2 * WRITE_AHEAD]);
            u64 leaf = leaf_of(claim.lap, rows.values[at * rows.value_step]);
            store_relaxed(&leaves[claim.slot], counted ? leaf : 0);
        }
        if (!chain && replace(row, claim.id, floor)) continue;
        u64 flags = READY | counted * COUNTED;
        if (!commit(&ring, mine, floor, claim.slot, claim.id, flags, previous))
            look_for_notice(shared, claim, chain, previous, counted);
    }
    return counted_rows;
}

/* Twice, so that plain rows get a loop without the tests that only steps need. */
size_t ring_commit(struct ring *ring, const struct claim *claims, size_t n, const struct rows *rows,
                   size_t first) {
    struct rows plain = {.values = rows->values, .value_step = rows->value_step};
    return rows->chains ? commit_each(ring, claims, n, *rows, first)
                        : commit_each(ring, claims, n, plain, first);
}

/* Tells samplers and sleepers about the committed rows of one run. If we die first, recovery
 * dirties the whole tree, and sleepers look again by themselves. */
void ring_announce(struct ring *ring, const struct claim *claims, size_t n, size_t counted,
                   bool are_imported) {
    if (are_imported) atomic_fetch_add(&ring->seats->control->imported, (i64)counted), counted = 0;
    /* A locked add, because it is also the fence between the leaves and the loads below. */
    if (ring->tree.leaves) {
        atomic_fetch_add(&ring->seats->mine->added, counted);
        fence_after_locked_instruction();
        i64 floor = ring_floor(ring);
        for (size_t i = 0; i < n && claims[i].id < floor; i++)
            priority_drop_cleared(ring, claims[i].slot, floor);
        u64 first = claims[0].slot, last = claims[n - 1].slot;
        if (first > last) tree_touch_slots(&ring->tree, first, ring->capacity - 1), first = 0;
        tree_touch_slots(&ring->tree, first, last);
    } else {
        count_up(&ring->seats->mine->added, counted);
    }
    /* A selection that has been here either saw our claims, or is seen by us. */
    i64 looked_at = atomic_load(&ring->head->looked_at);
    for (size_t i = 0; i < n && claims[i].id < looked_at; i++)
        changes_note(ring, &claims[i].id, 1, 0);
    FAULT("commit: announced");
    bell_ring(ring->seats->control);
}

void ring_erase_as(struct ring *ring, struct seat *owner, u64 slot, i64 id, u64 flags) {
    struct row *row = row_at(ring, slot);
    if (flags && load_relaxed(&row->stamp) & COUNTED) flags |= WAS_COUNTED;
    if (ring->tree.leaves) {
        atomic_store(&ring->tree.leaves[slot], 0);
        tree_touch(&ring->tree, slot);
    }
    commit(ring, owner, count_under_floor(ring, owner), slot, id, flags, -1);
}

/* Dying here changes nothing: a dead writer's open link counts as cut, and recovery undefers. */
void ring_end_chain(struct ring *ring, struct chain *chain, bool deferring) {
    struct row *tail = chain->tail >= 0 ? row_at(ring, slot_of(ring, chain->tail)) : NULL;
    if (tail && !link_from(tail, chain->tail, LINK_CUT)) take_notice(tail, chain->tail);
    FAULT("chain: cut");
    if (chain->index > 0) atomic_fetch_add(&ring->head->cuts, 1);
    for (i64 id = chain->tail; deferring && id >= 0;) { /* through removed episodes too */
        struct step *step = (struct step *)row_at(ring, slot_of(ring, id));
        if (!row_has_head(&step->row, id)) break;
        i64 previous = load_relaxed(&step->previous);
        priority_undefer(ring, id);
        id = row_has_head(&step->row, id) && previous < id ? previous : -1;
    }
    chain->tail = chain->index = -1;
}
