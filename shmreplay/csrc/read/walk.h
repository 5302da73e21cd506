/* Finding the rows of windows that stay within an episode. */
#pragma once

#include "read/window.h"

/* These take started walks, leave `ok` false on those that fail, and return the rows visited. */
size_t walk_windows(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                    struct walk *walks);
size_t walk_to_partners(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                        const struct walk *walks, const i64 *gaps, struct walk *partners);
