#include "python/py_staging.h"

#include "base/linux.h"
#include "base/vectors.h"
#include "queue/room.h"
#include "ring/evict.h"
#include "ring/stored.h"
#include "store/lz4.h"

enum {
    STAGED_BYTES = 1 << 20,
    STAGED_ROWS = 32,
    SMALL_PIECE = 512, /* such are joined first, rather than given an extent each */
    PACKING_COST = 4,  /* beside a copy */
};

/* Packing. The scratch has one of these for each of the ring's stored fields, and then bytes. */

struct packed {
    struct blob blob; /* with no pieces for a field that is not given */
    struct piece only;
    struct reference reference;
};

static bool is_joined(const struct column *column, struct blob blob) {
    return blob.count > 1 && (column->lz4 || blob.bytes / blob.count < SMALL_PIECE);
}

/* Its place among the ring's stored fields, or their number if it is none of them. */
static size_t field_of(const struct ring *ring, const struct column *column) {
    size_t field = field_at(ring, column->offset);
    return column->keeping >= FIXED && field < ring->stored.fields ? field : ring->stored.fields;
}

/* A row before it is packed. */
struct survey {
    u64 bytes[STORES];
    size_t scratch, effort; /* the second for leave_gil */
};

INLINED struct survey survey(const struct ring *ring, const struct values *values, size_t row) {
    struct survey found = {.scratch = ring->stored.fields * sizeof(struct packed)};
    for (Py_ssize_t c = 0; c < values->sources; c++) {
        const struct column *column = &values->form->column[c];
        size_t field = field_of(ring, column);
        if (field == ring->stored.fields) continue;
        struct blob blob = blob_at(values, c, row, &(struct piece){0});
        found.bytes[store_kind(ring, field)] += blob.bytes;
        found.effort += (size_t)blob.bytes * (column->lz4 ? PACKING_COST : 1);
        found.scratch += (size_t)blob.bytes * (is_joined(column, blob) + column->lz4);
    }
    return found;
}

/* Returns the end of the scratch that it has used. */
static char *pack_value(const struct column *column, struct packed *value, char *to) {
    struct blob blob = value->blob;
    value->reference = (struct reference){.length = blob.bytes, .version = STAGED};
    if (blob.unpacked) value->reference.length = blob.unpacked, value->reference.lz4 = true;
    if (is_joined(column, blob)) {
        value->only = (struct piece){to, blob.bytes};
        for (u32 i = 0; i < blob.count; to += blob.pieces[i++].bytes)
            memcpy(to, blob.pieces[i].data, blob.pieces[i].bytes);
        value->blob = blob = (struct blob){&value->only, 1, blob.bytes, 0};
    }
    size_t packed = column->lz4 && blob.bytes ? lz4_pack(blob.pieces->data, blob.bytes, to) : 0;
    if (!packed) return to;
    value->only = (struct piece){to, packed};
    value->blob = (struct blob){&value->only, 1, (u32)packed, 0};
    value->reference.lz4 = true;
    return to + packed;
}

/* A write that waits comes back to the same row, which is then packed already. */
static void pack_row(struct staging *staging, const struct values *values, size_t row) {
    if (staging->values == values && staging->row == row) return;
    const struct ring *ring = &staging->ring->ring;
    struct packed *packed = memset(staging->scratch, 0, ring->stored.fields * sizeof *packed);
    char *to = (char *)(packed + ring->stored.fields);
    memset(staging->row_bytes, 0, sizeof staging->row_bytes);
    for (Py_ssize_t c = 0; c < values->sources; c++) {
        size_t field = field_of(ring, &values->form->column[c]);
        if (field == ring->stored.fields) continue;
        packed[field].blob = blob_at(values, c, row, &packed[field].only);
        to = pack_value(&values->form->column[c], &packed[field], to);
        staging->row_bytes[store_kind(ring, field)] += packed[field].blob.bytes;
    }
    staging->values = values, staging->row = row;
}

/* Before the first row */

void staging_begin(struct staging *staging, Ring *self) {
    memset(staging, 0, offsetof(struct staging, small));
    staging->ring = self;
}

void staging_expect(struct staging *staging, const struct values *values, size_t rows) {
    for (size_t row = 0; row < rows; row++) {
        struct survey found = survey(&staging->ring->ring, values, row);
        staging->scratch_bytes = Py_MAX(staging->scratch_bytes, found.scratch);
        for (int kind = 0; kind < STORES; kind++)
            staging->largest[kind] = Py_MAX(staging->largest[kind], found.bytes[kind]);
    }
}

bool staging_allocate(struct staging *staging) {
    bool is_small = staging->scratch_bytes <= sizeof staging->small;
    staging->scratch = is_small ? staging->small : malloc(staging->scratch_bytes);
    return staging->scratch || PyErr_NoMemory();
}

void staging_end(struct staging *staging) {
    if (staging->turn.until && !staging->ring->base.closing)
        turn_end(staging->ring->queue, &staging->turn);
    if (staging->scratch != staging->small) free(staging->scratch);
}

/* Pages and extents have heads, and holes that are not worth a search stay unused. */
static u64 least_size_for(u64 row_bytes) { return row_bytes + row_bytes / 3; }

/* Whether a row of these sizes would fit each store once the other rows have been evicted. */
static bool is_sure_to_fit(const struct staging *staging, const u64 *bytes,
                           struct shortage *shortage) {
    for (int kind = 0; kind < STORES; kind++) {
        struct store *store = &staging->ring->ring.stored.in[kind];
        u64 row_bytes = bytes[kind] ? bytes[kind] + staging->replaced[kind] : 0;
        u64 size = store_size(store), least = least_size_for(row_bytes);
        if (least > size)
            return *shortage = (struct shortage){store, size, least - size, row_bytes}, false;
    }
    return true;
}

bool staging_is_sure(const struct staging *staging, struct shortage *shortage) {
    return is_sure_to_fit(staging, staging->largest, shortage);
}

void staging_measure(struct staging *staging, const struct values *values, size_t rows) {
    Ring *self = staging->ring;
    for (size_t row = 0; row < rows && !self->base.closing; row++) {
        struct survey found = survey(&self->ring, values, row);
        if (is_sure_to_fit(staging, found.bytes, &(struct shortage){0})) continue;
        PyThreadState *state = leave_gil(&self->base, found.effort);
        pack_row(staging, values, row);
        reenter(&self->base, state);
        for (int kind = 0; kind < STORES; kind++)
            staging->largest[kind] = Py_MAX(staging->largest[kind], staging->row_bytes[kind]);
    }
}

/* Staging */

/* Staged rows take room beside those that they will replace, so they are a small part of the ring.
 */
size_t most_staged_rows(const Ring *self) {
    size_t rows = Py_MIN(STAGED_ROWS, self->ring.capacity / 64);
    return Py_MAX(1, Py_MIN(rows, MOST_STAGED / self->ring.stored.fields));
}

static bool cannot_grow(const struct store *store) { return clock_now() < store->evicts_until; }

/* One call of stage_rows. */
struct attempt {
    struct staging *staging;
    size_t effort;
    PyThreadState *state;
    i64 spared;
    bool may_evict, has_evicted;
    u64 left[STORES]; /* of the row's bytes */
    struct shortage *shortage;
};

/* Cleared rows go first. Then Python is asked for growth, and only if that fails do others go. */
static bool evict_for(struct attempt *attempt, struct shortage *shortage) {
    Ring *self = attempt->staging->ring;
    if (self->queue || self->base.closing) return false;
    if (ring_evict_cleared(&self->ring)) return true;
    if (!cannot_grow(shortage->store)) return false;
    if (!attempt->has_evicted &&
        !(is_sure_to_fit(attempt->staging, attempt->staging->row_bytes, shortage) &&
          ring_can_free(&self->ring, shortage->store, shortage->missing, attempt->spared)))
        return false;
    return attempt->has_evicted = ring_evict_oldest(&self->ring, attempt->spared);
}

static bool stage_piece(struct attempt *attempt, size_t kind, struct chain_ends *chain,
                        struct piece piece) {
    struct staging *staging = attempt->staging;
    Ring *self = staging->ring;
    struct store *store = &self->ring.stored.in[kind];
    for (size_t done = 0;;) {
        u64 size = load_relaxed(&store->size); /* first, or we might answer growth with more */
        size_t added = store_append(store, chain, piece.data + done, piece.bytes - done);
        done += added, attempt->left[kind] -= added;
        if (done == piece.bytes) return true;
        if (!attempt->may_evict) return false;
        if (size != load_relaxed(&store->size)) continue;
        struct shortage shortage = {store, size, attempt->left[kind],
                                    staging->row_bytes[kind] + staging->replaced[kind]};
        reenter(&self->base, attempt->state);
        bool evicted = evict_for(attempt, &shortage);
        attempt->state = evicted ? leave_gil(&self->base, attempt->effort) : NULL;
        if (!evicted) return *attempt->shortage = shortage, false;
    }
}

static bool stage_packed_row(struct attempt *attempt, struct reference *staged) {
    const struct ring *ring = &attempt->staging->ring->ring;
    const struct packed *packed = (const struct packed *)attempt->staging->scratch;
    memcpy(attempt->left, attempt->staging->row_bytes, sizeof attempt->left);
    bool fits = true;
    for (size_t field = 0; field < ring->stored.fields; field++) {
        struct chain_ends chain = {0};
        struct blob blob = packed[field].blob;
        for (u32 i = 0; fits && i < blob.count; i++)
            fits = stage_piece(attempt, store_kind(ring, field), &chain, blob.pieces[i]);
        staged[field] = packed[field].reference, staged[field].first = chain.first;
    }
    return fits;
}

static u64 size_of_stores(const Ring *self) {
    struct store *stores = self->ring.stored.in;
    return store_whole_size(&stores[BUDGET]) + store_whole_size(&stores[GROWING]);
}

static bool has_room_for(const Ring *self, u64 bytes) {
    return stores_used(self) + bytes <= size_of_stores(self);
}

static u64 bytes_of_row(const struct staging *staging) {
    return staging->row_bytes[BUDGET] + staging->row_bytes[GROWING];
}

/* A producer that waits for room would otherwise copy most of its row each time that it looks. */
static bool is_still_short(const struct staging *staging, struct shortage *shortage) {
    struct store *stores = staging->ring->ring.stored.in;
    for (int kind = 0; kind < STORES; kind++) {
        u64 bytes = staging->row_bytes[kind];
        if (!cannot_grow(&stores[kind]) || has_room_for(staging->ring, bytes)) continue;
        *shortage = (struct shortage){&stores[kind], store_size(&stores[kind]), bytes, bytes};
        return true;
    }
    return false;
}

static bool must_give_way(const struct staging *staging) {
    Ring *self = staging->ring;
    u64 saved = self->queue ? turn_room_to_leave(self->queue, &staging->turn) : 0;
    return saved && !has_room_for(self, saved + bytes_of_row(staging));
}

/* Up to a sixteenth of each page may be free and not yet searched. */
static size_t note_progress(struct staging *staging, size_t rows, const struct shortage *shortage) {
    Ring *self = staging->ring;
    if (!self->queue || self->base.closing) return rows;
    if (rows) turn_end(self->queue, &staging->turn);
    else if (!shortage->store || cannot_grow(shortage->store))
        turn_ask(self->queue, &staging->turn,
                 least_size_for(bytes_of_row(staging)) + size_of_stores(self) / 16);
    return rows;
}

size_t stage_rows(struct staging *staging, const struct values *values, size_t first, size_t n,
                  struct reference *staged, i64 spared, struct shortage *shortage) {
    Ring *self = staging->ring;
    if (!n) return 0;
    if (self->queue && staging->values == values && staging->row == first &&
        is_still_short(staging, shortage))
        return note_progress(staging, 0, shortage);
    struct attempt attempt = {staging, .spared = spared, .shortage = shortage};
    size_t rows = 0, done = 0;
    for (u64 bytes = 0; rows < n && bytes < STAGED_BYTES; rows++) {
        struct survey found = survey(&self->ring, values, first + rows);
        bytes += found.bytes[BUDGET] + found.bytes[GROWING], attempt.effort += found.effort;
    }
    attempt.state = leave_gil(&self->base, attempt.effort);
    for (; done < rows; done++, staged += self->ring.stored.fields) {
        attempt.may_evict = !done; /* the earlier rows will free what they replace */
        pack_row(staging, values, first + done);
        if (must_give_way(staging)) break;
        if (stage_packed_row(&attempt, staged)) continue;
        stored_discard(&self->ring, staged, 1);
        break;
    }
    reenter(&self->base, attempt.state);
    return note_progress(staging, done, shortage);
}

PyObject *shortage_as_object(Ring *self, struct shortage shortage) {
    if (!shortage.store) Py_RETURN_NONE;
    if (!is_open(&self->base) || !stores_map_all(self)) return NULL;
    u64 least = least_size_for(shortage.row_bytes);
    if (cannot_grow(shortage.store) && least <= shortage.size) {
        if (self->queue) queue_note_shortage(self->queue);
        Py_RETURN_NONE;
    }
    return Py_BuildValue("KKKKK", shortage.store->file_at, shortage.size, shortage.missing,
                         shortage.row_bytes, least);
}
