/* A row of figures for each episode, from a list of steps. */
#pragma once

#include "ring/head.h"

struct table_row {
    i64 first, last, length; /* of its steps in the list */
    bool finished, terminated;
    bool whole; /* the first is the episode's own first */
    bool is_marked;
    double returns[];
};

struct table {
    struct rewards rewards;
    char *rows; /* by their first steps; free it */
    size_t n, room;
};

static inline size_t table_row_bytes(const struct table *table) {
    return sizeof(struct table_row) + table->rewards.count * sizeof(double);
}

/* Both lists of ids ascend. It marks the episodes that have any step among the second, and passes
 * over steps that have gone. False for want of memory. */
bool table_fill(struct table *table, struct ring *ring, const i64 *ids, size_t n, const i64 *marked,
                size_t marks);
