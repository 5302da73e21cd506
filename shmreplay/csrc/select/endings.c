#include "select/endings.h"

#include <math.h>

#include "base/linux.h"
#include "walk/walk.h"

enum { BETWEEN_POLLS = 10 * MILLISECOND, SPARE_TAILS = 1024 };

void endings_free(struct endings *endings) {
    labels_free(&endings->episodes);
    free(endings->outcomes);
    list_free(&endings->doubted), list_free(&endings->tails);
    *endings = (struct endings){endings->seen, .keeps_outcomes = endings->keeps_outcomes,
                                .rewards = endings->rewards};
}

static bool reserve_outcomes(struct endings *endings) {
    size_t bytes = sizeof(struct outcome) + endings->rewards.count * sizeof(double);
    if (!endings->keeps_outcomes || endings->room == endings->episodes.room) return true;
    char *outcomes = realloc(endings->outcomes, endings->episodes.room * bytes);
    if (outcomes) endings->outcomes = outcomes, endings->room = endings->episodes.room;
    return outcomes;
}

void endings_label(struct endings *endings, i64 id, u64 slot, const u64 *before) {
    struct labels *episodes = &endings->episodes;
    if (before) return label_put_on(episodes, slot, episodes->of_slot[*before]);
    u32 label = label_for(episodes, id);
    if (!had_memory(endings->seen, label && reserve_outcomes(endings))) return;
    label_put_on(episodes, slot, label);
    if (endings->keeps_outcomes) *outcome_at(endings, slot) = (struct outcome){0};
}

/* False, and the sum is then of no use, if a step has gone. */
static bool sum_rewards(const struct endings *endings, i64 id, u32 reward, double *sum) {
    struct head head;
    for (u64 slot; seen_head(endings->seen, id, &slot, &head); id = head.previous) {
        const struct step *step = step_at(endings->seen->ring, slot);
        float own = reward_in(step, endings->rewards, reward);
        if (!row_has_head(&step->row, id)) break;
        *sum += own;
        if (!head.index) return true;
    }
    return false;
}

bool endings_sum_up(struct endings *endings, i64 last) {
    struct head head;
    u64 slot;
    if (!seen_head(endings->seen, last, &slot, &head)) return false;
    struct outcome *outcome = outcome_at(endings, slot);
    bool differs = !outcome->length;
    *outcome = (struct outcome){last, head.index + 1, false};
    for (u32 reward = 0; reward < endings->rewards.count; reward++) {
        double sum = 0;
        if (!sum_rewards(endings, last, reward, &sum)) sum = NAN;
        differs = differs || memcmp(&sum, &outcome->returns[reward], sizeof sum);
        outcome->returns[reward] = sum;
    }
    return differs;
}

void endings_doubt(struct endings *endings, u64 slot) {
    struct outcome *outcome = outcome_at(endings, slot);
    if (!outcome->length || outcome->is_in_doubt) return;
    outcome->is_in_doubt = had_memory(endings->seen, list_push(&endings->doubted, outcome->last));
}

/* Only asking the kernel tells of a death, so that is done now and then. */
bool endings_need_a_poll(struct endings *endings) {
    const struct ring *ring = endings->seen->ring;
    if (!ring->episodes) return false;
    u64 leavers = load_acquire(&ring->head->cuts) + load_acquire(&ring->head->removals);
    for (u32 number = 0, used = seats_used(ring->seats); number < used; number++)
        leavers += load_acquire(&ring->seats->all[number].generation);
    i64 now = clock_now();
    if (leavers == endings->leavers && now < endings->next_poll &&
        endings->tails.n < 2 * endings->tails_kept + SPARE_TAILS)
        return false;
    endings->leavers = leavers, endings->next_poll = now + BETWEEN_POLLS;
    return true;
}

void endings_poll(struct endings *endings, struct list *ended) {
    struct seen *seen = endings->seen;
    struct list *tails = &endings->tails;
    u64 alive = 0, slot;
    endings->tails_kept = 0;
    for (size_t i = 0; i < tails->n; i++) {
        i64 id = tails->items[i];
        if (!has_seen(seen, id, &slot) || seen->slots[slot].mark & ENDS) continue;
        i64 next = successor(seen->ring, step_at(seen->ring, slot), &alive);
        if (!row_still_is(row_at(seen->ring, slot), id)) continue;
        if (next == OPEN) tails->items[endings->tails_kept++] = id;
        else if (next == ENDED) had_memory(seen, list_push(ended, id));
    }
    tails->n = endings->tails_kept;
}
