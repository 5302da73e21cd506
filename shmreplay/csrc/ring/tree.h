/* The priority tree. Leaves are the truth and anyone may swap one. The nodes above them are
 * derived: each is recomputed from its 16 children, never adjusted, so no error accumulates.
 * Whoever changes a leaf marks its block dirty; samplers fold dirty blocks in, under the lock. */
#pragma once

#include <string.h>

#include "base/layout.h"
#include "base/set.h"

enum { MAX_LEVELS = 8, MAX_DESCENTS = 256 };

struct tree {
    _Atomic u64 *leaves;  /* NULL in a uniform ring */
    _Atomic u64 *dirty;   /* a bit for each block of FAN_OUT leaves */
    _Atomic u64 *summary; /* a bit for each word of `dirty` */
    u64 capacity;
    const char *rows; /* only to prefetch them, while the descent still has work to do */
    u64 stride;
    int levels; /* level 0 has a node for each block; the last has only the root */
    u64 width[MAX_LEVELS];
    double *sums[MAX_LEVELS];
    u32 *tops[MAX_LEVELS]; /* the largest leaf value below */
};

/* A slot that was drawn, with its leaf at that moment. */
struct pick {
    u64 slot, leaf;
};

/* The slots from `start` up to `end`. */
struct stretch {
    u64 start, end;
};

/* Nodes that together cover up to two stretches. Their masses are only ever added: the difference
 * of two sums would lose light rows beside heavy ones. */
struct cover {
    size_t n;
    struct part {
        int level; /* -1 for one leaf */
        u32 node;
        double end; /* its mass, and that of the parts before it */
    } parts[2 * 2 * FAN_OUT * (MAX_LEVELS + 1)];
};

static inline float leaf_mass(u64 leaf) {
    u32 bits = (u32)leaf & ~GIVEN;
    float mass;
    memcpy(&mass, &bits, sizeof mass);
    return mass;
}
static inline u64 leaf_of(u64 lap, u32 value) { return (lap + 1) << 32 | value; }
static inline bool leaf_has_lap(u64 leaf, u64 lap) { return leaf >> 32 == (u32)(lap + 1); }
static inline u64 pick_key(struct pick pick) { return pick.leaf >> 32 << 32 | pick.slot; }

size_t tree_place(struct tree *tree, u64 capacity, char *base); /* its bytes; base may be NULL */
void tree_touch_all(const struct tree *tree);

/* Call after a sequentially consistent change to the leaf, or a fence. Both bits are checked,
 * since whoever set the first may have stopped before the second. */
static inline void tree_touch_blocks(const struct tree *tree, u64 word, u64 blocks) {
    if (~atomic_load(&tree->dirty[word]) & blocks) atomic_fetch_or(&tree->dirty[word], blocks);
    if (!(atomic_load(&tree->summary[word / 64]) >> word % 64 & 1))
        atomic_fetch_or(&tree->summary[word / 64], (u64)1 << word % 64);
}

static inline void tree_touch(const struct tree *tree, u64 slot) {
    tree_touch_blocks(tree, slot / FAN_OUT / 64, (u64)1 << slot / FAN_OUT % 64);
}

/* From `first` to `last`, both included. */
static inline void tree_touch_slots(const struct tree *tree, u64 first, u64 last) {
    for (u64 block = first / FAN_OUT, end = last / FAN_OUT; block <= end;
         block = (block | 63) + 1) {
        u64 beyond = end / 64 == block / 64 ? ~(u64)1 << end % 64 : 0;
        tree_touch_blocks(tree, block / 64, ~(u64)0 << block % 64 & ~beyond);
    }
}

/* A tree over the same leaves with nodes of its own, up to date. Needs no lock. */
bool tree_build_private(const struct tree *shared, struct tree *copy);
void tree_free_private(struct tree *copy);

/* The rest need the lock, or a private tree. */
void tree_fold(const struct tree *tree);
void tree_leave_out(const struct tree *tree, const struct set *picks); /* until the next fold */
/* Draws n <= MAX_DESCENTS leaves by mass. Where rounding or a race misses, the leaf is 0. */
void tree_descend(const struct tree *tree, const struct set *left_out, u64 *random, size_t n,
                  struct pick *picks);
/* Returns the mass in these stretches. */
double tree_cover(const struct tree *tree, const struct set *left_out, int n,
                  const struct stretch *stretches, struct cover *cover);
/* As tree_descend, within a cover that has some mass. */
void tree_descend_within(const struct tree *tree, const struct set *left_out,
                         const struct cover *cover, u64 *random, size_t n, struct pick *picks);
bool tree_same_nodes(const struct tree *tree, const struct tree *other);

static inline double tree_total(const struct tree *tree) { return *tree->sums[tree->levels - 1]; }
static inline u32 tree_top(const struct tree *tree) { return *tree->tops[tree->levels - 1]; }
