#include "select/members.h"

#include <stdlib.h>

void members_free(struct members *members) {
    for (u32 group = 0; group < members->room; group++) free(members->groups[group].members);
    free(members->groups);
    members->groups = NULL, members->room = members->kept = 0;
    for (int window = 0; window < KEPT_WINDOWS; window++)
        odds_free(&members->odds[window]), members->with_window[window] = 0;
}

static inline void mark(struct members *members, u32 bits, u32 group, u32 place) {
    for (bits &= members->kept; bits; bits &= bits - 1)
        odds_mark(&members->odds[__builtin_ctz(bits)], members->groups, group, place);
}

static inline void tally(struct members *members, u32 bits, int change) {
    for (; bits; bits &= bits - 1) members->with_window[__builtin_ctz(bits)] += change;
}

static bool reserve_groups(struct members *members, u32 group) {
    u32 room = group + group / 4 + 1;
    for (u32 bits = members->kept; bits; bits &= bits - 1)
        if (!odds_reserve(&members->odds[__builtin_ctz(bits)], room)) return false;
    struct group *groups = realloc(members->groups, room * sizeof *groups);
    if (!groups) return false;
    memset(groups + members->room, 0, (room - members->room) * sizeof *groups);
    members->groups = groups, members->room = room;
    return true;
}

/* With little to spare, since there may be a group for every episode. */
static bool resize(struct members *members, u32 number, u32 n) {
    struct group *group = &members->groups[number];
    u32 room = n < 4 ? n : n + n / 8 + FAN_OUT;
    struct member *resized = room ? realloc(group->members, room * sizeof *resized) : NULL;
    if (room && !resized) return false;
    if (!room) free(group->members);
    group->members = resized, group->room = room;
    mark(members, members->kept, number, 0);
    return true;
}

void members_put(struct members *members, u64 slot, struct member member) {
    u32 number = group_at(members, slot), *place = &members->seen->slots[slot].place;
    if (number >= members->room && !had_memory(members->seen, reserve_groups(members, number)))
        return;
    struct group *group = &members->groups[number];
    uint8_t before = 0;
    if (*place) {
        if (!memcmp(&group->members[*place - 1], &member, sizeof member)) return;
        before = group->members[*place - 1].fits;
    } else {
        if (group->n == group->room &&
            !had_memory(members->seen, resize(members, number, group->n + 1)))
            return;
        *place = ++group->n;
    }
    group->members[*place - 1] = member;
    tally(members, member.fits & ~before, 1), tally(members, before & ~member.fits, -1);
    mark(members, before | member.fits, number, *place - 1);
}

void members_drop(struct members *members, u64 slot) {
    struct seen *seen = members->seen;
    u32 place = seen->slots[slot].place;
    if (!place--) return;
    u32 number = group_at(members, slot);
    struct group *group = &members->groups[number];
    struct member gone = group->members[place], last = group->members[--group->n];
    group->members[place] = last;
    seen->slots[spot_of(seen, id_of(seen, last)).slot].place = place + 1;
    seen->slots[slot].place = 0;
    tally(members, gone.fits, -1);
    mark(members, gone.fits | last.fits, number, place), mark(members, last.fits, number, group->n);
    if (!group->n || group->n + 2 * FAN_OUT < group->room / 2) resize(members, number, group->n);
}

void members_reset_window(struct members *members, int window, bool to_all) {
    uint8_t bit = (uint8_t)(1 << window);
    odds_free(&members->odds[window]);
    members->kept &= (uint8_t)~bit, members->with_window[window] = 0;
    for (u32 number = 0; number < members->room; number++) {
        struct group *group = &members->groups[number];
        for (u32 i = 0; i < group->n; i++)
            group->members[i].fits = (uint8_t)((group->members[i].fits & ~bit) | to_all * bit);
        members->with_window[window] += to_all * group->n;
    }
}

struct odds *members_odds(struct members *members, int window) {
    struct odds *odds = &members->odds[window];
    if (!(members->kept & odds->bit)) {
        if (!had_memory(members->seen, odds_reserve(odds, members->room))) return NULL;
        members->kept |= odds->bit;
        for (u32 group = 0; group < members->room; group++) mark(members, odds->bit, group, 0);
    }
    return had_memory(members->seen, odds_sum(odds, members->groups)) ? odds : NULL;
}
