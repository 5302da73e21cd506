#include "read/future.h"

#include <math.h>

#include "base/random.h"
#include "read/links.h"
#include "read/walk.h"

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
    bool needs_end = plan->future == UNIFORM || plan->future == FINAL;
    for (size_t i = 0; i < n; i++) prefetch_to_read(&episodes->places[walks[i].slot]);
    for (size_t i = 0; i < n; i++) prefetch_to_read(episode_at(episodes, walks[i].slot));
    for (size_t i = 0; i < n; i++) {
        if (!walks[i].ok) continue;
        const struct episode *episode = episode_at(episodes, walks[i].slot);
        u32 at = step_of(walks[i].path[plan->stack])->index - episode->first_index;
        if (at < episode->count) prefetch_to_read(&episode->offsets[at]);
    }
    for (size_t i = 0; i < n; i++) {
        partners[i].ok = false;
        if (!walks[i].ok) continue;
        u32 index = step_of(walks[i].path[plan->stack])->index;
        const struct episode *episode =
            episode_of(episodes, ring, floor, walks[i].id, index, needs_end);
        if (!(walks[i].ok = episode && (episode->ended || !needs_end))) continue;
        u32 at = index - episode->first_index, left = episode->count - at;
        u64 later =
            gaps ? (u64)gaps[walks[i].position] : (walks[i].gap = draw_gap(plan, left, random)) - 1;
        if (!(partners[i].ok = later < left)) continue;
        partners[i].at_id = episode->first_id + episode->offsets[at + later];
        prefetch_row(ring, partners[i].at_slot = slot_of(ring, partners[i].at_id));
    }
    for (size_t i = 0; i < n; i++) {
        struct walk *partner = &partners[i];
        partner->position = walks[i].position;
        partner->ok = partner->ok && walk_start(ring, plan, floor, partner->at_slot, partner) &&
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
