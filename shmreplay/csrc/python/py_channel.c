/* Channel: the calls of a channel's clients and servers. Each field is an array over the lanes. */
#include "python/exports.h"

#include "python/py_arrays.h"
#include "base/bytes.h"
#include "channel/client.h"
#include "channel/server.h"

typedef struct {
    Seats base;
    struct channel channel;
    Form *inputs, *outputs; /* whose offsets are from the body's start */
    size_t body_at;
} Channel;

static bool fits(const Form *form, size_t rows, size_t first_byte, size_t size) {
    for (const struct column *c = form->column; c < form->column + form->columns; c++)
        if (c->keeping != IN_ROW || c->frames != 1 || c->offset < first_byte || c->offset > size ||
            c->bytes > (size - c->offset) / rows)
            return false;
    return true;
}

static PyObject *channel_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *mapping, *inputs, *outputs;
    int lock_fd, probe_fd;
    size_t body_at;
    struct channel channel = {0};
    if (!PyArg_ParseTuple(args, "OiinIIO!O!", &mapping, &lock_fd, &probe_fd, &body_at,
                          &channel.lanes, &channel.desks, &FormType, &inputs, &FormType, &outputs))
        return NULL;
    Channel *self = (Channel *)type->tp_alloc(type, 0);
    if (!self || !seats_init(&self->base, mapping, lock_fd, probe_fd))
        return Py_XDECREF(self), NULL;
    self->inputs = (Form *)Py_NewRef(inputs), self->outputs = (Form *)Py_NewRef(outputs);
    size_t size = self->base.mapping->size - body_at, words = channel_place(&channel, NULL);
    if (body_at > self->base.mapping->size || body_at % 64 || !channel.lanes ||
        channel.desks - 1 >= MAX_DESKS || !fits(self->inputs, channel.lanes, words, size) ||
        !fits(self->outputs, (size_t)channel.lanes * channel.desks, words, size))
        return Py_DECREF(self),
               PyErr_Format(PyExc_ValueError, "the channel does not fit its segment");
    channel.seats = &self->base.seats;
    channel_place(&channel, self->base.mapping->base + (self->body_at = body_at));
    self->channel = channel;
    return (PyObject *)self;
}

static void channel_dealloc(Channel *self) {
    Py_XDECREF(self->inputs), Py_XDECREF(self->outputs);
    SeatsType.tp_dealloc((PyObject *)self);
}

PyObject *py_channel_bytes(PyObject *module, PyObject *args) {
    struct channel channel = {0};
    if (!PyArg_ParseTuple(args, "II", &channel.lanes, &channel.desks)) return NULL;
    return PyLong_FromSize_t(channel_place(&channel, NULL));
}

static i64 *lanes_in(Channel *self, PyObject *array, npy_intp *n) {
    i64 *lanes = array_data(array, NPY_INT64, n, false);
    for (npy_intp i = 0; lanes && i < Py_MAX(*n, 1); i++)
        if (!*n || (u64)lanes[i] >= self->channel.lanes)
            return PyErr_Format(PyExc_IndexError, "no such lane"), NULL;
    return lanes;
}

static struct server *server_in(Channel *self, PyObject *notes) {
    npy_intp words = sizeof(struct server) / sizeof(i64);
    struct server *server = array_data(notes, NPY_INT64, &words, true);
    if (!server || (u64)server->desk < self->channel.desks) return server;
    return PyErr_Format(PyExc_IndexError, "no such desk"), NULL;
}

static i64 in_nanoseconds(double seconds) {
    return seconds > 0 ? (i64)(Py_MIN(seconds, 1e9) * 1e9) : 0;
}

static char *body_of(Channel *self) { return self->base.mapping->base + self->body_at; }

/* A list of an array for each column. Unless they are `batched`, they have no axis for the rows. */
static PyObject *new_arrays(const Form *form, npy_intp rows, bool batched) {
    PyObject *previous = batch_memory_begin();
    if (!previous) return NULL;
    PyObject *arrays = PyList_New(form->columns);
    for (Py_ssize_t c = 0; arrays && c < form->columns; c++) {
        const struct column *column = &form->column[c];
        npy_intp shape[1 + MAX_DIMS] = {rows};
        memcpy(shape + 1, column->shape, (size_t)column->ndim * sizeof *shape);
        PyObject *array =
            PyArray_SimpleNew(column->ndim + batched, shape + !batched, column->numpy_type);
        if (array) PyList_SET_ITEM(arrays, c, array);
        else Py_CLEAR(arrays);
    }
    return batch_memory_end(previous, arrays);
}

static void copy_out(Channel *self, const Form *form, PyObject *arrays, size_t to, size_t from) {
    for (Py_ssize_t c = 0; c < form->columns; c++) {
        size_t bytes = form->column[c].bytes;
        char *array = PyArray_DATA((PyArrayObject *)PyList_GET_ITEM(arrays, c));
        copy_bytes(array + to * bytes, body_of(self) + form->column[c].offset + from * bytes,
                   bytes);
    }
}

static PyObject *py_ask(Channel *self, PyObject *args) {
    PyObject *lane_array, *positional, *named;
    int batched;
    npy_intp n = -1;
    const i64 *lanes;
    if (!PyArg_ParseTuple(args, "OOOp", &lane_array, &positional, &named, &batched) ||
        !warn_if_unlinked_now_and_then(&self->base) || !(lanes = lanes_in(self, lane_array, &n)))
        return NULL;
    struct values values;
    struct source sources[self->inputs->columns];
    if (!values_take_call(&values, self->inputs, positional, named, batched, sources))
        Py_RETURN_FALSE;
    bool asks = values.rows == n && may_write(&self->base);
    if (asks) {
        client_withdraw(&self->channel, (size_t)n, lanes);
        values_scatter(&values, body_of(self), SIZE_MAX, 0, lanes);
        client_ask(&self->channel, (size_t)n, lanes);
    }
    values_release(&values);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(asks);
}

static PyObject *py_withdraw(Channel *self, PyObject *lane_array) {
    npy_intp n = -1;
    const i64 *lanes = lanes_in(self, lane_array, &n);
    if (!lanes || !seated(&self->base)) return NULL;
    client_withdraw(&self->channel, (size_t)n, lanes);
    Py_RETURN_NONE;
}

static PyObject *py_collect(Channel *self, PyObject *args) {
    PyObject *lane_array;
    int batched;
    double seconds;
    npy_intp n = -1;
    const i64 *lanes;
    if (!PyArg_ParseTuple(args, "Opd", &lane_array, &batched, &seconds) ||
        !(lanes = lanes_in(self, lane_array, &n)))
        return NULL;
    struct channel *channel = &self->channel;
    PyObject *arrays = new_arrays(self->outputs, n, batched);
    if (!arrays || !seated(&self->base)) return Py_XDECREF(arrays), NULL;
    PyThreadState *state = leave_gil(&self->base, LONG_COPY);
    bool answered = client_wait(channel, (size_t)n, lanes, in_nanoseconds(seconds));
    for (size_t i = 0; answered && i < (batched ? (size_t)n : 1); i++) {
        size_t desk = desk_of(channel, load_acquire(&channel->lane[lanes[i]].state));
        copy_out(self, self->outputs, arrays, i, desk * channel->lanes + (size_t)lanes[i]);
    }
    reenter(&self->base, state);
    if (!answered) return Py_DECREF(arrays), Py_NewRef(Py_None);
    for (Py_ssize_t c = 0; c < self->outputs->columns; c++) {
        PyObject **array = &PyList_GET_ITEM(arrays, c);
        if (!(*array = PyArray_Return((PyArrayObject *)*array))) return Py_DECREF(arrays), NULL;
    }
    return arrays;
}

static PyObject *py_take(Channel *self, PyObject *args) {
    PyObject *notes, *lane_array, *call_array;
    double gathering, seconds;
    npy_intp most = -1;
    struct server *server;
    struct batch batch;
    if (!PyArg_ParseTuple(args, "OOOdd", &notes, &lane_array, &call_array, &gathering, &seconds) ||
        !warn_if_unlinked_now_and_then(&self->base) || !(server = server_in(self, notes)) ||
        !(batch.lanes = array_data(lane_array, NPY_INT64, &most, true)) ||
        !(batch.calls = array_data(call_array, NPY_INT64, &most, true)) || !may_write(&self->base))
        return NULL;
    batch.n = (size_t)most;
    PyThreadState *state = leave_gil(&self->base, LONG_COPY);
    server_take(&self->channel, server, &batch, in_nanoseconds(gathering), in_nanoseconds(seconds));
    reenter(&self->base, state);
    if (!batch.n) Py_RETURN_NONE;
    PyObject *arrays = new_arrays(self->inputs, (npy_intp)batch.n, true);
    if (!arrays || !seated(&self->base)) return Py_XDECREF(arrays), NULL;
    for (size_t i = 0; i < batch.n; i++)
        copy_out(self, self->inputs, arrays, i, (size_t)batch.lanes[i]);
    if (server_confirm(&self->channel, &batch)) return arrays;
    return Py_DECREF(arrays), Py_NewRef(Py_None);
}

static PyObject *py_reply(Channel *self, PyObject *args) {
    PyObject *notes, *lane_array, *call_array, *positional, *named;
    npy_intp n = -1;
    struct server *server;
    struct batch batch;
    if (!PyArg_ParseTuple(args, "OOOOO", &notes, &lane_array, &call_array, &positional, &named) ||
        !(server = server_in(self, notes)) || !(batch.lanes = lanes_in(self, lane_array, &n)) ||
        !(batch.calls = array_data(call_array, NPY_INT64, &n, false)))
        return NULL;
    struct values values;
    struct source sources[self->outputs->columns];
    if (!values_take_call(&values, self->outputs, positional, named, true, sources))
        Py_RETURN_FALSE;
    bool answers = values.rows == n && seated(&self->base);
    if (answers) {
        batch.n = (size_t)n;
        size_t first = (size_t)server->desk * self->channel.lanes;
        values_scatter(&values, body_of(self), SIZE_MAX, first, batch.lanes);
        server_answer(&self->channel, server, &batch);
    }
    values_release(&values);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(answers);
}

static PyObject *py_offer(Channel *self, PyObject *notes) {
    const struct server *server = server_in(self, notes);
    if (!server || !seated(&self->base)) return NULL;
    server_offer(&self->channel, server);
    Py_RETURN_NONE;
}

static PyObject *py_glance(Channel *self, PyObject *unused) {
    if (!is_open(&self->base)) return NULL;
    size_t waiting = 0;
    for (u32 at = 0; at < self->channel.lanes; at++) {
        enum phase phase = phase_of(load_relaxed(&self->channel.lane[at].state));
        waiting +=
            load_relaxed(&self->channel.clients[at]) > 0 && (phase == ASKED || phase == TAKEN);
    }
    return PyLong_FromSize_t(waiting);
}

static PyMethodDef channel_methods[] = {
    METHOD("ask", py_ask, METH_VARARGS),         METHOD("withdraw", py_withdraw, METH_O),
    METHOD("collect", py_collect, METH_VARARGS), METHOD("take", py_take, METH_VARARGS),
    METHOD("reply", py_reply, METH_VARARGS),     METHOD("offer", py_offer, METH_O),
    METHOD("glance", py_glance, METH_NOARGS),    {0},
};

PyTypeObject ChannelType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Channel",
    .tp_basicsize = sizeof(Channel),
    .tp_base = &SeatsType,
    .tp_new = channel_new,
    .tp_dealloc = (destructor)channel_dealloc,
    .tp_methods = channel_methods,
};
