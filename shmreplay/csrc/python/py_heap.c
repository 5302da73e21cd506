#include "python/py_heap.h"

#include "base/faults.h"
#include "python/py_arrays.h"
#include "ring/remove.h"

/* Offsets into the segment, but `birth_at` into a row. */
struct heap {
    u64 cursor_at, bytes_at, size, birth_at;
    _Atomic i64 *cursor;
    char *bytes;
};

static bool place_heap(Ring *self, struct heap *heap) {
    u64 size = self->base.mapping->size;
    if (heap->cursor_at % 8 || heap->cursor_at > size - 8 || heap->bytes_at > size || !heap->size ||
        heap->size > size - heap->bytes_at || heap->birth_at > self->ring.stride - 8)
        return PyErr_Format(PyExc_ValueError, "not a heap");
    heap->cursor = (_Atomic i64 *)(self->base.mapping->base + heap->cursor_at);
    heap->bytes = self->base.mapping->base + heap->bytes_at;
    return true;
}

/* Where so many bytes start, and how many of them come before the heap wraps round. */
static size_t before_the_end(const struct heap *heap, i64 position, size_t n, char **start) {
    u64 at = (u64)position % heap->size;
    *start = heap->bytes + at;
    return n < heap->size - at ? n : heap->size - at;
}

static bool are_pieces(PyObject *pieces, PyObject *checksums, u64 *bytes) {
    bool good = PyList_GET_SIZE(pieces) == PyList_GET_SIZE(checksums);
    for (Py_ssize_t i = 0; good && i < PyList_GET_SIZE(pieces); i++) {
        PyObject *piece = PyList_GET_ITEM(pieces, i);
        good = PyBytes_Check(piece) && PyLong_CheckExact(PyList_GET_ITEM(checksums, i));
        *bytes += good ? (u64)PyBytes_GET_SIZE(piece) : 0;
    }
    return good;
}

PyObject *py_heap_store(Ring *self, PyObject *args) {
    struct heap heap;
    PyObject *pieces, *checksums;
    if (!PyArg_ParseTuple(args, "(KKKK)O!O!", &heap.cursor_at, &heap.bytes_at, &heap.size,
                          &heap.birth_at, &PyList_Type, &pieces, &PyList_Type, &checksums))
        return NULL;
    u64 bytes = 0;
    if (!are_pieces(pieces, checksums, &bytes) || bytes > heap.size)
        return PyErr_Format(PyExc_ValueError, "not pieces for this heap");
    npy_intp n = PyList_GET_SIZE(pieces);
    PyObject *result = PyArray_SimpleNew(2, ((npy_intp[]){n, 2}), NPY_INT64);
    if (!result || !may_write(&self->base) || !place_heap(self, &heap))
        return Py_XDECREF(result), NULL;
    u64 *reference = PyArray_DATA((PyArrayObject *)result);
    u64 position = (u64)atomic_fetch_add(heap.cursor, (i64)bytes);
    fence_after_locked_instruction();
    FAULT("heap: stretch taken");
    ring_evict(&self->ring, heap.birth_at, (i64)(position + bytes - heap.size));
    for (npy_intp i = 0; i < n; i++) {
        const char *piece = PyBytes_AS_STRING(PyList_GET_ITEM(pieces, i));
        size_t length = (size_t)PyBytes_GET_SIZE(PyList_GET_ITEM(pieces, i));
        char *start;
        size_t first = before_the_end(&heap, (i64)position, length, &start);
        memcpy(start, piece, first);
        memcpy(heap.bytes, piece + first, length - first);
        *reference++ = position;
        *reference++ =
            length << 32 | (u32)PyLong_AsUnsignedLongLongMask(PyList_GET_ITEM(checksums, i));
        position += length;
    }
    return result;
}

PyObject *py_heap_fetch(Ring *self, PyObject *args) {
    struct heap heap;
    i64 position;
    u32 length;
    if (!PyArg_ParseTuple(args, "(KKKK)LI", &heap.cursor_at, &heap.bytes_at, &heap.size,
                          &heap.birth_at, &position, &length))
        return NULL;
    if (length > heap.size) Py_RETURN_NONE;
    PyObject *result = PyBytes_FromStringAndSize(NULL, length);
    if (!result || !seated(&self->base) || !place_heap(self, &heap))
        return Py_XDECREF(result), NULL;
    char *start;
    size_t first = before_the_end(&heap, position, length, &start);
    memcpy(PyBytes_AS_STRING(result), start, first);
    memcpy(PyBytes_AS_STRING(result) + first, heap.bytes, length - first);
    atomic_thread_fence(memory_order_acquire);
    if (position >= (i64)((u64)atomic_load(heap.cursor) - heap.size)) return result;
    Py_DECREF(result);
    Py_RETURN_NONE;
}
