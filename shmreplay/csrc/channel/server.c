#include "channel/server.h"

#include "base/faults.h"
#include "base/linux.h"

enum {
    LEAST_PATIENCE = 50 * MILLISECOND,
    FIRST_PATIENCE = 1000 * MILLISECOND, /* a policy's first call is often slow */
    ASK_AFTER = 5 * MILLISECOND,         /* whether another server lives */
    PATROL_EVERY = 100 * MILLISECOND,
};

/* One pass over the lanes. */
struct survey {
    size_t open; /* calls that we may take; the first of them are in the batch */
    i64 earliest;
    bool some_are_away, some_are_with_others;
    u64 judged, lapsed; /* a bit for each desk */
};

static bool is_living(struct channel *channel, i64 owner) {
    return owner > 0 && token_is_alive(channel->seats, (u64)owner);
}

/* Whether the batch at another desk is ours to take over. */
static bool has_lapsed(struct channel *channel, struct server *server, u32 desk, i64 now) {
    u64 round = load_acquire(&channel->desk[desk].round);
    if (server->seen[desk].round != round || !server->seen[desk].since)
        server->seen[desk].round = round, server->seen[desk].since = now;
    i64 elapsed = now - server->seen[desk].since;
    return elapsed >= load_relaxed(&channel->desk[desk].patience) ||
           (elapsed >= ASK_AFTER && !is_living(channel, load_relaxed(&channel->servers[desk])));
}

static bool is_open(struct channel *channel, struct server *server, struct survey *survey,
                    u64 state, i64 now) {
    u32 desk = desk_of(channel, state);
    if (phase_of(state) != TAKEN) return phase_of(state) == ASKED;
    if (desk == server->desk) return true;
    if (!(survey->judged >> desk & 1))
        survey->lapsed |= (u64)has_lapsed(channel, server, desk, now) << desk;
    survey->judged |= 1ull << desk;
    return survey->lapsed >> desk & 1;
}

/* From where the last batch ended, so that every lane has its turn. `calls` get whole states. */
static struct survey look(struct channel *channel, struct server *server, struct batch *batch,
                          i64 now) {
    struct survey survey = {.earliest = now};
    u32 at = (u32)((u64)load_relaxed(channel->next_lane) % channel->lanes);
    for (u32 left = channel->lanes; left-- && survey.open < batch->n; at++) {
        if (at == channel->lanes) at = 0;
        if (load_relaxed(&channel->clients[at]) <= 0) continue;
        u64 state = atomic_load(&channel->lane[at].state);
        if (is_open(channel, server, &survey, state, now)) {
            i64 asked_at = load_relaxed(&channel->lane[at].asked_at);
            /* Far in our future, it is by another time namespace's clock. */
            if (asked_at > now + FIRST_PATIENCE || asked_at < 0) asked_at = 0;
            survey.earliest = asked_at < survey.earliest ? asked_at : survey.earliest;
            batch->lanes[survey.open] = at, batch->calls[survey.open++] = (i64)state;
        } else if (phase_of(state) == TAKEN) {
            survey.some_are_with_others = true;
        } else {
            survey.some_are_away = true;
        }
    }
    return survey;
}

/* Or every batch would wait for them in vain. */
static void free_lanes_of_the_dead(struct channel *channel) {
    i64 living = 0;
    for (u32 at = 0; at < channel->lanes; at++) {
        i64 owner = load_relaxed(&channel->clients[at]);
        enum phase phase = phase_of(load_relaxed(&channel->lane[at].state));
        if (owner <= 0 || phase == ASKED || phase == TAKEN || same_stay((u64)owner, (u64)living))
            continue;
        if (is_living(channel, owner)) living = owner;
        else compare_swap(&channel->clients[at], &owner, 0);
    }
}

/* Of those that `look` listed, it keeps the ones that no rival has changed since. */
static size_t claim(struct channel *channel, struct server *server, struct batch *batch, size_t n) {
    struct desk *desk = &channel->desk[server->desk];
    i64 patience = server->usual_time ? LEAST_PATIENCE + 4 * server->usual_time : FIRST_PATIENCE;
    store_relaxed(&desk->patience, patience);
    count_up(&desk->round, 1);
    store_relaxed(channel->next_lane, batch->lanes[n - 1] + 1);
    size_t kept = 0;
    for (size_t i = 0; i < n; i++) {
        u64 state = (u64)batch->calls[i], call = call_of(state);
        u64 ours = lane_state(call, (u64)server->desk, TAKEN);
        if (!compare_swap(&channel->lane[batch->lanes[i]].state, &state, ours)) continue;
        FAULT("serve: one lane taken");
        count_up(&channel->seats->mine->recovered, phase_of(state) == TAKEN);
        batch->lanes[kept] = batch->lanes[i], batch->calls[kept++] = (i64)call;
    }
    return kept;
}

void server_take(struct channel *channel, struct server *server, struct batch *batch, i64 gathering,
                 i64 nanoseconds) {
    struct control *control = channel->seats->control;
    i64 start = clock_now(), now = start, awake = server->last_wait < SHORT_WAIT ? SHORT_WAIT : 0;
    size_t taken = 0;
    for (u32 armed = 0; !taken && !load_relaxed(&control->shut_down); now = clock_now()) {
        struct survey survey = look(channel, server, batch, now);
        i64 left = start + nanoseconds - now, until_due = survey.earliest + gathering - now;
        bool is_ready = survey.open == batch->n || !survey.some_are_away;
        if (survey.open && (is_ready || until_due <= 0)) {
            if (!is_ready && now - server->patrolled_at > PATROL_EVERY)
                server->patrolled_at = now, free_lanes_of_the_dead(channel);
            taken = claim(channel, server, batch, survey.open);
        } else if (left <= 0) {
            if (survey.open) free_lanes_of_the_dead(channel);
            break;
        } else if (now - start < awake) {
            let_others_run();
        } else if (!armed) {
            armed = bell_arm(&control->bell); /* and then it looks once more */
        } else {
            if (survey.open && until_due < left) left = until_due;
            if (survey.some_are_with_others && left > ASK_AFTER) left = ASK_AFTER;
            futex_wait(&control->bell, armed, left);
            armed = 0;
        }
    }
    server->last_wait = now - start, server->took_at = now;
    seat_note_wait(channel->seats, now - start);
    batch->n = taken;
}

static bool is_unanswered(u64 state, i64 call) {
    return call_of(state) == (u64)call && phase_of(state) == TAKEN;
}

bool server_confirm(struct channel *channel, const struct batch *batch) {
    FAULT("serve: inputs read");
    atomic_thread_fence(memory_order_acquire);
    for (size_t i = 0; i < batch->n; i++)
        if (!is_unanswered(load_relaxed(&channel->lane[batch->lanes[i]].state), batch->calls[i]))
            return false;
    return true;
}

void server_answer(struct channel *channel, struct server *server, const struct batch *batch) {
    FAULT("serve: answers written");
    size_t answered = 0;
    for (size_t i = 0; i < batch->n; i++) {
        _Atomic u64 *word = &channel->lane[batch->lanes[i]].state;
        u64 state = load_relaxed(word),
            ours = lane_state((u64)batch->calls[i], (u64)server->desk, ANSWERED);
        while (is_unanswered(state, batch->calls[i]) && !compare_swap(word, &state, ours)) {}
        answered += is_unanswered(state, batch->calls[i]);
        FAULT("serve: one lane answered");
    }
    /* Only now, since a client that wakes may take our core. */
    fence_after_locked_instruction();
    for (size_t i = 0; i < batch->n; i++) bell_ring_at(&channel->lane[batch->lanes[i]].bell);
    count_up(&channel->seats->mine->sampled, answered);
    /* It rises slowly, so that standing still once does not make others patient for long. */
    i64 time = clock_now() - server->took_at, most = 2 * server->usual_time + LEAST_PATIENCE;
    server->usual_time = 1 + (3 * server->usual_time + (time < most ? time : most)) / 4;
}

void server_offer(struct channel *channel, const struct server *server) {
    atomic_store(&channel->desk[server->desk].patience, 0);
    bell_ring(channel->seats->control);
}
