/* The objects that hold a handle's seat, and the rules for using one.
 *
 * Any allocation may run a finalizer that closes the handle. So a method allocates first, then
 * calls `seated`, and runs no Python code from there until it is done with shared memory. */
#pragma once

#include "python/binding.h"
#include "base/users.h"
#include "index/notes.h"
#include "queue/order.h"
#include "ring/newest.h"
#include "ring/unreadable.h"

enum { LONG_COPY = 256 << 10, CALLS_BETWEEN_LOOKS = 4096 };

extern PyTypeObject MappingType, SeatsType;
extern PyObject *ClosedError, *ShutDownError, *FormatError;
extern _Atomic u32 *pulse; /* set by every call; a collector's supervisor watches it */

typedef struct {
    PyObject_HEAD
    char *base;
    size_t size;
    bool is_random; /* it is of a file on disk, which is not to be read ahead */
} Mapping;

typedef struct {
    PyObject_HEAD
    Mapping *mapping; /* NULL once closed */
    bool closing;
    bool outlasts_shutdown; /* it stores rows that were acknowledged elsewhere */
    int unlocked_calls;     /* threads that are in shared memory without the GIL */
    u64 random;
    PyObject *watcher; /* or NULL: see warn_if_unlinked */
    u32 calls;
    struct seats seats;
    struct users users;
} Seats;

typedef struct {
    Seats base;
    struct ring ring;
    struct queue *queue;            /* or NULL: the ring's slots are a queue's */
    struct tally *tallies;          /* or NULL, until newest= is used */
    struct block_note *block_notes; /* or NULL, until a ring of episodes is asked its length */
    struct notes *notes;            /* those that no thread is using */
    PyObject *waiter;               /* see write_patiently */
    u32 pauses;                     /* the head's, as of our last update */
} Ring;

bool seats_init(Seats *self, PyObject *mapping, int lock_fd, int probe_fd);
PyObject *seats_close(Seats *self, PyObject *unused);
bool is_open(Seats *self);
bool take_a_seat(Seats *self);
bool may_write(Seats *self); /* before every change */
bool may_add(Seats *self);   /* in its place, before new rows */
static inline bool seated(Seats *self) {
    store_relaxed(pulse, 1);
    users_note_call(&self->users);
    return (self->seats.mine && !self->closing) || take_a_seat(self);
}

/* Calls the watcher, which warns if the buffer's name has vanished. It runs Python code. */
bool warn_if_unlinked(Seats *self);
static inline bool warn_if_unlinked_now_and_then(Seats *self) {
    return ++self->calls % CALLS_BETWEEN_LOOKS || warn_if_unlinked(self);
}

/* Lets other threads run during a long copy. Closing waits for reenter. */
static inline PyThreadState *leave_gil(Seats *self, size_t bytes) {
    if (bytes < LONG_COPY) return NULL;
    self->unlocked_calls++;
    return PyEval_SaveThread();
}
static inline void reenter(Seats *self, PyThreadState *state) {
    if (!state) return;
    PyEval_RestoreThread(state);
    self->unlocked_calls--;
}

/* Or false, with an error set. */
static inline bool has_episodes(Ring *self) {
    return self->ring.episodes || PyErr_Format(PyExc_TypeError, "not a ring of episodes");
}

static inline bool prioritized(Ring *self) {
    return self->ring.tree.leaves ||
           PyErr_Format(PyExc_ValueError,
                        "this buffer is uniform and keeps no priorities; create it with alpha=0.6, "
                        "or with alpha=0 to accept priorities and still draw uniformly");
}
