/* The checks of observation/records.py, for a call that finds nothing changed.
   A record that this cannot prove unchanged is a suspect, which observation/guards.py then examines. */
#include "calls.h"

/* Python 3.11 stamps a dict at every change, so an unchanged one needs no look-ups. */
#define DICTS_HAVE_VERSIONS (PY_VERSION_HEX < 0x030C0000)
#ifndef Py_BEGIN_CRITICAL_SECTION
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif
#define RELAXED(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define ITEM PyTuple_GET_ITEM

enum { ITEMS, FIELDS, ATTRIBUTES, MEMBERS, ELEMENTS, OTHER };

typedef struct {
    int kind;
    PyObject *holder, *keys, *values, *more; /* Borrowed from `records`. */
    uint64_t version;                        /* Of the dict or class, when it last held. */
} Record;

typedef struct {
    PyObject_HEAD
    PyObject *records, *missing, *anything;
    PyTypeObject *weak, *parts;
    Py_ssize_t count;
    Record *table;
} Guards;

/* As `same` in records.py. `value` is NULL for an empty place. This runs no Python. */
static bool matches(const Guards *self, PyObject *expected, PyObject *value) {
    if (expected == value || expected == self->anything) return true;
    if (!value) return expected == self->missing;
    PyTypeObject *type = Py_TYPE(expected);
    if (type == self->weak) /* A dead reference points to None. */
        return value == RELAXED(((PyWeakReference *)expected)->wr_object) && value != Py_None;
    if (type == self->parts) { /* The type of a method or tuple, and then its parts. */
        if ((PyObject *)Py_TYPE(value) != ITEM(expected, 0)) return false;
        if (PyMethod_Check(value))
            return matches(self, ITEM(expected, 1), PyMethod_GET_FUNCTION(value)) &&
                   matches(self, ITEM(expected, 2), PyMethod_GET_SELF(value));
        bool same = PyTuple_GET_SIZE(value) + 1 == PyTuple_GET_SIZE(expected);
        for (Py_ssize_t k = 0; same && k < PyTuple_GET_SIZE(value); k++)
            same = matches(self, ITEM(expected, k + 1), ITEM(value, k));
        return same;
    }
    if (type != Py_TYPE(value)) return false;
    if (type == &PyFloat_Type) {
        const double old = PyFloat_AS_DOUBLE(expected), new = PyFloat_AS_DOUBLE(value);
        return !memcmp(&old, &new, sizeof old);
    }
    return (type == &PyLong_Type || type == &PyUnicode_Type || type == &PyBytes_Type) &&
           PyObject_RichCompareBool(expected, value, Py_EQ) > 0;
}

static PyObject *item_of(PyObject *dict, PyObject *key) {
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *value = NULL;
    PyDict_GetItemRef(dict, key, &value);
    return value;
#else
    return Py_XNewRef(PyDict_GetItemWithError(dict, key));
#endif
}

/* Items of a dict, or what descriptors give. */
static bool same_places(const Guards *self, const Record *record, PyObject *holder) {
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(record->keys); k++) {
        PyObject *key = ITEM(record->keys, k);
        OWNED *value = record->kind == ITEMS ? item_of(holder, key)
                                             : Py_TYPE(key)->tp_descr_get(key, holder, NULL);
        if (!value) PyErr_Clear();
        if (!matches(self, ITEM(record->values, k), value)) return false;
    }
    return true;
}

/* `keys` are all that the dict had, in order. `more` is (class, names or None, expected by key). */
static bool same_attributes(const Guards *self, const Record *record, PyObject *dict) {
    PyObject *key, *value, *names = ITEM(record->more, 1), *watched = ITEM(record->more, 2);
    const Py_ssize_t count = PyTuple_GET_SIZE(record->keys);
    Py_ssize_t position = 0, k = 0;
    for (; k < count && PyDict_Next(dict, &position, &key, &value); k++) {
        if (key != ITEM(record->keys, k)) break;
        if (!matches(self, ITEM(record->values, k), value)) return false;
    }
    if (k == count && PyDict_GET_SIZE(dict) == count) return true;
    if (names == Py_None) return false;
    for (position = k = 0; PyDict_Next(dict, &position, &key, &value);) {
        if (!PyUnicode_CheckExact(key)) return false;
        OWNED *expected = item_of(watched, key);
        if (expected ? !matches(self, expected, value) : PySet_Contains(names, key)) return false;
        k += expected != NULL;
    }
    return k == PyDict_GET_SIZE(watched);
}

static bool same_members(const Guards *self, PyObject *values, PyObject *holder) {
    const Py_ssize_t count = PyTuple_GET_SIZE(values);
    bool same = true;
    if (PyDict_Check(holder)) {
        PyObject *key, *value;
        same = 2 * PyDict_GET_SIZE(holder) == count;
        for (Py_ssize_t at = 0, k = 0; same && PyDict_Next(holder, &at, &key, &value); k += 2)
            same = matches(self, ITEM(values, k), key) && matches(self, ITEM(values, k + 1), value);
        return same;
    }
    if (PySequence_Fast_GET_SIZE(holder) != count) return false;
    PyObject **members = PySequence_Fast_ITEMS(holder);
    for (Py_ssize_t k = 0; same && k < count; k++)
        same = members[k] == ITEM(values, k) || matches(self, ITEM(values, k), members[k]);
    return same;
}

/* `values` is the shape, the strides, the dtype, the bytes or their checksum, and `writeable`. */
static bool same_elements(PyObject *values, PyArrayObject *array) {
    PyObject *shape = ITEM(values, 0), *dtype = ITEM(values, 2), *old = ITEM(values, 3);
    if (PyArray_NDIM(array) != PyTuple_GET_SIZE(shape) || (PyObject *)PyArray_DESCR(array) != dtype)
        return false;
    if (!PyArray_ISWRITEABLE(array) != (ITEM(values, 4) == Py_False)) return false;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        if (PyArray_DIM(array, axis) != PyLong_AsSsize_t(ITEM(shape, axis)) ||
            PyArray_STRIDE(array, axis) != PyLong_AsSsize_t(ITEM(ITEM(values, 1), axis)))
            return false;
    const Py_ssize_t size = PyBytes_GET_SIZE(old);
    const bool is_copy = PyArray_NBYTES(array) == size;
    if (is_copy && PyArray_IS_C_CONTIGUOUS(array))
        return !size || !memcmp(PyArray_DATA(array), PyBytes_AS_STRING(old), size);
    OWNED *arguments = PyTuple_Pack(1, array);
    if (!arguments) return false;
    OWNED *new = is_copy ? PyArray_ToString(array, NPY_CORDER) : checksum(NULL, arguments);
    return new && PyObject_RichCompareBool(old, new, Py_EQ) > 0;
}

/* A number that changes whenever the holder's `dict` does, or 0 if Python keeps none. */
static uint64_t version_of(PyObject *holder, PyObject *dict) {
#if DICTS_HAVE_VERSIONS
    return PyDict_Check(dict) ? ((PyDictObject *)dict)->ma_version_tag : 0;
#else
    if (!PyType_Check(holder)) return 0;
    PyTypeObject *type = (PyTypeObject *)holder;
    if (!RELAXED(type->tp_version_tag)) PyUnstable_Type_AssignVersionTag(type);
    return RELAXED(type->tp_version_tag);
#endif
}

static PyObject *holder_of(const Guards *self, const Record *record) {
    if (!Py_IS_TYPE(record->holder, self->weak)) return Py_NewRef(record->holder);
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *holder = NULL;
    PyWeakref_GetRef(record->holder, &holder);
    return holder;
#else
    PyObject *holder = PyWeakref_GET_OBJECT(record->holder);
    return holder == Py_None ? NULL : Py_NewRef(holder);
#endif
}

static bool holds(const Guards *self, Record *record) {
    OWNED *holder = holder_of(self, record);
    if (!holder) return false;
    if (record->kind == FIELDS) return same_places(self, record, holder);
    if (record->kind == ELEMENTS) return same_elements(record->values, ARRAY(holder));
    if (record->kind == OTHER) { /* `more` lists what it holds. */
        OWNED *now = PyObject_CallFunctionObjArgs(record->more, holder, Py_Ellipsis, NULL);
        return now && PyTuple_Check(now) && same_members(self, record->values, now);
    }
    const bool has_dict = record->kind == ATTRIBUTES;
    if (has_dict && !matches(self, ITEM(record->more, 0), (PyObject *)Py_TYPE(holder))) return false;
    OWNED *contents = !has_dict              ? Py_NewRef(holder)
                      : PyType_Check(holder) ? Py_XNewRef(((PyTypeObject *)holder)->tp_dict)
                                             : PyObject_GenericGetDict(holder, NULL);
    if (!contents) return false;
    const uint64_t version = version_of(holder, contents);
    if (version && version == RELAXED(record->version)) return true;
    bool same;
    if (record->kind == ITEMS) {
        same = same_places(self, record, contents);
    } else {
        Py_BEGIN_CRITICAL_SECTION(contents);
        same = has_dict ? same_attributes(self, record, contents)
                        : same_members(self, record->values, contents);
        Py_END_CRITICAL_SECTION();
    }
    if (same && version) __atomic_store_n(&record->version, version, __ATOMIC_RELAXED);
    return same;
}

/* An exception is left set only if it is an interrupt, which the caller must raise. */
static bool surely_holds(const Guards *self, Record *record) {
    if (holds(self, record)) return true;
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return false;
}

bool guards_hold(PyObject *guards) {
    const Guards *self = (Guards *)guards;
    for (Py_ssize_t r = 0; r < self->count; r++)
        if (!surely_holds(self, &self->table[r])) return false;
    return true;
}

static PyObject *suspects(Guards *self, PyObject *unused) {
    PyObject *found = PyList_New(0);
    for (Py_ssize_t r = 0; found && r < self->count; r++) {
        if (surely_holds(self, &self->table[r])) continue;
        OWNED *number = PyErr_Occurred() ? NULL : PyLong_FromSsize_t(r);
        if (!number || PyList_Append(found, number) < 0) Py_CLEAR(found);
    }
    return found;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *records, *missing, *anything;
    PyTypeObject *weak, *parts;
    if (!PyArg_ParseTuple(arguments, "O!OOO!O!", &PyTuple_Type, &records, &missing, &anything,
                          &PyType_Type, &weak, &PyType_Type, &parts))
        return NULL;
    Guards *self = (Guards *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->records = Py_NewRef(arguments); /* It keeps all the others alive. */
    self->missing = missing, self->anything = anything, self->weak = weak, self->parts = parts;
    self->table = PyMem_Calloc(PyTuple_GET_SIZE(records) + 1, sizeof(Record));
    if (!self->table) PyErr_NoMemory();
    for (; self->table && self->count < PyTuple_GET_SIZE(records); self->count++) {
        Record *record = &self->table[self->count];
        if (!PyArg_ParseTuple(ITEM(records, self->count), "iOO!O!O", &record->kind, &record->holder,
                              &PyTuple_Type, &record->keys, &PyTuple_Type, &record->values,
                              &record->more))
            break;
    }
    if (PyErr_Occurred()) Py_CLEAR(self);
    return (PyObject *)self;
}

static int traverse(Guards *self, visitproc visit, void *arg) {
    Py_VISIT(self->records);
    return 0;
}

static void destroy(Guards *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->records);
    PyMem_Free(self->table);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"suspects", (PyCFunction)suspects, METH_NOARGS, "The numbers of the records that may differ."},
    {NULL},
};

PyTypeObject GuardsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native._extension.Guards",
    .tp_doc = "Guards(records, missing, anything, weak, parts), as observation/guards.py makes it.",
    .tp_basicsize = sizeof(Guards),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_traverse = (traverseproc)traverse,
    .tp_methods = methods,
};
