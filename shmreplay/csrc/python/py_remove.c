/* The methods of Ring that take rows out. */
#include "python/exports.h"

#include "python/py_store.h"
#include "ring/evict.h"
#include "ring/limiter.h"
#include "ring/remove.h"

PyObject *py_clear(Ring *self, PyObject *unused) {
    if (!may_write(&self->base) || !stores_map_all(self)) return NULL;
    double backlog = limiter_backlog(&self->ring);
    ring_clear(&self->ring);
    limiter_start(&self->ring, NULL, backlog); /* so the refill does not count against writers */
    while (self->ring.stored.fields && ring_evict_cleared(&self->ring)) {}
    Py_RETURN_NONE;
}

PyObject *py_mark_removed(Ring *self, PyObject *id_array) {
    npy_intp n = -1;
    const i64 *ids = array_data(id_array, NPY_INT64, &n, false);
    if (!ids || !may_write(&self->base)) return NULL;
    for (npy_intp i = 0; i < n; i++) ring_mark_removed(&self->ring, ids[i]);
    atomic_fetch_add(&self->ring.head->removals, n > 0);
    Py_RETURN_NONE;
}

PyObject *py_evict(Ring *self, PyObject *args) {
    i64 id;
    if (!PyArg_ParseTuple(args, "L", &id) || !seated(&self->base)) return NULL;
    raise_to(&self->ring.head->gaps_end, id + 1);
    return PyBool_FromLong(ring_evict(&self->ring, id));
}

PyObject *py_episode_rows(Ring *self, PyObject *args) {
    PyObject *id_array;
    u32 stack;
    int openings_too;
    npy_intp n = -1;
    const i64 *ids;
    if (!PyArg_ParseTuple(args, "OIp", &id_array, &stack, &openings_too) ||
        !(ids = array_data(id_array, NPY_INT64, &n, false)) || !has_episodes(self) ||
        !seated(&self->base))
        return NULL;
    struct list rows = {0};
    bool listed = ring_episode_rows(&self->ring, stack, ids, (size_t)n, openings_too, &rows);
    PyObject *array = listed ? vector_of(rows.items, rows.n) : PyErr_NoMemory();
    list_free(&rows);
    return array;
}

PyObject *py_removals(Ring *self, PyObject *unused) {
    if (!is_open(&self->base)) return NULL;
    return PyLong_FromUnsignedLongLong(load_acquire(&self->ring.head->removals));
}

PyObject *py_remove(Ring *self, PyObject *args) {
    PyObject *id_array;
    int insists;
    npy_intp n = -1;
    i64 *ids;
    if (!PyArg_ParseTuple(args, "Op", &id_array, &insists) ||
        !(ids = array_data(id_array, NPY_INT64, &n, true)) || !may_write(&self->base) ||
        !stores_map_all(self))
        return NULL;
    if (ring_any_is_taken(&self->ring, ids, (size_t)n) && !insists)
        return Py_BuildValue("iO", 0, Py_True);
    size_t counted = ring_remove(&self->ring, ids, (size_t)n);
    note_stored(counted);
    bool any_is_left = false;
    for (npy_intp i = 0; i < n; i++) any_is_left |= ids[i] >= 0;
    return Py_BuildValue("nN", (Py_ssize_t)counted, PyBool_FromLong(any_is_left));
}
