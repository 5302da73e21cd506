/* Finding the newest N rows, or steps. Ids alone cannot say: some are skipped, or open episodes. */
#pragma once

#include "ring/ring.h"

/* The rows to draw among. All zeros is every row. */
struct newest {
    i64 least_id, count;
};

/* A handle's note of how many rows count in a block of ids that are all committed. */
struct tally {
    i64 block; /* plus one */
    i64 count;
    u64 losses; /* the removals and sweeps so far */
};

size_t newest_tallies(const struct ring *ring); /* how many to pass, zeroed at first */
struct newest newest_find(const struct ring *ring, struct tally *tallies, i64 n);

/* The one or two stretches of slots that stored ids from `start` up to `end` lie in. Returns how
 * many. */
int slots_between(const struct ring *ring, i64 start, i64 end, struct stretch *stretches);
