#include "index/drawable.h"

#include "index/reach.h"

enum { PASSED = 1, IS_THERE = 2, HAS_PREVIOUS = 4, IN_DOUBT = 8 }; /* flags for each id */

/* The id of the writer's next row, through resets too; or -1 if the pass does not cover one. */
static inline i64 following(const struct backward_pass *pass, const struct row *row, i64 id) {
    i64 next = load_acquire(&((const struct step *)row)->next) & ~LINK_CUT;
    return next > id && next < pass->end ? next : -1;
}

/* From a row that nothing links to. Later steps have enough rows before them for any window. */
static void doubt_first_steps(const struct backward_pass *pass, i64 id, uint8_t *flags) {
    for (u64 steps = (u64)pass->plan.stack + pass->plan.burn_in; steps && id >= 0;) {
        const struct row *row = row_at(pass->ring, slot_of(pass->ring, id));
        flags[id - pass->start] |= IN_DOUBT;
        steps -= !!(load_relaxed(&row->stamp) & COUNTED);
        id = following(pass, row, id);
    }
}

i64 list_drawable(struct ring *ring, const struct plan *plan, i64 start, i64 end, i64 *ids) {
    uint8_t *flags = calloc((size_t)(end - start) + 1, 1);
    if (!flags) return -1;
    /* The reaches are done with before the first id is written, so they share its memory. */
    struct backward_pass pass = {ring, *plan, start, end, (u32 *)ids, .slot = slot_of(ring, end)};
    for (i64 id = end - 1; id >= start; id--) {
        bool passed = judge_next(&pass, id) == NO_OBSTACLE;
        const struct row *row = row_at(ring, pass.slot);
        bool is_there = is_readable(pass.stamp) && load_relaxed(&row->id) == id;
        flags[id - start] = passed * PASSED | is_there * IS_THERE;
        i64 next = is_there && plan->stack ? following(&pass, row, id) : -1;
        if (next >= 0) flags[next - start] |= HAS_PREVIOUS;
    }
    i64 n = 0, floor = ring_floor(ring);
    for (i64 id = start; id < end; id++) {
        const uint8_t *own = &flags[id - start];
        if (plan->stack && (*own & (IS_THERE | HAS_PREVIOUS)) == IS_THERE)
            doubt_first_steps(&pass, id, flags);
        if (!(*own & PASSED)) continue;
        i64 found = *own & IS_THERE ? id : ring_id_at(ring, slot_of(ring, id), floor, &(u64){0});
        if (found >= 0) ids[n++] = (*own & (IS_THERE | IN_DOUBT)) == IS_THERE ? found : ~found;
    }
    free(flags);
    return n;
}
