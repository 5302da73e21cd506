#include "ring/unreadable.h"

#include "base/list.h"

enum { BLOCK = 256, AHEAD = 16 };

size_t unreadable_notes(const struct ring *ring) { return ring->capacity / BLOCK + 2; }

struct scan {
    const struct ring *ring;
    i64 floor;
    i64 gone_below, stored_from; /* only the ids in between need be looked for */
    bool (*visit)(void *argument, i64 id);
    void *argument;
    i64 least_previous; /* in this block; -1 if it must be looked at each time */
};

/* The row with this id, or NULL. `near` is a slot that holds `near_id`, and saves a division. */
static const struct step *stored(const struct scan *scan, i64 id, u64 near, i64 near_id) {
    u64 slot = slot_near(scan->ring, id, near, near_id), stamp;
    bool is_there = id >= 0 && ring_id_at(scan->ring, slot, scan->floor, &stamp) == id;
    return is_there ? (const struct step *)row_at(scan->ring, slot) : NULL;
}

static bool is_stored(const struct scan *scan, i64 id, u64 near, i64 near_id) {
    return id >= scan->stored_from || (id >= scan->gone_below && stored(scan, id, near, near_id));
}

static void scan_block(struct scan *scan, i64 start, i64 end) {
    const struct ring *ring = scan->ring;
    scan->least_previous = INT64_MAX;
    for (u64 slot = slot_of(ring, start), stamp; start < end;
         start++, slot = slot + 1 < ring->capacity ? slot + 1 : 0) {
        if (slot + AHEAD < ring->capacity) __builtin_prefetch(row_at(ring, slot + AHEAD));
        i64 id = ring_id_at(ring, slot, scan->floor, &stamp);
        if (id != start && !row_was_removed(row_at(ring, slot), stamp, start))
            scan->least_previous = -1;
        if (id < 0) continue;
        const struct step *step = (const struct step *)row_at(ring, slot);
        i64 previous = load_relaxed(&step->previous);
        if (!is_stored(scan, previous, slot, id))
            previous = scan->visit(scan->argument, id) ? INT64_MAX : -1;
        if (previous < scan->least_previous) scan->least_previous = previous;
    }
}

void visit_fronts(const struct ring *ring, struct block_note *notes,
                  bool (*visit)(void *argument, i64 id), void *argument) {
    i64 first;
    u64 span = ring_span(ring, &first), sweeps = load_acquire(&ring->head->sweeps);
    i64 evicted = load_acquire(&ring->head->evicted), oldest = evicted > first ? evicted : first;
    i64 gaps_end = load_acquire(&ring->head->gaps_end),
        last = gaps_end > oldest ? gaps_end : oldest;
    if (!last) return;
    u64 reach = (u64)last - (u64)first + (u64)load_acquire(&ring->head->longest_link) + 1;
    struct scan scan = {ring, ring_floor(ring), gaps_end > first ? 0 : first, last, visit, argument,
                        0};
    size_t count = unreadable_notes(ring), place = (u64)first / BLOCK % count;
    for (i64 start = first, end = first + (i64)(reach < span ? reach : span), stop; start < end;
         start = stop, place = place + 1 < count ? place + 1 : 0) {
        i64 block = start / BLOCK + 1;
        stop = end - start < BLOCK - start % BLOCK ? end : start - start % BLOCK + BLOCK;
        struct block_note *note = &notes[place];
        if (note->block == block && note->sweeps == sweeps && start >= oldest &&
            note->least_previous >= oldest)
            continue;
        scan_block(&scan, start, stop);
        if (stop % BLOCK == 0) *note = (struct block_note){block, scan.least_previous, sweeps};
    }
}

struct count {
    struct scan scan; /* only to find rows with */
    u32 stack;
    i64 steps;  /* that cannot be read */
    u64 *slots; /* or NULL: a bit for each of those */
};

/* From a row that has none before it. Returns whether a whole stack of opening frames starts it. */
static bool count_from(void *argument, i64 first) {
    i64 id = first;
    struct count *count = argument;
    u64 slot = slot_of(count->scan.ring, id);
    const struct step *step = stored(&count->scan, id, slot, id);
    u32 frames = 0;
    for (u32 rows = 1; step; rows++) {
        bool is_step = load_relaxed(&step->row.stamp) & COUNTED;
        count->steps += is_step, frames += !is_step;
        if (count->slots) bit_set(count->slots, slot_near(count->scan.ring, id, slot, first), true);
        if (rows >= count->stack) break;
        i64 next = load_acquire(&step->next) & ~LINK_CUT;
        step = next > id ? stored(&count->scan, id = next, slot, first) : NULL;
    }
    return frames == count->stack;
}

i64 unreadable_steps(const struct ring *ring, struct block_note *notes, u32 stack, u64 *slots) {
    struct count count = {{.ring = ring, .floor = ring_floor(ring)}, stack, 0, slots};
    visit_fronts(ring, notes, count_from, &count);
    return count.steps;
}

size_t readable_ids(const struct ring *shared, const u64 *unreadable, i64 first, u64 span,
                    i64 *ids) {
    const struct ring ring = geometry_of(shared);
    i64 floor = ring_floor(shared);
    size_t n = 0;
    for (u64 slot = slot_of(&ring, first), stamp; span--;
         slot = slot + 1 < ring.capacity ? slot + 1 : 0) {
        if (slot + 4 * AHEAD < ring.capacity) __builtin_prefetch(row_at(&ring, slot + 4 * AHEAD));
        ids[n] = ring_id_at(&ring, slot, floor, &stamp);
        n += ids[n] >= 0 && stamp & COUNTED && !bit_at(unreadable, slot);
    }
    return n;
}
