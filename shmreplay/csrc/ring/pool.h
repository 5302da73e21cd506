/* The pool: equal blocks for compressed fields that may be rewritten, a chain for each value.
 *
 * Every block names the slot that owns it, and only whoever has that slot changes its chains. So a
 * stopped process harms no other row, and recovery finds a dead one's blocks by their owner. */
#pragma once

#include "base/layout.h"

struct pool {
    u32 blocks, block_bytes;
    u32 references_at, fields; /* in a row; no fields, no pool */
    _Atomic u64 *full; /* a bit for each 64 blocks, set by whoever finds none of them free */
    _Atomic u64 *links;
    char *data;
};

size_t pool_place(struct pool *pool, char *base); /* its bytes; base may be NULL */

static inline u32 pool_blocks_for(const struct pool *pool, u32 length) {
    return (u32)(((u64)length + pool->block_bytes - 1) / pool->block_bytes);
}

/* These need the slot. A chain grows and shrinks at its front, so a pop undoes a push. */
bool pool_push(const struct pool *pool, u64 slot, u32 *first, u32 near); /* false if none is free */
void pool_pop(const struct pool *pool, u64 slot, u32 *first, u32 count);
void pool_fill(const struct pool *pool, struct reference reference, const char *from);
void pool_release(const struct pool *pool, u64 slot, struct reference *references); /* a row's */
void pool_sweep(const struct pool *pool, u64 slot); /* frees its blocks, however they are linked */
void pool_forget_full(const struct pool *pool);

/* False if the chain is not its slot's. With `to` NULL, it only looks. The caller validates. */
bool pool_copy(const struct pool *pool, struct reference reference, char *to);
/* The blocks in use, or -1 if some free one is marked as full. */
i64 pool_census(const struct pool *pool);
