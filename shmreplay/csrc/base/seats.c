#include "base/seats.h"

#include <errno.h>

#include "base/faults.h"
#include "base/linux.h"

void seats_open(struct seats *seats, char *base, int lock_fd, int probe_fd) {
    seats->control = (struct control *)(base + CONTROL_AT);
    seats->all = (struct seat *)(base + SEATS_AT);
    seats->lock_fd = lock_fd;
    seats->probe_fd = probe_fd;
    seat_disown(seats);
}

void seat_disown(struct seats *seats) {
    seats->mine = NULL;
    seats->number = SEATS;
    atomic_flag_clear(&seats->recovering);
}

/* With the seat's lock held. Dying here leaves the pid set, so the next holder starts over. */
static void vacate(struct seats *seats, u32 number) {
    struct seat *seat = &seats->all[number];
    if (!load_acquire(&seat->pid)) return;
    if (load_relaxed(&seat->keeper)) {
        if (seat != seats->mine) atomic_store(&seats->control->orphaned, 1);
        store_release(&seat->keeper, 0);
    }
    u64 slots = seats->mend ? seats->mend(seats, number) : 0;
    if (seat != seats->mine) count_up(&seat->recovered, slots);
    FAULT("vacate: mended");
    count_up(&seat->generation, 1);
    FAULT("vacate: generation raised");
    store_release(&seat->pid, 0);
}

bool seat_take(struct seats *seats) {
    /* This fails only while the name is being removed, and the memory works without a name. */
    byte_lock(seats->lock_fd, PRESENCE_BYTE, SHARED);
    for (u32 number = 0; number < SEATS; number++) {
        if (!byte_lock(seats->lock_fd, FIRST_SEAT_BYTE + number, EXCLUSIVE)) {
            if (errno == EAGAIN || errno == EACCES) continue;
            return false;
        }
        FAULT("seat: locked");
        u32 used = atomic_load(&seats->control->seats_used);
        while (used <= number && !compare_swap(&seats->control->seats_used, &used, number + 1)) {}
        vacate(seats, number);
        store_release(&seats->all[number].pid, process_id());
        FAULT("seat: taken");
        seats->mine = &seats->all[number];
        seats->number = number;
        return true;
    }
    errno = EUSERS;
    return false;
}

void seat_leave(struct seats *seats) {
    if (!seats->mine) return;
    vacate(seats, seats->number);
    FAULT("seat: vacated");
    byte_lock(seats->lock_fd, FIRST_SEAT_BYTE + seats->number, UNLOCKED);
    seat_disown(seats);
}

bool seat_is_alive(const struct seats *seats, u32 number) {
    return number == seats->number || byte_is_locked(seats->probe_fd, FIRST_SEAT_BYTE + number);
}

bool seats_have_keeper(const struct seats *seats, bool alive) {
    for (u32 number = 0, used = seats_used(seats); number < used; number++)
        if (load_acquire(&seats->all[number].keeper) && seat_is_alive(seats, number) == alive)
            return true;
    return false;
}

bool seat_recover(struct seats *seats, u32 number) {
    if (number == seats->number || atomic_flag_test_and_set(&seats->recovering)) return false;
    bool vacant = byte_lock(seats->lock_fd, FIRST_SEAT_BYTE + number, EXCLUSIVE);
    if (vacant) {
        FAULT("recover: locked");
        vacate(seats, number);
        byte_lock(seats->lock_fd, FIRST_SEAT_BYTE + number, UNLOCKED);
    }
    atomic_flag_clear(&seats->recovering);
    if (vacant) bell_ring(seats->control);
    return vacant;
}

/* Those who died between jobs left nothing that is in anyone's way. */
bool seats_patrol(struct seats *seats, enum patrol whom) {
    u32 questions = whom == AND_SOME_MORE ? 32 : 0, used = seats_used(seats);
    u32 number = questions ? load_relaxed(&seats->next_to_ask) : 0;
    bool found = false;
    for (u32 left = used; left--; number++) {
        if (number >= used) number = 0;
        struct seat *seat = &seats->all[number];
        if (!load_relaxed(&seat->pid)) continue;
        u32 busy = load_relaxed(&seat->busy);
        if (whom == EVERYONE || busy % DEFERRING || load_relaxed(&seat->held)) {
            found |= seat_recover(seats, number);
        } else if (busy && questions) {
            questions--;
            store_relaxed(&seats->next_to_ask, number + 1);
            found |= seat_recover(seats, number);
        }
    }
    return found;
}

/* False only once the token's owner has gone and all its work has been finished or undone. */
bool token_is_alive(struct seats *seats, u64 token) {
    u32 number = token_seat(token);
    if (number >= SEATS) return false;
    u32 generation = load_acquire(&seats->all[number].generation);
    return same_stay(token, token_of(number, generation, 0)) && !seat_recover(seats, number);
}

u32 bell_arm(_Atomic u32 *bell) { return atomic_fetch_or(bell, 1) | 1; }

void bell_ring_armed(_Atomic u32 *bell) {
    u32 armed = load_relaxed(bell) | 1;
    if (!compare_swap(bell, &armed, armed + 1)) return;
    FAULT("bell: disarmed");
    futex_wake_all(bell);
}
