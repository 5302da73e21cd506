#include "select/choose.h"

#include "base/list.h"
#include "base/random.h"
#include "ring/priority.h"

enum { LOCKSTEP = 64 }; /* draws that go down together, so that their cache misses overlap */

/* One draw on its way. */
struct descent {
    struct choice *choice;
    const struct group *group;
    const struct sums *sums;
    u32 node;
    bool is_even; /* its group's masses are so alike that trying members is quicker than the tree */
};

/* Rounding may make the target as large as the whole, so the answer is the last with any mass. */
static inline u32 child_at(const double *ends, u32 n, u64 *random) {
    double whole = ends[n - 1], target = random_fraction(random) * whole;
    u32 child = 0;
    for (u32 i = 0; i < n; i++) child += ends[i] <= target;
    if (child < n) return child;
    while (--child && ends[child - 1] == whole) {}
    return child;
}

static inline u32 place_in_block(const struct odds *odds, const struct descent *descent, u32 first,
                                 u64 *random) {
    const struct member *members = descent->group->members + first;
    u32 n = descent->group->n - first < FAN_OUT ? descent->group->n - first : FAN_OUT;
    u32 newest = odds->decay ? nodes_of(descent->sums).sums[descent->node].newest : 0;
    double ends[FAN_OUT], mass = 0;
    if (!n) __builtin_unreachable(); /* only a block with some mass is drawn */
    for (u32 i = 0; i < n; i++)
        ends[i] = mass +=
            mass_for(members[i], odds->bit) * left_after(odds->decay, newest - members[i].id);
    return first + child_at(ends, n, random);
}

static inline void try_a_member(struct descent *descent, u64 *random) {
    descent->choice->place = (u32)random_below(random, descent->group->n);
    const char *member = (const char *)&descent->group->members[descent->choice->place];
    __builtin_prefetch(member), __builtin_prefetch(member + sizeof(struct member) - 1);
}

static inline void fetch_node(const struct descent *descent) {
    u32 inner = inner_nodes(descent->sums->blocks), node = descent->node;
    const char *start = node < inner
                            ? (const char *)(descent->sums->ends + node * FAN_OUT + 1)
                            : (const char *)(descent->group->members + (node - inner) * FAN_OUT);
    for (int line = 0; line < 3; line++) __builtin_prefetch(start + 64 * line);
}

/* True once it has its member. */
static inline bool step_down(const struct odds *odds, struct descent *descent, u64 *random) {
    if (descent->is_even) {
        float mass = mass_for(descent->group->members[descent->choice->place], odds->bit);
        float top = descent->sums->whole.top;
        if (mass == top || random_fraction(random) * top < mass) return true;
        return try_a_member(descent, random), false;
    }
    struct nodes nodes = nodes_of(descent->sums);
    if (descent->node >= nodes.inner) {
        u32 first = (descent->node - nodes.inner) * FAN_OUT;
        return descent->choice->place = place_in_block(odds, descent, first, random), true;
    }
    u32 first = descent->node * FAN_OUT + 1;
    descent->node = first + (nodes.all - first >= FAN_OUT
                                 ? child_at(nodes.ends + first, FAN_OUT, random)
                                 : child_at(nodes.ends + first, nodes.all - first, random));
    return fetch_node(descent), false;
}

/* Each of up to LOCKSTEP choices has its group, and gets its member. */
static void descend(const struct members *members, const struct odds *odds, u64 *random, size_t n,
                    struct choice *choices) {
    struct descent descents[LOCKSTEP];
    for (size_t i = 0; i < n; i++) {
        struct descent *descent = &descents[i];
        const struct group *group = &members->groups[choices[i].group];
        const struct sums *sums = &odds->of_group[choices[i].group];
        bool is_even =
            !odds->decay && (double)sums->whole.top * group->n < 2 * mass_in(sums->whole);
        *descent = (struct descent){&choices[i], group, sums, 0, is_even};
        if (is_even) try_a_member(descent, random);
        else fetch_node(descent);
    }
    for (size_t left = n, kept; left; left = kept)
        for (size_t i = kept = 0; i < left; i++)
            if (!step_down(odds, &descents[i], random)) descents[kept++] = descents[i];
    for (struct choice *choice = choices; choice < choices + n; choice++)
        choice->id = id_of(members->seen, members->groups[choice->group].members[choice->place]);
}

static inline u32 any_group(const struct odds *odds, u64 *random) {
    return odds->drawable[odds->n > 1 ? random_below(random, odds->n) : 0];
}

static void set_drawable(struct members *members, struct odds *odds, u32 group, u32 place,
                         bool drawable) {
    uint8_t *fits = &members->groups[group].members[place].fits;
    *fits = (uint8_t)((*fits & ~odds->bit) | drawable * odds->bit);
    odds_mark(odds, members->groups, group, place);
}

/* A member to avoid is struck for now, and its group tried again while that has any others. */
static bool choose_another(struct members *members, struct odds *odds, const struct set *avoid,
                           struct list *struck, u64 *random, struct choice *choice) {
    while (set_has(avoid, (u64)choice->id)) {
        if (!had_memory(members->seen, list_push(struck, (i64)choice->group << 32 | choice->place)))
            return false;
        set_drawable(members, odds, choice->group, choice->place, false);
        if (!had_memory(members->seen, odds_sum(odds, members->groups)) || !odds->n) return false;
        if (!odds->of_group[choice->group].place) choice->group = any_group(odds, random);
        descend(members, odds, random, 1, choice);
    }
    return true;
}

static void describe(const struct members *members, const struct odds *odds, size_t n,
                     struct choice *choices) {
    for (struct choice *choice = choices; choice < choices + n; choice++) {
        struct member member = members->groups[choice->group].members[choice->place];
        struct sum whole = odds->of_group[choice->group].whole;
        choice->correction = (double)whole.mean / member.mass;
        double share = left_after(odds->decay, whole.newest - member.id) /
                       (choice->correction * whole.count * odds->n);
        choice->probability = share > 1 ? 1 : share > FLT_MIN ? (float)share : FLT_MIN;
    }
}

size_t choose_members(struct members *members, int window, struct set *avoid, bool distinct,
                      u64 *random, size_t n, struct choice *choices) {
    struct odds *odds = members_odds(members, window);
    struct list struck = {0};
    size_t found = 0;
    for (bool has_more = odds && odds->n; has_more && found < n;) {
        size_t end = n - found < LOCKSTEP ? n : found + LOCKSTEP;
        for (size_t i = found; i < end; i++) choices[i].group = any_group(odds, random);
        descend(members, odds, random, end - found, choices + found);
        if (!distinct && !avoid->count) found = end;
        for (; has_more && found < end; found += has_more)
            has_more =
                choose_another(members, odds, avoid, &struck, random, &choices[found]) &&
                (!distinct || had_memory(members->seen, set_add(avoid, (u64)choices[found].id)));
    }
    for (size_t i = 0; i < struck.n; i++)
        set_drawable(members, odds, (u32)(struck.items[i] >> 32), (u32)struck.items[i], true);
    list_free(&struck);
    if (!odds || !members_odds(members, window)) return 0;
    return describe(members, odds, found, choices), found;
}

void weigh_corrections(size_t n, const double *corrections, double beta, float *weights) {
    double most = 0;
    for (size_t i = 0; i < n; i++) most = corrections[i] > most ? corrections[i] : most;
    for (size_t i = 0; i < n; i++)
        weights[i] = corrections[i] == most ? 1 : (float)power_of(corrections[i] / most, beta);
}
