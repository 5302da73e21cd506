/* Plan: what one kind of read copies, and the arrays that it fills. */
#pragma once

#include "python/binding.h"
#include "read/window.h"

enum { MAX_WINDOW = 1 << 22 }; /* rows */

extern PyTypeObject PlanType;

/* The tuple that Python calls Arrays. Its outputs are a list. */
enum { OUTPUTS, IDS, WEIGHTS, PROBABILITIES, PARTS };

struct layout {
    PyArray_Descr *descr;
    int ndim;
    npy_intp shape[1 + MAX_DIMS]; /* the first is left for the batch size */
};

typedef struct {
    PyObject_HEAD
    struct plan plan;
    struct layout *layout; /* for each output */
    size_t extent;         /* the bytes of a row that it reads */
    bool pairs;
} Plan;

/* Where the numbers of an Arrays lie. */
struct destination {
    npy_intp n;
    char **outputs; /* the caller gives room for a pointer to each */
    i64 *ids;
    float *weights, *probabilities;
};

/* Whether the arrays are exactly what the plan fills. If not, plan_locate also sets an error. */
bool plan_fits(const Plan *plan, PyObject *arrays, struct destination *destination);
bool plan_locate(const Plan *plan, PyObject *arrays, struct destination *destination);
