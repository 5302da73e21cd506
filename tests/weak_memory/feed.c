/* A selection misses no change: whatever it met in mid-call, its next call finds all as it is. */
#define CAPACITY 2
#include "rings.h"

/* Its private lists never outgrow their first allocation. */
#define realloc(old, bytes) ((old) ? (void *)(old) : malloc(8 * sizeof(i64)))
#define free(memory) ((void)0)
#include "select/seen.h"
static struct sight sights[CAPACITY];
#define calloc(n, bytes) ((void *)sights)
#define qsort(items, n, size, compare) sort_two(items, n)
static void sort_two(i64 *items, size_t n) {
    i64 first = items[0];
    if (n == 2 && first > items[1]) items[0] = items[1], items[1] = first;
}

#include "ring/remove.c"
#include "select/follow.c"

/* In place of its groups and trees, which are private too: each member's mark. */
static struct selection selection;
static u32 member_marks[CAPACITY];
void members_put(struct members *members, u64 slot, struct member member) {
    member_marks[slot] = sights[slot].mark;
}
void members_drop(struct members *members, u64 slot) { member_marks[slot] = 0; }
void members_free(struct members *members) {}
void windows_free(struct windows *windows) {}
void endings_free(struct endings *endings) {}
void labels_free(struct labels *labels) {}
void label_take_off(struct labels *labels, u64 slot) {}
bool endings_need_a_poll(struct endings *endings) { return false; }
void endings_poll(struct endings *endings, struct list *ended) {}
void ring_patrol_now_and_then(struct ring *ring) {}

static void catch_up(void) {
    selection_begin(&selection);
    while (!selection_is_current(&selection)) selection_go_on(&selection, 64);
}

static void open_selection(void) {
    open_rings(false);
    selection_open(&selection, &rings[1], (struct rule){0}, (struct rewards){0}, 0);
}

static void assert_all_is_seen(void) {
    catch_up();
    for (u64 slot = 0, stamp; slot < CAPACITY; slot++) {
        bool is_stored = ring_id_at(rings, slot, 0, &stamp) >= 0;
        assert(is_stored ? has_version(member_marks[slot], stamp) : !member_marks[slot]);
    }
}

PROCESS(learner) { return catch_up(), NULL; }
PROCESS(writer) { return add(&rings[ME]), NULL; }
PROCESS(updater) { return update(&rings[ME], 0, 200), NULL; }
PROCESS(second_updater) { return update(&rings[ME], 1, 400), updater(seat_number); }
PROCESS(remover) { return ring_remove(&rings[ME], &(i64){0}, 1), NULL; }

void new_rows(void) {
    open_selection(), catch_up();
    run(learner, writer, NULL);
    assert_all_is_seen();
}

void first_call(void) {
    open_selection(), add(rings);
    run(learner, updater, NULL);
    assert_all_is_seen();
}

void updates(void) {
    open_selection(), add(rings), catch_up();
    run(learner, updater, NULL);
    assert_all_is_seen();
}

void removals(void) {
    open_selection(), add(rings), catch_up();
    run(learner, remover, NULL);
    assert_all_is_seen();
}

/* The first change fills the log, so the second is entered only if the selection has moved on. */
void a_full_log(void) {
    open_selection(), add(rings), add(rings), catch_up();
    update(rings, 1, 300);
    run(learner, second_updater, NULL);
    assert_all_is_seen();
}
