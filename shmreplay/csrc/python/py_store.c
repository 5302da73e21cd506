#include "python/py_store.h"

#include "python/py_arrays.h"
#include "base/linux.h"
#include "queue/room.h"
#include "ring/remove.h"
#include "ring/stored.h"
#include "store/lz4.h"

enum {
    STAGED_BYTES = 1 << 20,
    STAGED_ROWS = 32,
    SMALL_VALUE = 16 << 10,
    SMALL_PIECE = 512, /* such are joined first, rather than given an extent each */
    PACKING_COST = 4,  /* beside a copy */
};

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
        store->head = (struct store_head *)(base + (kind == BUDGET ? budget_at : at));
        store->page_bytes = kind == BUDGET ? page_bytes : LARGEST_PAGE;
        store->rows.first = (char *)&references_at(ring, 0)[first];
        store->rows.capacity = ring->capacity, store->rows.stride = ring->stride;
        store->rows.fields = ring->stored.fields - first;
    }
    store_use_pages(&ring->stored.in[BUDGET], base + pages_at, pages * page_bytes);
    ring->stored.in[GROWING].full_bits = FULL_BITS;
    ring->stored.in[GROWING].file_at = (size + LARGEST_PAGE - 1) / LARGEST_PAGE * LARGEST_PAGE;
    return stores_catch_up(self);
}

bool stores_catch_up(Ring *self) {
    if (self->ring.stored.in) store_size(&self->ring.stored.in[GROWING]);
    return stores_are_mapped(self);
}

void stores_close(Ring *self) {
    if (self->ring.stored.in) store_close(&self->ring.stored.in[GROWING]);
}

bool stores_are_mapped(Ring *self) {
    int trouble = self->ring.stored.in ? self->ring.stored.in[GROWING].trouble : 0;
    if (trouble == ENODATA)
        return PyErr_Format(FormatError,
                            "the buffer is truncated or damaged: its store is cut short");
    return !trouble || (errno = trouble, PyErr_SetFromErrno(PyExc_OSError));
}

/* Staged rows take room beside those that they will replace, so they are a small part of the ring.
 */
size_t most_staged_rows(const Ring *self) {
    size_t rows = Py_MIN(STAGED_ROWS, self->ring.capacity / 64);
    return Py_MAX(1, Py_MIN(rows, MOST_STAGED / self->ring.stored.fields));
}

/* Pages and extents have heads, and holes that are not worth a search stay unused. */
static u64 least_size_for(u64 row_bytes) { return row_bytes + row_bytes / 3; }

/* Cleared rows go first. Then Python is asked for growth, and only if that fails do others go. */
static bool evict_for(Ring *self, struct shortage shortage, i64 spared) {
    if (self->queue || self->base.closing) return false;
    if (ring_evict_cleared(&self->ring)) return true;
    return clock_now() < shortage.store->evicts_until &&
           least_size_for(shortage.row_bytes) <= shortage.size &&
           ring_evict_oldest(&self->ring, spared);
}

struct staging {
    Ring *ring;
    char *scratch;
    size_t effort; /* for leave_gil */
    PyThreadState *state;
    i64 spared;
    bool may_evict;
    u64 row_bytes[STORES];
    struct shortage *shortage;
};

static bool stage_piece(struct staging *staging, struct store *store, struct chain_ends *chain,
                        struct piece piece, size_t later_bytes) {
    Ring *self = staging->ring;
    for (size_t done = 0;;) {
        u64 size = load_relaxed(&store->size); /* first, or we might answer growth with more */
        done += store_append(store, chain, piece.data + done, piece.bytes - done);
        if (done == piece.bytes) return true;
        if (!staging->may_evict) return false;
        if (size != load_relaxed(&store->size)) continue;
        struct shortage shortage = {store, size, piece.bytes - done + later_bytes,
                                    staging->row_bytes[store - self->ring.stored.in], false};
        reenter(&self->base, staging->state);
        bool evicted = evict_for(self, shortage, staging->spared);
        staging->state = evicted ? leave_gil(&self->base, staging->effort) : NULL;
        if (!evicted) return *staging->shortage = shortage, false;
    }
}

static bool is_joined(const struct column *column, struct blob blob) {
    return blob.count > 1 && (column->lz4 || blob.bytes / blob.count < SMALL_PIECE);
}

static bool stage_value(struct staging *staging, const struct column *column, struct blob blob,
                        struct store *store, struct reference *reference) {
    *reference = (struct reference){.length = blob.bytes, .version = STAGED};
    struct piece only = {staging->scratch, 0};
    if (is_joined(column, blob)) {
        for (u32 i = 0; i < blob.count; only.bytes += blob.pieces[i++].bytes)
            memcpy(staging->scratch + only.bytes, blob.pieces[i].data, blob.pieces[i].bytes);
        blob.pieces = &only, blob.count = 1;
    }
    char *to = staging->scratch + only.bytes;
    size_t packed = column->lz4 && blob.bytes ? lz4_pack(blob.pieces->data, blob.bytes, to) : 0;
    if (packed) only = (struct piece){to, packed}, blob = (struct blob){&only, 1, (u32)packed};
    reference->lz4 = packed > 0;
    staging->row_bytes[store - staging->ring->ring.stored.in] += blob.bytes;
    struct chain_ends chain = {0};
    bool staged = true;
    for (u32 i = 0; staged && i < blob.count; i++)
        staged = stage_piece(staging, store, &chain, blob.pieces[i],
                             blob.bytes -= (u32)blob.pieces[i].bytes);
    reference->first = chain.first;
    return staged;
}

static bool stage_row(struct staging *staging, const struct values *values, size_t row,
                      struct reference *staged) {
    const struct ring *ring = &staging->ring->ring;
    memset(staged, 0, ring->stored.fields * sizeof *staged);
    memset(staging->row_bytes, 0, sizeof staging->row_bytes);
    for (Py_ssize_t c = 0; c < values->sources; c++) {
        const struct column *column = &values->form->column[c];
        size_t field = field_at(ring, column->offset);
        struct piece only;
        if (column->keeping >= FIXED && field < ring->stored.fields &&
            !stage_value(staging, column, blob_at(values, c, row, &only), store_of(ring, field),
                         &staged[field]))
            return false;
    }
    return true;
}

/* Returns how many of these rows to stage at once, with their effort and the scratch they need. */
static size_t survey(const struct values *values, size_t first, size_t n, size_t *effort,
                     size_t *scratch) {
    size_t rows = 0;
    for (size_t bytes = 0; rows < n && bytes < STAGED_BYTES; rows++) {
        for (Py_ssize_t c = 0; c < values->sources; c++) {
            const struct column *column = &values->form->column[c];
            if (column->keeping < FIXED) continue;
            struct blob blob = blob_at(values, c, first + rows, &(struct piece){0});
            bytes += blob.bytes, *effort += (size_t)blob.bytes * (column->lz4 ? PACKING_COST : 1);
            *scratch =
                Py_MAX(*scratch, (size_t)blob.bytes * (is_joined(column, blob) + column->lz4));
        }
    }
    return rows;
}

size_t stage_rows(Ring *self, const struct values *values, size_t first, size_t n,
                  struct reference *staged, i64 spared, struct shortage *shortage) {
    char small[SMALL_VALUE];
    struct staging staging = {self, .spared = spared, .shortage = shortage};
    size_t scratch = 0, done = 0;
    n = survey(values, first, n, &staging.effort, &scratch);
    staging.scratch = scratch <= sizeof small ? small : malloc(scratch);
    if ((shortage->no_memory = !staging.scratch)) return 0;
    staging.state = leave_gil(&self->base, staging.effort);
    for (; done < n; done++, staged += self->ring.stored.fields) {
        staging.may_evict = !done; /* the earlier rows will free what they replace */
        if (stage_row(&staging, values, first + done, staged)) continue;
        stored_discard(&self->ring, staged, 1);
        break;
    }
    reenter(&self->base, staging.state);
    if (staging.scratch != small) free(staging.scratch);
    return done;
}

PyObject *shortage_as_object(Ring *self, struct shortage shortage) {
    if (shortage.no_memory) return PyErr_NoMemory();
    if (!shortage.store) Py_RETURN_NONE;
    if (!stores_are_mapped(self)) return NULL;
    u64 least = least_size_for(shortage.row_bytes);
    bool is_settled = clock_now() < shortage.store->evicts_until && least <= shortage.size;
    if (is_settled) Py_RETURN_NONE;
    return Py_BuildValue("KKKK", shortage.store->file_at, shortage.size, shortage.missing, least);
}

static bool has_stores(Ring *self) {
    return seated(&self->base) &&
           (self->ring.stored.in || PyErr_Format(PyExc_TypeError, "this ring has no store"));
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
    if (!PyArg_ParseTuple(args, "pd", &grows, &seconds) || !has_stores(self)) return NULL;
    self->ring.stored.in[grows ? GROWING : BUDGET].evicts_until =
        clock_now() + (i64)(seconds * 1e9);
    seats_patrol(&self->base.seats, MID_CALL);
    if (self->queue) queue_make_do(self->queue);
    Py_RETURN_NONE;
}

PyObject *py_store_totals(Ring *self, PyObject *unused) {
    if (!is_open(&self->base)) return NULL;
    struct store *stores = self->ring.stored.in;
    u64 grown = stores ? store_size(&stores[GROWING]) : 0, used = 0;
    u64 size = stores ? grown + stores[BUDGET].size : 0;
    for (u32 number = 0; stores && number < seats_used(&self->base.seats); number++)
        used += (u64)load_relaxed(&self->base.seats.all[number].stored);
    return Py_BuildValue("KKK", grown, (i64)used < 0 ? size : size - Py_MIN(used, size),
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
