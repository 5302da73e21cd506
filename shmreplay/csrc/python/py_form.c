/* Form: the fast path from a call's arguments to a row's bytes. It only ever says yes or no. */
#include "python/py_form.h"

#include "python/exports.h"
#include "python/py_arrays.h"
#include "base/vectors.h"
#include "store/lz4.h"

enum { TILE = 32, MAX_COLUMNS = 2048 };

static bool parse_column(PyObject *spec, struct column *column) {
    Py_ssize_t offset, frames;
    PyArray_Descr *descr;
    PyObject *shape;
    size_t count;
    int keeping = IN_ROW, lz4 = false;
    if (!PyArg_ParseTuple(spec, "nO!O!n|ip", &offset, &PyArrayDescr_Type, &descr, &PyTuple_Type,
                          &shape, &frames, &keeping, &lz4) ||
        !parse_shape(shape, &column->ndim, column->shape, &count))
        return false;
    column->type = type_of(descr), column->numpy_type = descr->type_num;
    if (column->type == NO_TYPE || offset < (Py_ssize_t)sizeof(struct row) || frames < 1 ||
        count % (size_t)frames)
        return PyErr_Format(PyExc_ValueError, "not a column: %R", spec);
    column->offset = (size_t)offset;
    column->frames = (size_t)frames;
    column->bytes = count / column->frames * type_size(column->type);
    column->keeping = (enum keeping)keeping, column->lz4 = lz4;
    bool good = keeping == IN_ROW ||
                (keeping <= JPEG && column->bytes - 1 < LONGEST_VALUE &&
                 (frames == 1 || keeping <= FIXED) && (keeping != LENGTHS || column->type == I32));
    if (keeping > FIXED) column->bytes = sizeof(struct blob);
    return (good && (!lz4 || lz4_is_loaded())) ||
           PyErr_Format(PyExc_ValueError, "not a column for a store: %R", spec);
}

static bool note_places(Form *self) {
    bool good = (self->places = PyDict_New());
    for (Py_ssize_t i = 0; good && i < PyTuple_GET_SIZE(self->names); i++) {
        PyObject *place = PyLong_FromSsize_t(i);
        good = place && !PyDict_SetItem(self->places, PyTuple_GET_ITEM(self->names, i), place);
        Py_XDECREF(place);
    }
    return good;
}

static PyObject *form_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *names, *structures, *columns;
    int whole_stacks = false;
    if (!PyArg_ParseTuple(args, "O!O!O!|p", &PyTuple_Type, &names, &PyTuple_Type, &structures,
                          &PyTuple_Type, &columns, &whole_stacks))
        return NULL;
    Py_ssize_t arguments = PyTuple_GET_SIZE(names), n = PyTuple_GET_SIZE(columns);
    if (arguments != PyTuple_GET_SIZE(structures) || !arguments || arguments > n || n > MAX_COLUMNS)
        return PyErr_Format(PyExc_ValueError, "not a form");
    Form *self = (Form *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->names = Py_NewRef(names);
    self->structures = Py_NewRef(structures);
    self->columns = n;
    self->whole_stacks = whole_stacks;
    bool good =
        ((self->column = PyMem_New(struct column, n)) || PyErr_NoMemory()) && note_places(self);
    for (Py_ssize_t i = 0; good && i < n; i++) {
        struct column *column = &self->column[i];
        if (!(good = parse_column(PyTuple_GET_ITEM(columns, i), column))) break;
        bool in_store = column->keeping >= FIXED;
        if (column->keeping > FIXED && i) column->frames = column[-1].frames;
        size_t in_row = in_store ? sizeof(struct reference) : column->bytes;
        self->extent = Py_MAX(self->extent, column->offset + in_row);
        self->stored_fields += in_store;
        self->stack = Py_MAX(self->stack, column->frames);
    }
    if (!good) Py_CLEAR(self);
    return (PyObject *)self;
}

static void form_dealloc(Form *self) {
    Py_XDECREF(self->names);
    Py_XDECREF(self->structures);
    Py_XDECREF(self->places);
    PyMem_Free(self->column);
    Py_TYPE(self)->tp_free(self);
}

bool values_scatter(const struct values *values, char *block, size_t size, size_t first,
                    const i64 *lanes) {
    for (Py_ssize_t c = 0; c < values->sources; c++) {
        const struct column *column = &values->form->column[c];
        const struct source *source = &values->source[c];
        if (column->offset > size) return false;
        size_t bytes = column->bytes, room = bytes ? (size - column->offset) / bytes : 0;
        for (Py_ssize_t i = 0; bytes && i < values->rows; i++) {
            size_t row = first + (size_t)lanes[i];
            if (row >= room) return false;
            copy_bytes(block + column->offset + row * bytes,
                       source->numbers.data + i * source->step, bytes);
        }
    }
    return true;
}

static PyObject *form_scatter(Form *self, PyObject *args) {
    PyObject *block_array, *positional, *named, *lane_array;
    int batched;
    Py_ssize_t first;
    if (!PyArg_ParseTuple(args, "OOOpnO", &block_array, &positional, &named, &batched, &first,
                          &lane_array))
        return NULL;
    npy_intp size = -1, rows = -1;
    char *block = array_data(block_array, NPY_UINT8, &size, true);
    const i64 *lanes = block ? array_data(lane_array, NPY_INT64, &rows, false) : NULL;
    if (!lanes) return NULL;
    struct values values;
    struct source sources[self->columns];
    if (!values_take_call(&values, self, positional, named, batched, sources)) Py_RETURN_FALSE;
    bool stored =
        values.rows == rows && values_scatter(&values, block, (size_t)size, (size_t)first, lanes);
    values_release(&values);
    return PyBool_FromLong(stored);
}

static PyMethodDef form_methods[] = {
    METHOD("scatter", form_scatter, METH_VARARGS),
    {0},
};

PyTypeObject FormType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmreplay._core.Form",
    .tp_basicsize = sizeof(Form),
    .tp_new = form_new,
    .tp_dealloc = (destructor)form_dealloc,
    .tp_methods = form_methods,
};

static bool shape_fits(struct values *values, const struct column *column,
                       const struct numbers *numbers) {
    const npy_intp *shape = numbers->shape;
    int ndim = numbers->ndim;
    if (values->batched) {
        if (!ndim || (values->rows >= 0 && values->rows != shape[0])) return false;
        values->rows = *shape++, ndim--;
    }
    if (ndim != column->ndim) /* a scalar and shape (1,) stand for each other */
        return ndim + column->ndim == 1 && (ndim ? shape[0] : column->shape[0]) == 1;
    for (int axis = 0; axis < ndim; axis++)
        if (shape[axis] != column->shape[axis]) return false;
    return true;
}

/* Replaces a source by a copy in the column's type: of the newest frames, or of whole stacks. */
static bool convert(struct values *values, const struct column *column, struct source *source,
                    size_t count) {
    struct numbers *numbers = &source->numbers;
    size_t earlier = values->form->whole_stacks ? column->frames - 1 : 0;
    size_t rows = (size_t)values->rows, step = (earlier + 1) * column->bytes, bytes = rows * step;
    const char *from = numbers->data - earlier * count * type_size(numbers->type);
    PyObject *block = NULL;
    char *to = values->scratch + values->scratch_used;
    if (bytes <= sizeof values->scratch - values->scratch_used)
        values->scratch_used += (bytes + 7) / 8 * 8;
    else if (!(block = new_vector((npy_intp)bytes, NPY_UINT8, &to))) return PyErr_Clear(), false;
    if (earlier + 1 == column->frames) count *= rows * column->frames, rows = 1;
    bool fits = true;
    for (size_t row = 0; fits && row < rows; row++)
        fits = cast(to + row * step, column->type, from + row * source->step, numbers->type,
                    count) == count;
    Py_XSETREF(numbers->owner, block);
    numbers->data = to + earlier * column->bytes;
    source->step = step;
    return fits;
}

__attribute__((always_inline)) static inline bool take_field(struct values *values,
                                                             PyObject *value) {
    if (values->sources == values->form->columns) return false;
    const struct column *column = &values->form->column[values->sources];
    if (column->keeping == LENGTHS) return take_any_length(values, value);
    if (column->keeping > FIXED) return false;
    struct source *source = &values->source[values->sources++];
    struct numbers *numbers = &source->numbers;
    if (!numbers_of(value, numbers) || !shape_fits(values, column, numbers)) return false;
    bool same = numbers->type == column->type;
    size_t count = same ? 0 : column->bytes >> __builtin_ctzll(type_size(column->type));
    size_t frame = same ? column->bytes : count * type_size(numbers->type);
    source->step = column->frames * frame;
    numbers->data += source->step - frame;
    return same || convert(values, column, source, count);
}

/* A structure is None for a field, or a dict or tuple of structures. */
static bool take(struct values *values, PyObject *structure, PyObject *value) {
    if (structure == Py_None) return take_field(values, value);
    if (PyTuple_CheckExact(structure)) {
        Py_ssize_t n = PyTuple_GET_SIZE(structure);
        if (!PyTuple_Check(value) || PyTuple_GET_SIZE(value) != n) return false;
        for (Py_ssize_t i = 0; i < n; i++)
            if (!take(values, PyTuple_GET_ITEM(structure, i), PyTuple_GET_ITEM(value, i)))
                return false;
        return true;
    }
    if (!PyDict_Check(value) || PyDict_Size(value) != PyDict_Size(structure)) return false;
    PyObject *key, *child;
    for (Py_ssize_t at = 0; PyDict_Next(structure, &at, &key, &child);) {
        PyObject *item = Py_XNewRef(PyDict_GetItem(value, key));
        bool taken = item && take(values, child, item);
        Py_XDECREF(item);
        if (!taken) return false;
    }
    return true;
}

bool values_take(struct values *values, const Form *form, PyObject **arguments, bool batched,
                 struct source *sources) {
    values->form = form;
    values->batched = batched;
    values->rows = batched ? -1 : 1;
    values->source = sources;
    values->sources = 0;
    values->scratch_used = 0;
    bool good = true;
    for (Py_ssize_t i = 0; good && i < PyTuple_GET_SIZE(form->names); i++) {
        PyObject *structure = PyTuple_GET_ITEM(form->structures, i), *value = arguments[i];
        /* A call for each plain field would be a tenth of an `add`. */
        good = value &&
               (structure == Py_None ? take_field(values, value) : take(values, structure, value));
    }
    if (good && values->sources == form->columns) return true;
    values_release(values);
    return false;
}

bool form_place_positional(const Form *form, PyObject **arguments, PyObject *const *values,
                           Py_ssize_t n) {
    Py_ssize_t wanted = PyTuple_GET_SIZE(form->names);
    for (Py_ssize_t i = 0; i < wanted; i++) arguments[i] = i < n ? values[i] : NULL;
    return n <= wanted;
}

bool values_take_call(struct values *values, const Form *form, PyObject *positional,
                      PyObject *named, bool batched, struct source *sources) {
    if (!PyTuple_Check(positional) || !PyDict_Check(named)) return false;
    PyObject *arguments[PyTuple_GET_SIZE(form->names)], *name, *value;
    Py_ssize_t n = PyTuple_GET_SIZE(positional);
    if (!form_place_positional(form, arguments, &PyTuple_GET_ITEM(positional, 0), n)) return false;
    for (Py_ssize_t at = 0; PyDict_Next(named, &at, &name, &value);)
        if (!form_place(form, arguments, name, value, n++)) return false;
    return values_take(values, form, arguments, batched, sources);
}

bool values_keep(const struct values *values, PyObject **kept) {
    for (Py_ssize_t c = 0; c < values->sources; c++)
        if (values->form->column[c].keeping > FIXED &&
            ((!*kept && !(*kept = PyList_New(0))) ||
             PyList_Append(*kept, values->source[c].numbers.owner)))
            return false;
    return true;
}

void values_release(struct values *values) {
    while (values->sources) Py_XDECREF(values->source[--values->sources].numbers.owner);
}

#define COPY_EACH(copy)                                                                            \
    for (size_t i = 0; i < n; i++, from += step) {                                                 \
        char *to = rows[i] + offset;                                                               \
        copy;                                                                                      \
    }

INLINED void copy_column(char *const *rows, size_t n, size_t offset, const char *from, size_t step,
                         size_t bytes){BY_SIZE(COPY_EACH, to, from, bytes)}

INLINED void copy_tile(const struct values *values, const struct ring *ring, size_t first_row,
                       const struct claim *claims, size_t n) {
    char *rows[TILE];
    for (size_t i = 0; i < n; i++) rows[i] = (char *)row_at(ring, claims[i].slot);
    for (Py_ssize_t c = 0; c < values->sources; c++) {
        const struct column *column = &values->form->column[c];
        const struct source *source = &values->source[c];
        const char *from = source->numbers.data + first_row * source->step;
        if (column->keeping < FIXED)
            copy_column(rows, n, column->offset, from, source->step, column->bytes);
    }
}

/* Column by column, so that its size is looked at once; in tiles, so that rows stay cached. One row
 * is spared the setting up of the loops. */
void values_copy(const struct values *values, const struct ring *ring, Py_ssize_t first_row,
                 const struct claim *claims, size_t n) {
    if (n == 1) {
        copy_tile(values, ring, (size_t)first_row, claims, 1);
        return;
    }
    for (size_t start = 0; start < n; start += TILE)
        copy_tile(values, ring, (size_t)first_row + start, claims + start, Py_MIN(TILE, n - start));
}
