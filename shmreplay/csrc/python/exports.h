/* What the binding's files give to the module, and to each other's method tables. */
#pragma once

#include "python/py_arrays.h"
#include "python/py_form.h"
#include "python/py_plan.h"

extern PyTypeObject RingType, QueueType, AdderType, QueueAdderType, ShieldedType, CountedType,
    ChannelType, SelectorType;

/* Parses an array of ids, and makes an equally long one for the answers. */
static inline PyObject *answers_for(Ring *self, PyObject *id_array, const i64 **ids, npy_intp *n,
                                    int type, void *answers) {
    *n = -1;
    if (!(*ids = array_data(id_array, NPY_INT64, n, false))) return NULL;
    PyObject *array = new_vector(*n, type, answers);
    if (array && !seated(&self->base)) Py_CLEAR(array);
    return array;
}

/* py_counted.c */
void note_stored(size_t rows); /* for the counted call that this thread is in */
PyObject *py_note_stored(PyObject *module, PyObject *rows);
PyObject *counted_result(PyObject *result, size_t rows); /* takes it, or NULL for an error */
PyObject *call_counted(PyObject *function, PyObject *const *args, size_t nargs, PyObject *keywords);

/* py_write.c, py_update.c and py_step.c */
PyObject *py_write(Ring *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *py_require_room(Ring *self, PyObject *args);
PyObject *py_add_episode(Ring *self, PyObject *args);
PyObject *py_update(Ring *self, PyObject *args);
PyObject *py_step(Ring *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *py_open_episodes(Ring *self, PyObject *args);
PyObject *py_ask_for_a_pause(Ring *self, PyObject *unused);
PyObject *py_expect_new_rewards(Ring *self, PyObject *unused);

/* py_remove.c */
PyObject *py_clear(Ring *self, PyObject *unused);
PyObject *py_mark_removed(Ring *self, PyObject *id_array);
PyObject *py_evict(Ring *self, PyObject *args);
PyObject *py_episode_rows(Ring *self, PyObject *args);
PyObject *py_removals(Ring *self, PyObject *unused);
PyObject *py_remove(Ring *self, PyObject *args);

/* py_parcels.c */
PyObject *py_use_gate(Ring *self, PyObject *args);
PyObject *py_give_up_ids(Ring *self, PyObject *args);
PyObject *py_pack(Ring *self, PyObject *args);
PyObject *py_unpack(Ring *self, PyObject *args);

/* py_read.c */
PyObject *py_sample(Ring *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *py_read(Ring *self, PyObject *args);
PyObject *py_rows_scanned(Ring *self, PyObject *unused);
PyObject *py_drawable_ids(Ring *self, PyObject *args);
PyObject *py_episode_table(Ring *self, PyObject *args);
PyObject *py_newest(Ring *self, PyObject *args);

/* py_figures.c */
PyObject *py_collected(Ring *self, PyObject *unused);
PyObject *py_totals(Ring *self, PyObject *unused);
PyObject *py_count_sampled(Ring *self, PyObject *const *args, Py_ssize_t nargs);

/* py_priorities.c */
PyObject *py_leaf_values(Ring *self, PyObject *id_array);
PyObject *py_set_probabilities(Ring *self, PyObject *arrays);
PyObject *py_total_mass(Ring *self, PyObject *args);
PyObject *py_encode_priorities(Ring *self, PyObject *priority_array);
PyObject *py_update_priorities(Ring *self, PyObject *args);
PyObject *py_set_leaf_values(Ring *self, PyObject *args);
PyObject *py_default_leaf_value(Ring *self, PyObject *unused);

/* py_ragged_in.c: the next two of the values' sources, or false with no error set. */
bool take_any_length(struct values *values, PyObject *value);

/* py_ragged_out.c: 1 if every window's values were still there, 0 if not, and -1 with an error. */
int fetch_values(Ring *self, const Plan *plan, const struct destination *to, size_t n,
                 PyObject *fetched);
PyObject *py_fetch(Ring *self, PyObject *args);

/* py_channel.c, py_queue.c and py_signals.c */
PyObject *py_channel_bytes(PyObject *module, PyObject *args);
PyObject *py_order_bytes(PyObject *module, PyObject *args);
PyObject *py_set_main_thread(PyObject *module, PyObject *ident);
PyObject *py_safe_point(PyObject *module, PyObject *unused);
/* As PyErr_Clear, after a call that may have run Python code. A Ctrl-C is only put off. */
void forget_error(void);
/* These let a type that wraps a function stand for it. */
PyObject *wrapper_bind(PyObject *self, PyObject *instance, PyObject *type);
extern PyMethodDef wrapper_methods[];
extern PyGetSetDef wrapper_attributes[];

/* py_plain.c */
PyObject *py_plain_key(PyObject *module, PyObject *value);
PyObject *py_arrays_in(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *py_by_name(PyObject *module, PyObject *const *args, Py_ssize_t nargs);

/* py_tensors.c: reading a CPU tensor where it lies, and making one. */
bool numbers_of_tensor(PyObject *value, struct numbers *numbers);     /* false sets no error */
bool numbers_of_own_tensor(PyObject *value, struct numbers *numbers); /* one from new_tensor */
bool note_tensors_changed(PyObject *list); /* so that a `backward` that needs them raises */
bool can_make_tensors(void);
PyObject *new_tensor(enum type type, int ndim, const npy_intp *shape, void **data);
PyObject *py_bytes_of(PyObject *module, PyObject *value);

/* py_memory.c: NumPy's arrays are aligned and recycled between these two calls. The first returns
 * what the second needs, or NULL with an error set. The second passes on a result, or NULL. */
enum { ALIGNMENT = 64, WORTH_RECYCLING = 32 << 10 }; /* bytes */
PyObject *batch_memory_begin(void);
PyObject *batch_memory_end(PyObject *previous, PyObject *result);
PyObject *py_in_batch_memory(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
