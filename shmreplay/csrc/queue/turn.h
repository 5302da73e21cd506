/* Saving room for a large row. In a store that is always full, smaller ones would take each gap.
 *
 * A producer that others have overtaken takes the turn, and from then on they leave room for its
 * row. The turn lapses unless it is renewed, so a producer that stops or dies costs nothing for
 * long. No row depends on it, or on the clock. */
#pragma once

#include "queue/order.h"

/* One call's, and zeros at first. */
struct turn {
    u64 end;   /* of the order, plus one, when it first found no room */
    i64 until; /* as it has stored that in the head */
};

void turn_ask(struct queue *queue, struct turn *turn, u64 bytes); /* each time it finds no room */
void turn_end(struct queue *queue, struct turn *turn);
u64 turn_room_to_leave(const struct queue *queue, const struct turn *turn);
/* For a consumer that lacks rows, and so would free no room: until it has them, any may come. */
void turn_suspend(struct queue *queue);
