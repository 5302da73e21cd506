#include "read/select.h"

#include <math.h>

#include "base/faults.h"
#include "base/random.h"
#include "ring/tree_lock.h"

enum { MAX_LEFT_OUT = 4096 };

void selection_open(struct selection *selection, const struct ring *ring, struct newest among,
                    size_t batch_size) {
    selection->next = selection->n = 0;
    selection->least_id = among.least_id;
    selection->stored = (size_t)(among.count ? among.count : ring_size(ring));
    selection->size = selection->total = (double)(selection->stored ? selection->stored : 1);
    selection->left_out = (struct set){.limit = batch_size + MAX_LEFT_OUT};
}

static bool draw_uniformly(const struct ring *ring, struct selection *selection, u64 *random) {
    i64 first;
    u64 span = ring_span(ring, &first),
        older = selection->least_id > first ? (u64)(selection->least_id - first) : 0;
    span = older < span ? span - older : 0;
    u64 start = slot_of(ring, first + (i64)older);
    for (size_t i = 0; i < selection->n; i++) {
        u64 slot = start + random_below(random, span);
        selection->picks[i].slot = slot < ring->capacity ? slot : slot - ring->capacity;
    }
    return span;
}

static double cover_newest(const struct ring *ring, const struct tree *tree, i64 least_id,
                           const struct set *left_out, struct cover *cover) {
    struct stretch stretches[2];
    return tree_cover(tree, left_out, newest_slots(ring, least_id, stretches), stretches, cover);
}

double selection_mass(const struct ring *ring, const struct tree *tree, i64 least_id) {
    struct cover cover;
    return least_id ? cover_newest(ring, tree, least_id, &(struct set){0}, &cover)
                    : tree_total(tree);
}

/* Returns the mass that was drawn from: none, if no row is left. */
static double descend(const struct ring *ring, const struct tree *tree, struct selection *selection,
                      u64 *random) {
    const struct set *left_out = &selection->left_out;
    if (!selection->least_id) {
        if (tree_total(tree) > 0)
            tree_descend(tree, left_out, random, selection->n, selection->picks);
        return tree_total(tree);
    }
    struct cover cover;
    double total = cover_newest(ring, tree, selection->least_id, left_out, &cover);
    if (total > 0)
        tree_descend_within(tree, left_out, &cover, random, selection->n, selection->picks);
    return total;
}

static bool draw_by_mass(struct ring *ring, struct selection *selection, u64 *random) {
    struct tree spare;
    const struct tree *tree = tree_acquire(ring, &spare);
    if (!tree) return false;
    selection->total = selection_mass(ring, tree, selection->least_id);
    if (load_relaxed(&ring->head->top_priority) != tree_top(tree))
        store_relaxed(&ring->head->top_priority, tree_top(tree));
    tree_leave_out(tree, &selection->left_out);
    double total = descend(ring, tree, selection, random);
    selection->heavy = 8 * total / selection->size;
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
