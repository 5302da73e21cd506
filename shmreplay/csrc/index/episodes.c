#include "index/episodes.h"

#include <math.h>

#include "base/random.h"
#include "walk/walk.h"

enum { HEAD_WORDS = sizeof(struct episode) / sizeof(u64) };

static size_t words_for(size_t steps) { return HEAD_WORDS + (steps + 1) / 2; }

/* Place 0 is an episode of no steps. Pages cost nothing until they are used. */
struct episodes *episodes_new(const struct ring *ring) {
    size_t size = 5 * words_for(ring->capacity) + 64;
    struct episodes *episodes = calloc(1, sizeof *episodes);
    if (!episodes) return NULL;
    episodes->size = size < UINT32_MAX ? size : UINT32_MAX;
    episodes->used = HEAD_WORDS;
    episodes->places = calloc(ring->capacity, sizeof(u32));
    episodes->memory = calloc(episodes->size, sizeof(u64));
    if (episodes->places && episodes->memory) return episodes;
    episodes_free(episodes);
    return NULL;
}

void episodes_free(struct episodes *episodes) {
    free(episodes->places);
    free(episodes->memory);
    free(episodes);
}

static void forget(struct episodes *episodes, const struct ring *ring) {
    memset(episodes->places, 0, ring->capacity * sizeof(u32));
    episodes->used = HEAD_WORDS;
}

static struct episode *listed(const struct episodes *episodes, const struct ring *ring, i64 id,
                              u32 index) {
    struct episode *episode = episode_at(episodes, slot_of(ring, id));
    u32 at = index - episode->first_index;
    return at < episode->count && episode->first_id + episode->offsets[at] == id ? episode : NULL;
}

static u32 *place_of(const struct episodes *episodes, const struct ring *ring,
                     const struct episode *episode, u32 at) {
    return &episodes->places[slot_of(ring, episode->first_id + episode->offsets[at])];
}

static void point_at_last(struct episodes *episodes, const struct ring *ring,
                          const struct episode *episode) {
    *place_of(episodes, ring, episode, episode->count - 1) =
        (u32)((const u64 *)episode - episodes->memory);
}

/* The slots of its evicted steps may lead to other lists by now, and must go on doing so. */
static struct episode *moved(struct episodes *episodes, const struct ring *ring,
                             const struct episode *episode, size_t start) {
    for (u32 at = 0; at < episode->count; at++) {
        u32 *place = place_of(episodes, ring, episode, at);
        if (episodes->memory + *place == (const u64 *)episode) *place = (u32)start;
    }
    return memcpy(episodes->memory + start, episode, words_for(episode->count) * sizeof(u64));
}

/* The last list grows where it is, and any other moves to the end. NULL if memory is used up. */
static struct episode *with_room(struct episodes *episodes, const struct ring *ring,
                                 struct episode *episode) {
    if (episode->count < episode->room) return episode;
    size_t start = (size_t)((u64 *)episode - episodes->memory);
    bool is_last = start + words_for(episode->room) == episodes->used;
    size_t room = is_last ? (size_t)episode->room + 1 : 2 * (size_t)episode->room;
    if (!is_last) start = episodes->used;
    if (room > UINT32_MAX || start + words_for(room) > episodes->size) return NULL;
    if (!is_last) episode = moved(episodes, ring, episode, start);
    episode->room = (u32)room;
    episodes->used = start + words_for(room);
    return episode;
}

/* The head of this step, if it is stored. The caller validates what it reads with row_still_is. */
static const struct step *stored_step(const struct ring *ring, i64 floor, i64 id, u32 index) {
    u64 slot = slot_of(ring, id), stamp;
    const struct step *step = (const struct step *)row_at(ring, slot);
    return id >= 0 && ring_id_at(ring, slot, floor, &stamp) == id && stamp & COUNTED &&
                   step->index == index
               ? step
               : NULL;
}

/* Adds the steps that have come since. NULL if memory is used up. */
static struct episode *extend(struct episodes *episodes, struct ring *ring, i64 floor,
                              struct episode *episode, bool wants_end) {
    i64 id = episode->first_id + episode->offsets[episode->count - 1];
    const struct step *step =
        stored_step(ring, floor, id, episode->first_index + episode->count - 1);
    while (step) {
        bool open = !step->terminated && !step->truncated && load_acquire(&step->next) < 0;
        i64 next = open && !wants_end
                       ? OPEN
                       : successor(ring, step, &(u64){0}); /* which may ask the kernel */
        if (!row_still_is(&step->row, id)) break;
        episode->ended = next == ENDED;
        if (next <= id ||
            !(step = stored_step(ring, floor, next, episode->first_index + episode->count)))
            break;
        if (next - episode->first_id > UINT32_MAX ||
            !(episode = with_room(episodes, ring, episode)))
            return NULL;
        episode->offsets[episode->count++] = (u32)((id = next) - episode->first_id);
        point_at_last(episodes, ring, episode);
    }
    return episode;
}

/* Walks back to a step that is listed, or else starts a list at the earliest that is stored. */
static struct episode *find_or_start(struct episodes *episodes, const struct ring *ring, i64 floor,
                                     i64 id, u32 index) {
    for (const struct step *step = stored_step(ring, floor, id, index); step && index;) {
        i64 previous = load_relaxed(&step->previous);
        if (!row_still_is(&step->row, id) || previous >= id ||
            !(step = stored_step(ring, floor, previous, index - 1)))
            break;
        struct episode *episode = listed(episodes, ring, id = previous, --index);
        if (episode) return episode;
    }
    if (episodes->used + words_for(1) > episodes->size) return NULL;
    struct episode *episode = (struct episode *)(episodes->memory + episodes->used);
    *episode = (struct episode){.first_id = id, .first_index = index, .count = 1, .room = 1};
    episode->offsets[0] = 0;
    episodes->used += words_for(1);
    point_at_last(episodes, ring, episode);
    return episode;
}

const struct episode *episode_of(struct episodes *episodes, struct ring *ring, i64 floor, i64 id,
                                 u32 index, bool wants_end) {
    struct episode *episode = listed(episodes, ring, id, index);
    if (episode && episode->ended) return episode;
    for (int tries = 0; tries < 2; tries++) {
        if (!episode) episode = find_or_start(episodes, ring, floor, id, index);
        if (episode && extend(episodes, ring, floor, episode, wants_end))
            return listed(episodes, ring, id, index);
        forget(episodes, ring);
        episode = NULL;
    }
    return NULL;
}

/* Finding a later step of a window's episode */

/* From 1 to `most`. */
static u32 draw_gap(const struct plan *plan, u32 most, u64 *random) {
    if (plan->future == FINAL) return most;
    if (plan->future == UNIFORM) return 1 + (u32)random_below(random, most);
    double rate = log(plan->decay),
           passed = log1p(random_fraction(random) * expm1(rate * most)) / rate;
    return passed < most ? 1 + (u32)passed : most;
}

/* In rounds, so that the cache misses of each overlap. */
void start_partners(struct episodes *episodes, struct ring *ring, const struct plan *plan,
                    i64 floor, const i64 *gaps, u64 *random, size_t n, struct walk *walks,
                    struct walk *partners) {
    for (size_t i = 0; i < n; i++) prefetch_to_read(&episodes->places[walks[i].slot]);
    for (size_t i = 0; i < n; i++) prefetch_to_read(episode_at(episodes, walks[i].slot));
    for (size_t i = 0; i < n; i++) {
        if (!walks[i].ok) continue;
        const struct episode *episode = episode_at(episodes, walks[i].slot);
        u32 at = step_of(walks[i].path[plan->stack + plan->burn_in])->index - episode->first_index;
        if (at < episode->count) prefetch_to_read(&episode->offsets[at]);
    }
    for (size_t i = 0; i < n; i++) {
        partners[i].ok = false;
        if (!walks[i].ok) continue;
        u32 index = step_of(walks[i].path[plan->stack + plan->burn_in])->index;
        const struct episode *episode =
            episode_of(episodes, ring, floor, walks[i].id, index, needs_end(plan));
        if (!walk_meets(&walks[i], episode ? NO_OBSTACLE : GONE)) continue;
        u32 at = index - episode->first_index, left = episode->count - at;
        if (needs_end(plan) && !walk_meets(&walks[i], judge_steps(plan, left, episode->ended)))
            continue;
        u64 later =
            gaps ? (u64)gaps[walks[i].position] : (walks[i].gap = draw_gap(plan, left, random)) - 1;
        if (!(partners[i].ok = later < left)) continue;
        partners[i].at_id = episode->first_id + episode->offsets[at + later];
        prefetch_row(ring, partners[i].at_slot = slot_of(ring, partners[i].at_id));
    }
    const struct plan alone = {.stack = plan->stack, .steps = 1, .stride = 1};
    for (size_t i = 0; i < n; i++) {
        struct walk *partner = &partners[i];
        partner->position = walks[i].position;
        partner->ok = partner->ok && walk_start(ring, &alone, floor, partner->at_slot, partner) &&
                      partner->id == partner->at_id;
    }
}

/* Only the stack that ends with a future step is read, so its path's first row is not fetched. */
size_t walk_futures(struct ring *ring, const struct plan *plan, i64 floor, size_t n,
                    struct walk *partners) {
    struct plan rest = {.stack = plan->stack - 1, .steps = 1, .stride = 1};
    for (size_t i = 0; i < n; i++) partners[i].path++;
    size_t visits = rest.stack ? walk_windows(ring, &rest, floor, n, partners) : 0;
    for (size_t i = 0; i < n; i++) {
        partners[i].path--;
        if (partners[i].ok) partners[i].path[0] = partners[i].path[1];
    }
    return visits;
}
