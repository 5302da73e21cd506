/* Finding the rows of windows. A link may be read from a row that is being overwritten, so it is
 * only ever used to choose a slot, which must then hold that id; validation discards the rest. */
#pragma once

#include "walk/window.h"

enum { OPEN = -1, ENDED = -2 };

static inline const struct step *step_of(struct visit visit) {
    return (const struct step *)visit.row;
}

/* The id of the episode's next step, or why there is none. `alive` is a token that was alive a
 * moment ago, or 0: all writers of one handle die together, and asking is a system call. */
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

/* These take started walks, give an obstacle to those that fail, and return the rows visited. */
size_t walk_windows(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                    struct walk *walks);
size_t walk_streams(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                    struct walk *walks);
size_t walk_to_partners(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                        const struct walk *walks, const i64 *gaps, struct walk *partners);
