/* A server confirms only whole inputs, each call gets its own answer, and no sleeper is forgotten.
 */
#include "world.h"

#include "channel/client.c"
#include "channel/server.c"

u32 bell_arm(_Atomic u32 *bell) { return atomic_fetch_or(bell, 1) | 1; } /* as base/seats.c */
void futex_wait(_Atomic u32 *word, u32 expected, i64 nanoseconds) {}
void let_others_run(void) {}

static _Atomic i64 client = 1, servers[HANDLES], next_lane;
static struct desk desks[HANDLES];
static struct lane lane;
static struct channel channels[HANDLES];
static struct server notes[HANDLES];
static struct value input, answers[HANDLES];
static const i64 LANES[] = {0};

static void open_channels(void) {
    take_seats();
    for (int i = 0; i < HANDLES; i++) {
        struct channel *channel = &channels[i];
        channel->seats = &seats[i], channel->lanes = 1, channel->desks = HANDLES;
        channel->clients = &client, channel->servers = servers, channel->next_lane = &next_lane;
        channel->desk = desks, channel->lane = &lane, notes[i].desk = i;
    }
}

/* These three are as in python/py_channel.c. A call's input is its number. */
static void ask(struct channel *channel, u64 call) {
    client_withdraw(channel, 1, LANES);
    set_value(&input, call);
    client_ask(channel, 1, LANES);
}

static void collect(struct channel *channel, u64 call) {
    if (client_wait(channel, 1, LANES, 0))
        assert(tag_or_zero(&answers[desk_of(channel, load_acquire(&lane.state))]) == 100 + call);
}

static i64 taken[HANDLES], calls[HANDLES];

static bool take(size_t seat) {
    struct batch batch = {1, &taken[seat], &calls[seat]};
    server_take(&channels[seat], &notes[seat], &batch, 0, 0);
    return batch.n;
}

PROCESS(answerer) {
    struct batch batch = {1, &taken[ME], &calls[ME]};
    u64 tag = tag_or_zero(&input);
    if (!server_confirm(&channels[ME], &batch)) return NULL;
    assert(tag == calls[ME]);
    set_value(&answers[ME], 100 + tag);
    server_answer(&channels[ME], &notes[ME], &batch);
    return NULL;
}

PROCESS(server) { return take(ME) ? answerer(seat_number) : NULL; }

PROCESS(impatient_client) {
    collect(&channels[ME], 1), ask(&channels[ME], 2), collect(&channels[ME], 2);
    return NULL;
}

void asking_again(void) {
    open_channels();
    ask(channels, 1);
    run(impatient_client, server, NULL);
}

void taking_over(void) {
    open_channels();
    ask(channels, 1), take(2), server_offer(channels, &notes[2]);
    assert(take(3));
    run(impatient_client, answerer, answerer);
}

/* The client goes to sleep after the server has looked at its bell, or the other way round. */
static bool has_slept;

PROCESS(sleeping_client) {
    bell_arm(&lane.bell);
    has_slept = !client_wait(&channels[ME], 1, LANES, 0);
    return NULL;
}

PROCESS(sleeping_server) {
    bell_arm(&control.bell);
    has_slept = !take(ME);
    return NULL;
}

PROCESS(asker) { return ask(&channels[ME], 1), NULL; }

void waking_the_client(void) {
    open_channels();
    ask(channels, 1);
    run(sleeping_client, server, NULL);
    assert(!has_slept || bell_has_rung);
}

void waking_the_server(void) {
    open_channels();
    run(asker, sleeping_server, NULL);
    assert(!has_slept || bell_has_rung);
}
