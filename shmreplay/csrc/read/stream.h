/* Finding the rows of sequences that follow a writer through its resets. */
#pragma once

#include "read/window.h"

/* Takes started walks, leaves `ok` false on those that fail, and returns the rows visited. */
size_t walk_streams(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                    struct walk *walks);
