/* Batched inference: clients ask in lanes of their own, and servers answer many lanes at once.
 *
 * A lane's state has the number of its call, which only the lane's owner raises. A server answers
 * by swapping the state of that very call, so an answer cannot reach a later one, or a successor.
 *
 * Each server writes answers at a desk of its own, and the state then names that desk. So a server
 * that stands still spoils nothing when it goes on, others may take its calls over at any time, and
 * the first answer counts. Clocks and liveness only decide when that is worth doing. */
#pragma once

#include "base/seats.h"

enum { MAX_DESKS = 64 };
enum phase { NO_CALL, ASKED, TAKEN, ANSWERED };

struct lane {
    alignas(64) _Atomic u64 state; /* call << 16 | desk << 8 | phase */
    _Atomic i64 asked_at;          /* stored by its owner, as is the next */
    _Atomic i64 last_wait;
    _Atomic u32 bell; /* a futex for its owner */
};

/* Stored by its owner. */
struct desk {
    alignas(64) _Atomic u64 round; /* raised for each batch */
    _Atomic i64 patience;          /* how long others leave that batch to it */
};

/* The body has the lanes' owners, the desks' owners, and then from a cache line: a hint of where
 * to go on taking, the desks and the lanes. After those come the inputs, and each desk's answers.
 */
struct channel {
    struct seats *seats;
    u32 lanes, desks;
    _Atomic i64 *clients, *servers, *next_lane; /* owners are as in _shm/owners.py */
    struct desk *desk;
    struct lane *lane;
};

static inline enum phase phase_of(u64 state) { return (enum phase)(state & 3); }
static inline u32 desk_of(const struct channel *channel, u64 state) {
    return (u32)(state >> 8 & 0xff) % channel->desks;
}
static inline u64 call_of(u64 state) { return state >> 16; }
static inline u64 lane_state(u64 call, u64 desk, enum phase phase) {
    return call << 16 | desk << 8 | phase;
}

/* Returns its bytes. With `body` NULL, that is all it does. */
size_t channel_place(struct channel *channel, char *body);

/* Sleeping and waking cost more than a wait this short, so after one such, a waiter only yields. */
enum { SHORT_WAIT = 100000 };
