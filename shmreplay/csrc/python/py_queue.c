#include "python/py_queue.h"

#include "base/faults.h"
#include "python/py_arrays.h"
#include "python/py_plan.h"
#include "python/py_ring.h"
#include "python/py_seats.h"
#include "queue/keep.h"
#include "queue/mend.h"
#include "read/copy.h"

typedef struct {
    Ring base;
    struct queue queue;
} Queue;

static inline Seats *seats_of(Queue *self) { return &self->base.base; }

static u64 mend(struct seats *seats, u32 number) {
    Queue *self = (Queue *)((char *)seats - offsetof(Queue, base.base.seats));
    return queue_mend(&self->queue, number);
}

PyObject *py_order_bytes(PyObject *module, PyObject *args) {
    u32 capacity;
    if (!PyArg_ParseTuple(args, "I", &capacity)) return NULL;
    return PyLong_FromSize_t(order_place(&(struct queue){0}, capacity, NULL));
}

/* Takes a Ring's arguments. The order lies after the rows. */
static PyObject *queue_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Queue *self = (Queue *)RingType.tp_new(type, args, kwargs);
    if (!self) return NULL;
    struct ring *ring = self->queue.ring = &self->base.ring;
    const Mapping *mapping = seats_of(self)->mapping;
    size_t rows_end = (size_t)(ring->rows - mapping->base) + ring->capacity * ring->stride;
    size_t at = (rows_end + 127) / 128 * 128;
    if (at + order_place(&self->queue, ring->capacity, NULL) > mapping->size) {
        Py_DECREF(self);
        return PyErr_Format(PyExc_ValueError, "the queue does not fit its segment");
    }
    order_place(&self->queue, ring->capacity, mapping->base + at);
    self->base.queue = &self->queue;
    seats_of(self)->seats.mend = mend;
    return (PyObject *)self;
}

/* A short batch is copied first and removed second, and is whole if that succeeds: no slot is
 * reused before its row's removal. A long one is kept first, so that rivals copy side by side. */
static size_t take(Queue *self, const struct plan *plan, struct destination *to, size_t least,
                   u32 *slots) {
    struct queue *queue = &self->queue;
    while (!seats_of(self)->closing) {
        u64 first;
        size_t n = order_peek(queue, (size_t)to->n, &first, slots);
        if (!n || n < least) break;
        bool kept = n * plan->bytes >= LONG_COPY && queue_keep(queue, first, n, slots);
        if (!kept && order_first(queue) != first) continue;
        PyThreadState *state = leave_gil(seats_of(self), n * plan->bytes);
        copy_slots(queue->ring, plan, to->outputs, n, slots);
        reenter(seats_of(self), state);
        FAULT("take: copied");
        if (kept) queue_release(queue, n, slots);
        else if (!order_remove(queue, first, n)) continue;
        for (size_t i = 0; i < n; i++)
            to->ids[i] = (i64)(first + i), to->weights[i] = to->probabilities[i] = 1;
        return n;
    }
    return 0;
}

static PyObject *py_take(Queue *self, PyObject *args) {
    Plan *plan;
    PyObject *arrays;
    u32 least;
    if (!PyArg_ParseTuple(args, "O!OI", &PlanType, &plan, &arrays, &least) ||
        !look_around_now_and_then(seats_of(self)))
        return NULL;
    if (plan->plan.stack || plan->extent > self->base.ring.stride)
        return PyErr_Format(PyExc_TypeError, "not a plan for this queue");
    char *outputs[plan->plan.outputs + 1];
    struct destination to = {.outputs = outputs};
    if (!plan_locate(plan, arrays, &to) || !seated(seats_of(self))) return NULL;
    u32 *slots = PyMem_New(u32, (size_t)to.n);
    if (!slots) return PyErr_NoMemory();
    size_t taken = take(self, &plan->plan, &to, least, slots);
    PyMem_Free(slots);
    return PyLong_FromSize_t(taken);
}

static bool are_neighbours(size_t n, const u32 *slots) {
    for (size_t i = 1; i < n; i++)
        if (slots[i] != slots[0] + i) return false;
    return true;
}

static PyObject *py_keep(Queue *self, PyObject *slot_array) {
    npy_intp length = -1;
    u32 *slots = array_data(slot_array, NPY_UINT32, &length, true);
    if (!slots || !seated(seats_of(self))) return NULL;
    size_t n = (size_t)length;
    for (u64 first; order_peek(&self->queue, n, &first, slots) == n && are_neighbours(n, slots);) {
        if (queue_keep(&self->queue, first, n, slots)) return PyLong_FromLongLong((i64)first);
        if (order_first(&self->queue) == first) break;
    }
    Py_RETURN_NONE;
}

static PyObject *py_let_go(Queue *self, PyObject *slot_array) {
    npy_intp n = -1;
    const u32 *slots = array_data(slot_array, NPY_UINT32, &n, false);
    if (!slots) return NULL;
    for (npy_intp i = 0; i < n; i++)
        if (slots[i] >= self->base.ring.capacity) return PyErr_Format(PyExc_ValueError, "no slot");
    if (seats_of(self)->seats.mine) /* closing releases too */
        queue_release(&self->queue, (size_t)n, slots);
    Py_RETURN_NONE;
}

static PyObject *py_size(Queue *self, PyObject *unused) {
    if (!seated(seats_of(self))) return NULL;
    seats_patrol(&seats_of(self)->seats, MID_CALL);
    return PyLong_FromUnsignedLongLong(order_size(&self->queue));
}

static PyObject *py_glance(Queue *self, PyObject *unused) {
    return is_open(seats_of(self)) ? PyLong_FromUnsignedLongLong(order_size(&self->queue)) : NULL;
}

static PyObject *py_check(Queue *self, PyObject *unused) {
    if (!seated(seats_of(self))) return NULL;
    i64 slot;
    const char *broken = queue_check(&self->queue, &slot);
    return broken ? Py_BuildValue("sL", broken, slot) : Py_NewRef(Py_None);
}

static PyMethodDef queue_methods[] = {
    METHOD("take", py_take, METH_VARARGS),
    METHOD("keep", py_keep, METH_O),
    METHOD("let_go", py_let_go, METH_O),
    METHOD("size", py_size, METH_NOARGS),
    METHOD("glance", py_glance, METH_NOARGS),
    METHOD("check", py_check, METH_NOARGS),
    {0},
};

PyTypeObject QueueType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Queue",
    .tp_basicsize = sizeof(Queue),
    .tp_base = &RingType,
    .tp_new = queue_new,
    .tp_methods = queue_methods,
};
