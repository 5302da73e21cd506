/* The memory of batches, as a NumPy memory handler over NumPy's own.
 *
 * Arrays start on a 64-byte boundary. JAX on the CPU adopts such an array and copies any other, so
 * which of the two it did would otherwise be chance.
 *
 * The newest large blocks are kept. malloc would return them to the kernel, and the next batch
 * would fault in every page again, which takes ten times as long as filling it. The GIL guards
 * the kept blocks; `resize` may be called without it. */
#include "python/exports.h"

enum { MOST_BLOCKS = 64, MOST_BYTES = 128 << 20 };

static struct block {
    void *data;
    size_t bytes;
} kept[MOST_BLOCKS]; /* the oldest first */
static size_t kept_blocks, kept_bytes;
static PyDataMemAllocator numpy;

static void *withdraw(size_t i) {
    struct block block = kept[i];
    memmove(&kept[i], &kept[i + 1], (--kept_blocks - i) * sizeof block);
    kept_bytes -= block.bytes;
    return block.data;
}

/* Batches of values of any length all differ a little, so blocks come in eight sizes a doubling. */
static size_t rounded(size_t bytes) {
    if (bytes < WORTH_RECYCLING || bytes > MOST_BYTES) return bytes;
    size_t step = (size_t)1 << (60 - __builtin_clzll(bytes));
    return (bytes + step - 1) / step * step;
}

/* The byte before an array says how far back its block starts. */
static size_t margin_in(const void *block) { return ALIGNMENT - (uintptr_t)block % ALIGNMENT; }
static char *block_of(void *data) { return (char *)data - ((uint8_t *)data)[-1]; }
static void *array_in(char *block) {
    if (!block) return NULL;
    block[margin_in(block) - 1] = (char)margin_in(block);
    return block + margin_in(block);
}

static void *resize(void *context, void *data, size_t bytes) {
    size_t margin = data ? ((uint8_t *)data)[-1] : 0;
    char *block = numpy.realloc(context, data ? block_of(data) : NULL, rounded(bytes) + ALIGNMENT);
    if (block && margin != margin_in(block))
        memmove(block + margin_in(block), block + margin, bytes);
    return array_in(block);
}

static void *zeroed(void *context, size_t count, size_t size) {
    return array_in(numpy.calloc(context, rounded(count * size) + ALIGNMENT, 1));
}

static void *reuse(void *context, size_t bytes) {
    bytes = rounded(bytes);
    for (size_t i = bytes < WORTH_RECYCLING ? 0 : kept_blocks; i--;)
        if (kept[i].bytes == bytes) return withdraw(i);
    return array_in(numpy.malloc(context, bytes + ALIGNMENT));
}

static void keep(void *context, void *data, size_t bytes) {
    if (!data) return;
    bytes = rounded(bytes);
    if (bytes < WORTH_RECYCLING || bytes > MOST_BYTES) {
        numpy.free(context, block_of(data), bytes + ALIGNMENT);
        return;
    }
    while (kept_blocks == MOST_BLOCKS || kept_bytes + bytes > MOST_BYTES) {
        size_t oldest_bytes = kept[0].bytes;
        numpy.free(context, block_of(withdraw(0)), oldest_bytes + ALIGNMENT);
    }
    kept[kept_blocks++] = (struct block){data, bytes};
    kept_bytes += bytes;
}

PyObject *batch_memory_begin(void) {
    static PyDataMem_Handler handler = {.name = "shmreplay", .version = 1};
    static PyObject *capsule;
    if (!capsule) {
        PyDataMem_Handler *own = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
        if (!own) return NULL;
        numpy = own->allocator;
        handler.allocator = (PyDataMemAllocator){numpy.ctx, reuse, zeroed, resize, keep};
        if (!(capsule = PyCapsule_New(&handler, "mem_handler", NULL))) return NULL;
    }
    return PyDataMem_SetHandler(capsule);
}

PyObject *batch_memory_end(PyObject *previous, PyObject *result) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *ours = PyDataMem_SetHandler(previous);
    Py_DECREF(previous);
    if (!ours) Py_CLEAR(result);
    Py_XDECREF(ours);
    if (type) PyErr_Restore(type, error, traceback);
    return result;
}

PyObject *py_in_batch_memory(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!nargs) return PyErr_Format(PyExc_TypeError, "expected a function");
    PyObject *previous = batch_memory_begin();
    if (!previous) return NULL;
    return batch_memory_end(previous, PyObject_Vectorcall(*args, args + 1, nargs - 1, NULL));
}
