#include "read/sample.h"

#include <float.h>

#include "base/faults.h"
#include "base/random.h"
#include "read/copy.h"
#include "read/future.h"
#include "read/select.h"
#include "read/stream.h"
#include "read/walk.h"
#include "ring/recover.h"

enum { MIN_GROUP = 4, PLAIN_GROUP = 8, GROUP_BYTES = 256 << 10, NEAR_GAP = 8 };

/* A group of windows being read. */
struct reader {
    struct ring *ring;
    struct request *request;
    struct episodes *episodes; /* or NULL: partners are not looked up */
    i64 floor;
    size_t group;
    size_t visits, budget; /* rows looked at, and how many we can afford: each success earns more */
    struct walk walks[MAX_GROUP], partners[MAX_GROUP];
    struct visit *paths;
    bool gaps_are_short;
    size_t *pending, unfilled; /* positions */
};

void notes_free(struct notes *notes) {
    if (notes->episodes) episodes_free(notes->episodes);
    catalogue_free(&notes->catalogue);
    shortlist_free(&notes->shortlist);
    free(notes);
}

/* A near partner is found sooner by following links, and one beyond its episode only so. */
static bool needs_lists(const struct request *request) {
    if (!request->gaps || request->plan->across_episodes) return request->plan->future;
    for (size_t position = 0; position < request->n; position++)
        if (request->gaps[position] > NEAR_GAP) return true;
    return false;
}

static bool reader_open(struct reader *reader, struct ring *ring, struct request *request) {
    struct notes *notes = request->notes;
    bool listing = needs_lists(request);
    if (listing && !notes->episodes && !(notes->episodes = episodes_new(ring))) return false;
    reader->episodes = listing ? notes->episodes : NULL;
    size_t group = GROUP_BYTES / (request->plan->bytes + 1), length = path_length(request->plan);
    reader->ring = ring;
    reader->request = request;
    reader->floor = ring_floor(ring);
    /* Plain rows have no walks to overlap. In small groups, copying overlaps the next misses. */
    if (group < MIN_GROUP) group = MIN_GROUP;
    if (!request->plan->stack && group > PLAIN_GROUP) group = PLAIN_GROUP;
    reader->group = group = group < MAX_GROUP ? group : MAX_GROUP;
    reader->visits = reader->unfilled = 0;
    reader->gaps_are_short = false;
    reader->paths = malloc(2 * group * length * sizeof(struct visit) + request->n * sizeof(size_t));
    if (!reader->paths) return false;
    for (size_t i = 0; i < group; i++) {
        reader->walks[i].path = reader->paths + i * length;
        reader->partners[i].path = reader->paths + (group + i) * length;
    }
    reader->pending = (size_t *)(reader->paths + 2 * group * length);
    for (size_t position = 0; position < request->n; position++)
        if (request->ids[position] < 0) reader->pending[reader->unfilled++] = position;
    return true;
}

static inline bool has_partners(const struct request *request) {
    return request->gaps || request->plan->future;
}

/* A window without its partner is not worth reading. */
static void drop_those_alone(struct reader *reader, size_t n) {
    for (size_t i = 0; i < n; i++) {
        struct walk *walk = &reader->walks[i], *partner = &reader->partners[i];
        walk->is_alone |= walk->ok && !partner->ok;
        walk->ok = partner->ok = walk->ok && partner->ok;
    }
}

static void walk_group(struct reader *reader, size_t n) {
    struct request *request = reader->request;
    const struct plan *plan = request->plan;
    struct ring *ring = reader->ring;
    struct walk *walks = reader->walks, *partners = reader->partners;
    i64 floor = reader->floor;
    if (reader->episodes) { /* first, since a list tells at little cost that there is no partner */
        start_partners(reader->episodes, ring, plan, floor, request->gaps, &request->random, n,
                       walks, partners);
        drop_those_alone(reader, n);
    }
    reader->visits += (is_stream(plan) ? walk_streams : walk_windows)(ring, plan, floor, n, walks);
    if (!has_partners(request)) return;
    if (!reader->episodes)
        reader->visits += walk_to_partners(ring, plan, floor, n, walks, request->gaps, partners);
    else if (request->gaps) reader->visits += n + walk_windows(ring, plan, floor, n, partners);
    else reader->visits += n + walk_futures(ring, plan, floor, n, partners);
    drop_those_alone(reader, n);
}

/* Walks, copies and validates n started walks. */
static void read_group(struct reader *reader, size_t n) {
    const struct request *request = reader->request;
    const struct plan *plan = request->plan;
    struct walk *walks = reader->walks, *partners = reader->partners;
    if (plan->stack) walk_group(reader, n);
    FAULT("read: stamps taken");
    bool any = false;
    for (size_t i = 0; i < n; i++) any |= walks[i].ok;
    for (size_t i = 0; any && i < plan->outputs; i++) {
        const struct output *output = &plan->output[i];
        copy_windows(plan, output, request->data[i], n, output->of_partner ? partners : walks);
    }
    for (size_t i = 0; i < n; i++) {
        if (!walks[i].ok) continue;
        walks[i].ok = walk_unchanged(plan, &walks[i]);
        walks[i].busy = !walks[i].ok;
        /* Writers are quick for this ring: be exposed to them for less time. */
        if (!walks[i].ok && reader->group > 1) reader->group /= 2;
        if (has_partners(request) && partners[i].ok)
            partners[i].ok = walk_unchanged(plan, &partners[i]);
    }
}

static inline bool was_read(const struct reader *reader, size_t i) {
    return reader->walks[i].ok && (!has_partners(reader->request) || reader->partners[i].ok);
}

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
    free(reader.paths);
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

/* No episode can span a gap beyond the largest index. Drawing it again keeps the rest uniform. */
static void shorten_gaps(struct reader *reader) {
    struct request *request = reader->request;
    struct catalogue *catalogue = &request->notes->catalogue;
    reader->gaps_are_short = true;
    if (!catalogue_update(catalogue, reader->ring, 0)) return;
    u32 least = request->least_gap, most = catalogue_largest_index(catalogue, reader->ring);
    if (most < least) reader->budget = 0;
    for (size_t i = 0; most >= least && i < reader->unfilled; i++)
        if (request->gaps[reader->pending[i]] > most)
            request->gaps[reader->pending[i]] =
                least + (i64)random_below(&request->random, (u64)most - least + 1);
}

/* After misses, and before more picks are drawn. */
static void reconsider(struct reader *reader, struct selection *selection) {
    const struct request *request = reader->request;
    struct notes *notes = request->notes;
    if (request->gaps && !request->plan->across_episodes && !reader->gaps_are_short &&
        selection->misses.draws > 2 * request->n)
        shorten_gaps(reader);
    reader->visits += selection_reconsider(selection, reader->ring, request->plan, reader->unfilled,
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
    reader.budget = selection.stored ? 4 * selection.stored + 4096 : 0;

    while (reader.unfilled && reader.visits < reader.budget) {
        if (selection.next == selection.n) {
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
    free(reader.paths);
    return (i64)reader.unfilled;
}
