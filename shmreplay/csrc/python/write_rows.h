/* Claim, copy, commit: the loop behind every write. It is inline so that one row is a special case.
 */
#pragma once

#include "python/py_arrays.h"
#include "python/py_form.h"
#include "python/py_seats.h"
#include "queue/room.h"
#include "ring/pooled.h"
#include "ring/priority.h"

enum { MAX_CHUNK = 1024, CHUNK_BYTES = 8 << 20, TILE = 32, SMALL_ROW = 1024 };

struct job {
    struct rows rows;           /* with NULL `values` for the default priority */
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

/* Writes rows under the run's ids, and returns how many. Small ones go a tile at a time, so that
 * the next tile's lines arrive while this one is copied. */
static inline size_t write_run(Ring *self, const struct values *values, const struct job *job,
                               struct run *run, size_t first, struct claim *claims) {
    struct ring *ring = &self->ring;
    size_t done = 0, counted = 0, tile = ring->stride < SMALL_ROW ? TILE : run->left;
    while (run->left) {
        size_t n = ring_claim(ring, run, tile, claims + done);
        if (n && job->pieces &&
            !pooled_store(ring, claims->slot, job->pieces + first * ring->pool.fields)) {
            ring_abandon(ring, *claims);
            run->skipped = UINT64_MAX; /* another slot would find no blocks either */
            return 0;
        }
        copy_in(self, values, first + done, claims + done, n);
        counted += ring_commit(ring, claims + done, n, &job->rows, first + done);
        done += n;
    }
    if (done) ring_announce(ring, claims, done, counted);
    return done;
}

static inline size_t write_to_ring(Ring *self, const struct values *values, struct job job,
                                   size_t rows, i64 *ids) {
    struct ring *ring = &self->ring;
    size_t chunk = job.pieces ? 1 : chunk_rows(ring, rows), done = 0, unshared_bytes = 0;
    struct claim claims[chunk];
    u32 fallback = priority_default(ring);
    if (!job.rows.values) job.rows.values = &fallback, job.rows.value_step = 0;
    ring_begin(ring);
    for (struct run run = {0}; done < rows && !self->base.closing;) {
        ring_take_ids(ring, Py_MIN(chunk, rows - done), &run);
        size_t n = write_run(self, values, &job, &run, done, claims);
        for (size_t i = 0; i < n; i++) ids[done++] = claims[i].id;
        if (n) run.skipped = run.living = 0;
        if (run.skipped > ring->capacity) break;
        if ((unshared_bytes += n * ring->stride) < CHUNK_BYTES) continue;
        reenter(&self->base, leave_gil(&self->base, unshared_bytes)); /* let other threads run */
        unshared_bytes = 0;
    }
    ring_end(ring);
    return done;
}

/* Returns the rows written: all, unless there is no room or the handle is closed meanwhile. */
static inline size_t write_rows(Ring *self, const struct values *values, const struct job *job,
                                size_t rows, i64 *ids) {
    return self->queue ? write_to_queue(self, values, rows, ids)
                       : write_to_ring(self, values, *job, rows, ids);
}

/* None, one value for all, or one for each row. False with no error set if the count is wrong. */
static inline bool parse_leaf_values(struct rows *rows, PyObject *given, npy_intp count) {
    if (given == Py_None) return true;
    npy_intp n = -1;
    if (!(rows->values = array_data(given, NPY_UINT32, &n, false))) return false;
    rows->value_step = PyArray_NDIM((PyArrayObject *)given) > 0;
    return !rows->value_step || n == count;
}

static inline bool form_suits(const Ring *self, PyObject *form) {
    return (Py_IS_TYPE(form, &FormType) && ((Form *)form)->extent <= self->ring.stride) ||
           PyErr_Format(PyExc_TypeError, "not a form for this ring");
}
