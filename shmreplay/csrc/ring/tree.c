#include "ring/tree.h"

#include "base/bytes.h"
#include "base/family.h"
#include "base/faults.h"
#include "base/random.h"

enum { FOLD_BATCH = 256, AHEAD = 12 };
static const struct set NOTHING;

static u64 divide_up(u64 count, u64 by) { return (count + by - 1) / by; }

static void *carve(char *base, size_t *used, size_t bytes) {
    void *start = base ? base + *used : NULL;
    *used += divide_up(bytes, 128) * 128;
    return start;
}

/* Each level is padded with zeros to whole families, so no loop needs a special last round. */
static size_t place_nodes(struct tree *tree, char *base) {
    size_t used = 0;
    u64 width = tree->capacity;
    tree->levels = 0;
    do {
        width = divide_up(width, FAN_OUT);
        u64 padded = divide_up(width, FAN_OUT) * FAN_OUT;
        tree->width[tree->levels] = width;
        tree->sums[tree->levels] = carve(base, &used, padded * sizeof(double));
        tree->tops[tree->levels++] = carve(base, &used, padded * sizeof(u32));
    } while (width > 1);
    return used;
}

size_t tree_place(struct tree *tree, u64 capacity, char *base) {
    tree->capacity = capacity;
    size_t used = place_nodes(tree, base);
    u64 words = divide_up(tree->width[0], 64);
    tree->summary = carve(base, &used, divide_up(words, 64) * sizeof(u64));
    tree->dirty = carve(base, &used, words * sizeof(u64));
    tree->leaves = carve(base, &used, tree->width[0] * FAN_OUT * sizeof(u64));
    return used;
}

void tree_touch_all(const struct tree *tree) {
    for (u64 word = 0; word * 64 < tree->width[0]; word++) {
        atomic_store(&tree->dirty[word], ~(u64)0);
        tree_touch(tree, word * 64 * FAN_OUT);
    }
}

/* Wide reads rather than sixteen atomic ones: they take only each leaf's low half, which no
 * processor tears. Returns the largest value. */
INLINED u32 read_block(const struct tree *tree, u64 block, const struct set *left_out,
                       family *masses) {
    const void *leaves = (const void *)&tree->leaves[block * FAN_OUT];
    u64 kept[FAN_OUT];
    if (left_out->count) {
        for (int i = 0; i < FAN_OUT; i++) {
            struct pick pick = {block * FAN_OUT + i,
                                load_relaxed(&tree->leaves[block * FAN_OUT + i])};
            kept[i] = set_has(left_out, pick_key(pick)) ? 0 : pick.leaf;
        }
        leaves = kept;
    }
    four_integers tops = {0};
    for (int i = 0; i < 4; i++) {
        four_integers values = ((const four_integers *)leaves)[i] & UINT32_MAX,
                      larger = values > tops;
        tops = (values & larger) | (tops & ~larger);
        /* A float's bits, moved to where a double has them, lack only the larger bias. */
        masses->row[i] = (four_doubles)((values & (GIVEN - 1)) << 29) * 0x1p896;
    }
    i64 left = tops[0] > tops[1] ? tops[0] : tops[1], right = tops[2] > tops[3] ? tops[2] : tops[3];
    return (u32)(left > right ? left : right);
}

/* Recomputes these blocks and their ancestors, using `nodes` as scratch. */
VECTORIZED static void recompute(const struct tree *tree, u64 *nodes, size_t n,
                                 const struct set *left_out) {
    /* A writer stores its leaf and then finds the dirty bit set; we clear the bit and then read
     * the leaf. Only with a fence on both sides must one of us see the other. */
    fence_after_locked_instruction();
    for (size_t i = 0; i < n; i++) {
        if (i + AHEAD < n) prefetch_family(&tree->leaves[nodes[i + AHEAD] * FAN_OUT]);
        family masses;
        tree->tops[0][nodes[i]] = read_block(tree, nodes[i], left_out, &masses);
        tree->sums[0][nodes[i]] = sum_family(&masses);
    }
    FAULT("tree: blocks recomputed");
    for (int level = 1; level < tree->levels; level++) {
        size_t parents = 0;
        u64 last = ~(u64)0;
        for (size_t i = 0; i < n; i++) {
            u64 parent = nodes[parents] = nodes[i] / FAN_OUT;
            parents += parent != last;
            last = parent;
        }
        n = parents;
        for (size_t i = 0; i < n; i++) {
            const u32 *tops = tree->tops[level - 1] + nodes[i] * FAN_OUT;
            u32 top = 0;
#pragma GCC unroll 1
            for (int j = 0; j < FAN_OUT; j++) top = tops[j] > top ? tops[j] : top;
            family masses;
            read_nodes(tree->sums[level - 1] + nodes[i] * FAN_OUT, &masses);
            tree->sums[level][nodes[i]] = sum_family(&masses);
            tree->tops[level][nodes[i]] = top;
        }
    }
}

/* A writer sets a dirty bit and then finds its summary bit set; we clear that and then look at the
 * dirty bits. So this load is sequentially consistent, or it could come first. */
static u64 take_bits(_Atomic u64 *word) { return atomic_load(word) ? atomic_exchange(word, 0) : 0; }

/* Dying here loses dirty bits, which is why recovering the lock dirties every block. */
void tree_fold(const struct tree *tree) {
    u64 blocks[FOLD_BATCH + 64], words = divide_up(tree->width[0], 64);
    size_t n = 0;
    for (u64 group = 0; group * 64 < words; group++) {
        for (u64 dirty = take_bits(&tree->summary[group]); dirty; dirty &= dirty - 1) {
            u64 word = group * 64 + __builtin_ctzll(dirty);
            if (word >= words) break;
            for (u64 bits = take_bits(&tree->dirty[word]); bits; bits &= bits - 1) {
                blocks[n] = word * 64 + __builtin_ctzll(bits);
                n += blocks[n] < tree->width[0];
            }
            FAULT("tree: dirty bits taken");
            if (n < FOLD_BATCH) continue;
            recompute(tree, blocks, n, &NOTHING);
            n = 0;
        }
    }
    if (n) recompute(tree, blocks, n, &NOTHING);
}

void tree_leave_out(const struct tree *tree, const struct set *picks) {
    for (size_t i = 0; i < picks->count; i++) {
        u64 slot = (u32)picks->keys[i], block = slot / FAN_OUT;
        if (tree->dirty) tree_touch(tree, slot);
        recompute(tree, &block, 1, picks);
    }
}

bool tree_build_private(const struct tree *shared, struct tree *copy) {
    *copy = (struct tree){.leaves = shared->leaves,
                          .capacity = shared->capacity,
                          .rows = shared->rows,
                          .stride = shared->stride};
    char *nodes = calloc(1, place_nodes(copy, NULL));
    if (!nodes) return false;
    place_nodes(copy, nodes);
    for (u64 block = 0; block < copy->width[0];) {
        u64 blocks[FOLD_BATCH];
        size_t n = 0;
        while (n < FOLD_BATCH && block < copy->width[0]) blocks[n++] = block++;
        recompute(copy, blocks, n, &NOTHING);
    }
    return true;
}

void tree_free_private(struct tree *copy) { free(copy->sums[0]); }

bool tree_same_nodes(const struct tree *tree, const struct tree *other) {
    struct tree measured = {.capacity = tree->capacity};
    return !memcmp(tree->sums[0], other->sums[0], place_nodes(&measured, NULL));
}

/* One step down, to a node of this level. */
INLINED u64 choose_node(const struct tree *tree, int level, u64 parent, u64 *random) {
    family masses;
    read_nodes(tree->sums[level] + parent * FAN_OUT, &masses);
    u64 node = parent * FAN_OUT + choose_child(&masses, random), last = tree->width[level] - 1;
    return node < last ? node : last;
}

/* Leaves may have changed since the fold, so this draws afresh from what they are now. */
INLINED struct pick pick_in_block(const struct tree *tree, const struct set *left_out, u64 block,
                                  u64 *random) {
    family masses;
    read_block(tree, block, left_out, &masses);
    u64 slot = block * FAN_OUT + choose_child(&masses, random);
    struct pick pick = {slot, load_relaxed(&tree->leaves[slot])};
    bool hit =
        slot < tree->capacity && leaf_mass(pick.leaf) > 0 && !set_has(left_out, pick_key(pick));
    return hit ? pick : (struct pick){0, 0};
}

/* The whole batch goes down a level at a time, so that its cache misses overlap. */
VECTORIZED void tree_descend(const struct tree *tree, const struct set *left_out, u64 *shared_state,
                             size_t n, struct pick *picks) {
    u64 nodes[MAX_DESCENTS], state = *shared_state, *random = &state; /* to stay in a register */
    memset(nodes, 0, n * sizeof *nodes);
    for (int level = tree->levels - 2; level >= 0; level--) {
        for (size_t i = 0; i < n; i++) {
            u64 node = nodes[i] = choose_node(tree, level, nodes[i], random);
            if (level) prefetch_family(tree->sums[level - 1] + node * FAN_OUT);
            else prefetch_family(&tree->leaves[node * FAN_OUT]);
        }
    }
    for (size_t i = 0; i < n; i++) {
        picks[i] = pick_in_block(tree, left_out, nodes[i], random);
        prefetch_start(tree->rows + picks[i].slot * tree->stride, tree->stride);
    }
    *shared_state = state;
}

static void cover_add(const struct tree *tree, const struct set *left_out, struct cover *cover,
                      int level, u64 node) {
    struct pick pick = {node, level < 0 ? load_relaxed(&tree->leaves[node]) : 0};
    double mass = level >= 0                          ? tree->sums[level][node]
                  : set_has(left_out, pick_key(pick)) ? 0
                                                      : leaf_mass(pick.leaf);
    double before = cover->n ? cover->parts[cover->n - 1].end : 0;
    if (mass > 0) cover->parts[cover->n++] = (struct part){level, (u32)node, before + mass};
}

double tree_cover(const struct tree *tree, const struct set *left_out, int n,
                  const struct stretch *stretches, struct cover *cover) {
    cover->n = 0;
    for (const struct stretch *stretch = stretches; stretch < stretches + n; stretch++) {
        u64 start = stretch->start, end = stretch->end;
        for (int level = -1; start < end; level++, start /= FAN_OUT, end /= FAN_OUT) {
            while (start < end && start % FAN_OUT) cover_add(tree, left_out, cover, level, start++);
            while (start < end && end % FAN_OUT) cover_add(tree, left_out, cover, level, --end);
        }
    }
    return cover->n ? cover->parts[cover->n - 1].end : 0;
}

static const struct part *choose_part(const struct cover *cover, double target) {
    size_t low = 0, high = cover->n - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (cover->parts[middle].end <= target) low = middle + 1;
        else high = middle;
    }
    return &cover->parts[low];
}

VECTORIZED void tree_descend_within(const struct tree *tree, const struct set *left_out,
                                    const struct cover *cover, u64 *random, size_t n,
                                    struct pick *picks) {
    const struct part *parts[MAX_DESCENTS];
    for (size_t i = 0; i < n; i++) {
        parts[i] = choose_part(cover, random_fraction(random) * cover->parts[cover->n - 1].end);
        u64 node = parts[i]->node;
        for (int level = parts[i]->level; level-- > 0;)
            node = choose_node(tree, level, node, random);
        picks[i].slot = node;
        if (parts[i]->level >= 0) prefetch_family(&tree->leaves[node * FAN_OUT]);
    }
    for (size_t i = 0; i < n; i++) {
        u64 node = picks[i].slot,
            leaf = parts[i]->level < 0 ? load_relaxed(&tree->leaves[node]) : 0;
        picks[i] = parts[i]->level >= 0  ? pick_in_block(tree, left_out, node, random)
                   : leaf_mass(leaf) > 0 ? (struct pick){node, leaf}
                                         : (struct pick){0, 0};
    }
}
