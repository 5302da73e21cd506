#define _GNU_SOURCE
#include "base/dying.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "base/linux.h"

enum { DESCRIPTORS = 1 << 16 }; /* any beyond are left to the next create's sweep */
static const int SIGNALS[] = {SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

/* Who registered each descriptor. A forked child shares its parent's locks until it has reopened
 * them, and must leave those alone. */
static _Atomic u32 owners[DESCRIPTORS];
static _Atomic bool only_copies[DESCRIPTORS];

/* Of two that die at once, each lets go before it looks, so one finds itself last. */
static void remove_if_last(int fd) {
    byte_lock(fd, PRESENCE_BYTE, UNLOCKED);
    if (!byte_lock(fd, PRESENCE_BYTE, EXCLUSIVE)) return;
    u64 copy_of = 0;
    if (only_copies[fd] && !(file_read(fd, COPY_OF_AT, &copy_of, sizeof copy_of) && copy_of)) return;
    char link[32] = "/proc/self/fd/", path[512], *end = link + strlen(link);
    for (int unit = 10000; unit; unit /= 10) /* snprintf is not safe in a handler */
        if (fd >= unit || unit == 1) *end++ = (char)('0' + fd / unit % 10);
    ssize_t length = readlink(link, path, sizeof path - 1);
    if (length <= 0) return;
    path[length] = 0;
    unlink(path);
}

static void die(int number) {
    struct sigaction action;
    sigaction(number, NULL, &action);
    if (action.sa_handler != die) return; /* a later handler calls us, and the process goes on */
    u32 self = process_id();
    for (int fd = 0; fd < DESCRIPTORS; fd++)
        if (load_relaxed(&owners[fd]) == self) remove_if_last(fd);
    signal(number, SIG_DFL);
    raise(number);
}

void remove_on_dying(int lock_fd, enum removal when) {
    /* A container's first process survives any signal for which it has no handler. */
    if (lock_fd < 0 || lock_fd >= DESCRIPTORS || process_id() == 1) return;
    atomic_store(&only_copies[lock_fd], when == IF_A_COPY);
    atomic_store(&owners[lock_fd], when ? process_id() : 0);
    for (size_t i = 0; when && i < sizeof SIGNALS / sizeof *SIGNALS; i++) {
        struct sigaction action;
        if (sigaction(SIGNALS[i], NULL, &action) || action.sa_handler != SIG_DFL) continue;
        action = (struct sigaction){.sa_handler = die};
        sigfillset(&action.sa_mask);
        sigaction(SIGNALS[i], &action, NULL);
    }
}
