/* Selector: a selection's index of one ring. */
#include "python/exports.h"

#include "python/py_read.h"
#include "base/random.h"
#include "ring/priority.h"
#include "ring/tree_lock.h"
#include "select/draw.h"

typedef struct {
    PyObject_HEAD
    Ring *ring;
    struct selection selection;
    size_t block;         /* how many rows `go_on` has last asked about */
    i64 priorities_as_of; /* the change log's end, and the cursor, when the top one was noted */
} Selector;

static PyObject *selector_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Ring *ring;
    struct rule rule = {0};
    struct rewards rewards;
    int asks, balance;
    double half_life;
    static char *names[] = {"", "asks", "weight", "balance", "half_life", "rewards", NULL};
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!pfid(II)", names, &RingType, &ring, &asks,
                                     &rule.weight, &balance, &half_life, &rewards.offset,
                                     &rewards.count))
        return NULL;
    rule.asks = asks, rule.balance = (enum balance)balance;
    if (!has_rewards(ring, rewards)) return NULL;
    if ((balance == BY_EPISODE && !ring->ring.episodes) || (balance == BY_KEY && !asks))
        return PyErr_Format(PyExc_ValueError, "the rule does not fit the ring");
    Selector *self = (Selector *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->ring = (Ring *)Py_NewRef(ring);
    if (selection_open(&self->selection, &ring->ring, rule, rewards, half_life))
        return (PyObject *)self;
    return Py_DECREF(self), PyErr_NoMemory();
}

static void selector_dealloc(Selector *self) {
    selection_free(&self->selection);
    Py_DECREF(self->ring);
    Py_TYPE(self)->tp_free(self);
}

static bool has_memory(const Selector *self) {
    return !self->selection.seen.is_short_of_memory || PyErr_NoMemory();
}

/* Catching up */

static PyObject *py_go_on(Selector *self, PyObject *const *args, Py_ssize_t nargs) {
    struct selection *selection = &self->selection;
    if (nargs != 2) return PyErr_Format(PyExc_TypeError, "go_on() takes 2 arguments");
    size_t most = PyLong_AsSize_t(args[1]);
    if (PyErr_Occurred() || !seated(&self->ring->base)) return NULL;
    if (args[0] == Py_True || !selection->seen.slots) selection_begin(selection);
    self->block = selection_go_on(selection, most);
    if (!has_memory(self)) return NULL;
    if (selection_is_current(selection)) Py_RETURN_NONE;
    return vector_of(selection->asked.items + (selection->asked.n - self->block), self->block);
}

static PyObject *py_accept(Selector *self, PyObject *args) {
    PyObject *verdict_array, *key_array;
    npy_intp n = (npy_intp)self->block;
    const float *verdicts;
    const i64 *keys = NULL;
    if (!PyArg_ParseTuple(args, "OO", &verdict_array, &key_array) ||
        !(verdicts = array_data(verdict_array, NPY_FLOAT32, &n, false)) ||
        (self->selection.rule.balance == BY_KEY &&
         !(keys = array_data(key_array, NPY_INT64, &n, false))) ||
        !seated(&self->ring->base))
        return NULL;
    selection_accept(&self->selection, self->block, verdicts, keys);
    self->block = 0;
    return has_memory(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_put_off_changed(Selector *self, PyObject *unused) {
    if (!seated(&self->ring->base)) return NULL;
    bool any = selection_put_off_changed(&self->selection, self->block);
    self->block = 0;
    return PyBool_FromLong(any);
}

static PyObject *py_forget_verdicts(Selector *self, PyObject *unused) {
    selection_forget_verdicts(&self->selection);
    Py_RETURN_NONE;
}

static PyObject *py_follow_priorities(Selector *self, PyObject *unused) {
    self->selection.rule.reads_priorities = true;
    Py_RETURN_NONE;
}

static PyObject *py_outcomes(Selector *self, PyObject *id_array) {
    const struct endings *endings = &self->selection.endings;
    npy_intp n = -1;
    const i64 *ids = array_data(id_array, NPY_INT64, &n, false);
    if (!ids || !has_episodes(self->ring)) return NULL;
    if (!endings->keeps_outcomes) {
        selection_keep_outcomes(&self->selection), self->block = 0;
        Py_RETURN_NONE;
    }
    size_t each = endings->rewards.count;
    i64 *lengths;
    double *returns;
    PyObject *length_array = new_vector(n, NPY_INT64, &lengths);
    PyObject *return_array =
        length_array ? new_vector(n * (npy_intp)each, NPY_FLOAT64, &returns) : NULL;
    for (npy_intp i = 0; return_array && i < n; i++) {
        u64 slot;
        if (!self->block || !has_seen(endings->seen, ids[i], &slot) ||
            !(endings->seen->slots[slot].mark & AWAITED)) {
            Py_SETREF(return_array, PyErr_Format(PyExc_ValueError, "not among the rows to judge"));
            break;
        }
        lengths[i] = outcome_at(endings, slot)->length;
        memcpy(returns + (size_t)i * each, outcome_at(endings, slot)->returns,
               each * sizeof(double));
    }
    if (!return_array) return Py_XDECREF(length_array), NULL;
    return Py_BuildValue("NN", length_array, return_array);
}

/* What it holds */

/* The number of the window that the arguments name, or -1 with an error set. */
static int window_in(Selector *self, PyObject *args) {
    PyObject *plan;
    u32 gap;
    if (!PyArg_ParseTuple(args, "OI", &plan, &gap) || !plan_suits(self->ring, plan, false) ||
        !seated(&self->ring->base))
        return -1;
    if (!selection_is_current(&self->selection))
        return PyErr_Format(PyExc_RuntimeError, "the selection has not caught up"), -1;
    struct plan starts = plan_of_starts(&((Plan *)plan)->plan, gap);
    int window = selection_windows(&self->selection, &starts);
    return has_memory(self) ? window : -1;
}

static PyObject *py_count(Selector *self, PyObject *args) {
    int window = window_in(self, args);
    return window < 0 ? NULL : PyLong_FromLongLong(self->selection.members.with_window[window]);
}

static PyObject *py_ids(Selector *self, PyObject *args) {
    const struct members *members = &self->selection.members;
    int window = window_in(self, args);
    i64 *ids;
    PyObject *array = window < 0 ? NULL : new_vector(members->with_window[window], NPY_INT64, &ids);
    for (u32 number = 0; array && number < members->room; number++)
        for (u32 place = 0; place < members->groups[number].n; place++) {
            struct member member = member_in(&members->groups[number], place);
            if (member.fits >> window & 1) *ids++ = id_of(members->seen, member);
        }
    return array;
}

static PyObject *py_mass(Selector *self, PyObject *args) {
    int window = window_in(self, args);
    if (window < 0) return NULL;
    const struct odds *odds = members_odds(&self->selection.members, window);
    if (!odds) return PyErr_NoMemory();
    double mass = 0;
    for (u32 i = 0; i < odds->n; i++) mass += odds->of_group[odds->drawable[i]].whole.mass;
    return PyFloat_FromDouble(mass);
}

/* Drawing */

/* New rows get the highest priority that a sampler has found, and we may be the only one. */
static bool note_top_priority(Selector *self) {
    struct ring *ring = &self->ring->ring;
    i64 now = self->selection.place + self->selection.goal;
    if (!ring->tree.leaves || now == self->priorities_as_of) return true;
    struct tree spare;
    const struct tree *tree = tree_acquire(ring, &spare);
    if (!tree) return false;
    priority_note_top(ring, tree);
    tree_release(ring, tree, &spare);
    return self->priorities_as_of = now, true;
}

static bool fill(Selector *self, struct draw *draw) {
    Seats *base = &self->ring->base;
    bool had_room = draw_open(draw) && note_top_priority(self);
    while (had_room && draw_choose(draw)) {
        PyThreadState *state = leave_gil(base, reading_effort(draw->request));
        had_room = draw_read(draw);
        reenter(base, state);
    }
    draw_close(draw);
    return had_room && !self->selection.seen.is_short_of_memory;
}

enum { PLAN, ARRAYS, ANEW, BETA, REPLACE, GAPS, CORRECTIONS, BATCH_SIZE, ARGUMENTS };

static PyObject *py_draw(Selector *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "draw() takes 8 arguments");
    Ring *ring = self->ring;
    struct request request = {.replace = args[REPLACE] == Py_True, .anew = args[ANEW] == Py_True};
    double beta = PyFloat_AsDouble(args[BETA]);
    size_t each = PyErr_Occurred() ? 0 : PyLong_AsSize_t(args[BATCH_SIZE]);
    if (PyErr_Occurred() || !parse_gaps(args[GAPS], &request) ||
        !warn_if_unlinked_now_and_then(&ring->base) || !plan_suits(ring, args[PLAN], request.pairs))
        return NULL;
    const Plan *plan = (Plan *)args[PLAN];
    char *outputs[plan->plan.outputs + 1];
    struct destination to = {.outputs = outputs, .is_ours = !request.anew};
    struct draw draw = {&self->selection, &ring->ring, self->selection.rule.asks,
                        .request = &request};
    if (!plan_locate(plan, args[ARRAYS], &to) ||
        !(draw.corrections = array_data(args[CORRECTIONS], NPY_FLOAT64, &to.n, true)) ||
        !reading_begin(ring, &request, plan, &to))
        return NULL;
    request.random = random_next(&ring->base.random);
    if (!reading_finish(ring, &request, fill(self, &draw) ? 0 : -1)) return NULL;
    if (draw.is_too_light)
        return PyErr_Format(PyExc_ValueError, "weight: the draw came to rows whose weights are too "
                                              "small to tell apart, below 1.2e-38; scale them up");
    if (draw.unfilled)
        return Py_BuildValue("NN", PyBool_FromLong(request.raced || !draw.is_exhausted),
                             PyBool_FromLong(request.anew));
    for (size_t start = 0; each && start < request.n; start += each)
        weigh_corrections(request.n - start < each ? request.n - start : each,
                          draw.corrections + start, beta, to.weights + start);
    Py_RETURN_NONE;
}

static PyMethodDef selector_methods[] = {
    METHOD("go_on", py_go_on, METH_FASTCALL),
    METHOD("accept", py_accept, METH_VARARGS),
    METHOD("put_off_changed", py_put_off_changed, METH_NOARGS),
    METHOD("forget_verdicts", py_forget_verdicts, METH_NOARGS),
    METHOD("follow_priorities", py_follow_priorities, METH_NOARGS),
    METHOD("outcomes", py_outcomes, METH_O),
    METHOD("count", py_count, METH_VARARGS),
    METHOD("ids", py_ids, METH_VARARGS),
    METHOD("mass", py_mass, METH_VARARGS),
    METHOD("draw", py_draw, METH_FASTCALL),
    {0},
};

PyTypeObject SelectorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Selector",
    .tp_basicsize = sizeof(Selector),
    .tp_new = selector_new,
    .tp_dealloc = (destructor)selector_dealloc,
    .tp_methods = selector_methods,
};
