#include "walk/walk.h"

#include "base/vectors.h"

/* Linked rows are usually close, which saves a division. */
static inline void aim(const struct ring *ring, struct walk *walk, i64 id) {
    u64 slot = walk->at_slot + ((u64)id - (u64)walk->at_id);
    walk->at_slot = slot < ring->capacity ? slot : slot_of(ring, id);
    walk->at_id = id;
    prefetch_row(ring, walk->at_slot);
}

static inline bool arrive(const struct ring *ring, i64 floor, struct walk *walk,
                          struct visit *visit) {
    visit->row = row_at(ring, walk->at_slot);
    visit->stamp = load_acquire(&visit->row->stamp);
    bool has_the_id = load_relaxed(&visit->row->id) == walk->at_id && walk->at_id >= floor;
    return (is_readable(visit->stamp) && has_the_id) ||
           walk_meets(walk, why_unreadable(visit->stamp, has_the_id, NO_FRAMES));
}

/* Within one episode */

static size_t walk_back(const struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                        struct walk *walks) {
    size_t visits = 0, anchor = plan->stack + plan->burn_in, earliest = anchor;
    for (struct walk *walk = walks; walk < walks + n; walk++) {
        if (!walk->ok) continue;
        const struct step *step = step_of(walk->path[anchor]);
        u32 index = step->index;
        walk->begin = index < plan->burn_in ? plan->burn_in - index : 0;
        if (walk->begin < earliest) earliest = walk->begin;
        walk->at_id = walk->id, walk->at_slot = walk->slot;
        aim(ring, walk, load_relaxed(&step->previous));
    }
    for (size_t at = anchor; at-- > earliest;) {
        for (struct walk *walk = walks; walk < walks + n; walk++) {
            if (!walk->ok || at < walk->begin) continue;
            visits++;
            if (arrive(ring, floor, walk, &walk->path[at]) && at > walk->begin)
                aim(ring, walk, load_relaxed(&step_of(walk->path[at])->previous));
        }
    }
    return visits;
}

/* Decides, at a window's newest step, whether to go on. A full window's last link is read only for
 * a timeline, since no other window shows how its last step ended. */
INLINED void look_ahead(struct ring *ring, const struct plan *plan, struct walk *walk, u64 *alive) {
    bool full = walk->end == plan->burn_in + plan->steps;
    walk->left = 0;
    if (full && !plan->timeline) return;
    const struct step *last = step_of(walk->path[plan->stack + walk->end - 1]);
    i64 next = successor(ring, last, alive);
    walk->ended = next == ENDED;
    if (full) return;
    if (next >= 0) walk->left = 1, aim(ring, walk, next);
    else if (walk->ended && !accepts_ending(plan, last)) walk_meets(walk, TOO_SHORT);
    else walk_meets(walk, judge_steps(plan, walk->end - plan->burn_in, walk->ended));
}

size_t walk_windows(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                    struct walk *walks) {
    size_t visits = walk_back(ring, plan, floor, n, walks);
    u64 alive = 0;
    for (struct walk *walk = walks; walk < walks + n; walk++) {
        walk->at_id = walk->id, walk->at_slot = walk->slot;
        if (walk->ok) look_ahead(ring, plan, walk, &alive);
    }
    for (size_t before = ~visits; before != visits;) {
        before = visits;
        for (struct walk *walk = walks; walk < walks + n; walk++) {
            if (!walk->ok || !walk->left) continue;
            visits++;
            if (arrive(ring, floor, walk, &walk->path[plan->stack + walk->end++]))
                look_ahead(ring, plan, walk, &alive);
        }
    }
    return visits;
}

/* To the partners of pairs */

/* One link of a partner's search. Rows that open an episode are passed without counting. */
static void hop(struct ring *ring, const struct plan *plan, i64 floor, struct walk *partner) {
    struct visit visit;
    if (!arrive(ring, floor, partner, &visit)) return;
    if (visit.stamp & COUNTED && !--partner->left) {
        i64 id = partner->at_id;
        partner->ok = walk_start(ring, plan, floor, partner->at_slot, partner) && partner->id == id;
        return;
    }
    i64 next = load_acquire(&step_of(visit)->next);
    partner->ok = (plan->across_episodes || !(next & LINK_CUT)) &&
                  (next & ~LINK_CUT) > partner->at_id && row_unchanged(visit.row, visit.stamp);
    if (partner->ok) aim(ring, partner, next & ~LINK_CUT);
}

size_t walk_to_partners(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                        const struct walk *walks, const i64 *gaps, struct walk *partners) {
    for (size_t i = 0; i < n; i++) {
        partners[i].ok = walks[i].ok;
        partners[i].position = walks[i].position;
        partners[i].at_id = walks[i].id, partners[i].at_slot = walks[i].slot;
        partners[i].left = (i64)(u32)gaps[walks[i].position] + 1;
    }
    size_t visits = 0;
    for (size_t before = 1; before != visits;) {
        before = visits;
        for (struct walk *partner = partners; partner < partners + n; partner++)
            if (partner->ok && partner->left) visits++, hop(ring, plan, floor, partner);
    }
    return visits + walk_windows(ring, plan, floor, n, partners);
}

/* Through resets. The path holds the steps, and before each first step the frames that opened its
 * episode. Frames of episodes that never had a step are left out. */

static inline bool is_step(struct visit visit) { return visit.stamp & COUNTED; }

/* `left` counts the steps still to find, and `frames` the rows found before the earliest one. */
static void step_back(const struct ring *ring, const struct plan *plan, i64 floor,
                      struct walk *walk, u32 *frames) {
    struct visit visit;
    if (!arrive(ring, floor, walk, &visit)) return;
    i64 previous = load_relaxed(&step_of(visit)->previous);
    if (is_step(visit) && walk->left) {
        walk->begin -= *frames + 1;
        walk->path[plan->stack + walk->begin] = visit;
        walk->left--, *frames = 0;
    } else if (*frames < plan->stack) {
        walk->path[plan->stack + walk->begin - ++*frames] = visit;
    }
    if (!walk->left && *frames == plan->stack) return;
    if (!row_unchanged(visit.row, visit.stamp)) walk_meets(walk, BUSY);
    else if (previous < 0) walk_meets(walk, TOO_SHORT); /* its writer began here */
    else if (previous >= walk->at_id) walk_meets(walk, NO_FRAMES);
    else aim(ring, walk, previous);
}

static void aim_past(const struct ring *ring, struct walk *walk, struct visit visit) {
    i64 link = load_acquire(&step_of(visit)->next), next = link & ~LINK_CUT;
    if (!row_unchanged(visit.row, visit.stamp)) walk_meets(walk, BUSY);
    else if (link == LINK_CUT) walk_meets(walk, TOO_SHORT); /* its writer has closed */
    else if (next <= walk->at_id) walk_meets(walk, STILL_OPEN);
    else aim(ring, walk, next);
}

/* Here `frames` counts the opening rows found since the latest step. */
static void step_on(const struct ring *ring, const struct plan *plan, i64 floor, struct walk *walk,
                    u32 *frames) {
    struct visit visit, *end = &walk->path[plan->stack + walk->end];
    if (!arrive(ring, floor, walk, &visit)) return;
    if (is_step(visit)) {
        end[*frames] = visit;
        walk->end += *frames + 1;
        walk->left--, *frames = 0;
    } else {
        if (*frames == plan->stack) memmove(end, end + 1, --*frames * sizeof *end);
        end[(*frames)++] = visit;
    }
    if (walk->left) aim_past(ring, walk, visit);
}

size_t walk_streams(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                    struct walk *walks) {
    u32 frames[MAX_GROUP] = {0};
    u64 alive = 0;
    size_t visits = 0, anchor = plan->stack + room_for(plan, plan->burn_in);
    for (struct walk *walk = walks; walk < walks + n; walk++) {
        walk->at_id = walk->id, walk->at_slot = walk->slot, walk->left = plan->burn_in;
        if (walk->ok) aim(ring, walk, load_relaxed(&step_of(walk->path[anchor])->previous));
    }
    for (size_t before = ~visits; before != visits;) {
        before = visits;
        for (size_t i = 0; i < n; i++)
            if (walks[i].ok && (walks[i].left || frames[i] < plan->stack))
                visits++, step_back(ring, plan, floor, &walks[i], &frames[i]);
    }
    memset(frames, 0, sizeof frames);
    for (struct walk *walk = walks; walk < walks + n; walk++) {
        walk->at_id = walk->id, walk->at_slot = walk->slot, walk->left = plan->steps - 1;
        if (walk->ok && walk->left) aim_past(ring, walk, walk->path[anchor]);
    }
    for (size_t before = ~visits; before != visits;) {
        before = visits;
        for (size_t i = 0; i < n; i++)
            if (walks[i].ok && walks[i].left)
                visits++, step_on(ring, plan, floor, &walks[i], &frames[i]);
    }
    for (struct walk *walk = walks; walk < walks + n; walk++)
        if (walk->ok)
            walk->ended =
                successor(ring, step_of(walk->path[plan->stack + walk->end - 1]), &alive) == ENDED;
    return visits;
}
