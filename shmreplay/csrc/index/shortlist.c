#include "index/shortlist.h"

#include "base/random.h"
#include "index/reach.h"
#include "ring/newest.h"

enum { AHEAD = 16 };

static bool reserve(struct shortlist *list, size_t entries) {
    if (entries <= list->room) return true;
    size_t room = 2 * entries; /* unused pages cost nothing */
    struct entry *larger = realloc(list->entries, room * sizeof *larger);
    if (larger) list->entries = larger;
    double *sums = larger ? realloc(list->sums, 2 * room * sizeof *sums) : NULL;
    if (sums) list->sums = sums, list->room = room;
    return sums;
}

static inline void enter(struct shortlist *list, const struct ring *ring,
                         const struct set *left_out, u64 slot, u32 reach) {
    u64 leaf = ring->tree.leaves ? load_relaxed(&ring->tree.leaves[slot]) : 0;
    struct entry entry = {leaf, (u32)slot, reach};
    if (ring->tree.leaves && !(leaf_mass(leaf) > 0)) list->census.obstacles[NO_MASS] += !!leaf;
    else if (!set_has(left_out, pick_key(pick_of(entry)))) list->entries[list->n++] = entry;
}

static void list_newest(struct shortlist *list, struct ring *ring, const struct scope *scope,
                        i64 end) {
    struct census *census = &list->census;
    struct backward_pass pass = {ring, *scope->plan, list->start,
                                 end,  list->reach,  .slot = slot_of(ring, end)};
    for (i64 id = end - 1; id >= pass.start; id--) {
        enum obstacle obstacle = judge_next(&pass, id);
        u32 steps = pass.reach[id - pass.start] & ~THEN_ENDS;
        census->seen += is_readable(pass.stamp) && pass.stamp & COUNTED;
        if (pass.plan.stack && steps != UNKNOWN_REACH && steps > census->longest)
            census->longest = steps;
        if (obstacle == NO_OBSTACLE) enter(list, ring, scope->left_out, pass.slot, steps);
        else census->obstacles[obstacle]++;
    }
}

static bool list_aligned(struct shortlist *list, const struct ring *ring, const struct scope *scope,
                         struct stretch stretch) {
    const u64 *aligned = scope->catalogue->aligned;
    for (u64 word = stretch.start / 64; word * 64 < stretch.end; word++) {
        if (!reserve(list, list->n + 64)) return false;
        if ((word + AHEAD) * 64 < stretch.end)
            for (u64 bits = aligned[word + AHEAD]; bits; bits &= bits - 1)
                __builtin_prefetch(&ring->tree.leaves[(word + AHEAD) * 64 + __builtin_ctzll(bits)]);
        for (u64 bits = aligned[word]; bits; bits &= bits - 1) {
            u64 slot = word * 64 + __builtin_ctzll(bits);
            if (slot >= stretch.start && slot < stretch.end)
                enter(list, ring, scope->left_out, slot, UNKNOWN_REACH);
        }
    }
    return true;
}

/* The steps from a milestone up to the next are partners: this lists the steps that lie a gap
 * before. */
static void list_milestone(struct shortlist *list, const struct ring *ring,
                           const struct scope *scope, const struct episode *episode, u32 index,
                           i64 least_id) {
    i64 start = (i64)(index - episode->first_index) - (scope->plan->steps - 1);
    i64 end = (i64)episode->count - (scope->plan->steps - 1);
    for (i64 at = start > 0 ? start : 0; at < start + MILESTONE_SPACING && at < end; at++) {
        i64 id = episode->first_id + episode->offsets[at];
        if (id >= least_id)
            enter(list, ring, scope->left_out, slot_of(ring, id), episode->count - (u32)at);
    }
}

static bool list_by_milestones(struct shortlist *list, struct ring *ring, const struct scope *scope,
                               i64 least_id) {
    const struct milestones milestones = *scope->milestones;
    const u32 gap = scope->plan->steps - 1;
    const i64 floor = ring_floor(ring);
    for (size_t i = milestones.start; i < milestones.end; i++) {
        if (!milestone_reaches(milestones.indices[i], gap) || milestones.ids[i] < least_id)
            continue;
        if (!reserve(list, list->n + MILESTONE_SPACING)) return false;
        const struct episode *episode = episode_of(scope->episodes, ring, floor, milestones.ids[i],
                                                   milestones.indices[i], false);
        if (episode) list_milestone(list, ring, scope, episode, milestones.indices[i], least_id);
    }
    return true;
}

static bool list_entries(struct shortlist *list, struct ring *ring, struct scope scope) {
    i64 first;
    u64 span = ring_span(ring, &first);
    i64 end = first + (i64)span;
    if (scope.least_id > first) span = scope.least_id < end ? (u64)(end - scope.least_id) : 0;
    u64 newest = scope.newest < span ? scope.newest : span;
    if (newest > list->reach_room) {
        free(list->reach);
        list->reach_room = (list->reach = malloc(newest * sizeof(u32))) ? newest : 0;
    }
    if (newest > list->reach_room || !reserve(list, newest)) return false;
    list->newest = scope.newest;
    list->start = end - (i64)newest,
    list->lists_all = scope.catalogue || scope.milestones || newest == span;
    list_newest(list, ring, &scope, end);
    if (scope.milestones) return list_by_milestones(list, ring, &scope, end - (i64)span);
    if (!scope.catalogue) return true;
    if (!catalogue_update(scope.catalogue, ring, scope.plan->stride)) return false;
    struct stretch older[2];
    for (int i = slots_between(ring, scope.least_id, list->start, older); i--;)
        if (!list_aligned(list, ring, &scope, older[i])) return false;
    return true;
}

static void sum_up(struct shortlist *list) {
    double *sums = list->sums;
    for (size_t i = 0; i < list->n; i++) /* only a uniform ring's have no leaf */
        sums[list->n + i] = list->entries[i].leaf ? leaf_mass(list->entries[i].leaf) : 1;
    for (size_t node = list->n; node-- > 1;) sums[node] = sums[2 * node] + sums[2 * node + 1];
}

bool shortlist_make(struct shortlist *list, struct ring *ring, struct scope scope) {
    list->n = 0, list->census = (struct census){0};
    if (!list_entries(list, ring, scope)) return list->n = 0, false;
    return sum_up(list), true;
}

void shortlist_narrow(struct shortlist *list, u32 gap) {
    size_t kept = 0;
    for (size_t i = 0; i < list->n; i++)
        if (list->entries[i].reach > gap && shortlist_has(list, i))
            list->entries[kept++] = list->entries[i];
    list->n = kept;
    sum_up(list);
}

size_t shortlist_draw(const struct shortlist *list, u64 *random) {
    double target = random_fraction(random) * shortlist_mass(list);
    size_t node = 1;
    while (node < list->n) {
        const double *children = &list->sums[2 * node];
        bool right = target >= children[0] && children[1] > 0;
        target -= right ? children[0] : 0;
        node = 2 * node + right;
    }
    return node - list->n;
}

void shortlist_strike(struct shortlist *list, size_t entry) {
    size_t node = list->n + entry;
    for (list->sums[node] = 0; node /= 2;)
        list->sums[node] = list->sums[2 * node] + list->sums[2 * node + 1];
}

void shortlist_free(struct shortlist *list) {
    free(list->entries);
    free(list->sums);
    free(list->reach);
}
