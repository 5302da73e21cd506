/* Every id that starts a window, whatever its mass: what an epoch goes through. */
#pragma once

#include "walk/window.h"

/* Fills `ids` from the slots of `start` up to `end`, and returns how many, or -1 for want of
 * memory. A step that may lack the rows before it is given as the complement of its id, for a walk
 * to check. Those are few: the first steps after each break in a writer's links. */
i64 list_drawable(struct ring *ring, const struct plan *plan, i64 start, i64 end, i64 *ids);
