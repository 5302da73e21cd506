#include "base/users.h"

static u32 place_for(const struct users *users, u32 thread) {
    for (u32 at = 0; at < MAX_USERS; at++)
        if (users->all[at].thread == thread) return at;
    for (u32 at = 0; at < MAX_USERS; at++)
        if (!thread_is_alive(users->all[at].thread)) return at;
    return (users->latest + 1) % MAX_USERS;
}

void users_switch(struct users *users, u32 thread) {
    struct user *user = &users->all[users->latest = place_for(users, thread)];
    if (user->thread != thread) *user = (struct user){.thread = thread};
}

void users_mark_adder(struct users *users, const struct seats *seats) {
    users->all[users->latest].has_added = true;
    byte_lock(seats->lock_fd, FIRST_ADDER_BYTE + seats->number, SHARED);
}

void users_forget(struct users *users, const struct seats *seats) {
    *users = (struct users){0};
    if (seats->mine) byte_lock(seats->lock_fd, FIRST_ADDER_BYTE + seats->number, UNLOCKED);
}
