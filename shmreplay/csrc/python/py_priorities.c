/* The methods of Ring that read and set priorities. */
#include "python/exports.h"

#include "python/py_arrays.h"
#include "read/select.h"
#include "ring/priority.h"
#include "ring/tree_lock.h"

bool prioritized(Ring *self) {
    return self->ring.tree.leaves ||
           PyErr_Format(PyExc_ValueError,
                        "this buffer is uniform and keeps no priorities; create it with alpha=0.6, "
                        "or with alpha=0 to accept priorities and still draw uniformly");
}

PyObject *py_leaf_values(Ring *self, PyObject *id_array) {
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

PyObject *py_total_mass(Ring *self, PyObject *args) {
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
