/* A client's side of a channel. */
#pragma once

#include "channel/channel.h"

/* A client withdraws, writes its inputs, asks, waits, and reads its answers. */
void client_withdraw(struct channel *channel, size_t n, const i64 *lanes);
void client_ask(struct channel *channel, size_t n, const i64 *lanes);
bool client_wait(struct channel *channel, size_t n, const i64 *lanes, i64 nanoseconds);
