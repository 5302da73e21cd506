#include "python/py_write.h"

#include "python/py_arrays.h"
#include "python/write_rows.h"

/* False with no error set if there is not one row for each lane: Python says so. */
static bool parse_links(struct rows *rows, PyObject *links, npy_intp count) {
    PyObject *chains, *lanes, *indexes;
    if (!PyArg_UnpackTuple(links, "links", 3, 3, &chains, &lanes, &indexes)) return false;
    if (indexes != Py_None && !(rows->indexes = array_data(indexes, NPY_INT64, &count, false)))
        return false;
    npy_intp words = -1, n = -1;
    if (!(rows->chains = array_data(chains, NPY_INT64, &words, true))) return false;
    if (lanes != Py_None &&
        (!(rows->lanes = array_data(lanes, NPY_INT64, &n, false)) || n != count))
        return false;
    for (npy_intp row = 0; row < count; row++)
        if ((u64)(rows->lanes ? rows->lanes[row] : 0) >= (u64)words / 3)
            return PyErr_Format(PyExc_IndexError, "no such chain");
    return true;
}

/* The arguments of write_one and write_many. */
enum { FORM, POSITIONAL, NAMED, LIMITED, LEAF_VALUES, LINKS, PIECES };

static bool arguments_suit(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != PIECES + !!self->ring.pool.fields)
        return PyErr_Format(PyExc_TypeError, "a write takes 6 arguments, and pieces for a pool");
    return form_suits(self, args[FORM]) && look_around_now_and_then(&self->base);
}

/* From a tuple of bytes or None, for each row and each of the pool's fields. Free the result. */
static struct piece *parse_pieces(const struct ring *ring, PyObject *tuple, Py_ssize_t rows) {
    Py_ssize_t n = rows * ring->pool.fields;
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) != n)
        return PyErr_Format(PyExc_ValueError, "not pieces for this ring"), NULL;
    struct piece *pieces = PyMem_Calloc((size_t)n + 1, sizeof *pieces);
    for (Py_ssize_t i = 0; pieces && i < n; i++) {
        PyObject *item = PyTuple_GET_ITEM(tuple, i);
        if (PyBytes_Check(item))
            pieces[i] = (struct piece){PyBytes_AS_STRING(item), (u32)PyBytes_GET_SIZE(item)};
    }
    return pieces ? pieces : (struct piece *)PyErr_NoMemory();
}

/* Returns how many rows were written. With none, an error may be set. */
static size_t write_values(Ring *self, const struct values *values, PyObject *const *args,
                           i64 *ids) {
    struct job job = {0};
    if (!parse_leaf_values(&job.rows, args[LEAF_VALUES], values->rows)) return 0;
    if (self->ring.episodes && !parse_links(&job.rows, args[LINKS], values->rows)) return 0;
    if (!may_write(&self->base)) return 0;
    if (args[LIMITED] == Py_True && !ring_may_add(&self->ring, values->rows)) return 0;
    struct piece *pieces = NULL;
    if (self->ring.pool.fields &&
        !(job.pieces = pieces = parse_pieces(&self->ring, args[PIECES], values->rows)))
        return 0;
    size_t written = write_rows(self, values, &job, (size_t)values->rows, ids);
    PyMem_Free(pieces);
    return written;
}

PyObject *py_write_one(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (!arguments_suit(self, args, nargs)) return NULL;
    const Form *form = (Form *)args[FORM];
    struct values values;
    struct source sources[form->columns];
    i64 id = -1;
    if (values_take_call(&values, form, args[POSITIONAL], args[NAMED], false, sources)) {
        write_values(self, &values, args, &id);
        values_release(&values);
    }
    return id < 0 && PyErr_Occurred() ? NULL : PyLong_FromLongLong(id);
}

PyObject *py_write_many(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (!arguments_suit(self, args, nargs)) return NULL;
    const Form *form = (Form *)args[FORM];
    struct values values;
    struct source sources[form->columns];
    if (!values_take_call(&values, form, args[POSITIONAL], args[NAMED], true, sources))
        Py_RETURN_NONE;
    i64 *ids;
    PyObject *result = new_vector(values.rows, NPY_INT64, &ids);
    size_t done = result ? write_values(self, &values, args, ids) : 0;
    for (size_t row = done; done && row < (size_t)values.rows; row++) ids[row] = -1;
    values_release(&values);
    if (done) return result;
    Py_XDECREF(result);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Row by row, so that a reader never finds much of the ring unreadable. */
static PyObject *update_rows(Ring *self, const struct values *values, PyObject *id_array,
                             const struct piece *pieces) {
    npy_intp rows = values->rows;
    const i64 *ids = array_data(id_array, NPY_INT64, &rows, false);
    if (!ids || !may_write(&self->base)) return NULL;
    struct ring *ring = &self->ring;
    size_t updated = 0;
    ring_begin(ring);
    for (npy_intp row = 0; row < rows; row++) {
        struct claim claim;
        if (!ring_claim_stored(ring, ids[row], &claim)) continue;
        bool counted = load_relaxed(&row_at(ring, claim.slot)->stamp) & COUNTED; /* no opening */
        if (counted &&
            (!pieces || pooled_store(ring, claim.slot, pieces + row * ring->pool.fields))) {
            values_copy(values, ring, row, &claim, 1);
            updated++;
        }
        ring_commit_stamp(ring, claim);
    }
    ring_end(ring);
    return PyLong_FromSize_t(updated);
}

PyObject *py_update(Ring *self, PyObject *args) {
    PyObject *form, *positional, *named, *ids, *piece_tuple = NULL;
    if (!PyArg_ParseTuple(args, "OOOO|O", &form, &positional, &named, &ids, &piece_tuple) ||
        !form_suits(self, form))
        return NULL;
    struct values values;
    struct source sources[((Form *)form)->columns];
    if (!values_take_call(&values, (Form *)form, positional, named, true, sources))
        return PyErr_Format(PyExc_ValueError, "the values do not suit the form");
    struct piece *pieces = piece_tuple ? parse_pieces(&self->ring, piece_tuple, values.rows) : NULL;
    PyObject *result = piece_tuple && !pieces ? NULL : update_rows(self, &values, ids, pieces);
    PyMem_Free(pieces);
    values_release(&values);
    return result;
}
