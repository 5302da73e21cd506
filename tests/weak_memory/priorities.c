/* No change to a leaf is missed by the tree, and no leaf outlives a clear. */
#define CAPACITY 2
#include "rings.h"

#include "ring/tree.c"
#include "ring/tree_lock.c"

void futex_wait(_Atomic u32 *word, u32 expected, i64 nanoseconds) {}
void futex_wake_all(_Atomic u32 *word) {}

static _Atomic u64 leaves[FAN_OUT], dirty, summary;
static double sums[FAN_OUT];
static u32 tops[FAN_OUT];

static void open_trees(void) {
    open_rings(false);
    for (int i = 0; i < HANDLES; i++) {
        struct tree *tree = &rings[i].tree;
        tree->leaves = leaves, tree->dirty = &dirty, tree->summary = &summary;
        tree->capacity = CAPACITY, tree->levels = tree->width[0] = 1;
        tree->sums[0] = sums, tree->tops[0] = tops;
    }
}

/* The largest leaf, which the tree folds in along with the masses. */
static u32 folded_top(struct ring *ring) {
    __VERIFIER_assume(lock_take(ring));
    tree_fold(&ring->tree);
    u32 top = tree_top(&ring->tree);
    lock_release(ring);
    return top;
}

PROCESS(sampler) { return folded_top(&rings[ME]), NULL; }
PROCESS(writer) { return add_to(&rings[ME], NULL, 7), NULL; }
PROCESS(clearer) { return ring_clear(&rings[ME]), NULL; }
PROCESS(updater) { return priority_update(&rings[ME], 1, &(i64){0}, &(u32){7}), NULL; }

void adding(void) {
    open_trees();
    add(rings); /* which leaves the block dirty */
    run(writer, sampler, NULL);
    assert(folded_top(rings) == 7);
}

void updating(void) {
    open_trees();
    add(rings);
    run(updater, sampler, sampler);
    assert(folded_top(rings) == 7);
}

/* The summary's bit stands for other words too, so it may be set while this one is clean. */
void updating_beside_others(void) {
    open_trees();
    add(rings), folded_top(rings);
    summary = 1;
    run(updater, sampler, NULL);
    assert(folded_top(rings) == 7);
}

void clearing(void) {
    open_trees();
    add(rings), add(rings);
    run(writer, clearer, NULL);
    assert(folded_top(rings) == (ring_floor(rings) == 2 ? 7 : 0));
}
