/* The common case of `Compiled.__call__`: a Program fits the arguments, and all its guards hold.
   On any doubt this does nothing, and Python decides. compiler/replaying/shortcuts.py describes one. */
#include "access.h"
#include "calls.h"

#define NAMES(X) \
    X(shortcut) X(tracer) X(watcher) X(stand_ins) X(partition) X(recording) X(pinned) X(_data) X(_node) X(frozen)
DECLARE_NAMES;

/* What an argument must be: the tuple (kind, first, second). */
enum { LAYOUT, TYPE, IDENTICAL, EQUAL };

/* The objects are borrowed from the description. */
typedef struct {
    PyObject_HEAD
    PyObject *description, *positional, *named, *entries, *guards, *replay;
    PyObject *layouts, *frozen, *readings, *twins, *distinct; /* As in `_Conditions`, in variants.py. */
    PyObject *evaluate, *casts;                    /* As in `Derivation`, in formulas.py. The first may be None. */
    PyObject *finish;                              /* A function of the result and the arguments, or None. */
    int recording;
    atomic_llong hits;
} Shortcut;

static PyTypeObject ShortcutType;

static bool is_expected(PyObject *value, PyObject *entry) {
    PyObject **parts = PySequence_Fast_ITEMS(entry);
    switch (PyLong_AsLong(parts[0])) {
    case LAYOUT: return has_layout(value, parts[1], parts[2]);
    case TYPE: return (PyObject *)Py_TYPE(value) == parts[1];
    case IDENTICAL: return value == PyLong_AsVoidPtr(parts[1]);
    default:
        if ((PyObject *)Py_TYPE(value) != parts[1]) return false;
        if (!PyFloat_CheckExact(value)) return PyObject_RichCompareBool(value, parts[2], Py_EQ) > 0;
        const double given = PyFloat_AS_DOUBLE(value), expected = PyFloat_AsDouble(parts[2]);
        return !memcmp(&given, &expected, sizeof given);
    }
}

/* Appends the leaves to `flat`, as trees.py would, if `value` has this structure. The dataclasses go
   to `*instances`, which is made for the first. */
static bool matches(const Shortcut *self, PyObject *value, PyObject *structure, PyObject *flat, PyObject **instances) {
    if (structure == Py_None) {
        const Py_ssize_t position = PyList_GET_SIZE(flat);
        return position < PyTuple_GET_SIZE(self->entries) &&
               is_expected(value, PyTuple_GET_ITEM(self->entries, position)) && PyList_Append(flat, value) == 0;
    }
    PyObject *kind = PyTuple_GET_ITEM(structure, 0), *keys = PyTuple_GET_ITEM(structure, 1),
             *children = PyTuple_GET_ITEM(structure, 2), *read = PyTuple_GET_ITEM(structure, 3);
    if ((PyObject *)Py_TYPE(value) != kind) return false;
    OWNED *attributes = read == Py_None ? NULL : PyObject_CallOneArg(read, value);
    if (read != Py_None) {
        if (!attributes || !(*instances || (*instances = PyList_New(0))) || PyList_Append(*instances, value) < 0) return false;
        value = attributes;
    }
    if (PyObject_Length(value) != PyTuple_GET_SIZE(children)) return false;
    if (!PyTuple_GET_SIZE(children)) return true;
    /* Copies, since another thread could change a list or a dict. */
    OWNED *own_keys = keys == Py_None ? NULL : PySequence_Tuple(value);
    if (keys != Py_None && (!own_keys || PyObject_RichCompareBool(own_keys, keys, Py_EQ) <= 0)) return false;
    OWNED *items = keys == Py_None ? PySequence_Tuple(value) : PyMapping_Values(value);
    bool all = items && PySequence_Fast_GET_SIZE(items) == PyTuple_GET_SIZE(children);
    for (Py_ssize_t k = 0; all && k < PyTuple_GET_SIZE(children); k++)
        all = matches(self, PySequence_Fast_ITEMS(items)[k], PyTuple_GET_ITEM(children, k), flat, instances);
    return all;
}

#define FOR_EACH(parts, tuple)                                                \
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(tuple); index++)      \
        for (PyObject **parts = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(tuple, index)); parts; parts = NULL)

static bool is_surely_current(const Shortcut *self, PyObject *flat) {
    FOR_EACH(parts, self->layouts) {
        if (!is_plain_tensor(parts[0]) && is_table_like(parts[0], parts[1], parts[2])) continue;
        OWNED *data = PyObject_GetAttr(parts[0], name._data);
        if (!data || !has_layout(data, parts[1], parts[2])) return false;
    }
    FOR_EACH(parts, self->frozen) {
        OWNED *node = PyObject_GetAttr(parts[0], name._node);
        if (!node || truth_of(node, name.frozen) != (parts[1] == Py_True)) return false;
    }
    FOR_EACH(parts, self->twins) {
        PyObject *first = PyList_GetItem(flat, PyLong_AsSsize_t(parts[0]));
        if (!first || first != PyList_GetItem(flat, PyLong_AsSsize_t(parts[1]))) return false;
    }
    for (Py_ssize_t k = 1; k < PyTuple_GET_SIZE(self->distinct); k++) {
        PyObject **positions = PySequence_Fast_ITEMS(self->distinct), *later = PyList_GetItem(flat, PyLong_AsSsize_t(positions[k]));
        for (Py_ssize_t earlier = 0; earlier < k; earlier++)
            if (!later || later == PyList_GetItem(flat, PyLong_AsSsize_t(positions[earlier]))) return false;
    }
    FOR_EACH(parts, self->readings) {
        OWNED *value = PyObject_CallNoArgs(parts[0]);
        if (!value || PyObject_RichCompareBool(value, parts[1], Py_EQ) <= 0) return false;
    }
    return true;
}

/* `Derivation.extended`, in place. */
static bool extend(const Shortcut *self, PyObject *flat) {
    OWNED *holds = self->evaluate == Py_None ? Py_NewRef(Py_True) : PyObject_CallOneArg(self->evaluate, flat);
    if (holds != Py_True) return false;
    FOR_EACH(parts, self->casts) {
        PyObject *value = PyList_GetItem(flat, PyLong_AsSsize_t(parts[0]));
        if (!value || !PyArray_DescrCheck(parts[1])) return false;
        OWNED *array = PyArray_FromAny(value, (PyArray_Descr *)Py_NewRef(parts[1]), 0, 0, NPY_ARRAY_FORCECAST, NULL);
        if (!array && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear(); /* An overflow may be an error. */
        if (!array || PyList_Append(flat, array) < 0) return false;
    }
    return true;
}

/* The program's arguments, or NULL, with an exception only if that is to be raised. */
static PyObject *arguments_for(const Shortcut *self, PyObject *args, PyObject *kwargs) {
    OWNED *flat = PyList_New(0), *instances = NULL;
    if (!flat || !matches(self, args, self->positional, flat, &instances) ||
        !matches(self, kwargs, self->named, flat, &instances) ||
        (instances && PyList_SetSlice(flat, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, instances) < 0) || !guards_hold(self->guards))
        return NULL;
    return is_surely_current(self, flat) && extend(self, flat) ? Py_NewRef(flat) : NULL;
}

/* take_shortcut(variants, mode, args, kwargs), or NotImplemented before it has done anything. */
static PyObject *take_shortcut(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 4 || !PyTuple_CheckExact(given[0])) Py_RETURN_NOTIMPLEMENTED;
    PyObject *variants = given[0], *mode = given[1];
    OWNED *tracer = PyObject_GetAttr(mode, name.tracer), *watcher = tracer ? PyObject_GetAttr(mode, name.watcher) : NULL;
    if (!watcher) return NULL;
    if (tracer != Py_None || watcher != Py_None || truth_of(mode, name.stand_ins) ||
        truth_of(mode, name.partition))
        Py_RETURN_NOTIMPLEMENTED;
    const int recording = truth_of(mode, name.recording);
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(variants); k++) {
        PyObject *variant = PyTuple_GET_ITEM(variants, k);
        OWNED *found = PyObject_GetAttr(variant, name.shortcut);
        if (!found) return NULL;
        Shortcut *self = (Shortcut *)found;
        if (!Py_IS_TYPE(found, &ShortcutType) || self->recording != recording) continue;
        OWNED *arguments = arguments_for(self, given[2], given[3]);
        /* An object that was known by its address may have died meanwhile, which ends a shortcut. */
        OWNED *still = arguments ? PyObject_GetAttr(variant, name.shortcut) : NULL;
        if (PyErr_Occurred()) return NULL;
        if (still != found) continue;
        atomic_fetch_add_explicit(&self->hits, 1, memory_order_relaxed);
        OWNED *result = replay(self->replay, arguments, truth_of(mode, name.pinned));
        if (!result || self->finish == Py_None) return Py_XNewRef(result);
        return PyObject_CallFunctionObjArgs(self->finish, result, arguments, NULL);
    }
    Py_RETURN_NOTIMPLEMENTED;
}

static PyObject *take_hits(Shortcut *self, PyObject *unused) {
    return PyLong_FromLongLong(atomic_exchange(&self->hits, 0));
}

static bool are_tuples_of(PyObject *tuple, Py_ssize_t length) {
    bool all = PyTuple_Check(tuple);
    for (Py_ssize_t k = 0; all && k < PyTuple_GET_SIZE(tuple); k++)
        all = PyTuple_Check(PyTuple_GET_ITEM(tuple, k)) && PyTuple_GET_SIZE(PyTuple_GET_ITEM(tuple, k)) == length;
    return all;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Shortcut *self = (Shortcut *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->description = Py_NewRef(arguments);
    if (PyArg_ParseTuple(arguments, "OOpOO!OOOOO!OOO!O", &self->positional, &self->named, &self->recording,
                         &self->entries, &GuardsType, &self->guards, &self->layouts, &self->frozen,
                         &self->readings, &self->twins, &PyTuple_Type, &self->distinct, &self->evaluate,
                         &self->casts, &ReplayType, &self->replay, &self->finish) &&
        are_tuples_of(self->entries, 3) && are_tuples_of(self->layouts, 3) &&
        are_tuples_of(self->frozen, 2) && are_tuples_of(self->readings, 2) &&
        are_tuples_of(self->twins, 2) && are_tuples_of(self->casts, 2))
        return (PyObject *)self;
    refuse("not a shortcut");
    return Py_DECREF(self), NULL;
}

static int traverse(Shortcut *self, visitproc visit, void *arg) {
    Py_VISIT(self->description);
    return 0;
}

static void destroy(Shortcut *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->description);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"take_hits", (PyCFunction)take_hits, METH_NOARGS, "The calls that it has served since this was last asked."},
    {NULL},
};

static PyTypeObject ShortcutType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native._extension.Shortcut",
    .tp_doc = "A signature, the guards of one Program for it, and that Program's Replay.",
    .tp_basicsize = sizeof(Shortcut),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_traverse = (traverseproc)traverse,
    .tp_methods = methods,
};

static PyMethodDef functions[] = {
    {"take_shortcut", (PyCFunction)(void (*)(void))take_shortcut, METH_FASTCALL,
     "take_shortcut(variants, mode, args, kwargs)"},
    {NULL},
};

int start_calls(PyObject *module) {
    NAMES(INTERN_NAME)
    if (start_replay(module) < 0 || start_swaps(module) < 0 || start_updates(module) < 0) return -1;
    return PyModule_AddType(module, &ShortcutType) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
