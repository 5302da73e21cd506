/* A store keeps values of any length outside their rows, in pages that are cut into extents.
 *
 * A writer copies a value into a chain of extents before it claims a slot, and marks them as its
 * seat's. With the slot, it frees the row's old chain and marks the new one as the row's. So only
 * whoever has a slot changes its chains, and the stamp protects them as it does the row.
 *
 * To cut a page, a writer takes its lock, and nobody ever waits for that: another page will do.
 * Freeing needs no lock. Each step is one store, and leaves the page a valid list of extents.
 *
 * Dying leaves extents that no value has. Recovery does not look for them: it voids the seat's
 * marks, and makes every page due for an audit, in which the page's next user frees them.
 *
 * All of this is safe without the GIL. What changes a store lies between ring_begin and ring_end.
 */
#pragma once

#include "base/seats.h"

enum {
    LONGEST_VALUE = 1 << 30,
    LARGEST_PAGE = 64 << 10,
    MOST_WASTED = 112,   /* beside an extent: its head, its padding, and a hole too small to use */
    FULL_BITS = 1 << 17, /* at most, in a store's head */
    FIRST_REGION_BITS = 21,
    REGIONS = 24, /* each as large as those before it together, up to 16 TiB */
};

/* One handle's private view. */
struct store {
    struct seats *seats;
    struct store_head *head;
    u32 page_bytes, full_bits;
    u64 file_at; /* of its pages, if it grows; or 0 */
    bool is_on_disk;
    struct { /* the references that may lead here */
        const char *first;
        u64 capacity, stride, fields;
    } rows;
    _Atomic u64 size;                   /* the bytes that are mapped, and known to exist */
    _Atomic uintptr_t regions[REGIONS]; /* each one's address, less its offset */
    _Atomic u64 page;                   /* where this handle last found room */
    _Atomic bool is_cut_short;          /* the file lacks pages that the head counts */
    _Atomic i64 next_mapping;           /* on the clock: when to try again after a failure */
    i64 evicts_until;                   /* on the clock: it has been told that it cannot grow */
};

size_t store_head_bytes(u64 pages);
void store_use_pages(struct store *store, char *start, u64 size); /* for one that does not grow */
void store_grow(struct store *store, u64 size); /* the file must have those bytes allocated */
/* Maps up to so many bytes, whether the file has them yet or not, and returns how many are. To be
 * `sparing` is to leave address space for batches, where that is limited. */
u64 store_map(struct store *store, u64 size, bool sparing);
/* Maps what others have added, as far as it can. The rest can still be read, but not changed. */
u64 store_size(struct store *store);
static inline u64 store_whole_size(const struct store *store) {
    return store->file_at ? load_acquire(&store->head->pages) * LARGEST_PAGE : store->size;
}
void store_close(struct store *store);

static inline u32 region_of(u64 at) {
    return 63 - (u32)__builtin_clzll(at >> FIRST_REGION_BITS << 1 | 1);
}

/* NULL if there is no such place. */
static inline char *store_at(struct store *store, u64 at) {
    if (at >= load_acquire(&store->size) && at >= store_size(store)) return NULL;
    return (char *)(load_relaxed(&store->regions[region_of(at)]) + at);
}

/* A value on its way in. All zeros is a valid start. */
struct chain_ends {
    u64 first;
    struct extent *last;
};

static inline u64 mark_of_seat(const struct seats *seats) {
    return BY_A_SEAT | (u64)seats->number << 32 | load_relaxed(&seats->mine->mends);
}

/* Adds bytes to a chain under our seat's mark, and returns how many found room. */
size_t store_append(struct store *store, struct chain_ends *chain, const char *from, size_t bytes);
/* Passes a chain from one mark to another, or with 0 frees it. */
void store_pass(struct store *store, u64 first, u64 from, u64 to);
/* A chain's bytes, up to `most`, or -1 if it is not that reference's. With `to` NULL it copies
 * nothing. The row may change meanwhile, so the caller validates. */
i64 store_copy(struct store *store, struct reference reference, char *to, size_t most);

void store_audit_later(struct store *store); /* after the dead one's marks and rows are gone */
/* The bytes in a quiet store's chains, or -1 if it hides room from writers. */
i64 store_census(struct store *store);
