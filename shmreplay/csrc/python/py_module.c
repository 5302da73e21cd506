/* The module: its types, its constants, and the functions that need no handle. */
#define OWNS_NUMPY_API
#include "python/binding.h" /* Python.h must precede every system header */

#include "base/linux.h"
#include "python/py_adder.h"
#include "python/py_arrays.h"
#include "python/py_form.h"
#include "python/py_plan.h"
#include "python/py_queue.h"
#include "python/py_ring.h"
#include "python/py_seats.h"
#include "python/py_signals.h"
#include "python/py_tensors.h"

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

static int exit_status;
static void exit_with_status(void) { exit(exit_status); }

static PyObject *py_set_exit_status(PyObject *module, PyObject *args) {
    int status;
    if (!PyArg_ParseTuple(args, "i", &status)) return NULL;
    if (!exit_status && status) Py_AtExit(exit_with_status), exit_status = status;
    Py_RETURN_NONE;
}

static PyObject *py_pool_bytes(PyObject *module, PyObject *args) {
    struct pool pool;
    if (!PyArg_ParseTuple(args, "II", &pool.blocks, &pool.block_bytes)) return NULL;
    return PyLong_FromSize_t(pool_place(&pool, NULL));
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
    METHOD("sum_backwards", py_sum_backwards, METH_VARARGS),
    METHOD("seatless_token", py_seatless_token, METH_VARARGS),
    METHOD("set_main_thread", py_set_main_thread, METH_O),
    METHOD("safe_point", py_safe_point, METH_NOARGS),
    METHOD("set_exit_status", py_set_exit_status, METH_VARARGS),
    METHOD("pool_bytes", py_pool_bytes, METH_VARARGS),
    METHOD("order_bytes", py_order_bytes, METH_VARARGS),
    METHOD("fence", py_fence, METH_NOARGS),
    METHOD("byte_lock", py_byte_lock, METH_VARARGS),
    METHOD("byte_is_locked", py_byte_is_locked, METH_VARARGS),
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
    CONSTANT(SEATS),
    CONSTANT(SEATS_END),
    CONSTANT(MAX_CAPACITY),
    CONSTANT(PRESENCE_BYTE),
    CONSTANT(GUARD_BYTE),
    CONSTANT(UNLOCKED),
    CONSTANT(SHARED),
    CONSTANT(EXCLUSIVE),
    CONSTANT(FIRST),
    CONSTANT(LAST),
    CONSTANT(EACH),
    CONSTANT(BEFORE),
    CONSTANT(AFTER),
    CONSTANT(RETURN),
    CONSTANT(DISCOUNT),
    CONSTANT(TRUNCATED),
    CONSTANT(MASK),
    CONSTANT(IS_FIRST),
    CONSTANT(STEP_ID),
    CONSTANT(GAP),
    CONSTANT(NO_FUTURE),
    CONSTANT(UNIFORM),
    CONSTANT(FINAL),
    CONSTANT(GEOMETRIC),
    CONSTANT(MAX_WINDOW),
    CONSTANT(SERIAL_BITS),
    CONSTANT(COUNTED),
    CONSTANT(COUNT_SHIFT),
    CONSTANT(GIVEN),
    CONSTANT(LINK_CUT),
    CONSTANT(STEP_BYTES),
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
    Py_XDECREF(errors);
    PyObject *module = ClosedError ? PyModule_Create(&definition) : NULL;
    PyTypeObject *types[] = {&MappingType, &SeatsType,    &RingType,  &FormType,      &PlanType,
                             &AdderType,   &ShieldedType, &QueueType, &QueueAdderType};
    for (size_t i = 0; module && i < sizeof types / sizeof *types; i++)
        if (PyModule_AddType(module, types[i])) Py_CLEAR(module);
    for (size_t i = 0; module && i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value))
            Py_CLEAR(module);
    return module;
}
