/* Taking ids and slots. All serial. Claims are made between ring_begin and ring_end, and each is
 * committed: see write.h. */
#pragma once

#include "base/bytes.h"
#include "ring/ring.h"

enum { WRITE_AHEAD = 48 }; /* slots */

/* A slot that this handle may write, and the id that its row will have. */
struct claim {
    i64 id;
    u64 slot, lap;
};

/* Consecutive ids that this handle has taken, and whose slots it has yet to claim. */
struct run {
    struct claim next;
    size_t left;
    u64 skipped; /* ids whose slots were in use, over all the runs of one call */
    u32 living;  /* a seat found alive, plus one: saves a probe for each slot of a long view */
};

/* Fetches the lines of a slot a little further on: a compare-and-swap would stall on each. */
static inline void prefetch_for_writing(const struct ring *ring, u64 slot) {
    if (slot + WRITE_AHEAD >= ring->capacity) return;
    char *later = (char *)row_at(ring, slot + WRITE_AHEAD);
    for (u64 at = 0; at < ring->stride && at < 256; at += 64) prefetch_to_write(later + at);
}

bool ring_claim_stamp(struct ring *ring, struct row *row, u64 stamp, enum state state);
bool ring_slot_has_notice(struct ring *ring, u64 slot, u64 stamp); /* for a living writer */
void ring_take_ids(struct ring *ring, size_t n, struct run *run);  /* an outbox may give fewer */
/* Tries the run's next slots, `most` of them, and returns how many it got. */
size_t ring_claim(struct ring *ring, struct run *run, size_t most, struct claim *claims);
bool ring_claim_stored(struct ring *ring, i64 id, struct claim *claim);
bool ring_claim_row(struct ring *ring, i64 id, struct claim *claim); /* even if it was cleared */
