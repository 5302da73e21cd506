/* Queue: a ring whose slots are handed out, and read, in a queue's order. */
#include "python/exports.h"

#include "python/py_arrays.h"
#include "python/py_plan.h"
#include "python/py_store.h"
#include "base/faults.h"
#include "queue/mend.h"
#include "queue/room.h"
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

/* Takes a Ring's arguments. The order lies after the rows and their stores. */
static PyObject *queue_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Queue *self = (Queue *)RingType.tp_new(type, args, kwargs);
    if (!self) return NULL;
    struct ring *ring = self->queue.ring = &self->base.ring;
    const Mapping *mapping = seats_of(self)->mapping;
    const struct store *budget = ring->stored.in ? &ring->stored.in[BUDGET] : NULL;
    char *end =
        budget ? (char *)budget->regions[0] + budget->size : (char *)row_at(ring, ring->capacity);
    size_t at = ((size_t)(end - mapping->base) + 127) / 128 * 128;
    if (at + order_place(&self->queue, ring->capacity, NULL) > mapping->size) {
        Py_DECREF(self);
        return PyErr_Format(PyExc_ValueError, "the queue does not fit its segment");
    }
    order_place(&self->queue, ring->capacity, mapping->base + at);
    self->base.queue = &self->queue;
    seats_of(self)->seats.mend = mend;
    return (PyObject *)self;
}

/* One call of `take`. */
struct taking {
    const Plan *plan;
    struct destination to;
    PyObject *fetched;
    u32 *slots, *copied; /* of the rows that it removes, and of those among them that it delivers */
    const i64 *chosen;   /* or NULL, to deliver them all: `to.n` places among the slots */
};

/* False with an error set. */
static bool copy_rows(Queue *self, struct taking *taking, u64 first, size_t n) {
    const struct plan *plan = &taking->plan->plan;
    struct destination *to = &taking->to;
    for (size_t i = 0; i < n; i++) {
        size_t place = taking->chosen ? (size_t)taking->chosen[i] : i;
        taking->copied[i] = taking->slots[place];
        to->ids[i] = (i64)(first + place), to->weights[i] = to->probabilities[i] = 1;
    }
    struct unpacker unpacker;
    unpacker_open(&unpacker, self->queue.ring, 0);
    PyThreadState *state = leave_gil(seats_of(self), n * plan->bytes);
    copy_slots(self->queue.ring, plan, to->outputs, n, taking->copied, &unpacker);
    reenter(seats_of(self), state);
    return (unpacker_close(&unpacker) || PyErr_NoMemory()) && stores_are_mapped(&self->base);
}

/* A short batch is copied first and removed second, and is whole if that succeeds: no slot is
 * reused before its row's removal. A long one is kept first, so that rivals copy side by side.
 * False if a rival was quicker, or with an error. */
static bool take_from(Queue *self, struct taking *taking, u64 first, size_t removed, size_t n) {
    struct queue *queue = &self->queue;
    const Plan *plan = taking->plan;
    if (!stores_catch_up(&self->base)) return false; /* before any row is removed */
    bool kept = (plan->variables || n * plan->plan.bytes >= LONG_COPY) &&
                queue_keep(queue, first, removed, taking->slots);
    bool copied = (kept || order_first(queue) == first) && copy_rows(self, taking, first, n) &&
                  (kept || order_first(queue) == first);
    int whole = !copied ? 0 : fetch_values(&self->base, plan, &taking->to, n, taking->fetched);
    if (!seats_of(self)->seats.mine) return false; /* a finalizer has closed the handle */
    FAULT("take: copied");
    if (kept) queue_release(queue, removed, taking->slots);
    if (!copied || whole < 0 || (!kept && !order_remove(queue, first, removed))) return false;
    if (!kept) queue_tidy(queue, removed, taking->slots);
    if (removed > n) atomic_fetch_add(&queue->head->dropped, removed - n);
    count_up(&seats_of(self)->seats.mine->sampled, n);
    return whole || PyErr_Format(FormatError, "the queue is damaged: a row has lost its values");
}

static bool begin_taking(Queue *self, struct taking *taking, PyObject *plan, PyObject *arrays,
                         size_t slots) {
    if (!plan_locate(taking->plan = (Plan *)plan, arrays, &taking->to)) return false;
    slots = Py_MAX(slots, (size_t)taking->to.n);
    if (!(taking->slots = PyMem_New(u32, 2 * slots))) return PyErr_NoMemory();
    taking->copied = taking->slots + slots;
    return seated(seats_of(self));
}

static PyObject *py_take(Queue *self, PyObject *args) {
    PyObject *plan, *arrays, *chosen = NULL;
    struct taking taking = {0};
    u32 least;
    u64 expected = 0, first;
    if (!PyArg_ParseTuple(args, "OOOI|KO", &plan, &arrays, &taking.fetched, &least, &expected,
                          &chosen) ||
        !look_around_now_and_then(seats_of(self)) || !plan_suits(&self->base, plan, false))
        return NULL;
    char *outputs[((Plan *)plan)->plan.outputs + 1];
    taking.to.outputs = outputs;
    bool ready = begin_taking(self, &taking, plan, arrays, least) &&
                 (!chosen || (taking.chosen = array_data(chosen, NPY_INT64, &taking.to.n, false)));
    for (npy_intp i = 0; ready && chosen && i < taking.to.n; i++)
        ready = (u64)taking.chosen[i] < least || PyErr_Format(PyExc_IndexError, "no such row");
    size_t taken = 0, most = chosen ? least : (size_t)taking.to.n;
    while (ready && !taken && !PyErr_Occurred() && !seats_of(self)->closing) {
        size_t n = order_peek(&self->queue, most, &first, taking.slots);
        if (!n || n < least || (chosen && first != expected)) break;
        if (take_from(self, &taking, first, n, chosen ? (size_t)taking.to.n : n)) taken = n;
    }
    PyMem_Free(taking.slots);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(taken);
}

static PyObject *py_peek(Queue *self, PyObject *args) {
    PyObject *plan, *arrays;
    if (!PyArg_ParseTuple(args, "OO", &plan, &arrays) || !plan_suits(&self->base, plan, false))
        return NULL;
    char *outputs[((Plan *)plan)->plan.outputs + 1];
    struct taking taking = {.to.outputs = outputs};
    size_t n = 0;
    u64 first = 0;
    for (bool again = begin_taking(self, &taking, plan, arrays, 0); again;) {
        n = order_peek(&self->queue, (size_t)taking.to.n, &first, taking.slots);
        again = copy_rows(self, &taking, first, n) && order_first(&self->queue) != first &&
                is_open(seats_of(self));
    }
    PyMem_Free(taking.slots);
    return PyErr_Occurred() ? NULL : Py_BuildValue("Kn", first, n);
}

static PyObject *py_dropped(Queue *self, PyObject *unused) {
    return is_open(seats_of(self)) ? PyLong_FromUnsignedLongLong(self->queue.head->dropped) : NULL;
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
        if (queue_keep(&self->queue, first, n, slots))
            return count_up(&seats_of(self)->seats.mine->sampled, n),
                   PyLong_FromLongLong((i64)first);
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

static PyObject *py_is_full(Queue *self, PyObject *unused) {
    return seated(seats_of(self)) ? PyBool_FromLong(queue_is_stuck(&self->queue)) : NULL;
}

static PyObject *py_check(Queue *self, PyObject *unused) {
    if (!seated(seats_of(self))) return NULL;
    i64 slot;
    const char *broken = queue_check(&self->queue, &slot);
    return broken ? Py_BuildValue("sL", broken, slot) : Py_NewRef(Py_None);
}

static PyMethodDef queue_methods[] = {
    METHOD("take", py_take, METH_VARARGS),      METHOD("peek", py_peek, METH_VARARGS),
    METHOD("dropped", py_dropped, METH_NOARGS), METHOD("keep", py_keep, METH_O),
    METHOD("let_go", py_let_go, METH_O),        METHOD("size", py_size, METH_NOARGS),
    METHOD("glance", py_glance, METH_NOARGS),   METHOD("is_full", py_is_full, METH_NOARGS),
    METHOD("check", py_check, METH_NOARGS),     {0},
};

PyTypeObject QueueType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Queue",
    .tp_basicsize = sizeof(Queue),
    .tp_base = &RingType,
    .tp_new = queue_new,
    .tp_methods = queue_methods,
};
