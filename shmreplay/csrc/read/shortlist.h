/* When most of the mass lies on steps that cannot start a window, drawing from the tree keeps
 * missing. A shortlist names the steps that may, with their masses, to draw from instead:
 *
 * - The newest steps lack their successors, and have the default priority, which may be far above
 *   the others'. So the newest ids are listed one by one, and the tree serves for the older ones.
 * - Steps that a stride passes over keep the default for good. So the older ids are listed too,
 *   from a catalogue.
 * - Only the longest episodes span a far gap. So every id that has enough steps ahead is listed,
 *   from the marks that lead to those episodes.
 *
 * It leaves out only steps that were certain to fail, so the odds of the rest do not change. Rows
 * that come after it was made are not drawn. */
#pragma once

#include "read/catalogue.h"
#include "read/episodes.h"

struct shortlist {
    struct entry {
        struct pick pick;
        double end; /* its mass, and that of the entries before it */
    } * entries;
    size_t n, room;
    i64 start;      /* the newest ids begin here */
    u64 newest;     /* as its scope asked */
    bool lists_all; /* or else older rows are left to the tree */
    u32 *reach;     /* scratch, for each of the newest ids */
    size_t reach_room;
};

/* What to list. */
struct scope {
    const struct plan *plan;
    const struct set *left_out;
    i64 least_id;
    u64 newest;                  /* how many ids */
    struct catalogue *catalogue; /* or NULL, to leave the older ones out of it */
    const struct marks *marks;   /* or NULL; for a plan of more steps than lie between two */
    struct episodes *episodes;   /* to look the marks up in */
};

bool shortlist_make(struct shortlist *list, struct ring *ring,
                    struct scope scope); /* or no memory */
void shortlist_free(struct shortlist *list);

static inline double shortlist_mass(const struct shortlist *list) {
    return list->n ? list->entries[list->n - 1].end : 0;
}
void shortlist_draw(const struct shortlist *list, u64 *random, size_t n, struct pick *picks);
