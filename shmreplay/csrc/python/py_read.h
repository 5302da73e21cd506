/* What every method that reads windows does before and after. */
#pragma once

#include "python/py_plan.h"
#include "read/group.h"
#include "ring/head.h"

static inline bool has_rewards(const Ring *self, struct rewards rewards) {
    return rewards.offset + (u64)rewards.count * sizeof(float) <= self->ring.stride ||
           PyErr_Format(PyExc_ValueError, "the rewards do not fit a row");
}

/* These three are false with an error set. `unfilled` is negative for want of memory. */
bool parse_gaps(PyObject *gaps, struct request *request);
bool reading_begin(Ring *self, struct request *request, const Plan *plan,
                   const struct destination *to);
bool reading_finish(Ring *self, struct request *request, i64 unfilled);
size_t reading_effort(const struct request *request); /* for leave_gil */
