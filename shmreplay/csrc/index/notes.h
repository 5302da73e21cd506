/* A learner's private indexes of a ring of episodes. They only save time: each may name too much,
 * never too little, and whatever they name is then read and judged like any other window.
 *
 *   Index        Answers                                  Without it
 *   shortlist    which steps may start this window?       most draws miss, as with R2D2's stride
 *   catalogue    which steps does a stride pass over?     each shortlist reads every row
 *   milestones   which episodes span this far gap?        the same, for rare pairs
 *   episodes     which id lies so many steps on?          a cache miss for each link to a far step
 *
 * read/picker.c and read/sample.c decide when one pays, by counting in rows looked at. */
#pragma once

#include "index/shortlist.h"

/* What one thread keeps between its reads. All zeros is a valid start. */
struct notes {
    struct episodes *episodes; /* or NULL, until a far step is asked for */
    struct catalogue catalogue;
    struct shortlist shortlist; /* only its memory outlives a call */
    u64 rows_scanned;   /* by the last resort, so that tests can tell that it was not needed */
    struct notes *next; /* for whoever keeps several */
};

static inline void notes_free(struct notes *notes) { /* which came from malloc */
    if (notes->episodes) episodes_free(notes->episodes);
    catalogue_free(&notes->catalogue);
    shortlist_free(&notes->shortlist);
    free(notes);
}
