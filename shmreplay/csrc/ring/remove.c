#include "ring/remove.h"

#include "base/faults.h"
#include "ring/changes.h"
#include "ring/head.h"
#include "ring/stored.h"
#include "ring/write.h"

enum { AHEAD = 16 };

static bool read_head(const struct ring *ring, i64 floor, i64 id, struct head *head) {
    return id >= floor && head_copy(step_at(ring, slot_of(ring, id)), id, head);
}

struct search {
    const struct ring *ring;
    i64 floor;
    u32 stack;
    u64 *seen; /* a bit for each slot */
    struct list *rows;
};

static bool enter(struct search *search, i64 id, struct head head) {
    bit_set(search->seen, slot_of(search->ring, id), true);
    return head.stamp & REMOVED || list_push(search->rows, id);
}

/* Backwards first, since eviction may take the oldest rows while we are on our way. */
static bool list_episode(struct search *search, i64 given, struct head own) {
    struct list *rows = search->rows;
    size_t start = rows->n;
    struct head head = own;
    i64 id = given;
    for (u32 openings = 0;;) {
        if (!enter(search, id, head)) return false;
        if ((openings += !head.is_step) == search->stack) break;
        if (!read_head(search->ring, search->floor, id = head.previous, &head)) break;
        if (openings && head.is_step) break;
    }
    list_reverse_from(rows, start);
    for (id = given, head = own; next_step(id, head.next) >= 0;) {
        if (!read_head(search->ring, search->floor, id = head.next, &head)) break;
        if (!enter(search, id, head)) return false;
    }
    /* A removal that was cut short may have left the last link open. */
    return !(head.stamp & REMOVED) || head.next >= 0 || list_push(rows, id);
}

bool ring_episode_rows(const struct ring *ring, u32 stack, const i64 *ids, size_t n,
                       bool openings_too, struct list *rows) {
    struct search search = {ring, ring_floor(ring), stack, bits_new(ring->capacity), rows};
    bool has_memory = search.seen;
    for (size_t i = 0; has_memory && i < n; i++) {
        struct head head;
        if (read_head(ring, search.floor, ids[i], &head) && (head.is_step || openings_too) &&
            !bit_at(search.seen, slot_of(ring, ids[i])))
            has_memory = list_episode(&search, ids[i], head);
    }
    free(search.seen);
    return has_memory;
}

static bool is_stored(const struct ring *ring, i64 id, u64 *stamp) {
    return id >= 0 && ring_id_at(ring, slot_of(ring, id), ring_floor(ring), stamp) == id;
}

bool ring_any_is_taken(struct ring *ring, const i64 *ids, size_t n) {
    for (size_t i = 0; i < n; i++) {
        if (i + AHEAD < n) prefetch_to_write(row_at(ring, slot_of(ring, ids[i + AHEAD])));
        u64 stamp;
        if (is_stored(ring, ids[i], &stamp) && is_taken(stamp)) return true;
    }
    return false;
}

/* Returns the id of the episode's next step, if it has one after all; or -1. */
static i64 leave_notice(const struct ring *ring, i64 id) {
    struct step *step = (struct step *)row_at(ring, slot_of(ring, id));
    i64 next = ~id;
    if (!ring->episodes || step->terminated || step->truncated) return -1;
    if (compare_swap(&step->next, &next, notice_for(id))) FAULT("remove: notice left");
    return next_step(id, next);
}

/* The notice comes before the stamp, so that no writer finds the slot free in between. */
static bool remove_row(struct ring *ring, i64 id, i64 *next, size_t *counted) {
    struct claim claim;
    struct head head;
    u64 stamp;
    while (!ring_claim_stored(ring, id, &claim)) {
        if (!is_stored(ring, id, &stamp)) {
            bool was_removed = ring->episodes && read_head(ring, ring_floor(ring), id, &head);
            *next = was_removed ? leave_notice(ring, id) : -1;
            return true;
        }
        if (is_taken(stamp)) return false;
    }
    *counted += !!(load_relaxed(&row_at(ring, claim.slot)->stamp) & COUNTED);
    *next = leave_notice(ring, id);
    stored_free(ring, claim.slot);
    ring_erase(ring, ring->seats->mine, claim.slot, REMOVED);
    FAULT("remove: row gone");
    changes_note(ring, &id, 1, 0);
    return true;
}

size_t ring_remove(struct ring *ring, i64 *ids, size_t n) {
    size_t counted = 0;
    ring_begin(ring);
    /* Rows are told by their ids alone while there are no gaps. Steps never are. */
    if (!ring->episodes && n) raise_to(&ring->head->gaps_end, atomic_load(&ring->head->cursor));
    for (size_t i = 0; i < n; i++) {
        for (i64 next; ids[i] >= 0 && remove_row(ring, ids[i], &next, &counted);)
            ids[i] = i + 1 < n && ids[i + 1] == next ? -1 : next;
    }
    atomic_fetch_add(&ring->head->removals, 1);
    ring_end(ring);
    bell_ring(ring->seats->control);
    return counted;
}
