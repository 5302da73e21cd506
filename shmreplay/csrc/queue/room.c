/* Finding free slots. A slot is free once its row has been delivered, unless it is held.
 *
 * Producers go round the slots, so that rows are mostly neighbours. Rows leave in the order of
 * their commits, which may differ, so a free slot can also lie a little behind.
 *
 * A seat's `held` counts the slots that it has and that are not in the order. It is raised late and
 * lowered early, so that a stopped process never makes the queue look fuller than it is. */
#include "queue/room.h"

#include "base/faults.h"
#include "ring/hold.h"
#include "ring/stored.h"

enum { HEAD_START = 64, LONGEST_STEP_BACK = 1024 };

static inline u64 after(const struct ring *ring, u64 slot) {
    return slot + 1 < ring->capacity ? slot + 1 : 0;
}

static inline u64 before(const struct ring *ring, u64 slot) {
    return (slot ? slot : ring->capacity) - 1;
}

static inline bool is_free(const struct ring *ring, u64 slot, u64 first, u64 *stamp) {
    const struct row *row = row_at(ring, slot);
    *stamp = load_acquire(&row->stamp);
    return state_of(*stamp) == EMPTY ||
           (state_of(*stamp) == READY && (u64)load_relaxed(&row->id) < first);
}

u64 queue_held(const struct queue *queue) {
    const struct seats *seats = queue->ring->seats;
    u64 held = 0;
    for (u32 number = 0, count = seats_used(seats); number < count; number++)
        held += load_acquire(&seats->all[number].held);
    return held;
}

static u64 slots_left(const struct queue *queue) {
    u64 used = order_size(queue) + queue_held(queue);
    return used < queue->ring->capacity ? queue->ring->capacity - used : 0;
}

size_t queue_free_slots(struct queue *queue, size_t most) {
    u64 left = slots_left(queue);
    if (!left && seats_patrol(queue->ring->seats, MID_CALL)) left = slots_left(queue);
    return left < most ? left : most;
}

static u64 start_of_run(const struct ring *ring, u64 slot, u64 first) {
    u64 stamp, steps = 0;
    while (steps++ < LONGEST_STEP_BACK && is_free(ring, before(ring, slot), first, &stamp))
        slot = before(ring, slot);
    return slot;
}

/* Moves `*slot` to a free one: the next, or else the nearest run in either direction. */
static bool search(const struct queue *queue, u64 *slot) {
    const struct ring *ring = queue->ring;
    u64 first = order_first(queue), behind = *slot, stamp;
    for (u64 steps = 0; steps < ring->capacity; steps++, *slot = after(ring, *slot)) {
        if (is_free(ring, *slot, first, &stamp)) return true;
        if (steps == HEAD_START && !slots_left(queue)) return false;
        if (steps < HEAD_START || is_taken(stamp)) continue;
        if (!is_free(ring, behind = before(ring, behind), first, &stamp)) continue;
        *slot = start_of_run(ring, behind, first);
        return true;
    }
    return false;
}

static size_t claim_run(struct queue *queue, u64 slot, size_t n, struct claim *claims) {
    struct ring *ring = queue->ring;
    u64 first = order_first(queue), stamp;
    size_t got = 0;
    for (; got < n && is_free(ring, slot, first, &stamp); slot = after(ring, slot)) {
        prefetch_for_writing(ring, slot);
        if (!ring_claim_stamp(ring, row_at(ring, slot), stamp, WRITING)) break;
        claims[got++] = (struct claim){.slot = slot};
    }
    return got;
}

size_t queue_claim(struct queue *queue, size_t n, struct claim *claims) {
    struct ring *ring = queue->ring;
    u64 hint = load_relaxed(&queue->head->next_slot), slot = hint < ring->capacity ? hint : 0;
    size_t got;
    for (bool recovered = false; !(got = claim_run(queue, slot, n, claims));) {
        if (search(queue, &slot)) continue;
        if (recovered) return 0;
        seats_patrol(ring->seats, MID_CALL);
        recovered = true;
    }
    count_up(&ring->seats->mine->held, (u32)got);
    compare_swap(&queue->head->next_slot, &hint, after(ring, claims[got - 1].slot));
    return got;
}

static void empty(struct ring *ring, u64 slot) {
    struct row *row = row_at(ring, slot);
    stored_free(ring, slot);
    store_release(&row->stamp, restamp(load_relaxed(&row->stamp), EMPTY, 0));
}

/* Dying before the append leaves a slot that recovery empties; dying after it, a row that
 * consumers can copy already, and whose stamp recovery commits. */
static i64 append(struct queue *queue, u64 slot, i64 first_id) {
    struct seat *seat = queue->ring->seats->mine;
    count_up(&seat->held, (u32)-1);
    FAULT("append: copied");
    if (!order_append(queue, slot, first_id)) {
        empty(queue->ring, slot);
        return -1;
    }
    i64 id = load_relaxed(&row_at(queue->ring, slot)->id);
    count_up(&seat->added, first_id < 0);
    ring_commit_stamp(queue->ring, slot);
    return id;
}

i64 queue_commit(struct queue *queue, struct claim claim) { return append(queue, claim.slot, -1); }

/* The slot becomes a producer's, with the count that it had, since no byte of the row changes. */
void queue_put_back(struct queue *queue, u32 slot, i64 id) {
    struct ring *ring = queue->ring;
    struct row *row = row_at(ring, slot);
    ring_begin(ring);
    store_release(&row->stamp, restamp(load_relaxed(&row->stamp), WRITING, ring->seats->number));
    append(queue, slot, id);
    ring_end(ring);
    bell_ring(ring->seats->control);
}

static void release_slots(struct ring *ring, size_t n, const u32 *slots) {
    for (size_t i = 0; i < n; i++) slot_release(ring, slots[i]);
    bell_ring(ring->seats->control);
}

/* The slots are held first, and the rows removed second. A consumer that stops between the two is
 * in no rival's way: a held row can still be copied, and removed. Dying leaves holds to recovery.
 */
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
    queue_tidy(queue, n, slots);
}

/* What this misses goes when its slot is used again, or when the store cannot grow. */
void queue_tidy(struct queue *queue, size_t n, const u32 *slots) {
    struct ring *ring = queue->ring;
    if (!ring->stored.fields) return;
    ring_begin(ring);
    for (u64 i = 0, first = order_first(queue), stamp; i < n; i++) {
        u64 slot = slots ? slots[i] : i;
        if (is_free(ring, slot, first, &stamp) && state_of(stamp) == READY &&
            ring_claim_stamp(ring, row_at(ring, slot), stamp, WRITING))
            empty(ring, slot);
    }
    ring_end(ring);
    bell_ring(ring->seats->control);
}

bool queue_pause(struct queue *queue, size_t in_order, u32 *slots) {
    struct ring *ring = queue->ring;
    size_t got = 0, wanted = ring->capacity - in_order;
    for (u64 slot = 0, first = order_first(queue), stamp; slot < ring->capacity && got < wanted;
         slot++)
        if (is_free(ring, slot, first, &stamp) &&
            ring_claim_stamp(ring, row_at(ring, slot), stamp, WRITING))
            slots[got++] = (u32)slot;
    if (got < wanted) queue_resume(queue, got, slots);
    return got == wanted;
}

void queue_resume(struct queue *queue, size_t n, const u32 *slots) {
    for (size_t i = 0; i < n; i++) empty(queue->ring, slots[i]);
    bell_ring(queue->ring->seats->control);
}

/* It changes whenever a row comes or goes. */
static u64 traffic_so_far(const struct queue *queue) {
    return 2 * order_first(queue) + order_size(queue) + 1;
}

void queue_note_shortage(struct queue *queue) {
    u64 traffic = traffic_so_far(queue);
    if (atomic_exchange(&queue->head->short_at, traffic) != traffic)
        bell_ring(queue->ring->seats->control); /* a consumer may have stale rows to drop */
}

static u64 room_of_waiting_rows(const struct queue *queue, const struct store *store) {
    u64 room = 0;
    for (u64 slot = 0, first = order_first(queue); slot < queue->ring->capacity; slot++) {
        const struct row *row = row_at(queue->ring, slot);
        if (is_readable(load_acquire(&row->stamp)) && (u64)load_relaxed(&row->id) >= first)
            room += stored_room(queue->ring, slot, store);
    }
    return room;
}

/* Up to a sixteenth of each page may be free and not yet searched. */
void queue_make_do(struct queue *queue, struct store *store, u64 row_bytes) {
    u64 traffic = traffic_so_far(queue), size = store_size(store);
    if (queue->short_at == traffic &&
        room_of_waiting_rows(queue, store) + row_bytes > size - size / 8)
        atomic_store(&queue->head->stuck_at, traffic);
    queue->short_at = traffic;
    queue_tidy(queue, queue->ring->capacity, NULL);
}

bool queue_is_short(const struct queue *queue) {
    return atomic_load(&queue->head->short_at) == traffic_so_far(queue);
}

/* A view will give room back. */
bool queue_is_stuck(const struct queue *queue) {
    return queue->ring->stored.fields &&
           atomic_load(&queue->head->stuck_at) == traffic_so_far(queue) && !queue_held(queue);
}
