/* The methods of Ring that read rows: at random, and by id. */
#include "python/exports.h"

#include "python/py_arrays.h"
#include "python/py_read.h"
#include "python/py_store.h"
#include "base/random.h"
#include "index/drawable.h"
#include "index/table.h"
#include "read/picker.h"
#include "read/sample.h"

/* Each thread that reads at once has notes to itself, so they need no lock. */
bool reading_begin(Ring *self, struct request *request, const Plan *plan,
                   const struct destination *to) {
    if (!seated(&self->base)) return false;
    struct notes *notes = self->notes ? self->notes : calloc(1, sizeof *notes);
    if (!notes) return PyErr_NoMemory();
    self->notes = notes->next;
    request->notes = notes, request->plan = &plan->plan, request->n = (size_t)to->n;
    request->data = to->outputs, request->ids = to->ids, request->probabilities = to->probabilities;
    return true;
}

bool reading_finish(Ring *self, struct request *request, i64 unfilled) {
    request->notes->next = self->notes;
    self->notes = request->notes;
    return unfilled < 0 ? !!PyErr_NoMemory() : stores_are_whole(self);
}

/* Each window costs a cache miss or more, which takes as long as copying this many bytes. */
size_t reading_effort(const struct request *request) {
    return request->n * (request->plan->bytes + (request->pairs ? 4096 : 64));
}

static PyObject *shortfall_of(const struct request *request) {
    u64 *counts;
    PyObject *array = new_vector(NO_OBSTACLE, NPY_INT64, &counts);
    if (array) memcpy(counts, request->census.obstacles, sizeof request->census.obstacles);
    return Py_BuildValue("NKIN", PyBool_FromLong(request->raced), request->unseen,
                         request->census.longest, array);
}

bool parse_gaps(PyObject *gaps, struct request *request) {
    return !(request->pairs = gaps != Py_None) ||
           PyArg_Parse(gaps, "(II)", &request->least_gap, &request->most_gap);
}

enum { PLAN, ARRAYS, ANEW, BETA, REPLACE, GAPS, AMONG, ARGUMENTS };

PyObject *py_sample(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "sample() takes 7 arguments");
    struct request request = {.replace = args[REPLACE] == Py_True, .anew = args[ANEW] == Py_True};
    double beta = PyFloat_AsDouble(args[BETA]);
    if (PyErr_Occurred() || !parse_gaps(args[GAPS], &request) ||
        (args[AMONG] != Py_None &&
         !PyArg_Parse(args[AMONG], "(LL)", &request.among.least_id, &request.among.count)) ||
        !warn_if_unlinked_now_and_then(&self->base) || !plan_suits(self, args[PLAN], request.pairs))
        return NULL;
    const Plan *plan = (Plan *)args[PLAN];
    char *outputs[plan->plan.outputs + 1];
    struct destination to = {.outputs = outputs, .is_ours = !request.anew};
    if (!plan_locate(plan, args[ARRAYS], &to) || !reading_begin(self, &request, plan, &to))
        return NULL;
    request.random = random_next(&self->base.random);

    PyThreadState *state = leave_gil(&self->base, reading_effort(&request));
    i64 unfilled = sample_fill(&self->ring, &request);
    if (!unfilled && self->ring.tree.leaves)
        picker_weigh(request.n, request.probabilities, beta, to.weights);
    else if (unfilled >= 0)
        for (size_t i = 0; i < request.n; i++) to.weights[i] = 1;
    reenter(&self->base, state);
    if (!reading_finish(self, &request, unfilled)) return NULL;
    return unfilled ? shortfall_of(&request) : Py_NewRef(Py_None);
}

PyObject *py_read(Ring *self, PyObject *args) {
    PyObject *object, *arrays, *ids, *gaps;
    int any_lap;
    struct request request = {0};
    if (!PyArg_ParseTuple(args, "OOOpO", &object, &arrays, &ids, &any_lap, &gaps) ||
        !parse_gaps(gaps, &request) || !plan_suits(self, object, request.pairs))
        return NULL;
    const Plan *plan = (Plan *)object;
    char *outputs[plan->plan.outputs + 1];
    struct destination to = {.outputs = outputs, .is_ours = true};
    const i64 *wanted =
        plan_locate(plan, arrays, &to) ? array_data(ids, NPY_INT64, &to.n, false) : NULL;
    if (!wanted || !reading_begin(self, &request, plan, &to)) return NULL;
    if (plan->plan.future || request.pairs) request.random = random_next(&self->base.random);
    PyThreadState *state = leave_gil(&self->base, reading_effort(&request));
    i64 unfilled = sample_read(&self->ring, &request, wanted, any_lap);
    for (size_t i = 0; i < request.n; i++) to.weights[i] = 1, to.probabilities[i] = 0;
    reenter(&self->base, state);
    if (!reading_finish(self, &request, unfilled)) return NULL;
    return unfilled ? PyBool_FromLong(request.raced) : Py_NewRef(Py_None);
}

PyObject *py_drawable_ids(Ring *self, PyObject *args) {
    PyObject *plan;
    u32 gap;
    if (!PyArg_ParseTuple(args, "OI", &plan, &gap) || !plan_suits(self, plan, false) ||
        !seated(&self->base))
        return NULL;
    struct plan spanning = plan_of_starts(&((Plan *)plan)->plan, gap);
    i64 first, *ids;
    u64 span = ring_span(&self->ring, &first);
    PyObject *array = new_vector((npy_intp)span, NPY_INT64, &ids);
    if (!array || !seated(&self->base)) return Py_XDECREF(array), NULL;
    PyThreadState *state = leave_gil(&self->base, LONG_COPY);
    i64 n = list_drawable(&self->ring, &spanning, first, first + (i64)span, ids);
    reenter(&self->base, state);
    Py_SETREF(array, n < 0 ? PyErr_NoMemory() : PySequence_GetSlice(array, 0, n));
    return array;
}

PyObject *py_episode_table(Ring *self, PyObject *args) {
    PyObject *id_array, *marked_array;
    struct table table = {0};
    npy_intp n = -1, marks = -1;
    const i64 *ids, *marked;
    if (!PyArg_ParseTuple(args, "OO(II)", &id_array, &marked_array, &table.rewards.offset,
                          &table.rewards.count) ||
        !(ids = array_data(id_array, NPY_INT64, &n, false)) ||
        !(marked = array_data(marked_array, NPY_INT64, &marks, false)) || !has_episodes(self) ||
        !has_rewards(self, table.rewards) || !seated(&self->base))
        return NULL;
    PyThreadState *state = leave_gil(&self->base, 64 * (size_t)n);
    bool filled = table_fill(&table, &self->ring, ids, (size_t)n, marked, (size_t)marks);
    reenter(&self->base, state);
    Py_ssize_t bytes = (Py_ssize_t)(table.n * table_row_bytes(&table));
    PyObject *rows = filled ? PyBytes_FromStringAndSize(table.rows, bytes) : PyErr_NoMemory();
    free(table.rows);
    return rows;
}

PyObject *py_newest(Ring *self, PyObject *args) {
    i64 n;
    if (!PyArg_ParseTuple(args, "L", &n) || !seated(&self->base)) return NULL;
    if (!self->tallies) self->tallies = calloc(newest_tallies(&self->ring), sizeof(struct tally));
    if (!self->tallies) return PyErr_NoMemory();
    struct newest among = newest_find(&self->ring, self->tallies, n);
    return Py_BuildValue("LL", among.least_id, among.count);
}

PyObject *py_rows_scanned(Ring *self, PyObject *unused) {
    u64 rows = 0;
    for (const struct notes *notes = self->notes; notes; notes = notes->next)
        rows += notes->rows_scanned;
    return PyLong_FromUnsignedLongLong(rows);
}
