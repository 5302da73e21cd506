/* This is in C because Python may run a handler on entry to any function of its own, so no Python
 * code can be sure to get as far as holding them back. Handlers run only in the main thread, and
 * only that thread touches the state below. */
/* Holding back Python's signal handlers during a call. _shm/interrupts.py says why. */
#include "python/exports.h"

#include <signal.h>

static const int SIGNALS[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGALRM, SIGUSR1, SIGUSR2};
enum { COUNT = sizeof SIGNALS / sizeof *SIGNALS, MAX_TRIES = 16 };

static PyObject *get_handler, *set_handler, *stand_in;
static unsigned long main_thread;
/* Which signals a safe point answers, in a call of each kind. */
enum answers { ANY_SIGNAL, REPEATED_SIGNAL, NO_SIGNAL, KINDS };
static int depth, depth_of[KINDS]; /* shielded calls under way */
static PyObject *handlers[COUNT];  /* those that `stand_in` has replaced */
static u32 pending[COUNT];
static PyObject *early_error; /* by a handler that ran while we were replacing it */

static PyObject *note_signal(PyObject *module, PyObject *args) {
    int number;
    PyObject *frame;
    if (!PyArg_ParseTuple(args, "iO", &number, &frame)) return NULL;
    for (int i = 0; i < COUNT; i++) pending[i] += SIGNALS[i] == number;
    Py_RETURN_NONE;
}

/* Clears the error that is set and returns it, with `earlier`, if any, as its context. */
static PyObject *take_error(PyObject *earlier) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    if (earlier) PyException_SetContext(error, earlier);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

static PyObject *raise_error(PyObject *error) {
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
    return NULL;
}

static int raise_now(void *error) { return raise_error(error), -1; }

void forget_error(void) {
    if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception) ||
        PyThread_get_thread_ident() != main_thread)
        PyErr_Clear();
    else Py_AddPendingCall(raise_now, take_error(NULL));
}

/* Changes only Python's table. The kernel keeps its flags, and any handler that C code chained. */
static void install(int number, PyObject *handler) {
    struct sigaction kept;
    sigaction(number, NULL, &kept);
    for (int tries = 0; tries < MAX_TRIES; tries++) {
        PyObject *old = PyObject_CallFunction(set_handler, "iO", number, handler);
        Py_XDECREF(old);
        if (old) break;
        early_error =
            take_error(early_error); /* it first runs the handlers of signals that have come */
    }
    sigaction(number, &kept, NULL);
}

/* A new reference, or NULL if the signal is ignored or has its default action. */
static PyObject *handler_of(int number) {
    PyObject *handler = PyObject_CallFunction(get_handler, "i", number);
    if (!handler) PyErr_Clear();
    else if (!PyCallable_Check(handler)) Py_CLEAR(handler);
    return handler;
}

static void hold_back(void) {
    for (int i = 0; i < COUNT; i++)
        if ((handlers[i] = handler_of(SIGNALS[i]))) install(SIGNALS[i], stand_in);
}

static void let_go(void) {
    for (int i = 0; i < COUNT; i++) {
        if (!handlers[i]) continue;
        PyObject *current = handler_of(SIGNALS[i]); /* the call may have set one of its own */
        if (current == stand_in) install(SIGNALS[i], handlers[i]);
        Py_XDECREF(current);
        Py_CLEAR(handlers[i]);
    }
}

/* Runs the handlers of the signals that have come. Returns what they raised, or NULL. */
static PyObject *deliver(void) {
    PyObject *error = early_error;
    early_error = NULL;
    for (int i = 0; i < COUNT; i++) {
        if (!pending[i]) continue;
        pending[i] = 0;
        PyObject *handler = handlers[i] ? Py_NewRef(handlers[i]) : handler_of(SIGNALS[i]);
        if (!handler) continue;
        PyObject *frame = (PyObject *)PyEval_GetFrame();
        PyObject *result =
            PyObject_CallFunction(handler, "iO", SIGNALS[i], frame ? frame : Py_None);
        if (!result) error = take_error(error);
        Py_XDECREF(result);
        Py_DECREF(handler);
    }
    return error;
}

PyObject *py_safe_point(PyObject *module, PyObject *unused) {
    if (PyThread_get_thread_ident() != main_thread || !depth || depth_of[NO_SIGNAL]) Py_RETURN_NONE;
    bool answers = !depth_of[REPEATED_SIGNAL];
    for (int i = 0; i < COUNT; i++) answers |= pending[i] > 1;
    PyObject *error = answers ? deliver() : NULL;
    return error ? raise_error(error) : Py_NewRef(Py_None);
}

static bool meet_signal_module(void) {
    static PyMethodDef definition = METHOD("note_signal", note_signal, METH_VARARGS);
    /* `signal` wraps these two in Python functions, on entry to which a handler could run. */
    PyObject *module = PyImport_ImportModule("_signal");
    get_handler = module ? PyObject_GetAttrString(module, "getsignal") : NULL;
    set_handler = get_handler ? PyObject_GetAttrString(module, "signal") : NULL;
    Py_XDECREF(module);
    return set_handler && (stand_in = PyCFunction_New(&definition, NULL));
}

PyObject *py_set_main_thread(PyObject *module, PyObject *ident) {
    unsigned long thread = PyLong_AsUnsignedLong(ident);
    if (PyErr_Occurred() || (!stand_in && !meet_signal_module())) return NULL;
    if (thread != main_thread) { /* another thread forked: the calls under way are the parent's */
        depth = 0, memset(depth_of, 0, sizeof depth_of);
        let_go();
    }
    main_thread = thread;
    memset(pending, 0, sizeof pending);
    Py_CLEAR(early_error);
    Py_RETURN_NONE;
}

typedef struct {
    PyObject_HEAD
    PyObject *function, *undo, *attributes;
    u32 answers;
} Shielded;

static PyObject *shielded_call(Shielded *self, PyObject *args, PyObject *kwargs) {
    if (PyThread_get_thread_ident() != main_thread)
        return PyObject_Call(self->function, args, kwargs);
    if (!depth++) hold_back();
    depth_of[self->answers]++;
    PyObject *result = PyObject_Call(self->function, args, kwargs);
    depth_of[self->answers]--;
    if (--depth) return result;

    PyObject *failure = result ? NULL : take_error(NULL);
    let_go();
    PyObject *interrupt = deliver();
    if (!interrupt) return result ? result : raise_error(failure);
    if (failure) PyException_SetContext(interrupt, failure);
    if (result && self->undo != Py_None) {
        PyObject *undone = PyObject_CallFunctionObjArgs(self->undo, result, args, NULL);
        if (!undone) interrupt = take_error(interrupt);
        Py_XDECREF(undone);
    }
    Py_XDECREF(result);
    return raise_error(interrupt);
}

static PyObject *shielded_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *function, *undo;
    u32 answers;
    if (!PyArg_ParseTuple(args, "OIO", &function, &answers, &undo)) return NULL;
    if (answers >= KINDS) return PyErr_Format(PyExc_ValueError, "no such kind of call");
    Shielded *self = (Shielded *)type->tp_alloc(type, 0);
    if (self)
        self->function = Py_NewRef(function), self->undo = Py_NewRef(undo), self->answers = answers;
    return (PyObject *)self;
}

static void shielded_dealloc(Shielded *self) {
    Py_XDECREF(self->function);
    Py_XDECREF(self->undo);
    Py_XDECREF(self->attributes);
    Py_TYPE(self)->tp_free(self);
}

PyObject *wrapper_bind(PyObject *self, PyObject *instance, PyObject *type) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

/* Pickled by name, as the function would be. */
static PyObject *wrapper_reduce(PyObject *self, PyObject *unused) {
    return PyObject_GetAttrString(self, "__qualname__");
}

PyMethodDef wrapper_methods[] = {METHOD("__reduce__", wrapper_reduce, METH_NOARGS), {0}};
PyGetSetDef wrapper_attributes[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {0},
};

PyTypeObject ShieldedType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Shielded",
    .tp_basicsize = sizeof(Shielded),
    .tp_dictoffset = offsetof(Shielded, attributes),
    .tp_new = shielded_new,
    .tp_dealloc = (destructor)shielded_dealloc,
    .tp_call = (ternaryfunc)shielded_call,
    .tp_descr_get = wrapper_bind,
    .tp_methods = wrapper_methods,
    .tp_getset = wrapper_attributes,
};
