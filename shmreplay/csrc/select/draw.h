/* Filling a batch from a selection: choose, read, and choose again for those that failed. Only the
 * reading may run beside other threads' use of the selection. */
#pragma once

#include "read/group.h"
#include "select/choose.h"
#include "select/follow.h"

struct draw {
    struct selection *selection;
    struct ring *ring;
    bool asks;               /* the selection's rule does */
    struct request *request; /* as for sample_fill */
    double *corrections;     /* for each position; see `struct choice` */
    struct set avoid;
    struct choice *choices; /* for the first positions that are not filled */
    i64 *wanted;            /* for each position: the id to read now, or -1 */
    size_t chosen, unfilled;
    bool is_exhausted; /* nothing else is left to choose */
    bool is_too_light; /* a chosen row's weight was raised to FLT_MIN, so its odds are wrong */
};

bool draw_open(struct draw *draw); /* false for want of memory; close it either way */
void draw_close(struct draw *draw);
/* Whether there is anything to read. Afterwards, check `is_short_of_memory`. */
bool draw_choose(struct draw *draw);
bool draw_read(struct draw *draw); /* false for want of memory */
