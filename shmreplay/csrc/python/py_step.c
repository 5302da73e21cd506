/* Ring's `open_episodes`, `add_episode` and `step`: the rows that environments' results stand for.
 *
 * An episode opens with a row for each frame of its first observation. In SAME_STEP mode those
 * follow the step that ended the last. In NEXT_STEP mode they are all that the next step means. */
#include "python/exports.h"

#include "python/write_rows.h"

enum autoreset { NEXT_STEP, SAME_STEP, DISABLED }; /* as in _values/autoreset.py */

/* The rows that open episodes in some environments, with their frames in memory of our own. */
struct openings {
    struct pass pass;
    struct values values;
    void *memory;
};

/* Prepares the oldest `frames` rows of each of these environments' observations. An entry with
 * fewer frames than the largest stack repeats its oldest. */
static bool gather_openings(struct openings *openings, const Form *form, struct source *sources,
                            const struct source *observations, struct chain *chains,
                            const i64 *envs, size_t n, size_t frames) {
    size_t rows = n * frames, row_bytes = 3 * sizeof(i64);
    for (Py_ssize_t c = 0; c < form->columns; c++) row_bytes += form->column[c].bytes;
    i64 *chain_of = openings->memory = PyMem_Malloc(rows * row_bytes);
    if (!chain_of) return PyErr_NoMemory();
    i64 *indexes = chain_of + rows, *ids = indexes + rows;
    for (size_t row = 0; row < rows; row++) {
        chain_of[row] = envs[row / frames];
        indexes[row] = row % frames + 1 == form->stack ? NEWEST_FRAME : EARLIER_FRAME;
    }
    char *to = (char *)(ids + rows);
    for (Py_ssize_t c = 0; c < form->columns; c++) {
        const struct column *column = &form->column[c];
        sources[c] = (struct source){{.data = to}, column->bytes};
        for (size_t row = 0; row < rows; row++, to += column->bytes) {
            size_t age = Py_MIN(form->stack - 1 - row % frames, column->frames - 1);
            const char *newest =
                observations[c].numbers.data + chain_of[row] * observations[c].step;
            copy_bytes(to, newest - age * column->bytes, column->bytes);
        }
    }
    openings->values.form = form, openings->values.source = sources;
    openings->values.sources = form->columns;
    openings->pass = (struct pass){&openings->values,
                                   {.chains = chains, .chain_of = chain_of, .indexes = indexes},
                                   rows,
                                   .ids = ids};
    return true;
}

static struct chain *chains_in(PyObject *array, npy_intp *count) {
    npy_intp words = -1;
    struct chain *chains = array_data(array, NPY_INT64, &words, true);
    *count = words / CHAIN_WORDS;
    return chains;
}

static bool observations_suit(const Ring *self, PyObject *form) {
    return form_suits(self, form) &&
           ((self->ring.episodes && ((Form *)form)->whole_stacks &&
             PyTuple_GET_SIZE(((Form *)form)->names) == 1) ||
            PyErr_Format(PyExc_TypeError, "not a form of this ring's observations"));
}

/* A part of such a write would leave a stack, an episode or some environments behind. The `own`
 * pass, if any, has the rows that the caller counts. */
static bool write_whole(Ring *self, PyObject *timeout, struct pass *passes, size_t count,
                        struct pass *own, size_t limited) {
    struct write write = write_of(self, timeout, limited, passes);
    write.end = passes + count, write.is_all_or_nothing = true;
    bool written = write_all(write);
    if (own) note_stored(own->done);
    return written;
}

PyObject *py_open_episodes(Ring *self, PyObject *args) {
    PyObject *object, *chain_array, *env_array, *obs, *timeout;
    int batched;
    if (!PyArg_ParseTuple(args, "OOOOpO", &object, &chain_array, &env_array, &obs, &batched,
                          &timeout) ||
        !observations_suit(self, object))
        return NULL;
    const Form *form = (Form *)object;
    npy_intp count, n = -1;
    struct chain *chains = chains_in(chain_array, &count);
    const i64 *envs = chains ? array_data(env_array, NPY_INT64, &n, false) : NULL;
    if (!envs) return NULL;
    for (npy_intp i = 0; i < n; i++)
        if ((u64)envs[i] >= (u64)count) return PyErr_Format(PyExc_IndexError, "no such chain");
    struct values given;
    struct source sources[form->columns], gathered[form->columns];
    if (!values_take(&given, form, &obs, batched, sources)) return unusual();
    struct openings openings;
    openings.memory = NULL;
    bool done =
        given.rows == count &&
        gather_openings(&openings, form, gathered, sources, chains, envs, (size_t)n, form->stack) &&
        write_whole(self, timeout, &openings.pass, 1, NULL, 0);
    PyMem_Free(openings.memory);
    values_release(&given);
    return done ? Py_NewRef(Py_True) : unusual();
}

static PyObject *write_episode(Ring *self, const struct values *first, struct pass steps,
                               PyObject *timeout) {
    const Form *form = first->form;
    struct source gathered[form->columns];
    struct openings openings;
    openings.memory = NULL;
    PyObject *ids = new_vector((npy_intp)steps.n, NPY_INT64, &steps.ids);
    bool done = ids && gather_openings(&openings, form, gathered, first->source, steps.rows.chains,
                                       &(i64){0}, 1, form->stack);
    if (done) {
        struct pass passes[] = {openings.pass, steps};
        done = write_whole(self, timeout, passes, 2, &passes[1], steps.n);
    }
    PyMem_Free(openings.memory);
    return done ? ids : (Py_XDECREF(ids), NULL);
}

PyObject *py_add_episode(Ring *self, PyObject *args) {
    PyObject *form, *obs_form, *chain_array, *obs, *positional, *named, *leaf_values, *timeout;
    if (!PyArg_ParseTuple(args, "OOOOOOOO", &form, &obs_form, &chain_array, &obs, &positional,
                          &named, &leaf_values, &timeout) ||
        !form_suits(self, form) || !observations_suit(self, obs_form))
        return NULL;
    struct values first, values;
    struct source first_sources[((Form *)obs_form)->columns], sources[((Form *)form)->columns];
    if (!values_take(&first, (Form *)obs_form, &obs, true, first_sources)) return unusual();
    if (!values_take_call(&values, (Form *)form, positional, named, true, sources))
        return values_release(&first), unusual();
    npy_intp count;
    struct pass steps = {
        &values, {.chains = chains_in(chain_array, &count)}, .n = (size_t)values.rows};
    bool suits = steps.rows.chains && count == 1 && first.rows == 1 &&
                 parse_leaf_values(&steps.rows, leaf_values, values.rows);
    PyObject *ids = suits ? write_episode(self, &first, steps, timeout) : unusual();
    values_release(&values), values_release(&first);
    return ids;
}

enum {
    FORM,
    OBS_FORM,
    MODE,
    CHAINS,
    ENV_IDS,
    POSITIONAL,
    NAMED,
    LEAF_VALUES,
    FINALS,
    TIMEOUT,
    ARGUMENTS
};

/* One vector step on its way. */
struct vector_step {
    PyObject *const *args;
    const Form *obs_form;
    long mode;
    struct values values;
    struct pass pass;
    i64 *restarted; /* environments */
    size_t restarts;
    struct openings openings;
    char *led_to;   /* observations, with the final ones in place */
    PyObject *kept; /* see values_keep */
};

/* A writer must be reset before its first step, and unless that is automatic, after each ending. */
static bool chains_are_open(const struct chain *chains, size_t n, long mode) {
    i64 least = 0;
    for (size_t i = 0; i < n; i++) least |= mode == NEXT_STEP ? chains[i].tail : chains[i].index;
    return least >= 0;
}

static const char *flags_at(const struct values *values, size_t offset) {
    for (Py_ssize_t c = 0; c < values->sources; c++)
        if (values->form->column[c].offset == offset && values->form->column[c].bytes == 1)
            return values->source[c].numbers.data;
    return NULL;
}

static bool find_restarts(struct vector_step *step) {
    const char *terminated = flags_at(&step->values, offsetof(struct step, terminated));
    const char *truncated = flags_at(&step->values, offsetof(struct step, truncated));
    if (!terminated || !truncated) return false;
    for (size_t env = 0; env < step->pass.n; env++) {
        if (step->mode == SAME_STEP ? !terminated[env] && !truncated[env]
                                    : step->pass.rows.chains[env].index >= 0)
            continue;
        if (!step->restarted && !(step->restarted = PyMem_New(i64, step->pass.n)))
            return PyErr_NoMemory();
        step->restarted[step->restarts++] = (i64)env;
    }
    return true;
}

/* A step's own form has converted only the newest frame of a stack. */
static bool open_restarts(struct vector_step *step, struct source *gathered, size_t frames) {
    const Form *form = step->obs_form;
    struct values whole;
    struct source sources[form->columns];
    PyObject **obs = &PyTuple_GET_ITEM(step->args[POSITIONAL], 0);
    bool stacked = form->stack > 1;
    if (stacked && !values_take(&whole, form, obs, true, sources)) return false;
    bool opened =
        (!stacked || whole.rows == step->values.rows) &&
        gather_openings(&step->openings, form, gathered, stacked ? sources : step->values.source,
                        step->pass.rows.chains, step->restarted, step->restarts, frames);
    if (stacked) opened = opened && values_keep(&whole, &step->kept), values_release(&whole);
    return opened;
}

/* Gymnasium's array of objects, or NULL. */
static PyObject **final_observations(PyObject *given, npy_intp envs) {
    PyArrayObject *array = (PyArrayObject *)given;
    bool plain = PyArray_CheckExact(given) && PyArray_TYPE(array) == NPY_OBJECT &&
                 PyArray_NDIM(array) == 1 && PyArray_SIZE(array) == envs &&
                 PyArray_ISCARRAY_RO(array);
    return plain ? PyArray_DATA(array) : NULL;
}

/* Moves the steps' newest frames to memory of our own, where the final ones can replace some. */
static bool put_in_finals(struct vector_step *step) {
    const Form *form = step->obs_form;
    struct source *own = step->values.source;
    size_t envs = step->pass.n, row_bytes = 0;
    for (Py_ssize_t c = 0; c < form->columns; c++) row_bytes += form->column[c].bytes;
    char *to = step->led_to = PyMem_Malloc(envs * row_bytes);
    if (!to) return PyErr_NoMemory();
    for (Py_ssize_t c = 0; c < form->columns; to += envs * form->column[c++].bytes) {
        size_t bytes = form->column[c].bytes, at_once = own[c].step == bytes ? envs : 1;
        for (size_t env = 0; env < envs; env += at_once)
            copy_bytes(to + env * bytes, own[c].numbers.data + env * own[c].step, at_once * bytes);
        own[c].numbers.data = to, own[c].step = bytes;
    }
    for (size_t i = 0; i < step->restarts; i++) {
        PyObject **finals = final_observations(step->args[FINALS], (npy_intp)envs);
        PyObject *given = finals ? Py_XNewRef(finals[step->restarted[i]]) : NULL;
        struct values final;
        struct source sources[form->columns];
        bool taken = given && values_take(&final, form, &given, false, sources);
        for (Py_ssize_t c = 0; taken && c < form->columns; c++)
            copy_bytes((char *)own[c].numbers.data + step->restarted[i] * own[c].step,
                       sources[c].numbers.data, own[c].step);
        if (taken) taken = values_keep(&final, &step->kept), values_release(&final);
        Py_XDECREF(given);
        if (!taken) return false;
    }
    return true;
}

/* After an ending, a chain makes its next row an opening one. So in NEXT_STEP mode only a stack's
 * earlier frames need a pass of their own. */
static PyObject *write_step(Ring *self, struct vector_step *step) {
    const Form *form = step->obs_form;
    bool same_step = step->mode == SAME_STEP;
    size_t frames = same_step ? form->stack : step->mode == NEXT_STEP ? form->stack - 1 : 0;
    struct source gathered[form->columns];
    if ((frames && !find_restarts(step)) ||
        (step->restarts &&
         (!open_restarts(step, gathered, frames) || (same_step && !put_in_finals(step)))))
        return unusual();
    PyObject *result = new_vector(step->values.rows, NPY_INT64, &step->pass.ids);
    struct pass passes[2] = {step->pass, step->pass};
    if (step->restarts) passes[same_step] = step->openings.pass;
    struct pass *own = &passes[step->restarts && !same_step];
    if (!result ||
        !write_whole(self, step->args[TIMEOUT], passes, 1 + (step->restarts > 0), own, own->n))
        return Py_XDECREF(result), NULL;
    for (size_t env = 0; step->mode == NEXT_STEP && env < step->pass.n; env++)
        step->pass.ids[env] = step->pass.rows.chains[env].index ? step->pass.ids[env] : -1;
    return result;
}

static bool starts_with(const Form *form, const Form *part) {
    for (Py_ssize_t c = 0; c < part->columns; c++)
        if (c >= form->columns || form->column[c].bytes != part->column[c].bytes ||
            form->column[c].keeping != part->column[c].keeping)
            return false;
    return true;
}

/* ENV_IDS must be 0, 1, 2 and so on, and POSITIONAL must start with the observations. */
PyObject *py_step(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "step() takes 10 arguments");
    if (!form_suits(self, args[FORM]) || !observations_suit(self, args[OBS_FORM]) ||
        !warn_if_unlinked_now_and_then(&self->base))
        return NULL;
    const Form *form = (Form *)args[FORM];
    struct vector_step step; /* not zeroed as a whole, since values are large */
    step.args = args, step.obs_form = (Form *)args[OBS_FORM];
    step.restarted = NULL, step.openings.memory = NULL, step.led_to = NULL, step.restarts = 0,
    step.kept = NULL;
    step.pass = (struct pass){.values = &step.values};
    npy_intp envs;
    struct source sources[form->columns];
    if (((step.mode = PyLong_AsLong(args[MODE])) < 0 && PyErr_Occurred()) ||
        !(step.pass.rows.chains = chains_in(args[CHAINS], &envs)) ||
        !(step.pass.rows.chain_of = array_data(args[ENV_IDS], NPY_INT64, &envs, false)) ||
        !parse_leaf_values(&step.pass.rows, args[LEAF_VALUES], envs) ||
        !chains_are_open(step.pass.rows.chains, step.pass.n = (size_t)envs, step.mode) ||
        !starts_with(form, step.obs_form) ||
        !values_take_call(&step.values, form, args[POSITIONAL], args[NAMED], true, sources))
        return unusual();
    bool fits = step.values.rows == envs && PyTuple_GET_SIZE(args[POSITIONAL]);
    PyObject *result = fits ? write_step(self, &step) : unusual();
    PyMem_Free(step.restarted), PyMem_Free(step.openings.memory), PyMem_Free(step.led_to);
    Py_XDECREF(step.kept);
    values_release(&step.values);
    return result;
}
