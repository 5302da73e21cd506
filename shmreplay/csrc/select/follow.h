/* Keeping a selection up to date, without holding a writer up.
 *
 * It learns of new rows from the cursor, and of all else from the change log. A slot that is being
 * written is looked at again in each call. If the log has run over, or recovery has been at work,
 * every slot is looked at; the marks then tell which rows have changed. Each writer's rows are seen
 * in their order. */
#pragma once

#include "select/endings.h"
#include "select/windows.h"

enum balance { UNBALANCED, BY_KEY, BY_EPISODE };

struct rule {
    bool asks;    /* for verdicts; or else it takes every row */
    float weight; /* of each of those; negative if masses are the ring's */
    enum balance balance;
    bool reads_priorities; /* so a new priority needs a new verdict */
};

struct selection {
    struct rule rule;
    struct seen seen;
    struct endings endings;
    struct labels keys;
    struct members members;
    struct decay *decay;
    struct windows windows[KEPT_WINDOWS];
    uint8_t open_windows;
    u64 last_use[KEPT_WINDOWS], uses;

    i64 floor, first; /* as of its start */
    i64 at, goal;     /* the ids whose slots are still to be looked at */
    i64 place;        /* in the change log */
    u64 sweeps;
    bool must_poll, must_look_everywhere, has_seen_deferred, has_rows_out_of_turn;
    struct list pending; /* slots */
    struct list asked;   /* ids */
};

/* The selection must be all zeros, and stay where it is. False for want of memory. */
bool selection_open(struct selection *selection, struct ring *ring, struct rule rule,
                    struct rewards rewards, double half_life);
void selection_free(struct selection *selection);
void selection_forget_verdicts(struct selection *selection);
void selection_keep_outcomes(struct selection *selection);

/* Catching up: `begin`, and then `go_on` and `accept` in turn, until it `is_current`. The caller
 * may stop anywhere and begin again later. After each, it checks `is_short_of_memory`. */
void selection_begin(struct selection *selection);
/* Does a short piece of work. Returns how many of the last ids in `asked` to judge now. */
size_t selection_go_on(struct selection *selection, size_t most);
/* A verdict is a weight, or negative to leave the row out, or NaN to be asked again by the next
 * `begin`. `keys` are for BY_KEY. */
void selection_accept(struct selection *selection, size_t n, const float *verdicts,
                      const i64 *keys);
/* Of those last n, puts off the rows that have changed since they were asked about, if any. */
bool selection_put_off_changed(struct selection *selection, size_t n);

static inline bool selection_is_current(const struct selection *selection) {
    return selection->seen.slots && !selection->seen.is_short_of_memory && !selection->asked.n &&
           selection->at == selection->goal && !selection->must_poll &&
           !selection->endings.doubted.n;
}

/* Only while it is current. The number of these windows among those kept; -1 for want of memory. */
int selection_windows(struct selection *selection, const struct plan *plan);
