#include "read/shortlist.h"

#include "base/random.h"
#include "read/links.h"
#include "ring/newest.h"

/* A row's reach: how many steps are stored from it on, and whether its episode then ends. */
#define THEN_ENDS 0x80000000u
#define UNKNOWN (THEN_ENDS | 1u << 30) /* so it may suit any window */
enum { AHEAD = 16 };

static bool reserve(struct shortlist *list, size_t entries) {
    if (entries <= list->room) return true;
    struct entry *larger = realloc(list->entries, 2 * entries * sizeof *larger);
    if (larger) list->entries = larger, list->room = 2 * entries; /* unused pages cost nothing */
    return larger;
}

static inline void enter(struct shortlist *list, const struct ring *ring,
                         const struct set *left_out, u64 slot, double *mass) {
    struct pick pick = {slot, ring->tree.leaves ? load_relaxed(&ring->tree.leaves[slot]) : 0};
    double own = ring->tree.leaves ? leaf_mass(pick.leaf) : 1;
    if (own > 0 && !set_has(left_out, pick_key(pick)))
        list->entries[list->n++] = (struct entry){pick, *mass += own};
}

static inline bool suffices(const struct plan *plan, u32 reach) {
    if (reach == UNKNOWN) return true;
    if (plan->future == UNIFORM || plan->future == FINAL) return reach & THEN_ENDS;
    return (reach & ~THEN_ENDS) >= plan->steps || (reach & THEN_ENDS && plan->may_end_early);
}

/* Newest first, since a row's reach is one more than its successor's. */
static void list_newest(struct shortlist *list, struct ring *ring, const struct scope *scope,
                        i64 end, double *mass) {
    const struct plan plan = *scope->plan;
    const i64 start = list->start;
    u32 *reaches = list->reach;
    u64 alive = 0, slot = slot_of(ring, end);
    for (i64 id = end - 1; id >= start; id--) {
        slot = (slot ? slot : ring->capacity) - 1;
        if (slot >= AHEAD) __builtin_prefetch(row_at(ring, slot - AHEAD));
        const struct step *step = (const struct step *)row_at(ring, slot);
        u64 stamp = load_acquire(&step->row.stamp);
        u32 reach = UNKNOWN;
        bool is_there = state_of(stamp) != WRITING && load_relaxed(&step->row.id) == id;
        if (is_there) {
            i64 next = plan.across_episodes ? load_acquire(&step->next) & ~LINK_CUT
                                            : successor(ring, step, &alive);
            reach = next > id && next < end                  ? reaches[next - start]
                    : next == ENDED && !plan.across_episodes ? THEN_ENDS
                                                             : 0;
            reach += reach != UNKNOWN && stamp & COUNTED;
        }
        reaches[id - start] = reach;
        if (suffices(&plan, reach) &&
            (!is_there || plan.stride == 1 || step->index % plan.stride == 0))
            enter(list, ring, scope->left_out, slot, mass);
    }
}

static bool list_aligned(struct shortlist *list, const struct ring *ring, const struct scope *scope,
                         struct stretch stretch, double *mass) {
    const u64 *aligned = scope->catalogue->aligned;
    for (u64 word = stretch.start / 64; word * 64 < stretch.end; word++) {
        if (!reserve(list, list->n + 64)) return false;
        if ((word + AHEAD) * 64 < stretch.end)
            for (u64 bits = aligned[word + AHEAD]; bits; bits &= bits - 1)
                __builtin_prefetch(&ring->tree.leaves[(word + AHEAD) * 64 + __builtin_ctzll(bits)]);
        for (u64 bits = aligned[word]; bits; bits &= bits - 1) {
            u64 slot = word * 64 + __builtin_ctzll(bits);
            if (slot >= stretch.start && slot < stretch.end)
                enter(list, ring, scope->left_out, slot, mass);
        }
    }
    return true;
}

/* The steps from a mark up to the next are partners: this lists the steps that lie a gap before. */
static void list_mark(struct shortlist *list, const struct ring *ring, const struct scope *scope,
                      const struct episode *episode, u32 index, i64 least_id, double *mass) {
    i64 start = (i64)(index - episode->first_index) - (scope->plan->steps - 1);
    i64 end = (i64)episode->count - (scope->plan->steps - 1);
    for (i64 at = start > 0 ? start : 0; at < start + MARK_SPACING && at < end; at++) {
        i64 id = episode->first_id + episode->offsets[at];
        if (id >= least_id) enter(list, ring, scope->left_out, slot_of(ring, id), mass);
    }
}

static bool list_marked(struct shortlist *list, struct ring *ring, const struct scope *scope,
                        i64 least_id, double *mass) {
    const struct marks marks = *scope->marks;
    const u32 gap = scope->plan->steps - 1;
    const i64 floor = ring_floor(ring);
    for (size_t i = marks.start; i < marks.end; i++) {
        if (!mark_reaches(marks.indices[i], gap) || marks.ids[i] < least_id) continue;
        if (!reserve(list, list->n + MARK_SPACING)) return false;
        const struct episode *episode =
            episode_of(scope->episodes, ring, floor, marks.ids[i], marks.indices[i], false);
        if (episode) list_mark(list, ring, scope, episode, marks.indices[i], least_id, mass);
    }
    return true;
}

bool shortlist_make(struct shortlist *list, struct ring *ring, struct scope scope) {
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
    double mass = 0;
    list->n = 0, list->newest = scope.newest;
    list->start = end - (i64)newest, list->lists_all = scope.catalogue || scope.marks;
    list_newest(list, ring, &scope, end, &mass);
    if (scope.marks) return list_marked(list, ring, &scope, end - (i64)span, &mass);
    if (!scope.catalogue) return true;
    if (!catalogue_update(scope.catalogue, ring, scope.plan->stride)) return false;
    struct stretch older[2];
    for (int i = slots_between(ring, scope.least_id, list->start, older); i--;)
        if (!list_aligned(list, ring, &scope, older[i], &mass)) return false;
    return true;
}

void shortlist_draw(const struct shortlist *list, u64 *random, size_t n, struct pick *picks) {
    for (size_t i = 0; i < n; i++) {
        double target = random_fraction(random) * shortlist_mass(list);
        const struct entry *low = list->entries;
        for (size_t left = list->n; left > 1; left -= left / 2)
            low += low[left / 2 - 1].end <= target ? left / 2 : 0;
        picks[i] = low->pick;
    }
}

void shortlist_free(struct shortlist *list) {
    free(list->entries);
    free(list->reach);
}
