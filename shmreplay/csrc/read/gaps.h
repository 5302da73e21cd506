/* What to do when the gaps that a batch of pairs has left to fill are rare, or impossible. */
#pragma once

#include "read/group.h"
#include "read/select.h"

/* After misses, and before more picks are drawn. */
void reconsider_gaps(struct reader *reader, struct selection *selection);
