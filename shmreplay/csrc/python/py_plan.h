/* Plan: what one kind of read copies, and the arrays that it fills. */
#pragma once

#include "python/py_seats.h"

enum { MAX_WINDOW = 1 << 22 }; /* rows */

extern PyTypeObject PlanType;

/* The tuple that Python calls Arrays. Its outputs are a list. */
enum { OUTPUTS, IDS, WEIGHTS, PROBABILITIES, PARTS };

static inline bool is_kind_of_tuple(PyObject *kind) {
    return PyType_Check(kind) &&
           PyType_FastSubclass((PyTypeObject *)kind, Py_TPFLAGS_TUPLE_SUBCLASS);
}

struct layout {
    PyArray_Descr *descr;
    int ndim;
    npy_intp shape[1 + MAX_DIMS]; /* the first is left for the batch size */
};

/* A value of any length: which outputs have its lengths and its reference, and what it becomes. */
struct variable {
    size_t lengths, references;
    size_t offset, count; /* of the reference in a row; the numbers in one item */
    enum type stored, type;
    struct layout layout;
};

typedef struct {
    PyObject_HEAD
    struct plan plan;
    struct variable *variable;
    size_t variables;
    struct layout *layout; /* for each output */
    size_t extent;         /* the bytes of a row that it reads */
    bool pairs;
} Plan;

static inline bool plan_has_gaps(const Plan *plan) { return plan->pairs && !plan->plan.future; }

/* Where the numbers of an Arrays lie. */
struct destination {
    npy_intp n;
    char **outputs; /* the caller gives room for a pointer to each */
    i64 *ids;
    float *weights, *probabilities;
    bool is_ours; /* set by the caller: they come from `allocate`, and are no user's `out=` */
};

bool plan_suits(const Ring *ring, PyObject *plan, bool with_gaps); /* or an error is set */
/* False, with an error, unless the arrays are exactly what the plan fills. */
bool plan_locate(const Plan *plan, PyObject *arrays, struct destination *destination);
bool locate_ids_and_odds(PyObject *arrays, struct destination *destination); /* but no outputs */
