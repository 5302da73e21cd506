/* Removing rows before the cursor comes round. All serial. */
#pragma once

#include "ring/ring.h"

void ring_clear(struct ring *ring);
bool ring_remove(struct ring *ring, i64 id);
bool ring_evict_oldest(struct ring *ring); /* within a job; false if every row is taken */
void ring_evict(struct ring *ring, size_t birth_at, i64 oldest_byte);
