/* Reading a group of started windows in lockstep: walk, copy, validate. */
#pragma once

#include "read/notes.h"
#include "ring/newest.h"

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
    size_t listed_at;          /* the visits when a shortlist was last made for gaps */
    bool gaps_are_sorted;      /* the pending positions go by their gaps */
    bool has_catalogue;        /* this call has brought it up to the cursor */
    size_t *pending, unfilled; /* positions */
};

bool reader_open(struct reader *reader, struct ring *ring,
                 struct request *request); /* or no memory */
static inline void reader_close(struct reader *reader) { free(reader->paths); }
void read_group(struct reader *reader, size_t n); /* the first n of its walks */

static inline bool has_partners(const struct request *request) {
    return request->gaps || request->plan->future;
}

static inline bool was_read(const struct reader *reader, size_t i) {
    return reader->walks[i].ok && (!has_partners(reader->request) || reader->partners[i].ok);
}
