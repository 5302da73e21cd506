/* The methods of Ring that take rows out of an outbox, and store them in another ring. */
#include "python/exports.h"

#include "python/write_rows.h"

PyObject *py_use_gate(Ring *self, PyObject *args) {
    Py_ssize_t at;
    if (!PyArg_ParseTuple(args, "n", &at) || !is_open(&self->base)) return NULL;
    if (at < SEATS_END || at % 8 || (size_t)at > self->base.mapping->size - sizeof(struct gate))
        return PyErr_Format(PyExc_IndexError, "no gate at %zd", at);
    self->ring.gate = (struct gate *)(self->base.mapping->base + at);
    Py_RETURN_NONE;
}

PyObject *py_give_up_ids(Ring *self, PyObject *args) {
    i64 id, end;
    if (!PyArg_ParseTuple(args, "LL", &id, &end) || !seated(&self->base) || !stores_map_all(self))
        return NULL;
    seats_patrol(&self->base.seats, MID_CALL);
    while (id < end && outbox_give_up(&self->ring, id)) id++;
    Py_RETURN_NONE;
}

PyObject *py_pack(Ring *self, PyObject *args) {
    struct parcel parcel = {0};
    Py_ssize_t most_bytes;
    if (!PyArg_ParseTuple(args, "LLn", &parcel.start, &parcel.end, &most_bytes) ||
        !seated(&self->base))
        return NULL;
    outbox_measure(&self->ring, &parcel, (size_t)most_bytes);
    size_t row_bytes = parcel.rows * self->ring.stride;
    char *to;
    PyObject *bytes = new_vector((npy_intp)(row_bytes + parcel.value_bytes), NPY_UINT8, &to);
    if (!bytes || !seated(&self->base)) return Py_XDECREF(bytes), NULL;
    PyThreadState *state = leave_gil(&self->base, row_bytes + parcel.value_bytes);
    bool is_whole = outbox_copy(&self->ring, parcel, to, to + row_bytes);
    reenter(&self->base, state);
    if (is_whole) return Py_BuildValue("LnN", parcel.end, (Py_ssize_t)parcel.rows, bytes);
    Py_DECREF(bytes);
    return PyErr_Format(FormatError, "the buffer is damaged: a row has lost its values");
}

struct packed_value {
    struct blob blob;
    struct piece piece;
};

/* A column for the bytes before the references, one for those after, and one for each value. */
static bool describe_rows(const struct ring *ring, struct values *values, const char *rows,
                          struct piece all, struct packed_value *packed) {
    struct column *column = values->form->column;
    struct source *source = values->source;
    size_t fields = ring->stored.fields, stride = ring->stride;
    size_t start = ring->episodes ? offsetof(struct step, reward) : sizeof(struct row);
    size_t references = fields ? ring->stored.references_at : stride;
    size_t rest = references + fields * sizeof(struct reference);
    *column++ = (struct column){.offset = start, .bytes = references - start};
    *source++ = (struct source){{.data = rows + start}, stride};
    *column++ = (struct column){.offset = rest, .bytes = stride - rest};
    *source++ = (struct source){{.data = rows + rest}, stride};
    for (size_t field = 0; field < fields; field++) {
        size_t offset = references + field * sizeof(struct reference);
        *column++ = (struct column){.offset = offset, .keeping = BYTES};
        *source++ = (struct source){{.data = (const char *)packed}, sizeof *packed};
        for (size_t row = 0; row < (size_t)values->rows; row++, packed++) {
            struct sent_reference sent;
            memcpy(&sent, rows + row * stride + offset, sizeof sent);
            if (sent.bytes > all.bytes || sent.at > all.bytes - sent.bytes ||
                sent.length > LONGEST_VALUE)
                return PyErr_Format(FormatError, "these rows are damaged: one lacks its values");
            packed->piece = (struct piece){all.data + sent.at, sent.bytes};
            packed->blob = (struct blob){&packed->piece, 1, sent.bytes, sent.lz4 ? sent.length : 0};
        }
    }
    return true;
}

PyObject *py_unpack(Ring *self, PyObject *args) {
    PyObject *row_array, *value_array, *leaf_values, *links, *claimed, *ids, *timeout;
    if (!PyArg_ParseTuple(args, "OOOOOOO", &row_array, &value_array, &leaf_values, &links, &claimed,
                          &ids, &timeout))
        return NULL;
    npy_intp n = -1, value_bytes = -1;
    struct pass pass = {0};
    if (!(pass.ids = array_data(ids, NPY_INT64, &n, true)) ||
        !(pass.claimed = array_data(claimed, NPY_INT64, &n, true)))
        return NULL;
    const char *rows =
        array_data(row_array, NPY_UINT8, &(npy_intp){n * (npy_intp)self->ring.stride}, false);
    const char *all = rows ? array_data(value_array, NPY_UINT8, &value_bytes, false) : NULL;
    if (!all || !parse_leaf_values(&pass.rows, leaf_values, n) ||
        (self->ring.episodes && !parse_links(&pass.rows, links, n)))
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "expected one for each");
    Py_ssize_t columns = 2 + self->ring.stored.fields;
    struct column column[columns];
    struct source sources[columns];
    Form form = {.columns = columns, .column = column};
    struct values values = {.form = &form, .rows = n, .sources = columns, .source = sources};
    struct packed_value *packed = PyMem_New(struct packed_value, n * self->ring.stored.fields + 1);
    if (!packed) return PyErr_NoMemory();
    pass.values = &values, pass.n = (size_t)n;
    bool written = describe_rows(&self->ring, &values, rows,
                                 (struct piece){all, (size_t)value_bytes}, packed) &&
                   write_all(write_of(self, timeout, 0, &pass));
    PyMem_Free(packed);
    return written ? Py_NewRef(Py_None) : NULL;
}
