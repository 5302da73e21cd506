/* Seats: one handle's seat in a segment. */
#include "python/py_seats.h"

#include "python/py_arrays.h"
#include "base/faults.h"
#include "base/linux.h"
#include "base/random.h"

PyObject *ClosedError, *ShutDownError, *FormatError;
static _Atomic u32 unwatched;
_Atomic u32 *pulse = &unwatched;

bool seats_init(Seats *self, PyObject *mapping, int lock_fd, int probe_fd) {
    if (!Py_IS_TYPE(mapping, &MappingType) || ((Mapping *)mapping)->size < SEATS_END)
        return PyErr_Format(PyExc_TypeError, "expected the mapping of a segment");
    self->mapping = (Mapping *)Py_NewRef(mapping);
    seats_open(&self->seats, self->mapping->base, lock_fd, probe_fd);
    return true;
}

static PyObject *seats_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *mapping;
    int lock_fd, probe_fd;
    if (!PyArg_ParseTuple(args, "Oii", &mapping, &lock_fd, &probe_fd)) return NULL;
    PyObject *self = type->tp_alloc(type, 0);
    if (self && !seats_init((Seats *)self, mapping, lock_fd, probe_fd)) Py_CLEAR(self);
    return self;
}

static void seats_dealloc(Seats *self) {
    Py_XDECREF(self->watcher);
    Py_XDECREF(self->mapping);
    Py_TYPE(self)->tp_free(self);
}

bool is_open(Seats *self) {
    return !self->closing || PyErr_Format(ClosedError, "this handle is closed; attach a new one");
}

bool take_a_seat(Seats *self) {
    if (!is_open(self)) return false;
    if (self->seats.mine || seat_take(&self->seats)) return true;
    if (errno != EUSERS) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *details = Py_BuildValue(
        "iN", EUSERS,
        PyUnicode_FromFormat("all %d seats are taken, one by each open handle; close some", SEATS));
    if (details) PyErr_SetObject(PyExc_OSError, details);
    Py_XDECREF(details);
    return false;
}

static bool is_writable(Seats *self) {
    return seated(self) &&
           (!load_relaxed(&self->seats.control->shut_down) || self->outlasts_shutdown ||
            PyErr_Format(ShutDownError, "the buffer has been shut down"));
}

bool may_write(Seats *self) {
    if (!is_writable(self)) return false;
    _Atomic u64 *copy_of = &self->seats.control->copy_of;
    if (load_relaxed(copy_of)) atomic_store(copy_of, 0);
    return true;
}

static bool takes_rows(Seats *self) {
    if (!load_relaxed(&self->seats.control->refuses_rows)) return true;
    return PyErr_Format(PyExc_ValueError,
                        "this buffer was sized to its dataset, so a new row would evict the "
                        "dataset's first; load it with a capacity= that leaves room, or keep new "
                        "rows in a second buffer");
}

bool may_add(Seats *self) { return is_open(self) && takes_rows(self) && may_write(self); }

bool warn_if_unlinked(Seats *self) {
    if (!self->watcher) return true;
    PyObject *watcher = Py_NewRef(self->watcher), *result = PyObject_CallNoArgs(watcher);
    Py_DECREF(watcher);
    Py_XDECREF(result);
    return result;
}

static PyObject *py_watch(Seats *self, PyObject *watcher) {
    Py_XSETREF(self->watcher, Py_NewRef(watcher));
    Py_RETURN_NONE;
}

static PyObject *py_warn_if_unlinked(Seats *self, PyObject *unused) {
    return warn_if_unlinked(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_join(Seats *self, PyObject *unused) {
    if (!seated(self)) return NULL;
    seats_patrol(&self->seats, EVERYONE);
    Py_RETURN_NONE;
}

PyObject *seats_close(Seats *self, PyObject *unused) {
    self->closing = true;
    if (self->unlocked_calls) Py_RETURN_FALSE;
    seat_leave(&self->seats);
    Py_CLEAR(self->mapping);
    Py_CLEAR(self->watcher);
    Py_RETURN_TRUE;
}

static PyObject *py_disown(Seats *self, PyObject *unused) {
    self->unlocked_calls = 0; /* those threads are the parent's */
    seat_disown(&self->seats);
    users_forget(&self->users, &self->seats);
    Py_RETURN_NONE;
}

static PyObject *py_seed(Seats *self, PyObject *seed) {
    self->random = PyLong_AsUnsignedLongLongMask(seed);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_random(Seats *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(random_next(&self->random));
}

static PyObject *py_fractions(Seats *self, PyObject *size) {
    double *fractions;
    npy_intp n = PyLong_AsSsize_t(size);
    PyObject *array = PyErr_Occurred() ? NULL : new_vector(n, NPY_FLOAT64, &fractions);
    for (npy_intp i = 0; array && i < n; i++) fractions[i] = random_fraction(&self->random);
    return array;
}

static PyObject *py_token(Seats *self, PyObject *args) {
    u32 serial;
    if (!PyArg_ParseTuple(args, "I", &serial) || !seated(self)) return NULL;
    u32 generation = load_relaxed(&self->seats.mine->generation);
    return PyLong_FromUnsignedLongLong(token_of(self->seats.number, generation, serial));
}

static PyObject *py_is_alive(Seats *self, PyObject *args) {
    unsigned long long token;
    if (!PyArg_ParseTuple(args, "K", &token) || !seated(self)) return NULL;
    return PyBool_FromLong(token_is_alive(&self->seats, token));
}

static PyObject *py_counters(Seats *self, PyObject *ask_who_lives) {
    enum { COLUMNS = 9 };
    u64 *table;
    if (!is_open(self)) return NULL;
    u32 used = seats_used(&self->seats);
    PyObject *array = new_vector(used * COLUMNS, NPY_INT64, &table);
    if (!array || !is_open(self)) return Py_XDECREF(array), NULL;
    for (u32 number = 0; number < used; number++, table += COLUMNS) {
        struct seat *seat = &self->seats.all[number];
        u64 row[COLUMNS] = {seat->pid && ask_who_lives == Py_True &&
                                seat_is_alive(&self->seats, number),
                            seat->pid,
                            seat->generation,
                            seat->added,
                            seat->sampled,
                            seat->updated,
                            seat->stale_updates,
                            seat->recovered,
                            seat->waited};
        memcpy(table, row, sizeof row);
    }
    return array;
}

static PyObject *py_threads(Seats *self, PyObject *only_adders) {
    struct users users = self->users; /* allocating may let other threads in */
    PyObject *threads = PySet_New(NULL);
    for (struct user *user = users.all; threads && user < users.all + MAX_USERS; user++) {
        if ((only_adders == Py_True && !user->has_added) || !thread_is_alive(user->thread))
            continue;
        PyObject *thread = PyLong_FromUnsignedLong(user->thread);
        if (!thread || PySet_Add(threads, thread)) Py_CLEAR(threads);
        Py_XDECREF(thread);
    }
    return threads;
}

static PyObject *py_forget_users(Seats *self, PyObject *unused) {
    if (!is_open(self)) return NULL;
    users_forget(&self->users, &self->seats);
    Py_RETURN_NONE;
}

static PyObject *py_set_shut_down(Seats *self, PyObject *flag) {
    if (!seated(self)) return NULL;
    atomic_store(&self->seats.control->shut_down, flag == Py_True);
    bell_ring(self->seats.control);
    Py_RETURN_NONE;
}

static PyObject *py_outlast_shutdown(Seats *self, PyObject *unused) {
    self->outlasts_shutdown = true;
    Py_RETURN_NONE;
}

static PyObject *py_is_shut_down(Seats *self, PyObject *unused) {
    return is_open(self) ? PyBool_FromLong(self->seats.control->shut_down) : NULL;
}

static PyObject *py_has_incoming(Seats *self, PyObject *unused) {
    if (!is_open(self)) return NULL;
    return PyBool_FromLong(byte_is_locked(self->seats.probe_fd, INCOMING_BYTE));
}

static PyObject *py_is_copy(Seats *self, PyObject *unused) {
    return is_open(self) ? PyBool_FromLong(self->seats.control->copy_of != 0) : NULL;
}

static PyObject *py_refuses_rows(Seats *self, PyObject *unused) {
    return is_open(self) ? PyBool_FromLong(self->seats.control->refuses_rows) : NULL;
}

static PyObject *py_refuse_rows(Seats *self, PyObject *refuses) {
    if (!is_open(self)) return NULL;
    atomic_store(&self->seats.control->refuses_rows, refuses == Py_True);
    Py_RETURN_NONE;
}

static PyObject *py_become_keeper(Seats *self, PyObject *unused) {
    if (!seated(self)) return NULL;
    atomic_store(&self->seats.mine->keeper, 1);
    return PyBool_FromLong(atomic_exchange(&self->seats.control->orphaned, 0));
}

static PyObject *py_orphan(Seats *self, PyObject *unused) {
    if (!is_open(self)) return NULL;
    atomic_store(&self->seats.control->orphaned, 1);
    Py_RETURN_NONE;
}

static PyObject *py_is_orphaned(Seats *self, PyObject *unused) {
    if (!is_open(self)) return NULL;
    return PyBool_FromLong(seats_have_keeper(&self->seats, false) || self->seats.control->orphaned);
}

static PyObject *py_has_keeper(Seats *self, PyObject *unused) {
    return is_open(self) ? PyBool_FromLong(seats_have_keeper(&self->seats, true)) : NULL;
}

static PyObject *py_next_stream(Seats *self, PyObject *seed) {
    u64 number = PyLong_AsUnsignedLongLongMask(seed) % SEATS;
    if (PyErr_Occurred() || !is_open(self)) return NULL;
    return PyLong_FromUnsignedLong(atomic_fetch_add(&self->seats.all[number].streams, 1));
}

static PyObject *py_require_open(Seats *self, PyObject *unused) {
    return is_open(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_require_adding(Seats *self, PyObject *unused) {
    return is_writable(self) && takes_rows(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_require_writable(Seats *self, PyObject *unused) {
    return is_writable(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_arm_bell(Seats *self, PyObject *unused) {
    return seated(self) ? PyLong_FromUnsignedLong(bell_arm(&self->seats.control->bell)) : NULL;
}

static PyObject *py_await_bell(Seats *self, PyObject *args) {
    u32 armed;
    double seconds;
    if (!PyArg_ParseTuple(args, "Id", &armed, &seconds) || !seated(self)) return NULL;
    i64 nanoseconds = seconds > 0 ? (i64)(Py_MIN(seconds, 1) * 1e9) : 0;
    PyThreadState *state = leave_gil(self, LONG_COPY);
    futex_wait(&self->seats.control->bell, armed, nanoseconds);
    reenter(self, state);
    Py_RETURN_NONE;
}

static PyObject *py_note_wait(Seats *self, PyObject *args) {
    i64 nanoseconds;
    if (!PyArg_ParseTuple(args, "L", &nanoseconds) || !seated(self)) return NULL;
    seat_note_wait(&self->seats, nanoseconds);
    Py_RETURN_NONE;
}

static PyObject *py_count_wait(Seats *self, PyObject *args) {
    int as_learner;
    i64 nanoseconds;
    if (!PyArg_ParseTuple(args, "pL", &as_learner, &nanoseconds)) return NULL;
    if (!self->closing)
        atomic_fetch_add(&self->seats.control->waited[as_learner ? AS_LEARNER : AS_COLLECTOR],
                         (u64)nanoseconds);
    Py_RETURN_NONE;
}

static PyObject *py_imported(Seats *self, PyObject *args) {
    i64 more = 0;
    if (!PyArg_ParseTuple(args, "|L", &more) || !is_open(self)) return NULL;
    _Atomic i64 *word = &self->seats.control->imported;
    if (more) atomic_fetch_add(word, more);
    return PyLong_FromLongLong(atomic_load(word));
}

/* Words in the body, for the protocols that are written in Python. Each call is a full fence. */
static _Atomic i64 *word_at(Seats *self, Py_ssize_t offset) {
    if (!seated(self)) return NULL;
    if (offset < SEATS_END || offset % 8 || (size_t)offset > self->mapping->size - 8)
        return PyErr_Format(PyExc_IndexError, "no word at %zd", offset), NULL;
    atomic_thread_fence(memory_order_seq_cst);
    return (_Atomic i64 *)(self->mapping->base + offset);
}

static PyObject *py_load(Seats *self, PyObject *args) {
    Py_ssize_t offset;
    _Atomic i64 *word;
    if (!PyArg_ParseTuple(args, "n", &offset) || !(word = word_at(self, offset))) return NULL;
    return PyLong_FromLongLong(atomic_load(word));
}

static PyObject *py_compare_swap(Seats *self, PyObject *args) {
    Py_ssize_t offset;
    i64 expected, value;
    _Atomic i64 *word;
    if (!PyArg_ParseTuple(args, "nLL", &offset, &expected, &value) ||
        !(word = word_at(self, offset)))
        return NULL;
    bool swapped = compare_swap(word, &expected, value);
    fence_after_locked_instruction();
    FAULT("word: swapped");
    bell_ring(self->seats.control);
    return PyBool_FromLong(swapped);
}

static PyObject *py_count(Seats *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2) return PyErr_Format(PyExc_TypeError, "count() takes 2 arguments");
    i64 added = PyLong_AsLongLong(args[0]), sampled = PyLong_AsLongLong(args[1]);
    if (PyErr_Occurred() || !warn_if_unlinked_now_and_then(self) || !seated(self)) return NULL;
    count_up(&self->seats.mine->added, (u64)added);
    count_up(&self->seats.mine->sampled, (u64)sampled);
    bell_ring(self->seats.control);
    Py_RETURN_NONE;
}

static PyMethodDef seats_methods[] = {
    METHOD("watch", py_watch, METH_O),
    METHOD("warn_if_unlinked", py_warn_if_unlinked, METH_NOARGS),
    METHOD("join", py_join, METH_NOARGS),
    METHOD("close", seats_close, METH_NOARGS),
    METHOD("disown", py_disown, METH_NOARGS),
    METHOD("seed", py_seed, METH_O),
    METHOD("random", py_random, METH_NOARGS),
    METHOD("fractions", py_fractions, METH_O),
    METHOD("token", py_token, METH_VARARGS),
    METHOD("is_alive", py_is_alive, METH_VARARGS),
    METHOD("counters", py_counters, METH_O),
    METHOD("threads", py_threads, METH_O),
    METHOD("forget_users", py_forget_users, METH_NOARGS),
    METHOD("count", py_count, METH_FASTCALL),
    METHOD("set_shut_down", py_set_shut_down, METH_O),
    METHOD("outlast_shutdown", py_outlast_shutdown, METH_NOARGS),
    METHOD("has_incoming", py_has_incoming, METH_NOARGS),
    METHOD("is_copy", py_is_copy, METH_NOARGS),
    METHOD("refuses_rows", py_refuses_rows, METH_NOARGS),
    METHOD("refuse_rows", py_refuse_rows, METH_O),
    METHOD("become_keeper", py_become_keeper, METH_NOARGS),
    METHOD("orphan", py_orphan, METH_NOARGS),
    METHOD("is_orphaned", py_is_orphaned, METH_NOARGS),
    METHOD("has_keeper", py_has_keeper, METH_NOARGS),
    METHOD("next_stream", py_next_stream, METH_O),
    METHOD("require_open", py_require_open, METH_NOARGS),
    METHOD("is_shut_down", py_is_shut_down, METH_NOARGS),
    METHOD("require_adding", py_require_adding, METH_NOARGS),
    METHOD("require_writable", py_require_writable, METH_NOARGS),
    METHOD("arm_bell", py_arm_bell, METH_NOARGS),
    METHOD("await_bell", py_await_bell, METH_VARARGS),
    METHOD("note_wait", py_note_wait, METH_VARARGS),
    METHOD("count_wait", py_count_wait, METH_VARARGS),
    METHOD("imported", py_imported, METH_VARARGS),
    METHOD("load", py_load, METH_VARARGS),
    METHOD("compare_swap", py_compare_swap, METH_VARARGS),
    {0},
};

PyTypeObject SeatsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Seats",
    .tp_basicsize = sizeof(Seats),
    .tp_new = seats_new,
    .tp_dealloc = (destructor)seats_dealloc,
    .tp_methods = seats_methods,
};
