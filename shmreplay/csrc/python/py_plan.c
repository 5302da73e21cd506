#include "python/py_plan.h"

#include "python/exports.h"
#include "python/py_arrays.h"
#include "store/lz4.h"

enum { MAX_OUTPUTS = 16384 };

/* How many rows, or computed values, a role yields for one window; 0 if it makes no sense. */
static size_t parts_of(const struct plan *plan, const struct output *output) {
    bool on_timeline = plan->timeline && !output->once;
    size_t times = output->offsets ? output->times : on_timeline ? plan->burn_in + plan->steps : 1;
    if ((output->offsets && (plan->timeline || !plan->stack || output->of_partner)) ||
        (output->once && (output->role < BEFORE || output->role > JOINED)))
        return 0;
    switch (output->role) {
    case FIRST: return output->offsets ? times : 1;
    case MASK: return (plan->timeline || output->offsets) && output->type == BOOL ? times : 0;
    case NEXT_MASK: return output->offsets && output->type == BOOL ? times : 0;
    case BEFORE:
    case AFTER: return output->frames <= plan->stack ? times * output->frames : 0;
    case JOINED:
        if (!plan->timeline || plan->across_episodes || output->frames > plan->stack) return 0;
        return (times + on_timeline) * output->frames;
    default:
        if (output->offsets) return 0;
    }
    switch (output->role) {
    case LAST: return !plan->timeline;
    case EACH: return plan->timeline ? times : 0;
    case RETURN:
        return plan->stack && !plan->timeline && output->type == F32 && output->stored == F32 &&
               output->offset % 4 == 0;
    case DISCOUNT: return plan->stack && !plan->timeline && output->type == F32;
    case TRUNCATED:
    case IS_FIRST: return plan->timeline && output->type == BOOL ? times : 0;
    case STEP_ID: return plan->timeline && output->type == I64 ? times : 0;
    case GAP: return plan->future && output->type == I64;
    default: return 0;
    }
}

static bool parse_output(Plan *self, PyObject *spec, struct output *output, struct layout *layout) {
    int role, of_partner, in_store, once;
    const char *offsets;
    u32 frames;
    Py_ssize_t offset, offset_bytes;
    PyArray_Descr *stored, *descr;
    PyObject *shape;
    size_t count;
    if (!PyArg_ParseTuple(spec, "inO!O!O!Ipppy#", &role, &offset, &PyArrayDescr_Type, &stored,
                          &PyArrayDescr_Type, &descr, &PyTuple_Type, &shape, &frames, &of_partner,
                          &in_store, &once, &offsets, &offset_bytes) ||
        !parse_shape(shape, &layout->ndim, layout->shape + 1, &count))
        return false;
    layout->descr = (PyArray_Descr *)Py_NewRef(descr);
    *output = (struct output){(enum role)role,      type_of(stored),  type_of(descr),
                              (size_t)offset,       .frames = frames, .of_partner = of_partner,
                              .in_store = in_store, .once = once};
    if ((output->times = (size_t)offset_bytes / sizeof *output->offsets)) {
        if (!(output->offsets = PyMem_Malloc((size_t)offset_bytes))) return PyErr_NoMemory();
        memcpy(output->offsets, offsets, (size_t)offset_bytes);
    }
    size_t parts = parts_of(&self->plan, output);
    if (offset < 0 || output->stored == NO_TYPE || output->type == NO_TYPE || !parts ||
        count % parts || (role > RETURN && count != parts) || (of_partner && !self->plan.stack) ||
        (of_partner && self->plan.burn_in && role != AFTER) ||
        (in_store && (role >= RETURN || offset % 8 || !lz4_is_loaded())))
        return PyErr_Format(PyExc_ValueError, "not an output: %R", spec);
    output->count = count / parts;
    output->bytes = count * type_size(output->type);
    self->plan.bytes += output->bytes;
    self->pairs |= of_partner;
    self->plan.stored_values += in_store ? parts : 0;
    size_t in_row = in_store ? sizeof(struct reference) : output->count * type_size(output->stored);
    self->extent = Py_MAX(self->extent, output->offset + in_row);
    return true;
}

static bool parse_variable(Plan *self, PyObject *spec, struct variable *variable) {
    PyArray_Descr *stored, *descr;
    PyObject *shape;
    if (!PyArg_ParseTuple(spec, "nnO!O!O!", &variable->lengths, &variable->references,
                          &PyArrayDescr_Type, &stored, &PyArrayDescr_Type, &descr, &PyTuple_Type,
                          &shape) ||
        !parse_shape(shape, &variable->layout.ndim, variable->layout.shape + 1, &variable->count))
        return false;
    variable->layout.descr = (PyArray_Descr *)Py_NewRef(descr);
    variable->stored = type_of(stored), variable->type = type_of(descr);
    const struct output *outputs = self->plan.output;
    if (Py_MAX(variable->lengths, variable->references) >= self->plan.outputs ||
        variable->stored == NO_TYPE || variable->type == NO_TYPE ||
        variable->count - 1 >= LONGEST_VALUE || outputs[variable->lengths].type != I64 ||
        outputs[variable->references].type != I64 || outputs[variable->references].count != 2)
        return PyErr_Format(PyExc_ValueError, "not a value of any length: %R", spec);
    variable->offset = outputs[variable->references].offset;
    self->plan.output[variable->references].for_later = true;
    return true;
}

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *outputs, *variables;
    struct plan plan = {0};
    int may_end_early, timeline, across_episodes, future, repeats_edges, only_if_terminated;
    if (!PyArg_ParseTuple(args, "O!O!IIIIpppdidIpp", &PyTuple_Type, &outputs, &PyTuple_Type,
                          &variables, &plan.stack, &plan.burn_in, &plan.steps, &plan.stride,
                          &may_end_early, &timeline, &across_episodes, &plan.gamma, &future,
                          &plan.decay, &plan.n_step, &repeats_edges, &only_if_terminated))
        return NULL;
    plan.may_end_early = may_end_early, plan.timeline = timeline,
    plan.repeats_edges = repeats_edges;
    plan.only_if_terminated = only_if_terminated;
    plan.across_episodes = across_episodes, plan.future = (enum future)future;
    size_t n = (size_t)PyTuple_GET_SIZE(outputs);
    if (!plan.n_step || plan.n_step > plan.steps || !plan.stride || n > MAX_OUTPUTS ||
        path_length(&plan) > MAX_WINDOW ||
        (!plan.stack && (path_length(&plan) > 1 || plan.stride > 1 || timeline || future)) ||
        (future && (timeline || plan.stride > 1)))
        return PyErr_Format(PyExc_ValueError, "not a plan");
    Plan *self = (Plan *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->plan = plan;
    self->plan.output = PyMem_Calloc(n + 1, sizeof(struct output));
    self->layout = PyMem_Calloc(n + 1, sizeof(struct layout));
    self->variable = PyMem_Calloc((size_t)PyTuple_GET_SIZE(variables) + 1, sizeof(struct variable));
    bool good = (self->plan.output && self->layout && self->variable) || PyErr_NoMemory();
    if (good) self->plan.outputs = n, self->variables = (size_t)PyTuple_GET_SIZE(variables);
    for (size_t i = 0; good && i < n; i++)
        good = parse_output(self, PyTuple_GET_ITEM(outputs, i), &self->plan.output[i],
                            &self->layout[i]);
    for (size_t i = 0; good && i < self->variables; i++)
        good = parse_variable(self, PyTuple_GET_ITEM(variables, i), &self->variable[i]);
    if (!good) Py_CLEAR(self);
    return (PyObject *)self;
}

static void plan_dealloc(Plan *self) {
    for (size_t i = 0; self->layout && i < self->plan.outputs; i++)
        Py_XDECREF(self->layout[i].descr), PyMem_Free(self->plan.output[i].offsets);
    for (size_t i = 0; i < self->variables; i++) Py_XDECREF(self->variable[i].layout.descr);
    PyMem_Free(self->variable);
    PyMem_Free(self->layout);
    PyMem_Free(self->plan.output);
    Py_TYPE(self)->tp_free(self);
}

bool plan_suits(const Ring *ring, PyObject *object, bool with_gaps) {
    const Plan *self = (Plan *)object;
    return (Py_IS_TYPE(object, &PlanType) && self->extent <= ring->ring.stride &&
            (!self->plan.stack || ring->ring.episodes) &&
            (!(self->plan.stored_values + self->variables) || ring->ring.stored.in) &&
            with_gaps == plan_has_gaps(self)) ||
           PyErr_Format(PyExc_TypeError, "not a plan for this ring");
}

/* The memory of an array or a tensor of `to->n` rows in this shape. If that is -1, it is set. */
static void *memory_of(PyObject *object, enum type type, int ndim, const npy_intp *shape,
                       struct destination *to) {
    struct numbers numbers;
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_Check(object) && PyArray_ISCARRAY(array))
        numbers = (struct numbers){PyArray_DATA(array), type_of(PyArray_DESCR(array)),
                                   PyArray_NDIM(array), PyArray_DIMS(array), .owner = NULL};
    else if ((to->is_ours ? numbers_of_own_tensor : numbers_of_tensor)(object, &numbers))
        Py_DECREF(numbers.owner); /* the caller keeps the tensor alive */
    else return NULL;
    if (numbers.type != type || numbers.ndim != ndim + 1 ||
        (to->n >= 0 && numbers.shape[0] != to->n) ||
        !PyArray_CompareLists(numbers.shape + 1, shape, ndim))
        return NULL;
    to->n = numbers.shape[0];
    return (void *)numbers.data;
}

static bool arrays_do_not_fit(void) {
    return PyErr_Format(PyExc_BufferError, "expected writable, contiguous arrays for this batch");
}

bool locate_ids_and_odds(PyObject *arrays, struct destination *to) {
    to->n = -1;
    if (!PyTuple_Check(arrays) || PyTuple_GET_SIZE(arrays) != PARTS) return arrays_do_not_fit();
    PyObject **parts = &PyTuple_GET_ITEM(arrays, 0);
    return ((to->ids = memory_of(parts[IDS], I64, 0, NULL, to)) &&
            (to->weights = memory_of(parts[WEIGHTS], F32, 0, NULL, to)) &&
            (to->probabilities = memory_of(parts[PROBABILITIES], F32, 0, NULL, to))) ||
           arrays_do_not_fit();
}

/* Of the caller's own arrays, which are about to be filled. False with an error set. */
static bool tell_autograd(PyObject *arrays) {
    PyObject *outputs = PyTuple_GET_ITEM(arrays, OUTPUTS), *tensors = NULL;
    bool good = true;
    for (Py_ssize_t i = IDS - PARTS; good && i < PyList_GET_SIZE(outputs); i++) {
        PyObject *array = i < 0 ? PyTuple_GET_ITEM(arrays, PARTS + i) : PyList_GET_ITEM(outputs, i);
        if (!PyArray_Check(array))
            good = (tensors || (tensors = PyList_New(0))) && !PyList_Append(tensors, array);
    }
    good = good && (!tensors || note_tensors_changed(tensors));
    Py_XDECREF(tensors);
    return good;
}

bool plan_locate(const Plan *self, PyObject *arrays, struct destination *to) {
    if (!locate_ids_and_odds(arrays, to)) return false;
    PyObject *outputs = PyTuple_GET_ITEM(arrays, OUTPUTS);
    if (!PyList_Check(outputs) || (size_t)PyList_GET_SIZE(outputs) != self->plan.outputs)
        return arrays_do_not_fit();
    for (size_t i = 0; i < self->plan.outputs; i++) {
        const struct layout *layout = &self->layout[i];
        to->outputs[i] = memory_of(PyList_GET_ITEM(outputs, i), self->plan.output[i].type,
                                   layout->ndim, layout->shape + 1, to);
        if (!to->outputs[i]) return arrays_do_not_fit();
        for (size_t earlier = 0; !to->is_ours && earlier < i; earlier++)
            if (to->outputs[earlier] == to->outputs[i]) return arrays_do_not_fit();
    }
    if (to->weights == to->probabilities) return arrays_do_not_fit();
    return to->is_ours || tell_autograd(arrays);
}

/* A new array or tensor, whose numbers are at `*data`. */
typedef PyObject *maker(enum type type, const struct layout *layout, void **data);

static PyObject *make_array(enum type type, const struct layout *layout, void **data) {
    Py_INCREF(layout->descr);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, layout->descr, layout->ndim + 1,
                                           layout->shape, NULL, NULL, 0, NULL);
    if (array) *data = PyArray_DATA((PyArrayObject *)array);
    return array;
}

static PyObject *make_tensor(enum type type, const struct layout *layout, void **data) {
    return new_tensor(type, layout->ndim + 1, layout->shape, data);
}

static PyObject *new_outputs(const Plan *self, npy_intp n, maker *make) {
    PyObject *outputs = PyList_New((Py_ssize_t)self->plan.outputs);
    for (size_t i = 0; outputs && i < self->plan.outputs; i++) {
        struct layout layout = self->layout[i];
        layout.shape[0] = n;
        PyObject *array = make(self->plan.output[i].type, &layout, &(void *){NULL});
        if (!array) return Py_DECREF(outputs), NULL;
        PyList_SET_ITEM(outputs, i, array);
    }
    return outputs;
}

static PyObject *new_ids_or_odds(bool is_ids, npy_intp n, maker *make) {
    struct layout layout = {PyArray_DescrFromType(is_ids ? NPY_INT64 : NPY_FLOAT32), 0, {n}};
    void *data;
    PyObject *vector = make(is_ids ? I64 : F32, &layout, &data);
    Py_DECREF(layout.descr);
    if (vector && is_ids) memset(data, 0xff, (size_t)n * sizeof(i64));
    return vector;
}

static PyObject *new_arrays(const Plan *self, PyTypeObject *kind, npy_intp n, maker *make) {
    PyObject *arrays = kind->tp_alloc(kind, PARTS);
    for (int i = 0; arrays && i < PARTS; i++) {
        PyObject *part =
            i == OUTPUTS ? new_outputs(self, n, make) : new_ids_or_odds(i == IDS, n, make);
        if (!part) return Py_DECREF(arrays), NULL;
        PyTuple_SET_ITEM(arrays, i, part);
    }
    return arrays;
}

/* The batch size, or -1 with an error set. */
static npy_intp parse_allocation(PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2 || !is_kind_of_tuple(args[0]))
        return PyErr_Format(PyExc_TypeError, "expected a class of tuples, and a batch size"), -1;
    npy_intp n = PyLong_AsSsize_t(args[1]);
    if (n < 0 && !PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "not a batch size");
    return n < 0 ? -1 : n;
}

static PyObject *plan_allocate(Plan *self, PyObject *const *args, Py_ssize_t nargs) {
    npy_intp n = parse_allocation(args, nargs);
    PyObject *previous = n < 0 ? NULL : batch_memory_begin();
    if (!previous) return NULL;
    return batch_memory_end(previous, new_arrays(self, (PyTypeObject *)args[0], n, make_array));
}

/* Large memory is worth recycling, which only NumPy's arrays do. Torch gives an empty tensor no
 * address, which would look like a tensor that cannot be filled. */
static PyObject *plan_allocate_tensors(Plan *self, PyObject *const *args, Py_ssize_t nargs) {
    npy_intp n = parse_allocation(args, nargs);
    if (n < 0) return NULL;
    bool suits = n && n < WORTH_RECYCLING / (npy_intp)sizeof(i64) && can_make_tensors();
    for (size_t i = 0; suits && i < self->plan.outputs; i++)
        suits =
            self->plan.output[i].bytes && (size_t)n * self->plan.output[i].bytes < WORTH_RECYCLING;
    return suits ? new_arrays(self, (PyTypeObject *)args[0], n, make_tensor) : Py_NewRef(Py_None);
}

static PyMethodDef plan_methods[] = {
    METHOD("allocate", plan_allocate, METH_FASTCALL),
    METHOD("allocate_tensors", plan_allocate_tensors, METH_FASTCALL),
    {0},
};

PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_new = plan_new,
    .tp_dealloc = (destructor)plan_dealloc,
    .tp_methods = plan_methods,
};
