/* A batch is copied first and removed last, and is whole if that succeeds: no slot is reused before
 * its row's removal. So a consumer that fails, or dies, has taken nothing.
 *
 * Rivals would all copy the same rows that way, and only one could have them. So a consumer that
 * keeps losing reserves its rows instead: it removes them first and holds their slots, and puts
 * them back if it cannot hand them over. */
#include "python/py_offer.h"

#include <structmember.h>

#include "python/exports.h"
#include "python/py_arrays.h"
#include "python/py_store.h"
#include "base/faults.h"
#include "queue/room.h"
#include "read/copy.h"

enum stage { OPEN, RESERVED, VIEWED, CLOSED };

typedef struct {
    PyObject_VAR_HEAD Ring *ring;
    PyObject *weak_references;
    u64 stay; /* of the handle on its seat: a forked child has another */
    enum stage stage;
    u64 start, end;  /* in the order: the rows that it removes */
    Py_ssize_t size; /* of those it delivers so many, whose slots and ids come first */
    u32 *slots;
    i64 ids[];
} Offer;

static size_t removed(const Offer *self) { return self->end - self->start; }

static u64 stay_of(const struct seats *seats) {
    return seats->mine ? token_of(seats->number, load_relaxed(&seats->mine->generation), 0) : 0;
}

/* Closing the handle has let go of whatever it held. */
static bool is_ours(const Offer *self) { return self->stay == stay_of(&self->ring->base.seats); }

PyObject *py_offer(Ring *ring, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 3) return PyErr_Format(PyExc_TypeError, "offer() takes 3 arguments");
    size_t start = PyLong_AsSize_t(args[0]), most = PyLong_AsSize_t(args[1]),
           least = PyLong_AsSize_t(args[2]);
    if (PyErr_Occurred() || !warn_if_unlinked_now_and_then(&ring->base) || !seated(&ring->base))
        return NULL;
    if (least < most) { /* so that a generous `most` costs nothing */
        size_t waiting = order_size(ring->queue);
        most = Py_MAX(least, Py_MIN(most, waiting));
    }
    if (most > ring->ring.capacity) Py_RETURN_NONE;
    Offer *self = PyObject_NewVar(Offer, &OfferType, (Py_ssize_t)most);
    if (!self) return NULL;
    self->ring = (Ring *)Py_NewRef(ring), self->weak_references = NULL;
    self->stay = stay_of(&ring->base.seats), self->stage = OPEN;
    self->slots = (u32 *)(self->ids + most), self->start = start;
    self->size = (Py_ssize_t)order_peek(ring->queue, most, &self->start, self->slots, self->ids);
    self->end = self->start + (u64)self->size;
    if ((size_t)self->size >= least) return (PyObject *)self;
    Py_DECREF(self);
    Py_RETURN_NONE;
}

/* Swapping keeps the other rows' slots too, which must be let go with the chosen ones'. */
static PyObject *offer_choose(Offer *self, PyObject *args) {
    PyObject *array;
    npy_intp n = -1, passed;
    const i64 *places;
    if (!PyArg_ParseTuple(args, "On", &array, &passed) ||
        !(places = array_data(array, NPY_INT64, &n, false)))
        return NULL;
    bool suits = self->stage == OPEN && (size_t)passed <= (size_t)self->size;
    for (npy_intp i = 0; i < n; i++)
        suits &= places[i] > (i ? places[i - 1] : -1) && places[i] < passed;
    if (!suits) return PyErr_Format(PyExc_IndexError, "no such rows");
    for (npy_intp i = 0; i < n; i++) {
        u32 other = self->slots[i];
        self->slots[i] = self->slots[places[i]], self->slots[places[i]] = other;
        self->ids[i] = self->ids[places[i]];
    }
    self->end = self->start + (u64)passed, self->size = n;
    Py_RETURN_NONE;
}

/* Whether its slots have had its rows all along. */
static bool still_stands(const Offer *self) {
    if (!is_ours(self)) return false;
    if (self->stage != OPEN) return self->stage == RESERVED;
    return !removed(self) || order_stands(self->ring->queue, self->start);
}

static PyObject *offer_copy(Offer *self, PyObject *const *args, Py_ssize_t nargs) {
    Ring *ring = self->ring;
    if (nargs != 4) return PyErr_Format(PyExc_TypeError, "copy() takes 4 arguments");
    if (!plan_suits(ring, args[0], false)) return NULL;
    const Plan *plan = (Plan *)args[0];
    char *outputs[plan->plan.outputs + 1];
    struct destination to = {.outputs = outputs, .is_ours = args[3] != Py_True};
    if (!plan_locate(plan, args[1], &to) || !seated(&ring->base)) return NULL;
    if (to.n != self->size) return PyErr_Format(PyExc_ValueError, "expected a row for each");
    if (!still_stands(self)) Py_RETURN_FALSE;
    size_t n = (size_t)self->size;
    memcpy(to.ids, self->ids, n * sizeof *to.ids);
    for (size_t i = 0; i < n; i++) to.weights[i] = to.probabilities[i] = 1;
    struct unpacker unpacker;
    unpacker_open(&unpacker, &ring->ring, 0);
    PyThreadState *state = leave_gil(&ring->base, n * plan->plan.bytes);
    copy_slots(&ring->ring, &plan->plan, to.outputs, n, self->slots, &unpacker);
    reenter(&ring->base, state);
    if (!unpacker_close(&unpacker)) return PyErr_NoMemory();
    int whole = still_stands(self) ? fetch_values(ring, plan, &to, n, args[2]) : 0;
    if (whole < 0 || !stores_are_whole(ring) || !seated(&ring->base)) return NULL;
    FAULT("take: copied");
    if (!still_stands(self)) Py_RETURN_FALSE;
    if (whole) Py_RETURN_TRUE;
    return PyErr_Format(FormatError, "the queue is damaged: a row has lost its values");
}

static bool reserve(Offer *self) {
    bool kept = self->stage == OPEN && is_ours(self) &&
                order_first(self->ring->queue) == self->start &&
                queue_keep(self->ring->queue, self->start, removed(self), self->slots);
    if (kept) self->stage = RESERVED;
    return kept;
}

static void count_dropped(Offer *self) {
    size_t dropped = removed(self) - (size_t)self->size;
    if (dropped) atomic_fetch_add(&self->ring->queue->head->dropped, dropped);
}

static void count_delivered(Offer *self, enum stage stage) {
    count_dropped(self);
    count_up(&self->ring->base.seats.mine->sampled, (u64)self->size);
    self->stage = stage;
}

static void close_offer(Offer *self) {
    enum stage stage = self->stage;
    self->stage = CLOSED;
    if ((stage != RESERVED && stage != VIEWED) || !is_ours(self)) return;
    size_t put_back = stage == RESERVED ? (size_t)self->size : 0;
    for (size_t i = 0; i < put_back; i++)
        queue_put_back(self->ring->queue, self->slots[i], self->ids[i]);
    if (stage == RESERVED) count_dropped(self);
    queue_release(self->ring->queue, removed(self) - put_back, self->slots + put_back);
}

static PyObject *offer_reserve(Offer *self, PyObject *unused) {
    return seated(&self->ring->base) ? PyBool_FromLong(reserve(self)) : NULL;
}

static PyObject *offer_accept(Offer *self, PyObject *unused) {
    struct queue *queue = self->ring->queue;
    if (!seated(&self->ring->base)) return NULL;
    if (!is_ours(self) || self->stage > RESERVED) Py_RETURN_FALSE;
    if (self->stage == RESERVED) {
        queue_release(queue, removed(self), self->slots);
    } else if (removed(self)) {
        if (!order_remove(queue, self->start, removed(self))) Py_RETURN_FALSE;
        queue_tidy(queue, removed(self), self->slots);
    }
    count_delivered(self, CLOSED);
    Py_RETURN_TRUE;
}

static PyObject *offer_accept_in_place(Offer *self, PyObject *unused) {
    if (!seated(&self->ring->base)) return NULL;
    if (!reserve(self)) Py_RETURN_FALSE;
    count_delivered(self, VIEWED);
    Py_RETURN_TRUE;
}

/* Producers are kept out meanwhile, or a newer row of theirs could come before an older one. */
static PyObject *offer_drop_others(Offer *self, PyObject *unused) {
    Ring *ring = self->ring;
    size_t others = ring->ring.capacity - removed(self);
    u32 *slots = PyMem_New(u32, others + 1);
    if (!slots) return PyErr_NoMemory();
    if (seated(&ring->base)) {
        ring_begin(&ring->ring);
        if (queue_pause(ring->queue, removed(self), slots)) {
            if (reserve(self)) close_offer(self);
            queue_resume(ring->queue, others, slots);
        }
        ring_end(&ring->ring);
    }
    PyMem_Free(slots);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *offer_close(Offer *self, PyObject *unused) {
    close_offer(self);
    Py_RETURN_NONE;
}

static PyObject *offer_place(Offer *self, PyObject *unused) {
    for (Py_ssize_t i = 1; i < self->size; i++)
        if (self->slots[i] != self->slots[0] + i) Py_RETURN_NONE;
    i64 *ids;
    PyObject *array = new_vector(self->size, NPY_INT64, &ids);
    if (array) memcpy(ids, self->ids, (size_t)self->size * sizeof *ids);
    return Py_BuildValue("IN", self->size ? self->slots[0] : 0, array);
}

static PyObject *offer_is_reserved(Offer *self, PyObject *unused) {
    return PyBool_FromLong(self->stage == RESERVED);
}

static void offer_dealloc(Offer *self) {
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    close_offer(self);
    Py_DECREF(self->ring);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef offer_methods[] = {
    METHOD("choose", offer_choose, METH_VARARGS),
    METHOD("copy", offer_copy, METH_FASTCALL),
    METHOD("place", offer_place, METH_NOARGS),
    METHOD("reserve", offer_reserve, METH_NOARGS),
    METHOD("is_reserved", offer_is_reserved, METH_NOARGS),
    METHOD("accept", offer_accept, METH_NOARGS),
    METHOD("accept_in_place", offer_accept_in_place, METH_NOARGS),
    METHOD("drop_others", offer_drop_others, METH_NOARGS),
    METHOD("close", offer_close, METH_NOARGS),
    {0},
};

static PyMemberDef offer_members[] = {
    {"start", T_ULONGLONG, offsetof(Offer, start), READONLY, NULL},
    {"end", T_ULONGLONG, offsetof(Offer, end), READONLY, NULL},
    {"size", T_PYSSIZET, offsetof(Offer, size), READONLY, NULL},
    {0},
};

PyTypeObject OfferType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Offer",
    .tp_basicsize = sizeof(Offer),
    .tp_itemsize = sizeof(i64) + sizeof(u32),
    .tp_weaklistoffset = offsetof(Offer, weak_references),
    .tp_dealloc = (destructor)offer_dealloc,
    .tp_methods = offer_methods,
    .tp_members = offer_members,
};
