/* The picker: which slots to try, uniformly or by mass, and with what probability. */
#pragma once

#include "index/shortlist.h"
#include "ring/newest.h"

enum { AHEAD = 12 }; /* how many rows early to start fetching one */

/* Costs, in rows looked at. */
enum {
    ROWS_A_DRAW = 16, /* how many can be listed in the time that one is drawn and tried */
    ALWAYS_AFFORDABLE = 4096,
};

/* Slots drawn but not yet tried. */
struct picker {
    struct pick picks[MAX_DESCENTS];
    size_t next, n;
    i64 least_id;                      /* of the newest rows, or 0 for all */
    size_t stored;                     /* how many rows there are from that id on */
    double size, total;                /* that number, but at least 1; and the mass of those rows */
    double heavy;                      /* a rejected row with this mass is worth leaving out */
    struct set left_out;               /* such rows, which would be drawn again and again */
    const struct shortlist *shortlist; /* or NULL, to draw only from the tree */
    struct misses {                    /* since the call began, or its shortlist was made */
        size_t draws, hits, unaligned;
        u32 by_age[33]; /* the other misses, by the bit length of their distance from the cursor */
    } misses;
};

void picker_open(struct picker *picker, const struct ring *ring, struct newest among,
                 size_t batch_size);
static inline void picker_close(struct picker *picker) { set_free(&picker->left_out); }

/* Replaces the picks by up to `wanted` new ones. False if there is nothing to draw. */
bool picker_refill(struct picker *picker, struct ring *ring, size_t wanted, u64 *random);
/* Notes that a pick's row, at which this walk began, could not be read. */
void picker_reject(struct picker *picker, const struct ring *ring, struct pick pick,
                   const struct walk *walk);
/* Makes a shortlist, if that costs less than the misses that `wanted` more windows would. Returns
 * its cost in rows looked at. */
size_t picker_reconsider(struct picker *picker, struct ring *ring, const struct plan *plan,
                         size_t wanted, struct shortlist *list, struct catalogue *catalogue);

/* The importance weights of a batch, whose largest is 1. */
void picker_weigh(size_t n, const float *probabilities, double beta, float *weights);
