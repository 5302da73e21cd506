/* Finding a later step of a window's episode in the learner's lists. */
#pragma once

#include "read/episodes.h"

/* Starts each partner: `gaps` steps on, or if that is NULL as far as the plan's future says. */
void start_partners(struct episodes *episodes, struct ring *ring, const struct plan *plan,
                    i64 floor, const i64 *gaps, u64 *random, size_t n, struct walk *walks,
                    struct walk *partners);
/* For a plan with a future. Returns the rows visited. */
size_t walk_futures(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                    struct walk *partners);
