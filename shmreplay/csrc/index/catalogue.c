#include "index/catalogue.h"

#include "base/random.h"

enum { BLOCK = 1024, AHEAD = 16, POLLED = 128 };

static bool make_room(struct milestones *milestones) {
    size_t n = milestones->end - milestones->start, room = n + n / 2 + 64;
    if (milestones->start) {
        memmove(milestones->ids, milestones->ids + milestones->start, n * sizeof(i64));
        memmove(milestones->indices, milestones->indices + milestones->start, n * sizeof(u32));
        milestones->start = 0, milestones->end = n;
    }
    if (room <= milestones->room) return true;
    i64 *ids = realloc(milestones->ids, room * sizeof(i64));
    if (ids) milestones->ids = ids;
    u32 *indices = realloc(milestones->indices, room * sizeof(u32));
    if (indices) milestones->indices = indices;
    if (ids && indices) milestones->room = room;
    return ids && indices;
}

static bool milestones_add(struct milestones *milestones, i64 id, u32 index) {
    if (milestones->end == milestones->room && !make_room(milestones)) return false;
    milestones->ids[milestones->end] = id;
    milestones->indices[milestones->end++] = index;
    return true;
}

static void milestones_drop_before(struct milestones *milestones, i64 id) {
    while (milestones->start < milestones->end && milestones->ids[milestones->start] < id)
        milestones->start++;
}

size_t milestones_estimate(const struct milestones *milestones, u32 gap, u64 *random) {
    size_t n = milestones->end - milestones->start, reaching = 0;
    for (size_t i = 0; n && i < POLLED; i++)
        reaching += milestone_reaches(
            milestones->indices[milestones->start + random_below(random, n)], gap);
    return reaching * n * MILESTONE_SPACING / POLLED;
}

static size_t blocks_of(const struct ring *ring) { return ring->capacity / BLOCK + 2; }

static u32 *largest_at(const struct catalogue *catalogue, const struct ring *ring, i64 id) {
    return &catalogue->largest[(u64)id / BLOCK % blocks_of(ring)];
}

/* Notes what the slot of this id holds, and returns whether that is final for this lap. */
static inline bool look_at(struct catalogue *catalogue, const struct ring *ring, i64 id, u64 slot,
                           u32 *largest) {
    const struct step *step = (const struct step *)row_at(ring, slot);
    u64 stamp = load_acquire(&step->row.stamp), bit = (u64)1 << slot % 64;
    i64 found = load_relaxed(&step->row.id);
    bool has_come = found >= id, is_step = stamp & COUNTED;
    u32 index = is_step ? step->index : 0;
    bool settled = has_come && state_of(stamp) != WRITING && row_unchanged(&step->row, stamp) &&
                   (id || stamp); /* a slot that was never written has id 0 too */
    /* A milestone that finds no memory leaves its id unsettled, to come up again. */
    if (settled && found == id && index && index % MILESTONE_SPACING == 0)
        settled = milestones_add(&catalogue->milestones, id, index);
    bool aligned = !settled || judge_start(catalogue->stride, stamp, index) == NO_OBSTACLE;
    catalogue->aligned[slot / 64] = (catalogue->aligned[slot / 64] & ~bit) | (aligned ? bit : 0);
    if (!settled) largest = &catalogue->largest_unsettled;
    if (index > *largest) *largest = index;
    return settled;
}

static bool keep_unsettled(struct catalogue *catalogue, i64 id) {
    if (catalogue->unsettled.n == catalogue->unsettled.room) {
        size_t room = 2 * catalogue->unsettled.room + 64;
        i64 *ids = realloc(catalogue->unsettled.ids, room * sizeof *ids);
        if (!ids) return false;
        catalogue->unsettled.ids = ids, catalogue->unsettled.room = room;
    }
    catalogue->unsettled.ids[catalogue->unsettled.n++] = id;
    return true;
}

static void look_again(struct catalogue *catalogue, const struct ring *ring, i64 first) {
    size_t kept = 0;
    catalogue->largest_unsettled = 0;
    for (size_t i = 0; i < catalogue->unsettled.n; i++) {
        i64 id = catalogue->unsettled.ids[i];
        if (id >= first &&
            !look_at(catalogue, ring, id, slot_of(ring, id), largest_at(catalogue, ring, id)))
            catalogue->unsettled.ids[kept++] = id;
    }
    catalogue->unsettled.n = kept;
}

bool catalogue_update(struct catalogue *catalogue, const struct ring *ring, u32 stride) {
    if (!catalogue->aligned) catalogue->aligned = calloc(ring->capacity / 64 + 1, sizeof(u64));
    if (!catalogue->largest) catalogue->largest = calloc(blocks_of(ring), sizeof(u32));
    if (!catalogue->aligned || !catalogue->largest) return false;
    if (!catalogue->stride || (stride && stride != catalogue->stride)) {
        catalogue->stride = stride ? stride : 1;
        catalogue->end = 0, catalogue->unsettled.n = 0;
        catalogue->milestones.start = catalogue->milestones.end = 0;
    }
    i64 first;
    u64 span = ring_span(ring, &first);
    milestones_drop_before(&catalogue->milestones, first);
    look_again(catalogue, ring, first);
    i64 id = catalogue->end > first ? catalogue->end : first, end = first + (i64)span;
    u32 *largest = largest_at(catalogue, ring, id);
    if (id == first) *largest = 0;
    for (u64 slot = slot_of(ring, id); id < end;
         id++, slot = slot + 1 < ring->capacity ? slot + 1 : 0) {
        if (slot + AHEAD < ring->capacity) __builtin_prefetch(row_at(ring, slot + AHEAD));
        if (id % BLOCK == 0) *(largest = largest_at(catalogue, ring, id)) = 0;
        if (!look_at(catalogue, ring, id, slot, largest) && !keep_unsettled(catalogue, id)) break;
    }
    catalogue->end = id;
    return id >= end;
}

u32 catalogue_largest_index(const struct catalogue *catalogue, const struct ring *ring) {
    i64 first;
    u64 span = ring_span(ring, &first);
    u32 largest = catalogue->largest_unsettled;
    for (u64 block = (u64)first / BLOCK; block * BLOCK < (u64)first + span; block++) {
        u32 found = catalogue->largest[block % blocks_of(ring)];
        largest = found > largest ? found : largest;
    }
    return largest;
}

void catalogue_free(struct catalogue *catalogue) {
    free(catalogue->aligned);
    free(catalogue->largest);
    free(catalogue->unsettled.ids);
    free(catalogue->milestones.ids);
    free(catalogue->milestones.indices);
}
