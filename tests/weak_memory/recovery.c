/* A writer dies at any marked step, and is recovered while another process reads. */
#define CAPACITY 1
#define SHMREPLAY_FAULTS
#include "rings.h"

#include "ring/recover.c"
#include "ring/tree_lock.c"
#include "steps.h"

static __thread bool is_mortal;
static _Atomic bool is_killed;

void fault_point(const char *name) {
    if (is_mortal && load_relaxed(&is_killed)) pthread_exit(NULL);
}

PROCESS(victim) { return is_mortal = true, stepper(seat_number); }

/* Joining stands for the seat's lock, which the kernel passes on only after the death. */
PROCESS(recoverer) {
    pthread_t thread;
    pthread_create(&thread, NULL, victim, (void *)4);
    store_relaxed(&is_killed, true);
    pthread_join(thread, NULL);
    return ring_mend(&rings[ME], 4), NULL;
}

void beside_a_reader(void) {
    open_episodes();
    write_step(4);
    run(recoverer, row_reader, NULL);
    assert(!is_taken(slots[0].head.row.stamp));
    assert_length_is_exact();
}
