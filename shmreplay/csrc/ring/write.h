/* Writing rows. All serial. Claims are made between ring_begin and ring_end, and each is committed.
 */
#pragma once

#include "ring/ring.h"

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

/* Fetches the lines of a slot a little further on: a compare-and-swap would stall on each. */
static inline void prefetch_for_writing(const struct ring *ring, u64 slot) {
    if (slot + 8 >= ring->capacity) return;
    char *later = (char *)row_at(ring, slot + 8);
    for (u64 at = 0; at < ring->stride && at < 256; at += 64) __builtin_prefetch(later + at, 1);
}

bool ring_claim_stamp(struct ring *ring, struct row *row, u64 stamp, enum state state);
size_t ring_claim(struct ring *ring, size_t n, struct claim *claims); /* fewer if none is free */
void ring_commit(struct ring *ring, struct claim claim, bool counted, u32 value,
                 struct chain *chain);
void ring_announce(struct ring *ring, const struct claim *claims, size_t n, size_t counted);
bool ring_claim_stored(struct ring *ring, i64 id, struct claim *claim);
bool ring_claim_row(struct ring *ring, i64 id, struct claim *claim); /* even if it was cleared */
void ring_abandon(struct ring *ring, struct claim claim);            /* instead of ring_commit */
void ring_commit_stamp(struct ring *ring, struct claim claim);    /* if no count or link changes */
void ring_erase(struct ring *ring, struct seat *owner, u64 slot); /* a slot that owner claimed */
void ring_finish_commit(struct ring *ring, struct seat *owner);
void ring_end_chain(struct ring *ring, struct chain *chain, bool deferring);
