/* The common case of compiler/cache/guards.py: every place still holds the very same object.
   Whatever this cannot vouch for is a suspect, which that code then examines. */
#include "calls.h"

/* Python 3.11 stamps a dict at every change, so an unchanged one needs no look-ups. */
#define DICTS_HAVE_VERSIONS (PY_VERSION_HEX < 0x030C0000)

typedef struct {
    PyObject *holder, *keys, *contents; /* Borrowed from `groups`. */
    const char *addresses;              /* One uint64_t for each key. Never dereferenced. */
    bool stamped;
    uint64_t version; /* At which the group last held. Only used with the GIL. */
} Group;

typedef struct {
    PyObject_HEAD
    PyObject *groups, *addresses;
    Py_ssize_t count;
    Group *table;
} Guards;

/* A new reference, or NULL for an empty place. As `held` in places.py. */
static PyObject *held(PyObject *holder, PyObject *key) {
    PyObject *value = NULL;
    if (PyDict_Check(holder)) {
#if PY_VERSION_HEX >= 0x030D0000
        PyDict_GetItemRef(holder, key, &value);
#else
        value = Py_XNewRef(PyDict_GetItemWithError(holder, key));
#endif
    } else if (PyList_Check(holder))
        value = PyList_Type.tp_as_mapping->mp_subscript(holder, key);
    else
        value = PyObject_GenericGetAttr(holder, key);
    if (!value) PyErr_Clear();
    return value;
}

static bool same_contents(PyObject *holder, PyObject *contents) {
    if (contents == Py_None) return true;
    if (PyArray_Check(holder) && PyBytes_Check(contents)) {
        PyArrayObject *array = (PyArrayObject *)holder;
        return PyArray_IS_C_CONTIGUOUS(array) &&
               PyArray_NBYTES(array) == PyBytes_GET_SIZE(contents) &&
               !memcmp(PyArray_DATA(array), PyBytes_AS_STRING(contents), PyArray_NBYTES(array));
    }
    if (PyList_Check(holder) && PyLong_Check(contents))
        return PyList_Size(holder) == PyLong_AsSsize_t(contents);
    if (!PyTuple_Check(contents)) return false;
    PyObject *members = PySequence_Tuple(holder);
    if (!members) return PyErr_Clear(), false;
    const Py_ssize_t count = PyTuple_GET_SIZE(contents);
    const bool same = PyTuple_GET_SIZE(members) == count &&
                      !memcmp(&PyTuple_GET_ITEM(members, 0), &PyTuple_GET_ITEM(contents, 0),
                              count * sizeof(PyObject *));
    Py_DECREF(members);
    return same;
}

static bool holds(Group *group) {
    PyObject *holder = group->holder;
#if DICTS_HAVE_VERSIONS
    const uint64_t version = group->stamped ? ((PyDictObject *)holder)->ma_version_tag : 0;
    if (version && version == group->version) return true;
#endif
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(group->keys); k++) {
        uint64_t expected;
        memcpy(&expected, group->addresses + k * sizeof expected, sizeof expected);
        PyObject *value = held(holder, PyTuple_GET_ITEM(group->keys, k));
        const bool same = (uintptr_t)value == expected;
        Py_XDECREF(value);
        if (!same) return false;
    }
    if (!same_contents(holder, group->contents)) return false;
#if DICTS_HAVE_VERSIONS
    group->version = version;
#endif
    return true;
}

bool guards_hold(PyObject *guards) {
    for (Py_ssize_t g = 0; g < ((Guards *)guards)->count; g++)
        if (!holds(&((Guards *)guards)->table[g])) return false;
    return true;
}

static PyObject *suspects(Guards *self, PyObject *unused) {
    PyObject *found = PyList_New(0);
    for (Py_ssize_t g = 0; found && g < self->count; g++) {
        if (holds(&self->table[g])) continue;
        PyObject *number = PyLong_FromSsize_t(g);
        if (!number || PyList_Append(found, number) < 0) Py_CLEAR(found);
        Py_XDECREF(number);
    }
    return found;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *groups, *addresses;
    if (!PyArg_ParseTuple(arguments, "O!S", &PyTuple_Type, &groups, &addresses)) return NULL;
    Guards *self = (Guards *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->groups = Py_NewRef(groups), self->addresses = Py_NewRef(addresses);
    self->table = PyMem_Calloc(PyTuple_GET_SIZE(groups) + 1, sizeof(Group));
    if (!self->table) PyErr_NoMemory();
    Py_ssize_t used = 0;
    for (; self->table && self->count < PyTuple_GET_SIZE(groups); self->count++) {
        Group *group = &self->table[self->count];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(groups, self->count), "OO!O", &group->holder,
                              &PyTuple_Type, &group->keys, &group->contents))
            break;
        if (PyType_Check(group->holder) && ((PyTypeObject *)group->holder)->tp_dict)
            group->holder = ((PyTypeObject *)group->holder)->tp_dict;
        group->stamped = PyDict_CheckExact(group->holder);
        group->addresses = PyBytes_AS_STRING(addresses) + used;
        used += PyTuple_GET_SIZE(group->keys) * sizeof(uint64_t);
    }
    if (!PyErr_Occurred() && used != PyBytes_GET_SIZE(addresses))
        PyErr_SetString(PyExc_ValueError, "Guards needs one address for each key.");
    if (PyErr_Occurred()) Py_CLEAR(self);
    return (PyObject *)self;
}

static int traverse(Guards *self, visitproc visit, void *arg) {
    Py_VISIT(self->groups);
    return 0;
}

static void destroy(Guards *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->groups);
    Py_XDECREF(self->addresses);
    PyMem_Free(self->table);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"suspects", (PyCFunction)suspects, METH_NOARGS, "The numbers of the groups that may differ."},
    {NULL},
};

PyTypeObject GuardsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native._extension.Guards",
    .tp_doc = "Guards(groups, addresses), where a group is (holder, keys, contents or None).",
    .tp_basicsize = sizeof(Guards),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_traverse = (traverseproc)traverse,
    .tp_methods = methods,
};
