/* Ring's short methods. Reading and writing rows have files of their own. */
#include "python/py_ring.h"

#include "python/py_arrays.h"
#include "python/py_heap.h"
#include "python/py_read.h"
#include "python/py_step.h"
#include "python/py_write.h"
#include "read/select.h"
#include "ring/check.h"
#include "ring/hold.h"
#include "ring/priority.h"
#include "ring/recover.h"
#include "ring/remove.h"
#include "ring/spread.h"
#include "ring/tree_lock.h"
#include "ring/write.h"

static u64 mend(struct seats *seats, u32 number) {
    Ring *self = (Ring *)((char *)seats - offsetof(Ring, base.seats));
    return ring_mend(&self->ring, number);
}

static bool place_pool(struct ring *ring, char *base, u64 size, u64 at) {
    struct pool *pool = &ring->pool;
    if (!pool->fields) return !pool->blocks;
    return pool->block_bytes && pool->references_at % 8 == 0 &&
           pool->references_at + (u64)pool->fields * sizeof(struct reference) <= ring->stride &&
           at % 128 == 0 && at <= size && pool_place(pool, base + at) <= size - at;
}

static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *mapping;
    int lock_fd, probe_fd, episodes;
    u64 head_at, rows_at, pool_at;
    struct ring ring = {0};
    static char *names[] = {"",         "",      "",    "head_at", "rows_at", "capacity", "stride",
                            "episodes", "alpha", "eps", "limiter", "pool",    NULL};
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "OiiKKKKpdd(dLd)(KIIII)", names, &mapping, &lock_fd, &probe_fd, &head_at,
            &rows_at, &ring.capacity, &ring.stride, &episodes, &ring.alpha, &ring.eps,
            &ring.limiter.samples_per_insert, &ring.limiter.min_size, &ring.limiter.tolerance,
            &pool_at, &ring.pool.blocks, &ring.pool.block_bytes, &ring.pool.references_at,
            &ring.pool.fields))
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
    if (!fits || !place_pool(&ring, base, size, pool_at) ||
        (prioritized && !priority_value(&ring, 1, &ring.unit_value))) {
        Py_DECREF(self);
        return PyErr_Format(PyExc_ValueError, "the ring does not fit its segment");
    }
    if (prioritized) tree_place(&ring.tree, ring.capacity, base + tree_at);
    ring.unit_value &= ~GIVEN;
    ring.seats = &self->base.seats;
    ring.head = (struct ring_head *)(base + head_at);
    ring.tree.rows = ring.rows = base + rows_at;
    ring.tree.stride = ring.stride;
    ring.episodes = episodes;
    memcpy(&self->ring, &ring, sizeof ring);
    self->base.seats.mend = mend;
    return (PyObject *)self;
}

static void ring_dealloc(Ring *self) {
    free(self->tallies);
    for (struct notes *next; self->notes; self->notes = next) {
        next = self->notes->next;
        notes_free(self->notes);
    }
    SeatsType.tp_dealloc((PyObject *)self);
}

static bool prioritized(Ring *self) {
    return self->ring.tree.leaves ||
           PyErr_Format(PyExc_ValueError,
                        "this buffer is uniform and keeps no priorities; create it with alpha=0.6, "
                        "or with alpha=0 to accept priorities and still draw uniformly");
}

static PyObject *py_size(Ring *self, PyObject *unused) {
    if (!seated(&self->base)) return NULL;
    seats_patrol(&self->base.seats, MID_CALL);
    if (self->ring.episodes) ring_patrol_now_and_then(&self->ring);
    return PyLong_FromLongLong(ring_size(&self->ring));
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

/* Parses an array of ids and makes an equally long one for the answers. */
static PyObject *answers_for(Ring *self, PyObject *id_array, const i64 **ids, npy_intp *n, int type,
                             void *answers) {
    *n = -1;
    if (!(*ids = array_data(id_array, NPY_INT64, n, false))) return NULL;
    PyObject *array = new_vector(*n, type, answers);
    if (array && !seated(&self->base)) Py_CLEAR(array);
    return array;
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

static PyObject *py_leaf_values(Ring *self, PyObject *id_array) {
    const i64 *ids;
    npy_intp n;
    u32 *values;
    if (!prioritized(self)) return NULL;
    PyObject *array = answers_for(self, id_array, &ids, &n, NPY_UINT32, &values);
    for (npy_intp i = 0; array && i < n; i++) {
        u64 leaf = atomic_load(&self->ring.tree.leaves[slot_of(&self->ring, ids[i])]);
        values[i] = leaf_has_lap(leaf, lap_of(&self->ring, ids[i])) ? (u32)leaf : 0;
    }
    return array;
}

static PyObject *py_total_mass(Ring *self, PyObject *args) {
    i64 least_id = 0;
    if (!PyArg_ParseTuple(args, "|L", &least_id) || !prioritized(self) || !seated(&self->base))
        return NULL;
    struct tree spare;
    const struct tree *tree = tree_acquire(&self->ring, &spare);
    if (!tree) return PyErr_NoMemory();
    double total = selection_mass(&self->ring, tree, least_id);
    tree_release(&self->ring, tree, &spare);
    return PyFloat_FromDouble(total);
}

static PyObject *py_encode_priorities(Ring *self, PyObject *priority_array) {
    npy_intp n = -1;
    const double *priorities = array_data(priority_array, NPY_FLOAT64, &n, false);
    if (!priorities || !prioritized(self)) return NULL;
    PyArrayObject *given = (PyArrayObject *)priority_array;
    PyObject *array = PyArray_SimpleNew(PyArray_NDIM(given), PyArray_DIMS(given), NPY_UINT32);
    if (!array) return NULL;
    size_t good =
        priority_values(&self->ring, priorities, (size_t)n, PyArray_DATA((PyArrayObject *)array));
    if (good < (size_t)n) Py_SETREF(array, PyLong_FromSize_t(good));
    return array;
}

static PyObject *update_priorities(Ring *self, const struct numbers *ids,
                                   const struct numbers *priorities) {
    if (ids->type != I64 || ids->ndim != 1 || priorities->ndim != 1 ||
        priorities->shape[0] != ids->shape[0])
        Py_RETURN_NONE;
    size_t n = (size_t)ids->shape[0];
    const i64 *id = (const i64 *)ids->data;
    for (size_t i = 0; i < n; i++)
        if (id[i] < -1)
            return PyErr_Format(PyExc_ValueError, "ids: expected ids or -1, got %lld", id[i]);
    double *wide = PyMem_Malloc(n * (sizeof(double) + sizeof(u32)));
    if (!wide) return PyErr_NoMemory();
    u32 *values = (u32 *)(wide + n);
    cast(wide, F64, priorities->data, priorities->type, n);
    PyObject *result = NULL;
    if (priority_values(&self->ring, wide, n, values) < n) result = Py_NewRef(Py_None);
    else if (may_write(&self->base))
        result = PyLong_FromSize_t(priority_update(&self->ring, n, id, values));
    PyMem_Free(wide);
    return result;
}

static PyObject *py_update_priorities(Ring *self, PyObject *args) {
    PyObject *id_object, *priority_object;
    if (!PyArg_UnpackTuple(args, "update_priorities", 2, 2, &id_object, &priority_object) ||
        !prioritized(self))
        return NULL;
    struct numbers ids, priorities = {0};
    bool plain = numbers_of(id_object, &ids) && numbers_of(priority_object, &priorities);
    PyObject *result = plain ? update_priorities(self, &ids, &priorities) : Py_NewRef(Py_None);
    Py_XDECREF(ids.owner);
    Py_XDECREF(priorities.owner);
    return result;
}

static PyObject *py_clear(Ring *self, PyObject *unused) {
    if (!may_write(&self->base)) return NULL;
    ring_clear(&self->ring);
    Py_RETURN_NONE;
}

static PyObject *py_seek(Ring *self, PyObject *args) {
    i64 id;
    if (!PyArg_ParseTuple(args, "L", &id) || !may_write(&self->base)) return NULL;
    ring_seek(&self->ring, id);
    Py_RETURN_NONE;
}

static PyObject *py_remove(Ring *self, PyObject *args) {
    i64 id;
    if (!PyArg_ParseTuple(args, "L", &id) || !seated(&self->base)) return NULL;
    return PyBool_FromLong(ring_remove(&self->ring, id));
}

static PyObject *py_default_leaf_value(Ring *self, PyObject *unused) {
    return seated(&self->base) ? PyLong_FromUnsignedLong(priority_default(&self->ring)) : NULL;
}

static PyObject *py_is_full(Ring *self, PyObject *unused) {
    return seated(&self->base) ? PyBool_FromLong(ring_is_full(&self->ring)) : NULL;
}

static PyObject *py_starve(Ring *self, PyObject *unused) {
    if (!seated(&self->base)) return NULL;
    ring_starve(&self->ring);
    Py_RETURN_NONE;
}

static PyObject *py_may_add(Ring *self, PyObject *args) {
    i64 n;
    if (!PyArg_ParseTuple(args, "L", &n) || !seated(&self->base)) return NULL;
    return PyBool_FromLong(ring_may_add(&self->ring, n));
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
    if (!ring_hold(&self->ring, &grid, spread ? hold_spread : hold_neighbours, &self->base.random))
        Py_RETURN_NONE;
    return Py_BuildValue("KK", grid.first, grid.step);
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
    for (npy_intp i = 0; i < words / 3; i++) ring_end_chain(&self->ring, &chains[i], deferring);
    if (deferring) count_up(&self->base.seats.mine->busy, (u32)-DEFERRING);
    Py_RETURN_NONE;
}

static PyObject *py_check(Ring *self, PyObject *unused) {
    if (!seated(&self->base)) return NULL;
    i64 slot;
    const char *broken = ring_check(&self->ring, &slot);
    return broken ? Py_BuildValue("sL", broken, slot) : Py_NewRef(Py_None);
}

static PyMethodDef ring_methods[] = {
    METHOD("write_one", py_write_one, METH_FASTCALL),
    METHOD("write_many", py_write_many, METH_FASTCALL),
    METHOD("write_step", py_write_step, METH_FASTCALL),
    METHOD("update", py_update, METH_VARARGS),
    METHOD("sample", py_sample, METH_FASTCALL),
    METHOD("refill", py_refill, METH_FASTCALL),
    METHOD("read", py_read, METH_VARARGS),
    METHOD("newest", py_newest, METH_VARARGS),
    METHOD("fetch", py_fetch, METH_VARARGS),
    METHOD("is_full", py_is_full, METH_NOARGS),
    METHOD("starve", py_starve, METH_NOARGS),
    METHOD("size", py_size, METH_NOARGS),
    METHOD("glance", py_glance, METH_NOARGS),
    METHOD("span", py_span, METH_NOARGS),
    METHOD("occupants", py_occupants, METH_O),
    METHOD("stamps", py_stamps, METH_O),
    METHOD("leaf_values", py_leaf_values, METH_O),
    METHOD("total_mass", py_total_mass, METH_VARARGS),
    METHOD("encode_priorities", py_encode_priorities, METH_O),
    METHOD("update_priorities", py_update_priorities, METH_VARARGS),
    METHOD("clear", py_clear, METH_NOARGS),
    METHOD("seek", py_seek, METH_VARARGS),
    METHOD("remove", py_remove, METH_VARARGS),
    METHOD("heap_store", py_heap_store, METH_VARARGS),
    METHOD("heap_fetch", py_heap_fetch, METH_VARARGS),
    METHOD("default_leaf_value", py_default_leaf_value, METH_NOARGS),
    METHOD("may_add", py_may_add, METH_VARARGS),
    METHOD("may_sample", py_may_sample, METH_VARARGS),
    METHOD("hold", py_hold, METH_VARARGS),
    METHOD("release", py_release, METH_VARARGS),
    METHOD("begin_deferring", py_begin_deferring, METH_NOARGS),
    METHOD("end_chains", py_end_chains, METH_VARARGS),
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
