#include "select/follow.h"

#include <math.h>

#include "ring/changes.h"
#include "ring/recover.h"

enum { LOOKS_AT_ONCE = 4096, ENTRIES_AT_ONCE = 64 };

#define EACH_WINDOWS(selection, each)                                                              \
    for (u32 bits = (selection)->open_windows;                                                     \
         bits && (each = &(selection)->windows[__builtin_ctz(bits)]); bits &= bits - 1)

/* Starting */

bool selection_open(struct selection *selection, struct ring *ring, struct rule rule,
                    struct rewards rewards, double half_life) {
    selection->rule = rule, selection->seen.ring = ring;
    selection->members.seen = selection->endings.seen = &selection->seen;
    selection->endings.rewards = rewards;
    if (half_life > 0 && !(selection->decay = decay_new(half_life))) return false;
    for (int i = 0; i < KEPT_WINDOWS; i++)
        selection->members.odds[i] = (struct odds){(uint8_t)(1 << i), .decay = selection->decay};
    return true;
}

static void forget_all(struct selection *selection) {
    for (int i = 0; i < KEPT_WINDOWS; i++) windows_free(&selection->windows[i]);
    selection->open_windows = 0;
    members_free(&selection->members);
    endings_free(&selection->endings);
    labels_free(&selection->keys);
    list_free(&selection->pending), list_free(&selection->asked);
    free(selection->seen.slots);
    selection->seen = (struct seen){.ring = selection->seen.ring, .changes = 1};
}

void selection_free(struct selection *selection) { forget_all(selection), free(selection->decay); }

static void start_again(struct selection *selection, i64 floor, i64 first) {
    struct seen *seen = &selection->seen;
    u64 capacity = seen->ring->capacity;
    enum balance balance = selection->rule.balance;
    forget_all(selection);
    seen->capacity = capacity;
    selection->floor = floor, selection->first = selection->at = seen->end = first;
    had_memory(seen, (seen->slots = calloc(capacity, sizeof *seen->slots)));
    u32 **episodes = &selection->endings.episodes.of_slot, **keys = &selection->keys.of_slot;
    if (balance == BY_EPISODE || selection->endings.keeps_outcomes)
        had_memory(seen, (*episodes = calloc(capacity, sizeof(u32))));
    if (balance == BY_KEY) had_memory(seen, (*keys = calloc(capacity, sizeof(u32))));
    selection->members.group_of = balance == BY_EPISODE ? *episodes : *keys;
}

void selection_keep_outcomes(struct selection *selection) {
    forget_all(selection);
    selection->endings.keeps_outcomes = true;
}

void selection_forget_verdicts(struct selection *selection) {
    for (u64 slot = 0; selection->seen.slots && slot < selection->seen.ring->capacity; slot++)
        if (selection->seen.slots[slot].mark & JUDGED)
            selection->seen.slots[slot].mark &= ~(u32)JUDGED;
    selection->must_look_everywhere = true;
}

/* Verdicts */

/* The member's mass: the ring's, or its weight, which is negative while the step is deferred. */
static inline float mass_now(struct selection *selection, u64 slot, float weight) {
    const struct ring *ring = selection->seen.ring;
    bool is_weighed = selection->rule.weight >= 0;
    if (!ring->tree.leaves) return is_weighed ? weight : 1;
    u64 leaf = load_relaxed(&ring->tree.leaves[slot]);
    if (!is_weighed) return leaf_mass(leaf);
    bool is_deferred = leaf && !(u32)leaf;
    selection->has_seen_deferred |= is_deferred;
    return is_deferred ? -weight : weight;
}

static inline void admit(struct selection *selection, i64 id, u64 slot, float weight) {
    struct member member = {(u32)id, mass_now(selection, slot, weight), 0};
    struct windows *each;
    EACH_WINDOWS(selection, each) member.fits |= (uint8_t)(windows_have(each, slot) * each->bit);
    members_put(&selection->members, slot, member);
}

static inline void expel(struct selection *selection, u64 slot) {
    members_drop(&selection->members, slot);
    label_take_off(&selection->keys, slot);
}

static inline void follow_priority(struct selection *selection, u64 slot) {
    struct member member;
    if (!member_at(&selection->members, slot, &member)) return;
    member.mass = mass_now(selection, slot, fabsf(member.mass));
    members_put(&selection->members, slot, member);
}

static inline void ask(struct selection *selection, i64 id, u64 slot) {
    u32 *mark = &selection->seen.slots[slot].mark;
    if (!selection->rule.asks)
        return *mark |= JUDGED, admit(selection, id, slot, selection->rule.weight);
    *mark &= ~(u32)JUDGED;
    if (*mark & AWAITED ||
        (selection->endings.keeps_outcomes && !outcome_at(&selection->endings, slot)->length))
        return;
    *mark |= AWAITED;
    had_memory(&selection->seen, list_push(&selection->asked, id));
}

static void look_again(struct selection *selection, u64 slot) {
    u32 *mark = &selection->seen.slots[slot].mark;
    if (*mark & PENDING) return;
    *mark |= PENDING;
    had_memory(&selection->seen, list_push(&selection->pending, (i64)slot));
}

static bool give_key(struct selection *selection, u64 slot, i64 key) {
    struct labels *keys = &selection->keys;
    if (keys->of_slot[slot] && keys->all[keys->of_slot[slot]].key == key) return true;
    expel(selection, slot);
    u32 label = label_for(keys, key);
    if (label) label_put_on(keys, slot, label);
    return had_memory(&selection->seen, label);
}

void selection_accept(struct selection *selection, size_t n, const float *verdicts,
                      const i64 *keys) {
    const i64 *ids = selection->asked.items + (selection->asked.n -= n);
    for (size_t i = 0; i < n && !selection->seen.is_short_of_memory; i++) {
        u64 slot = spot_of(&selection->seen, ids[i]).slot;
        selection->seen.slots[slot].mark ^= isnan(verdicts[i]) ? AWAITED : AWAITED | JUDGED;
        if (isnan(verdicts[i])) look_again(selection, slot);
        if (!(verdicts[i] >= 0)) expel(selection, slot);
        else if (!keys || give_key(selection, slot, keys[i]))
            admit(selection, ids[i], slot, verdicts[i]);
    }
}

bool selection_put_off_changed(struct selection *selection, size_t n) {
    struct list *asked = &selection->asked;
    size_t kept = asked->n - n, before = asked->n;
    for (size_t i = kept; i < before; i++) {
        u64 slot = spot_of(&selection->seen, asked->items[i]).slot;
        u64 stamp = load_acquire(&row_at(selection->seen.ring, slot)->stamp);
        u32 *mark = &selection->seen.slots[slot].mark;
        if (has_version(*mark, stamp)) asked->items[kept++] = asked->items[i];
        else *mark &= ~(u32)AWAITED, expel(selection, slot), look_again(selection, slot);
    }
    return (asked->n = kept) < before;
}

/* Episodes */

static void sum_up(struct selection *selection, i64 last) {
    if (!endings_sum_up(&selection->endings, last)) return;
    size_t before = selection->asked.n;
    struct head head;
    for (u64 slot; seen_head(&selection->seen, last, &slot, &head); last = head.previous) {
        if (!(selection->seen.slots[slot].mark & IS_STEP)) break;
        ask(selection, last, slot);
        if (!head.index) break;
    }
    list_reverse_from(&selection->asked, before);
}

static void note_ending(struct selection *selection, i64 id, u64 slot) {
    struct windows *each;
    selection->seen.slots[slot].mark |= ENDS;
    EACH_WINDOWS(selection, each) windows_note_ending(each, id);
    if (selection->endings.keeps_outcomes) sum_up(selection, id);
    else if (selection->rule.asks && selection->seen.slots[slot].mark & JUDGED)
        ask(selection, id, slot); /* it was cut short, and now reads as truncated */
}

static void poll_open_steps(struct selection *selection) {
    struct list ended = {0};
    endings_poll(&selection->endings, &ended);
    for (size_t i = 0; i < ended.n && !selection->seen.is_short_of_memory; i++)
        note_ending(selection, ended.items[i], spot_of(&selection->seen, ended.items[i]).slot);
    list_free(&ended);
    selection->must_poll = false;
}

/* Rows */

/* False if the writer's row before it has to be seen first. */
static inline bool meet_step(struct selection *selection, i64 id, struct spot spot) {
    struct seen *seen = &selection->seen;
    struct head head;
    u64 before, stamp;
    if (!head_copy(step_at(seen->ring, spot.slot), id, &head)) return false;
    bool has_previous = has_seen(seen, head.previous, &before);
    if (!has_previous && head.previous >= 0 &&
        ring_id_at(seen->ring, before, selection->floor, &stamp) == head.previous)
        return selection->has_rows_out_of_turn = true, false;
    bool goes_on = has_previous && (seen->slots[before].mark & (IS_STEP | ENDS)) == IS_STEP;
    seen->slots[spot.slot].mark |= spot.which | head.is_step * IS_STEP;
    if (head.is_step && selection->endings.episodes.of_slot)
        endings_label(&selection->endings, id, spot.slot, goes_on && head.index ? &before : NULL);
    if (seen->is_short_of_memory) return false;
    struct windows *each;
    EACH_WINDOWS(selection, each) windows_note_row(each, id, spot.slot);
    if (!head.is_step) {
        if (goes_on) note_ending(selection, head.previous, before);
    } else if (head.has_an_ending || head.next >= LINK_CUT) {
        note_ending(selection, id, spot.slot);
    } else if (head.next < 0) {
        had_memory(seen, list_push(&selection->endings.tails, id));
    }
    return true;
}

static void forget(struct selection *selection, u64 slot, i64 id, u64 stamp) {
    struct seen *seen = &selection->seen;
    u32 which = seen->slots[slot].mark & WHICH_ROW;
    expel(selection, slot);
    label_take_off(&selection->endings.episodes, slot);
    seen->slots[slot].mark &= PENDING, seen->changes++;
    struct head head;
    struct windows *each;
    if (stamp & REMOVED && seen->ring->episodes && spot_of(seen, id).which == which &&
        head_copy(step_at(seen->ring, slot), id, &head))
        EACH_WINDOWS(selection, each) windows_note_removal(each, id, &head);
}

/* A row from `limit` on is left for the pass that goes by ids. */
INLINED void look(struct selection *selection, u64 slot, i64 limit) {
    struct seen *seen = &selection->seen;
    const struct row *row = row_at(seen->ring, slot);
    u32 *mark = &seen->slots[slot].mark;
    u64 stamp;
    i64 id = ring_id_at(seen->ring, slot, selection->floor, &stamp);
    if (seen->is_short_of_memory) return;
    if (state_of(stamp) >= WRITING) look_again(selection, slot);
    struct spot spot = id < 0 ? (struct spot){0} : spot_of(seen, id);
    if (spot.slot != slot) spot.which = 0; /* only in a damaged ring */
    if (*mark & SEEN && (*mark & WHICH_ROW) != spot.which)
        forget(selection, slot, load_relaxed(&row->id), stamp);
    if (!spot.which || id >= limit) return;
    bool is_new = !(*mark & SEEN);
    if (is_new) {
        if (!seen->ring->episodes) *mark |= spot.which | IS_STEP;
        else if (!meet_step(selection, id, spot)) return look_again(selection, slot);
        seen->changes++;
    }
    if (!(*mark & IS_STEP) || (state_of(stamp) == UPDATING && selection->rule.asks)) return;
    if (*mark & JUDGED && has_version(*mark, stamp))
        return seen->ring->tree.leaves ? follow_priority(selection, slot) : (void)0;
    if (selection->endings.keeps_outcomes && !is_new && !has_version(*mark, stamp) &&
        load_acquire(&seen->ring->head->rewards_change))
        endings_doubt(&selection->endings, slot);
    *mark = (*mark & ((1 << VERSION_SHIFT) - 1)) | version_of(stamp);
    ask(selection, id, slot);
}

static void look_below_the_pass(struct selection *selection, u64 slot) {
    look(selection, slot, selection->at);
}

static int compare_ids(const void *one, const void *other) {
    return (*(const i64 *)one > *(const i64 *)other) - (*(const i64 *)one < *(const i64 *)other);
}

static void look_at_pending(struct selection *selection) {
    struct list slots = selection->pending;
    const struct ring *ring = selection->seen.ring;
    if (!slots.n) return;
    selection->pending = (struct list){0};
    for (size_t i = 0; i < slots.n; i++) {
        u64 slot = (u64)slots.items[i];
        i64 id = load_relaxed(&row_at(ring, slot)->id);
        selection->seen.slots[slot].mark &= ~(u32)PENDING;
        if (slot_of(ring, id) == slot) slots.items[i] = id;
    }
    qsort(slots.items, slots.n, sizeof *slots.items, compare_ids);
    for (size_t i = 0; i < slots.n; i++)
        look_below_the_pass(selection, slot_of(ring, slots.items[i]));
    list_free(&slots);
}

static void look_at_entries(struct selection *selection, const u32 *entries, size_t n) {
    const struct ring *ring = selection->seen.ring;
    struct rule rule = selection->rule;
    bool priorities_count =
        rule.weight < 0 || rule.reads_priorities || selection->has_seen_deferred;
    u32 wanted[ENTRIES_AT_ONCE];
    size_t kept = 0;
    for (size_t i = 0; i < n; i++) {
        if (entries[i] & ONLY_PRIORITY && !priorities_count) continue;
        u64 slot = (wanted[kept++] = entries[i]) & ~ONLY_PRIORITY;
        __builtin_prefetch(&selection->seen.slots[slot]);
        if (selection->members.group_of) __builtin_prefetch(&selection->members.group_of[slot]);
        if (ring->tree.leaves) __builtin_prefetch(&ring->tree.leaves[slot]);
        if (slot == entries[i]) __builtin_prefetch(row_at(ring, slot));
    }
    for (size_t i = 0; i < kept; i++)
        prefetch_member(&selection->members, wanted[i] & ~ONLY_PRIORITY);
    for (size_t i = 0; i < kept; i++) {
        u64 slot = wanted[i] & ~ONLY_PRIORITY;
        if (slot != wanted[i] && rule.reads_priorities)
            selection->seen.slots[slot].mark &= ~(u32)JUDGED;
        if (slot == wanted[i] || rule.reads_priorities) look_below_the_pass(selection, slot);
        else follow_priority(selection, slot);
    }
}

/* False if some entries were missed. */
static bool read_log(struct selection *selection) {
    const struct ring *ring = selection->seen.ring;
    i64 place = selection->place, end = selection->place = atomic_load(&ring->head->changes_end);
    if (place != end && !changes_move_on(ring, place, end)) return false;
    for (u32 entries[ENTRIES_AT_ONCE], n; place < end; look_at_entries(selection, entries, n))
        for (n = 0; n < ENTRIES_AT_ONCE && place < end; n++)
            if (!changes_read(ring, place++, &entries[n])) return false;
    return true;
}

void selection_begin(struct selection *selection) {
    struct seen *seen = &selection->seen;
    struct ring *ring = seen->ring;
    ring_patrol_now_and_then(ring);
    bool must_poll = endings_need_a_poll(&selection->endings);
    u64 sweeps = load_acquire(&ring->head->sweeps);
    i64 floor = ring_floor(ring), first, goal = (i64)ring_span(ring, &first);
    goal += first;
    if (!seen->slots || seen->is_short_of_memory || floor != selection->floor ||
        (u64)goal - (u64)seen->end > ring->capacity) {
        start_again(selection, floor, first);
        selection->place = atomic_load(&ring->head->changes_end), selection->sweeps = sweeps;
        changes_move_on(ring, selection->place, selection->place);
        must_poll = true;
    }
    if (seen->is_short_of_memory) return;
    raise_to(&ring->head->looked_at, selection->goal = goal);
    fence_after_locked_instruction(); /* before the slots are looked at: see ring_announce */
    seen->lap = lap_of(ring, goal), seen->lap_start = goal - (i64)slot_of(ring, goal);
    selection->must_poll |= must_poll;
    if (!read_log(selection) || sweeps != selection->sweeps) {
        if (selection->rule.reads_priorities) selection_forget_verdicts(selection);
        selection->must_look_everywhere = true, selection->sweeps = sweeps;
    }
    look_at_pending(selection);
    if (selection->must_look_everywhere) selection->at = selection->first;
    if (selection->at < goal - (i64)ring->capacity) selection->at = goal - (i64)ring->capacity;
    selection->must_look_everywhere = false;
}

static void look_on(struct selection *selection) {
    struct seen *seen = &selection->seen;
    const struct ring *ring = seen->ring;
    i64 end = selection->goal - selection->at < LOOKS_AT_ONCE ? selection->goal
                                                              : selection->at + LOOKS_AT_ONCE;
    if (end > seen->end) seen->end = end;
    for (u64 slot = spot_of(seen, selection->at).slot; selection->at < end;) {
        prefetch_head(ring, slot + HEADS_AHEAD);
        look(selection, slot, ++selection->at);
        slot = slot + 1 < ring->capacity ? slot + 1 : 0;
    }
    /* The oldest row may lie in the newest id's slot, and all its writer's rows wait for it. */
    if (end < selection->goal || !selection->has_rows_out_of_turn) return;
    selection->has_rows_out_of_turn = false;
    look_at_pending(selection);
}

size_t selection_go_on(struct selection *selection, size_t most) {
    struct list *asked = &selection->asked, *doubted = &selection->endings.doubted;
    if (!selection->seen.slots || selection->seen.is_short_of_memory) return 0;
    if (asked->n < most / 2 && selection->at < selection->goal) look_on(selection);
    if (selection->at == selection->goal && selection->must_poll) poll_open_steps(selection);
    while (doubted->n && !selection->seen.is_short_of_memory)
        sum_up(selection, doubted->items[--doubted->n]);
    size_t start = asked->n < most ? 0 : asked->n - most, kept = start;
    for (size_t i = start; i < asked->n; i++) { /* rows may have gone since they were listed */
        u64 slot;
        if (has_seen(&selection->seen, asked->items[i], &slot) &&
            selection->seen.slots[slot].mark & AWAITED)
            asked->items[kept++] = asked->items[i];
    }
    return (asked->n = kept) - start;
}

int selection_windows(struct selection *selection, const struct plan *plan) {
    int number = -1, least_used = 0;
    for (int i = 0; i < KEPT_WINDOWS; i++) {
        if (selection->open_windows >> i & 1 && windows_serve(&selection->windows[i], plan))
            number = i;
        if (selection->last_use[i] < selection->last_use[least_used]) least_used = i;
    }
    if (number < 0) {
        struct windows *windows = &selection->windows[number = least_used];
        windows_free(windows);
        bool opened = windows_open(windows, &selection->members, number, plan, selection->first);
        if (!had_memory(&selection->seen, opened)) return -1;
        selection->open_windows |= windows->bit;
    }
    selection->last_use[number] = ++selection->uses;
    windows_follow(&selection->windows[number]);
    return selection->seen.is_short_of_memory ? -1 : number;
}
