/* The lock on the tree's nodes, which only samplers take. It is a futex word: a count (20 bits),
 * WAITERS (1), and the owner's seat + 1 (11). A dead owner's lock is freed by recovering its seat.
 * A stopped owner's is never stolen: the waiter builds a private tree from the leaves instead. */
#include "ring/tree_lock.h"

#include "base/faults.h"
#include "base/linux.h"

enum { OWNER_BITS = 0x7ff, WAITERS = 0x800, ONE_COUNT = 0x1000 };
enum { SPIN = 30000, NAP = 2 * MILLISECOND, PATIENCE = 20 * MILLISECOND };

static bool lock_take(struct ring *ring) {
    _Atomic u32 *lock = &ring->head->lock;
    for (i64 since = 0;;) {
        u32 word = load_relaxed(lock), owner = word & OWNER_BITS;
        if (!owner) {
            if (compare_swap(lock, &word, word + ONE_COUNT + ring->seats->number + 1)) return true;
            continue;
        }
        i64 now = clock_now();
        if (!since) since = now;
        if (now - since < SPIN) continue; /* it is usually held for less than a sleep costs */
        if (owner <= SEATS && seat_recover(ring->seats, owner - 1) && load_relaxed(lock) != word)
            continue;
        if (now - since > PATIENCE || load_relaxed(&ring->stuck_lock) == (word | WAITERS)) {
            store_relaxed(&ring->stuck_lock, word | WAITERS);
            return false;
        }
        if (compare_swap(lock, &word, word | WAITERS)) futex_wait(lock, word | WAITERS, NAP);
    }
}

void lock_release(struct ring *ring) {
    u32 word = atomic_fetch_and(&ring->head->lock, ~(u32)(OWNER_BITS | WAITERS));
    FAULT("lock: released");
    if (word & WAITERS) futex_wake_all(&ring->head->lock);
}

bool lock_is_held_by(const struct ring *ring, u32 seat) {
    return (atomic_load(&ring->head->lock) & OWNER_BITS) == seat + 1;
}

const struct tree *tree_acquire(struct ring *ring, struct tree *spare) {
    if (!lock_take(ring)) return tree_build_private(&ring->tree, spare) ? spare : NULL;
    FAULT("lock: taken");
    tree_fold(&ring->tree);
    return &ring->tree;
}

void tree_release(struct ring *ring, const struct tree *tree, struct tree *spare) {
    if (tree == spare) tree_free_private(spare);
    else lock_release(ring);
}
