/* A removed episode loses the step that comes meanwhile too, and nothing else is taken for removed.
 */
#define CAPACITY 4
#include "rings.h"

#include "steps.h"

#include "ring/remove.c"

static i64 to_remove[] = {0, 1};

static void remove_episode(struct ring *ring) {
    ring_remove(ring, to_remove, 2); /* which leaves the ids of rows that were being written */
}

PROCESS(remover) { return remove_episode(&rings[ME]), NULL; }

void beside_its_writer(void) {
    open_episodes();
    write_step(1), write_step(1);
    run(stepper, remover, NULL);
    remove_episode(rings), write_step(1);
    assert(ring_tally(rings) == 0);
    assert_length_is_exact();
}

/* As a loader rechecks the batch that it has read ahead, in _reading/recheck.py. */
PROCESS(rechecker) {
    u64 tag;
    if (load_acquire(&head.removals)) assert(read_slot(&rings[ME], 1, &tag) < 0);
    return NULL;
}

void beside_readers(void) {
    open_episodes();
    write_step(1), write_step(1);
    run(remover, rechecker, row_reader);
}

PROCESS(follower) {
    u64 stamp;
    ring_id_at(&rings[ME], 0, 0, &stamp);
    assert(!row_was_removed(row_at(rings, 0), stamp, CAPACITY));
    return NULL;
}

void using_its_slot_again(void) {
    open_episodes();
    for (int i = 0; i < CAPACITY; i++) write_step(1);
    ring_remove(rings, to_remove, 1);
    run(follower, stepper, NULL); /* of another episode */
}
