/* Which episode each step that a selection has seen belongs to, and what became of it. */
#pragma once

#include "base/list.h"
#include "select/labels.h"
#include "select/seen.h"

/* Of an episode that has ended. */
struct outcome {
    i64 last;         /* its last step's id */
    u32 length;       /* 0 until then */
    bool is_in_doubt; /* one of its rewards may have changed */
    double returns[];
};

struct endings {
    struct seen *seen;
    struct labels episodes; /* only if they are balanced, or their outcomes are kept */
    bool keeps_outcomes;
    struct rewards rewards;
    char *outcomes; /* for each label */
    u32 room;
    struct list doubted; /* the last steps of episodes that are in doubt */
    struct list tails;   /* steps whose links were open */
    size_t tails_kept;   /* by the last poll */
    u64 leavers;         /* as of then: a sum that rises when a writer, a handle or a row goes */
    i64 next_poll;
};

static inline struct outcome *outcome_at(const struct endings *endings, u64 slot) {
    size_t bytes = sizeof(struct outcome) + endings->rewards.count * sizeof(double);
    return (struct outcome *)(endings->outcomes + endings->episodes.of_slot[slot] * bytes);
}

void endings_free(struct endings *endings);
/* Gives a new step its episode's label. `before` is the slot of the step before it, or NULL. */
void endings_label(struct endings *endings, i64 id, u64 slot, const u64 *before);
/* Sums up the episode that ends with this step. True if its outcome is not what it was. */
bool endings_sum_up(struct endings *endings, i64 last);
void endings_doubt(struct endings *endings, u64 slot);
/* Whether an open step may since have become its episode's last, with no new row to tell of it. */
bool endings_need_a_poll(struct endings *endings);
/* Takes the steps that are no longer open off `tails`, and lists those that ended their episodes.
 */
void endings_poll(struct endings *endings, struct list *ended);
