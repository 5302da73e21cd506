/* The module: its types, its constants, and the functions that need no handle. */
#define OWNS_NUMPY_API
#include "python/binding.h" /* Python.h must precede every system header */

#include "python/exports.h"
#include "python/py_arrays.h"
#include "python/py_form.h"
#include "python/py_offer.h"
#include "python/py_plan.h"
#include "python/py_store.h"
#include "base/dying.h"
#include "base/linux.h"
#include "channel/server.h"
#include "select/follow.h"

static PyObject *py_byte_lock(PyObject *module, PyObject *args) {
    int fd, kind;
    i64 byte;
    if (!PyArg_ParseTuple(args, "iLi", &fd, &byte, &kind)) return NULL;
    if (kind < UNLOCKED || kind > EXCLUSIVE) return PyErr_Format(PyExc_ValueError, "not a lock");
    if (byte_lock(fd, byte, (enum lock_kind)kind)) Py_RETURN_TRUE;
    if (errno == EAGAIN || errno == EACCES) Py_RETURN_FALSE;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *py_byte_is_locked(PyObject *module, PyObject *args) {
    int fd;
    i64 byte;
    if (!PyArg_ParseTuple(args, "iL", &fd, &byte)) return NULL;
    return PyBool_FromLong(byte_is_locked(fd, byte));
}

static PyObject *py_memory_file(PyObject *module, PyObject *args) {
    const char *label;
    if (!PyArg_ParseTuple(args, "s", &label)) return NULL;
    int fd = memory_file(label);
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

static PyObject *py_allocate(PyObject *module, PyObject *args) {
    int fd;
    i64 start, bytes;
    if (!PyArg_ParseTuple(args, "iLL", &fd, &start, &bytes)) return NULL;
    PyThreadState *state = PyEval_SaveThread();
    bool allocated = file_allocate(fd, start, bytes);
    PyEval_RestoreThread(state);
    if (allocated || errno == EOPNOTSUPP) return PyBool_FromLong(allocated);
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *py_remove_on_dying(PyObject *module, PyObject *args) {
    int fd, when;
    if (!PyArg_ParseTuple(args, "ii", &fd, &when)) return NULL;
    remove_on_dying(fd, (enum removal)when);
    Py_RETURN_NONE;
}

static PyObject *py_index_bytes(PyObject *module, PyObject *args) {
    u32 capacity;
    int prioritized;
    struct tree tree;
    if (!PyArg_ParseTuple(args, "Ip", &capacity, &prioritized)) return NULL;
    size_t tree_bytes = prioritized ? tree_place(&tree, capacity, NULL) : 0;
    return PyLong_FromSize_t(sizeof(struct ring_head) + tree_bytes);
}

static PyObject *py_seatless_token(PyObject *module, PyObject *args) {
    u64 bits;
    if (!PyArg_ParseTuple(args, "K", &bits)) return NULL;
    return PyLong_FromUnsignedLongLong(token_of((u32)-1, (u32)(bits >> 32), (u32)bits));
}

static PyObject *py_token_seat(PyObject *module, PyObject *args) {
    u64 token;
    return PyArg_ParseTuple(args, "K", &token) ? PyLong_FromLong(token_seat(token)) : NULL;
}

static PyObject *py_pulse(PyObject *module, PyObject *unused) {
    store_relaxed(pulse, 1);
    Py_RETURN_NONE;
}

static PyObject *py_pulse_into(PyObject *module, PyObject *array) {
    npy_intp n = -1;
    _Atomic u32 *word = array_data(array, NPY_INT32, &n, true);
    if (!word) return NULL;
    if (!n) return PyErr_Format(PyExc_ValueError, "expected a word");
    Py_INCREF(array); /* for good */
    pulse = word;
    Py_RETURN_NONE;
}

static int exit_status;
static void exit_with_status(void) { exit(exit_status); }

static PyObject *py_set_exit_status(PyObject *module, PyObject *args) {
    int status;
    if (!PyArg_ParseTuple(args, "i", &status)) return NULL;
    if (!exit_status && status) Py_AtExit(exit_with_status), exit_status = status;
    Py_RETURN_NONE;
}

static PyObject *py_fence(PyObject *module, PyObject *unused) {
    atomic_thread_fence(memory_order_seq_cst);
    Py_RETURN_NONE;
}

static PyObject *py_sum_backwards(PyObject *module, PyObject *args) {
    PyObject *sum_array, *stop_array;
    npy_intp lanes, n = -1;
    double decay;
    if (!PyArg_ParseTuple(args, "OOnd", &sum_array, &stop_array, &lanes, &decay)) return NULL;
    double *sums = array_data(sum_array, NPY_FLOAT64, &n, true);
    const npy_bool *stops = sums ? array_data(stop_array, NPY_BOOL, &n, false) : NULL;
    if (!stops) return NULL;
    for (npy_intp i = n - lanes; lanes > 0 && i-- > 0;)
        if (!stops[i]) sums[i] += decay * sums[i + lanes];
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    METHOD("plain_key", py_plain_key, METH_O),
    METHOD("arrays_in", py_arrays_in, METH_FASTCALL),
    METHOD("by_name", py_by_name, METH_FASTCALL),
    METHOD("in_batch_memory", py_in_batch_memory, METH_FASTCALL),
    METHOD("sum_backwards", py_sum_backwards, METH_VARARGS),
    METHOD("seatless_token", py_seatless_token, METH_VARARGS),
    METHOD("token_seat", py_token_seat, METH_VARARGS),
    METHOD("pulse", py_pulse, METH_NOARGS),
    METHOD("pulse_into", py_pulse_into, METH_O),
    METHOD("set_main_thread", py_set_main_thread, METH_O),
    METHOD("safe_point", py_safe_point, METH_NOARGS),
    METHOD("note_stored", py_note_stored, METH_O),
    METHOD("set_exit_status", py_set_exit_status, METH_VARARGS),
    METHOD("load_lz4", py_load_lz4, METH_VARARGS),
    METHOD("store_heads_bytes", py_store_heads_bytes, METH_VARARGS),
    METHOD("channel_bytes", py_channel_bytes, METH_VARARGS),
    METHOD("order_bytes", py_order_bytes, METH_VARARGS),
    METHOD("fence", py_fence, METH_NOARGS),
    METHOD("byte_lock", py_byte_lock, METH_VARARGS),
    METHOD("byte_is_locked", py_byte_is_locked, METH_VARARGS),
    METHOD("memory_file", py_memory_file, METH_VARARGS),
    METHOD("allocate", py_allocate, METH_VARARGS),
    METHOD("remove_on_dying", py_remove_on_dying, METH_VARARGS),
    METHOD("index_bytes", py_index_bytes, METH_VARARGS),
    METHOD("bytes_of", py_bytes_of, METH_O),
    METHOD("cast", py_cast, METH_VARARGS),
    {0},
};

#define CONSTANT(name) {#name, name}
static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(LAYOUT_VERSION),
    CONSTANT(SEATS_END),
    CONSTANT(MAX_CAPACITY),
    CONSTANT(PRESENCE_BYTE),
    CONSTANT(GUARD_BYTE),
    CONSTANT(LOG_BYTE),
    CONSTANT(SUPERVISED_BYTE),
    CONSTANT(COLLECTORS_BYTE),
    CONSTANT(INCOMING_BYTE),
    CONSTANT(FIRST_ADDER_BYTE),
    CONSTANT(COPY_OF_AT),
    CONSTANT(NEVER),
    CONSTANT(IF_A_COPY),
    CONSTANT(ALWAYS),
    CONSTANT(UPGRADE_BYTE),
    CONSTANT(LONGEST_VALUE),
    CONSTANT(LARGEST_PAGE),
    CONSTANT(UNLOCKED),
    CONSTANT(SHARED),
    CONSTANT(EXCLUSIVE),
    CONSTANT(IN_ROW),
    CONSTANT(LENGTHS),
    CONSTANT(FIXED),
    CONSTANT(NUMBERS),
    CONSTANT(TEXT),
    CONSTANT(BYTES),
    CONSTANT(JPEG),
    CONSTANT(FIRST),
    CONSTANT(LAST),
    CONSTANT(EACH),
    CONSTANT(BEFORE),
    CONSTANT(AFTER),
    CONSTANT(JOINED),
    CONSTANT(RETURN),
    CONSTANT(DISCOUNT),
    CONSTANT(TRUNCATED),
    CONSTANT(MASK),
    CONSTANT(NEXT_MASK),
    CONSTANT(IS_FIRST),
    CONSTANT(STEP_ID),
    CONSTANT(GAP),
    CONSTANT(NO_FUTURE),
    CONSTANT(UNIFORM),
    CONSTANT(FINAL),
    CONSTANT(GEOMETRIC),
    CONSTANT(BUSY),
    CONSTANT(GONE),
    CONSTANT(UNBALANCED),
    CONSTANT(BY_KEY),
    CONSTANT(BY_EPISODE),
    CONSTANT(TAKEN_OUT),
    CONSTANT(NOT_A_STEP),
    CONSTANT(UNALIGNED),
    CONSTANT(NO_FRAMES),
    CONSTANT(STILL_OPEN),
    CONSTANT(TOO_SHORT),
    CONSTANT(NO_PARTNER),
    CONSTANT(NO_MASS),
    CONSTANT(MAX_WINDOW),
    CONSTANT(SERIAL_BITS),
    CONSTANT(STATE_BITS),
    CONSTANT(HELD),
    CONSTANT(COUNTED),
    CONSTANT(COUNT_SHIFT),
    CONSTANT(GIVEN),
    CONSTANT(LINK_CUT),
    CONSTANT(STEP_BYTES),
    CONSTANT(MAX_DESKS),
    {"SERVER_WORDS", sizeof(struct server) / sizeof(i64)},
    {"ROW_BYTES", sizeof(struct row)},
    {"ID_AT", offsetof(struct row, id)},
    {"PREVIOUS_AT", offsetof(struct step, previous)},
    {"NEXT_AT", offsetof(struct step, next)},
    {"WRITER_AT", offsetof(struct step, writer)},
    {"INDEX_AT", offsetof(struct step, index)},
    {"REWARD_AT", offsetof(struct step, reward)},
    {"TERMINATED_AT", offsetof(struct step, terminated)},
    {"TRUNCATED_AT", offsetof(struct step, truncated)},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shmreplay._core",
                                        .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    import_array();
    PyObject *errors = PyImport_ImportModule("shmreplay._errors");
    ClosedError = errors ? PyObject_GetAttrString(errors, "ClosedError") : NULL;
    ShutDownError = ClosedError ? PyObject_GetAttrString(errors, "ShutDownError") : NULL;
    FormatError = ShutDownError ? PyObject_GetAttrString(errors, "FormatError") : NULL;
    Py_XDECREF(errors);
    PyObject *module = FormatError ? PyModule_Create(&definition) : NULL;
    PyTypeObject *types[] = {&MappingType,    &SeatsType,   &RingType,     &FormType,
                             &PlanType,       &AdderType,   &ShieldedType, &QueueType,
                             &QueueAdderType, &ChannelType, &OfferType,    &CountedType,
                             &SelectorType};
    for (size_t i = 0; module && i < sizeof types / sizeof *types; i++)
        if (PyModule_AddType(module, types[i])) Py_CLEAR(module);
    for (size_t i = 0; module && i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value))
            Py_CLEAR(module);
    return module;
}
