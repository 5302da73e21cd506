/* For one window: how the mass of the members that have it is spread, within each group.
 *
 * A group's members lie in blocks of 16, under a tree with 16 children a node. As in the ring's
 * tree, nodes are marked when something below them changes, and later summed afresh. With a
 * half-life, each node's sums are as of the newest member below it, so no run is too long. */
#pragma once

#include "base/family.h"

struct member {
    u32 id;       /* its low bits */
    float mass;   /* negative while it may not be drawn yet */
    uint8_t fits; /* a bit for each window that it has */
};

struct block {
    uint8_t fits[FAN_OUT]; /* 0 where there is no member */
    float masses[FAN_OUT];
    u32 ids[FAN_OUT];
};

/* Its members are in no order. */
struct group {
    struct block *blocks;
    u32 n, room; /* in members, and in blocks */
};

static inline struct member member_in(const struct group *group, u32 place) {
    const struct block *block = &group->blocks[place / FAN_OUT];
    place %= FAN_OUT;
    return (struct member){block->ids[place], block->masses[place], block->fits[place]};
}

static inline void member_store(struct group *group, u32 place, struct member member) {
    struct block *block = &group->blocks[place / FAN_OUT];
    place %= FAN_OUT;
    block->ids[place] = member.id, block->masses[place] = member.mass;
    block->fits[place] = member.fits;
}

static inline void member_set_fit(struct group *group, u32 place, uint8_t bit, bool fits) {
    uint8_t *own = &group->blocks[place / FAN_OUT].fits[place % FAN_OUT];
    *own = (uint8_t)((*own & ~bit) | fits * bit);
}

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
    double mass;
    float count; /* in which each counts for what is left of it */
    float top;
    u32 newest;
};

/* One group's tree. Node i has the children from 16 i + 1 on, and the last nodes are the blocks. */
struct sums {
    struct sum whole;
    double *masses; /* of the nodes from 1 on, each as of its parent; `struct nodes` follows */
    u32 blocks;     /* 0 until it is summed, and again when its group's room has changed */
    u32 inner;      /* the other nodes */
    u32 place;      /* among the groups that can be drawn, plus one; or 0 */
    u32 next_marked;
    bool is_marked;
};

/* Like `masses`, these leave the root out. */
struct nodes {
    u32 n;
    float *counts, *tops;
    uint16_t *marks; /* for each inner node, the root too: a bit for each child */
    struct sum *own; /* only with a half-life: each node's, as of its own newest member */
};

static inline struct nodes nodes_of(const struct sums *sums) {
    u32 n = sums->inner + sums->blocks - 1;
    float *counts = (float *)(sums->masses + n);
    uint16_t *marks = (uint16_t *)(counts + 2 * (size_t)n);
    return (struct nodes){n, counts, counts + n, marks,
                          (struct sum *)(marks + (sums->inner + 3) / 4 * 4)};
}

/* Of an inner node. Those that it lacks have no mass. */
INLINED void read_children(const struct sums *sums, u32 node, family *masses) {
    i64 n = sums->inner + sums->blocks - 1 - node * FAN_OUT;
    read_nodes(sums->masses + node * FAN_OUT, masses);
    for (int row = 0; row < 4; row++)
        masses->row[row] = (four_doubles)((four_integers)masses->row[row] &
                                          ((four_integers){0, 1, 2, 3} + 4 * row < n));
}

typedef unsigned four_unsigned __attribute__((vector_size(16)));
typedef float four_floats __attribute__((vector_size(16), aligned(4)));
typedef int four_words __attribute__((vector_size(16), aligned(4)));

/* Four of a block's masses, with 0 for each that cannot be drawn. */
INLINED four_floats drawable_in(const struct block *block, uint8_t bit, int row) {
    int fits;
    memcpy(&fits, block->fits + 4 * row, sizeof fits);
    four_words bits = (four_words)((four_unsigned){1, 1 << 8, 1 << 16, 1 << 24} * bit);
    four_words masses = ((const four_words *)block->masses)[row];
    return (four_floats)(masses & ((fits & bits) != 0) & (masses > 0));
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
/* With a half-life: a block's sum, and in `masses` each member's as of the newest. */
struct sum odds_decay_block(const struct odds *odds, const struct block *block, double *masses);
/* A member has changed, come or gone at this place. */
void odds_mark(struct odds *odds, const struct group *groups, u32 group, u32 place);
