#include "read/picker.h"

#include "base/faults.h"
#include "base/random.h"
#include "ring/priority.h"
#include "ring/tree_lock.h"

enum { MAX_LEFT_OUT = 4096 };

void picker_open(struct picker *picker, const struct ring *ring, struct newest among,
                 size_t batch_size) {
    picker->next = picker->n = 0;
    picker->least_id = among.least_id;
    picker->stored = (size_t)(among.count ? among.count : ring_size(ring));
    picker->size = picker->total = (double)(picker->stored ? picker->stored : 1);
    picker->left_out = (struct set){.limit = batch_size + MAX_LEFT_OUT};
    picker->shortlist = NULL;
    picker->misses = (struct misses){0};
}

static bool draw_uniformly(const struct ring *ring, struct picker *picker, u64 *random) {
    i64 first;
    u64 span = ring_span(ring, &first),
        older = picker->least_id > first ? (u64)(picker->least_id - first) : 0;
    span = older < span ? span - older : 0;
    u64 start = slot_of(ring, first + (i64)older);
    for (size_t i = 0; i < picker->n; i++) {
        u64 slot = start + random_below(random, span);
        picker->picks[i].slot = slot < ring->capacity ? slot : slot - ring->capacity;
    }
    return span;
}

static double cover_between(const struct ring *ring, const struct tree *tree, i64 start, i64 end,
                            const struct set *left_out, struct cover *cover) {
    struct stretch stretches[2];
    return tree_cover(tree, left_out, slots_between(ring, start, end, stretches), stretches, cover);
}

static double picker_mass(const struct ring *ring, const struct tree *tree, i64 least_id) {
    struct cover cover;
    return least_id ? cover_between(ring, tree, least_id, INT64_MAX, &(struct set){0}, &cover)
                    : tree_total(tree);
}

/* Each pick comes from the shortlist or from the tree, by their masses. */
static void draw_from_both(const struct tree *tree, struct picker *picker,
                           const struct cover *cover, double in_tree, u64 *random) {
    double listed = shortlist_mass(picker->shortlist);
    bool is_listed[MAX_DESCENTS];
    struct pick picks[MAX_DESCENTS];
    size_t n = picker->n, from_list = 0;
    for (size_t i = 0; i < n; i++)
        from_list += is_listed[i] =
            !(in_tree > 0) || random_fraction(random) * (listed + in_tree) < listed;
    for (size_t i = 0; i < from_list; i++)
        picks[i] = pick_of(picker->shortlist->entries[shortlist_draw(picker->shortlist, random)]);
    tree_descend_within(tree, &picker->left_out, cover, random, n - from_list, picks + from_list);
    for (size_t i = 0, ours = 0, theirs = from_list; i < n; i++)
        picker->picks[i] = picks[is_listed[i] ? ours++ : theirs++];
}

/* Returns the mass that was drawn from: none, if no row is left. */
static double descend(const struct ring *ring, const struct tree *tree, struct picker *picker,
                      u64 *random) {
    const struct set *left_out = &picker->left_out;
    const struct shortlist *list = picker->shortlist;
    if (!picker->least_id && !list) {
        if (tree_total(tree) > 0) tree_descend(tree, left_out, random, picker->n, picker->picks);
        return tree_total(tree);
    }
    struct cover cover;
    i64 end = !list ? INT64_MAX : list->lists_all ? 0 : list->start;
    double in_tree = cover_between(ring, tree, picker->least_id, end, left_out, &cover);
    double total = in_tree + (list ? shortlist_mass(list) : 0);
    if (total > 0 && list) draw_from_both(tree, picker, &cover, in_tree, random);
    else if (total > 0)
        tree_descend_within(tree, left_out, &cover, random, picker->n, picker->picks);
    return total;
}

static bool draw_by_mass(struct ring *ring, struct picker *picker, u64 *random) {
    struct tree spare;
    const struct tree *tree = tree_acquire(ring, &spare);
    if (!tree) return false;
    picker->total = picker_mass(ring, tree, picker->least_id);
    priority_note_top(ring, tree);
    tree_leave_out(tree, &picker->left_out);
    double total = descend(ring, tree, picker, random);
    picker->heavy = 8 * total / picker->size;
    FAULT("sample: drawn");
    tree_release(ring, tree, &spare);
    return total > 0;
}

bool picker_refill(struct picker *picker, struct ring *ring, size_t wanted, u64 *random) {
    /* Picks go stale as writers lap the ring, so a small ring gets few at a time. */
    size_t most = ring->capacity / 4 + 8 < MAX_DESCENTS ? ring->capacity / 4 + 8 : MAX_DESCENTS;
    picker->next = 0;
    picker->n = wanted < most ? wanted : most;
    if (!(ring->tree.leaves ? draw_by_mass(ring, picker, random)
                            : draw_uniformly(ring, picker, random)))
        return false;
    for (size_t i = 0; i < picker->n && i < AHEAD; i++) prefetch_row(ring, picker->picks[i].slot);
    return true;
}

void picker_reject(struct picker *picker, const struct ring *ring, struct pick pick,
                   const struct walk *walk) {
    if (!ring->tree.leaves || !pick.leaf) return;
    if (walk->obstacle == UNALIGNED) {
        picker->misses.unaligned++; /* these are too many to leave out one by one */
        return;
    }
    u64 age = (u64)load_relaxed(&ring->head->cursor) - (u64)walk->id - 1;
    picker->misses.by_age[age >> 31 ? 32 : 64 - __builtin_clzll(age | 1)]++;
    if (leaf_mass(pick.leaf) >= picker->heavy) set_add(&picker->left_out, pick_key(pick));
}

/* How many of the newest ids have nearly all the misses among them; 0 if there are few. */
static u64 ids_with_misses(const struct misses *misses) {
    size_t all = 0, older = 0;
    for (int bits = 0; bits <= 32; bits++) all += misses->by_age[bits];
    int bits = 32;
    while (bits && 8 * (older += misses->by_age[bits]) <= all) bits--;
    return all > 2 * misses->hits + 8 ? (u64)1 << bits : 0;
}

size_t picker_reconsider(struct picker *picker, struct ring *ring, const struct plan *plan,
                         size_t wanted, struct shortlist *list, struct catalogue *catalogue) {
    const struct misses *misses = &picker->misses;
    if (!ring->tree.leaves || misses->draws < 64 || 4 * misses->hits > misses->draws) return 0;
    const struct shortlist *old = picker->shortlist;
    u64 newest = ids_with_misses(misses), listed = old ? old->newest : 0;
    bool by_stride = misses->unaligned || (old && old->lists_all);
    struct scope scope = {.plan = plan,
                          .left_out = &picker->left_out,
                          .least_id = picker->least_id,
                          .newest = newest > listed ? newest : listed,
                          .catalogue = by_stride ? catalogue : NULL};
    size_t rows = (scope.newest < picker->stored ? scope.newest : picker->stored) +
                  by_stride * picker->stored / plan->stride;
    double draws = (double)misses->draws,
           more = (double)wanted * draws / (double)(misses->hits + 1);
    /* A list that is no wider than the last only drops what was left out, so it must have paid. */
    bool wider = scope.newest > listed || (by_stride && !(old && old->lists_all));
    if ((double)rows > ROWS_A_DRAW * (wider ? more : draws) || !rows) return 0;
    if (!old) set_clear(&picker->left_out); /* the list passes over most of them */
    picker->shortlist = shortlist_make(list, ring, scope) ? list : NULL;
    picker->misses = (struct misses){0};
    return rows / ROWS_A_DRAW;
}

void picker_weigh(size_t n, const float *probabilities, double beta, float *weights) {
    float least = 1;
    for (size_t i = 0; i < n; i++) least = probabilities[i] < least ? probabilities[i] : least;
    for (size_t i = 0; i < n; i++)
        weights[i] = (float)power_of((double)least / probabilities[i], beta);
}
