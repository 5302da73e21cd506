#include "channel/client.h"

#include "base/faults.h"
#include "base/linux.h"

/* No server changes an answered lane, or confirms its inputs, so that may stay as it is. */
void client_withdraw(struct channel *channel, size_t n, const i64 *lanes) {
    for (size_t i = 0; i < n; i++) {
        _Atomic u64 *word = &channel->lane[lanes[i]].state;
        u64 state = load_acquire(word);
        if (phase_of(state) != ANSWERED) atomic_store(word, lane_state(call_of(state), 0, NO_CALL));
    }
    atomic_thread_fence(memory_order_release);
    FAULT("ask: withdrawn");
}

void client_ask(struct channel *channel, size_t n, const i64 *lanes) {
    i64 now = clock_now();
    for (size_t i = 0; i < n; i++) {
        struct lane *lane = &channel->lane[lanes[i]];
        store_relaxed(&lane->asked_at, now);
        store_release(&lane->state, lane_state(call_of(load_relaxed(&lane->state)) + 1, 0, ASKED));
        FAULT("ask: one lane");
    }
    count_up(&channel->seats->mine->added, n);
    atomic_thread_fence(memory_order_seq_cst);
    bell_ring(channel->seats->control);
}

/* Lanes are mostly answered in order, so sleeping on the last costs one waking. */
static struct lane *last_unanswered(struct channel *channel, size_t n, const i64 *lanes) {
    while (n--)
        if (phase_of(atomic_load(&channel->lane[lanes[n]].state)) != ANSWERED)
            return &channel->lane[lanes[n]];
    return NULL;
}

bool client_wait(struct channel *channel, size_t n, const i64 *lanes, i64 nanoseconds) {
    struct lane *first = &channel->lane[lanes[0]], *lane;
    i64 start = clock_now(), waited = 0;
    i64 awake = load_relaxed(&first->last_wait) < SHORT_WAIT ? SHORT_WAIT : 0;
    for (; (lane = last_unanswered(channel, n, lanes)); waited = clock_now() - start) {
        if (waited >= nanoseconds) break;
        if (waited < awake) {
            let_others_run();
            continue;
        }
        u32 armed = bell_arm(&lane->bell);
        if (phase_of(atomic_load(&lane->state)) != ANSWERED)
            futex_wait(&lane->bell, armed, nanoseconds - waited);
    }
    if (waited) store_relaxed(&first->last_wait, waited), seat_note_wait(channel->seats, waited);
    return !lane;
}
