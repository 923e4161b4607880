/* The twins of state/tables.py and optim/rows.py. They leave unusual cases to Python.

   Lookups and steps evict the interpreter from a core's caches, so Python code between them runs
   several times slower than in a dense step, and holds the GIL for all that time. */
#include "access.h"
#include "calls.h"
#include "ownership.h"

#define NAMES(X)                                                                             \
    X(_node) X(_parts) X(acquire) X(block) X(dtype) X(grad) X(history) X(lock) X(parameter) \
    X(pins) X(queue) X(release) X(shape) X(store) X(view) X(whole)
DECLARE_NAMES;

static PyTypeObject *Table;
static PyObject *data_slot, *exposed, *assign_all;

static PyObject *get(PyObject *owner, PyObject *attribute) {
    return owner ? PyObject_GetAttr(owner, attribute) : NULL;
}

static PyObject *leaf_of(PyObject *tensor) {
    return tensor && Table && PyObject_TypeCheck(tensor, Table) ? get(tensor, name._node) : NULL;
}

bool is_table_like(PyObject *tensor, PyObject *shape, PyObject *dtype) {
    OWNED *leaf = leaf_of(tensor), *own_shape = get(leaf, name.shape);
    OWNED *own_dtype = own_shape ? get(leaf, name.dtype) : NULL;
    return own_dtype == dtype && PyObject_RichCompareBool(own_shape, shape, Py_EQ) > 0;
}

/* Returns the store's lock, if that was free. */
static PyObject *locked(PyObject *store) {
    OWNED *lock = get(store, name.lock);
    OWNED *taken = lock ? PyObject_CallMethodOneArg(lock, name.acquire, Py_False) : NULL;
    return taken == Py_True ? Py_NewRef(lock) : NULL;
}

static void unlock(PyObject *lock) {
    PyObject *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    Py_XDECREF(PyObject_CallMethodNoArgs(lock, name.release));
    PyErr_Restore(error[0], error[1], error[2]);
}

/* The view of the store's TableMemory, if that is still of the table's array. Needs the store's lock. */
static PyObject *current_view(PyObject *table, PyObject *store, bool to_write) {
    OWNED *block = get(store, name.block);
    OWNED *whole = block == Py_None ? NULL : get(block, name.whole);
    OWNED *stored = whole ? Py_TYPE(data_slot)->tp_descr_get(data_slot, table, NULL) : NULL;
    if (!stored || stored != whole) return NULL;
    if (to_write) {
        /* As `TableMemory.is_private`, with our own two references. */
        OWNED *key = is_donatable(whole, 5) ? PyLong_FromVoidPtr(whole) : NULL;
        if (!key || PyDict_Contains(exposed, key)) return NULL;
    }
    return get(block, name.view);
}

static PyObject *longer_queue(PyObject *arguments) {
    OWNED *held = arguments;
    return held ? queue_access(NULL, held) : NULL;
}

static PyObject *last_of(PyObject *queue) {
    return PyTuple_GET_ITEM(queue, PyTuple_GET_SIZE(queue) - 1);
}

PyObject *begin_read(PyObject *table, PyObject *indices, PyObject *values) {
    OWNED *rows = PyArray_CheckExact(indices)
                      ? PyArray_FROM_OTF(indices, NPY_INT64, NPY_ARRAY_CARRAY_RO | NPY_ARRAY_FORCECAST)
                      : NULL;
    OWNED *leaf = rows ? leaf_of(table) : NULL, *store = get(leaf, name.store), *lock = locked(store);
    if (!lock) return PyErr_Clear(), NULL;
    OWNED *view = current_view(table, store, false), *queue = view ? get(store, name.queue) : NULL;
    OWNED *longer = queue ? longer_queue(Py_BuildValue("(O(O)((OO)))", queue, view, rows, values)) : NULL;
    const bool queued = longer && PyObject_SetAttr(store, name.queue, longer) == 0;
    unlock(lock);
    return queued ? Py_NewRef(last_of(longer)) : (PyErr_Clear(), NULL);
}

static bool append(PyObject *list, PyObject *new_reference) {
    OWNED *item = new_reference;
    return item && PyList_Append(list, item) == 0;
}

/* The table's view and then its running arrays, if all can be written in place. */
static PyObject *written_arrays(PyObject *table, PyObject *store, PyObject *buffers, PyObject *names) {
    const Py_ssize_t count = PyTuple_GET_SIZE(names);
    OWNED *view = PyDict_GET_SIZE(buffers) == count ? current_view(table, store, true) : NULL;
    OWNED *arrays = view ? PyTuple_New(1 + count) : NULL;
    if (!arrays) return NULL;
    PyTuple_SET_ITEM(arrays, 0, Py_NewRef(view));
    for (Py_ssize_t k = 0; k < count; k++) {
        PyObject *buffer = PyDict_GetItemWithError(buffers, PyTuple_GET_ITEM(names, k));
        PyObject *base = buffer && PyArray_CheckExact(buffer) ? PyArray_BASE(ARRAY(buffer)) : NULL;
        if (!is_donatable(base, 1)) return NULL;
        PyTuple_SET_ITEM(arrays, 1 + k, Py_NewRef(buffer));
    }
    return Py_NewRef(arrays);
}

/* Takes a RowUpdate's lock, and adds to the three lists. */
static bool prepare(PyObject *update, PyObject *locks, PyObject *swaps, PyObject *accesses) {
    PyObject *slot, *gradient, *rule, *factor, *names, *settings, *buffers;
    Py_ssize_t steps;
    if (!PyTuple_Check(update) ||
        !PyArg_ParseTuple(update, "OOO!OO!O", &slot, &gradient, &PyTuple_Type, &rule, &factor,
                          &PyTuple_Type, &names, &settings) || !PyTuple_GET_SIZE(rule))
        return false;
    OWNED *table = get(slot, name.parameter), *leaf = leaf_of(table), *store = get(leaf, name.store);
    OWNED *lock = locked(store);
    if (!lock) return false;
    if (PyList_Append(locks, lock) < 0) return unlock(lock), false;
    OWNED *history = truth_of(store, name.pins) ? NULL : get(slot, name.history);
    if (!history || !PyTuple_Check(history) ||
        !PyArg_ParseTuple(history, "nO!", &steps, &PyDict_Type, &buffers))
        return false;
    OWNED *arrays = written_arrays(table, store, buffers, names);
    OWNED *parts = arrays ? get(gradient, name._parts) : NULL, *queue = parts ? get(store, name.queue) : NULL;
    OWNED *longer = queue ? longer_queue(Py_BuildValue("(OOOONO)", queue, arrays, parts, PyTuple_GET_ITEM(rule, 0),
                                                       PyTuple_GetSlice(rule, 1, PY_SSIZE_T_MAX), factor))
                          : NULL;
    return longer && append(swaps, PyTuple_Pack(3, leaf, name.grad, Py_None)) &&
           append(swaps, Py_BuildValue("(OO(nO))", slot, name.history, steps + 1, buffers)) &&
           append(swaps, PyTuple_Pack(3, store, name.queue, longer)) &&
           PyList_Append(accesses, last_of(longer)) == 0;
}

static PyObject *swap_and_queue(PyObject *module, PyObject *arguments) {
    PyObject *given_swaps, *stores, *updates;
    if (!PyArg_ParseTuple(arguments, "OOO!", &given_swaps, &stores, &PyList_Type, &updates)) return NULL;
    OWNED *swaps = PySequence_List(given_swaps), *locks = swaps ? PyList_New(0) : NULL;
    OWNED *accesses = locks ? PyList_New(0) : NULL;
    if (!accesses) return NULL;
    bool usual = true;
    for (Py_ssize_t k = 0; usual && k < PyList_GET_SIZE(updates); k++)
        usual = prepare(PyList_GET_ITEM(updates, k), locks, swaps, accesses);
    OWNED *result = usual ? PyList_AsTuple(accesses) : (PyErr_Clear(), Py_NewRef(Py_None));
    OWNED *done = usual && result ? PyObject_CallFunctionObjArgs(assign_all, swaps, stores, NULL) : NULL;
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(locks); k++) unlock(PyList_GET_ITEM(locks, k));
    return usual && !done ? NULL : Py_NewRef(result);
}

static PyObject *use_tables(PyObject *module, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O!O!O!O", &PyType_Type, &Table, &PyMemberDescr_Type, &data_slot,
                          &PyDict_Type, &exposed, &assign_all))
        return Table = NULL, NULL;
    Py_INCREF(arguments); /* Keeps them for good. */
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"use_tables", use_tables, METH_VARARGS, "use_tables(Table, the slot of _data, EXPOSED, assign_all)"},
    {"swap_and_queue", swap_and_queue, METH_VARARGS,
     "swap_and_queue(swaps, stores, updates): the accesses, or None if it has done nothing"},
    {NULL},
};

int start_tables(PyObject *module) {
    NAMES(INTERN_NAME)
    return PyModule_AddFunctions(module, functions);
}
