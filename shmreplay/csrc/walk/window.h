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
    JOINED,    /* on a timeline: the stack before each step, and the one that ends with the last */
    RETURN,    /* computed: the discounted sum of rewards */
    DISCOUNT,  /* computed: gamma ** steps, or 0 after termination */
    TRUNCATED, /* computed, for each step */
    MASK,      /* computed, for each step or offset */
    NEXT_MASK, /* computed, for each offset of AFTER */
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
    u32 frames;           /* for a stack: how many of its newest rows to take */
    bool of_partner;      /* from the second window of a pair, or the future step */
    bool in_store;        /* the row has only a reference to it */
    bool for_later;       /* it is such a reference, for unpack_later */
    bool once;            /* for a stack on a timeline: only the first step's */
    /* Distances in steps from the row that the role names, or NULL. Not for a timeline. A distance
     * that leaves the episode reads its first or last row instead. */
    int32_t *offsets;
    size_t times;
};

/* How a later step of the drawn one's episode is chosen. */
enum future { NO_FUTURE, UNIFORM, FINAL, GEOMETRIC };

struct plan {
    u32 stack;   /* rows in an observation; 0 reads no links at all */
    u32 burn_in; /* steps before the drawn one, as far as its episode has them */
    u32 steps;   /* from the drawn one on */
    u32 stride;  /* the drawn step's index in its episode is a multiple of this */
    u32 n_step;  /* of those, the ones that a transition spans */
    bool may_end_early, timeline, across_episodes;
    bool only_if_terminated; /* it may end early, but not at a time limit */
    bool repeats_edges;      /* on a timeline, in place of zeros */
    double gamma;
    enum future future;
    double decay;                /* for GEOMETRIC */
    size_t bytes, stored_values; /* of all outputs, for one window */
    size_t outputs;
    struct output *output;
};

/* Why a window cannot be read. _reading/reasons.py has the words for each. */
enum obstacle {
    GONE,       /* its row is not stored */
    BUSY,       /* one of its rows was being rewritten */
    TAKEN_OUT,  /* one of its rows was removed */
    NOT_A_STEP, /* its row opens an episode */
    UNALIGNED,
    NO_FRAMES, /* a row before it, or within it, has been evicted */
    STILL_OPEN,
    TOO_SHORT,
    NO_PARTNER,
    NO_MASS,
    NO_OBSTACLE,
};

/* The rule for which steps can be drawn. Walks apply it as they go, and lists to what they know.
 * Beyond it, a window needs only that its rows are stored. */

static inline enum obstacle judge_start(u32 stride, u64 stamp, u32 index) {
    return !(stamp & COUNTED) ? NOT_A_STEP : stride > 1 && index % stride ? UNALIGNED : NO_OBSTACLE;
}

static inline bool needs_end(const struct plan *plan) {
    return plan->future == UNIFORM || plan->future == FINAL;
}

/* Whether the window may be cut short by an episode that ends with this step. */
static inline bool accepts_ending(const struct plan *plan, const struct step *last) {
    return !plan->only_if_terminated || last->terminated;
}

/* For a step that has so many steps stored from it on, after which its episode has ended or not. */
static inline enum obstacle judge_steps(const struct plan *plan, u32 steps, bool then_ends) {
    if (!then_ends) return steps < plan->steps || needs_end(plan) ? STILL_OPEN : NO_OBSTACLE;
    return steps < plan->steps && !plan->may_end_early ? TOO_SHORT : NO_OBSTACLE;
}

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
    enum obstacle obstacle; /* unless it is ok */
    u32 gap;                /* with a future */
    size_t position;        /* in the batch */
};

static inline bool walk_meets(struct walk *walk, enum obstacle obstacle) {
    walk->obstacle = obstacle;
    return walk->ok = obstacle == NO_OBSTACLE;
}

/* The plan of the steps that can start these windows, or pairs of them. */
static inline struct plan plan_of_starts(const struct plan *plan, u32 least_gap) {
    struct plan spanning = *plan;
    spanning.steps += least_gap;
    return spanning;
}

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

static inline enum obstacle why_unreadable(u64 stamp, bool has_the_id, enum obstacle otherwise) {
    return state_of(stamp) == UPDATING     ? BUSY
           : stamp & REMOVED && has_the_id ? TAKEN_OUT
                                           : otherwise;
}

/* Starts a walk at whatever row the slot holds. */
static inline bool walk_start(const struct ring *ring, const struct plan *plan, i64 floor, u64 slot,
                              struct walk *walk) {
    const struct row *row = row_at(ring, slot);
    u64 stamp = load_acquire(&row->stamp);
    walk->id = load_relaxed(&row->id);
    walk->slot = slot;
    walk->begin = (u32)room_for(plan, plan->burn_in);
    walk->end = walk->begin + 1;
    walk->path[plan->stack + walk->begin] = (struct visit){row, stamp};
    if (!is_readable(stamp) || walk->id < floor)
        return walk_meets(walk, why_unreadable(stamp, walk->id >= floor, GONE));
    if (!plan->stack) return walk_meets(walk, NO_OBSTACLE);
    return walk_meets(walk, judge_start(plan->stride, stamp, ((const struct step *)row)->index));
}

static inline bool walk_unchanged(const struct plan *plan, const struct walk *walk) {
    for (u32 at = walk->begin; at < plan->stack + walk->end; at++)
        if (!row_unchanged(walk->path[at].row, walk->path[at].stamp)) return false;
    return true;
}
