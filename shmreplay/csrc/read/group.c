#include "read/group.h"

#include "base/faults.h"
#include "read/copy.h"
#include "read/future.h"
#include "read/stream.h"
#include "read/walk.h"

enum { MIN_GROUP = 4, PLAIN_GROUP = 8, GROUP_BYTES = 256 << 10, NEAR_GAP = 8 };

/* A near partner is found sooner by following links, and one beyond its episode only so. */
static bool needs_lists(const struct request *request) {
    if (!request->gaps || request->plan->across_episodes) return request->plan->future;
    for (size_t position = 0; position < request->n; position++)
        if (request->gaps[position] > NEAR_GAP) return true;
    return false;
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
    reader->visits = reader->listed_at = reader->unfilled = 0;
    reader->gaps_are_sorted = reader->has_catalogue = false;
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

void read_group(struct reader *reader, size_t n) {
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
