/* Ring's short methods. Reading, writing and priorities have files of their own. */
#include "python/exports.h"

#include "python/py_arrays.h"
#include "python/py_store.h"
#include "base/list.h"
#include "ring/hold.h"
#include "ring/limiter.h"
#include "ring/priority.h"
#include "ring/recover.h"
#include "ring/tree_lock.h"
#include "ring/write.h"

static u64 mend(struct seats *seats, u32 number) {
    Ring *self = (Ring *)((char *)seats - offsetof(Ring, base.seats));
    return ring_mend(&self->ring, number);
}

/* It has what room there is between the tree and the rows. */
static void place_change_log(struct ring *ring, char *start) {
    u64 entries = (u64)(ring->rows - start) / sizeof(u64);
    ring->changes.entries = entries ? (_Atomic u64 *)start : &ring->head->only_change;
    ring->changes.bits = 63 - __builtin_clzll(entries | 1);
}

static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *mapping, *stores;
    int lock_fd, probe_fd, episodes;
    u64 head_at, rows_at;
    struct ring ring = {0};
    static char *names[] = {"",         "",      "",    "head_at", "rows_at", "capacity", "stride",
                            "episodes", "alpha", "eps", "limiter", "stores",  NULL};
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OiiKKKKpdd(dLd)O", names, &mapping, &lock_fd,
                                     &probe_fd, &head_at, &rows_at, &ring.capacity, &ring.stride,
                                     &episodes, &ring.alpha, &ring.eps,
                                     &ring.limiter.samples_per_insert, &ring.limiter.min_size,
                                     &ring.limiter.tolerance, &stores))
        return NULL;
    Ring *self = (Ring *)type->tp_alloc(type, 0);
    if (!self || !seats_init(&self->base, mapping, lock_fd, probe_fd))
        return Py_XDECREF(self), NULL;

    char *base = self->base.mapping->base;
    u64 size = self->base.mapping->size, tree_at = head_at + sizeof(struct ring_head);
    bool prioritized = ring.alpha >= 0;
    bool fits =
        ring.capacity - 1 < MAX_CAPACITY && ring.stride % 8 == 0 &&
        ring.stride >= (episodes ? sizeof(struct step) : sizeof(struct row)) &&
        head_at >= SEATS_END && head_at <= size && (head_at | rows_at) % 128 == 0 &&
        rows_at <= size && ring.stride <= (size - rows_at) / ring.capacity &&
        tree_at + (prioritized ? tree_place(&ring.tree, ring.capacity, NULL) : 0) <= rows_at;
    if (!fits || (prioritized && !priority_value(&ring, 1, &ring.unit_value))) {
        Py_DECREF(self);
        return PyErr_Format(PyExc_ValueError, "the ring does not fit its segment");
    }
    size_t tree_bytes = prioritized ? tree_place(&ring.tree, ring.capacity, base + tree_at) : 0;
    ring.unit_value &= ~GIVEN;
    ring.limiter.origin = (double)ring.limiter.min_size * ring.limiter.samples_per_insert;
    ring.seats = &self->base.seats;
    ring.head = (struct ring_head *)(base + head_at);
    ring.tree.rows = ring.rows = base + rows_at;
    ring.tree.stride = ring.stride;
    ring.episodes = episodes;
    place_change_log(&ring, base + tree_at + tree_bytes);
    memcpy(&self->ring, &ring, sizeof ring);
    self->base.seats.mend = mend;
    if (!stores_open(self, stores)) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *py_close(Ring *self, PyObject *unused) {
    PyObject *closed = seats_close(&self->base, NULL);
    if (closed != Py_True) return closed;
    stores_close(self);
    Py_CLEAR(self->waiter);
    return closed;
}

static PyObject *py_wait_with(Ring *self, PyObject *waiter) {
    Py_XSETREF(self->waiter, Py_NewRef(waiter));
    Py_RETURN_NONE;
}

static void ring_dealloc(Ring *self) {
    stores_close(self);
    PyMem_Free(self->ring.stored.in);
    Py_XDECREF(self->waiter);
    free(self->tallies), free(self->block_notes);
    for (struct notes *next; self->notes; self->notes = next) {
        next = self->notes->next;
        notes_free(self->notes);
    }
    SeatsType.tp_dealloc((PyObject *)self);
}

static PyObject *py_size(Ring *self, PyObject *unused) {
    if (!seated(&self->base)) return NULL;
    seats_patrol(&self->base.seats, MID_CALL);
    if (self->ring.episodes) ring_patrol_now_and_then(&self->ring);
    return PyLong_FromLongLong(ring_size(&self->ring));
}

static bool has_block_notes(Ring *self) {
    if (!self->block_notes)
        self->block_notes = calloc(unreadable_notes(&self->ring), sizeof *self->block_notes);
    return self->block_notes || PyErr_NoMemory();
}

static PyObject *py_readable_steps(Ring *self, PyObject *args) {
    i64 size;
    u32 stack;
    if (!PyArg_ParseTuple(args, "LI", &size, &stack) || !is_open(&self->base)) return NULL;
    if (!self->ring.episodes || self->ring.head->floor < 0) return PyLong_FromLongLong(size);
    if (!has_block_notes(self)) return NULL;
    size -= unreadable_steps(&self->ring, self->block_notes, stack, NULL);
    return PyLong_FromLongLong(size < 0 ? 0 : size);
}

static PyObject *py_readable_ids(Ring *self, PyObject *args) {
    u32 stack;
    if (!PyArg_ParseTuple(args, "I", &stack) || !seated(&self->base) || !has_block_notes(self))
        return NULL;
    seats_patrol(&self->base.seats, MID_CALL);
    i64 first, *ids;
    u64 span = ring_span(&self->ring, &first), *unreadable;
    PyObject *array = new_vector((npy_intp)span, NPY_INT64, &ids);
    if (!array || !seated(&self->base)) return Py_XDECREF(array), NULL;
    if (!(unreadable = bits_new(self->ring.capacity))) return Py_DECREF(array), PyErr_NoMemory();
    if (self->ring.episodes) unreadable_steps(&self->ring, self->block_notes, stack, unreadable);
    PyThreadState *state = leave_gil(&self->base, 64 * span);
    size_t n = readable_ids(&self->ring, unreadable, first, span, ids);
    reenter(&self->base, state);
    free(unreadable);
    Py_SETREF(array, PySequence_GetSlice(array, 0, (Py_ssize_t)n));
    return array;
}

static PyObject *py_note_gap(Ring *self, PyObject *unused) {
    if (!seated(&self->base)) return NULL;
    raise_to(&self->ring.head->gaps_end, atomic_load(&self->ring.head->cursor));
    Py_RETURN_NONE;
}

/* For onlookers, who have no seat and change nothing, not even to settle a clear. */
static PyObject *py_glance(Ring *self, PyObject *unused) {
    if (!is_open(&self->base)) return NULL;
    return PyLong_FromLongLong(self->ring.head->floor < 0 ? 0 : ring_size(&self->ring));
}

static PyObject *py_span(Ring *self, PyObject *unused) {
    if (!seated(&self->base)) return NULL;
    i64 first;
    u64 span = ring_span(&self->ring, &first);
    return Py_BuildValue("LLLL", first, first + (i64)span, (i64)self->ring.head->gaps_end,
                         (i64)self->ring.head->evicted);
}

static PyObject *py_occupants(Ring *self, PyObject *id_array) {
    const i64 *places;
    npy_intp n;
    i64 *ids;
    PyObject *array = answers_for(self, id_array, &places, &n, NPY_INT64, &ids);
    if (!array) return NULL;
    i64 floor = ring_floor(&self->ring);
    for (npy_intp i = 0; i < n; i++) {
        if (i + 16 < n)
            __builtin_prefetch(row_at(&self->ring, slot_of(&self->ring, places[i + 16])));
        u64 stamp;
        ids[i] = ring_id_at(&self->ring, slot_of(&self->ring, places[i]), floor, &stamp);
        if (state_of(stamp) == WRITING) ids[i] = -2;
        if (row_was_removed(row_at(&self->ring, slot_of(&self->ring, places[i])), stamp, places[i]))
            ids[i] = -3;
    }
    return array;
}

static PyObject *py_stamps(Ring *self, PyObject *id_array) {
    const i64 *ids;
    npy_intp n;
    u64 *stamps;
    PyObject *array = answers_for(self, id_array, &ids, &n, NPY_INT64, &stamps);
    if (!array) return NULL;
    atomic_thread_fence(memory_order_acquire); /* the caller may be validating what it has read */
    i64 floor = ring_floor(&self->ring);
    for (npy_intp i = 0; i < n; i++) {
        if (i + 16 < n) __builtin_prefetch(row_at(&self->ring, slot_of(&self->ring, ids[i + 16])));
        i64 id = ring_id_at(&self->ring, slot_of(&self->ring, ids[i]), floor, &stamps[i]);
        if (id < 0 || id != ids[i]) stamps[i] = 0;
    }
    return array;
}

static PyObject *py_seek(Ring *self, PyObject *args) {
    i64 id;
    if (!PyArg_ParseTuple(args, "L", &id) || !may_write(&self->base)) return NULL;
    ring_seek(&self->ring, id);
    Py_RETURN_NONE;
}

static PyObject *py_is_full(Ring *self, PyObject *unused) {
    return seated(&self->base) ? PyBool_FromLong(ring_is_full(&self->ring)) : NULL;
}

static PyObject *py_starve(Ring *self, PyObject *unused) {
    if (!seated(&self->base)) return NULL;
    limiter_starve(&self->ring);
    Py_RETURN_NONE;
}

static PyObject *py_limiter(Ring *self, PyObject *unused) {
    if (!is_open(&self->base)) return NULL;
    const struct limiter *limiter = limiter_of(&self->ring);
    if (!limiter->samples_per_insert) Py_RETURN_NONE;
    return Py_BuildValue("dLd", limiter->samples_per_insert, limiter->min_size, limiter->tolerance);
}

static PyObject *py_backlog(Ring *self, PyObject *unused) {
    return seated(&self->base) ? PyFloat_FromDouble(limiter_backlog(&self->ring)) : NULL;
}

static PyObject *py_start_limiter(Ring *self, PyObject *args) {
    struct limiter limiter = {.min_size = -1};
    double backlog;
    if (!PyArg_ParseTuple(args, "d|(dLd)", &backlog, &limiter.samples_per_insert, &limiter.min_size,
                          &limiter.tolerance) ||
        !seated(&self->base))
        return NULL;
    return PyBool_FromLong(
        limiter_start(&self->ring, limiter.min_size < 0 ? NULL : &limiter, backlog));
}

static PyObject *py_may_add(Ring *self, PyObject *args) {
    i64 n;
    if (!PyArg_ParseTuple(args, "L", &n) || !seated(&self->base)) return NULL;
    return PyBool_FromLong(ring_may_add(&self->ring, n));
}

static PyObject *py_has_min_size(Ring *self, PyObject *unused) {
    return seated(&self->base) ? PyBool_FromLong(ring_has_min_size(&self->ring)) : NULL;
}

static PyObject *py_may_sample(Ring *self, PyObject *args) {
    u32 n;
    if (!PyArg_ParseTuple(args, "I", &n) || !seated(&self->base)) return NULL;
    return PyBool_FromLong(ring_may_sample(&self->ring, n));
}

static PyObject *py_hold(Ring *self, PyObject *args) {
    u32 n;
    int spread;
    if (!PyArg_ParseTuple(args, "Ip", &n, &spread) || !seated(&self->base)) return NULL;
    if (n < 1 || n > self->ring.capacity) return PyErr_Format(PyExc_ValueError, "not a grid");
    struct grid grid = {.n = n};
    struct leftover leftover = {0};
    if (spread && !spread_choose(&self->ring, &grid, &leftover, &self->base.random)) Py_RETURN_NONE;
    if (!leftover.taken && ring_hold(&self->ring, &grid, spread, &self->base.random))
        return Py_BuildValue("KK", grid.first, grid.step);
    if (!spread) Py_RETURN_NONE;
    i64 *slots;
    PyObject *array = new_vector(n, NPY_INT64, &slots);
    if (array) spread_slots(grid, leftover, slots, &self->base.random);
    return array;
}

static PyObject *py_release(Ring *self, PyObject *args) {
    u32 first, step, n;
    if (!PyArg_ParseTuple(args, "III", &first, &step, &n)) return NULL;
    if (!n || first + (u64)(n - 1) * step >= self->ring.capacity)
        return PyErr_Format(PyExc_ValueError, "not a grid");
    if (self->base.seats.mine) /* closing releases too */
        ring_release(&self->ring, (struct grid){first, step, n});
    Py_RETURN_NONE;
}

static PyObject *py_begin_deferring(Ring *self, PyObject *unused) {
    if (!prioritized(self) || !seated(&self->base)) return NULL;
    count_up(&self->base.seats.mine->busy, DEFERRING);
    Py_RETURN_NONE;
}

static PyObject *py_end_chains(Ring *self, PyObject *args) {
    PyObject *array;
    int deferring;
    npy_intp words = -1;
    if (!PyArg_ParseTuple(args, "Op", &array, &deferring)) return NULL;
    struct chain *chains = array_data(array, NPY_INT64, &words, true);
    if (!chains || (deferring && !prioritized(self))) return NULL;
    if (!self->base.seats.mine || !self->ring.episodes) Py_RETURN_NONE; /* closing ends them too */
    for (npy_intp i = 0; i < words / CHAIN_WORDS; i++)
        ring_end_chain(&self->ring, &chains[i], deferring);
    if (deferring) count_up(&self->base.seats.mine->busy, (u32)-DEFERRING);
    Py_RETURN_NONE;
}

static PyObject *py_check(Ring *self, PyObject *unused) {
    if (!seated(&self->base) || !stores_map_all(self)) return NULL;
    i64 slot;
    const char *broken = ring_check(&self->ring, &slot);
    return broken ? Py_BuildValue("sL", broken, slot) : Py_NewRef(Py_None);
}

static PyMethodDef ring_methods[] = {
    METHOD("close", py_close, METH_NOARGS),
    METHOD("wait_with", py_wait_with, METH_O),
    METHOD("write", py_write, METH_FASTCALL),
    METHOD("step", py_step, METH_FASTCALL),
    METHOD("open_episodes", py_open_episodes, METH_VARARGS),
    METHOD("add_episode", py_add_episode, METH_VARARGS),
    METHOD("require_room", py_require_room, METH_VARARGS),
    METHOD("update", py_update, METH_VARARGS),
    METHOD("sample", py_sample, METH_FASTCALL),
    METHOD("read", py_read, METH_VARARGS),
    METHOD("rows_scanned", py_rows_scanned, METH_NOARGS),
    METHOD("fetch", py_fetch, METH_VARARGS),
    METHOD("drawable_ids", py_drawable_ids, METH_VARARGS),
    METHOD("episode_table", py_episode_table, METH_VARARGS),
    METHOD("newest", py_newest, METH_VARARGS),
    METHOD("collected", py_collected, METH_NOARGS),
    METHOD("totals", py_totals, METH_NOARGS),
    METHOD("count_sampled", py_count_sampled, METH_FASTCALL),
    METHOD("is_full", py_is_full, METH_NOARGS),
    METHOD("starve", py_starve, METH_NOARGS),
    METHOD("size", py_size, METH_NOARGS),
    METHOD("readable_steps", py_readable_steps, METH_VARARGS),
    METHOD("readable_ids", py_readable_ids, METH_VARARGS),
    METHOD("note_gap", py_note_gap, METH_NOARGS),
    METHOD("glance", py_glance, METH_NOARGS),
    METHOD("span", py_span, METH_NOARGS),
    METHOD("occupants", py_occupants, METH_O),
    METHOD("stamps", py_stamps, METH_O),
    METHOD("leaf_values", py_leaf_values, METH_O),
    METHOD("set_probabilities", py_set_probabilities, METH_O),
    METHOD("total_mass", py_total_mass, METH_VARARGS),
    METHOD("encode_priorities", py_encode_priorities, METH_O),
    METHOD("update_priorities", py_update_priorities, METH_VARARGS),
    METHOD("set_leaf_values", py_set_leaf_values, METH_VARARGS),
    METHOD("clear", py_clear, METH_NOARGS),
    METHOD("seek", py_seek, METH_VARARGS),
    METHOD("mark_removed", py_mark_removed, METH_O),
    METHOD("evict", py_evict, METH_VARARGS),
    METHOD("episode_rows", py_episode_rows, METH_VARARGS),
    METHOD("removals", py_removals, METH_NOARGS),
    METHOD("remove", py_remove, METH_VARARGS),
    METHOD("ask_for_a_pause", py_ask_for_a_pause, METH_NOARGS),
    METHOD("expect_new_rewards", py_expect_new_rewards, METH_NOARGS),
    METHOD("map_store", py_map_store, METH_VARARGS),
    METHOD("grow", py_grow, METH_VARARGS),
    METHOD("make_do", py_make_do, METH_VARARGS),
    METHOD("stored_bytes", py_stored_bytes, METH_VARARGS),
    METHOD("store_totals", py_store_totals, METH_NOARGS),
    METHOD("default_leaf_value", py_default_leaf_value, METH_NOARGS),
    METHOD("limiter", py_limiter, METH_NOARGS),
    METHOD("backlog", py_backlog, METH_NOARGS),
    METHOD("start_limiter", py_start_limiter, METH_VARARGS),
    METHOD("may_add", py_may_add, METH_VARARGS),
    METHOD("has_min_size", py_has_min_size, METH_NOARGS),
    METHOD("may_sample", py_may_sample, METH_VARARGS),
    METHOD("hold", py_hold, METH_VARARGS),
    METHOD("release", py_release, METH_VARARGS),
    METHOD("begin_deferring", py_begin_deferring, METH_NOARGS),
    METHOD("end_chains", py_end_chains, METH_VARARGS),
    METHOD("use_gate", py_use_gate, METH_VARARGS),
    METHOD("give_up_ids", py_give_up_ids, METH_VARARGS),
    METHOD("pack", py_pack, METH_VARARGS),
    METHOD("unpack", py_unpack, METH_VARARGS),
    METHOD("check", py_check, METH_NOARGS),
    {0},
};

PyTypeObject RingType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Ring",
    .tp_basicsize = sizeof(Ring),
    .tp_base = &SeatsType,
    .tp_new = ring_new,
    .tp_dealloc = (destructor)ring_dealloc,
    .tp_methods = ring_methods,
};
