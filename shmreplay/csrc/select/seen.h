/* What a selection has seen in each slot.
 *
 * A selection is private to one process, and nothing here is safe in two threads at once. Its
 * parts:
 *
 *   follow    learns what has changed, and asks for a verdict on each new or changed step
 *   endings   knows each step's episode, and when that has ended
 *   members   the steps that were chosen, in groups, each with its mass
 *   windows   which steps have a given window
 *   odds      for one window: the sums of those members' masses
 *   choose    draws from these
 *
 * After a failed allocation they only avoid harm, and `follow` then starts again from nothing. */
#pragma once

#include "ring/head.h"

/* A mark: the low bits of the row's count (23) and of its lap (3), and these flags. */
enum {
    SEEN = 1,    /* or else the rest, but for PENDING, is 0 */
    IS_STEP = 2, /* or a plain row; it does not just open an episode */
    ENDS = 4,    /* its episode goes no further */
    AWAITED = 8, /* it awaits a verdict */
    JUDGED = 16,
    PENDING = 32, /* the slot was being written, and is listed for another look */
    LAP_SHIFT = 6,
    WHICH_ROW = 7 << LAP_SHIFT | SEEN,
    VERSION_SHIFT = 9,
};

struct sight {
    u32 mark;
    u32 place; /* in its group, plus one; or 0 if it is no member */
};

struct seen {
    struct ring *ring;
    u64 capacity; /* the ring's */
    struct sight *slots;
    i64 end;       /* no id from here on has been seen */
    i64 lap_start; /* the id in slot 0 of a recent lap, which saves divisions */
    u64 lap;
    u64 changes; /* raised whenever a row comes or goes */
    bool is_short_of_memory;
};

struct spot {
    u64 slot;
    u32 which; /* the WHICH_ROW bits of its mark, once it has been seen */
};

static inline struct spot spot_of(const struct seen *seen, i64 id) {
    u64 capacity = seen->capacity, slot = (u64)id - (u64)seen->lap_start, lap = seen->lap;
    if (slot >= capacity) slot += capacity, lap--;
    if (slot >= capacity) slot = (u64)id % capacity, lap = (u64)id / capacity;
    return (struct spot){slot, (u32)(lap & 7) << LAP_SHIFT | SEEN};
}

static inline bool has_seen(const struct seen *seen, i64 id, u64 *slot) {
    if (id < 0) return false;
    struct spot spot = spot_of(seen, id);
    return (seen->slots[*slot = spot.slot].mark & WHICH_ROW) == spot.which;
}

static inline bool seen_head(const struct seen *seen, i64 id, u64 *slot, struct head *head) {
    return has_seen(seen, id, slot) && head_copy(step_at(seen->ring, *slot), id, head);
}

static inline u32 version_of(u64 stamp) { return (u32)(stamp >> COUNT_SHIFT) << VERSION_SHIFT; }
static inline bool has_version(u32 mark, u64 stamp) {
    return !((mark ^ version_of(stamp)) >> VERSION_SHIFT);
}

/* Passes on whether an allocation succeeded. */
static inline bool had_memory(struct seen *seen, bool succeeded) {
    seen->is_short_of_memory |= !succeeded;
    return succeeded;
}
