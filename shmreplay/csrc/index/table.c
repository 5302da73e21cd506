#include "index/table.h"

#include "walk/walk.h"

static struct table_row *row_of(const struct table *table, size_t number) {
    return (struct table_row *)(table->rows + number * table_row_bytes(table));
}

static bool add_row(struct table *table, i64 first, bool whole) {
    if (table->n == table->room) {
        char *rows = realloc(table->rows, (2 * table->room + 64) * table_row_bytes(table));
        if (!rows) return false;
        table->rows = rows, table->room = 2 * table->room + 64;
    }
    struct table_row *row = memset(row_of(table, table->n++), 0, table_row_bytes(table));
    row->first = first, row->whole = whole;
    return true;
}

static void note_endings(const struct table *table, struct ring *ring) {
    u64 alive = 0;
    for (size_t number = 0; number < table->n; number++) {
        struct table_row *row = row_of(table, number);
        if (row->finished) continue;
        const struct step *last = step_at(ring, slot_of(ring, row->last));
        row->finished =
            successor(ring, last, &alive) == ENDED && row_still_is(&last->row, row->last);
    }
}

/* Linked rows are close, so an episode's number is found by the low bits of its last step's id. */
static u32 *new_numbers(const struct ring *ring, u64 *mask) {
    u64 longest = (u64)load_acquire(&ring->head->longest_link);
    *mask =
        ~0ULL >> __builtin_clzll((longest < 2 * ring->capacity ? longest : 2 * ring->capacity) | 1);
    return calloc(*mask + 1, sizeof(u32));
}

bool table_fill(struct table *table, struct ring *ring, const i64 *ids, size_t n, const i64 *marked,
                size_t marks) {
    u64 mask, slot = 0;
    u32 *numbers = new_numbers(ring, &mask);
    float *rewards = numbers ? malloc((table->rewards.count + 1) * sizeof *rewards) : NULL;
    bool has_memory = rewards;
    for (size_t i = 0; has_memory && i < n; i++) {
        i64 id = ids[i];
        slot = slot_near(ring, id, slot, i ? ids[i - 1] : 0);
        prefetch_head(ring, slot + HEADS_AHEAD);
        const struct step *step = step_at(ring, slot);
        struct head head;
        if (!head_copy(step, id, &head)) continue;
        bool terminated = step->terminated;
        for (u32 at = 0; at < table->rewards.count; at++)
            rewards[at] = reward_in(step, table->rewards, at);
        if (!row_still_is(&step->row, id)) continue;
        size_t number = numbers[(u64)head.previous & mask];
        if (!head.index || !table->n || row_of(table, number)->last != head.previous) {
            if (!(has_memory = add_row(table, id, !head.index))) break;
            number = table->n - 1;
        }
        struct table_row *row = row_of(table, numbers[(u64)id & mask] = (u32)number);
        row->last = id, row->length++;
        row->finished = head.has_an_ending, row->terminated = terminated;
        for (u32 at = 0; at < table->rewards.count; at++) row->returns[at] += rewards[at];
        while (marks && *marked < id) marked++, marks--;
        row->is_marked |= marks && *marked == id;
    }
    free(numbers), free(rewards);
    return note_endings(table, ring), has_memory;
}
