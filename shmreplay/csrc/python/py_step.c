/* The fast path of a vector writer's step: a row for each lane, and in SAME_STEP mode an opening
 * row for each lane that ended. Like a Form, it only says yes or no. */
#include "python/py_step.h"

#include "python/py_arrays.h"
#include "python/write_rows.h"

enum { FORM, OBS_FORM, MODE, CHAINS, LANES, POSITIONAL, NAMED, LEAF_VALUES, INFO, ARGUMENTS };

/* The lanes that ended and were reset in this step. */
struct restarts {
    size_t n;
    i64 *lanes, *indexes, *ids;
    struct values openings;
    void *memory;
};

/* After an ending the core writes an opening row, which is just what NEXT_STEP means, unless that
 * takes several frames. A stack's first step is checked against those, by Python. */
static bool lanes_are_ready(const struct chain *chains, size_t n, long mode, bool stacked) {
    i64 least = 0;
    for (size_t i = 0; i < n; i++)
        least |= stacked             ? chains[i].index - 1
                 : mode == NEXT_STEP ? chains[i].tail
                                     : chains[i].index;
    return least >= 0;
}

static bool has_stacks(const Form *form) {
    for (Py_ssize_t c = 0; c < form->columns; c++)
        if (form->column[c].frames > 1) return true;
    return false;
}

static const char *flags_at(const struct values *values, size_t offset) {
    for (Py_ssize_t c = 0; c < values->sources; c++)
        if (values->form->column[c].offset == offset && values->form->column[c].bytes == 1)
            return values->source[c].numbers.data;
    return NULL;
}

/* Gymnasium's array of objects, or NULL. */
static PyObject **final_observations(PyObject *info, npy_intp lanes) {
    PyObject *found = PyDict_CheckExact(info) ? PyDict_GetItemString(info, "final_obs") : NULL;
    PyArrayObject *array = (PyArrayObject *)found;
    bool plain = found && PyArray_CheckExact(found) && PyArray_TYPE(array) == NPY_OBJECT &&
                 PyArray_NDIM(array) == 1 && PyArray_SIZE(array) == lanes &&
                 PyArray_ISCARRAY_RO(array);
    return plain ? PyArray_DATA(array) : NULL;
}

/* Puts a lane's last observation in its step, and keeps the one that was there to open with. */
static bool swap_in_final(struct values *steps, struct restarts *restarts, size_t i,
                          PyObject *info) {
    const Form *form = restarts->openings.form;
    size_t lane = (size_t)restarts->lanes[i];
    PyObject **finals = final_observations(info, steps->rows);
    PyObject *given = finals ? Py_XNewRef(finals[lane]) : NULL;
    struct values final;
    struct source sources[form->columns];
    bool taken = given && values_take(&final, form, &given, false, sources);
    for (Py_ssize_t c = 0; taken && c < form->columns; c++) {
        size_t bytes = form->column[c].bytes;
        char *in_step = (char *)steps->source[c].numbers.data + lane * bytes;
        copy_bytes((char *)restarts->openings.source[c].numbers.data + i * bytes, in_step, bytes);
        copy_bytes(in_step, sources[c].numbers.data, bytes);
    }
    if (taken) values_release(&final);
    Py_XDECREF(given);
    return taken;
}

/* Moves the steps' observations to memory of our own, where the final ones can replace some. */
static bool make_room(struct values *steps, struct restarts *restarts) {
    const Form *form = restarts->openings.form;
    size_t n = restarts->n, rows = (size_t)steps->rows, obs_bytes = 0;
    for (Py_ssize_t c = 0; c < form->columns; c++) {
        if (form->column[c].bytes != steps->source[c].step) return false;
        obs_bytes += form->column[c].bytes;
    }
    if (!(restarts->memory = PyMem_Malloc(3 * n * sizeof(i64) + (rows + n) * obs_bytes)))
        return false;
    restarts->lanes = restarts->memory;
    restarts->indexes = restarts->lanes + n, restarts->ids = restarts->indexes + n;
    char *next = (char *)(restarts->ids + n);
    for (Py_ssize_t c = 0; c < form->columns; c++) {
        size_t bytes = form->column[c].bytes;
        copy_bytes(next, steps->source[c].numbers.data, rows * bytes);
        steps->source[c].numbers.data = next;
        restarts->openings.source[c] = (struct source){{.data = next + rows * bytes}, bytes};
        next += (rows + n) * bytes;
    }
    restarts->openings.sources = form->columns;
    return true;
}

static bool find_restarts(struct values *steps, struct restarts *restarts, PyObject *info) {
    const char *terminated = flags_at(steps, offsetof(struct step, terminated));
    const char *truncated = flags_at(steps, offsetof(struct step, truncated));
    if (!terminated || !truncated) return false;
    for (i64 lane = 0; lane < steps->rows; lane++)
        restarts->n += terminated[lane] || truncated[lane];
    if (!restarts->n) return true;
    if (!final_observations(info, steps->rows) || !make_room(steps, restarts)) return false;
    size_t i = 0;
    for (i64 lane = 0; lane < steps->rows && i < restarts->n; lane++) {
        if (!terminated[lane] && !truncated[lane]) continue;
        restarts->lanes[i] = lane, restarts->indexes[i] = -1;
        if (!swap_in_final(steps, restarts, i++, info)) return false;
    }
    return i == restarts->n;
}

/* The ids, or if the free slots ran out, the ids and how many lanes have their step. */
static PyObject *write_step(Ring *self, const struct values *steps, const struct restarts *restarts,
                            struct job job) {
    size_t rows = (size_t)steps->rows;
    i64 *ids;
    PyObject *result = new_vector(steps->rows, NPY_INT64, &ids);
    if (!result || !may_write(&self->base)) return Py_XDECREF(result), NULL;
    if (!ring_may_add(&self->ring, steps->rows)) return Py_DECREF(result), Py_NewRef(Py_None);
    size_t done = write_rows(self, steps, &job, rows, ids), opened = 0;
    for (size_t lane = 0; lane < done; lane++) /* only an opening row leaves the index at 0 */
        ids[lane] = job.rows.chains[lane].index ? ids[lane] : -1;
    if (restarts->n && done == rows) {
        job.rows = (struct rows){
            .chains = job.rows.chains, .lanes = restarts->lanes, .indexes = restarts->indexes};
        opened = write_rows(self, &restarts->openings, &job, restarts->n, restarts->ids);
    }
    return done == rows && opened == restarts->n ? result : Py_BuildValue("Nn", result, done);
}

/* `lanes` must be 0, 1, 2 and so on. */
static bool parse_job(struct job *job, PyObject *const *args, npy_intp *lanes) {
    if (!(job->rows.lanes = array_data(args[LANES], NPY_INT64, lanes, false))) return false;
    npy_intp words = 3 * *lanes;
    if (!(job->rows.chains = array_data(args[CHAINS], NPY_INT64, &words, true))) return false;
    return parse_leaf_values(&job->rows, args[LEAF_VALUES], *lanes);
}

PyObject *py_write_step(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != ARGUMENTS || !self->ring.episodes || self->ring.pool.fields)
        return PyErr_Format(PyExc_TypeError, "not a step for this ring");
    long mode = PyLong_AsLong(args[MODE]);
    if (PyErr_Occurred() || !form_suits(self, args[FORM]) || !form_suits(self, args[OBS_FORM]) ||
        !look_around_now_and_then(&self->base))
        return NULL;
    const Form *form = (Form *)args[FORM], *obs_form = (Form *)args[OBS_FORM];
    struct job job = {0};
    npy_intp lanes = -1;
    struct values steps;
    struct source sources[form->columns], opening_sources[obs_form->columns];
    bool stacked = has_stacks(form);
    if (!parse_job(&job, args, &lanes) ||
        !lanes_are_ready(job.rows.chains, (size_t)lanes, mode, stacked) ||
        !values_take_call(&steps, form, args[POSITIONAL], args[NAMED], true, sources))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    struct restarts restarts;
    restarts.n = 0, restarts.memory = NULL;
    restarts.openings.form = obs_form, restarts.openings.source = opening_sources;
    bool plain =
        steps.rows == lanes &&
        (mode != SAME_STEP || find_restarts(&steps, &restarts, stacked ? Py_None : args[INFO]));
    PyObject *result = plain ? write_step(self, &steps, &restarts, job) : Py_NewRef(Py_None);
    PyMem_Free(restarts.memory);
    values_release(&steps);
    return result;
}
