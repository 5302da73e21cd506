/* What the files of the Python binding (py_*.c) share. _core.pyi documents what they export.
 *
 * Any allocation may run a finalizer that closes the handle. So a method allocates first, then
 * calls `seated`, and runs no Python code from there until it is done with shared memory. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL shmreplay_numpy
#ifndef OWNS_NUMPY_API
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include "sample.h"

enum { MAX_DIMS = 20, LONG_COPY = 256 << 10 };
enum { BATCHED = 1, LIMITED = 2 }; /* Ring.write's mode */

#define METHOD(name, function, flags)                                                              \
    { name, (PyCFunction)(void (*)(void))function, flags, NULL }

extern PyTypeObject MappingType, SeatsType, RingType, FormType, PlanType, AdderType;
extern PyObject *ClosedError;

typedef struct {
    PyObject_HEAD
    char *base;
    size_t size;
} Mapping;

typedef struct {
    PyObject_HEAD
    Mapping *mapping; /* NULL once closed */
    bool closing;
    int unlocked_calls; /* threads that are in shared memory without the GIL */
    u64 random;
    struct seats seats;
} Seats;

typedef struct {
    Seats base;
    struct ring ring;
} Ring;

/* py_seats.c */
bool seats_init(Seats *self, PyObject *mapping, int lock_fd, int probe_fd);
bool is_open(Seats *self);
bool take_a_seat(Seats *self);
bool may_write(Seats *self);
static inline bool seated(Seats *self) {
    return (self->seats.mine && !self->closing) || take_a_seat(self);
}

/* Lets other threads run during a long copy. Closing waits for reenter. */
static inline PyThreadState *leave_gil(Seats *self, size_t bytes) {
    if (bytes < LONG_COPY) return NULL;
    self->unlocked_calls++;
    return PyEval_SaveThread();
}
static inline void reenter(Seats *self, PyThreadState *state) {
    if (!state) return;
    PyEval_RestoreThread(state);
    self->unlocked_calls--;
}

/* py_arrays.c */
enum type type_of(PyArray_Descr *descr);
/* The numbers in a contiguous array of this type, and of *n elements unless *n is -1. */
void *array_data(PyObject *array, int numpy_type, npy_intp *n, bool writable);
PyObject *new_vector(npy_intp n, int numpy_type, void *data_pointer);
bool parse_shape(PyObject *tuple, int *ndim, npy_intp *shape, size_t *count);

/* A value seen as contiguous numbers. */
struct numbers {
    const char *data;
    enum type type;
    int ndim;
    const npy_intp *shape;
    PyObject *owner; /* a reference that keeps `data` alive, or NULL */
    union {
        i64 integer;
        double real;
    } scalar;
};
bool numbers_of(PyObject *value, struct numbers *numbers);        /* false sets no error */
bool numbers_of_tensor(PyObject *value, struct numbers *numbers); /* in py_tensors.c */
PyObject *py_cast(PyObject *module, PyObject *args);

/* py_form.c: how a call's arguments become a row's columns */
struct column {
    size_t offset, bytes; /* in the row */
    size_t frames;        /* the value holds this many, and the last is stored */
    enum type type;
    int ndim;
    npy_intp shape[MAX_DIMS];
};

typedef struct {
    PyObject_HEAD
    PyObject *names, *structures; /* tuples, with an entry for each argument */
    Py_ssize_t columns;
    struct column *column;
    size_t extent;
} Form;

struct source {
    struct numbers numbers;
    size_t step; /* bytes from one row's value to the next */
};

/* Arguments, checked and converted. */
struct values {
    const Form *form;
    bool batched;
    Py_ssize_t rows, sources; /* how many; see values_release */
    struct source *source;
    size_t scratch_used;
    alignas(16) char scratch[2048];
};

bool form_place_positional(const Form *form, PyObject **arguments, PyObject *const *values,
                           Py_ssize_t n);
/* Places a keyword among the form's arguments. `hint` is where it probably goes. */
bool form_place(const Form *form, PyObject **arguments, PyObject *name, PyObject *value,
                Py_ssize_t hint);
/* False, with no error set, for anything unusual: Python then converts it or says what is wrong. */
bool values_take(struct values *values, const Form *form, PyObject **arguments, bool batched,
                 struct source *sources);
bool values_take_call(struct values *values, const Form *form, PyObject *positional,
                      PyObject *named, bool batched, struct source *sources);
void values_copy(const struct values *values, const struct ring *ring, Py_ssize_t first_row,
                 const struct claim *claims, size_t n);
void values_release(struct values *values);

/* Methods of Ring in py_write.c and py_read.c */
PyObject *py_write(Ring *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *py_update(Ring *self, PyObject *args);
PyObject *py_sample(Ring *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *py_read(Ring *self, PyObject *args);
