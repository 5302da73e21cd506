/* Ring's `write` and `update`, and the wait behind every write. */
#include "python/exports.h"

#include "python/write_rows.h"

/* None once the write is done. Otherwise: the rows that are, those that are due, and any shortage.
 */
static PyObject *py_go_on(PyObject *capsule, PyObject *unused) {
    struct write *write = PyCapsule_GetContext(capsule);
    struct shortage shortage = {0};
    if (!write) return PyErr_Format(PyExc_RuntimeError, "this write has ended");
    if (!may_write(&write->ring->base)) return NULL;
    if (write_on(write, &shortage)) Py_RETURN_NONE;
    return Py_BuildValue("nnN", write->passes->done, write->passes->n,
                         shortage_as_object(write->ring, shortage));
}

/* The write lives on our stack, and a traceback may keep the function for longer. */
bool write_patiently(struct write write, bool ask_limiter) {
    static PyMethodDef method = METHOD("go_on", py_go_on, METH_NOARGS);
    if (!is_open(&write.ring->base)) return false;
    PyObject *waiter = Py_NewRef(write.ring->waiter ? write.ring->waiter : Py_None), *result = NULL;
    PyObject *capsule = PyCapsule_New(&method, NULL, NULL);
    PyObject *go_on = capsule ? PyCFunction_New(&method, capsule) : NULL;
    if (go_on) {
        PyCapsule_SetContext(capsule, &write);
        result = PyObject_CallFunction(waiter, "OOn", go_on, write.timeout,
                                       ask_limiter ? write.limited : 0);
        PyCapsule_SetContext(capsule, NULL);
    }
    Py_DECREF(waiter), Py_XDECREF(capsule), Py_XDECREF(go_on), Py_XDECREF(result);
    return result;
}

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

enum { FORM, POSITIONAL, NAMED, BATCHED, LIMITED, LEAF_VALUES, LINKS, TIMEOUT, ARGUMENTS };

static PyObject *write_values(Ring *self, const struct values *values, PyObject *const *args) {
    i64 id;
    struct pass pass = {values, .n = (size_t)values->rows, .ids = &id};
    if (!parse_leaf_values(&pass.rows, args[LEAF_VALUES], values->rows) ||
        (self->ring.episodes && !parse_links(&pass.rows, args[LINKS], values->rows)))
        return unusual();
    size_t limited = args[LIMITED] == Py_True ? pass.n : 0;
    struct write write = {self, args[TIMEOUT], limited, &pass, &pass + 1};
    if (!values->batched) return write_all(write) ? PyLong_FromLongLong(id) : NULL;
    PyObject *ids = new_vector(values->rows, NPY_INT64, &pass.ids);
    if (ids && !write_all(write)) Py_CLEAR(ids);
    return ids;
}

PyObject *py_write(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "write() takes 8 arguments");
    if (!form_suits(self, args[FORM]) || !look_around_now_and_then(&self->base)) return NULL;
    const Form *form = (Form *)args[FORM];
    struct values values;
    struct source sources[form->columns];
    if (!values_take_call(&values, form, args[POSITIONAL], args[NAMED], args[BATCHED] == Py_True,
                          sources))
        return unusual();
    PyObject *result = write_values(self, &values, args);
    values_release(&values);
    return result;
}

enum outcome { CHANGED, PASSED_OVER, TAKEN, NO_ROOM };

static enum outcome update_row(Ring *self, const struct values *values, size_t row, i64 id,
                               bool openings_too, struct shortage *shortage) {
    struct ring *ring = &self->ring;
    u64 stamp, slot = slot_of(ring, id);
    if (id < 0 || ring_id_at(ring, slot, ring_floor(ring), &stamp) != id ||
        !(stamp & COUNTED || openings_too))
        return PASSED_OVER;
    struct reference room[ring->stored.fields + 1];
    struct reference *staged = ring->stored.fields && values->form->stored_fields ? room : NULL;
    if (staged && !stage_rows(self, values, row, 1, staged, id, shortage)) return NO_ROOM;
    struct claim claim;
    if (!ring_claim_stored(ring, id, &claim)) {
        if (staged) stored_discard(ring, staged, 1);
        return ring_id_at(ring, slot, ring_floor(ring), &stamp) == id ? TAKEN : PASSED_OVER;
    }
    copy_in(self, values, row, staged, &claim, 1);
    ring_commit_stamp(ring, claim);
    return CHANGED;
}

/* Row by row, so that a reader never finds much of the ring unreadable. */
static PyObject *update_rows(Ring *self, const struct values *values, PyObject *id_array,
                             bool openings_too) {
    npy_intp rows = values->rows;
    i64 *ids = array_data(id_array, NPY_INT64, &rows, true);
    if (!ids || !may_write(&self->base)) return NULL;
    struct shortage shortage = {0};
    size_t changed = 0;
    ring_begin(&self->ring);
    for (size_t row = 0; row < (size_t)rows && !self->base.closing; row++) {
        enum outcome outcome = update_row(self, values, row, ids[row], openings_too, &shortage);
        if (outcome == NO_ROOM) break;
        if (outcome != TAKEN) ids[row] = -1;
        changed += outcome == CHANGED;
    }
    ring_end(&self->ring);
    return Py_BuildValue("nN", changed, shortage_as_object(self, shortage));
}

PyObject *py_update(Ring *self, PyObject *args) {
    PyObject *form, *positional, *named, *ids;
    int openings_too;
    if (!PyArg_ParseTuple(args, "OOOOp", &form, &positional, &named, &ids, &openings_too) ||
        !form_suits(self, form))
        return NULL;
    struct values values;
    struct source sources[((Form *)form)->columns];
    if (!values_take_call(&values, (Form *)form, positional, named, true, sources))
        return PyErr_Format(PyExc_ValueError, "the values do not suit the form");
    PyObject *result = update_rows(self, &values, ids, openings_too);
    values_release(&values);
    return result;
}
