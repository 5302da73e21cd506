/* A list of integers that grows, and an array of bits. */
#pragma once

#include <stdlib.h>

#include "base/layout.h"

/* All zeros is an empty one. */
struct list {
    i64 *items;
    size_t n, room;
};

/* These two are false for want of memory, and have then changed nothing. */
static inline bool list_reserve(struct list *list, size_t more) {
    if (list->n + more <= list->room) return true;
    size_t room = 2 * (list->n + more);
    i64 *items = realloc(list->items, room * sizeof *items);
    if (items) list->items = items, list->room = room;
    return items;
}

static inline bool list_push(struct list *list, i64 item) {
    return list_reserve(list, 1) && (list->items[list->n++] = item, true);
}

static inline void list_reverse_from(struct list *list, size_t start) {
    for (size_t end = list->n; start + 1 < end; start++) {
        i64 item = list->items[start];
        list->items[start] = list->items[--end], list->items[end] = item;
    }
}

static inline void list_free(struct list *list) {
    free(list->items);
    *list = (struct list){0};
}

static inline u64 *bits_new(u64 count) { return calloc(count / 64 + 1, sizeof(u64)); }
static inline bool bit_at(const u64 *bits, u64 at) { return bits[at / 64] >> at % 64 & 1; }
static inline void bit_set(u64 *bits, u64 at, bool value) {
    bits[at / 64] = (bits[at / 64] & ~(1ULL << at % 64)) | (u64)value << at % 64;
}
