/* The slots are held first, and the rows removed second. A consumer that stops between the two is
 * in no rival's way: a held row can still be copied, and removed. Dying leaves holds to recovery.
 */
#include "queue/keep.h"

#include "ring/hold.h"

static void release_slots(struct ring *ring, size_t n, const u32 *slots) {
    for (size_t i = 0; i < n; i++) slot_release(ring, slots[i]);
    bell_ring(ring->seats->control);
}

bool queue_keep(struct queue *queue, u64 first, size_t n, const u32 *slots) {
    struct ring *ring = queue->ring;
    size_t held = 0;
    ring_begin(ring);
    while (held < n &&
           slot_hold(ring, slots[held], load_acquire(&row_at(ring, slots[held])->stamp)))
        held++;
    bool kept = held == n && order_remove(queue, first, n);
    if (kept) count_up(&ring->seats->mine->held, (u32)n);
    else release_slots(ring, held, slots);
    ring_end(ring);
    return kept;
}

void queue_release(struct queue *queue, size_t n, const u32 *slots) {
    ring_begin(queue->ring);
    count_up(&queue->ring->seats->mine->held, -(u32)n);
    release_slots(queue->ring, n, slots);
    ring_end(queue->ring);
}
