/* For one window: how the mass of the members that have it is spread, within each group.
 *
 * A group's members lie in blocks of 16, under a tree with 16 children a node. As in the ring's
 * tree, nodes are marked when something below them changes, and later summed afresh. With a
 * half-life, each node's sums are as of the newest member below it, so no run is too long. */
#pragma once

#include "base/layout.h"

struct __attribute__((packed)) member {
    u32 id;       /* its low bits */
    float mass;   /* negative while it may not be drawn yet */
    uint8_t fits; /* a bit for each window that it has */
};

struct group {
    struct member *members; /* in no order */
    u32 n, room;
};

/* What is left of a mass after so many ids: the product of an entry for each part of that number.
 */
enum { DECAY_BITS = 11, DECAY_ENTRIES = 1 << DECAY_BITS };
struct decay {
    double left[3][DECAY_ENTRIES];
};

static inline double left_after(const struct decay *decay, u32 ids) {
    return !decay ? 1
                  : decay->left[0][ids % DECAY_ENTRIES] *
                        decay->left[1][ids / DECAY_ENTRIES % DECAY_ENTRIES] *
                        decay->left[2][ids / DECAY_ENTRIES / DECAY_ENTRIES];
}

/* Of the members below a node that can be drawn. */
struct sum {
    float count; /* in which each counts for what is left of it */
    float mean, top;
    u32 newest;
};

static inline double mass_in(struct sum sum) { return (double)sum.mean * sum.count; }

/* Node i has the children from 16 i + 1 on. The last nodes are the blocks. */
struct sums {
    struct sum whole;
    double *ends; /* for each node: its mass, and its elder siblings'. The others follow it. */
    u32 blocks;   /* 0 until it is summed, and again when its group's room has changed */
    u32 place;    /* among the groups that can be drawn, plus one; or 0 */
    u32 next_marked;
    bool is_marked;
};

static inline u32 inner_nodes(u32 blocks) { return (blocks + FAN_OUT - 3) / (FAN_OUT - 1); }
static inline u32 blocks_of(const struct group *group) {
    return (group->room + FAN_OUT - 1) / FAN_OUT;
}

/* One group's tree. */
struct nodes {
    u32 inner, all;
    double *ends;
    struct sum *sums;
    uint16_t *marks; /* for each inner node, a bit for each child */
};

static inline struct nodes nodes_of(const struct sums *sums) {
    u32 inner = inner_nodes(sums->blocks), all = inner + sums->blocks;
    struct sum *each = (struct sum *)(sums->ends + all);
    return (struct nodes){inner, all, sums->ends, each, (uint16_t *)(each + all)};
}

/* All zeros, but for the first two, is a valid start. */
struct odds {
    uint8_t bit;               /* in a member's `fits` */
    const struct decay *decay; /* or NULL */
    struct sums *of_group;
    u32 *drawable; /* the groups with any mass */
    u32 n, room;
    u32 first_marked; /* a group, plus one; or 0 */
};

static inline float mass_for(struct member member, uint8_t bit) {
    return member.fits & bit && member.mass > 0 ? member.mass : 0;
}

struct decay *decay_new(double half_life); /* or NULL; free it */
void odds_free(struct odds *odds);
/* These are false for want of memory. */
bool odds_reserve(struct odds *odds, u32 groups);
bool odds_sum(struct odds *odds, const struct group *groups); /* whatever has been marked */
/* A member has changed, come or gone at this place. */
void odds_mark(struct odds *odds, const struct group *groups, u32 group, u32 place);
