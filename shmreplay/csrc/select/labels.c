#include "select/labels.h"

#include <stdlib.h>

void labels_free(struct labels *labels) {
    free(labels->of_slot), free(labels->all), free(labels->buckets);
    *labels = (struct labels){0};
}

static u32 *bucket_of(const struct labels *labels, i64 key) {
    u64 mixed = ((u64)key ^ (u64)key >> 32) * 0x9e3779b97f4a7c15 >> 32;
    return &labels->buckets[mixed * labels->room >> 32];
}

static void enter(struct labels *labels, u32 label) {
    u32 *bucket = bucket_of(labels, labels->all[label].key);
    labels->all[label].next = *bucket;
    *bucket = label;
}

/* Only when none is free. */
static bool grow(struct labels *labels) {
    u32 room = labels->room + labels->room / 2 + 16, *buckets = calloc(room, sizeof *buckets);
    struct label *all = buckets ? realloc(labels->all, room * sizeof *all) : NULL;
    if (!all) return free(buckets), false;
    free(labels->buckets);
    labels->all = all, labels->buckets = buckets, labels->room = room;
    for (u32 label = 1; label <= labels->used; label++) enter(labels, label);
    return true;
}

u32 label_for(struct labels *labels, i64 key) {
    u32 label = labels->room ? *bucket_of(labels, key) : 0;
    for (; label; label = labels->all[label].next)
        if (labels->all[label].key == key) return label;
    if ((label = labels->free)) labels->free = labels->all[label].next;
    else if (labels->used + 1 < labels->room || grow(labels)) label = ++labels->used;
    else return 0;
    labels->all[label] = (struct label){.key = key};
    return enter(labels, label), label;
}

void label_take_off(struct labels *labels, u64 slot) {
    u32 label = labels->of_slot ? labels->of_slot[slot] : 0;
    if (!label) return;
    labels->of_slot[slot] = 0;
    if (--labels->all[label].slots) return;
    u32 *link = bucket_of(labels, labels->all[label].key);
    while (*link != label) link = &labels->all[*link].next;
    *link = labels->all[label].next;
    labels->all[label].next = labels->free;
    labels->free = label;
}
