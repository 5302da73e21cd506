/* Steps of every read, each of which is a tenth of a small one's time if Python does it. */
#include "python/exports.h"

enum { MAX_DEPTH = 3 }; /* as in offsets={("obs", "state"): [-1, 0]} */

static bool is_immutable(PyObject *value) {
    return value == Py_None || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
           PyBool_Check(value) || PyUnicode_CheckExact(value) || PyRange_Check(value);
}

/* Appends the value's type and contents. 0 if it is not plain, and -1 with an error. */
static int spell_out(PyObject *value, PyObject *parts, int depth) {
    if (PyList_Append(parts, (PyObject *)Py_TYPE(value))) return -1;
    if (is_immutable(value)) return PyList_Append(parts, value) ? -1 : 1;
    int plain = depth < MAX_DEPTH;
    if (PyDict_CheckExact(value)) {
        PyObject *key, *item;
        for (Py_ssize_t at = 0; plain > 0 && PyDict_Next(value, &at, &key, &item);)
            if ((plain = spell_out(key, parts, depth + 1)) > 0)
                plain = spell_out(item, parts, depth + 1);
    } else if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        for (Py_ssize_t i = 0; plain > 0 && i < PySequence_Fast_GET_SIZE(value); i++)
            plain = spell_out(PySequence_Fast_GET_ITEM(value, i), parts, depth + 1);
    } else {
        return 0;
    }
    return plain > 0 && PyList_Append(parts, Py_Ellipsis) ? -1 : plain; /* which ends the items */
}

PyObject *py_plain_key(PyObject *module, PyObject *value) {
    PyObject *parts = PyList_New(0);
    int plain = parts ? spell_out(value, parts, 0) : -1;
    PyObject *key = plain < 0 ? NULL : plain ? PyList_AsTuple(parts) : Py_NewRef(Py_None);
    Py_XDECREF(parts);
    return key;
}

PyObject *py_by_name(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2 || !PyDict_CheckExact(args[0]))
        return PyErr_Format(PyExc_TypeError, "expected a dict, and its new values");
    PyObject *items = PyObject_GetIter(args[1]), *named = items ? PyDict_Copy(args[0]) : NULL;
    PyObject *name, *item;
    for (Py_ssize_t at = 0; named && PyDict_Next(args[0], &at, &name, NULL);) {
        if (!(item = PyIter_Next(items)) && !PyErr_Occurred())
            PyErr_Format(PyExc_ValueError, "too few values");
        if (!item || PyDict_SetItem(named, name, item)) Py_CLEAR(named);
        Py_XDECREF(item);
    }
    Py_XDECREF(items);
    return named;
}

static bool append_leaves(PyObject *node, PyObject *leaves) {
    if (!PyDict_Check(node) && !PyTuple_Check(node)) return !PyList_Append(leaves, node);
    if (Py_EnterRecursiveCall(" in a batch")) return false;
    bool good = true;
    PyObject *child;
    if (PyDict_Check(node))
        for (Py_ssize_t at = 0; good && PyDict_Next(node, &at, NULL, &child);)
            good = append_leaves(child, leaves);
    else
        for (Py_ssize_t i = 0; good && i < PyTuple_GET_SIZE(node); i++)
            good = append_leaves(PyTuple_GET_ITEM(node, i), leaves);
    Py_LeaveRecursiveCall();
    return good;
}

static bool has_keys(PyObject *dict, PyObject *names) {
    PyObject *key;
    bool same = PyDict_Size(dict) == PyTuple_GET_SIZE(names);
    for (Py_ssize_t at = 0, i = 0; same && PyDict_Next(dict, &at, &key, NULL); i++)
        same = key == PyTuple_GET_ITEM(names, i) ||
               (PyUnicode_Check(key) && !PyUnicode_Compare(key, PyTuple_GET_ITEM(names, i)));
    return same;
}

PyObject *py_arrays_in(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    enum { KIND, NAMES, VALUES, ARGUMENTS = VALUES + PARTS };
    if (nargs != ARGUMENTS || !is_kind_of_tuple(args[KIND]) || !PyTuple_Check(args[NAMES]) ||
        !PyDict_Check(args[VALUES]))
        return PyErr_Format(PyExc_TypeError, "expected a class, names, and a batch's parts");
    if (!has_keys(args[VALUES], args[NAMES])) Py_RETURN_NONE;
    PyTypeObject *kind = (PyTypeObject *)args[KIND];
    PyObject *outputs = PyList_New(0);
    PyObject *arrays =
        outputs && append_leaves(args[VALUES], outputs) ? kind->tp_alloc(kind, PARTS) : NULL;
    for (int i = 0; arrays && i < PARTS; i++)
        PyTuple_SET_ITEM(arrays, i, Py_NewRef(i == OUTPUTS ? outputs : args[VALUES + i]));
    Py_XDECREF(outputs);
    return arrays;
}
