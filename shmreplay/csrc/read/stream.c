/* The path holds the steps, and before each first step the frames that opened its episode. Frames
 * of episodes that never had a step are left out. */
#include "read/stream.h"

#include "read/links.h"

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
    walk->ok = previous >= 0 && previous < walk->at_id && row_unchanged(visit.row, visit.stamp);
    if (walk->ok) aim(ring, walk, previous);
}

static void aim_past(const struct ring *ring, struct walk *walk, struct visit visit) {
    i64 next = load_acquire(&step_of(visit)->next) & ~LINK_CUT;
    walk->ok = next > walk->at_id && row_unchanged(visit.row, visit.stamp);
    if (walk->ok) aim(ring, walk, next);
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
