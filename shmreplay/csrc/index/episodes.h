/* A learner's private list of each episode's steps, so that a far one is found without a walk.
 *
 * An episode is listed when it is first drawn, and extended when it is drawn again, so each link is
 * followed about once. Ids and links never change, so a list cannot become wrong; its rows may go.
 * Lists are never freed one by one: when their memory is used up, all of them are forgotten. */
#pragma once

#include "walk/window.h"

struct episode {
    i64 first_id;
    u32 first_index; /* of the earliest step that was still stored */
    u32 count, room;
    u32 ended;
    u32 offsets[]; /* each step's id, less first_id */
};

struct episodes {
    u32 *places; /* for each slot: where in `memory` its row's episode may be, or 0 */
    u64 *memory;
    size_t used, size; /* in words */
};

struct episodes *episodes_new(const struct ring *ring); /* or NULL; see episodes_free */
void episodes_free(struct episodes *episodes);

static inline struct episode *episode_at(const struct episodes *episodes, u64 slot) {
    return (struct episode *)(episodes->memory + episodes->places[slot]);
}

/* The episode of this step, as far as it is stored, until the next call. NULL if the step has gone.
 * Unless `wants_end`, an episode whose writer has died may not be marked as ended. */
const struct episode *episode_of(struct episodes *episodes, struct ring *ring, i64 floor, i64 id,
                                 u32 index, bool wants_end);

/* Starts each partner: `gaps` steps on, or if that is NULL as far as the plan's future says. */
void start_partners(struct episodes *episodes, struct ring *ring, const struct plan *plan,
                    i64 floor, const i64 *gaps, u64 *random, size_t n, struct walk *walks,
                    struct walk *partners);
/* For a plan with a future. Returns the rows visited. */
size_t walk_futures(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                    struct walk *partners);
