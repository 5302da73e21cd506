/* Who is attached, who is alive, and how sleepers are woken.
 *
 * A handle owns a seat by holding the lock on that seat's byte. Nobody ever cleans up after a seat
 * without holding its lock, so recovery has no rivals and cannot hurt a stopped process. */
#pragma once

#include "base/layout.h"

/* One handle's private view of the seat table. */
struct seats {
    struct control *control;
    struct seat *all;
    struct seat *mine; /* NULL until taken, and again in a forked child */
    u32 number;
    int lock_fd;  /* never mapped, and replaced in a forked child, so its locks die with us */
    int probe_fd; /* holds no locks, so it sees every lock, ours too */
    atomic_flag recovering;  /* our threads share lock_fd, which cannot keep them apart */
    _Atomic u32 next_to_ask; /* of the seats with deferring writers */
    /* Undoes what a seat's owner left unfinished; may be repeated. Returns the slots taken back. */
    u64 (*mend)(struct seats *seats, u32 number);
};

void seats_open(struct seats *seats, char *base, int lock_fd, int probe_fd);
bool seat_take(struct seats *seats); /* false, with errno, if none is free; see seat_leave */
void seat_leave(struct seats *seats);
void seat_disown(struct seats *seats); /* in a forked child: the seat is the parent's */

bool seat_is_alive(const struct seats *seats, u32 number);
bool seats_have_keeper(const struct seats *seats, bool alive); /* or dead, and not recovered */
bool seat_recover(struct seats *seats, u32 number);            /* false if someone has the seat */
/* Recovers the dead among these seats. Each question to the kernel takes a microsecond or more. */
enum patrol {
    MID_CALL,      /* they hold slots, or the length is wrong without them */
    AND_SOME_MORE, /* also a few of those with deferring writers, in turn */
    EVERYONE,
};
bool seats_patrol(struct seats *seats, enum patrol whom); /* whether it found any */
bool token_is_alive(struct seats *seats, u64 token);

static inline u32 seats_used(const struct seats *seats) {
    u32 used = load_acquire(&seats->control->seats_used);
    return used < SEATS ? used : SEATS;
}

static inline void seat_note_wait(struct seats *seats, i64 nanoseconds) {
    atomic_fetch_add(&seats->mine->waited, (u32)((nanoseconds + 500) / 1000));
}

/* A sleeper arms the bell, looks at its condition, and only then sleeps. A waker does not fence
 * before it looks at the bell, and may die, so a sleep is short and the sleeper looks again. */
u32 bell_arm(_Atomic u32 *bell);
void bell_ring_armed(_Atomic u32 *bell);
static inline void bell_ring_at(_Atomic u32 *bell) {
    if (load_relaxed(bell) & 1) bell_ring_armed(bell);
}
static inline void bell_ring(struct control *control) { bell_ring_at(&control->bell); }
