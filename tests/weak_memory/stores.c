/* A value is read whole, and stays its row's, while others free and take the extents of one page.
 */
#define CAPACITY 2
#include "rings.h"

enum { EXTENT = sizeof(struct extent) + sizeof(struct value) };
static struct {
    struct page head;
    u64 words[3 * EXTENT / 8];
} page;
static struct {
    struct store_head head;
    _Atomic u64 full[1];
} store_head;
static struct store stores[HANDLES];

static void open_stores(void) {
    open_rings(false);
    for (int i = 0; i < HANDLES; i++) {
        struct store *store = &stores[i];
        store->seats = &seats[i], store->head = &store_head.head, store->full_bits = 64;
        store->size = store->page_bytes = sizeof page, store->regions[0] = (uintptr_t)&page;
        store->rows.first = (const char *)&slots[0].reference, store->rows.fields = 1;
        store->rows.capacity = CAPACITY, store->rows.stride = sizeof *slots;
        rings[i].stored.references_at = offsetof(struct slot, reference);
        rings[i].stored.fields = rings[i].stored.budgeted = 1, rings[i].stored.in = store;
    }
}

/* As python/py_staging.c. Its `first` is 0 if there was no room. */
static void stage(size_t seat, u64 tag, struct reference *staged) {
    struct value value;
    struct chain_ends ends = {0};
    set_value(&value, tag);
    store_append(&stores[seat], &ends, (const char *)&value, sizeof value);
    *staged = (struct reference){.first = ends.first, .length = sizeof value};
}

static void add_value(size_t seat, u64 tag) {
    static struct rows plain;
    struct reference staged;
    stage(seat, tag, &staged);
    if (staged.first) write_row(&rings[seat], &plain, &staged);
}

/* As read/unpack.c, within a walk. Returns -1 if the row is gone or changed meanwhile. */
static i64 read_value(size_t seat, u64 slot) {
    struct value value;
    u64 stamp = load_acquire(&row_at(rings, slot)->stamp);
    if (!is_readable(stamp)) return -1;
    struct reference reference = slots[slot].reference;
    i64 bytes = store_copy(&stores[seat], reference, (char *)&value, sizeof value);
    if (!row_unchanged(row_at(rings, slot), stamp)) return -1;
    return bytes == sizeof value ? (i64)tag_or_zero(&value) : 0;
}

static void fill_the_page(void) {
    struct reference staged;
    open_stores();
    add_value(0, 100), add_value(0, 101), stage(4, 102, &staged);
}

static struct reference taken;
PROCESS(evictor) { return ring_evict(&rings[ME], 0), NULL; }
PROCESS(stager) { return stage(ME, 200, &taken), NULL; }
PROCESS(writer) { return add_value(ME, 100), NULL; }

PROCESS(reader) {
    i64 tag = read_value(ME, 0);
    assert(tag < 0 || tag == 100);
    return NULL;
}

void writing(void) {
    open_stores();
    run(writer, writer, reader);
}

void reusing(void) {
    fill_the_page();
    run(evictor, stager, reader);
}

/* An audit may free only what has no owner, and what it leaves is not freed twice. */
void auditing(void) {
    fill_the_page();
    store_audit_later(stores);
    run(evictor, stager, NULL);
    assert(!taken.first || page.words[0] == mark_of_seat(&seats[2]));
    assert(read_value(0, 1) == 101);
    assert(seat_table[1].stored + seat_table[2].stored == (taken.first ? 0 : -EXTENT));
}

/* Room that is freed during a search is found by that one, or by the next. */
void freeing(void) {
    fill_the_page();
    page.head.freed = EXTENT;
    run(evictor, stager, NULL);
    if (!taken.first) stage(0, 200, &taken);
    assert(taken.first);
}
