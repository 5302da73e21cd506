/* A ring of stamped slots. The row with a given id lives in slot id % capacity, or nowhere.
 *
 * Functions that write a seat's counters (marked "serial") must not run in two threads of one
 * handle at once; the binding calls them with the GIL held. */
#pragma once

#include "base/seats.h"
#include "ring/tree.h"
#include "store/store.h"

#define MAX_CAPACITY (((u64)1 << 31) - 1)

struct limiter { /* a copy of a struct shared_limiter */
    double samples_per_insert, tolerance, origin;
    i64 min_size;
};

/* Fields with a `ratio` share a store of fixed size, and the others one that grows. */
enum { BUDGET, GROWING, STORES };

/* One handle's private view. Sizes are copied in once and never read from shared memory. */
struct ring {
    struct seats *seats;
    struct ring_head *head;
    char *rows;
    u64 capacity, stride;
    bool episodes;     /* slots start with struct step */
    struct gate *gate; /* NULL unless it is an outbox */
    struct tree tree;
    struct {
        _Atomic u64 *entries;
        int bits; /* of their number, which is a power of two */
    } changes;
    struct {
        u32 references_at, fields, budgeted; /* in a row; the budgeted come first */
        struct store *in;                    /* STORES of them, if there are such fields */
    } stored;
    double alpha, eps;
    u32 unit_value;         /* the leaf value for a defaulted priority of 1 */
    struct limiter limiter; /* see limiter_of */
    u64 limiter_version;
    _Atomic u32 stuck_lock; /* a lock word that we have already waited for in vain */
    _Atomic i64 next_patrol;
};

/* A local copy stays in registers, where `ring`'s own members are read again after each atomic. */
static inline struct ring geometry_of(const struct ring *ring) {
    return (struct ring){.seats = ring->seats,
                         .rows = ring->rows,
                         .capacity = ring->capacity,
                         .stride = ring->stride};
}

static inline struct row *row_at(const struct ring *ring, u64 slot) {
    return (struct row *)(ring->rows + slot * ring->stride);
}
static inline u64 slot_of(const struct ring *ring, i64 id) { return (u64)id % ring->capacity; }
/* From the slot of another id, which saves a division if that is close. */
static inline u64 slot_near(const struct ring *ring, i64 id, u64 other_slot, i64 other) {
    u64 slot = other_slot + ((u64)id - (u64)other);
    return slot < ring->capacity ? slot : slot_of(ring, id);
}
static inline u64 lap_of(const struct ring *ring, i64 id) { return (u64)id / ring->capacity; }

static inline struct reference *references_at(const struct ring *ring, u64 slot) {
    return (struct reference *)((char *)row_at(ring, slot) + ring->stored.references_at);
}

static inline size_t store_kind(const struct ring *ring, size_t field) {
    return field < ring->stored.budgeted ? BUDGET : GROWING;
}

static inline struct store *store_of(const struct ring *ring, size_t field) {
    return &ring->stored.in[store_kind(ring, field)];
}

static inline size_t field_at(const struct ring *ring, size_t offset) {
    return (offset - ring->stored.references_at) / sizeof(struct reference);
}

/* Reading a row: take its stamp, copy, and keep the copy only if row_unchanged. */
static inline bool row_unchanged(const struct row *row, u64 stamp) {
    atomic_thread_fence(memory_order_acquire);
    return same_count(load_relaxed(&row->stamp), stamp);
}

/* Validates a read of a row's head instead: an update raises the count, but leaves the links. */
static inline bool row_still_is(const struct row *row, i64 id) {
    atomic_thread_fence(memory_order_acquire);
    enum state state = state_of(load_acquire(&row->stamp));
    return state != WRITING && state != EMPTY && load_relaxed(&row->id) == id;
}

/* The same, for a row that may also have been removed. */
static inline bool row_has_head(const struct row *row, i64 id) {
    atomic_thread_fence(memory_order_acquire);
    return has_head(load_acquire(&row->stamp)) && load_relaxed(&row->id) == id;
}

/* Whether an id that was just acquired goes with this stamp. A commit stores its id first, so that
 * may be read beside the stamp of the row before. */
static inline bool id_goes_with(const struct row *row, u64 stamp) {
    return same_count(load_relaxed(&row->stamp), stamp);
}

/* Or -1. A row that is being updated is stored, though it cannot be read just now. */
static inline i64 ring_id_at(const struct ring *ring, u64 slot, i64 floor, u64 *stamp) {
    struct row *row = row_at(ring, slot);
    i64 id;
    do *stamp = load_acquire(&row->stamp), id = load_acquire(&row->id);
    while (!id_goes_with(row, *stamp));
    return (is_readable(*stamp) || state_of(*stamp) == UPDATING) && id >= floor ? id : -1;
}

static inline bool row_was_removed(const struct row *row, u64 stamp, i64 id) {
    return stamp & REMOVED && load_acquire(&row->id) == id && id_goes_with(row, stamp);
}

static inline void raise_to(_Atomic i64 *word, i64 value) {
    i64 seen = atomic_load(word);
    while (seen < value && !compare_swap(word, &seen, value)) {}
}

/* The floor and the length */
i64 ring_settle_floor(const struct ring *ring);
static inline i64 ring_floor(const struct ring *ring) {
    i64 floor = atomic_load(&ring->head->floor);
    return floor >= 0 ? floor : ring_settle_floor(ring);
}
u64 ring_span(const struct ring *ring, i64 *first); /* ids whose slots cover every stored row */
i64 ring_size(const struct ring *ring);
i64 ring_tally(const struct ring *ring);           /* ring_size before it is kept within bounds */
void ring_seek(struct ring *ring, i64 id);         /* only while nobody else can attach */
void ring_mark_removed(struct ring *ring, i64 id); /* the same; writers then pass over this id */
bool ring_is_full(const struct ring *ring); /* as it can get, which may be below its capacity */

/* What all seats have counted. Rows from files are not among the added. */
struct traffic {
    u64 added, sampled;
};

static inline struct traffic traffic_of(const struct ring *ring) {
    struct traffic sum = {0};
    for (u32 number = 0, used = seats_used(ring->seats); number < used; number++) {
        sum.added += load_relaxed(&ring->seats->all[number].added);
        sum.sampled += load_relaxed(&ring->seats->all[number].sampled);
    }
    return sum;
}

/* Brackets a job that would need recovery if its process died in the middle. Both serial. */
static inline void ring_begin(struct ring *ring) { count_up(&ring->seats->mine->busy, 1); }
static inline void ring_end(struct ring *ring) { count_up(&ring->seats->mine->busy, (u32)-1); }
