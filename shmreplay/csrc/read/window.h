/* Reading a window: a row, and in a ring of episodes the rows linked before and after it.
 *
 * Plain rows, n-step transitions, frame stacks and sequences differ only in their plan. A group of
 * windows is walked in lockstep, so that its cache misses overlap, then copied, then validated. */
#pragma once

#include "base/cast.h"
#include "ring/ring.h"

enum { MAX_GROUP = 32 };

/* Which of a window's rows an output comes from. */
enum role {
    FIRST,     /* the first step */
    LAST,      /* the last step */
    EACH,      /* every step */
    BEFORE,    /* the stack of rows before the first step, or before each on a timeline */
    AFTER,     /* the stack that ends with the last step, or with each on a timeline */
    RETURN,    /* computed: the discounted sum of rewards */
    DISCOUNT,  /* computed: gamma ** steps, or 0 after termination */
    TRUNCATED, /* computed, for each step */
    MASK,      /* computed, for each step */
    IS_FIRST,  /* computed, for each step: it is its episode's first */
    STEP_ID,   /* computed, for each step: its id, or -1 for padding */
    GAP,       /* computed: the steps from the first observation to the future one */
    ROLES,
};

struct output {
    enum role role;
    enum type stored, type;
    size_t offset, count; /* where in a row, and how many numbers */
    size_t bytes;         /* for one window */
    u32 frames;           /* for BEFORE and AFTER: it takes the newest so many of the stack */
    bool of_partner;      /* from the second window of a pair, or the future step */
};

/* How a later step of the drawn one's episode is chosen. */
enum future { NO_FUTURE, UNIFORM, FINAL, GEOMETRIC };

struct plan {
    u32 stack;   /* rows in an observation; 0 reads no links at all */
    u32 burn_in; /* steps before the drawn one, as far as its episode has them */
    u32 steps;   /* from the drawn one on */
    u32 stride;  /* the drawn step's index in its episode is a multiple of this */
    bool may_end_early, timeline, across_episodes;
    double gamma;
    enum future future;
    double decay; /* for GEOMETRIC */
    size_t bytes; /* of all outputs, for one window */
    size_t outputs;
    struct output *output;
};

struct visit {
    const struct row *row;
    u64 stamp;
};

/* One window on its way. Step t is path[stack + t], for begin <= t < end. In a stream, the rows
 * that open episodes lie among those too. */
struct walk {
    struct visit *path;
    i64 id, at_id;
    u64 slot, at_slot; /* `at` is the row to visit next */
    u32 begin, end;
    i64 left; /* links still to follow */
    bool ok, ended;
    bool busy;       /* it failed on a row that was being rewritten, and may succeed later */
    bool unaligned;  /* it failed on the stride */
    bool is_alone;   /* it failed only for want of its partner */
    u32 gap;         /* with a future */
    size_t position; /* in the batch */
};

/* A stream is a timeline that follows its writer through resets. */
static inline bool is_stream(const struct plan *plan) {
    return plan->timeline && plan->across_episodes;
}

/* The rows that so many steps may take: in a stream, each could open an episode. */
static inline size_t room_for(const struct plan *plan, size_t steps) {
    return is_stream(plan) ? steps * (plan->stack + 1) : steps;
}

static inline size_t path_length(const struct plan *plan) {
    return plan->stack + room_for(plan, (size_t)plan->burn_in + plan->steps);
}

static inline void prefetch_row(const struct ring *ring, u64 slot) {
    prefetch_start((const char *)row_at(ring, slot), ring->stride);
}

/* Starts a walk at whatever row the slot holds. */
static inline bool walk_start(const struct ring *ring, const struct plan *plan, i64 floor, u64 slot,
                              struct walk *walk) {
    const struct row *row = row_at(ring, slot);
    u64 stamp = load_acquire(&row->stamp);
    walk->id = load_relaxed(&row->id);
    walk->slot = slot;
    walk->is_alone = false;
    walk->begin = (u32)room_for(plan, plan->burn_in);
    walk->end = walk->begin + 1;
    walk->path[plan->stack + walk->begin] = (struct visit){row, stamp};
    walk->busy = state_of(stamp) == UPDATING;
    walk->ok = is_readable(stamp) && walk->id >= floor;
    walk->unaligned = plan->stride > 1 && ((const struct step *)row)->index % plan->stride;
    if (plan->stack) walk->ok &= stamp & COUNTED && !walk->unaligned;
    return walk->ok;
}

static inline bool walk_unchanged(const struct plan *plan, const struct walk *walk) {
    for (u32 at = walk->begin; at < plan->stack + walk->end; at++)
        if (!row_unchanged(walk->path[at].row, walk->path[at].stamp)) return false;
    return true;
}
