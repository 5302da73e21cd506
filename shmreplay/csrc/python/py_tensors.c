/* Reading a CPU tensor where it lies, and making one, through DLPack's C exchange API (major
 * version 1). That needs no link against torch, and is several times as quick as going through
 * NumPy. A torch without it, and any unusual tensor, goes through Python instead. */
#include "python/exports.h"

struct dl_tensor {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    npy_intp *shape, *strides;
    u64 byte_offset;
};

struct dl_managed {
    u32 major, minor;
    void *context;
    void (*deleter)(struct dl_managed *self);
    u64 flags;
    struct dl_tensor tensor;
};

struct dl_exchange {
    u32 major, minor;
    void *older, *allocate, *export_owned;
    int (*import_owned)(struct dl_managed *managed, void **object);
    int (*export_borrowed)(void *object, struct dl_tensor *out);
};

enum { DL_CPU = 1, DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

static PyObject *tensor_type, *parameter_type, *is_neg, *increment_version;
static const struct dl_exchange *exchange;

static void meet_torch(void) {
    PyObject *torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    tensor_type = torch ? PyObject_GetAttrString(torch, "Tensor") : NULL;
    is_neg = tensor_type ? PyObject_GetAttrString(tensor_type, "is_neg") : NULL;
    PyObject *nn = is_neg ? PyObject_GetAttrString(torch, "nn") : NULL;
    parameter_type = nn ? PyObject_GetAttrString(nn, "Parameter") : NULL;
    Py_XDECREF(nn);
    PyObject *graph = parameter_type ? PyImport_ImportModule("torch.autograd.graph") : NULL;
    increment_version = graph ? PyObject_GetAttrString(graph, "increment_version") : NULL;
    Py_XDECREF(graph);
    PyObject *capsule =
        increment_version ? PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__") : NULL;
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
    return plain ? numbers_of_own_tensor(value, numbers) : (forget_error(), false);
}

bool numbers_of_own_tensor(PyObject *value, struct numbers *numbers) {
    struct dl_tensor tensor;
    if (!exchange || !PyObject_TypeCheck(value, (PyTypeObject *)tensor_type)) return false;
    if (exchange->export_borrowed(value, &tensor)) return forget_error(), false;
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

bool note_tensors_changed(PyObject *list) {
    PyObject *result = PyObject_CallOneArg(increment_version, list);
    Py_XDECREF(result);
    return result;
}

bool can_make_tensors(void) {
    if (!tensor_type) meet_torch();
    return exchange && exchange->import_owned;
}

/* Torch calls it from any thread, with or without the GIL. */
static void free_tensor(struct dl_managed *managed) { free(managed); }

static uint8_t code_of(enum type type) {
    if (type == BOOL) return DL_BOOL;
    if (type == BF16) return DL_BFLOAT;
    return type >= I8 && type <= I64 ? DL_INT : type >= U8 && type <= U64 ? DL_UINT : DL_FLOAT;
}

/* One block holds the description, the shape, the strides and the numbers. */
PyObject *new_tensor(enum type type, int ndim, const npy_intp *shape, void **data) {
    size_t count = 1, head = sizeof(struct dl_managed) + 2 * (size_t)ndim * sizeof *shape;
    for (int axis = 0; axis < ndim; axis++) count *= (size_t)shape[axis];
    struct dl_managed *managed = malloc(head + ALIGNMENT + count * type_size(type));
    if (!managed) return PyErr_NoMemory();
    npy_intp *own_shape = (npy_intp *)(managed + 1), *strides = own_shape + ndim, stride = 1;
    for (int axis = ndim; axis--; stride *= shape[axis])
        own_shape[axis] = shape[axis], strides[axis] = stride;
    char *numbers = (char *)managed + head;
    *data = numbers + -(uintptr_t)numbers % ALIGNMENT;
    *managed = (struct dl_managed){.major = 1, .deleter = free_tensor};
    managed->tensor = (struct dl_tensor){
        *data, DL_CPU,    0,       ndim, code_of(type), (uint8_t)(8 * type_size(type)),
        1,     own_shape, strides, 0};
    void *tensor;
    return exchange->import_owned(managed, &tensor) ? NULL : tensor; /* it owns the block now */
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
