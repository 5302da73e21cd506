/* Judging every row of a stretch of ids in one pass, without a walk for each.
 *
 * A step's reach is the number of steps that are stored from it on: one more than its successor's.
 * So the pass goes from the newest id to the oldest. It knows nothing of the rows before a step. */
#pragma once

#include "walk/walk.h"

#define UNKNOWN_REACH 0x7fffffffu /* the slot holds another lap's row, or is being written */
#define THEN_ENDS 0x80000000u     /* a flag on a reach: the episode ends after those steps */

struct backward_pass {
    struct ring *ring;
    struct plan plan;
    i64 start, end;
    u32 *reach; /* for each of those ids */
    u64 slot;   /* of the id that was judged last; at first, of the end */
    u64 stamp;  /* that it had */
    u64 alive;  /* for `successor` */
};

static inline u32 reach_after(struct backward_pass *pass, const struct step *step, i64 id) {
    const struct plan *plan = &pass->plan;
    i64 next = plan->across_episodes ? load_acquire(&step->next) & ~LINK_CUT
                                     : successor(pass->ring, step, &pass->alive);
    if (next > id && next < pass->end) return pass->reach[next - pass->start];
    return next == ENDED && !plan->across_episodes && accepts_ending(plan, step) ? THEN_ENDS : 0;
}

/* Call it for each id in turn, from the newest. A row of unknown reach passes, for a walk to judge.
 */
static inline enum obstacle judge_next(struct backward_pass *pass, i64 id) {
    enum { AHEAD = 16 };
    const struct plan *plan = &pass->plan;
    u64 slot = pass->slot = (pass->slot ? pass->slot : pass->ring->capacity) - 1;
    if (slot >= AHEAD) __builtin_prefetch(row_at(pass->ring, slot - AHEAD));
    const struct step *step = (const struct step *)row_at(pass->ring, slot);
    u64 stamp = pass->stamp = load_acquire(&step->row.stamp);
    u32 *reach = &pass->reach[id - pass->start];
    *reach = UNKNOWN_REACH;
    if (row_was_removed(&step->row, stamp, id)) *reach = 0;
    if (state_of(stamp) == EMPTY) return GONE;
    if (state_of(stamp) == WRITING || load_relaxed(&step->row.id) != id) return NO_OBSTACLE;
    if (!plan->stack) return *reach = !!(stamp & COUNTED), NO_OBSTACLE;
    u32 after = reach_after(pass, step, id);
    enum obstacle obstacle = judge_start(plan->stride, stamp, step->index);
    if (after == UNKNOWN_REACH) return obstacle;
    *reach = after + !!(stamp & COUNTED);
    return obstacle != NO_OBSTACLE ? obstacle
                                   : judge_steps(plan, *reach & ~THEN_ENDS, *reach & THEN_ENDS);
}
