#include "select/choose.h"

#include "base/list.h"
#include "base/random.h"
#include "ring/priority.h"

enum { LOCKSTEP = 256 }; /* draws that go down together, so that their cache misses overlap */

/* One draw on its way. */
struct descent {
    struct choice *choice;
    const struct group *group;
    const struct sums *sums;
    u32 node;
};

/* Rounding can lead to a child with no mass, once in some 2 ** 50 times. */
INLINED u32 child_with_mass(const family *masses, u64 *random) {
    for (;;) {
        u32 child = (u32)choose_child(masses, random);
        if (((const double *)masses)[child] > 0) return child;
    }
}

/* Returns whether it is at a block. */
INLINED bool fetch_node(const struct descent *descent) {
    u32 node = descent->node, inner = descent->sums->inner;
    uintptr_t family = (uintptr_t)descent->sums->masses + node * FAN_OUT * sizeof(double);
    uintptr_t block = (uintptr_t)descent->group->blocks + (node - inner) * sizeof(struct block);
    prefetch_block((const struct block *)(node < inner ? family : block));
    return node >= inner;
}

VECTORIZED static void descend_trees(const struct odds *odds, u64 *shared_state, size_t n,
                                     struct descent *descents) {
    struct descent *going[LOCKSTEP];
    u64 state = *shared_state; /* to stay in a register */
    size_t left = 0;
    family masses;
    for (size_t i = 0; i < n; i++) going[left] = &descents[i], left += !fetch_node(&descents[i]);
    for (size_t kept; left; left = kept) {
        for (size_t i = kept = 0; i < left; i++) {
            struct descent *descent = going[kept] = going[i];
            read_children(descent->sums, descent->node, &masses);
            descent->node = descent->node * FAN_OUT + 1 + child_with_mass(&masses, &state);
            kept += !fetch_node(descent);
        }
    }
    for (const struct descent *descent = descents; descent < descents + n; descent++) {
        u32 block = descent->node - descent->sums->inner;
        const struct block *members = &descent->group->blocks[block];
        if (odds->decay) odds_decay_block(odds, members, (double *)&masses);
        else
            for (int row = 0; row < 4; row++)
                masses.row[row] =
                    __builtin_convertvector(drawable_in(members, odds->bit, row), four_doubles);
        descent->choice->place = block * FAN_OUT + child_with_mass(&masses, &state);
    }
    *shared_state = state;
}

/* Where masses are much alike, it is quicker to try members, and keep each by its mass. */
static void try_members(const struct odds *odds, u64 *random, size_t n, struct descent *descents) {
    for (size_t kept; n; n = kept) {
        for (const struct descent *descent = descents; descent < descents + n; descent++) {
            u32 place = descent->choice->place = (u32)random_below(random, descent->group->n);
            prefetch_block(&descent->group->blocks[place / FAN_OUT]);
        }
        for (size_t i = kept = 0; i < n; i++) {
            struct descent descent = descents[kept] = descents[i];
            float mass = mass_for(member_in(descent.group, descent.choice->place), odds->bit);
            kept += random_fraction(random) * descent.sums->whole.top >= mass;
        }
    }
}

/* Each of up to LOCKSTEP choices has its group, and gets its member. */
static void descend(const struct members *members, const struct odds *odds, u64 *random, size_t n,
                    struct choice *choices) {
    struct descent descents[LOCKSTEP]; /* those by the tree first, and the others last */
    size_t by_tree = 0, others = n;
    for (size_t i = 0; i < n; i++) {
        const struct group *group = &members->groups[choices[i].group];
        const struct sums *sums = &odds->of_group[choices[i].group];
        bool is_even = !odds->decay && (double)sums->whole.top * group->n < 2 * sums->whole.mass;
        descents[is_even ? --others : by_tree++] = (struct descent){&choices[i], group, sums, 0};
    }
    descend_trees(odds, random, by_tree, descents);
    try_members(odds, random, n - others, descents + others);
    const struct seen *seen = members->seen;
    for (struct choice *choice = choices; choice < choices + n; choice++) {
        choice->id = id_of(seen, member_in(&members->groups[choice->group], choice->place));
        choice->slot = (u32)spot_of(seen, choice->id).slot;
        prefetch_to_read(&seen->slots[choice->slot]),
            prefetch_to_read(row_at(seen->ring, choice->slot));
    }
}

static inline u32 any_group(const struct odds *odds, u64 *random) {
    return odds->drawable[odds->n > 1 ? random_below(random, odds->n) : 0];
}

static void set_drawable(struct members *members, struct odds *odds, u32 group, u32 place,
                         bool drawable) {
    member_set_fit(&members->groups[group], place, odds->bit, drawable);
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
        struct member member = member_in(&members->groups[choice->group], choice->place);
        struct sum whole = odds->of_group[choice->group].whole;
        choice->mass = member.mass;
        choice->correction = (float)(whole.mass / whole.count) / (double)member.mass;
        double share = member.mass * left_after(odds->decay, whole.newest - member.id) /
                       (whole.mass * odds->n);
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
