/* Running totals for `metrics`. Readers only ever use differences of the sums, so those may wrap.
 * No protocol depends on them: a death between two of them spoils one interval's mean by one call's
 * share. */
#pragma once

#include "ring/ring.h"

void figures_note_episode(const struct ring *ring, u64 length, double total);
void figures_note_ages(const struct ring *ring, u64 rows, const i64 *ids, size_t n);
