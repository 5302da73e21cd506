#include "read/gaps.h"

#include "base/random.h"

enum { MILESTONES_A_ROW = 8 }; /* how many can be scanned in the time that one row is looked at */

bool draw_a_nearer_gap(struct reader *reader, const struct walk *walk) {
    struct request *request = reader->request;
    if (!reader->gaps || walk->obstacle != NO_PARTNER) return false;
    i64 *gap = &reader->gaps[walk->position], nearer = *gap - request->least_gap;
    if (nearer) *gap = request->least_gap + (i64)random_below(&request->random, (u64)nearer);
    return nearer;
}

u32 least_pending_gap(const struct reader *reader) {
    return reader->gaps ? (u32)reader->gaps[reader->pending[0]] : 0;
}

static int compare_sizes(const void *one, const void *other) {
    return (*(const size_t *)one > *(const size_t *)other) -
           (*(const size_t *)one < *(const size_t *)other);
}

void limit_gaps(struct reader *reader, u32 most) {
    struct request *request = reader->request;
    size_t *pending = reader->pending, n = reader->unfilled;
    u64 choices = most > request->least_gap ? (u64)most - request->least_gap + 1 : 1;
    for (size_t i = 0; i < n; i++) {
        i64 *gap = &reader->gaps[pending[i]];
        if (*gap > most) *gap = request->least_gap + (i64)random_below(&request->random, choices);
        pending[i] |= (size_t)*gap << 32;
    }
    qsort(pending, n, sizeof *pending, compare_sizes);
    for (size_t i = 0; i < n; i++) pending[i] = (u32)pending[i];
    reader->gaps_are_sorted = true;
}

/* What listing the rows that span the least gap would cost, from the milestones; or SIZE_MAX. */
size_t cost_by_milestones(struct reader *reader) {
    const struct milestones *milestones = &reader->request->notes->catalogue.milestones;
    u32 gap = least_pending_gap(reader);
    if (!reader->has_catalogue || !reader->episodes || gap < MILESTONE_SPACING) return SIZE_MAX;
    return (milestones->end - milestones->start) / MILESTONES_A_ROW +
           milestones_estimate(milestones, gap, &reader->request->random);
}

bool gaps_need_a_list(struct reader *reader, const struct picker *picker) {
    struct catalogue *catalogue = &reader->request->notes->catalogue;
    size_t spent = ROWS_A_DRAW * picker->misses.draws + 2 * reader->visits;
    bool beyond_a_pass = spent > picker->stored + ALWAYS_AFFORDABLE;
    if (!reader->gaps_are_sorted) {
        if (!beyond_a_pass && picker->misses.draws <= 2 * picker->misses.hits + 64) return false;
        reader->has_catalogue = !reader->request->plan->across_episodes && !picker->least_id &&
                                catalogue_update(catalogue, reader->ring, 0);
        limit_gaps(reader, reader->has_catalogue ? catalogue_largest_index(catalogue, reader->ring)
                                                 : UINT32_MAX);
    }
    return beyond_a_pass ||
           (spent > ALWAYS_AFFORDABLE && spent - ALWAYS_AFFORDABLE > cost_by_milestones(reader));
}
