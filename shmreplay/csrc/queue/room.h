/* A producer's steps. Both serial, between ring_begin and ring_end. */
#pragma once

#include "queue/order.h"
#include "ring/write.h"

/* Up to n neighbouring slots, and none only if none is free. Each must be committed. */
size_t queue_claim(struct queue *queue, size_t n, struct claim *claims);
i64 queue_commit(struct queue *queue, struct claim claim); /* the row's id; -1 if it is damaged */
