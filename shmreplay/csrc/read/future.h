/* Choosing a later step of each drawn step's episode. */
#pragma once

#include "read/episodes.h"

/* Walks a partner to the step that leads to each future observation, and sets each `gap`.
 * A step that has no future of the plan's kind fails itself, so that it is drawn again. */
size_t walk_to_futures(struct episodes *episodes, struct ring *ring, const struct plan *plan,
                       i64 floor, const i64 *gaps, u64 *random, size_t n, struct walk *walks, struct walk *partners);
