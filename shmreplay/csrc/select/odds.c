#include "select/odds.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct decay *decay_new(double half_life) {
    struct decay *decay = malloc(sizeof *decay);
    for (int part = 0; decay && part < 3; part++)
        for (int i = 0; i < DECAY_ENTRIES; i++)
            decay->left[part][i] = exp2(-ldexp(i, part * DECAY_BITS) / half_life);
    return decay;
}

void odds_free(struct odds *odds) {
    for (u32 group = 0; group < odds->room; group++) free(odds->of_group[group].masses);
    free(odds->of_group), free(odds->drawable);
    *odds = (struct odds){.bit = odds->bit, .decay = odds->decay};
}

bool odds_reserve(struct odds *odds, u32 groups) {
    if (groups <= odds->room) return true;
    struct sums *all = realloc(odds->of_group, groups * sizeof *all);
    if (all) odds->of_group = all;
    u32 *drawable = all ? realloc(odds->drawable, groups * sizeof *drawable) : NULL;
    if (!drawable) return false;
    memset(all + odds->room, 0, (groups - odds->room) * sizeof *all);
    odds->drawable = drawable, odds->room = groups;
    return true;
}

void odds_mark(struct odds *odds, const struct group *groups, u32 group, u32 place) {
    struct sums *sums = &odds->of_group[group];
    if (!sums->is_marked) {
        sums->is_marked = true;
        sums->next_marked = odds->first_marked, odds->first_marked = group + 1;
    }
    if (sums->blocks != groups[group].room) sums->blocks = 0;
    if (place / FAN_OUT >= sums->blocks || !sums->inner) return;
    struct nodes nodes = nodes_of(sums);
    for (u32 node = sums->inner + place / FAN_OUT; node--; node /= FAN_OUT) {
        u32 marks = nodes.marks[node / FAN_OUT], first = node / FAN_OUT * FAN_OUT;
        nodes.marks[node / FAN_OUT] = (uint16_t)(marks | 1 << node % FAN_OUT);
        if (marks) break;
        prefetch_family(sums->masses + first);
        prefetch_to_read(nodes.counts + first), prefetch_to_read(nodes.tops + first);
    }
}

/* With a half-life. It gives each part's mass as of the newest. */
static struct sum add_up_decayed(const struct decay *decay, const struct sum *parts, u32 n,
                                 double *masses) {
    struct sum whole = {0};
    bool has_any = false;
    for (u32 i = 0; i < n; i++)
        if (parts[i].count && (!has_any || (int32_t)(parts[i].newest - whole.newest) > 0))
            whole.newest = parts[i].newest, has_any = true;
    double count = 0;
    for (u32 i = 0; i < n; i++) {
        double left = left_after(decay, whole.newest - parts[i].newest);
        count += parts[i].count * left;
        whole.mass += masses[i] = parts[i].mass * left;
    }
    return whole.count = (float)count, whole;
}

struct sum odds_decay_block(const struct odds *odds, const struct block *block, double *masses) {
    struct sum parts[FAN_OUT];
    for (u32 i = 0; i < FAN_OUT; i++) {
        float mass =
            mass_for((struct member){block->ids[i], block->masses[i], block->fits[i]}, odds->bit);
        parts[i] = (struct sum){mass, mass > 0, .newest = block->ids[i]};
    }
    return add_up_decayed(odds->decay, parts, FAN_OUT, masses);
}

/* Masses are never negative, and so order as integers. */
INLINED four_words larger_of(four_words one, four_words other) {
    return (one & (one > other)) | (other & ~(one > other));
}

INLINED struct sum sum_of(const family *masses, four_floats counts, four_words tops) {
    tops = larger_of(tops, (four_words){tops[2], tops[3], tops[0], tops[1]});
    tops = larger_of(tops, (four_words){tops[1], tops[0], tops[3], tops[2]});
    return (struct sum){sum_family(masses), (counts[0] + counts[2]) + (counts[1] + counts[3]),
                        ((four_floats)tops)[0], 0};
}

INLINED struct sum sum_block(const struct odds *odds, const struct block *block) {
    if (odds->decay) return odds_decay_block(odds, block, (double[FAN_OUT]){0});
    family masses;
    four_words counts = {0}, tops = {0};
    for (int row = 0; row < 4; row++) {
        four_floats own = drawable_in(block, odds->bit, row);
        masses.row[row] = __builtin_convertvector(own, four_doubles);
        counts -= (four_words)own > 0, tops = larger_of(tops, (four_words)own);
    }
    return sum_of(&masses, __builtin_convertvector(counts, four_floats), tops);
}

INLINED struct sum sum_children(const struct sums *sums, struct nodes nodes, u32 node) {
    family masses;
    four_floats counts = {0};
    four_words tops = {0};
    u32 first = node * FAN_OUT;
    read_children(sums, node, &masses);
    for (int row = 0; row < 4; row++) {
        four_words is_there = (four_words){0, 1, 2, 3} + 4 * row < (int)(nodes.n - first);
        counts += (four_floats)(((const four_words *)(nodes.counts + first))[row] & is_there);
        tops = larger_of(tops, ((const four_words *)(nodes.tops + first))[row] & is_there);
    }
    return sum_of(&masses, counts, tops);
}

VECTORIZED static struct sum sum_node(const struct odds *odds, const struct group *group,
                                      const struct sums *sums, u32 node) {
    if (!sums->inner) return sum_block(odds, group->blocks);
    struct nodes nodes = nodes_of(sums);
    u32 first = node * FAN_OUT, n = nodes.n - first < FAN_OUT ? nodes.n - first : FAN_OUT;
    for (u32 marks = nodes.marks[node] & ((1u << n) - 1); marks; marks &= marks - 1) {
        u32 at = first + (u32)__builtin_ctz(marks), child = at + 1;
        struct sum sum = child < sums->inner ? sum_node(odds, group, sums, child)
                                             : sum_block(odds, &group->blocks[child - sums->inner]);
        if (odds->decay) nodes.own[at] = sum;
        else sums->masses[at] = sum.mass, nodes.counts[at] = sum.count, nodes.tops[at] = sum.top;
    }
    nodes.marks[node] = 0;
    return odds->decay ? add_up_decayed(odds->decay, nodes.own + first, n, sums->masses + first)
                       : sum_children(sums, nodes, node);
}

/* With every node marked. A family is read whole, and so may reach beyond the last node. */
static bool renew(struct sums *sums, u32 blocks, bool decays) {
    size_t inner = (blocks + FAN_OUT - 3) / (FAN_OUT - 1), n = inner + blocks - 1;
    size_t bytes = n * (sizeof(double) + 2 * sizeof(float) + decays * sizeof(struct sum)) +
                   (inner + 3) * sizeof(uint16_t) + (FAN_OUT * inner - n) * sizeof(double);
    free(sums->masses), sums->masses = NULL;
    if (inner && !(sums->masses = malloc(bytes))) return false;
    sums->blocks = blocks, sums->inner = (u32)inner;
    if (inner) memset(nodes_of(sums).marks, 0xff, inner * sizeof(uint16_t));
    return true;
}

bool odds_sum(struct odds *odds, const struct group *groups) {
    while (odds->first_marked) {
        u32 group = odds->first_marked - 1;
        struct sums *sums = &odds->of_group[group];
        if (!sums->blocks && !renew(sums, groups[group].room, odds->decay)) return false;
        sums->whole = sums->blocks ? sum_node(odds, &groups[group], sums, 0) : (struct sum){0};
        odds->first_marked = sums->next_marked, sums->is_marked = false;
        if (sums->whole.count && !sums->place) {
            odds->drawable[odds->n] = group, sums->place = ++odds->n;
        } else if (!sums->whole.count && sums->place) {
            u32 last = odds->drawable[sums->place - 1] = odds->drawable[--odds->n];
            odds->of_group[last].place = sums->place;
            sums->place = 0;
        }
    }
    return true;
}
