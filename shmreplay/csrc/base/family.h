/* The 16 children of a node in a tree of masses: summing them, and drawing one. */
#pragma once

#include "base/bytes.h"
#include "base/random.h"
#include "base/vectors.h"

static inline void prefetch_family(const void *first) {
    prefetch_to_read(first);
    prefetch_to_read((const char *)first + 64);
}

/* A family of 16 is taken as four rows of four, whose columns one vector addition sums. */
typedef struct {
    four_doubles row[4];
} family;

INLINED void read_nodes(const double *sums, family *masses) {
    for (int i = 0; i < 4; i++) masses->row[i] = ((const four_doubles *)sums)[i];
}

INLINED double sum_family(const family *masses) {
    four_doubles columns = (masses->row[0] + masses->row[1]) + (masses->row[2] + masses->row[3]);
    return (columns[0] + columns[2]) + (columns[1] + columns[3]);
}

/* Draws one of a family by mass, without branches, since no predictor could learn them. The masses
 * are lined up column by column, and the draw counts those that end before it. */
INLINED u64 choose_child(const family *masses, u64 *random) {
    four_doubles ends[4] = {masses->row[0]};
    for (int row = 1; row < 4; row++) ends[row] = ends[row - 1] + masses->row[row];
    double one = ends[3][0], two = one + ends[3][1], three = two + ends[3][2];
    four_doubles starts = {0, one, two, three};
    double target = random_fraction(random) * (three + ends[3][3]);
    four_integers passed = {0};
    for (int row = 0; row < 4; row++) passed -= (four_integers)(starts + ends[row] <= target);
    u64 place = (u64)((passed[0] + passed[2]) + (passed[1] + passed[3]));
    return (place / 4 + place * 4) % FAN_OUT;
}
