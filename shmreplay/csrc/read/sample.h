/* Filling a batch with whole windows. Safe without the GIL: all state is in the request. */
#pragma once

#include "read/episodes.h"
#include "read/shortlist.h"
#include "ring/newest.h"

/* What one thread keeps between its reads of episodes. All zeros is a valid start. */
struct notes {
    struct episodes *episodes; /* or NULL, until a far step is asked for */
    struct catalogue catalogue;
    struct shortlist shortlist; /* only its memory outlives a call */
    struct notes *next;         /* for whoever keeps several */
};
void notes_free(struct notes *notes); /* which came from malloc */

struct request {
    const struct plan *plan;
    size_t n;
    char **data;          /* an array for each of the plan's outputs */
    i64 *ids;             /* -1 marks a position that is still to fill */
    float *probabilities; /* set by sample_fill, for the positions that it fills */
    i64 *gaps;            /* for pairs: the steps from each position's window to its partner */
    u32 least_gap;
    struct notes *notes; /* for a plan that follows links */
    struct newest among;
    bool replace;
    bool busy; /* set if a window failed only because a row of it was being rewritten */
    u64 random;
};

/* Both return how many positions stay unfilled, or -1 for want of memory. */

/* Draws windows, and draws again for those that are incomplete or change while being read, which
 * leaves the distribution over the rest exact. Gives up when a scan would have been cheaper. */
i64 sample_fill(struct ring *ring, struct request *request);
/* Reads the windows at these ids, where they are not -1; or with `any_lap`, in their slots. */
i64 sample_read(struct ring *ring, struct request *request, const i64 *wanted, bool any_lap);
