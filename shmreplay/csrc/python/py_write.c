/* Ring's `write`, and the wait behind every write. */
#include "python/exports.h"

#include "python/write_rows.h"

static bool advance(struct write *write, struct shortage *shortage) {
    if (write->is_all_or_nothing && write->staging && !staging_is_sure(write->staging, shortage))
        return false;
    return write->advance ? write->advance(write, shortage) : write_on(write, shortage);
}

/* None once the write is done. Otherwise: whether some of it is, and any shortage. */
static PyObject *py_go_on(PyObject *capsule, PyObject *unused) {
    struct write *write = PyCapsule_GetContext(capsule);
    struct shortage shortage = {0};
    if (!write) return PyErr_Format(PyExc_RuntimeError, "this write has ended");
    if (!may_write(&write->ring->base)) return NULL;
    if (advance(write, &shortage)) Py_RETURN_NONE;
    bool has_begun = write->first->done;
    return Py_BuildValue("NN", PyBool_FromLong(has_begun),
                         shortage_as_object(write->ring, shortage));
}

/* The write lives on our stack, and a traceback may keep the function for longer. */
bool write_patiently(struct write write, bool ask_limiter) {
    static PyMethodDef method = METHOD("go_on", py_go_on, METH_NOARGS);
    PyObject *waiter = Py_NewRef(write.ring->waiter ? write.ring->waiter : Py_None), *result = NULL;
    PyObject *capsule = is_open(&write.ring->base) ? PyCapsule_New(&method, NULL, NULL) : NULL;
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

/* Most rows are sure to fit as they are. Only the others need be compressed to know. */
static bool prepare(struct write *write) {
    struct staging *staging = write->staging;
    for (struct pass *pass = write->passes; pass < write->end; pass++)
        staging_expect(staging, pass->values, pass->n);
    if (!stores_map_all(write->ring) || !staging_allocate(staging)) return false;
    if (!write->is_all_or_nothing || staging_is_sure(staging, &(struct shortage){0})) return true;
    memset(staging->largest, 0, sizeof staging->largest);
    for (struct pass *pass = write->passes; pass < write->end; pass++)
        staging_measure(staging, pass->values, pass->n);
    return may_write(&write->ring->base);
}

bool write_with_stores(struct write write) {
    struct staging staging;
    if (!write.staging) staging_begin(write.staging = &staging, write.ring);
    bool done = prepare(&write);
    if (done) {
        bool allowed = !write.limited || ring_may_add(&write.ring->ring, (i64)write.limited);
        done =
            (allowed && advance(&write, &(struct shortage){0})) || write_patiently(write, !allowed);
    }
    staging_end(write.staging);
    return done;
}

static bool write_nothing(struct write *write, struct shortage *shortage) { return true; }

PyObject *py_require_room(Ring *self, PyObject *args) {
    PyObject *form, *positional, *named;
    if (!PyArg_ParseTuple(args, "OOO", &form, &positional, &named) || !form_suits(self, form))
        return NULL;
    struct values values;
    struct source sources[((Form *)form)->columns];
    if (!values_take_call(&values, (Form *)form, positional, named, true, sources))
        return PyErr_Format(PyExc_ValueError, "the values do not suit the form");
    struct pass pass = {&values, .n = (size_t)values.rows};
    struct write write = write_of(self, Py_None, 0, &pass);
    write.is_all_or_nothing = true, write.advance = write_nothing;
    bool fits = may_write(&self->base) && (!self->ring.stored.fields || write_with_stores(write));
    values_release(&values);
    return fits ? Py_NewRef(Py_None) : NULL;
}

bool parse_links(struct rows *rows, PyObject *links, npy_intp count) {
    PyObject *chains, *chain_of, *indexes;
    if (!PyArg_UnpackTuple(links, "links", 3, 3, &chains, &chain_of, &indexes)) return false;
    if (indexes != Py_None && !(rows->indexes = array_data(indexes, NPY_INT64, &count, false)))
        return false;
    npy_intp words = -1, n = -1;
    if (!(rows->chains = array_data(chains, NPY_INT64, &words, true))) return false;
    if (chain_of != Py_None &&
        (!(rows->chain_of = array_data(chain_of, NPY_INT64, &n, false)) || n != count))
        return false;
    for (npy_intp row = 0; row < count; row++)
        if ((u64)(rows->chain_of ? rows->chain_of[row] : 0) >= (u64)words / CHAIN_WORDS)
            return PyErr_Format(PyExc_IndexError, "no such chain");
    return true;
}

enum { FORM, POSITIONAL, NAMED, BATCHED, IMPORTED, LEAF_VALUES, LINKS, TIMEOUT, ARGUMENTS };

static PyObject *write_values(Ring *self, const struct values *values, PyObject *const *args) {
    i64 id;
    struct pass pass = {values, .n = (size_t)values->rows, .ids = &id};
    if (!parse_leaf_values(&pass.rows, args[LEAF_VALUES], values->rows) ||
        (self->ring.episodes && !parse_links(&pass.rows, args[LINKS], values->rows)))
        return unusual();
    size_t limited = (pass.rows.are_imported = args[IMPORTED] == Py_True) ? 0 : pass.n;
    struct write write = write_of(self, args[TIMEOUT], limited, &pass);
    PyObject *ids = values->batched ? new_vector(values->rows, NPY_INT64, &pass.ids) : NULL;
    bool written = (ids || !values->batched) && write_all(write);
    note_stored(pass.done);
    if (!written) return Py_XDECREF(ids), NULL;
    if (!ids) return PyLong_FromLongLong(id);
    return ids;
}

PyObject *py_write(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "write() takes 8 arguments");
    if (!form_suits(self, args[FORM]) || !warn_if_unlinked_now_and_then(&self->base)) return NULL;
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
