/* The methods of Ring behind `collected` and `metrics`. */
#include "python/exports.h"

#include "ring/figures.h"

PyObject *py_collected(Ring *self, PyObject *unused) {
    if (!is_open(&self->base)) return NULL;
    store_relaxed(pulse, 1);
    return PyLong_FromUnsignedLongLong(traffic_of(&self->ring).added);
}

PyObject *py_totals(Ring *self, PyObject *unused) {
    if (!is_open(&self->base)) return NULL;
    struct control *control = self->base.seats.control;
    struct ended *ended = &self->ring.head->ended;
    u64 episodes = ended->episodes; /* first, and `begun` last */
    u64 steps = ended->steps, returns = ended->returns, fractions = ended->fractions;
    u64 beyond_range = ended->beyond_range, under_way = ended->begun - episodes;
    return Py_BuildValue("KKKKKKKKK", (u64)control->waited[AS_COLLECTOR],
                         (u64)control->waited[AS_LEARNER], (u64)self->ring.head->sampled_ages,
                         episodes, steps, returns, fractions, beyond_range, under_way);
}

PyObject *py_count_sampled(Ring *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2) return PyErr_Format(PyExc_TypeError, "count_sampled() takes 2 arguments");
    u64 rows = PyLong_AsUnsignedLongLong(args[0]);
    struct destination filled = {.is_ours = true};
    if (PyErr_Occurred() || !warn_if_unlinked_now_and_then(&self->base) ||
        !locate_ids_and_odds(args[1], &filled) || !seated(&self->base))
        return NULL;
    figures_note_ages(&self->ring, rows, filled.ids, (size_t)filled.n);
    count_up(&self->base.seats.mine->sampled, rows);
    bell_ring(self->base.seats.control);
    Py_RETURN_NONE;
}
