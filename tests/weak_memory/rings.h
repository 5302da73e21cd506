/* A ring of CAPACITY slots, and the calls that python/ makes of the core for one row. */
#include "world.h"

#include "ring/changes.c"
#include "ring/claim.c"
#include "ring/evict.c"
#include "ring/priority.c"
#include "ring/ring.c"
#include "ring/stored.c"
#include "ring/write.c"
#include "store/store.c"
#include "walk/walk.c"

void figures_note_episode(const struct ring *ring, u64 length, double total) {}

static struct slot {
    struct step head;
    struct reference reference;
    struct value value;
} slots[CAPACITY];
static struct ring_head head;
static _Atomic u64 change_log[2];
static struct ring rings[HANDLES];

static void open_rings(bool episodes) {
    take_seats();
    for (int i = 0; i < HANDLES; i++) {
        struct ring *ring = &rings[i];
        ring->seats = &seats[i], ring->head = &head, ring->rows = (char *)slots;
        ring->capacity = CAPACITY, ring->stride = sizeof *slots, ring->episodes = episodes;
        ring->changes.entries = change_log, ring->changes.bits = 1;
    }
}

static inline u64 tag_of(i64 id) { return 100 + (u64)id; }

/* As write_run, in python/write_rows.h. Returns the id, or -1 if its slot was in use. */
static i64 write_row(struct ring *ring, struct rows *rows, struct reference *staged) {
    struct run run;
    struct claim claim;
    run.skipped = run.living = 0;
    ring_begin(ring);
    ring_take_ids(ring, 1, &run);
    bool claimed = ring_claim(ring, &run, 1, &claim);
    if (claimed) {
        if (staged) stored_adopt(ring, claim.slot, staged);
        else set_value(&slots[claim.slot].value, tag_of(claim.id));
        ring_announce(ring, &claim, 1, ring_commit(ring, &claim, 1, rows, 0), false);
    }
    ring_end(ring);
    return claimed ? claim.id : -1;
}

static i64 add_to(struct ring *ring, struct chain *chain, u32 leaf_value) {
    struct rows rows;
    rows.values = &leaf_value, rows.value_step = 0, rows.chains = chain;
    rows.chain_of = rows.indexes = NULL, rows.are_imported = false;
    return write_row(ring, &rows, NULL);
}

static i64 add(struct ring *ring) { return add_to(ring, NULL, 1); }

/* As update_row, in python/py_update.c. */
static bool update(struct ring *ring, i64 id, u64 tag) {
    struct claim claim;
    if (!ring_claim_stored(ring, id, &claim)) return false;
    set_value(&slots[claim.slot].value, tag);
    ring_commit_stamp(ring, claim.slot);
    changes_note(ring, &id, 1, 0);
    return true;
}

/* Whatever row the slot has. Returns its id, or -1. */
static i64 read_slot(struct ring *ring, u64 slot, u64 *tag) {
    static struct plan plain = {.steps = 1};
    struct visit path[1];
    struct walk walk;
    walk.path = path;
    if (!walk_start(ring, &plain, ring_floor(ring), slot, &walk)) return -1;
    *tag = tag_or_zero(&slots[slot].value);
    return walk_unchanged(&plain, &walk) ? walk.id : -1;
}

PROCESS(row_reader) {
    u64 tag;
    i64 id = read_slot(&rings[ME], 0, &tag);
    assert(id < 0 || tag == tag_of(id));
    return NULL;
}

static void assert_length_is_exact(void) {
    i64 stored = 0;
    for (u64 slot = 0, stamp; slot < CAPACITY; slot++)
        stored += ring_id_at(rings, slot, ring_floor(rings), &stamp) >= 0 && stamp & COUNTED;
    assert(ring_tally(rings) == stored);
}
