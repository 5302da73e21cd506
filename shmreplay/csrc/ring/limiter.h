/* The rate limiter: which side is ahead, and changing the limiter for all processes.
 *
 * Each handle keeps a copy, and reads it again when the shared version has moved. A setter fills
 * the record that is not current and then raises the version, so dying before that changes nothing,
 * and a stopped setter holds up only other setters. All functions here are serial. */
#pragma once

#include "ring/ring.h"

void limiter_read(struct ring *ring);
static inline const struct limiter *limiter_of(struct ring *ring) {
    if (load_relaxed(&ring->head->limiter_version) != ring->limiter_version) limiter_read(ring);
    return &ring->limiter;
}

/* The samples that are due, or if negative overdrawn, once min_size rows are stored. */
double limiter_backlog(struct ring *ring);
/* Counts on from `backlog`, once min_size rows are stored. NULL keeps the limiter that is there.
 * False if another process is in this call. */
bool limiter_start(struct ring *ring, const struct limiter *limiter, double backlog);
void limiter_starve(const struct ring *ring); /* lets writers through until a row is sampled */

bool limiter_lets_add(const struct ring *ring, i64 n);
static inline bool ring_may_add(struct ring *ring, i64 n) {
    return !limiter_of(ring)->samples_per_insert || limiter_lets_add(ring, n);
}
bool ring_has_min_size(struct ring *ring); /* true without a limiter */
bool ring_may_sample(struct ring *ring, u32 n);
