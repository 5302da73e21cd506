/* A server's side of a channel. */
#pragma once

#include "channel/channel.h"

/* One server's private notes. */
struct server {
    i64 desk, took_at, usual_time, last_wait, patrolled_at;
    struct {
        u64 round;
        i64 since;
    } seen[MAX_DESKS];
};

/* What a server has taken. */
struct batch {
    size_t n;
    i64 *lanes, *calls;
};

/* A server takes up to batch->n lanes, reads their inputs, confirms, writes at its desk, and
 * answers. What it took before and has not answered is there to take again. */
void server_take(struct channel *channel, struct server *server, struct batch *batch, i64 gathering,
                 i64 nanoseconds);
bool server_confirm(struct channel *channel,
                    const struct batch *batch); /* that inputs were whole */
void server_answer(struct channel *channel, struct server *server, const struct batch *batch);
void server_offer(struct channel *channel, const struct server *server); /* its batch, to others */
