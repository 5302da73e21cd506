/* Form: how a call's arguments become a row's columns. */
#pragma once

#include "python/binding.h"
#include "ring/write.h"

extern PyTypeObject FormType;

struct column {
    size_t offset, bytes; /* in the row */
    size_t frames;        /* the value holds this many, and the last is stored */
    enum type type;
    PyArray_Descr *descr; /* borrowed from the form's `specs` */
    int ndim;
    npy_intp shape[MAX_DIMS];
};

typedef struct {
    PyObject_HEAD
    PyObject *names, *structures; /* tuples, with an entry for each argument */
    PyObject *specs;              /* a tuple, with an entry for each column */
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
