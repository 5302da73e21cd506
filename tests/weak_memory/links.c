/* A window has consecutive steps, each whole, while its episode grows and loses its oldest rows. */
#define CAPACITY 3
#include "rings.h"

#include "steps.h"

static struct plan two_steps = {.stack = 1, .steps = 2};

/* As read_group, in read/group.c. Returns why the window could not be read, if so. */
static enum obstacle read_window(struct ring *ring, i64 id) {
    struct visit path[3];
    struct walk walk;
    u64 tags[3];
    walk.path = path;
    i64 floor = ring_floor(ring);
    if (!walk_start(ring, &two_steps, floor, slot_of(ring, id), &walk)) return walk.obstacle;
    walk_windows(ring, &two_steps, floor, 1, &walk);
    if (!walk.ok) return walk.obstacle;
    for (int i = 0; i < 3; i++) tags[i] = tag_or_zero(&((struct slot *)path[i].row)->value);
    if (!walk_unchanged(&two_steps, &walk)) return BUSY;
    for (int i = 0; i < 3; i++) assert(tags[i] == tag_of(id - 1 + i));
    return NO_OBSTACLE;
}

PROCESS(reader_of_the_newest) {
    enum obstacle obstacle = read_window(&rings[ME], 1);
    assert(obstacle == NO_OBSTACLE || obstacle == STILL_OPEN); /* a link never leads to nothing */
    return NULL;
}

PROCESS(reader) { return read_window(&rings[ME], 1), NULL; }

void growing(void) {
    open_episodes();
    write_step(1), write_step(1);
    run(stepper, reader_of_the_newest, NULL);
    assert(read_window(rings, 1) == NO_OBSTACLE);
}

void lapping(void) {
    open_episodes();
    write_step(1), write_step(1);
    run(stepper, stepper, reader);
    assert_length_is_exact();
}
