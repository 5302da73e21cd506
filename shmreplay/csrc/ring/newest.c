#include "ring/newest.h"

enum { BLOCK = 256 };

size_t newest_tallies(const struct ring *ring) { return ring->capacity / BLOCK + 2; }

/* Counts `left` down over the ids below `end`, and returns the id at which it ran out, or -1. */
static i64 count_down(const struct ring *ring, i64 start, i64 end, i64 *left, bool *committed) {
    for (i64 id = end - 1; id >= start; id--) {
        u64 stamp;
        bool stored = ring_id_at(ring, slot_of(ring, id), 0, &stamp) == id;
        *committed &= stored || row_was_removed(row_at(ring, slot_of(ring, id)), stamp, id);
        if (stored && stamp & COUNTED && !--*left) return id;
    }
    return -1;
}

static i64 newest_below(const struct ring *ring, i64 end) {
    i64 newest = -1, floor = ring_floor(ring);
    for (u64 slot = 0, stamp; slot < ring->capacity; slot++) {
        i64 id = ring_id_at(ring, slot, floor, &stamp);
        if (id < end && id > newest) newest = id;
    }
    return newest;
}

/* Rows that writers stepped over are from earlier laps. Each such lap costs a pass. */
static struct newest find_in_earlier_laps(const struct ring *ring, i64 end, i64 n, i64 left) {
    for (i64 last; (last = newest_below(ring, end)) >= 0;) {
        i64 floor = ring_floor(ring), start = last + 1 - (i64)ring->capacity;
        end = start > floor ? start : floor;
        i64 id = count_down(ring, end, last + 1, &left, &(bool){false});
        if (id >= 0) return (struct newest){id, n};
    }
    return (struct newest){0};
}

struct newest newest_find(const struct ring *ring, struct tally *tallies, i64 n) {
    i64 first, left = n;
    u64 span = ring_span(ring, &first);
    i64 end = first + (i64)span;
    if (n >= ring_size(ring)) return (struct newest){0};
    if (!ring->episodes && n <= (i64)span && atomic_load(&ring->head->gaps_end) <= end - n)
        return (struct newest){end - n, n};
    u64 losses = atomic_load(&ring->head->removals) + atomic_load(&ring->head->sweeps);
    for (i64 start; end > first; end = start) {
        i64 block = (end - 1) / BLOCK, before = left;
        struct tally *tally = &tallies[(u64)block % newest_tallies(ring)];
        start = block * BLOCK > first ? block * BLOCK : first;
        bool whole = end - start == BLOCK;
        if (whole && tally->block == block + 1 && tally->losses == losses && tally->count < left) {
            left -= tally->count;
            continue;
        }
        i64 id = count_down(ring, start, end, &left, &whole);
        if (id >= 0) return (struct newest){id, n};
        if (whole) *tally = (struct tally){block + 1, before - left, losses};
    }
    return find_in_earlier_laps(ring, first, n, left);
}

int slots_between(const struct ring *ring, i64 start, i64 end, struct stretch *stretches) {
    i64 first;
    u64 span = ring_span(ring, &first);
    if (start < first) start = first;
    if (end > first + (i64)span) end = first + (i64)span;
    if (start >= end) return 0;
    u64 from = slot_of(ring, start), to = from + (u64)(end - start);
    stretches[0] = (struct stretch){from, to < ring->capacity ? to : ring->capacity};
    stretches[1] = (struct stretch){0, to - stretches[0].end};
    return 1 + (to > ring->capacity);
}
