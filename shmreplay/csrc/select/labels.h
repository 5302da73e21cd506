/* Small numbers for 64-bit keys. Slots wear them, and a label that no slot wears is used again. */
#pragma once

#include "base/layout.h"

/* All zeros but for `of_slot` is a valid start. Label 0 stands for none. */
struct labels {
    u32 *of_slot; /* NULL if they are not in use */
    struct label {
        i64 key;
        u32 slots; /* that wear it */
        u32 next;  /* in its bucket, or among the free */
    } *all;
    u32 *buckets;
    u32 room, used, free;
};

void labels_free(struct labels *labels);
/* The label for this key, which the caller must put on a slot at once. 0 for want of memory. */
u32 label_for(struct labels *labels, i64 key);
void label_take_off(struct labels *labels, u64 slot); /* if it has one */

static inline void label_put_on(struct labels *labels, u64 slot, u32 label) {
    labels->all[labels->of_slot[slot] = label].slots++;
}
