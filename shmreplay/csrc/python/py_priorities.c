/* The methods of Ring that read and set priorities. */
#include "python/exports.h"

#include "python/py_arrays.h"
#include "ring/priority.h"
#include "ring/tree_lock.h"

/* 0 if the slot has passed to another row. */
static u32 leaf_value_of(const struct ring *ring, i64 id) {
    u64 leaf = atomic_load(&ring->tree.leaves[slot_of(ring, id)]);
    return leaf_has_lap(leaf, lap_of(ring, id)) ? (u32)leaf : 0;
}

PyObject *py_leaf_values(Ring *self, PyObject *id_array) {
    const i64 *ids;
    npy_intp n;
    u32 *values;
    if (!prioritized(self)) return NULL;
    PyObject *array = answers_for(self, id_array, &ids, &n, NPY_UINT32, &values);
    for (npy_intp i = 0; array && i < n; i++) values[i] = leaf_value_of(&self->ring, ids[i]);
    return array;
}

/* Of all stored rows; in a uniform ring each has a mass of 1. Negative with an error set. */
static double total_mass(Ring *self) {
    if (!seated(&self->base)) return -1;
    if (!self->ring.tree.leaves) return (double)ring_size(&self->ring);
    struct tree spare;
    const struct tree *tree = tree_acquire(&self->ring, &spare);
    if (!tree) return PyErr_NoMemory(), -1;
    double total = tree_total(tree);
    tree_release(&self->ring, tree, &spare);
    return total;
}

PyObject *py_total_mass(Ring *self, PyObject *unused) {
    double total = total_mass(self);
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(total);
}

PyObject *py_set_probabilities(Ring *self, PyObject *arrays) {
    struct destination to = {.is_ours = true};
    double total = locate_ids_and_odds(arrays, &to) ? total_mass(self) : -1;
    if (PyErr_Occurred()) return NULL;
    double per_mass = total > 0 ? 1 / total : 1;
    for (npy_intp i = 0; i < to.n; i++) {
        double mass = self->ring.tree.leaves ? leaf_mass(leaf_value_of(&self->ring, to.ids[i])) : 1;
        to.probabilities[i] = (float)(mass * per_mass);
    }
    Py_RETURN_NONE;
}

PyObject *py_encode_priorities(Ring *self, PyObject *priority_array) {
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

PyObject *py_update_priorities(Ring *self, PyObject *args) {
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

PyObject *py_set_leaf_values(Ring *self, PyObject *args) {
    PyObject *id_array, *value_array;
    npy_intp n = -1;
    const i64 *ids;
    const u32 *values;
    if (!PyArg_ParseTuple(args, "OO", &id_array, &value_array) || !prioritized(self) ||
        !(ids = array_data(id_array, NPY_INT64, &n, false)) ||
        !(values = array_data(value_array, NPY_UINT32, &n, false)) || !may_write(&self->base))
        return NULL;
    return PyLong_FromSize_t(priority_update(&self->ring, (size_t)n, ids, values));
}

PyObject *py_default_leaf_value(Ring *self, PyObject *unused) {
    return seated(&self->base) ? PyLong_FromUnsignedLong(priority_default(&self->ring)) : NULL;
}
