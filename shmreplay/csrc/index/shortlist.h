/* When most of the mass lies on steps that cannot start a window, drawing from the tree keeps
 * missing. A shortlist names the steps that may, with their masses, to draw from instead:
 *
 * - The newest steps lack their successors, and have the default priority, which may be far above
 *   the others'. So the newest ids are listed one by one, and the tree serves for the older ones.
 * - Steps that a stride passes over keep the default for good. So the older ids are listed too,
 *   from a catalogue.
 * - Only the longest episodes span a far gap. So every id that has enough steps ahead is listed,
 *   from the milestones that lead to those episodes.
 *
 * It leaves out only steps that were certain to fail, so the odds of the rest do not change. Rows
 * that come after it was made are not drawn. */
#pragma once

#include "index/catalogue.h"
#include "index/episodes.h"

/* Why rows were left out: by the list, and later by the sampler that draws from it. */
struct census {
    u64 obstacles[NO_OBSTACLE]; /* how many steps met each */
    u64 seen;                   /* rows that count, and could be read */
    u32 longest;                /* the greatest reach */
};

struct shortlist {
    struct entry {
        u64 leaf;
        u32 slot, reach; /* the steps that are stored from it on */
    } *entries;
    double *sums; /* a binary tree from 1, each node summed afresh; entry i's mass is at n + i */
    size_t n, room;
    i64 start;            /* the newest ids begin here */
    u64 newest;           /* how many ids its scope asked for */
    bool lists_all;       /* or else older rows are left to the tree */
    struct census census; /* of the newest ids */
    u32 *reach;           /* scratch space, for each of the newest ids */
    size_t reach_room;
};

/* What to list. */
struct scope {
    const struct plan *plan;
    const struct set *left_out; /* rows that have already failed in this call */
    i64 least_id;
    u64 newest;                  /* how many ids */
    struct catalogue *catalogue; /* or NULL, to leave the older ones out of it */
    const struct milestones
        *milestones;           /* or NULL; for a plan of more steps than lie between two */
    struct episodes *episodes; /* to look the milestones up in */
};

bool shortlist_make(struct shortlist *list, struct ring *ring,
                    struct scope scope); /* or no memory */
void shortlist_free(struct shortlist *list);

static inline double shortlist_mass(const struct shortlist *list) {
    return list->n ? list->sums[1] : 0;
}
static inline struct pick pick_of(struct entry entry) {
    return (struct pick){entry.slot, entry.leaf};
}
size_t shortlist_draw(const struct shortlist *list, u64 *random); /* it must have some mass */
void shortlist_strike(struct shortlist *list, size_t entry);
static inline bool shortlist_has(const struct shortlist *list, size_t entry) {
    return list->sums[list->n + entry] > 0;
}
void shortlist_narrow(struct shortlist *list, u32 gap); /* to the entries that span it */
