#include "read/group.h"

#include "base/faults.h"
#include "base/random.h"
#include "walk/walk.h"

enum { MIN_GROUP = 4, PLAIN_GROUP = 8, GROUP_BYTES = 256 << 10, NEAR_GAP = 8 };

/* A near partner is found sooner by following links, and one beyond its episode only so. */
static bool needs_lists(const struct request *request) {
    if (!request->pairs) return request->plan->future;
    return !request->plan->across_episodes && request->most_gap > NEAR_GAP;
}

static bool has_partners(const struct request *request) {
    return request->pairs || request->plan->future;
}

bool reader_open(struct reader *reader, struct ring *ring, struct request *request) {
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
    reader->gaps_are_sorted = reader->has_catalogue = false;
    reader->paths = malloc(2 * group * length * sizeof(struct visit) +
                           (1 + request->pairs) * request->n * sizeof(size_t));
    if (!reader->paths) return false;
    if (request->anew) memset(request->ids, 0xff, request->n * sizeof *request->ids);
    for (size_t i = 0; i < group; i++) {
        reader->walks[i].path = reader->paths + i * length;
        reader->partners[i].path = reader->paths + (group + i) * length;
    }
    reader->pending = (size_t *)(reader->paths + 2 * group * length);
    for (size_t position = 0; position < request->n; position++)
        if (request->ids[position] < 0) reader->pending[reader->unfilled++] = position;
    reader->gaps = request->pairs ? (i64 *)(reader->pending + request->n) : NULL;
    u64 choices = (u64)request->most_gap - request->least_gap + 1;
    for (size_t position = 0; request->pairs && position < request->n; position++)
        reader->gaps[position] = request->least_gap + (i64)random_below(&request->random, choices);
    unpacker_open(&reader->unpacker, ring, reader->unfilled * request->plan->stored_values);
    return true;
}

bool reader_close(struct reader *reader) {
    free(reader->paths);
    return unpacker_close(&reader->unpacker);
}

/* A window without its partner is not worth reading. */
static void drop_those_alone(struct reader *reader, size_t n) {
    for (size_t i = 0; i < n; i++) {
        if (reader->walks[i].ok && !reader->partners[i].ok)
            walk_meets(&reader->walks[i], NO_PARTNER);
        reader->partners[i].ok = reader->walks[i].ok;
    }
}

static void walk_group(struct reader *reader, size_t n) {
    struct request *request = reader->request;
    const struct plan *plan = request->plan;
    struct ring *ring = reader->ring;
    struct walk *walks = reader->walks, *partners = reader->partners;
    i64 floor = reader->floor;
    if (reader->episodes) { /* first, since a list tells at little cost that there is no partner */
        start_partners(reader->episodes, ring, plan, floor, reader->gaps, &request->random, n,
                       walks, partners);
        drop_those_alone(reader, n);
    }
    reader->visits += (is_stream(plan) ? walk_streams : walk_windows)(ring, plan, floor, n, walks);
    if (!has_partners(request)) return;
    if (!reader->episodes)
        reader->visits += walk_to_partners(ring, plan, floor, n, walks, reader->gaps, partners);
    else if (reader->gaps) reader->visits += n + walk_windows(ring, plan, floor, n, partners);
    else reader->visits += n + walk_futures(ring, plan, floor, n, partners);
    drop_those_alone(reader, n);
}

void read_group(struct reader *reader, size_t n) {
    const struct request *request = reader->request;
    const struct plan *plan = request->plan;
    struct walk *walks = reader->walks, *partners = reader->partners;
    if (plan->stack) walk_group(reader, n);
    FAULT("read: stamps taken");
    bool any = false, copied[MAX_GROUP];
    for (size_t i = 0; i < n; i++) any |= copied[i] = walks[i].ok;
    for (size_t i = 0; any && i < plan->outputs; i++) {
        const struct output *output = &plan->output[i];
        copy_windows(plan, output, request->data[i], n, output->of_partner ? partners : walks,
                     &reader->unpacker);
    }
    for (size_t i = 0; i < n; i++) {
        if (!copied[i] ||
            (walks[i].ok && walk_unchanged(plan, &walks[i]) &&
             (!has_partners(request) || (partners[i].ok && walk_unchanged(plan, &partners[i])))))
            continue;
        walk_meets(&walks[i], BUSY);
        unpacker_forget(&reader->unpacker);
        /* Writers are quick for this ring: be exposed to them for less time. */
        if (reader->group > 1) reader->group /= 2;
    }
}
