#include "ring/changes.h"

#include "base/faults.h"

enum { HOPELESS = 1 << 20 }; /* tries, after which the log counts as damaged */

static _Atomic u64 *entry_at(const struct ring *ring, i64 place) {
    return &ring->changes.entries[(u64)place & ((1ULL << ring->changes.bits) - 1)];
}

static u64 lap_at(const struct ring *ring, i64 place) { return (u64)place >> ring->changes.bits; }

/* An entry is taken and filled by one swap, so the log has no holes for a reader to wait at. */
static bool enter_at(const struct ring *ring, i64 place, u64 slot_and_kind) {
    _Atomic u64 *entry = entry_at(ring, place);
    u64 old = load_relaxed(entry), new = entry_of(lap_at(ring, place), slot_and_kind);
    return (int32_t)((new >> 32) - (old >> 32)) > 0 && compare_swap(entry, &old, new);
}

/* Dying here leaves changes that no reader hears of. Recovery raises `sweeps` for those. */
void changes_enter(const struct ring *ring, const i64 *ids, size_t n, u32 kind) {
    struct ring_head *head = ring->head;
    for (size_t i = 0, in_vain = 0; i < n && changes_are_wanted(ring);) {
        i64 place = atomic_load(&head->changes_end), wanted = atomic_load(&head->changes_wanted);
        while (i < n && place < wanted) {
            if (ids[i] < 0 || enter_at(ring, place++, slot_of(ring, ids[i]) | kind)) i++;
            else if (++in_vain % 64 == 0) break; /* others may be far ahead */
            FAULT("changes: entered");
        }
        raise_to(&head->changes_end, place);
        if (in_vain > HOPELESS) return (void)atomic_fetch_add(&head->sweeps, 1);
    }
}

bool changes_read(const struct ring *ring, i64 place, u32 *entry) {
    u64 word = load_acquire(entry_at(ring, place));
    *entry = (u32)word;
    return word >> 32 == (u32)(lap_at(ring, place) + 1) &&
           (*entry & ~ONLY_PRIORITY) < ring->capacity;
}

/* Whoever left a change out saw the end at or beyond our request: either the old one, and then we
 * see that end now, or the new one, and then we will next time. */
bool changes_move_on(const struct ring *ring, i64 place, i64 new_place) {
    u64 length = 1ULL << ring->changes.bits;
    raise_to(&ring->head->changes_wanted, (i64)((u64)new_place + length));
    atomic_thread_fence(memory_order_seq_cst);
    return (u64)atomic_load(&ring->head->changes_end) - (u64)place < length;
}
