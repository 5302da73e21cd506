#include "select/members.h"

#include <stdlib.h>

void members_free(struct members *members) {
    for (u32 group = 0; group < members->room; group++) free(members->groups[group].blocks);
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
    u32 room = (n + n / 8 + FAN_OUT - 1) / FAN_OUT;
    struct block *blocks = room ? realloc(group->blocks, room * sizeof *blocks) : NULL;
    if (room && !blocks) return false;
    if (!room) free(group->blocks);
    if (room > group->room) memset(blocks + group->room, 0, (room - group->room) * sizeof *blocks);
    group->blocks = blocks, group->room = room;
    mark(members, members->kept, number, 0);
    return true;
}

void members_put(struct members *members, u64 slot, struct member member) {
    u32 number = group_at(members, slot), place = members->seen->slots[slot].place;
    if (number >= members->room && !had_memory(members->seen, reserve_groups(members, number)))
        return;
    struct group *group = &members->groups[number];
    struct member old = {0};
    if (place) {
        old = member_in(group, place - 1);
        if (old.id == member.id && old.fits == member.fits &&
            !memcmp(&old.mass, &member.mass, sizeof old.mass))
            return;
    } else {
        if (group->n == group->room * FAN_OUT &&
            !had_memory(members->seen, resize(members, number, group->n + 1)))
            return;
        members->seen->slots[slot].place = place = ++group->n;
    }
    member_store(group, place - 1, member);
    tally(members, member.fits & ~old.fits, 1), tally(members, old.fits & ~member.fits, -1);
    mark(members, old.fits | member.fits, number, place - 1);
}

void members_drop(struct members *members, u64 slot) {
    struct seen *seen = members->seen;
    u32 place = seen->slots[slot].place;
    if (!place--) return;
    u32 number = group_at(members, slot);
    struct group *group = &members->groups[number];
    struct member gone = member_in(group, place), last = member_in(group, --group->n);
    member_store(group, place, last), member_store(group, group->n, (struct member){0});
    seen->slots[spot_of(seen, id_of(seen, last)).slot].place = place + 1;
    seen->slots[slot].place = 0;
    tally(members, gone.fits, -1);
    mark(members, gone.fits | last.fits, number, place), mark(members, last.fits, number, group->n);
    if (!group->n || group->n / FAN_OUT + 2 < group->room / 2) resize(members, number, group->n);
}

void members_reset_window(struct members *members, int window, bool to_all) {
    uint8_t bit = (uint8_t)(1 << window);
    bool any_has_it = members->with_window[window];
    odds_free(&members->odds[window]);
    members->kept &= (uint8_t)~bit, members->with_window[window] = 0;
    for (u32 number = 0; (to_all || any_has_it) && number < members->room; number++) {
        struct group *group = &members->groups[number];
        for (u32 place = 0; place < group->n; place++) member_set_fit(group, place, bit, to_all);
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
