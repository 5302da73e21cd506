#include "ring/pool.h"

#include <string.h>

#include "base/faults.h"

enum { GROUP = 64 }; /* blocks for each bit of `full` */

static u64 groups_in(const struct pool *pool) { return ((u64)pool->blocks + GROUP - 1) / GROUP; }
static u64 words_in(const struct pool *pool) { return (groups_in(pool) + 63) / 64; }
static size_t padded(size_t bytes) { return (bytes + 127) / 128 * 128; }

size_t pool_place(struct pool *pool, char *base) {
    size_t links_at = padded(words_in(pool) * sizeof(u64));
    size_t data_at = links_at + padded(pool->blocks * sizeof(u64));
    if (base) {
        pool->full = (_Atomic u64 *)base;
        pool->links = (_Atomic u64 *)(base + links_at);
        pool->data = base + data_at;
    }
    return data_at + (size_t)pool->blocks * pool->block_bytes;
}

static bool is_marked_full(const struct pool *pool, u64 group) {
    return atomic_load(&pool->full[group / 64]) >> group % 64 & 1;
}

static void unmark(const struct pool *pool, u64 group) {
    if (is_marked_full(pool, group))
        atomic_fetch_and(&pool->full[group / 64], ~((u64)1 << group % 64));
}

/* A free block of the group, looking from the `start`th on and round; or -1. */
static i64 free_in(const struct pool *pool, u64 group, u64 start) {
    for (u64 i = 0; i < GROUP; i++) {
        u64 block = group * GROUP + (start + i) % GROUP;
        if (block < pool->blocks && !atomic_load(&pool->links[block])) return (i64)block;
    }
    return -1;
}

/* Marks first and looks again second, as freeing does the reverse, so one sees the other. Dying
 * between the two hides free blocks, which is why recovery forgets every mark. */
static void mark_if_full(const struct pool *pool, u64 group) {
    atomic_fetch_or(&pool->full[group / 64], (u64)1 << group % 64);
    FAULT("pool: marked full");
    if (free_in(pool, group, 0) >= 0) unmark(pool, group);
}

/* Dying after the swap leaves a block that its slot owns, linked or not: recovery sweeps it. */
static bool push_from(const struct pool *pool, u64 group, u64 start, u64 slot, u32 *first) {
    while (!is_marked_full(pool, group)) {
        i64 block = free_in(pool, group, start);
        u64 none = 0;
        if (block < 0) {
            mark_if_full(pool, group);
        } else if (compare_swap(&pool->links[block], &none, link_of(slot, *first))) {
            FAULT("pool: block taken");
            *first = (u32)block;
            return true;
        }
    }
    return false;
}

bool pool_push(const struct pool *pool, u64 slot, u32 *first, u32 near) {
    if (near < pool->blocks && push_from(pool, near / GROUP, near, slot, first)) return true;
    u64 words = words_in(pool), word = near / GROUP / 64;
    for (u64 seen = 0; seen < words; seen++, word++) {
        if (word >= words) word = 0;
        for (u64 open = ~atomic_load(&pool->full[word]); open; open &= open - 1) {
            u64 group = word * 64 + (u64)__builtin_ctzll(open);
            if (group < groups_in(pool) && push_from(pool, group, 0, slot, first)) return true;
        }
    }
    return false;
}

static void free_block(const struct pool *pool, u32 block) {
    atomic_store(&pool->links[block], 0);
    FAULT("pool: block freed");
    unmark(pool, block / GROUP);
}

/* Moves `block` on along its chain. False if it is not the slot's: the chain is stale or damaged.
 */
static bool follow(const struct pool *pool, u64 slot, u32 *block) {
    u64 link = *block < pool->blocks ? load_relaxed(&pool->links[*block]) : 0;
    if (!link_is_owned_by(link, slot)) return false;
    *block = (u32)link;
    return true;
}

void pool_pop(const struct pool *pool, u64 slot, u32 *first, u32 count) {
    for (u32 block = *first; count-- && follow(pool, slot, first); block = *first)
        free_block(pool, block);
}

void pool_release(const struct pool *pool, u64 slot, struct reference *references) {
    for (struct reference *it = references; it < references + pool->fields; it++) {
        pool_pop(pool, slot, &it->first, pool_blocks_for(pool, it->length));
        *it = (struct reference){0};
    }
}

void pool_sweep(const struct pool *pool, u64 slot) {
    for (u32 block = 0; block < pool->blocks; block++)
        if (link_is_owned_by(load_relaxed(&pool->links[block]), slot)) free_block(pool, block);
}

void pool_forget_full(const struct pool *pool) {
    for (u64 word = 0; word < words_in(pool); word++) atomic_store(&pool->full[word], 0);
}

/* Takes the next block off the rest of a value. NULL at its end, or where the chain breaks. */
static char *next_piece(const struct pool *pool, struct reference *rest, size_t *bytes) {
    u32 block = rest->first;
    if (!rest->length || !follow(pool, rest->slot, &rest->first)) return NULL;
    *bytes = rest->length < pool->block_bytes ? rest->length : pool->block_bytes;
    rest->length -= (u32)*bytes;
    return pool->data + (size_t)block * pool->block_bytes;
}

void pool_fill(const struct pool *pool, struct reference reference, const char *from) {
    size_t bytes;
    for (char *piece; (piece = next_piece(pool, &reference, &bytes)); from += bytes)
        memcpy(piece, from, bytes);
}

bool pool_copy(const struct pool *pool, struct reference reference, char *to) {
    size_t bytes, done = 0;
    for (const char *piece; (piece = next_piece(pool, &reference, &bytes)); done += bytes)
        if (to) memcpy(to + done, piece, bytes);
    return !reference.length;
}

i64 pool_census(const struct pool *pool) {
    i64 used = 0;
    for (u32 block = 0; block < pool->blocks; block++) {
        if (atomic_load(&pool->links[block])) used++;
        else if (is_marked_full(pool, block / GROUP)) return -1;
    }
    return used;
}
