/* What the checks share. Each includes the core's own files, and a thread stands for a process. */
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#undef __x86_64__ /* for the fences that Arm has */
#undef atomic_signal_fence
#define atomic_signal_fence(order) ((void)0)
#define __builtin_prefetch(...) ((void)0)
#define __asm__(...) ((void)0)
#define static_assert _Static_assert
void *calloc(size_t n, size_t bytes), *realloc(void *old, size_t bytes);

#include "base/seats.h"

/* For test_orderings.py to put in the place of a compare_swap. */
#define relaxed_swap(word, old, new)                                                               \
    atomic_compare_exchange_strong_explicit(word, old, new, memory_order_relaxed,                  \
                                            memory_order_relaxed)

enum { HANDLES = 5 };
static struct control control;
static struct seat seat_table[HANDLES];
static struct seats seats[HANDLES];
static bool bell_has_rung;

/* The kernel's part: everybody lives, nobody sleeps, and the clock stands still. */
bool seat_recover(struct seats *seats, u32 number) { return false; }
bool token_is_alive(struct seats *seats, u64 token) { return true; }
bool seats_patrol(struct seats *seats, enum patrol whom) { return false; }
void bell_ring_armed(_Atomic u32 *bell) { bell_has_rung = true; }
i64 clock_now(void) { return 0; }

static void take_seats(void) {
    store_relaxed(&control.seats_used, HANDLES);
    for (u32 i = 0; i < HANDLES; i++)
        seats[i].control = &control, seats[i].all = seat_table, seats[i].mine = &seat_table[i],
        seats[i].number = i;
}

typedef void *process(void *seat_number);
#define PROCESS(name) static void *name(void *seat_number)
#define ME ((size_t)seat_number)

/* Runs two or three side by side, on the seats from 1 on, and waits for them. */
static inline void run(process *first, process *second, process *third) {
    pthread_t one, two, three;
    pthread_create(&one, NULL, first, (void *)1);
    pthread_create(&two, NULL, second, (void *)2);
    if (third) pthread_create(&three, NULL, third, (void *)3), pthread_join(three, NULL);
    pthread_join(one, NULL), pthread_join(two, NULL);
}

/* Each value is two equal words, so that a torn one shows. */
struct value {
    u64 words[2];
};
static inline void set_value(struct value *value, u64 tag) {
    value->words[0] = value->words[1] = tag;
}
static inline u64 tag_or_zero(const struct value *value) {
    u64 one = value->words[0], other = value->words[1];
    return one == other ? one : 0;
}
