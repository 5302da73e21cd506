/* The steps that a selection has chosen, group by group. */
#pragma once

#include "select/odds.h"
#include "select/seen.h"

enum { KEPT_WINDOWS = 8 }; /* as many as `fits` has bits */

struct members {
    struct seen *seen;
    const u32 *group_of; /* for each slot; or NULL, and then all are in group 0 */
    struct group *groups;
    u32 room;
    struct odds odds[KEPT_WINDOWS];
    uint8_t kept;                  /* the bits of the odds that are kept */
    i64 with_window[KEPT_WINDOWS]; /* how many members have each */
};

static inline u32 group_at(const struct members *members, u64 slot) {
    return members->group_of ? members->group_of[slot] : 0;
}

static inline bool member_at(const struct members *members, u64 slot, struct member *member) {
    u32 place = members->seen->slots[slot].place;
    if (place) *member = member_in(&members->groups[group_at(members, slot)], place - 1);
    return place;
}

static inline void prefetch_block(const struct block *block) {
    for (size_t at = 0; at < sizeof *block; at += 64) prefetch_to_read((const char *)block + at);
}

static inline void prefetch_member(const struct members *members, u64 slot) {
    u32 place = members->seen->slots[slot].place;
    if (place) prefetch_block(&members->groups[group_at(members, slot)].blocks[--place / FAN_OUT]);
}

static inline i64 id_of(const struct seen *seen, struct member member) {
    return seen->end - (u32)((u32)seen->end - member.id);
}

static inline void members_set_fit(struct members *members, u64 slot, uint8_t bit, bool fits) {
    u32 place = members->seen->slots[slot].place, number = group_at(members, slot);
    if (!place-- || !(member_in(&members->groups[number], place).fits & bit) != fits) return;
    member_set_fit(&members->groups[number], place, bit, fits);
    members->with_window[__builtin_ctz(bit)] += fits ? 1 : -1;
    if (members->kept & bit)
        odds_mark(&members->odds[__builtin_ctz(bit)], members->groups, number, place);
}

void members_free(struct members *members);
void members_put(struct members *members, u64 slot, struct member member); /* new or changed */
void members_drop(struct members *members, u64 slot);                      /* if it is one */
/* Takes a window's bit from every member; or with `to_all` gives it. */
void members_reset_window(struct members *members, int window, bool to_all);
/* Summed, and kept from now on. NULL for want of memory. */
struct odds *members_odds(struct members *members, int window);
