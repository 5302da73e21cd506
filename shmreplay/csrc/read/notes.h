#pragma once

#include "read/episodes.h"
#include "read/shortlist.h"

/* What one thread keeps between its reads of episodes. All zeros is a valid start. */
struct notes {
    struct episodes *episodes; /* or NULL, until a far step is asked for */
    struct catalogue catalogue;
    struct shortlist shortlist; /* only its memory outlives a call */
    struct notes *next;         /* for whoever keeps several */
};
void notes_free(struct notes *notes); /* which came from malloc */
