/* Writers of episodes, in a ring of rings.h. */
static struct chain chains[HANDLES];

static void open_episodes(void) {
    open_rings(true);
    for (int i = 0; i < HANDLES; i++)
        chains[i].writer = (i64)token_of(i, 0, 0), chains[i].tail = chains[i].index = -1;
}

/* A writer's first row opens its episode, and the others are steps. */
static i64 write_step(size_t seat) { return add_to(&rings[seat], &chains[seat], 1); }

PROCESS(stepper) { return write_step(ME), NULL; }
