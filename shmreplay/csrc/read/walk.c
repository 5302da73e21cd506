/* Walks within one episode, and to the partners of pairs. */
#include "read/walk.h"

#include "read/links.h"

static size_t walk_back(const struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                        struct walk *walks) {
    size_t visits = 0, anchor = plan->stack + plan->burn_in;
    for (struct walk *walk = walks; walk < walks + n; walk++) {
        if (!walk->ok) continue;
        const struct step *step = step_of(walk->path[anchor]);
        u32 index = step->index;
        walk->begin = index < plan->burn_in ? plan->burn_in - index : 0;
        walk->at_id = walk->id, walk->at_slot = walk->slot;
        aim(ring, walk, load_relaxed(&step->previous));
    }
    for (size_t at = anchor; at--;) {
        for (struct walk *walk = walks; walk < walks + n; walk++) {
            if (!walk->ok || at < walk->begin) continue;
            visits++;
            if (arrive(ring, floor, walk, &walk->path[at]) && at > walk->begin)
                aim(ring, walk, load_relaxed(&step_of(walk->path[at])->previous));
        }
    }
    return visits;
}

/* Decides, at a window's newest step, whether to go on. Only a timeline shows how its last step
 * ended, so only there is a full window's last link read. */
static inline void look_ahead(struct ring *ring, const struct plan *plan, struct walk *walk,
                              u64 *alive) {
    bool full = walk->end == plan->burn_in + plan->steps;
    walk->left = 0;
    if (full && !plan->timeline) return;
    i64 next = successor(ring, step_of(walk->path[plan->stack + walk->end - 1]), alive);
    walk->ended = next == ENDED;
    if (full) return;
    if (next >= 0) walk->left = 1, aim(ring, walk, next);
    else walk->ok = next == ENDED && plan->may_end_early;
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
