/* Getting at the tree's nodes. */
#pragma once

#include "ring/ring.h"

/* An up-to-date tree, be it the shared one under the lock or `spare`. NULL: no memory. */
const struct tree *tree_acquire(struct ring *ring, struct tree *spare); /* see tree_release */
void tree_release(struct ring *ring, const struct tree *tree, struct tree *spare);
bool lock_is_held_by(const struct ring *ring, u32 seat);
void lock_release(struct ring *ring);
