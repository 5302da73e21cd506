/* Which of the steps that a selection has seen have one window, by the rule in walk/window.h.
 *
 * A step needs enough rows after it and enough before it. The first is decided from the newest rows
 * of each writer, going back, and the second from the oldest, going on. So new rows cost a window's
 * length at each end of a writer's chain, and one bit for each of the others. */
#pragma once

#include "base/list.h"
#include "ring/unreadable.h"
#include "select/members.h"
#include "walk/window.h"

struct windows {
    struct members *members;
    uint8_t bit;      /* in a member's `fits` */
    struct plan plan; /* with no outputs */
    u64 *ahead;       /* for each slot: its row has what it needs after it */
    u64 *barred;      /* it lacks rows before it, or a window cannot start there */
    i64 end;          /* the rows below have been judged */
    u64 changes;      /* as of then */
    struct block_note *notes;
    struct list fronts; /* chains' oldest rows that still have too few after them to be settled */
};

/* Judged so far as `windows_follow` has come. False for want of memory. */
bool windows_open(struct windows *windows, struct members *members, int number,
                  const struct plan *plan, i64 first);
void windows_free(struct windows *windows);
bool windows_serve(const struct windows *windows, const struct plan *plan);
void windows_follow(struct windows *windows); /* up to all that has been seen */

static inline bool windows_have(const struct windows *windows, u64 slot) {
    return !windows->plan.stack || (bit_at(windows->ahead, slot) && !bit_at(windows->barred, slot));
}

/* What has been seen in a ring of episodes, each told after the mark has changed. */
void windows_note_late_row(struct windows *windows, i64 id);
void windows_note_ending(struct windows *windows, i64 id);
void windows_note_removal(struct windows *windows, i64 id, const struct head *head);

static inline void windows_note_row(struct windows *windows, i64 id, u64 slot) {
    bit_set(windows->ahead, slot, false), bit_set(windows->barred, slot, false);
    if (id < windows->end) windows_note_late_row(windows, id);
}
