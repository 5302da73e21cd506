/* Which of this process's threads have used a handle, and which of them have added rows.
 *
 * A wait asks, to learn whether anyone is left who could end it. Other processes see only a lock,
 * which says that some thread of this seat has added. Callers hold the GIL. */
#pragma once

#include "base/linux.h"
#include "base/seats.h"

enum { MAX_USERS = 64 }; /* beyond that many living threads, the newest takes another's place */

struct user {
    u32 thread;
    bool has_added;
};

struct users {
    struct user all[MAX_USERS];
    u32 latest; /* where the thread of the last call is */
};

void users_switch(struct users *users, u32 thread);
void users_mark_adder(struct users *users, const struct seats *seats);
void users_forget(struct users *users, const struct seats *seats);

static inline void users_note_call(struct users *users) {
    u32 thread = thread_id();
    if (users->all[users->latest].thread != thread) users_switch(users, thread);
}

/* After users_note_call, with a seat. */
static inline void users_note_add(struct users *users, const struct seats *seats) {
    if (!users->all[users->latest].has_added) users_mark_adder(users, seats);
}
