/* malloc returns a large free block to the kernel, and the next batch then faults in every page
 * again, which takes ten times as long as filling it. This is a NumPy memory handler that keeps
 * the newest such blocks, and leaves all else to NumPy's own. The GIL guards it. */
#include "python/py_recycling.h"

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

static void *reuse(void *context, size_t bytes) {
    for (size_t i = kept_blocks; i--;)
        if (kept[i].bytes == bytes) return withdraw(i);
    return numpy.malloc(context, bytes);
}

static void keep(void *context, void *data, size_t bytes) {
    if (!data || bytes < WORTH_RECYCLING || bytes > MOST_BYTES) {
        numpy.free(context, data, bytes);
        return;
    }
    while (kept_blocks == MOST_BLOCKS || kept_bytes + bytes > MOST_BYTES) {
        size_t oldest_bytes = kept[0].bytes;
        numpy.free(context, withdraw(0), oldest_bytes);
    }
    kept[kept_blocks++] = (struct block){data, bytes};
    kept_bytes += bytes;
}

PyObject *recycling_begin(void) {
    static PyDataMem_Handler handler = {.name = "shmreplay", .version = 1};
    static PyObject *capsule;
    if (!capsule) {
        PyDataMem_Handler *own = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
        if (!own) return NULL;
        numpy = own->allocator;
        handler.allocator =
            (PyDataMemAllocator){numpy.ctx, reuse, numpy.calloc, numpy.realloc, keep};
        if (!(capsule = PyCapsule_New(&handler, "mem_handler", NULL))) return NULL;
    }
    return PyDataMem_SetHandler(capsule);
}

bool recycling_end(PyObject *previous) {
    PyObject *ours = PyDataMem_SetHandler(previous);
    Py_DECREF(previous);
    Py_XDECREF(ours);
    return ours;
}
