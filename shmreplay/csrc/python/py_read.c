#include "python/py_read.h"

#include "base/random.h"
#include "python/py_arrays.h"
#include "python/py_plan.h"
#include "read/sample.h"
#include "read/select.h"
#include "ring/pooled.h"

static bool plan_suits(const Ring *self, PyObject *object) {
    const Plan *plan = (Plan *)object;
    return (Py_IS_TYPE(object, &PlanType) && plan->extent <= self->ring.stride &&
            (!plan->plan.stack || self->ring.episodes)) ||
           PyErr_Format(PyExc_TypeError, "not a plan for this ring");
}

static struct request request_for(const Plan *plan, const struct destination *to) {
    return (struct request){
        &plan->plan,    (size_t)to->n, to->outputs, to->ids, .probabilities = to->probabilities,
        .replace = true};
}

static bool make_request(struct request *request, const Plan *plan, PyObject *arrays,
                         PyObject *gaps, struct destination *to) {
    if (!plan_locate(plan, arrays, to)) return false;
    *request = request_for(plan, to);
    if (!plan->pairs || plan->plan.future) return true;
    PyObject *array;
    return PyArg_Parse(gaps, "(OI)", &array, &request->least_gap) &&
           (request->gaps = array_data(array, NPY_INT64, &to->n, true));
}

/* Each thread that samples at once has notes to itself, so they need no lock. */
static bool borrow_notes(Ring *self, struct request *request) {
    if (!request->plan->stack) return true;
    request->notes = self->notes ? self->notes : calloc(1, sizeof *request->notes);
    if (!request->notes) return PyErr_NoMemory();
    self->notes = request->notes->next;
    return true;
}

static void return_notes(Ring *self, struct request *request) {
    if (!request->notes) return;
    request->notes->next = self->notes;
    self->notes = request->notes;
}

/* Each window costs a cache miss or more, which takes as long as copying this many bytes. */
static size_t effort(const struct request *request) {
    return request->n * (request->plan->bytes + (request->gaps ? 4096 : 64));
}

/* Returns the positions left unfilled, or -1 with an error. */
static i64 draw(Ring *self, struct request *request, double beta, float *weights, bool counts) {
    if (!seated(&self->base) || !borrow_notes(self, request)) return -1;
    request->random = random_next(&self->base.random);

    PyThreadState *state = leave_gil(&self->base, effort(request));
    i64 unfilled = sample_fill(&self->ring, request);
    if (!unfilled && self->ring.tree.leaves)
        selection_weigh(request->n, request->probabilities, beta, weights);
    else
        for (size_t i = 0; i < request->n; i++) weights[i] = 1;
    reenter(&self->base, state);
    return_notes(self, request);

    if (unfilled < 0) PyErr_NoMemory();
    if (!unfilled && counts) {
        count_up(&self->base.seats.mine->sampled, request->n);
        if (self->ring.limiter.samples_per_insert) bell_ring(self->base.seats.control);
    }
    return unfilled;
}

PyObject *py_sample(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 7) return PyErr_Format(PyExc_TypeError, "sample() takes 7 arguments");
    struct newest among = {0};
    if (args[6] != Py_None && !PyArg_Parse(args[6], "(LL)", &among.least_id, &among.count))
        return NULL;
    double beta = PyFloat_AsDouble(args[3]);
    int replace = PyObject_IsTrue(args[4]), counts = PyObject_IsTrue(args[5]);
    if (PyErr_Occurred() || !look_around_now_and_then(&self->base) || !plan_suits(self, args[0]))
        return NULL;
    const Plan *plan = (Plan *)args[0];
    struct request request;
    char *outputs[plan->plan.outputs + 1];
    struct destination to = {.outputs = outputs};
    if (!make_request(&request, plan, args[1], args[2], &to)) return NULL;
    request.among = among;
    request.replace = replace;
    i64 unfilled = draw(self, &request, beta, to.weights, counts);
    return unfilled < 0 ? NULL : PyLong_FromLongLong(unfilled);
}

PyObject *py_refill(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 5) return PyErr_Format(PyExc_TypeError, "refill() takes 5 arguments");
    npy_intp size = PyLong_AsSsize_t(args[2]);
    double beta = PyFloat_AsDouble(args[3]);
    if (PyErr_Occurred() || !look_around_now_and_then(&self->base) || !plan_suits(self, args[0]))
        return NULL;
    const Plan *plan = (Plan *)args[0];
    char *outputs[plan->plan.outputs + 1];
    struct destination to = {.outputs = outputs};
    if ((plan->pairs && !plan->plan.future) || !plan_fits(plan, args[1], &to) || to.n != size)
        Py_RETURN_FALSE;
    if (!seated(&self->base)) return NULL;
    if (!ring_size(&self->ring)) Py_RETURN_FALSE; /* with the arrays as they were */
    memset(to.ids, 0xff, (size_t)size * sizeof *to.ids);
    struct request request = request_for(plan, &to);
    i64 unfilled = draw(self, &request, beta, to.weights, args[4] == Py_True);
    return unfilled < 0 ? NULL : PyBool_FromLong(!unfilled);
}

PyObject *py_read(Ring *self, PyObject *args) {
    PyObject *object, *arrays, *gaps, *ids;
    int any_lap;
    if (!PyArg_ParseTuple(args, "OOOOp", &object, &arrays, &gaps, &ids, &any_lap) ||
        !plan_suits(self, object))
        return NULL;
    const Plan *plan = (Plan *)object;
    struct request request;
    char *outputs[plan->plan.outputs + 1];
    struct destination to = {.outputs = outputs};
    if (!make_request(&request, plan, arrays, gaps, &to)) return NULL;
    npy_intp n = (npy_intp)request.n;
    const i64 *wanted = array_data(ids, NPY_INT64, &n, false);
    if (!wanted || !seated(&self->base) || !borrow_notes(self, &request)) return NULL;
    if (plan->plan.future) request.random = random_next(&self->base.random);
    PyThreadState *state = leave_gil(&self->base, effort(&request));
    i64 unfilled = sample_read(&self->ring, &request, wanted, any_lap);
    reenter(&self->base, state);
    return_notes(self, &request);
    return unfilled < 0 ? PyErr_NoMemory() : PyBool_FromLong(request.busy);
}

PyObject *py_fetch(Ring *self, PyObject *args) {
    u32 field;
    u64 words[2];
    struct reference reference;
    if (!PyArg_ParseTuple(args, "IKK", &field, &words[0], &words[1])) return NULL;
    memcpy(&reference, words, sizeof reference);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, reference.length);
    if (!bytes || !seated(&self->base)) return Py_XDECREF(bytes), NULL;
    if (pooled_fetch(&self->ring, field, reference, PyBytes_AS_STRING(bytes))) return bytes;
    Py_DECREF(bytes);
    Py_RETURN_NONE;
}

PyObject *py_newest(Ring *self, PyObject *args) {
    i64 n;
    if (!PyArg_ParseTuple(args, "L", &n) || !seated(&self->base)) return NULL;
    if (!self->tallies) self->tallies = calloc(newest_tallies(&self->ring), sizeof(struct tally));
    if (!self->tallies) return PyErr_NoMemory();
    struct newest among = newest_find(&self->ring, self->tallies, n);
    return Py_BuildValue("LL", among.least_id, among.count);
}
