#include "python/py_plan.h"

#include "python/py_arrays.h"
#include "python/py_recycling.h"
#include "python/py_tensors.h"

enum { MAX_OUTPUTS = 8192 };

/* How many rows, or computed values, a role yields for one window; 0 if it makes no sense. */
static size_t parts_of(const struct plan *plan, const struct output *output) {
    size_t times = plan->timeline ? plan->burn_in + plan->steps : 1;
    switch (output->role) {
    case FIRST:
    case LAST: return 1;
    case EACH: return plan->timeline ? times : 0;
    case BEFORE:
    case AFTER: return output->frames <= plan->stack ? times * output->frames : 0;
    case RETURN:
        return plan->stack && output->type == F32 && output->stored == F32 &&
               output->offset % 4 == 0;
    case DISCOUNT: return plan->stack && output->type == F32;
    case TRUNCATED:
    case IS_FIRST:
    case MASK: return plan->timeline && output->type == BOOL ? times : 0;
    case STEP_ID: return plan->timeline && output->type == I64 ? times : 0;
    case GAP: return plan->future && output->type == I64;
    default: return 0;
    }
}

static bool parse_output(Plan *self, PyObject *spec, struct output *output, struct layout *layout) {
    int role, of_partner;
    u32 frames;
    Py_ssize_t offset;
    PyArray_Descr *stored, *descr;
    PyObject *shape;
    size_t count;
    if (!PyArg_ParseTuple(spec, "inO!O!O!Ip", &role, &offset, &PyArrayDescr_Type, &stored,
                          &PyArrayDescr_Type, &descr, &PyTuple_Type, &shape, &frames,
                          &of_partner) ||
        !parse_shape(shape, &layout->ndim, layout->shape + 1, &count))
        return false;
    layout->descr = (PyArray_Descr *)Py_NewRef(descr);
    *output = (struct output){(enum role)role, type_of(stored),  type_of(descr),
                              (size_t)offset,  .frames = frames, .of_partner = of_partner};
    size_t parts = parts_of(&self->plan, output);
    if (offset < 0 || output->stored == NO_TYPE || output->type == NO_TYPE || !parts ||
        count % parts || (role > RETURN && count != parts) || (of_partner && !self->plan.stack))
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
    int may_end_early, timeline, across_episodes, future;
    if (!PyArg_ParseTuple(args, "O!IIIIpppdid", &PyTuple_Type, &outputs, &plan.stack, &plan.burn_in,
                          &plan.steps, &plan.stride, &may_end_early, &timeline, &across_episodes,
                          &plan.gamma, &future, &plan.decay))
        return NULL;
    plan.may_end_early = may_end_early, plan.timeline = timeline;
    plan.across_episodes = across_episodes, plan.future = (enum future)future;
    size_t n = (size_t)PyTuple_GET_SIZE(outputs);
    if (!plan.steps || !plan.stride || n > MAX_OUTPUTS || path_length(&plan) > MAX_WINDOW ||
        (!plan.stack && (path_length(&plan) > 1 || plan.stride > 1 || timeline || future)) ||
        (future && (timeline || plan.burn_in || plan.stride > 1)))
        return PyErr_Format(PyExc_ValueError, "not a plan");
    Plan *self = (Plan *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->plan = plan;
    self->plan.output = PyMem_Calloc(n + 1, sizeof(struct output));
    self->layout = PyMem_Calloc(n + 1, sizeof(struct layout));
    bool good = (self->plan.output && self->layout) || PyErr_NoMemory();
    if (good) self->plan.outputs = n;
    for (size_t i = 0; good && i < n; i++)
        good = parse_output(self, PyTuple_GET_ITEM(outputs, i), &self->plan.output[i],
                            &self->layout[i]);
    if (!good) Py_CLEAR(self);
    return (PyObject *)self;
}

static void plan_dealloc(Plan *self) {
    for (size_t i = 0; self->layout && i < self->plan.outputs; i++)
        Py_XDECREF(self->layout[i].descr);
    PyMem_Free(self->layout);
    PyMem_Free(self->plan.output);
    Py_TYPE(self)->tp_free(self);
}

/* The memory of an array or a tensor of *n rows in this layout, or of any number if *n is -1. */
static void *memory_of(PyObject *object, enum type type, int ndim, const npy_intp *shape,
                       npy_intp *n) {
    struct numbers numbers;
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_Check(object) && PyArray_ISCARRAY(array))
        numbers = (struct numbers){PyArray_DATA(array), type_of(PyArray_DESCR(array)),
                                   PyArray_NDIM(array), PyArray_DIMS(array), .owner = NULL};
    else if (numbers_of_tensor(object, &numbers)) Py_DECREF(numbers.owner); /* the caller has it */
    else return NULL;
    if (numbers.type != type || numbers.ndim != ndim + 1 || (*n >= 0 && numbers.shape[0] != *n) ||
        !PyArray_CompareLists(numbers.shape + 1, shape, ndim))
        return NULL;
    *n = numbers.shape[0];
    return (void *)numbers.data;
}

bool plan_fits(const Plan *self, PyObject *arrays, struct destination *to) {
    if (!PyTuple_Check(arrays) || PyTuple_GET_SIZE(arrays) != PARTS) return false;
    PyObject **parts = &PyTuple_GET_ITEM(arrays, 0), *outputs = parts[OUTPUTS];
    to->n = -1;
    if (!(to->ids = memory_of(parts[IDS], I64, 0, NULL, &to->n)) ||
        !(to->weights = memory_of(parts[WEIGHTS], F32, 0, NULL, &to->n)) ||
        !(to->probabilities = memory_of(parts[PROBABILITIES], F32, 0, NULL, &to->n)) ||
        !PyList_Check(outputs) || (size_t)PyList_GET_SIZE(outputs) != self->plan.outputs)
        return false;
    for (size_t i = 0; i < self->plan.outputs; i++) {
        const struct layout *layout = &self->layout[i];
        to->outputs[i] = memory_of(PyList_GET_ITEM(outputs, i), self->plan.output[i].type,
                                   layout->ndim, layout->shape + 1, &to->n);
        if (!to->outputs[i]) return false;
    }
    return true;
}

bool plan_locate(const Plan *self, PyObject *arrays, struct destination *destination) {
    return plan_fits(self, arrays, destination) ||
           PyErr_Format(PyExc_ValueError, "expected writable, contiguous arrays for this batch");
}

static PyObject *new_outputs(const Plan *self, npy_intp n) {
    PyObject *outputs = PyList_New((Py_ssize_t)self->plan.outputs);
    for (size_t i = 0; outputs && i < self->plan.outputs; i++) {
        struct layout layout = self->layout[i];
        layout.shape[0] = n;
        Py_INCREF(layout.descr);
        PyObject *array = PyArray_NewFromDescr(&PyArray_Type, layout.descr, layout.ndim + 1,
                                               layout.shape, NULL, NULL, 0, NULL);
        if (!array) return Py_DECREF(outputs), NULL;
        PyList_SET_ITEM(outputs, i, array);
    }
    return outputs;
}

static PyObject *recycled_outputs(const Plan *self, npy_intp n) {
    if ((size_t)n * self->plan.bytes < WORTH_RECYCLING) return new_outputs(self, n);
    PyObject *previous = recycling_begin();
    if (!previous) return NULL;
    PyObject *outputs = new_outputs(self, n);
    if (!recycling_end(previous)) Py_CLEAR(outputs);
    return outputs;
}

static PyObject *plan_allocate(Plan *self, PyObject *size) {
    npy_intp n = PyLong_AsSsize_t(size);
    if (n < 0) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "not a batch size");
    PyObject *arrays = PyTuple_New(PARTS);
    for (int i = 0; arrays && i < PARTS; i++) {
        PyObject *part = i == OUTPUTS
                             ? recycled_outputs(self, n)
                             : PyArray_SimpleNew(1, &n, i == IDS ? NPY_INT64 : NPY_FLOAT32);
        if (!part) return Py_DECREF(arrays), NULL;
        if (i == IDS) memset(PyArray_DATA((PyArrayObject *)part), 0xff, (size_t)n * sizeof(i64));
        PyTuple_SET_ITEM(arrays, i, part);
    }
    return arrays;
}

static PyObject *py_fits(Plan *self, PyObject *arrays) {
    char *outputs[self->plan.outputs + 1];
    return PyBool_FromLong(plan_fits(self, arrays, &(struct destination){.outputs = outputs}));
}

static PyMethodDef plan_methods[] = {
    METHOD("allocate", plan_allocate, METH_O),
    METHOD("fits", py_fits, METH_O),
    {0},
};

PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_new = plan_new,
    .tp_dealloc = (destructor)plan_dealloc,
    .tp_methods = plan_methods,
};
