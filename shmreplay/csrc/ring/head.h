/* A private copy of a step's head, for those who follow links without reading a window. */
#pragma once

#include "ring/ring.h"

struct head {
    i64 previous, next;
    u64 stamp;
    u32 index;
    bool is_step; /* or else it opens an episode */
    bool has_an_ending;
};

static inline const struct step *step_at(const struct ring *ring, u64 slot) {
    return (const struct step *)row_at(ring, slot);
}

/* For a pass over the ring. */
enum { HEADS_AHEAD = 32 };
static inline void prefetch_head(const struct ring *ring, u64 slot) {
    uintptr_t row = (uintptr_t)ring->rows + slot * ring->stride; /* which may be no slot at all */
    __builtin_prefetch((const void *)row), __builtin_prefetch((const void *)(row + STEP_BYTES - 1));
}

/* False unless the slot has that row, or had it until it was removed. */
static inline bool head_copy(const struct step *step, i64 id, struct head *head) {
    for (u64 stamp;;) {
        stamp = load_acquire(&step->row.stamp);
        if (!has_head(stamp) || load_relaxed(&step->row.id) != id) return false;
        *head = (struct head){
            load_relaxed(&step->previous),   load_acquire(&step->next),          stamp, step->index,
            stamp & (COUNTED | WAS_COUNTED), step->terminated || step->truncated};
        if (head->previous >= id) head->previous = -1; /* so that a damaged ring has no circle */
        if (row_unchanged(&step->row, stamp)) return true;
    }
}

/* The writer's next row, through a reset too; or -1. */
static inline i64 head_next_row(const struct head *head, i64 id) {
    i64 next = head->next & ~LINK_CUT;
    return next > id ? next : -1;
}

/* The episode's next step; or -1. */
static inline i64 next_step(i64 id, i64 next) {
    return next > id && !(next & LINK_CUT) ? next : -1;
}

/* Where a row has its rewards, which are floats. */
struct rewards {
    u32 offset, count;
};

static inline float reward_in(const struct step *step, struct rewards rewards, u32 at) {
    return ((const float *)((const char *)step + rewards.offset))[at];
}
