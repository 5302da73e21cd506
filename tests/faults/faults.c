/* Linked into the test build of the core: raises a signal at the nth fault point passed. */
#define _GNU_SOURCE
#include <signal.h>
#include <string.h>

static long countdown;
static int chosen_signal;
static char *report; /* shared memory, for the point's name */

void fault_arm(long nth, int signal_number, char *name_buffer) {
    countdown = nth;
    chosen_signal = signal_number;
    report = name_buffer;
}

static const char *awaited;
static void (*callback)(void);

/* Calls a function once, on reaching this point: for a race that has to go one way. */
void fault_call_at(const char *name, void (*function)(void)) {
    awaited = name, callback = function;
}

void fault_point(const char *name) {
    if (awaited && !strcmp(name, awaited)) awaited = NULL, callback();
    if (!countdown || --countdown) return;
    strcpy(report, name);
    raise(chosen_signal);
}
