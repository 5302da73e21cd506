#include "read/sample.h"

#include <float.h>

#include "index/reach.h"
#include "read/gaps.h"
#include "ring/recover.h"

/* Costs, in rows looked at. */
enum {
    TRIES_FOR_A_LISTED_ROW = 4, /* how far the quick tries may go beyond a pass over the ring */
    EARNED_BY_A_HIT = 32,       /* for each of its rows */
};

i64 sample_read(struct ring *ring, struct request *request, const i64 *wanted, bool any_lap) {
    struct reader reader;
    if (!reader_open(&reader, ring, request)) return -1;
    size_t filled = 0, fetched = 0;
    enum { KEPT = 4 * MAX_GROUP };
    u64 slots[KEPT], slot = 0; /* of the ids that have been fetched */
    i64 last = 0;
    for (size_t next = 0; next < reader.unfilled;) {
        size_t n = 0;
        for (; next < reader.unfilled && n < reader.group; next++) {
            /* The next group's rows arrive while this one is copied. */
            for (; fetched < reader.unfilled && fetched <= next + MAX_GROUP; fetched++) {
                i64 id = wanted[reader.pending[fetched]];
                slots[fetched % KEPT] = slot = slot_near(ring, id, slot, last), last = id;
                prefetch_row(ring, slot);
            }
            struct walk *walk = &reader.walks[n++];
            i64 id = wanted[walk->position = reader.pending[next]];
            walk_start(ring, request->plan, reader.floor, slots[next % KEPT], walk);
            if (walk->id != id && !(any_lap && walk->ok)) walk_meets(walk, GONE);
        }
        read_group(&reader, n);
        for (const struct walk *walk = reader.walks; walk < reader.walks + n; walk++) {
            if (!walk->ok && draw_a_nearer_gap(&reader, walk)) {
                reader.pending[--next] = walk->position;
                slots[next % KEPT] = walk->slot;
            }
            request->ids[walk->position] = walk->ok ? walk->id : ~(i64)walk->obstacle;
            request->raced |= !walk->ok && walk->obstacle == BUSY;
            filled += walk->ok;
        }
    }
    return reader_close(&reader) ? (i64)(reader.unfilled - filled) : -1;
}

/* One call's state. */
struct drawing {
    struct reader reader;
    struct picker picker;
    struct set chosen; /* ids, without replacement */
};

/* Starts the n-th walk of a group at a pick, for the n-th pending position. */
static inline bool start_at(struct drawing *drawing, struct pick pick, size_t n) {
    struct reader *reader = &drawing->reader;
    const struct ring *ring = reader->ring;
    struct walk *walk = &reader->walks[n];
    walk->position = reader->pending[n];
    if (!walk_start(ring, reader->request->plan, reader->floor, pick.slot, walk)) return false;
    return (walk->id >= drawing->picker.least_id && !set_has(&drawing->chosen, (u64)walk->id) &&
            (!ring->tree.leaves ||
             (pick.leaf && leaf_has_lap(pick.leaf, lap_of(ring, walk->id))))) ||
           walk_meets(walk, GONE);
}

/* Reads the group, accepts the windows that are whole, and puts the other positions back. */
static inline void finish_group(struct drawing *drawing, const struct pick *picks, size_t n) {
    struct reader *reader = &drawing->reader;
    struct picker *picker = &drawing->picker;
    struct request *request = reader->request;
    read_group(reader, n);
    size_t failed[MAX_GROUP], failures = 0;
    double per_mass = 1 / (reader->ring->tree.leaves ? picker->total : picker->size);
    for (size_t i = 0; i < n; i++) {
        const struct walk *walk = &reader->walks[i];
        if (!walk->ok || !(request->replace || set_add(&drawing->chosen, (u64)walk->id))) {
            if (walk->ok) unpacker_forget(&reader->unpacker);
            failed[failures++] = walk->position;
            continue;
        }
        double share = reader->ring->tree.leaves ? leaf_mass(picks[i].leaf) * per_mass : per_mass;
        size_t gap = reader->gaps ? (size_t)reader->gaps[walk->position] : 0;
        picker->misses.hits++;
        reader->budget += EARNED_BY_A_HIT * (path_length(request->plan) + gap);
        request->ids[walk->position] = walk->id;
        request->probabilities[walk->position] = share > 1         ? 1
                                                 : share > FLT_MIN ? (float)share
                                                                   : FLT_MIN;
    }
    reader->pending += n - failures;
    reader->unfilled -= n - failures;
    memcpy(reader->pending, failed, failures * sizeof *failed);
}

/* The quick tries */

static void try_picks(struct drawing *drawing) {
    struct reader *reader = &drawing->reader;
    struct picker *picker = &drawing->picker;
    const struct ring *ring = reader->ring;
    struct pick picks[MAX_GROUP];
    size_t n = 0, wanted = reader->group < reader->unfilled ? reader->group : reader->unfilled;
    for (; n < wanted && picker->next < picker->n; picker->next++, reader->visits++) {
        if (picker->next + AHEAD < picker->n)
            prefetch_row(ring, picker->picks[picker->next + AHEAD].slot);
        if (start_at(drawing, picks[n] = picker->picks[picker->next], n)) n++;
        else picker_reject(picker, ring, picks[n], &reader->walks[n]);
    }
    size_t before = reader->unfilled;
    finish_group(drawing, picks, n);
    for (size_t i = 0; before - reader->unfilled < n && i < n; i++) {
        const struct walk *walk = &reader->walks[i];
        /* If only the partner failed, another gap may suit this row. */
        if (!walk->ok && walk->obstacle != NO_PARTNER) picker_reject(picker, ring, picks[i], walk);
    }
}

static void try_quickly(struct drawing *drawing) {
    struct reader *reader = &drawing->reader;
    struct picker *picker = &drawing->picker;
    struct request *request = reader->request;
    size_t asked = reader->unfilled, drawn = 0;
    size_t allowance = reader->budget = TRIES_FOR_A_LISTED_ROW * picker->stored + ALWAYS_AFFORDABLE;
    while (reader->unfilled && reader->visits < reader->budget) {
        if (picker->next == picker->n) {
            /* Distinct rows can run out, and all that they earned would then go on misses. */
            if (!request->replace && reader->budget > reader->visits + allowance)
                reader->budget = reader->visits + allowance;
            if (drawn && reader->gaps && gaps_need_a_list(reader, picker)) return;
            if (drawn && !reader->gaps && request->plan->stack)
                reader->visits +=
                    picker_reconsider(picker, reader->ring, request->plan, reader->unfilled,
                                      &request->notes->shortlist, &request->notes->catalogue);
            size_t draws_each = 1 + drawn / (asked - reader->unfilled + 1);
            if (!picker_refill(picker, reader->ring, reader->unfilled * draws_each,
                               &request->random))
                return;
            drawn += picker->n;
            picker->misses.draws += picker->n;
            reader->visits += 8 * picker->left_out.count;
        }
        try_picks(drawing);
    }
}

/* The last resort: a list, from which each row that fails is struck */

/* The row was listed as whole. So if a part of its window has gone, a writer has just taken it. */
static void note_failure(struct drawing *drawing, struct entry entry, const struct walk *walk,
                         i64 oldest) {
    struct request *request = drawing->reader.request;
    if (set_has(&drawing->chosen, (u64)walk->id)) return;
    request->census.obstacles[walk->obstacle]++;
    i64 oldest_now;
    ring_span(drawing->reader.ring, &oldest_now);
    request->raced |= walk->obstacle == NO_FRAMES
                          ? walk->at_id >= oldest && walk->at_id < oldest_now
                          : walk->obstacle <= TAKEN_OUT && entry.reach != UNKNOWN_REACH;
}

/* Reads one group. Returns whether it ended at a row that is too short for its position's gap. */
static bool try_listed(struct drawing *drawing, struct shortlist *list, i64 oldest) {
    struct reader *reader = &drawing->reader;
    struct request *request = reader->request;
    struct pick picks[MAX_GROUP];
    size_t entries[MAX_GROUP], n = 0;
    bool too_short = false;
    while (n < reader->group && n < reader->unfilled && shortlist_mass(list) > 0) {
        struct entry entry = list->entries[entries[n] = shortlist_draw(list, &request->random)];
        if ((too_short = reader->gaps && entry.reach <= reader->gaps[reader->pending[n]])) break;
        bool started = start_at(drawing, picks[n] = pick_of(entry), n);
        if (!started || !request->replace) shortlist_strike(list, entries[n]);
        if (!started) note_failure(drawing, entry, &reader->walks[n], oldest);
        n += started;
    }
    finish_group(drawing, picks, n);
    for (size_t i = 0; i < n; i++) {
        /* The first position has the least gap. A row that failed a longer one may yet suit. */
        if (reader->walks[i].ok || (i && reader->walks[i].obstacle == NO_PARTNER)) continue;
        if (!request->replace || shortlist_has(list, entries[i])) /* once for each row */
            note_failure(drawing, list->entries[entries[i]], &reader->walks[i], oldest);
        shortlist_strike(list, entries[i]);
    }
    return too_short;
}

/* False for want of memory. Pairs need another list whenever their gaps turn out too long. */
static bool try_every_row(struct drawing *drawing) {
    struct reader *reader = &drawing->reader;
    struct request *request = reader->request;
    struct shortlist *list = &request->notes->shortlist;
    size_t stored = drawing->picker.stored;
    if (reader->gaps && !reader->gaps_are_sorted) limit_gaps(reader, UINT32_MAX);
    for (;;) {
        struct plan spanning = *request->plan;
        spanning.steps += least_pending_gap(reader);
        bool by_milestones = reader->gaps && cost_by_milestones(reader) < stored;
        struct scope scope = {.plan = &spanning,
                              .left_out = &(struct set){0},
                              .least_id = drawing->picker.least_id,
                              .newest = by_milestones ? 0 : reader->ring->capacity,
                              .milestones =
                                  by_milestones ? &request->notes->catalogue.milestones : NULL,
                              .episodes = reader->episodes};
        i64 oldest;
        ring_span(reader->ring, &oldest);
        if (!shortlist_make(list, reader->ring, scope)) return false;
        request->census = list->census;
        request->notes->rows_scanned += by_milestones ? 0 : stored;
        request->unseen = stored > list->census.seen ? stored - list->census.seen : 0;
        for (size_t misses = 0; reader->unfilled && shortlist_mass(list) > 0;)
            if (try_listed(drawing, list, oldest) && ++misses * ROWS_A_DRAW > list->n)
                shortlist_narrow(list, least_pending_gap(reader)), misses = 0;
        if (!reader->unfilled) return true;
        u32 gap = least_pending_gap(reader), longest = by_milestones ? gap : list->census.longest;
        if (gap > request->least_gap)
            limit_gaps(reader, (longest && longest < gap ? longest : gap) - 1);
        else if (by_milestones) reader->has_catalogue = false; /* once more, for the reasons */
        else break;
    }
    request->raced |=
        seats_patrol(reader->ring->seats, EVERYONE); /* steps may have been deferred */
    return true;
}

i64 sample_fill(struct ring *ring, struct request *request) {
    ring_patrol_now_and_then(ring);
    struct drawing drawing;
    if (!reader_open(&drawing.reader, ring, request)) return -1;
    drawing.chosen = (struct set){.limit = request->n};
    for (size_t position = 0; !request->replace && position < request->n; position++)
        if (request->ids[position] >= 0) set_add(&drawing.chosen, (u64)request->ids[position]);
    picker_open(&drawing.picker, ring, request->among, request->n);
    if (drawing.picker.stored) try_quickly(&drawing);
    bool had_memory = !drawing.reader.unfilled || !drawing.picker.stored || try_every_row(&drawing);
    set_free(&drawing.chosen);
    picker_close(&drawing.picker);
    return reader_close(&drawing.reader) && had_memory ? (i64)drawing.reader.unfilled : -1;
}
