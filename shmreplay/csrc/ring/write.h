/* Committing claimed rows. All serial. Between claim and commit the caller copies its fields in,
 * and nothing can fail. */
#pragma once

#include "ring/claim.h"

/* One writer's place in a ring of episodes. Private to its process. */
struct chain {
    i64 writer;   /* a token */
    i64 tail;     /* id of its last row, or -1 */
    i64 index;    /* of its next step in the episode, or -1 between episodes */
    i64 dropping; /* that episode was removed, so its steps are not kept */
    double total; /* of that episode's rewards */
};
enum { CHAIN_WORDS = sizeof(struct chain) / sizeof(i64) };

/* In place of an index, for the rows that open an episode. No step can follow part of a stack. */
enum { EARLIER_FRAME = -2, NEWEST_FRAME = -1 };

/* What each of some claimed rows is to be. */
struct rows {
    const u32 *values; /* for the leaves */
    size_t value_step; /* 0: the same for every row */
    struct chain *chains;
    const i64 *chain_of; /* each row's chain, or NULL for the first */
    const i64 *indexes;  /* in its episode; or NULL to follow the chain */
    bool are_imported;   /* from a file */
};

/* Commits these as `rows` says from its row `first` on, and returns how many are counted. */
size_t ring_commit(struct ring *ring, const struct claim *claims, size_t n, const struct rows *rows,
                   size_t first);
void ring_announce(struct ring *ring, const struct claim *claims, size_t n, size_t counted,
                   bool are_imported);
void ring_commit_stamp(struct ring *ring, u64 slot); /* if no count or link changes */
/* A slot that `owner` has claimed, which is left with this id. `flags` is REMOVED or 0. */
void ring_erase_as(struct ring *ring, struct seat *owner, u64 slot, i64 id, u64 flags);
static inline void ring_erase(struct ring *ring, struct seat *owner, u64 slot, u64 flags) {
    ring_erase_as(ring, owner, slot, load_relaxed(&row_at(ring, slot)->id), flags);
}
void ring_finish_commit(struct ring *ring, struct seat *owner);
void ring_end_chain(struct ring *ring, struct chain *chain, bool deferring);
