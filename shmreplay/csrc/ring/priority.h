/* From priorities to the tree's leaves. */
#pragma once

#include <float.h>
#include <math.h>

#include "ring/ring.h"

bool priority_value(const struct ring *ring, double priority, u32 *value); /* false if refused */
/* Returns how many came before the first that is refused. */
size_t priority_values(const struct ring *ring, const double *priorities, size_t n, u32 *values);
static inline u32 priority_default(const struct ring *ring) {
    u32 top = load_relaxed(&ring->head->top_priority);
    return top > GIVEN ? top & ~GIVEN : ring->unit_value; /* never 0, or it would not be drawn */
}
static inline void priority_note_top(const struct ring *ring, const struct tree *folded) {
    if (load_relaxed(&ring->head->top_priority) != tree_top(folded))
        store_relaxed(&ring->head->top_priority, tree_top(folded));
}
size_t priority_update(struct ring *ring, size_t n, const i64 *ids, const u32 *values); /* serial */
void priority_undefer(const struct ring *ring, i64 id);
void priority_drop_cleared(const struct ring *ring, u64 slot, i64 floor);

/* powf takes half of pow's time. It serves where rounding the base to a float costs no digit. */
static inline double power_of(double base, double exponent) {
    bool is_ordinary = base >= FLT_MIN && base <= FLT_MAX && exponent <= 1;
    return is_ordinary ? powf((float)base, (float)exponent) : pow(base, exponent);
}
