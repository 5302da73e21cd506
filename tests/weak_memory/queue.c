/* A queue delivers each row whole and at most once, while its one slot is used again. */
#define CAPACITY 1
#include "rings.h"

#define entry_at queue_entry_at /* the change log has one too */
#include "queue/order.c"
#include "queue/room.c"

static struct queue_head queue_head;
static _Atomic u64 entries[4];
static struct queue queues[HANDLES];
static u64 put_as[4], taken_as[4];
static _Atomic int deliveries[4];

static void put(struct queue *queue, u64 tag) {
    struct claim claim;
    if (!queue_claim(queue, 1, &claim)) return;
    set_value(&slots[claim.slot].value, tag);
    put_as[queue_commit(queue, claim)] = tag;
}

PROCESS(producer) { return put(&queues[ME], 100 + ME), NULL; }

/* As an offer is copied and then accepted, in python/py_offer.c. */
PROCESS(consumer) {
    u64 start = 0;
    u32 slot;
    i64 id;
    if (!order_peek(&queues[ME], 1, &start, &slot, &id)) return NULL;
    u64 tag = tag_or_zero(&slots[slot].value);
    if (!order_stands(&queues[ME], start)) return NULL;
    assert(tag); /* it would be decoded here */
    if (!order_remove(&queues[ME], start, 1)) return NULL;
    assert(!atomic_fetch_add_explicit(&deliveries[id], 1, memory_order_relaxed));
    taken_as[id] = tag;
    return NULL;
}

static void open_queues(void) {
    open_rings(false);
    for (int i = 0; i < HANDLES; i++)
        queues[i].ring = &rings[i], queues[i].head = &queue_head, queues[i].entries = entries,
        queues[i].bits = 2;
}

static void assert_rows_arrived_as_put(void) {
    for (int id = 0; id < 4; id++) assert(!deliveries[id] || taken_as[id] == put_as[id]);
}

void rival_producers(void) {
    open_queues();
    run(producer, producer, consumer);
    assert_rows_arrived_as_put();
}

void rival_consumers(void) {
    open_queues();
    put(queues, 100);
    run(consumer, consumer, producer);
    assert_rows_arrived_as_put();
}
