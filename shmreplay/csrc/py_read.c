/* Plan, Ring.sample and Ring.read. A batch is a list: the plan's outputs, then these three. */
#include "binding.h"

#include "random.h"

enum { IDS, WEIGHTS, PROBABILITIES, TRAILERS };
enum { MAX_OUTPUTS = 8192, MAX_WINDOW = 1 << 22 };

struct layout {
    PyArray_Descr *descr;
    int ndim;
    npy_intp shape[1 + MAX_DIMS]; /* the first is left for the batch size */
};

typedef struct {
    PyObject_HEAD
    struct plan plan;
    struct layout *layout; /* for each output and trailer */
    size_t extent;         /* the bytes of a row that it reads */
    bool pairs;
} Plan;

/* How many rows, or computed values, a role yields for one window; 0 if it makes no sense. */
static size_t parts_of(const struct plan *plan, const struct output *output) {
    size_t times = plan->timeline ? plan->burn_in + plan->steps : 1;
    switch (output->role) {
    case FIRST:
    case LAST: return 1;
    case EACH: return plan->timeline ? times : 0;
    case BEFORE:
    case AFTER: return times * plan->stack;
    case RETURN:
    case DISCOUNT: return plan->stack && output->type == F32;
    case TRUNCATED:
    case MASK: return plan->timeline && output->type == BOOL ? times : 0;
    default: return 0;
    }
}

static bool parse_output(Plan *self, PyObject *spec, struct output *output, struct layout *layout) {
    int role, of_partner;
    Py_ssize_t offset;
    PyArray_Descr *stored, *descr;
    PyObject *shape;
    size_t count;
    if (!PyArg_ParseTuple(spec, "inO!O!O!p", &role, &offset, &PyArrayDescr_Type, &stored,
                          &PyArrayDescr_Type, &descr, &PyTuple_Type, &shape, &of_partner) ||
        !parse_shape(shape, &layout->ndim, layout->shape + 1, &count))
        return false;
    layout->descr = (PyArray_Descr *)Py_NewRef(descr);
    *output = (struct output){(enum role)role, type_of(stored), type_of(descr), (size_t)offset,
                              .of_partner = of_partner};
    size_t parts = parts_of(&self->plan, output);
    if (offset < 0 || output->stored == NO_TYPE || output->type == NO_TYPE || !parts ||
        count % parts || (role >= RETURN && count != parts) || (of_partner && !self->plan.stack))
        return PyErr_Format(PyExc_ValueError, "not an output: %R", spec);
    output->count = count / parts;
    output->bytes = count * type_size(output->type);
    self->plan.bytes += output->bytes;
    self->pairs |= of_partner;
    self->extent = Py_MAX(self->extent, output->offset + output->count * type_size(output->stored));
    return true;
}

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *outputs;
    struct plan plan = {0};
    int may_end_early, timeline, across_episodes;
    if (!PyArg_ParseTuple(args, "O!IIIIpppd", &PyTuple_Type, &outputs, &plan.stack, &plan.burn_in,
                          &plan.steps, &plan.stride, &may_end_early, &timeline, &across_episodes,
                          &plan.gamma))
        return NULL;
    plan.may_end_early = may_end_early, plan.timeline = timeline;
    plan.across_episodes = across_episodes;
    size_t n = (size_t)PyTuple_GET_SIZE(outputs);
    if (!plan.steps || !plan.stride || n > MAX_OUTPUTS || path_length(&plan) > MAX_WINDOW ||
        (!plan.stack && (path_length(&plan) > 1 || timeline)))
        return PyErr_Format(PyExc_ValueError, "not a plan");
    Plan *self = (Plan *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->plan = plan;
    self->plan.output = PyMem_Calloc(n + 1, sizeof(struct output));
    self->layout = PyMem_Calloc(n + TRAILERS, sizeof(struct layout));
    bool good = (self->plan.output && self->layout) || PyErr_NoMemory();
    if (good) self->plan.outputs = n;
    for (size_t i = 0; good && i < n; i++)
        good = parse_output(self, PyTuple_GET_ITEM(outputs, i), &self->plan.output[i],
                            &self->layout[i]);
    for (size_t i = 0; good && i < TRAILERS; i++)
        self->layout[n + i].descr = PyArray_DescrFromType(i == IDS ? NPY_INT64 : NPY_FLOAT32);
    if (!good) Py_CLEAR(self);
    return (PyObject *)self;
}

static void plan_dealloc(Plan *self) {
    for (size_t i = 0; self->layout && i < self->plan.outputs + TRAILERS; i++)
        Py_XDECREF(self->layout[i].descr);
    PyMem_Free(self->layout);
    PyMem_Free(self->plan.output);
    Py_TYPE(self)->tp_free(self);
}

static bool suits(PyObject *object, const struct layout *layout) {
    PyArrayObject *array = (PyArrayObject *)object;
    return PyArray_Check(object) && PyArray_ISCARRAY(array) &&
           type_of(PyArray_DESCR(array)) == type_of(layout->descr) &&
           PyArray_NDIM(array) == layout->ndim + 1 &&
           PyArray_CompareLists(PyArray_DIMS(array), layout->shape, layout->ndim + 1);
}

static bool batch_suits(const Plan *self, PyObject *batch, npy_intp n, char **data) {
    size_t arrays = self->plan.outputs + TRAILERS;
    if (!PyList_Check(batch) || (size_t)PyList_GET_SIZE(batch) != arrays) return false;
    for (size_t i = 0; i < arrays; i++) {
        self->layout[i].shape[0] = n;
        if (!suits(PyList_GET_ITEM(batch, i), &self->layout[i])) return false;
        data[i] = PyArray_DATA((PyArrayObject *)PyList_GET_ITEM(batch, i));
    }
    return true;
}

static PyObject *new_batch(const Plan *self, npy_intp n) {
    size_t arrays = self->plan.outputs + TRAILERS;
    PyObject *batch = PyList_New((Py_ssize_t)arrays);
    for (size_t i = 0; batch && i < arrays; i++) {
        struct layout layout = self->layout[i];
        layout.shape[0] = n;
        Py_INCREF(layout.descr);
        PyObject *array = PyArray_NewFromDescr(&PyArray_Type, layout.descr, layout.ndim + 1,
                                               layout.shape, NULL, NULL, 0, NULL);
        if (!array) return Py_DECREF(batch), NULL;
        PyList_SET_ITEM(batch, i, array);
    }
    return batch;
}

static PyObject *plan_batch(Plan *self, PyObject *const *args, Py_ssize_t nargs) {
    npy_intp n = nargs == 2 ? PyLong_AsSsize_t(args[0]) : -1;
    if (n < 0) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "not a batch size");
    PyObject *batch = args[1] == Py_None ? new_batch(self, n) : Py_NewRef(args[1]);
    char *data[self->plan.outputs + TRAILERS];
    if (!batch) return NULL;
    if (!batch_suits(self, batch, n, data))
        return Py_DECREF(batch), PyErr_Format(PyExc_ValueError, "not a batch for this plan");
    memset(data[self->plan.outputs + IDS], 0xff, (size_t)n * sizeof(i64));
    return batch;
}

static PyMethodDef plan_methods[] = {METHOD("batch", plan_batch, METH_FASTCALL), {0}};

PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_new = plan_new,
    .tp_dealloc = (destructor)plan_dealloc,
    .tp_methods = plan_methods,
};

static bool plan_suits(const Ring *self, PyObject *object) {
    const Plan *plan = (Plan *)object;
    return (Py_IS_TYPE(object, &PlanType) && plan->extent <= self->ring.stride &&
            (!plan->plan.stack || self->ring.episodes)) ||
           PyErr_Format(PyExc_TypeError, "not a plan for this ring");
}

static bool make_request(struct request *request, const Plan *plan, PyObject *batch, PyObject *gaps,
                         char **data) {
    PyObject *last = PyList_Check(batch) && PyList_GET_SIZE(batch)
                         ? PyList_GET_ITEM(batch, PyList_GET_SIZE(batch) - 1)
                         : Py_None;
    npy_intp n = PyArray_Check(last) ? PyArray_SIZE((PyArrayObject *)last) : 0;
    if (!batch_suits(plan, batch, n, data))
        return PyErr_Format(PyExc_ValueError, "not a batch for this plan");
    char **trailers = data + plan->plan.outputs;
    *request = (struct request){&plan->plan, (size_t)n, data, (i64 *)trailers[IDS],
                                .probabilities = (float *)trailers[PROBABILITIES]};
    return !plan->pairs || (request->gaps = array_data(gaps, NPY_INT64, &n, false));
}

/* Each window costs a cache miss or more, which takes as long as copying this many bytes. */
static size_t effort(const struct request *request) {
    return request->n * (request->plan->bytes + (request->gaps ? 4096 : 64));
}

PyObject *py_sample(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 6) return PyErr_Format(PyExc_TypeError, "sample() takes 6 arguments");
    double beta = PyFloat_AsDouble(args[3]);
    int replace = PyObject_IsTrue(args[4]), counts = PyObject_IsTrue(args[5]);
    if (PyErr_Occurred() || !plan_suits(self, args[0])) return NULL;
    const Plan *plan = (Plan *)args[0];
    struct request request;
    char *data[plan->plan.outputs + TRAILERS];
    if (!make_request(&request, plan, args[1], args[2], data) || !seated(&self->base)) return NULL;
    request.replace = replace;
    request.random = random_next(&self->base.random);

    PyThreadState *state = leave_gil(&self->base, effort(&request));
    i64 unfilled = sample_fill(&self->ring, &request);
    float *weights = (float *)data[plan->plan.outputs + WEIGHTS];
    if (!unfilled && self->ring.tree.leaves)
        sample_weigh(request.n, request.probabilities, beta, weights);
    else
        for (size_t i = 0; i < request.n; i++) weights[i] = 1;
    reenter(&self->base, state);

    if (unfilled < 0) return PyErr_NoMemory();
    if (!unfilled && counts) {
        count_up(&self->base.seats.mine->sampled, request.n);
        if (self->ring.limiter.samples_per_insert) bell_ring(self->base.seats.control);
    }
    return PyLong_FromLongLong(unfilled);
}

PyObject *py_read(Ring *self, PyObject *args) {
    PyObject *object, *batch, *gaps, *ids;
    int any_lap;
    if (!PyArg_ParseTuple(args, "OOOOp", &object, &batch, &gaps, &ids, &any_lap) ||
        !plan_suits(self, object))
        return NULL;
    const Plan *plan = (Plan *)object;
    struct request request;
    char *data[plan->plan.outputs + TRAILERS];
    if (!make_request(&request, plan, batch, gaps, data)) return NULL;
    npy_intp n = (npy_intp)request.n;
    const i64 *wanted = array_data(ids, NPY_INT64, &n, false);
    if (!wanted || !seated(&self->base)) return NULL;
    PyThreadState *state = leave_gil(&self->base, effort(&request));
    i64 unfilled = sample_read(&self->ring, &request, wanted, any_lap);
    reenter(&self->base, state);
    return unfilled < 0 ? PyErr_NoMemory() : PyLong_FromLongLong(unfilled);
}
