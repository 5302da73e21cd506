/* Copying values of any length out of the stores, end to end.
 *
 * A read first copies only their lengths, and notes of their references (read/unpack.h). With
 * those, each array is made at its exact size, and filled. If a row has changed in between, its
 * window is given up, and the caller fills that position again. What was copied for the others is
 * kept for then. */
#include "python/exports.h"

#include "python/py_arrays.h"
#include "python/py_store.h"
#include "base/linux.h"
#include "read/unpack.h"

/* In a reference's length: `first` is now an offset in the array that was fetched before. */
#define FETCHED 0x80000000u

/* One output's values: a note for each, with the lengths of its parts. */
struct fetch {
    const struct variable *variable;
    struct reference *references;
    i64 *lengths, *ids;
    size_t count, per_window, parts;
};

/* Fills in the offsets, and returns their last. A value with no window, or that does not have its
 * lengths, is made empty: an opening row has only its frames. */
static size_t measure(const struct fetch *fetch, i64 *offsets) {
    size_t total = 0, stored_bytes = fetch->variable->count * type_size(fetch->variable->stored);
    *offsets++ = 0;
    for (size_t i = 0; i < fetch->count; i++) {
        i64 *lengths = fetch->lengths + i * fetch->parts;
        u64 items = 0;
        for (size_t part = 0; part < fetch->parts; part++) items += (u32)lengths[part];
        u32 bytes = fetch->references[i].length & ~FETCHED;
        bool whole = fetch->ids[i / fetch->per_window] >= 0 && bytes <= LONGEST_VALUE &&
                     items <= LONGEST_VALUE && items * stored_bytes == bytes;
        if (!whole) fetch->references[i] = (struct reference){0};
        for (size_t part = 0; part < fetch->parts; part++)
            *offsets++ = (i64)(total += (size_t)(lengths[part] = whole ? lengths[part] : 0));
    }
    return total;
}

static bool copy_values(const struct fetch *fetch, struct unpacker *unpacker, const i64 *offsets,
                        char *to, const char *before, size_t before_bytes) {
    const struct variable *variable = fetch->variable;
    size_t item_bytes = variable->count * type_size(variable->type);
    bool whole = true;
    for (size_t i = 0; i < fetch->count; i++) {
        struct reference *reference = &fetch->references[i];
        size_t start = (size_t)offsets[i * fetch->parts] * item_bytes;
        size_t bytes = (size_t)offsets[(i + 1) * fetch->parts] * item_bytes - start;
        if (i + 1 < fetch->count)
            unpack_soon(unpacker, variable->offset,
                        noted_reference(unpacker->ring, variable->offset, reference[1]));
        bool is_kept = reference->length & FETCHED && bytes <= before_bytes &&
                       reference->first <= before_bytes - bytes;
        if (bytes && is_kept) {
            memcpy(to + start, before + reference->first, bytes);
        } else if (bytes && (reference->length & FETCHED ||
                             !unpack_later(unpacker, variable->offset, *reference, variable->stored,
                                           variable->type, to + start))) {
            fetch->ids[i / fetch->per_window] = ~BUSY;
            whole = false;
        }
        reference->first = start, reference->length |= FETCHED;
    }
    return whole;
}

static PyObject *new_values(const struct variable *variable, size_t total) {
    struct layout layout = variable->layout;
    layout.shape[0] = (npy_intp)total;
    Py_INCREF(layout.descr);
    return PyArray_SimpleNewFromDescr(layout.ndim + 1, layout.shape, layout.descr);
}

/* `fetched` has the values and then the offsets of each variable output, or None at first. */
static int fetch_one(Ring *self, const struct fetch *fetch, PyObject *fetched, Py_ssize_t place) {
    i64 *offsets;
    PyObject *previous = batch_memory_begin();
    if (!previous) return -1;
    PyObject *offset_array =
        new_vector((npy_intp)(fetch->count * fetch->parts + 1), NPY_INT64, &offsets);
    PyObject *values = offset_array ? new_values(fetch->variable, measure(fetch, offsets)) : NULL;
    values = batch_memory_end(previous, values);
    if (!values || !seated(&self->base)) return Py_XDECREF(offset_array), Py_XDECREF(values), -1;
    PyArrayObject *before = (PyArrayObject *)PyList_GET_ITEM(fetched, place);
    bool has_before = PyArray_CheckExact(before) && PyArray_ISCARRAY_RO(before);
    struct unpacker unpacker;
    unpacker_open(&unpacker, &self->ring, 0);
    PyThreadState *state = leave_gil(&self->base, (size_t)PyArray_NBYTES((PyArrayObject *)values));
    bool whole = copy_values(fetch, &unpacker, offsets, PyArray_DATA((PyArrayObject *)values),
                             has_before ? PyArray_DATA(before) : NULL,
                             has_before ? (size_t)PyArray_NBYTES(before) : 0);
    reenter(&self->base, state);
    PyList_SetItem(fetched, place, values), PyList_SetItem(fetched, place + 1, offset_array);
    return (unpacker_close(&unpacker) || PyErr_NoMemory()) && stores_are_whole(self) ? whole : -1;
}

/* Each array alone might pass the kernel's check, and filling them would then get us killed. */
static bool fits_in_memory(const Plan *plan, const struct destination *to, size_t n) {
    double total = 0;
    for (size_t i = 0; i < plan->variables; i++) {
        const struct variable *variable = &plan->variable[i];
        const struct reference *references = (struct reference *)to->outputs[variable->references];
        size_t per_window = plan->plan.output[variable->references].bytes / sizeof *references;
        u64 bytes = 0;
        for (size_t window = 0; window < n; window++)
            for (size_t at = 0; to->ids[window] >= 0 && at < per_window; at++)
                bytes += references[window * per_window + at].length & ~FETCHED;
        total += (double)bytes * type_size(variable->type) / type_size(variable->stored);
    }
    return total < LONGEST_VALUE || total <= (double)memory_bytes() ||
           PyErr_Format(PyExc_ValueError,
                        "the values of these %zu rows would take %llu bytes, which is more than "
                        "this machine's memory, %llu; ask for fewer rows",
                        n, (u64)total, memory_bytes());
}

int fetch_values(Ring *self, const Plan *plan, const struct destination *to, size_t n,
                 PyObject *fetched) {
    if (plan->variables &&
        (!PyList_Check(fetched) || (size_t)PyList_GET_SIZE(fetched) != 2 * plan->variables))
        return PyErr_Format(PyExc_TypeError, "expected a list for the values"), -1;
    int outcome = fits_in_memory(plan, to, n) ? 1 : -1;
    for (size_t i = 0; outcome >= 0 && i < plan->variables; i++) {
        const struct variable *variable = &plan->variable[i];
        size_t per_window =
            plan->plan.output[variable->references].bytes / sizeof(struct reference);
        struct fetch fetch = {variable,
                              (struct reference *)to->outputs[variable->references],
                              (i64 *)to->outputs[variable->lengths],
                              to->ids,
                              n * per_window,
                              per_window,
                              plan->plan.output[variable->lengths].bytes / sizeof(i64) /
                                  per_window};
        int whole = fetch_one(self, &fetch, fetched, 2 * (Py_ssize_t)i);
        outcome = Py_MIN(outcome, whole);
    }
    return outcome;
}

PyObject *py_fetch(Ring *self, PyObject *args) {
    PyObject *object, *arrays, *fetched;
    if (!PyArg_ParseTuple(args, "OOO", &object, &arrays, &fetched)) return NULL;
    const Plan *plan = (Plan *)object;
    if (!plan_suits(self, object, Py_IS_TYPE(object, &PlanType) && plan_has_gaps(plan)))
        return NULL;
    char *outputs[plan->plan.outputs + 1];
    struct destination to = {.outputs = outputs, .is_ours = true};
    int outcome =
        plan_locate(plan, arrays, &to) ? fetch_values(self, plan, &to, (size_t)to.n, fetched) : -1;
    return outcome < 0 ? NULL : PyBool_FromLong(outcome);
}
