/* Following one link. It may be read from a row that is being overwritten, so it is only ever
 * used to choose a slot, which must then hold that id; validation discards the rest. */
#pragma once

#include "read/window.h"

enum { OPEN = -1, ENDED = -2 };

static inline const struct step *step_of(struct visit visit) {
    return (const struct step *)visit.row;
}

/* Linked rows are usually close, which saves a division. */
static inline void aim(const struct ring *ring, struct walk *walk, i64 id) {
    u64 slot = walk->at_slot + ((u64)id - (u64)walk->at_id);
    walk->at_slot = slot < ring->capacity ? slot : slot_of(ring, id);
    walk->at_id = id;
    prefetch_row(ring, walk->at_slot);
}

static inline bool arrive(const struct ring *ring, i64 floor, struct walk *walk,
                          struct visit *visit) {
    visit->row = row_at(ring, walk->at_slot);
    visit->stamp = load_acquire(&visit->row->stamp);
    walk->busy = state_of(visit->stamp) == UPDATING;
    return walk->ok = is_readable(visit->stamp) && load_relaxed(&visit->row->id) == walk->at_id &&
                      walk->at_id >= floor;
}

/* The id of the episode's next step, or why there is none. `alive` is a token that was alive a
 * moment ago, or 0: the lanes of one handle live and die together, and asking is a system call. */
static inline i64 successor(struct ring *ring, const struct step *step, u64 *alive) {
    if (step->terminated || step->truncated) return ENDED;
    i64 next = load_acquire(&step->next);
    if (next < 0) {
        u64 writer = step->writer;
        if ((*alive && same_stay(writer, *alive)) || token_is_alive(ring->seats, writer))
            return *alive = writer, OPEN;
        next = load_acquire(&step->next); /* it may have written more before it went */
    }
    return next < 0 || next & LINK_CUT ? ENDED : next;
}
