/* A set of 64-bit keys with a fixed limit, which allocates nothing until its first key. */
#pragma once

#include <stdlib.h>

#include "base/layout.h"

struct set {
    size_t limit, count, mask;
    u64 *table; /* key + 1, or 0 */
    u64 *keys;  /* in the order they came */
};

static inline u64 *set_place(const struct set *set, u64 key) {
    size_t at = key * 0x9e3779b97f4a7c15 >> 31 & set->mask;
    while (set->table[at] && set->table[at] != key + 1) at = (at + 1) & set->mask;
    return &set->table[at];
}

static inline bool set_has(const struct set *set, u64 key) {
    return set->count && *set_place(set, key);
}

/* False if the key was there already, or there is no room for it. */
static inline bool set_add(struct set *set, u64 key) {
    if (!set->table) {
        size_t size = 16;
        while (size < 2 * set->limit) size *= 2;
        if (!(set->table = calloc(size + set->limit, sizeof(u64)))) return false;
        set->keys = set->table + size;
        set->mask = size - 1;
    }
    u64 *place = set_place(set, key);
    if (*place || set->count == set->limit) return false;
    *place = key + 1;
    set->keys[set->count++] = key;
    return true;
}

static inline void set_free(struct set *set) { free(set->table); }
static inline void set_clear(struct set *set) {
    set_free(set);
    *set = (struct set){.limit = set->limit};
}
