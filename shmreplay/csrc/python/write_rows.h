/* Claim, copy, commit: the loop behind every write. It is inline so that one row is a special case.
 */
#pragma once

#include "python/py_form.h"
#include "python/py_seats.h"
#include "queue/room.h"
#include "ring/pooled.h"
#include "ring/priority.h"

enum { MAX_CHUNK = 1024, CHUNK_BYTES = 8 << 20 };

struct job {
    const u32 *priorities; /* leaf values, or NULL for the default */
    size_t priority_step;  /* 0: the same for every row */
    struct chain *chains;
    const i64 *lanes;   /* each row's chain, or NULL for the first */
    const i64 *indexes; /* in its episode, -1 for an opening row; or NULL to follow the chain */
    const struct piece *pieces; /* for each row and each of the pool's fields; NULL with no pool */
};

/* Claimed slots cannot be sampled, so a chunk is a small part of the ring. */
static inline size_t chunk_rows(const struct ring *ring, size_t rows) {
    if (rows < 2) return 1;
    size_t most = Py_MIN(Py_MIN(CHUNK_BYTES / ring->stride, ring->capacity / 4), MAX_CHUNK);
    return most ? Py_MIN(rows, most) : 1;
}

static inline void copy_in(Ring *self, const struct values *values, size_t first_row,
                           const struct claim *claims, size_t n) {
    PyThreadState *state = leave_gil(&self->base, 2 * n * self->ring.stride);
    values_copy(values, &self->ring, (Py_ssize_t)first_row, claims, n);
    reenter(&self->base, state);
}

/* A consumer that finds the queue shut down and empty has finished. So a row is acknowledged only
 * if the queue is still open after its append. */
static inline size_t write_to_queue(Ring *self, const struct values *values, size_t rows,
                                    i64 *ids) {
    struct control *control = self->base.seats.control;
    size_t chunk = chunk_rows(&self->ring, rows), done = 0;
    struct claim claims[chunk];
    ring_begin(&self->ring);
    for (bool open = true; open && done < rows && !self->base.closing;) {
        size_t n = queue_claim(self->queue, Py_MIN(chunk, rows - done), claims);
        if (!n) break;
        copy_in(self, values, done, claims, n);
        for (size_t i = 0; i < n; i++) {
            i64 id = queue_commit(self->queue, claims[i]);
            open = open && id >= 0 && !atomic_load(&control->shut_down);
            if (open) ids[done++] = id;
        }
        bell_ring(control);
    }
    ring_end(&self->ring);
    return done;
}

static inline size_t write_to_ring(Ring *self, const struct values *values, const struct job *job,
                                   size_t rows, i64 *ids) {
    struct ring *ring = &self->ring;
    size_t chunk = job->pieces ? 1 : chunk_rows(ring, rows), done = 0;
    struct claim claims[chunk];
    u32 fallback = priority_default(ring);
    ring_begin(ring);
    while (done < rows && !self->base.closing) {
        size_t n = ring_claim(ring, Py_MIN(chunk, rows - done), claims);
        if (!n) break;
        if (job->pieces &&
            !pooled_store(ring, claims->slot, job->pieces + done * ring->pool.fields)) {
            ring_abandon(ring, *claims);
            break;
        }
        copy_in(self, values, done, claims, n);
        size_t steps = 0;
        for (size_t i = 0; i < n; i++, done++) {
            u32 value = job->priorities ? job->priorities[done * job->priority_step] : fallback;
            struct chain *chain = job->lanes ? &job->chains[job->lanes[done]] : job->chains;
            if (job->indexes) chain->index = job->indexes[done];
            bool counted = !chain || chain->index >= 0;
            ring_commit(ring, claims[i], counted, value, chain);
            steps += counted;
            ids[done] = claims[i].id;
        }
        ring_announce(ring, claims, n, steps);
    }
    ring_end(ring);
    return done;
}

/* Returns the rows written: all, unless there is no room or the handle is closed meanwhile. */
static inline size_t write_rows(Ring *self, const struct values *values, const struct job *job,
                                size_t rows, i64 *ids) {
    return self->queue ? write_to_queue(self, values, rows, ids)
                       : write_to_ring(self, values, job, rows, ids);
}

static inline bool form_suits(const Ring *self, PyObject *form) {
    return (Py_IS_TYPE(form, &FormType) && ((Form *)form)->extent <= self->ring.stride) ||
           PyErr_Format(PyExc_TypeError, "not a form for this ring");
}
