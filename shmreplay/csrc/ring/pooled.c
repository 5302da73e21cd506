#include "ring/pooled.h"

#include "ring/remove.h"

/* Each slot starts to look in a part of the pool of its own, which keeps its blocks together. */
static bool grow(struct ring *ring, u64 slot, u32 *first, u32 *count, u32 wanted) {
    u32 near = (u32)(slot * ring->pool.blocks / ring->capacity);
    while (*count < wanted) {
        if (pool_push(&ring->pool, slot, first, near)) near = *first, ++*count;
        else if (!ring_evict_oldest(ring)) return false;
    }
    return true;
}

/* A field keeps its blocks, and takes or frees only the difference. No byte changes until every
 * field has enough. */
bool pooled_store(struct ring *ring, u64 slot, const struct piece *pieces) {
    const struct pool *pool = &ring->pool;
    struct reference *references = references_at(ring, slot);
    u32 counts[pool->fields],
        version = (u32)(load_relaxed(&row_at(ring, slot)->stamp) >> COUNT_SHIFT);
    bool enough = true;
    for (u32 i = 0; i < pool->fields; i++) {
        counts[i] = pool_blocks_for(pool, references[i].length);
        if (enough && pieces[i].data)
            enough = grow(ring, slot, &references[i].first, &counts[i],
                          pool_blocks_for(pool, pieces[i].length));
    }
    for (u32 i = 0; i < pool->fields; i++) {
        struct reference *reference = &references[i];
        bool changes = enough && pieces[i].data;
        u32 length = changes ? pieces[i].length : reference->length;
        pool_pop(pool, slot, &reference->first, counts[i] - pool_blocks_for(pool, length));
        if (!changes) continue;
        *reference = length ? (struct reference){reference->first, (u32)slot, version, length}
                            : (struct reference){0};
        pool_fill(pool, *reference, pieces[i].data);
    }
    return enough;
}

bool pooled_fetch(const struct ring *ring, u32 field, struct reference reference, char *to) {
    if (field >= ring->pool.fields || reference.slot >= ring->capacity) return false;
    const struct row *row = row_at(ring, reference.slot);
    u64 stamp = load_acquire(&row->stamp);
    return is_readable(stamp) &&
           !memcmp(&references_at(ring, reference.slot)[field], &reference, sizeof reference) &&
           pool_copy(&ring->pool, reference, to) && row_unchanged(row, stamp);
}
