#include "python/py_store.h"

#include "python/py_arrays.h"
#include "base/linux.h"
#include "queue/room.h"
#include "store/lz4.h"

PyObject *py_load_lz4(PyObject *module, PyObject *args) {
    const char *library, *problem;
    if (!PyArg_ParseTuple(args, "y", &library)) return NULL;
    if (lz4_is_loaded() || !(problem = lz4_load(library))) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ImportError, "cannot use the lz4 package's codec: %s", problem);
}

PyObject *py_store_heads_bytes(PyObject *module, PyObject *args) {
    u64 pages;
    if (!PyArg_ParseTuple(args, "K", &pages)) return NULL;
    return PyLong_FromSize_t(store_head_bytes(FULL_BITS) + store_head_bytes(pages));
}

bool stores_open(Ring *self, PyObject *places) {
    struct ring *ring = &self->ring;
    u64 at, pages, size = self->base.mapping->size;
    u32 page_bytes;
    if (places == Py_None) return true;
    if (!PyArg_ParseTuple(places, "IIIKKI", &ring->stored.references_at, &ring->stored.fields,
                          &ring->stored.budgeted, &at, &pages, &page_bytes))
        return false;
    u64 budget_at = at + store_head_bytes(FULL_BITS),
        pages_at = budget_at + store_head_bytes(pages);
    if (ring->stored.fields - 1 >= MOST_STAGED || ring->stored.references_at % 8 ||
        ring->stored.references_at + ring->stored.fields * sizeof(struct reference) >
            ring->stride ||
        page_bytes < 256 || page_bytes > LARGEST_PAGE || page_bytes & (page_bytes - 1) ||
        at % 128 || at > size || pages_at > size || pages > (size - pages_at) / page_bytes ||
        region_of(pages * page_bytes) >= REGIONS)
        return PyErr_Format(PyExc_ValueError, "the stores do not fit their segment");
    if (!(ring->stored.in = PyMem_Calloc(STORES, sizeof(struct store)))) return PyErr_NoMemory();
    char *base = self->base.mapping->base;
    for (int kind = 0; kind < STORES; kind++) {
        struct store *store = &ring->stored.in[kind];
        u32 first = kind == BUDGET ? 0 : Py_MIN(ring->stored.budgeted, ring->stored.fields);
        store->seats = ring->seats;
        store->is_on_disk = self->base.mapping->is_random;
        store->head = (struct store_head *)(base + (kind == BUDGET ? budget_at : at));
        store->page_bytes = kind == BUDGET ? page_bytes : LARGEST_PAGE;
        store->rows.first = (char *)&references_at(ring, 0)[first];
        store->rows.capacity = ring->capacity, store->rows.stride = ring->stride;
        store->rows.fields = ring->stored.fields - first;
    }
    store_use_pages(&ring->stored.in[BUDGET], base + pages_at, pages * page_bytes);
    ring->stored.in[GROWING].full_bits = FULL_BITS;
    ring->stored.in[GROWING].file_at = (size + LARGEST_PAGE - 1) / LARGEST_PAGE * LARGEST_PAGE;
    store_size(&ring->stored.in[GROWING]);
    return stores_are_whole(self);
}

void stores_close(Ring *self) {
    if (self->ring.stored.in) store_close(&self->ring.stored.in[GROWING]);
}

bool stores_are_whole(Ring *self) {
    return !self->ring.stored.in || !self->ring.stored.in[GROWING].is_cut_short ||
           PyErr_Format(FormatError, "the buffer is truncated or damaged: its store is cut short");
}

bool stores_map_all(Ring *self) {
    if (!self->ring.stored.in) return true;
    struct store *store = &self->ring.stored.in[GROWING];
    u64 size = store_whole_size(store);
    if (store_size(store) >= size) return true;
    if (!stores_are_whole(self)) return false;
    if (store_map(store, size, false) == size) return store_size(store), true;
    raise_cannot_map(
        PyUnicode_FromFormat("this process cannot map the buffer's %llu bytes of values, so it "
                             "can only read them; raise its limit on address space (ulimit -v)",
                             size));
    return false;
}

u64 stores_used(const Ring *self) {
    u64 used = 0;
    for (u32 number = 0; number < seats_used(&self->base.seats); number++)
        used += (u64)load_relaxed(&self->base.seats.all[number].stored);
    return (i64)used < 0 ? 0 : used;
}

static bool has_stores(Ring *self) {
    return seated(&self->base) &&
           (self->ring.stored.in || PyErr_Format(PyExc_TypeError, "this ring has no store"));
}

PyObject *py_map_store(Ring *self, PyObject *args) {
    u64 size;
    if (!PyArg_ParseTuple(args, "K", &size) || !has_stores(self)) return NULL;
    return PyLong_FromUnsignedLongLong(store_map(&self->ring.stored.in[GROWING], size, true));
}

PyObject *py_grow(Ring *self, PyObject *args) {
    u64 size;
    if (!PyArg_ParseTuple(args, "K", &size) || !has_stores(self)) return NULL;
    ring_begin(&self->ring);
    store_grow(&self->ring.stored.in[GROWING], size);
    ring_end(&self->ring);
    Py_RETURN_NONE;
}

PyObject *py_make_do(Ring *self, PyObject *args) {
    int grows;
    double seconds;
    u64 row_bytes;
    if (!PyArg_ParseTuple(args, "pdK", &grows, &seconds, &row_bytes) || !has_stores(self))
        return NULL;
    struct store *store = &self->ring.stored.in[grows ? GROWING : BUDGET];
    i64 now = clock_now();
    bool has_waited = now >= store->evicts_until;
    store->evicts_until = now + (i64)(seconds * 1e9);
    seats_patrol(&self->base.seats, MID_CALL);
    if (self->queue && has_waited) queue_make_do(self->queue, store, row_bytes);
    Py_RETURN_NONE;
}

PyObject *py_store_totals(Ring *self, PyObject *unused) {
    if (!is_open(&self->base)) return NULL;
    struct store *stores = self->ring.stored.in;
    u64 grown = stores ? store_whole_size(&stores[GROWING]) : 0;
    u64 size = stores ? grown + stores[BUDGET].size : 0;
    return Py_BuildValue("KKK", grown, size - Py_MIN(stores_used(self), size),
                         (u64)self->ring.head->evicted_early);
}

PyObject *py_stored_bytes(Ring *self, PyObject *args) {
    u32 field;
    PyObject *array;
    npy_intp words = -1;
    const struct reference *references;
    if (!PyArg_ParseTuple(args, "IO", &field, &array) ||
        !(references = array_data(array, NPY_INT64, &words, false)) || !seated(&self->base))
        return NULL;
    if (field >= self->ring.stored.fields) return PyErr_Format(PyExc_IndexError, "no such field");
    i64 total = 0;
    for (npy_intp i = 0; i < words / 2; i++) {
        size_t most = Py_MIN((size_t)references[i].length, (size_t)LONGEST_VALUE);
        i64 bytes = store_copy(store_of(&self->ring, field), references[i], NULL, most);
        if (bytes > 0) total += bytes;
    }
    return PyLong_FromLongLong(total);
}
