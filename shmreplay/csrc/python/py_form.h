/* Form: how a call's arguments become a row's columns. */
#pragma once

#include "python/binding.h"
#include "ring/write.h"

extern PyTypeObject FormType;

/* Where a column's value goes. One of any length has two columns: LENGTHS, and then its kind. */
enum keeping { IN_ROW, LENGTHS, FIXED, NUMBERS, TEXT, BYTES, JPEG };

/* What the source of a column of any length has for each row. */
struct blob {
    const struct piece {
        const char *data;
        size_t bytes;
    } *pieces;
    u32 count, bytes;
    u32 unpacked; /* if they are an LZ4 block already: its value's bytes */
};

struct column {
    size_t offset, bytes; /* where in the row; and of one frame, or of a struct blob */
    enum keeping keeping; /* from FIXED on, the row has only a reference into a store */
    bool lz4;
    size_t frames; /* the value holds this many, and the last is stored */
    enum type type;
    int numpy_type, ndim;
    npy_intp shape[MAX_DIMS]; /* for NUMBERS, of what follows the axis of any length */
};

typedef struct {
    PyObject_HEAD
    PyObject *names, *structures; /* tuples, with an entry for each argument */
    PyObject *places;             /* a dict from each name to its place among them */
    Py_ssize_t columns;
    struct column *column;
    size_t extent, stored_fields; /* of a row */
    size_t stack;                 /* the most frames that a column has */
    bool whole_stacks; /* a source's earlier frames lie before its newest, converted too */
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
static inline bool form_place(const Form *form, PyObject **arguments, PyObject *name,
                              PyObject *value, Py_ssize_t hint) {
    PyObject **names = &PyTuple_GET_ITEM(form->names, 0);
    Py_ssize_t n = PyTuple_GET_SIZE(form->names), at = hint;
    if (at >= n || names[at] != name) {
        PyObject *place = PyUnicode_CheckExact(name) ? PyDict_GetItem(form->places, name) : NULL;
        if (!place) return false;
        at = PyLong_AsSsize_t(place);
    }
    if (arguments[at]) return false;
    arguments[at] = value;
    return true;
}
/* False, with no error set, for anything unusual: Python then converts it or says what is wrong. */
bool values_take(struct values *values, const Form *form, PyObject **arguments, bool batched,
                 struct source *sources);
bool values_take_call(struct values *values, const Form *form, PyObject *positional,
                      PyObject *named, bool batched, struct source *sources);
void values_copy(const struct values *values, const struct ring *ring, Py_ssize_t first_row,
                 const struct claim *claims, size_t n);
/* To a block of an array for each column: row i goes to `first + lanes[i]`, if that fits. */
bool values_scatter(const struct values *values, char *block, size_t size, size_t first,
                    const i64 *lanes);
/* For a source that is copied from: keeps its pieces, in a list that is made if need be. */
bool values_keep(const struct values *values, PyObject **kept);
void values_release(struct values *values);

static inline struct blob blob_at(const struct values *values, Py_ssize_t c, size_t row,
                                  struct piece *only) {
    const struct column *column = &values->form->column[c];
    const char *data = values->source[c].numbers.data + row * values->source[c].step;
    struct blob blob = {only, 1, (u32)column->bytes, 0};
    if (column->keeping == FIXED) *only = (struct piece){data, column->bytes};
    else memcpy(&blob, data, sizeof blob);
    return blob;
}
