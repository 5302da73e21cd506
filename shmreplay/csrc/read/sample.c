#include "read/sample.h"

#include <float.h>

#include "read/gaps.h"
#include "read/select.h"
#include "ring/recover.h"

i64 sample_read(struct ring *ring, struct request *request, const i64 *wanted, bool any_lap) {
    struct reader reader;
    if (!reader_open(&reader, ring, request)) return -1;
    size_t filled = 0;
    for (size_t next = 0; next < reader.unfilled;) {
        size_t n = 0;
        for (; next < reader.unfilled && n < reader.group; next++) {
            if (next + AHEAD < reader.unfilled)
                prefetch_row(ring, slot_of(ring, wanted[reader.pending[next + AHEAD]]));
            struct walk *walk = &reader.walks[n];
            i64 id = wanted[walk->position = reader.pending[next]];
            n += walk_start(ring, request->plan, reader.floor, slot_of(ring, id), walk) &&
                 (any_lap || walk->id == id);
            request->busy |= walk->busy && walk->id == id;
        }
        read_group(&reader, n);
        for (size_t i = 0; i < n; i++) {
            if (was_read(&reader, i))
                filled++, request->ids[reader.walks[i].position] = reader.walks[i].id;
            else request->busy |= reader.walks[i].busy;
        }
    }
    reader_close(&reader);
    return (i64)(reader.unfilled - filled);
}

/* Starts walks at the next picks, one for each of the first pending positions. */
static size_t start_group(struct reader *reader, struct selection *selection,
                          const struct set *chosen, struct pick *picks) {
    const struct ring *ring = reader->ring;
    size_t n = 0, wanted = reader->group < reader->unfilled ? reader->group : reader->unfilled;
    for (; n < wanted && selection->next < selection->n; selection->next++, reader->visits++) {
        if (selection->next + AHEAD < selection->n)
            prefetch_row(ring, selection->picks[selection->next + AHEAD].slot);
        struct pick pick = picks[n] = selection->picks[selection->next];
        struct walk *walk = &reader->walks[n];
        walk->position = reader->pending[n];
        bool good =
            walk_start(ring, reader->request->plan, reader->floor, pick.slot, walk) &&
            walk->id >= selection->least_id && !set_has(chosen, (u64)walk->id) &&
            (!ring->tree.leaves || (pick.leaf && leaf_has_lap(pick.leaf, lap_of(ring, walk->id))));
        if (good) n++;
        else selection_reject(selection, ring, pick, walk);
    }
    return n;
}

/* Accepts the windows that were read, and puts the other positions back. */
static void settle_group(struct reader *reader, struct selection *selection, struct set *chosen,
                         const struct pick *picks, size_t n) {
    struct request *request = reader->request;
    size_t failed[MAX_GROUP], failures = 0;
    double per_mass = 1 / (reader->ring->tree.leaves ? selection->total : selection->size);
    for (size_t i = 0; i < n; i++) {
        const struct walk *walk = &reader->walks[i];
        if (was_read(reader, i) && (request->replace || set_add(chosen, (u64)walk->id))) {
            double share =
                reader->ring->tree.leaves ? leaf_mass(picks[i].leaf) * per_mass : per_mass;
            size_t gap = request->gaps ? (u32)request->gaps[walk->position] : 0;
            selection->misses.hits++;
            reader->budget += 32 * (path_length(request->plan) + gap);
            request->ids[walk->position] = walk->id;
            request->probabilities[walk->position] = share > 1         ? 1
                                                     : share > FLT_MIN ? (float)share
                                                                       : FLT_MIN;
            continue;
        }
        failed[failures++] = walk->position;
        /* If only the partner failed, another gap may suit this row. */
        if (!walk->ok && !walk->is_alone) selection_reject(selection, reader->ring, picks[i], walk);
    }
    reader->pending += n - failures;
    reader->unfilled -= n - failures;
    memcpy(reader->pending, failed, failures * sizeof *failed);
}

/* After misses, and before more picks are drawn. */
static void reconsider(struct reader *reader, struct selection *selection) {
    const struct request *request = reader->request;
    struct notes *notes = request->notes;
    if (request->gaps) reconsider_gaps(reader, selection);
    else
        reader->visits +=
            selection_reconsider(selection, reader->ring, request->plan, reader->unfilled,
                                 &notes->shortlist, &notes->catalogue);
}

i64 sample_fill(struct ring *ring, struct request *request) {
    ring_patrol_now_and_then(ring);
    struct reader reader;
    if (!reader_open(&reader, ring, request)) return -1;
    struct set chosen = {.limit = request->n};
    for (size_t position = 0; !request->replace && position < request->n; position++)
        if (request->ids[position] >= 0) set_add(&chosen, (u64)request->ids[position]);

    struct selection selection;
    selection_open(&selection, ring, request->among, request->n);
    size_t asked = reader.unfilled, drawn = 0;
    size_t allowance = reader.budget = selection.stored ? 4 * selection.stored + 4096 : 0;

    while (reader.unfilled && reader.visits < reader.budget) {
        if (selection.next == selection.n) {
            /* Distinct rows can run out, and all that they earned would then go on misses. */
            if (!request->replace && reader.budget > reader.visits + allowance)
                reader.budget = reader.visits + allowance;
            if (drawn && request->notes) reconsider(&reader, &selection);
            size_t draws_each = 1 + drawn / (asked - reader.unfilled + 1);
            if (!selection_refill(&selection, ring, reader.unfilled * draws_each, &request->random))
                break;
            drawn += selection.n;
            selection.misses.draws += selection.n;
            reader.visits += 8 * selection.left_out.count;
        }
        struct pick picks[MAX_GROUP];
        size_t n = start_group(&reader, &selection, &chosen, picks);
        read_group(&reader, n);
        settle_group(&reader, &selection, &chosen, picks, n);
    }
    set_free(&chosen);
    selection_close(&selection);
    reader_close(&reader);
    return (i64)reader.unfilled;
}
