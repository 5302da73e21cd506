/* A learner's private list of every 16th step of each episode, in about the order of their ids.
 * The marks with a high index lead to the long episodes, however rare those are. */
#pragma once

#include "base/layout.h"

enum { MARK_SPACING = 16 };

struct marks {
    i64 *ids;
    u32 *indices;            /* in their episodes: multiples of the spacing, but not 0 */
    size_t start, end, room; /* those before the start have been evicted */
};

static inline bool is_marked(u32 index) { return index && index % MARK_SPACING == 0; }

/* Whether one of the steps from this mark up to the next may lie `gap` steps into its episode. */
static inline bool mark_reaches(u32 index, u32 gap) { return (u64)index + MARK_SPACING > gap; }

bool marks_add(struct marks *marks, i64 id, u32 index); /* or no memory */
void marks_drop_before(struct marks *marks, i64 id);
/* About how many steps lie `gap` or more into their episodes. */
size_t marks_estimate(const struct marks *marks, u32 gap, u64 *random);
void marks_free(struct marks *marks);
