/* Reading a CPU tensor where it lies, through DLPack's C exchange API (major version 1). That needs
 * no link against torch, and takes a tenth of the time of `.numpy()`. A torch without it, and any
 * unusual tensor, goes through Python instead. */
#include "python/exports.h"

struct dl_tensor {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    npy_intp *shape, *strides;
    u64 byte_offset;
};

struct dl_exchange {
    u32 major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*export_borrowed)(void *object, struct dl_tensor *out);
};

enum { DL_CPU = 1, DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

static PyObject *tensor_type, *parameter_type, *is_neg;
static const struct dl_exchange *exchange;

static void meet_torch(void) {
    PyObject *torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    tensor_type = torch ? PyObject_GetAttrString(torch, "Tensor") : NULL;
    is_neg = tensor_type ? PyObject_GetAttrString(tensor_type, "is_neg") : NULL;
    PyObject *nn = is_neg ? PyObject_GetAttrString(torch, "nn") : NULL;
    parameter_type = nn ? PyObject_GetAttrString(nn, "Parameter") : NULL;
    Py_XDECREF(nn);
    PyObject *capsule =
        parameter_type ? PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__") : NULL;
    const struct dl_exchange *found =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    if (found && found->major == 1 && found->export_borrowed) exchange = found;
    Py_XDECREF(capsule); /* the table that it points to lasts as long as the process */
    forget_error();
}

static enum type type_of_tensor(const struct dl_tensor *tensor) {
    int size = __builtin_ctz(tensor->bits | 128) - 3; /* 0 for one byte, to 3 for eight */
    if (tensor->lanes != 1 || size < 0 || size > 3 || tensor->bits != 8 << size) return NO_TYPE;
    switch (tensor->code) {
    case DL_INT: return I8 + size;
    case DL_UINT: return U8 + size;
    case DL_FLOAT: return size ? F16 + size - 1 : NO_TYPE;
    case DL_BFLOAT: return size == 1 ? BF16 : NO_TYPE;
    default: return tensor->code == DL_BOOL && !size ? BOOL : NO_TYPE;
    }
}

static bool is_contiguous(const struct dl_tensor *tensor) {
    npy_intp expected = 1;
    for (int axis = tensor->ndim; tensor->strides && axis--; expected *= tensor->shape[axis])
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != expected) return false;
    return true;
}

bool numbers_of_tensor(PyObject *value, struct numbers *numbers) {
    PyTypeObject *type = Py_TYPE(value);
    if (!tensor_type && (!strcmp(type->tp_name, "Tensor") || !strcmp(type->tp_name, "Parameter")))
        meet_torch();
    if (!exchange || ((PyObject *)type != tensor_type && (PyObject *)type != parameter_type))
        return false;
    /* A lazily negated tensor holds the numbers with the other sign, which DLPack cannot say. */
    PyObject *negated = PyObject_CallOneArg(is_neg, value);
    bool plain = negated == Py_False;
    Py_XDECREF(negated);
    struct dl_tensor tensor;
    if (!plain || exchange->export_borrowed(value, &tensor)) return forget_error(), false;
    numbers->type = type_of_tensor(&tensor);
    numbers->data = (const char *)((uintptr_t)tensor.data + tensor.byte_offset);
    numbers->ndim = tensor.ndim;
    numbers->shape = tensor.shape;
    if (numbers->type == NO_TYPE || tensor.device_type != DL_CPU || !tensor.data ||
        (uintptr_t)numbers->data & (type_size(numbers->type) - 1) || !is_contiguous(&tensor))
        return false;
    numbers->owner = Py_NewRef(value);
    return true;
}

PyObject *py_bytes_of(PyObject *module, PyObject *value) {
    struct numbers numbers;
    if (!numbers_of_tensor(value, &numbers)) Py_RETURN_NONE;
    npy_intp bytes = (npy_intp)type_size(numbers.type);
    for (int axis = 0; axis < numbers.ndim; axis++) bytes *= numbers.shape[axis];
    PyObject *array = PyArray_SimpleNewFromData(1, &bytes, NPY_UINT8, (void *)numbers.data);
    if (!array) Py_DECREF(numbers.owner);
    else if (PyArray_SetBaseObject((PyArrayObject *)array, numbers.owner)) Py_CLEAR(array);
    return array;
}
