/* Writing rows. All serial. Claims are made between ring_begin and ring_end, and each is committed.
 */
#pragma once

#include "base/bytes.h"
#include "ring/ring.h"

enum { WRITE_AHEAD = 48 };

/* One writer's place in a ring of episodes. Private to its process. */
struct chain {
    i64 writer; /* a token */
    i64 tail;   /* id of its last row, or -1 */
    i64 index;  /* of its next step in the episode, or -1 between episodes */
};

/* A slot that this handle may write, and the id that its row will have. */
struct claim {
    i64 id;
    u64 slot, lap;
};

/* Consecutive ids that this handle has taken, and whose slots it has yet to claim. */
struct run {
    struct claim next;
    size_t left;
    u64 skipped; /* ids whose slots were in use, over all the runs of one call */
    u32 living;  /* a seat found alive, plus one: saves a probe for each slot of a long view */
};

/* Fetches the lines of a slot a little further on: a compare-and-swap would stall on each. */
static inline void prefetch_for_writing(const struct ring *ring, u64 slot) {
    if (slot + WRITE_AHEAD >= ring->capacity) return;
    char *later = (char *)row_at(ring, slot + WRITE_AHEAD);
    for (u64 at = 0; at < ring->stride && at < 256; at += 64) prefetch_to_write(later + at);
}

/* What each of some claimed rows is to be. */
struct rows {
    const u32 *values; /* for the leaves */
    size_t value_step; /* 0: the same for every row */
    struct chain *chains;
    const i64 *lanes;   /* each row's chain, or NULL for the first */
    const i64 *indexes; /* in its episode, -1 for an opening row; or NULL to follow the chain */
};

bool ring_claim_stamp(struct ring *ring, struct row *row, u64 stamp, enum state state);
void ring_take_ids(struct ring *ring, size_t n, struct run *run);
size_t ring_claim(struct ring *ring, struct run *run, size_t most, struct claim *claims);
/* Commits them as `rows` says from its row `first` on, and returns how many are counted. */
size_t ring_commit(struct ring *ring, const struct claim *claims, size_t n, const struct rows *rows,
                   size_t first);
void ring_announce(struct ring *ring, const struct claim *claims, size_t n, size_t counted);
bool ring_claim_stored(struct ring *ring, i64 id, struct claim *claim);
bool ring_claim_row(struct ring *ring, i64 id, struct claim *claim); /* even if it was cleared */
void ring_abandon(struct ring *ring, struct claim claim);            /* instead of ring_commit */
void ring_commit_stamp(struct ring *ring, struct claim claim);    /* if no count or link changes */
void ring_erase(struct ring *ring, struct seat *owner, u64 slot); /* a slot that owner claimed */
void ring_finish_commit(struct ring *ring, struct seat *owner);
void ring_end_chain(struct ring *ring, struct chain *chain, bool deferring);
