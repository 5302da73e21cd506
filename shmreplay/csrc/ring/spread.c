/* With one spacing d, the d grids that start side by side cover a block of n * d slots exactly
 * once. The spacing is nearly the widest, so that the block is nearly the whole stretch. */
#include "ring/spread.h"

#include "base/linux.h"
#include "base/random.h"

enum { WHOLE_TRIES = 16, TRIES = 128, PATIENCE = MILLISECOND, SPINS = 2000, VARIATION = 128 };

struct search {
    struct ring *ring;
    i64 floor;
    i64 gives_up; /* waiting for writers, at this time */
};

static inline u64 length_of(struct stretch stretch) { return stretch.end - stretch.start; }

/* One of the two that has room for n, in proportion to its length; or an empty one. */
static struct stretch either(struct stretch one, struct stretch other, u64 n, u64 *random) {
    u64 first = length_of(one) < n ? 0 : length_of(one);
    u64 second = length_of(other) < n ? 0 : length_of(other);
    if (!first && !second) return (struct stretch){0};
    return random_below(random, first + second) < first ? one : other;
}

/* After a clear, the stored rows may wrap round the ring's end, which no grid can. */
static struct stretch stored_stretch(const struct ring *ring, u64 n, u64 *random) {
    i64 first;
    u64 span = ring_span(ring, &first), start = span < ring->capacity ? slot_of(ring, first) : 0;
    u64 end = start + span < ring->capacity ? start + span : ring->capacity;
    return either((struct stretch){start, end}, (struct stretch){0, start + span - end}, n, random);
}

static struct grid random_grid(struct stretch within, u64 n, u64 *random) {
    u64 widest = length_of(within) / n, narrower = widest < 8 ? 0 : 1 + widest / VARIATION;
    u64 step = widest - random_below(random, narrower + 1);
    u64 block = within.start + random_below(random, length_of(within) - n * step + 1);
    return (struct grid){block + random_below(random, step), step, n};
}

static inline bool is_ready(const struct search *search, u64 slot, u64 *stamp) {
    return ring_id_at(search->ring, slot, search->floor, stamp) >= 0 && state_of(*stamp) == READY;
}

/* A running writer's chunk is in the way of most grids, and only for a moment. */
static bool hold_when_written(const struct search *search, u64 slot) {
    for (u64 stamp, spins = 0;; spins++) {
        bool ready = is_ready(search, slot, &stamp);
        if (ready && slot_hold(search->ring, slot, stamp)) return true;
        if ((!ready && state_of(stamp) < WRITING) || clock_now() > search->gives_up) return false;
        if (spins > SPINS) clock_sleep(PATIENCE / 50);
    }
}

/* Holds all of the grid, or else none of it and names the slot that was in the way. */
static bool try_grid(const struct search *search, struct grid grid, u64 *obstacle) {
    for (u64 i = 0; i < grid.n; i++) {
        *obstacle = grid.first + i * grid.step;
        if (i + 8 < grid.n) __builtin_prefetch(row_at(search->ring, *obstacle + 8 * grid.step), 1);
        if (hold_when_written(search, *obstacle)) continue;
        grid_release(search->ring, (struct grid){grid.first, grid.step, i});
        return false;
    }
    return true;
}

/* The part of a stretch before or after the run of unavailable slots that this one is in. */
static struct stretch one_side(const struct search *search, struct stretch stretch, u64 obstacle,
                               u64 n, u64 *random) {
    struct stretch left = {stretch.start, obstacle}, right = {obstacle + 1, stretch.end};
    u64 stamp;
    while (length_of(left) && !is_ready(search, left.end - 1, &stamp)) left.end--;
    while (length_of(right) && !is_ready(search, right.start, &stamp)) right.start++;
    return either(left, right, n, random);
}

/* What stays in the way, such as a stopped writer's chunk or a long view, divides the ring. The
 * sides are chosen by their lengths, so the rows keep their odds. */
bool hold_spread(struct ring *ring, struct grid *grid, u64 *random) {
    struct search search = {ring, ring_floor(ring), clock_now() + PATIENCE};
    struct stretch within = {0};
    u64 n = grid->n, obstacle = 0;
    for (int tries = 0; tries < TRIES; tries++) {
        if (tries <= WHOLE_TRIES || !length_of(within)) within = stored_stretch(ring, n, random);
        if (!length_of(within)) return false;
        if (try_grid(&search, *grid = random_grid(within, n, random), &obstacle)) return true;
        if (tries >= WHOLE_TRIES) within = one_side(&search, within, obstacle, n, random);
    }
    for (u64 slot = 0; slot + n <= ring->capacity; slot = obstacle + 1)
        if (try_grid(&search, *grid = (struct grid){slot, 1, n}, &obstacle)) return true;
    return false;
}
