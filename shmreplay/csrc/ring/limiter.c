#include "ring/limiter.h"

#include "base/faults.h"
#include "base/linux.h"

/* Samples that are due beyond the ideal: the limiter keeps this within its tolerance of 0. */
static double backlog(const struct limiter *limiter, struct traffic traffic) {
    return (double)traffic.added * limiter->samples_per_insert - (double)traffic.sampled -
           limiter->origin;
}

static bool has_min_size(const struct ring *ring, const struct limiter *limiter) {
    return ring_size(ring) >= limiter->min_size || ring_is_full(ring);
}

/* A record is rewritten only after the version has moved on from it, so a torn copy is noticed. */
void limiter_read(struct ring *ring) {
    for (u64 version;
         (version = load_acquire(&ring->head->limiter_version)) != ring->limiter_version;) {
        struct shared_limiter *shared = &ring->head->limiters[version % 2];
        ring->limiter = (struct limiter){
            .samples_per_insert = load_acquire(&shared->samples_per_insert),
            .tolerance = load_acquire(&shared->tolerance),
            .origin = load_acquire(&shared->origin),
            .min_size = load_acquire(&shared->min_size),
        };
        ring->limiter_version = version;
    }
}

/* What the adds that are still free will make due. */
static double still_to_come(const struct ring *ring, const struct limiter *limiter) {
    i64 missing = has_min_size(ring, limiter) ? 0 : limiter->min_size - ring_size(ring);
    return (double)missing * limiter->samples_per_insert;
}

double limiter_backlog(struct ring *ring) {
    const struct limiter *limiter = limiter_of(ring);
    return backlog(limiter, traffic_of(ring)) + still_to_come(ring, limiter);
}

static void publish(struct ring *ring, struct limiter limiter, double due) {
    limiter.origin += backlog(&limiter, traffic_of(ring)) + still_to_come(ring, &limiter) - due;
    u64 version = ring->limiter_version + 1;
    struct shared_limiter *shared = &ring->head->limiters[version % 2];
    store_release(&shared->samples_per_insert, limiter.samples_per_insert);
    FAULT("limiter: half written");
    store_release(&shared->tolerance, limiter.tolerance);
    store_release(&shared->origin, limiter.origin);
    store_release(&shared->min_size, limiter.min_size);
    store_release(&ring->head->largest_batch, 0);
    store_release(&ring->head->limiter_version, version);
    FAULT("limiter: set");
}

bool limiter_start(struct ring *ring, const struct limiter *limiter, double due) {
    if (!limiter && !limiter_of(ring)->samples_per_insert) return true;
    if (!byte_lock(ring->seats->lock_fd, LIMITER_BYTE, EXCLUSIVE)) return false;
    limiter_read(ring);
    publish(ring, limiter ? *limiter : ring->limiter, due);
    byte_lock(ring->seats->lock_fd, LIMITER_BYTE, UNLOCKED);
    bell_ring(ring->seats->control);
    return true;
}

void limiter_starve(const struct ring *ring) {
    atomic_store(&ring->head->starved_at, traffic_of(ring).sampled + 1);
    bell_ring(ring->seats->control);
}

/* A write that does not fit still passes when samplers are waiting for it, or can draw nothing
 * without it, since otherwise the two sides could block each other for good. */
bool limiter_lets_add(const struct ring *ring, i64 n) {
    const struct limiter *limiter = &ring->limiter;
    struct traffic traffic = traffic_of(ring);
    double due = backlog(limiter, traffic);
    return due + (double)n * limiter->samples_per_insert <= limiter->tolerance ||
           due - load_relaxed(&ring->head->largest_batch) < -limiter->tolerance ||
           load_relaxed(&ring->head->starved_at) == traffic.sampled + 1 ||
           !has_min_size(ring, limiter);
}

bool ring_has_min_size(struct ring *ring) { return has_min_size(ring, limiter_of(ring)); }

bool ring_may_sample(struct ring *ring, u32 n) {
    const struct limiter *limiter = limiter_of(ring);
    if (!limiter->samples_per_insert) return true;
    u32 largest = load_relaxed(&ring->head->largest_batch);
    while (largest < n && !compare_swap(&ring->head->largest_batch, &largest, n)) {}
    if (largest < n) bell_ring(ring->seats->control);
    return has_min_size(ring, limiter) &&
           backlog(limiter, traffic_of(ring)) - n >= -limiter->tolerance;
}
