#include "read/gaps.h"

#include "base/random.h"

/* No episode can span a gap beyond the largest index. Drawing it again keeps the rest uniform. */
static void shorten_gaps(struct reader *reader) {
    struct request *request = reader->request;
    struct catalogue *catalogue = &request->notes->catalogue;
    if (!(reader->has_catalogue = catalogue_update(catalogue, reader->ring, 0))) return;
    u32 least = request->least_gap, most = catalogue_largest_index(catalogue, reader->ring);
    if (most < least) reader->budget = 0;
    for (size_t i = 0; most >= least && i < reader->unfilled; i++)
        if (request->gaps[reader->pending[i]] > most)
            request->gaps[reader->pending[i]] =
                least + (i64)random_below(&request->random, (u64)most - least + 1);
}

static int compare_sizes(const void *one, const void *other) {
    return (*(const size_t *)one > *(const size_t *)other) -
           (*(const size_t *)one < *(const size_t *)other);
}

/* Positions are tried in their order, so the least gap that is left then rises soonest. */
static void sort_by_gap(struct reader *reader) {
    size_t *pending = reader->pending, n = reader->unfilled;
    for (size_t i = 0; i < n; i++) pending[i] |= (size_t)reader->request->gaps[pending[i]] << 32;
    qsort(pending, n, sizeof *pending, compare_sizes);
    for (size_t i = 0; i < n; i++) pending[i] = (u32)pending[i];
    reader->gaps_are_sorted = true;
}

/* What the misses have cost since the last shortlist, as so many rows listed. */
static size_t spent(const struct reader *reader, const struct selection *selection) {
    return ROWS_A_DRAW * selection->misses.draws + 2 * (reader->visits - reader->listed_at);
}

/* Only the rows that span the least gap that is left need be tried. They are listed once the misses
 * have cost as much as that would. Far gaps are found from the marks, and the rest from every row.
 */
static void list_if_it_pays(struct reader *reader, struct selection *selection) {
    struct request *request = reader->request;
    struct notes *notes = request->notes;
    const struct marks *marks = &notes->catalogue.marks;
    u32 gap = (u32)request->gaps[reader->pending[0]];
    bool by_marks = reader->has_catalogue && reader->episodes && gap >= MARK_SPACING;
    size_t rows =
        by_marks ? (marks->end - marks->start) / 8 + marks_estimate(marks, gap, &request->random)
                 : selection->stored;
    if (spent(reader, selection) <= rows + 4096) return;
    struct plan spanning = *request->plan;
    spanning.steps = gap + 1;
    selection_list_all(selection, reader->ring, &spanning, &notes->shortlist,
                       by_marks ? marks : NULL, reader->episodes);
    reader->listed_at = reader->visits;
}

void reconsider_gaps(struct reader *reader, struct selection *selection) {
    const struct request *request = reader->request;
    if (!reader->gaps_are_sorted) {
        bool are_rare = selection->misses.draws > 2 * selection->misses.hits + 64 ||
                        spent(reader, selection) > selection->stored + 4096;
        if (!are_rare) return;
        if (!request->plan->across_episodes) shorten_gaps(reader);
        sort_by_gap(reader);
    }
    list_if_it_pays(reader, selection);
}
