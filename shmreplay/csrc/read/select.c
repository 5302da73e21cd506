#include "read/select.h"

#include <math.h>

#include "base/faults.h"
#include "base/random.h"
#include "ring/tree_lock.h"

enum { MAX_LEFT_OUT = 4096 };

void selection_open(struct selection *selection, const struct ring *ring, size_t batch_size) {
    selection->next = selection->n = 0;
    selection->stored = (size_t)ring_size(ring);
    selection->size = selection->total = (double)(selection->stored ? selection->stored : 1);
    selection->left_out = (struct set){.limit = batch_size + MAX_LEFT_OUT};
}

static bool draw_uniformly(const struct ring *ring, struct selection *selection, u64 *random) {
    i64 first;
    u64 span = ring_span(ring, &first), start = slot_of(ring, first);
    for (size_t i = 0; i < selection->n; i++) {
        u64 slot = start + random_below(random, span);
        selection->picks[i].slot = slot < ring->capacity ? slot : slot - ring->capacity;
    }
    return span;
}

static bool draw_by_mass(struct ring *ring, struct selection *selection, u64 *random) {
    struct tree spare;
    const struct tree *tree = tree_acquire(ring, &spare);
    if (!tree) return false;
    selection->total = tree_total(tree);
    if (load_relaxed(&ring->head->top_priority) != tree_top(tree))
        store_relaxed(&ring->head->top_priority, tree_top(tree));
    tree_leave_out(tree, &selection->left_out);
    double total = tree_total(tree);
    selection->heavy = 8 * total / selection->size;
    if (total > 0) tree_descend(tree, &selection->left_out, random, selection->n, selection->picks);
    FAULT("sample: drawn");
    tree_release(ring, tree, &spare);
    return total > 0;
}

bool selection_refill(struct selection *selection, struct ring *ring, size_t wanted, u64 *random) {
    /* Picks go stale as writers lap the ring, so a small ring gets few at a time. */
    size_t most = ring->capacity / 4 + 8 < MAX_DESCENTS ? ring->capacity / 4 + 8 : MAX_DESCENTS;
    selection->next = 0;
    selection->n = wanted < most ? wanted : most;
    if (!(ring->tree.leaves ? draw_by_mass(ring, selection, random)
                            : draw_uniformly(ring, selection, random)))
        return false;
    for (size_t i = 0; i < selection->n && i < AHEAD; i++)
        prefetch_row(ring, selection->picks[i].slot);
    return true;
}

void selection_reject(struct selection *selection, const struct ring *ring, struct pick pick) {
    if (ring->tree.leaves && pick.leaf && leaf_mass(pick.leaf) >= selection->heavy)
        set_add(&selection->left_out, pick_key(pick));
}

void selection_weigh(size_t n, const float *probabilities, double beta, float *weights) {
    float least = 1;
    for (size_t i = 0; i < n; i++) least = probabilities[i] < least ? probabilities[i] : least;
    for (size_t i = 0; i < n; i++) weights[i] = powf(least / probabilities[i], (float)beta);
}
