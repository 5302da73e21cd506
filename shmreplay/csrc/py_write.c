/* Ring.write, Ring.update and Adder.add: claim, copy, commit. */
#include "binding.h"

enum { MAX_CHUNK = 1024, CHUNK_BYTES = 8 << 20 };

struct job {
    const u32 *priorities; /* leaf values, or NULL for the default */
    size_t priority_step;  /* 0: the same for every row */
    struct chain *chains;
    const i64 *lanes;   /* each row's chain, or NULL for the first */
    const i64 *indexes; /* in its episode, -1 for an opening row; or NULL to follow the chain */
};

/* Claimed slots cannot be sampled, so a chunk is a small part of the ring. */
static size_t chunk_rows(const struct ring *ring, size_t rows) {
    if (rows < 2) return 1;
    size_t most = Py_MIN(Py_MIN(CHUNK_BYTES / ring->stride, ring->capacity / 4), MAX_CHUNK);
    return most ? Py_MIN(rows, most) : 1;
}

/* Returns the rows written: all, unless no slot is free or the handle is closed meanwhile. */
static inline size_t write_rows(Ring *self, const struct values *values, const struct job *job,
                                size_t rows, i64 *ids) {
    struct ring *ring = &self->ring;
    size_t chunk = chunk_rows(ring, rows), done = 0;
    struct claim claims[chunk];
    u32 fallback = priority_default(ring);
    ring_begin(ring);
    while (done < rows && !self->base.closing) {
        size_t n = ring_claim(ring, Py_MIN(chunk, rows - done), claims);
        if (!n) break;
        PyThreadState *state = leave_gil(&self->base, 2 * n * ring->stride);
        values_copy(values, ring, (Py_ssize_t)done, claims, n);
        reenter(&self->base, state);
        size_t steps = 0;
        for (size_t i = 0; i < n; i++, done++) {
            u32 value = job->priorities ? job->priorities[done * job->priority_step] : fallback;
            struct chain *chain = job->lanes ? &job->chains[job->lanes[done]] : job->chains;
            if (job->indexes) chain->index = job->indexes[done];
            bool counted = !chain || chain->index >= 0;
            ring_commit(ring, claims[i], counted, value, chain);
            steps += counted;
            ids[done] = claims[i].id;
        }
        ring_announce(ring, claims, n, steps);
    }
    ring_end(ring);
    return done;
}

static bool form_suits(const Ring *self, PyObject *form) {
    return (Py_IS_TYPE(form, &FormType) && ((Form *)form)->extent <= self->ring.stride) ||
           PyErr_Format(PyExc_TypeError, "not a form for this ring");
}

/* False with no error set if there is not one row for each lane: Python says so. */
static bool parse_links(struct job *job, PyObject *links, npy_intp rows) {
    PyObject *chains, *lanes, *indexes;
    if (!PyArg_UnpackTuple(links, "links", 3, 3, &chains, &lanes, &indexes)) return false;
    if (indexes != Py_None && !(job->indexes = array_data(indexes, NPY_INT64, &rows, false)))
        return false;
    npy_intp words = -1, n = -1;
    if (!(job->chains = array_data(chains, NPY_INT64, &words, true))) return false;
    if (lanes != Py_None && (!(job->lanes = array_data(lanes, NPY_INT64, &n, false)) || n != rows))
        return false;
    for (npy_intp row = 0; row < rows; row++)
        if ((u64)(job->lanes ? job->lanes[row] : 0) >= (u64)words / 3)
            return PyErr_Format(PyExc_IndexError, "no such chain");
    return true;
}

static PyObject *write_values(Ring *self, const struct values *values, long mode,
                              PyObject *priorities, PyObject *links) {
    struct job job = {0};
    if (priorities != Py_None) {
        npy_intp n = -1;
        if (!(job.priorities = array_data(priorities, NPY_UINT32, &n, false))) return NULL;
        job.priority_step = PyArray_NDIM((PyArrayObject *)priorities) > 0;
        if (job.priority_step && n != values->rows) Py_RETURN_NONE;
    }
    if (self->ring.episodes && !parse_links(&job, links, values->rows))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    i64 one, *ids = &one;
    PyObject *result = NULL;
    if (values->batched && !(result = new_vector(values->rows, NPY_INT64, &ids))) return NULL;
    if (!may_write(&self->base)) return Py_XDECREF(result), NULL;
    size_t rows = (size_t)values->rows, done = 0;
    if (!(mode & LIMITED) || ring_may_add(&self->ring, values->rows))
        done = write_rows(self, values, &job, rows, ids);
    if (done == rows) return result ? result : PyLong_FromLongLong(one);
    PyObject *begun = done ? Py_BuildValue("(On)", result, (Py_ssize_t)done) : Py_NewRef(Py_None);
    Py_XDECREF(result);
    return begun;
}

PyObject *py_write(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 6) return PyErr_Format(PyExc_TypeError, "write() takes 6 arguments");
    long mode = PyLong_AsLong(args[3]);
    if (mode < 0 || !form_suits(self, args[0])) return NULL;
    const Form *form = (Form *)args[0];
    struct values values;
    struct source sources[form->columns];
    if (!values_take_call(&values, form, args[1], args[2], mode & BATCHED, sources)) Py_RETURN_NONE;
    PyObject *result = write_values(self, &values, mode, args[4], args[5]);
    values_release(&values);
    return result;
}

/* Row by row, so that a reader never finds much of the ring unreadable. */
static PyObject *update_rows(Ring *self, const struct values *values, PyObject *id_array) {
    npy_intp rows = values->rows;
    const i64 *ids = array_data(id_array, NPY_INT64, &rows, false);
    if (!ids || !may_write(&self->base)) return NULL;
    struct ring *ring = &self->ring;
    size_t updated = 0;
    ring_begin(ring);
    for (npy_intp row = 0; row < rows; row++) {
        struct claim claim;
        if (!ring_claim_stored(ring, ids[row], &claim)) continue;
        values_copy(values, ring, row, &claim, 1);
        ring_commit_update(ring, claim);
        updated++;
    }
    ring_end(ring);
    return PyLong_FromSize_t(updated);
}

PyObject *py_update(Ring *self, PyObject *args) {
    PyObject *form, *positional, *named, *ids;
    if (!PyArg_ParseTuple(args, "OOOO", &form, &positional, &named, &ids) ||
        !form_suits(self, form))
        return NULL;
    struct values values;
    struct source sources[((Form *)form)->columns];
    if (!values_take_call(&values, (Form *)form, positional, named, true, sources))
        return PyErr_Format(PyExc_ValueError, "the values do not suit the form");
    PyObject *result = update_rows(self, &values, ids);
    values_release(&values);
    return result;
}

/* The base of ReplayBuffer that makes `add` one call into C. */
typedef struct {
    PyObject_HEAD
    Ring *ring;
    Form *form; /* NULL: every call goes to Python */
} Adder;

static bool take_real(PyObject *value, double *real) {
    struct numbers numbers;
    if (!numbers_of(value, &numbers)) return false;
    bool scalar = !numbers.ndim && cast(real, F64, numbers.data, numbers.type, 1);
    Py_XDECREF(numbers.owner);
    return scalar;
}

static bool take_option(const struct ring *ring, PyObject *name, PyObject *value, struct job *job,
                        u32 *leaf_value) {
    bool is_priority = !PyUnicode_CompareWithASCIIString(name, "priority");
    if (!is_priority && PyUnicode_CompareWithASCIIString(name, "timeout")) return false;
    if (value == Py_None) return true;
    double real;
    if (!take_real(value, &real)) return false;
    if (!is_priority) return real >= 0;
    job->priorities = leaf_value;
    return ring->tree.leaves && priority_value(ring, real, leaf_value);
}

/* The new row's id, or -1 if the call needs Python: to convert, to wait, or to raise. */
static i64 try_add(Ring *ring, const Form *form, PyObject *const *args, Py_ssize_t nargs,
                   PyObject *keywords) {
    PyObject *arguments[PyTuple_GET_SIZE(form->names)];
    struct job job = {0};
    u32 leaf_value;
    if (!form_place_positional(form, arguments, args, nargs)) return -1;
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        PyObject *name = PyTuple_GET_ITEM(keywords, i), *value = args[nargs + i];
        bool last_are_options = nargs + i >= PyTuple_GET_SIZE(form->names);
        if (last_are_options && take_option(&ring->ring, name, value, &job, &leaf_value)) continue;
        if (!form_place(form, arguments, name, value, nargs + i) &&
            !take_option(&ring->ring, name, value, &job, &leaf_value))
            return -1;
    }
    struct values values;
    struct source sources[form->columns];
    if (!values_take(&values, form, arguments, false, sources)) return -1;
    i64 id = -1;
    if (!may_write(&ring->base)) PyErr_Clear();
    else if (ring_may_add(&ring->ring, 1)) write_rows(ring, &values, &job, 1, &id);
    values_release(&values);
    return id;
}

static PyObject *adder_add(Adder *self, PyObject *const *args, Py_ssize_t nargs,
                           PyObject *keywords) {
    i64 id = self->form ? try_add(self->ring, self->form, args, nargs, keywords) : -1;
    if (id >= 0) return PyLong_FromLongLong(id);
    PyObject *slow = PyObject_GetAttrString((PyObject *)self, "_add_slowly");
    PyObject *result = slow ? PyObject_Vectorcall(slow, args, (size_t)nargs, keywords) : NULL;
    Py_XDECREF(slow);
    return result;
}

static PyObject *adder_bind(Adder *self, PyObject *args) {
    PyObject *ring, *form;
    if (!PyArg_ParseTuple(args, "O!O", &RingType, &ring, &form) || !form_suits((Ring *)ring, form))
        return NULL;
    if (self->form || ((Ring *)ring)->ring.episodes)
        return PyErr_Format(PyExc_ValueError, "cannot bind to this ring");
    self->ring = (Ring *)Py_NewRef(ring);
    self->form = (Form *)Py_NewRef(form);
    Py_RETURN_NONE;
}

static void adder_dealloc(Adder *self) {
    Py_XDECREF(self->ring);
    Py_XDECREF(self->form);
    Py_TYPE(self)->tp_free(self);
}

PyDoc_STRVAR(add_doc,
             "add($self, /, *values, priority=None, timeout=None, **named)\n--\n\n"
             "Store one row, given by name or in schema order, and return its id.\n\n"
             "The values are copied. A refused call changes nothing. It waits only for a\n"
             "rate limiter, or while every slot is taken, and for at most `timeout` seconds.");

static PyMethodDef adder_methods[] = {
    {"add", (PyCFunction)(void (*)(void))adder_add, METH_FASTCALL | METH_KEYWORDS, add_doc},
    METHOD("_bind", adder_bind, METH_VARARGS),
    {0},
};

PyTypeObject AdderType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Adder",
    .tp_basicsize = sizeof(Adder),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)adder_dealloc,
    .tp_methods = adder_methods,
};
