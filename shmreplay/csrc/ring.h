/* A ring of stamped slots. The row with a given id lives in slot id % capacity, or nowhere.
 *
 * Functions that write a seat's counters (marked "serial") must not run in two threads of one
 * handle at once; the binding calls them with the GIL held. */
#pragma once

#include "seats.h"
#include "tree.h"

#define MAX_CAPACITY (((u64)1 << 31) - 1)

struct limiter {
    double samples_per_insert; /* 0 for no limiter */
    double tolerance;
    i64 min_size;
};

/* One handle's private view. Sizes are copied in once and never read from shared memory. */
struct ring {
    struct seats *seats;
    struct ring_head *head;
    char *rows;
    u64 capacity, stride;
    bool episodes; /* slots start with struct step */
    struct tree tree;
    double alpha, eps;
    u32 unit_value; /* the leaf value for a defaulted priority of 1 */
    struct limiter limiter;
    _Atomic u32 stuck_lock; /* a lock word that we have already waited for in vain */
    _Atomic i64 next_patrol;
};

/* One writer's place in a ring of episodes. Private to its process. */
struct chain {
    i64 writer; /* a token */
    i64 tail;   /* id of its last row, or -1 */
    i64 index;  /* of its next step in the episode, or -1 between episodes */
};

/* A slot that this handle may write, and the id that its row will have. */
struct claim {
    i64 id;
    u64 slot, lap;
};

static inline struct row *row_at(const struct ring *ring, u64 slot) {
    return (struct row *)(ring->rows + slot * ring->stride);
}
static inline u64 slot_of(const struct ring *ring, i64 id) { return (u64)id % ring->capacity; }
static inline u64 lap_of(const struct ring *ring, i64 id) { return (u64)id / ring->capacity; }

/* Reading a row: take its stamp, copy, and keep the copy only if row_unchanged. */
static inline bool row_unchanged(const struct row *row, u64 stamp) {
    atomic_thread_fence(memory_order_acquire);
    return same_count(load_relaxed(&row->stamp), stamp);
}

static inline void raise_to(_Atomic i64 *word, i64 value) {
    i64 seen = atomic_load(word);
    while (seen < value && !compare_swap(word, &seen, value)) {}
}

/* ring.c: the floor, the length and the limiter */
i64 ring_settle_floor(const struct ring *ring);
static inline i64 ring_floor(const struct ring *ring) {
    i64 floor = atomic_load(&ring->head->floor);
    return floor >= 0 ? floor : ring_settle_floor(ring);
}
u64 ring_span(const struct ring *ring, i64 *first); /* ids whose slots cover every stored row */
i64 ring_size(const struct ring *ring);
i64 ring_tally(const struct ring *ring); /* ring_size before it is kept within bounds */
i64 ring_id_at(const struct ring *ring, u64 slot, i64 floor, u64 *stamp); /* or -1 */
void ring_clear(struct ring *ring);                                       /* serial */
void ring_seek(struct ring *ring, i64 id); /* only while nobody else can attach */
bool ring_may_add(const struct ring *ring, i64 n);
bool ring_may_sample(const struct ring *ring, u32 n);

/* write.c, all serial. Claims are made between ring_begin and ring_end, and each is committed. */
static inline void ring_begin(struct ring *ring) { count_up(&ring->seats->mine->busy, 1); }
static inline void ring_end(struct ring *ring) { count_up(&ring->seats->mine->busy, (u32)-1); }
size_t ring_claim(struct ring *ring, size_t n, struct claim *claims); /* fewer if none is free */
void ring_commit(struct ring *ring, struct claim claim, bool counted, u32 value,
                 struct chain *chain);
void ring_announce(struct ring *ring, const struct claim *claims, size_t n, size_t counted);
bool ring_claim_stored(struct ring *ring, i64 id, struct claim *claim);
void ring_commit_update(struct ring *ring, struct claim claim);
void ring_erase(struct ring *ring, struct seat *owner, u64 slot); /* a slot that owner claimed */
void ring_finish_commit(struct ring *ring, struct seat *owner);
void ring_end_chain(struct ring *ring, struct chain *chain, bool deferring);

/* evict.c, both serial */
bool ring_remove(struct ring *ring, i64 id);
void ring_evict(struct ring *ring, size_t birth_at, i64 oldest_byte);

/* hold.c, both serial */
i64 ring_hold(struct ring *ring, u64 n, u64 *random); /* the first slot, or -1; see ring_release */
void ring_release(struct ring *ring, u64 first_slot, u64 n);

/* priority.c */
bool priority_value(const struct ring *ring, double priority, u32 *value); /* false if refused */
static inline u32 priority_default(const struct ring *ring) {
    u32 top = load_relaxed(&ring->head->top_priority);
    return top & GIVEN ? top & ~GIVEN : ring->unit_value;
}
size_t priority_update(struct ring *ring, size_t n, const i64 *ids, const u32 *values); /* serial */
void priority_undefer(const struct ring *ring, i64 id);
void priority_drop_cleared(const struct ring *ring, u64 slot, i64 floor);

/* lock.c: an up-to-date tree, be it the shared one under the lock or `spare`. NULL: no memory. */
const struct tree *tree_acquire(struct ring *ring, struct tree *spare); /* see tree_release */
void tree_release(struct ring *ring, const struct tree *tree, struct tree *spare);
bool lock_is_held_by(const struct ring *ring, u32 seat);
void lock_release(struct ring *ring);

/* recover.c */
u64 ring_mend(struct ring *ring, u32 number);

/* check.c: the broken invariant, or NULL. `slot` is where, or -1. */
const char *ring_check(struct ring *ring, i64 *slot);
