#include "queue/turn.h"

#include "base/linux.h"

enum { LEASE = 500 * MILLISECOND };

/* A clock that is far ahead of ours is another time namespace's. */
static bool is_live(i64 until) { return until && (u64)until - (u64)clock_now() <= LEASE; }

void turn_ask(struct queue *queue, struct turn *turn, u64 bytes) {
    struct queue_head *head = queue->head;
    u64 end = load_relaxed(&head->end) + 1;
    if (!turn->end) turn->end = end;
    i64 seen = atomic_load(&head->turn_until), until = clock_now() + LEASE;
    if (end == turn->end || (seen != turn->until && is_live(seen))) return;
    if (!compare_swap(&head->turn_until, &seen, until)) return;
    turn->until = until;
    atomic_store(&head->turn_bytes, bytes);
}

void turn_end(struct queue *queue, struct turn *turn) {
    if (turn->until) compare_swap(&queue->head->turn_until, &turn->until, 0);
    *turn = (struct turn){0};
}

u64 turn_room_to_leave(const struct queue *queue, const struct turn *turn) {
    const struct queue_head *head = queue->head;
    i64 until = load_relaxed(&head->turn_until);
    bool holds = until != turn->until && is_live(until) &&
                 load_relaxed(&head->turn_suspended_at) != order_first(queue) + 1;
    return holds ? load_relaxed(&head->turn_bytes) : 0;
}

/* While it held, no row coming was no sign that none can. */
void turn_suspend(struct queue *queue) {
    struct queue_head *head = queue->head;
    if (!turn_room_to_leave(queue, &(struct turn){0})) return;
    atomic_store(&head->turn_suspended_at, order_first(queue) + 1);
    atomic_store(&head->stuck_at, 0);
    bell_ring(queue->ring->seats->control);
}
