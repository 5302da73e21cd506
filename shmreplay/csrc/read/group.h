/* Reading a group of started windows in lockstep: walk, copy, validate. */
#pragma once

#include "index/notes.h"
#include "read/copy.h"
#include "ring/newest.h"

struct request {
    const struct plan *plan;
    size_t n;
    char **data;          /* an array for each of the plan's outputs */
    i64 *ids;             /* negative at a position that is still to fill */
    float *probabilities; /* set by sample_fill, for the positions that it fills */
    bool pairs;
    u32 least_gap, most_gap;
    struct notes *notes;
    struct newest among;
    bool replace;
    bool anew; /* fill every position, whatever its id */
    u64 random;
    /* Set if it falls short: */
    bool raced; /* a window changed under us, so that another try may do better */
    u64 unseen; /* rows that count in the length, and were being rewritten */
    struct census census;
};

/* A group of windows being read. */
struct reader {
    struct ring *ring;
    struct request *request;
    struct episodes *episodes; /* or NULL: partners are not looked up */
    i64 floor;
    size_t group;
    size_t visits, budget; /* rows looked at, and how many we can afford: each success earns more */
    struct walk walks[MAX_GROUP], partners[MAX_GROUP];
    struct visit *paths;
    struct unpacker unpacker;
    i64 *gaps;                 /* for pairs: the steps from each position's window to its partner */
    bool gaps_are_sorted;      /* the pending positions go by their gaps */
    bool has_catalogue;        /* this call has brought it up to the cursor */
    size_t *pending, unfilled; /* positions */
};

bool reader_open(struct reader *reader, struct ring *ring,
                 struct request *request);        /* or no memory */
bool reader_close(struct reader *reader);         /* false if memory ran out meanwhile */
void read_group(struct reader *reader, size_t n); /* the first n of its walks */
