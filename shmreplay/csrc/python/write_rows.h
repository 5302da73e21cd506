/* Stage, claim, copy, commit: the loop behind every write. It is inline so that one row is a
 * special case. */
#pragma once

#include "python/py_arrays.h"
#include "python/py_staging.h"
#include "queue/room.h"
#include "ring/limiter.h"
#include "ring/outbox.h"
#include "ring/priority.h"
#include "ring/stored.h"

enum { MAX_CHUNK = 1024, CHUNK_BYTES = 8 << 20, TILE = 32, SMALL_ROW = 1024 };

/* Rows of one form, which are written in order. */
struct pass {
    const struct values *values;
    struct rows rows; /* with NULL `values` for the default priority */
    size_t n, done;
    i64 *ids;
    i64 *claimed; /* or NULL: gets each id before its commit, for a successor if we die */
};

/* All that one call writes. */
struct write {
    Ring *ring;
    PyObject *timeout;
    size_t limited;                    /* the rows that a rate limiter is asked about */
    struct pass *first, *passes, *end; /* the second moves on as they are done */
    /* The rest is for a write that is not done at once. */
    struct staging *staging; /* in a ring with stores */
    bool is_all_or_nothing;  /* so no row is written until each is sure to fit */
    bool (*advance)(struct write *write, struct shortage *shortage); /* as write_on */
};

static inline struct write write_of(Ring *ring, PyObject *timeout, size_t limited,
                                    struct pass *pass) {
    return (struct write){ring, timeout, limited, pass, pass, .end = pass + 1};
}

/* Claimed slots cannot be sampled, so a chunk is a small part of the ring. */
static inline size_t chunk_rows(const struct ring *ring, size_t rows) {
    if (rows < 2) return 1;
    size_t most = Py_MIN(Py_MIN(CHUNK_BYTES / ring->stride, ring->capacity / 4), MAX_CHUNK);
    return most ? Py_MIN(rows, most) : 1;
}

/* `staged` is NULL in a ring without stores. */
static inline void copy_in(Ring *self, const struct values *values, size_t first_row,
                           struct reference *staged, const struct claim *claims, size_t n) {
    for (size_t i = 0; staged && i < n; i++)
        stored_adopt(&self->ring, claims[i].slot, staged + i * self->ring.stored.fields);
    PyThreadState *state = leave_gil(&self->base, 2 * n * self->ring.stride);
    values_copy(values, &self->ring, (Py_ssize_t)first_row, claims, n);
    reenter(&self->base, state);
}

/* A consumer that finds the queue shut down and empty has finished. So a row is acknowledged only
 * if the queue is still open after its append. Returns whether to go on. */
static inline bool append_run(Ring *self, struct pass *pass, size_t most, struct reference *staged,
                              struct claim *claims) {
    struct control *control = self->base.seats.control;
    size_t n = queue_claim(self->queue, most, claims);
    if (!n) return false;
    copy_in(self, pass->values, pass->done, staged, claims, n);
    bool open = true;
    for (size_t i = 0; i < n; i++) {
        i64 id = queue_commit(self->queue, claims[i]);
        open =
            open && id >= 0 && (!atomic_load(&control->shut_down) || self->base.outlasts_shutdown);
        if (open) pass->ids[pass->done++] = id;
    }
    bell_ring(control);
    return open;
}

/* Takes ids for so many rows, and writes those whose slots are free. Small ones go a tile at a
 * time, so that the next tile's lines arrive while this one is copied. Returns whether to go on. */
static inline bool write_run(Ring *self, struct pass *pass, size_t most, struct reference *staged,
                             struct claim *claims, struct run *run) {
    struct ring *ring = &self->ring;
    struct rows rows = pass->rows;
    u32 fallback = priority_default(ring);
    if (!rows.values) rows.values = &fallback, rows.value_step = 0;
    ring_take_ids(ring, most, run);
    /* An outbox that is shut down has sent its last row once it has got to the cursor. */
    if (ring->gate && (!run->left || atomic_load(&ring->seats->control->shut_down))) return false;
    size_t got = 0, counted = 0, tile = ring->stride < SMALL_ROW ? TILE : most;
    while (run->left) {
        size_t n = ring_claim(ring, run, tile, claims + got);
        for (size_t i = got; pass->claimed && i < got + n; i++)
            pass->claimed[pass->done + i] = claims[i].id;
        copy_in(self, pass->values, pass->done + got,
                staged ? staged + got * ring->stored.fields : NULL, claims + got, n);
        counted += ring_commit(ring, claims + got, n, &rows, pass->done + got);
        got += n;
    }
    if (!got) return run->skipped <= ring->capacity;
    ring_announce(ring, claims, got, counted, rows.are_imported);
    for (size_t i = 0; i < got; i++) pass->ids[pass->done++] = claims[i].id;
    run->skipped = run->living = 0;
    return true;
}

/* False if it ran out of room, or the handle was closed meanwhile. It can then go on later. */
static inline bool write_pass(Ring *self, struct staging *staging, struct pass *pass,
                              struct shortage *shortage) {
    struct ring *ring = &self->ring;
    size_t fields = staging ? ring->stored.fields : 0,
           chunk = chunk_rows(ring, pass->n - pass->done);
    if (fields) chunk = Py_MIN(chunk, most_staged_rows(self));
    struct claim claims[chunk];
    struct reference staged[chunk * fields + 1];
    size_t start = pass->done, end = start; /* the rows that are staged */
    size_t unshared_bytes = 0;
    struct run run = {0};
    ring_begin(ring);
    for (bool go_on = true; go_on && pass->done < pass->n && !self->base.closing;) {
        if (pass->done == end) {
            size_t n = Py_MIN(chunk, pass->n - (start = end));
            if (fields && self->queue) n = queue_free_slots(self->queue, n);
            end += fields ? stage_rows(staging, pass->values, start, n, staged, -1, shortage) : n;
            if (end == start) break;
            unshared_bytes += n * (ring->stride + fields * SMALL_ROW);
        }
        struct reference *next = fields ? staged + (pass->done - start) * fields : NULL;
        go_on = self->queue ? append_run(self, pass, end - pass->done, next, claims)
                            : write_run(self, pass, end - pass->done, next, claims, &run);
        if (unshared_bytes < CHUNK_BYTES) continue;
        reenter(&self->base, leave_gil(&self->base, unshared_bytes)); /* let other threads run */
        unshared_bytes = 0;
    }
    if (fields && pass->done < end) stored_discard(ring, staged, end - start);
    ring_end(ring);
    return pass->done == pass->n;
}

static inline bool write_on(struct write *write, struct shortage *shortage) {
    if (!outbox_admits(&write->ring->ring) && write->limited && !write->first->done) return false;
    while (write->passes < write->end &&
           write_pass(write->ring, write->staging, write->passes, shortage))
        write->passes++;
    return write->passes == write->end;
}

/* In py_write.c. Both are false with an error set. */
bool write_patiently(struct write write, bool ask_limiter); /* Python waits, and calls back */
bool write_with_stores(struct write write);

static inline bool write_all(struct write write) {
    if (!may_add(&write.ring->base)) return false;
    users_note_add(&write.ring->base.users, &write.ring->base.seats);
    if (write.ring->ring.stored.fields) return write_with_stores(write);
    bool allowed = !write.limited || ring_may_add(&write.ring->ring, (i64)write.limited);
    return (allowed && write_on(&write, &(struct shortage){0})) || write_patiently(write, !allowed);
}

/* None, one value for all, or one for each row. False with no error set if the count is wrong. */
static inline bool parse_leaf_values(struct rows *rows, PyObject *given, npy_intp count) {
    if (given == Py_None) return true;
    npy_intp n = -1;
    if (!(rows->values = array_data(given, NPY_UINT32, &n, false))) return false;
    rows->value_step = PyArray_NDIM((PyArrayObject *)given) > 0;
    return !rows->value_step || n == count;
}

/* In py_write.c. False with no error set if there is not one row for each environment. */
bool parse_links(struct rows *rows, PyObject *links, npy_intp count);

static inline bool form_suits(const Ring *self, PyObject *form) {
    return (Py_IS_TYPE(form, &FormType) && ((Form *)form)->extent <= self->ring.stride) ||
           PyErr_Format(PyExc_TypeError, "not a form for this ring");
}

/* What a write returns when its arguments are unusual, for Python to convert or to refuse. */
static inline PyObject *unusual(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }
