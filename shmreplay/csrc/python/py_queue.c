/* Queue: a ring whose slots are handed out, and read, in a queue's order. */
#include "python/exports.h"

#include "python/py_offer.h"
#include "python/py_store.h"
#include "queue/mend.h"
#include "queue/room.h"
#include "queue/turn.h"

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

static PyObject *py_keep_first_ids(Queue *self, PyObject *unused) {
    if (!is_open(seats_of(self))) return NULL;
    const Mapping *mapping = seats_of(self)->mapping;
    _Atomic u64 *end = self->queue.entries + ((u64)1 << self->queue.bits);
    if ((size_t)((char *)end - mapping->base) + self->base.ring.capacity * sizeof *end >
        mapping->size)
        return PyErr_Format(PyExc_ValueError, "the queue does not fit its segment");
    self->queue.first_ids = (_Atomic i64 *)end;
    Py_RETURN_NONE;
}

static PyObject *py_first(Queue *self, PyObject *unused) {
    return is_open(seats_of(self)) ? PyLong_FromUnsignedLongLong(order_first(&self->queue)) : NULL;
}

static PyObject *py_dropped(Queue *self, PyObject *unused) {
    return is_open(seats_of(self)) ? PyLong_FromUnsignedLongLong(self->queue.head->dropped) : NULL;
}

static PyObject *py_is_short(Queue *self, PyObject *unused) {
    return is_open(seats_of(self)) ? PyBool_FromLong(queue_is_short(&self->queue)) : NULL;
}

static PyObject *py_note_hunger(Queue *self, PyObject *unused) {
    if (!seated(seats_of(self))) return NULL;
    turn_suspend(&self->queue);
    Py_RETURN_NONE;
}

static PyObject *py_can_spare(Queue *self, PyObject *args) {
    u64 n;
    if (!PyArg_ParseTuple(args, "K", &n) || !is_open(seats_of(self))) return NULL;
    return PyBool_FromLong(!atomic_load(&self->queue.head->short_at) &&
                           (!n || queue_held(&self->queue) + n <= self->base.ring.capacity / 2));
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
    if (!seated(seats_of(self)) || !stores_map_all(&self->base)) return NULL;
    i64 slot;
    const char *broken = queue_check(&self->queue, &slot);
    return broken ? Py_BuildValue("sL", broken, slot) : Py_NewRef(Py_None);
}

static PyMethodDef queue_methods[] = {
    METHOD("keep_first_ids", py_keep_first_ids, METH_NOARGS),
    METHOD("offer", py_offer, METH_FASTCALL),
    METHOD("first", py_first, METH_NOARGS),
    METHOD("dropped", py_dropped, METH_NOARGS),
    METHOD("is_short", py_is_short, METH_NOARGS),
    METHOD("note_hunger", py_note_hunger, METH_NOARGS),
    METHOD("can_spare", py_can_spare, METH_VARARGS),
    METHOD("size", py_size, METH_NOARGS),
    METHOD("glance", py_glance, METH_NOARGS),
    METHOD("is_full", py_is_full, METH_NOARGS),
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
