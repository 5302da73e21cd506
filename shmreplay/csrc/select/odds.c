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
    for (u32 group = 0; group < odds->room; group++) free(odds->of_group[group].ends);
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
    if (sums->blocks != blocks_of(&groups[group])) sums->blocks = 0;
    if (!sums->blocks || place / FAN_OUT >= sums->blocks) return;
    struct nodes nodes = nodes_of(sums);
    for (u32 node = nodes.inner + place / FAN_OUT; node--; node /= FAN_OUT) {
        if (nodes.marks[node / FAN_OUT] >> node % FAN_OUT & 1) break;
        nodes.marks[node / FAN_OUT] |= (uint16_t)(1 << node % FAN_OUT);
    }
}

/* Adds up to 16 sums, and gives the mass up to the end of each. */
static inline struct sum add_up(const struct decay *decay, const struct sum *parts, u32 n,
                                double *ends) {
    struct sum whole = {0};
    bool has_any = false;
    for (u32 i = 0; decay && i < n; i++)
        if (parts[i].count && (!has_any || (int32_t)(parts[i].newest - whole.newest) > 0))
            whole.newest = parts[i].newest, has_any = true;
    double count = 0, mass = 0;
    for (u32 i = 0; i < n; i++) {
        double own = parts[i].count * left_after(decay, whole.newest - parts[i].newest);
        count += own;
        ends[i] = mass += own * parts[i].mean;
        whole.top = parts[i].top > whole.top ? parts[i].top : whole.top;
    }
    whole.count = (float)count, whole.mean = count ? (float)(mass / count) : 0;
    return whole;
}

static inline struct sum sum_block(const struct odds *odds, const struct group *group, u32 first) {
    struct sum parts[FAN_OUT];
    double ends[FAN_OUT];
    u32 n = 0;
    for (; n < FAN_OUT && first + n < group->n; n++) {
        float mass = mass_for(group->members[first + n], odds->bit);
        parts[n] = (struct sum){mass > 0, mass, mass, group->members[first + n].id};
    }
    return odds->decay ? add_up(odds->decay, parts, n, ends) : add_up(NULL, parts, n, ends);
}

static struct sum sum_node(const struct odds *odds, const struct group *group,
                           const struct nodes *nodes, u32 node) {
    if (node >= nodes->inner) return sum_block(odds, group, (node - nodes->inner) * FAN_OUT);
    u32 first = node * FAN_OUT + 1, n = nodes->all - first < FAN_OUT ? nodes->all - first : FAN_OUT;
    for (u32 marks = nodes->marks[node] & ((1u << n) - 1); marks; marks &= marks - 1) {
        u32 child = first + (u32)__builtin_ctz(marks);
        nodes->sums[child] = sum_node(odds, group, nodes, child);
    }
    nodes->marks[node] = 0;
    return add_up(odds->decay, nodes->sums + first, n, nodes->ends + first);
}

/* With every node marked. */
static bool renew(struct sums *sums, u32 blocks) {
    size_t inner = inner_nodes(blocks), node_bytes = sizeof(double) + sizeof(struct sum);
    free(sums->ends);
    sums->ends = blocks ? malloc((inner + blocks) * node_bytes + inner * sizeof(uint16_t)) : NULL;
    if (!sums->ends) return !blocks;
    sums->blocks = blocks;
    memset(nodes_of(sums).marks, 0xff, inner * sizeof(uint16_t));
    return true;
}

bool odds_sum(struct odds *odds, const struct group *groups) {
    while (odds->first_marked) {
        u32 group = odds->first_marked - 1;
        struct sums *sums = &odds->of_group[group];
        if (!sums->blocks && !renew(sums, blocks_of(&groups[group]))) return false;
        sums->whole = (struct sum){0};
        if (sums->blocks) {
            struct nodes nodes = nodes_of(sums);
            sums->whole = nodes.sums[0] = sum_node(odds, &groups[group], &nodes, 0);
        }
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
