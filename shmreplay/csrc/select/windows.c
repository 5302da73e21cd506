#include "select/windows.h"

bool windows_open(struct windows *windows, struct members *members, int number,
                  const struct plan *plan, i64 first) {
    const struct ring *ring = members->seen->ring;
    *windows = (struct windows){members, (uint8_t)(1 << number), *plan, .end = first};
    windows->plan.outputs = 0, windows->plan.output = NULL;
    members_reset_window(members, number, !plan->stack);
    if (!plan->stack) return true;
    windows->ahead = bits_new(ring->capacity), windows->barred = bits_new(ring->capacity);
    windows->notes = calloc(unreadable_notes(ring), sizeof *windows->notes);
    return windows->ahead && windows->barred && windows->notes;
}

void windows_free(struct windows *windows) {
    free(windows->ahead), free(windows->barred), free(windows->notes);
    list_free(&windows->fronts);
    *windows = (struct windows){0};
}

bool windows_serve(const struct windows *windows, const struct plan *plan) {
    const struct plan *own = &windows->plan;
    /* An ending cuts no window of one step short. */
    bool same_endings = own->may_end_early == plan->may_end_early &&
                        own->only_if_terminated == plan->only_if_terminated;
    return own->stack == plan->stack && own->burn_in == plan->burn_in &&
           own->steps == plan->steps && own->stride == plan->stride &&
           own->across_episodes == plan->across_episodes && is_stream(own) == is_stream(plan) &&
           needs_end(own) == needs_end(plan) && (same_endings || plan->steps == 1);
}

static inline void tell_member(struct windows *windows, u64 slot) {
    members_set_fit(windows->members, slot, windows->bit, windows_have(windows, slot));
}

/* What lies after a step */

static inline i64 row_before(const struct windows *windows, const struct head *head) {
    return windows->plan.across_episodes || (head->is_step && head->index) ? head->previous : -1;
}

/* This row has enough after it, and so then has each before it. Those from `start` on are only
 * marked, for a pass that is yet to come to them. */
static inline void pass_back(struct windows *windows, i64 id, i64 start) {
    const struct seen *seen = windows->members->seen;
    struct head head;
    for (u64 slot; has_seen(seen, id, &slot) && !bit_at(windows->ahead, slot);) {
        bit_set(windows->ahead, slot, true);
        if (id >= start || !head_copy(step_at(seen->ring, slot), id, &head)) return;
        tell_member(windows, slot);
        id = row_before(windows, &head);
    }
}

/* From a row that has none after it. With `lost_some` it had, so the nearest lose their windows. */
static void count_back(struct windows *windows, i64 id, i64 start, bool lost_some) {
    const struct seen *seen = windows->members->seen;
    const struct plan *plan = &windows->plan;
    struct head head;
    u64 slot;
    if (!has_seen(seen, id, &slot)) return;
    bool ends = seen->slots[slot].mark & ENDS && !plan->across_episodes &&
                accepts_ending(plan, step_at(seen->ring, slot));
    if (needs_end(plan) && !ends && !lost_some) return;
    for (u32 steps = 0; seen_head(seen, id, &slot, &head); id = row_before(windows, &head)) {
        if ((steps += head.is_step) && judge_steps(plan, steps, ends) == NO_OBSTACLE)
            return pass_back(windows, id, start);
        if (lost_some) bit_set(windows->ahead, slot, false), tell_member(windows, slot);
    }
}

/* What lies before a step */

/* From a row that has none before it. False if the steps that are still to come may lack some. */
static bool bar_from(void *argument, i64 id) {
    struct windows *windows = argument;
    const struct plan *plan = &windows->plan;
    struct head head;
    u64 slot;
    for (u32 rows = 0, steps = 0; seen_head(windows->members->seen, id, &slot, &head); rows++) {
        if (head.is_step) {
            u32 earlier = head.index < plan->burn_in ? head.index : plan->burn_in;
            if (is_stream(plan) ? rows >= plan->stack && steps++ >= plan->burn_in
                                : rows >= plan->stack + earlier)
                return true;
            bit_set(windows->barred, slot, true), tell_member(windows, slot);
        }
        if (head.next == LINK_CUT) return true;
        id = head_next_row(&head, id);
    }
    return false;
}

static void note_front(struct windows *windows, i64 id) {
    if (!bar_from(windows, id)) had_memory(windows->members->seen, list_push(&windows->fronts, id));
}

static void follow_fronts(struct windows *windows) {
    struct list *fronts = &windows->fronts;
    size_t kept = 0;
    for (size_t i = 0; i < fronts->n; i++)
        if (has_seen(windows->members->seen, fronts->items[i], &(u64){0}) &&
            !bar_from(windows, fronts->items[i]))
            fronts->items[kept++] = fronts->items[i];
    fronts->n = kept;
    visit_fronts(windows->members->seen->ring, windows->notes, bar_from, windows);
}

/* Both */

INLINED void judge(struct windows *windows, i64 id, i64 start) {
    const struct seen *seen = windows->members->seen;
    struct head head;
    u64 slot, other;
    if (!seen_head(seen, id, &slot, &head)) return;
    if (judge_start(windows->plan.stride, head.stamp, head.index) != NO_OBSTACLE)
        bit_set(windows->barred, slot, true);
    if (!has_seen(seen, head.previous, &other)) note_front(windows, id);
    bool is_across = windows->plan.across_episodes;
    if (!bit_at(windows->ahead, slot) && (head.is_step || is_across) &&
        !has_seen(seen, is_across ? head_next_row(&head, id) : next_step(id, head.next), &other))
        count_back(windows, id, start, false);
    if (!bit_at(windows->ahead, slot)) return;
    tell_member(windows, slot);
    pass_back(windows, row_before(windows, &head), start);
}

void windows_follow(struct windows *windows) {
    const struct seen *seen = windows->members->seen;
    if (!windows->plan.stack || windows->changes == seen->changes) return;
    i64 lapped = seen->end - (i64)seen->ring->capacity;
    i64 start = windows->end > lapped ? windows->end : lapped;
    for (i64 id = seen->end - 1; id >= start; id--) {
        u64 slot = spot_of(seen, id).slot;
        prefetch_head(seen->ring, slot - HEADS_AHEAD);
        if (!(seen->slots[slot].mark & SEEN)) continue;
        i64 stored =
            load_relaxed(&row_at(seen->ring, slot)->id); /* it may be from an earlier lap */
        judge(windows, stored, stored < start ? stored : start);
    }
    windows->end = seen->end, windows->changes = seen->changes;
    follow_fronts(windows);
}

void windows_note_late_row(struct windows *windows, i64 id) { judge(windows, id, id); }

void windows_note_ending(struct windows *windows, i64 id) {
    if (id < windows->end) count_back(windows, id, INT64_MAX, false);
}

void windows_note_removal(struct windows *windows, i64 id, const struct head *head) {
    i64 before = row_before(windows, head), after = head_next_row(head, id);
    if (before < windows->end) count_back(windows, before, INT64_MAX, true);
    struct head next;
    if (seen_head(windows->members->seen, after, &(u64){0}, &next) && !(next.stamp & REMOVED))
        note_front(windows, after);
}
