/* Taking a value of any length where it lies: nested lists of arrays or texts, or a Ragged.
 * Like a Form, this only says yes or no. */
#include "python/exports.h"

#include "python/py_arrays.h"

enum { MOST_CONVERTED = 256 << 20 }; /* bytes; Python knows whether more would fit */

/* The parts of a call's rows, one for each place on the axes before the one of any length. */
struct parts {
    const struct column *column;
    size_t item_bytes, next, converted_bytes;
    int32_t *lengths;
    struct piece *pieces;
    PyObject *owners; /* a list of whatever the pieces lie in */
};

static bool keep(struct parts *parts, PyObject *owner) {
    bool kept = owner && !PyList_Append(parts->owners, owner);
    Py_XDECREF(owner);
    return kept;
}

/* Memory that lasts as long as the pieces, or NULL. */
static void *kept_memory(struct parts *parts, size_t bytes) {
    PyObject *memory = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    return keep(parts, memory) ? PyBytes_AS_STRING(memory) : NULL;
}

static bool add_part(struct parts *parts, const char *data, size_t length) {
    if (length > LONGEST_VALUE / parts->item_bytes) return false;
    parts->lengths[parts->next] = (int32_t)length;
    parts->pieces[parts->next++] = (struct piece){data, length * parts->item_bytes};
    return true;
}

/* An array of any number of the column's items, in the column's type. */
static const char *take_items(struct parts *parts, PyObject *value, size_t *length) {
    const struct column *column = parts->column;
    struct numbers numbers;
    if (!numbers_of(value, &numbers) || !keep(parts, numbers.owner) ||
        numbers.ndim != 1 + column->ndim ||
        !PyArray_CompareLists(numbers.shape + 1, column->shape, column->ndim))
        return NULL;
    size_t bytes = (*length = (size_t)numbers.shape[0]) * parts->item_bytes;
    if (numbers.type == column->type) return numbers.data;
    char *copy;
    size_t count = bytes / type_size(column->type);
    bool converted = count <= MOST_TO_COPY && (parts->converted_bytes += bytes) <= MOST_CONVERTED &&
                     (copy = kept_memory(parts, bytes)) &&
                     cast(copy, column->type, numbers.data, numbers.type, count) == count;
    return converted ? copy : NULL;
}

/* Python has made or checked each Jpeg. */
static bool is_bytes_for(const struct column *column, PyObject *value) {
    return PyBytes_Check(value) &&
           (column->keeping == BYTES ||
            (column->keeping == JPEG && !strcmp(Py_TYPE(value)->tp_name, "Jpeg")));
}

static bool take_part(struct parts *parts, PyObject *value) {
    size_t length = 0;
    const char *data = NULL;
    if (parts->column->keeping == NUMBERS) data = take_items(parts, value, &length);
    else if (!keep(parts, Py_NewRef(value))) return false;
    else if (parts->column->keeping == TEXT && PyUnicode_Check(value))
        data = PyUnicode_AsUTF8AndSize(value, (Py_ssize_t *)&length);
    else if (is_bytes_for(parts->column, value))
        data = PyBytes_AS_STRING(value), length = (size_t)PyBytes_GET_SIZE(value);
    return data && add_part(parts, data, length);
}

static bool is_sequence(PyObject *value) { return PyList_Check(value) || PyTuple_Check(value); }

static bool is_array_of_objects(PyObject *value) {
    PyArrayObject *array = (PyArrayObject *)value;
    return PyArray_CheckExact(value) && PyArray_TYPE(array) == NPY_OBJECT && PyArray_NDIM(array) &&
           PyArray_ISCARRAY_RO(array);
}

static bool take_parts(struct parts *parts, PyObject *value, const npy_intp *shape, int ndim) {
    if (!ndim) return take_part(parts, value);
    PyArrayObject *array = (PyArrayObject *)value;
    if (is_array_of_objects(value)) {
        if (PyArray_NDIM(array) != ndim || !PyArray_CompareLists(PyArray_DIMS(array), shape, ndim))
            return false;
        for (npy_intp i = 0; i < PyArray_SIZE(array); i++)
            if (!take_part(parts, ((PyObject **)PyArray_DATA(array))[i])) return false;
        return true;
    }
    bool taken = is_sequence(value) && PySequence_Fast_GET_SIZE(value) == shape[0];
    for (Py_ssize_t i = 0; taken && i < shape[0]; i++) {
        PyObject *item = PySequence_GetItem(value, i); /* a finalizer may have changed the list */
        taken = item && take_parts(parts, item, shape + 1, ndim - 1);
        Py_XDECREF(item);
    }
    return taken;
}

static bool is_ragged(PyObject *value) { return !strcmp(Py_TYPE(value)->tp_name, "Ragged"); }

/* An attribute that is an array of int64, which `parts` then keeps. */
static bool take_integers(struct parts *parts, PyObject *ragged, const char *name,
                          struct numbers *numbers) {
    PyObject *array = PyObject_GetAttrString(ragged, name);
    bool taken = array && numbers_of(array, numbers) && keep(parts, numbers->owner);
    Py_XDECREF(array);
    return taken && numbers->type == I64;
}

static bool take_ragged(struct parts *parts, PyObject *ragged, struct numbers lengths,
                        const npy_intp *shape, int ndim, size_t count) {
    struct numbers offsets;
    size_t total, at = 0;
    PyObject *values = PyObject_GetAttrString(ragged, "values");
    const char *data = values ? take_items(parts, values, &total) : NULL;
    Py_XDECREF(values);
    if (!data || lengths.ndim != ndim || !PyArray_CompareLists(lengths.shape, shape, ndim) ||
        !take_integers(parts, ragged, "offsets", &offsets) || offsets.ndim != 1 ||
        (size_t)offsets.shape[0] != count + 1)
        return false;
    for (size_t i = 0, length; i < count; i++, at += length) {
        length = ((const size_t *)lengths.data)[i];
        if (((const size_t *)offsets.data)[i] != at || length > total - at ||
            !add_part(parts, data + at * parts->item_bytes, length))
            return false;
    }
    return at == total && ((const size_t *)offsets.data)[count] == total;
}

static bool take_rows(struct values *values, struct parts *parts, PyObject *value) {
    const struct column *of_lengths = parts->column - 1;
    struct numbers lengths = {0};
    bool ragged = parts->column->keeping == NUMBERS && is_ragged(value);
    if (ragged && !take_integers(parts, value, "lengths", &lengths)) return false;
    npy_intp shape[1 + MAX_DIMS] = {1};
    if (values->batched) {
        shape[0] = ragged ? (lengths.ndim ? lengths.shape[0] : -1)
                   : is_sequence(value) || is_array_of_objects(value) ? PyObject_Length(value)
                                                                      : -1;
        if (shape[0] < 0 || (values->rows >= 0 && values->rows != shape[0])) return false;
        values->rows = shape[0];
    }
    memcpy(shape + 1, of_lengths->shape, (size_t)of_lengths->ndim * sizeof *shape);
    size_t frames = of_lengths->frames, rows = (size_t)shape[0] * frames;
    size_t each = of_lengths->bytes / sizeof(int32_t), count = rows * each;
    size_t bytes = rows * sizeof(struct blob) + count * (sizeof(struct piece) + sizeof(int32_t));
    struct blob *blobs = kept_memory(parts, bytes);
    if (!blobs) return false;
    parts->pieces = (struct piece *)(blobs + rows),
    parts->lengths = (int32_t *)(parts->pieces + count);
    const npy_intp *axes = shape + !values->batched;
    int ndim = of_lengths->ndim + values->batched;
    if (!(ragged ? take_ragged(parts, value, lengths, axes, ndim, count)
                 : take_parts(parts, value, axes, ndim)) ||
        parts->next != count)
        return false;
    for (size_t row = 0; row < rows; row++) {
        size_t total = 0;
        for (size_t i = 0; i < each; i++) total += parts->pieces[row * each + i].bytes;
        if (total > LONGEST_VALUE) return false;
        blobs[row] = (struct blob){parts->pieces + row * each, (u32)each, (u32)total, 0};
    }
    struct source *source = &values->source[values->sources];
    source[0] = (struct source){{.data = (char *)(parts->lengths + (frames - 1) * each)},
                                frames * of_lengths->bytes};
    source[1] =
        (struct source){{.data = (char *)(blobs + frames - 1), .owner = Py_NewRef(parts->owners)},
                        frames * sizeof *blobs};
    values->sources += 2;
    return true;
}

bool take_any_length(struct values *values, PyObject *value) {
    const struct column *column = &values->form->column[values->sources + 1];
    if (values->sources + 1 == values->form->columns || column->keeping <= FIXED) return false;
    struct parts parts = {column, type_size(column->type), .owners = PyList_New(0)};
    for (int axis = 0; axis < column->ndim; axis++) parts.item_bytes *= (size_t)column->shape[axis];
    bool taken = parts.owners && take_rows(values, &parts, value);
    Py_XDECREF(parts.owners);
    if (!taken) forget_error();
    return taken;
}
