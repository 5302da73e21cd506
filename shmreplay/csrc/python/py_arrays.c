#include "python/py_arrays.h"

#include "python/exports.h"

/* ml_dtypes adds it to NumPy, and only its newer versions put their module in the name. */
static bool is_bfloat16(PyArray_Descr *descr) {
    const char *name = descr->typeobj ? descr->typeobj->tp_name : "";
    return (!strcmp(name, "bfloat16") || !strcmp(name, "ml_dtypes.bfloat16")) &&
           PyDataType_ELSIZE(descr) == 2;
}

enum type type_of(PyArray_Descr *descr) {
    static const uint8_t types[] = {[NPY_BOOL] = BOOL,    [NPY_BYTE] = I8,    [NPY_UBYTE] = U8,
                                    [NPY_SHORT] = I16,    [NPY_USHORT] = U16, [NPY_INT] = I32,
                                    [NPY_UINT] = U32,     [NPY_LONG] = I64,   [NPY_ULONG] = U64,
                                    [NPY_LONGLONG] = I64, [NPY_FLOAT] = F32,  [NPY_DOUBLE] = F64,
                                    [NPY_ULONGLONG] = U64};
    if (!PyArray_ISNBO(descr->byteorder)) return NO_TYPE;
    if (descr->type_num == NPY_HALF) return F16;
    if (descr->type_num >= NPY_USERDEF) return is_bfloat16(descr) ? BF16 : NO_TYPE;
    return descr->type_num >= 0 && descr->type_num <= NPY_DOUBLE ? types[descr->type_num] : NO_TYPE;
}

void *array_data(PyObject *object, int numpy_type, npy_intp *n, bool writable) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_Check(object) || !PyArray_EquivTypenums(PyArray_TYPE(array), numpy_type) ||
        !(writable ? PyArray_ISCARRAY(array) : PyArray_ISCARRAY_RO(array)) ||
        (*n >= 0 && PyArray_SIZE(array) != *n)) {
        PyErr_SetString(PyExc_ValueError, "an array has the wrong type, size or layout");
        return NULL;
    }
    *n = PyArray_SIZE(array);
    return PyArray_DATA(array);
}

PyObject *new_vector(npy_intp n, int numpy_type, void *data_pointer) {
    PyObject *array = PyArray_SimpleNew(1, &n, numpy_type);
    void *data = array ? PyArray_DATA((PyArrayObject *)array) : NULL;
    memcpy(data_pointer, &data, sizeof data);
    return array;
}

PyObject *vector_of(const i64 *items, size_t n) {
    i64 *copy;
    PyObject *array = new_vector((npy_intp)n, NPY_INT64, &copy);
    if (array && n) memcpy(copy, items, n * sizeof *items);
    return array;
}

bool parse_shape(PyObject *tuple, int *ndim, npy_intp *shape, size_t *count) {
    bool good = PyTuple_GET_SIZE(tuple) <= MAX_DIMS;
    *ndim = (int)PyTuple_GET_SIZE(tuple);
    *count = 1;
    for (int axis = 0; good && axis < *ndim; axis++) {
        shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(tuple, axis));
        good = shape[axis] >= 0 && !__builtin_mul_overflow(*count, (size_t)shape[axis], count);
    }
    if (good && *count < (size_t)1 << 48) return true;
    PyErr_SetString(PyExc_ValueError, "the shape is too large");
    return false;
}

/* Four columns at a time, so that one store writes all four. */
#define TRANSPOSE(T, to, from, rows, width)                                                        \
    for (npy_intp column = 0, step; column < width; column += step) {                              \
        T *restrict out = (T *)to + column;                                                        \
        const T *restrict in = (const T *)from + column * rows;                                    \
        if ((step = width - column >= 4 ? 4 : 1) == 1)                                             \
            for (npy_intp row = 0; row < rows; row++) out[row * width] = in[row];                  \
        else                                                                                       \
            for (npy_intp row = 0; row < rows; row++)                                              \
                for (int k = 0; k < 4; k++) out[row * width + k] = in[k * rows + row];             \
    }

/* Vector environments keep their state as [numbers, envs], and give its transpose. NumPy would
 * start a loop for each short row of that. */
static PyArrayObject *contiguous_copy(PyArrayObject *array) {
    npy_intp size = PyArray_ITEMSIZE(array);
    if (PyArray_NDIM(array) != 2 || !PyArray_ISFARRAY_RO(array) || PyArray_DIM(array, 1) > 32 ||
        (size != 4 && size != 8))
        return (PyArrayObject *)PyArray_NewCopy(array, NPY_CORDER);
    PyArrayObject *copy = (PyArrayObject *)PyArray_NewLikeArray(array, NPY_CORDER, NULL, 0);
    if (!copy) return NULL;
    npy_intp rows = PyArray_DIM(array, 0), width = PyArray_DIM(array, 1);
    void *to = PyArray_DATA(copy), *from = PyArray_DATA(array);
    if (size == 4) TRANSPOSE(u32, to, from, rows, width)
    else TRANSPOSE(u64, to, from, rows, width)
    return copy;
}

static bool numbers_of_array(PyArrayObject *array, struct numbers *numbers) {
    if ((numbers->type = type_of(PyArray_DESCR(array))) == NO_TYPE) return false;
    if (PyArray_ISCARRAY_RO(array)) Py_INCREF(array);
    else if (PyArray_SIZE(array) > MOST_TO_COPY) return false;
    else if (!(array = contiguous_copy(array))) return PyErr_Clear(), false;
    numbers->owner = (PyObject *)array;
    numbers->data = PyArray_DATA(array);
    numbers->ndim = PyArray_NDIM(array);
    numbers->shape = PyArray_DIMS(array);
    return true;
}

#define NUMPY_SCALAR(Name, tag)                                                                    \
    if (Py_IS_TYPE(value, &Py##Name##ArrType_Type)) {                                              \
        memcpy(&numbers->scalar, &PyArrayScalar_VAL(value, Name), type_size(tag));                 \
        return tag;                                                                                \
    }

static enum type take_scalar(PyObject *value, struct numbers *numbers) {
    if (PyBool_Check(value)) {
        *(uint8_t *)&numbers->scalar = value == Py_True;
        return BOOL;
    }
    if (PyLong_CheckExact(value)) {
        int overflow;
        numbers->scalar.integer = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow ? NO_TYPE : I64;
    }
    if (PyFloat_CheckExact(value)) {
        numbers->scalar.real = PyFloat_AS_DOUBLE(value);
        return F64;
    }
    NUMPY_SCALAR(Float, F32)
    NUMPY_SCALAR(Double, F64)
    NUMPY_SCALAR(Long, I64)
    NUMPY_SCALAR(Bool, BOOL)
    NUMPY_SCALAR(Int, I32)
    NUMPY_SCALAR(UByte, U8)
    NUMPY_SCALAR(Byte, I8)
    NUMPY_SCALAR(Short, I16)
    NUMPY_SCALAR(Half, F16)
    return NO_TYPE;
}

/* A flat list of floats, or of ints. NumPy would round a mixture, and run signal handlers.
 * Inlined, it would slow the arrays' path down. */
__attribute__((noinline)) static bool numbers_of_list(PyObject *list, struct numbers *numbers) {
    Py_ssize_t n = PyList_GET_SIZE(list);
    PyTypeObject *kind = n ? Py_TYPE(PyList_GET_ITEM(list, 0)) : NULL;
    if (n > MOST_TO_COPY || (kind != &PyFloat_Type && kind != &PyLong_Type)) return false;
    void *data;
    PyObject *array = new_vector(n, kind == &PyFloat_Type ? NPY_FLOAT64 : NPY_INT64, &data);
    if (!array) return PyErr_Clear(), false;
    int is_unusual = PyList_GET_SIZE(list) != n; /* a finalizer may have changed it */
    for (Py_ssize_t i = 0; i < n && !is_unusual; i++) {
        PyObject *item = PyList_GET_ITEM(list, i);
        if (!Py_IS_TYPE(item, kind)) is_unusual = true;
        else if (kind == &PyFloat_Type) ((double *)data)[i] = PyFloat_AS_DOUBLE(item);
        else ((i64 *)data)[i] = PyLong_AsLongLongAndOverflow(item, &is_unusual);
    }
    bool taken = !is_unusual && numbers_of_array((PyArrayObject *)array, numbers);
    Py_DECREF(array);
    return taken;
}

bool numbers_of(PyObject *value, struct numbers *numbers) {
    numbers->owner = NULL;
    if (PyArray_CheckExact(value)) return numbers_of_array((PyArrayObject *)value, numbers);
    if (PyList_CheckExact(value)) return numbers_of_list(value, numbers);
    numbers->data = (const char *)&numbers->scalar;
    numbers->ndim = 0;
    numbers->shape = NULL;
    return (numbers->type = take_scalar(value, numbers)) != NO_TYPE ||
           numbers_of_tensor(value, numbers);
}

PyObject *py_cast(PyObject *module, PyObject *args) {
    PyArrayObject *to, *from;
    if (!PyArg_ParseTuple(args, "O!O!", &PyArray_Type, &to, &PyArray_Type, &from)) return NULL;
    enum type to_type = type_of(PyArray_DESCR(to)), from_type = type_of(PyArray_DESCR(from));
    if (to_type == NO_TYPE || from_type == NO_TYPE || !PyArray_ISCARRAY(to) ||
        !PyArray_ISCARRAY_RO(from) || PyArray_SIZE(to) != PyArray_SIZE(from))
        return PyErr_Format(PyExc_ValueError, "cannot cast between these arrays");
    return PyLong_FromSize_t(
        cast(PyArray_DATA(to), to_type, PyArray_DATA(from), from_type, (size_t)PyArray_SIZE(to)));
}
