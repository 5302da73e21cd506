/* Removing rows on request. All serial.
 *
 * A removed row leaves its id and links in its slot, under a stamp that says REMOVED. So readers
 * can tell it from an evicted one, and a removal that was cut short can be repeated from any id.
 *
 * An episode goes oldest first, as by eviction, which no window mistakes for an ending. If its last
 * link is still open, that becomes a *notice*: the writer's own swap then fails, and it drops the
 * rest. Other writers step over a slot with a notice, until its writer has read that or has gone.
 */
#pragma once

#include "base/list.h"
#include "ring/ring.h"

/* Appends the stored rows of these steps' episodes, each episode's in order and once. With
 * `openings_too`, an id may be of a row that opens one. False for want of memory. */
bool ring_episode_rows(const struct ring *ring, u32 stack, const i64 *ids, size_t n,
                       bool openings_too, struct list *rows);
bool ring_any_is_taken(struct ring *ring, const i64 *ids, size_t n);
/* Removes these rows, and steps that have come after them. Returns how many of all those counted.
 * Each id becomes -1, or else that of a row which is taken and still to remove. */
size_t ring_remove(struct ring *ring, i64 *ids, size_t n);
