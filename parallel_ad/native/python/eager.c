/* The common case of `run` in core/operation.py, which defines it and takes every other case. */
#include "slots.h"

#define NAMES(X) \
    X(forward) X(cost) X(_saved) X(_origins) X(_uses_blas) X(_takes_scalars) X(_data) X(_node) X(_slot)
DECLARE_NAMES;
#define SLOTS(X)                                                                               \
    X(Tensor, _data) X(Tensor, _node) X(Tensor, _slot) X(Node, operation) X(Node, edges)       \
    X(Node, shape) X(Node, dtype) X(Node, level) X(Node, borrowed) X(Node, cost)
DECLARE_SLOTS;
/* A subclass may have a property in place of the slot. */
#define TENSOR_FIELD(tensor, field) \
    (Py_IS_TYPE(tensor, Tensor) ? GET(Tensor, tensor, field) : PyObject_GetAttr(tensor, name.field))

enum { MAX_INPUTS = 8, WORTH_RECYCLING = 16384 };
static PyTypeObject *Tensor, *Node;
static PyObject *finish, *explain, *guarded;
static Py_ssize_t copy_limit;

/* `owner_of` in core/exposure.py, or NULL if one of the array's bases is no ndarray. */
static PyObject *owner_of(PyObject *array) {
    while (array && PyArray_BASE(ARRAY(array)))
        array = PyArray_Check(PyArray_BASE(ARRAY(array))) ? PyArray_BASE(ARRAY(array)) : NULL;
    return array;
}

/* An array in EXPOSED has a weak reference, and few others do. */
static bool may_be_exposed(PyObject *array) {
    PyArrayObject_fields *owner = (PyArrayObject_fields *)owner_of(array);
    return !owner || __atomic_load_n(&owner->weakreflist, __ATOMIC_RELAXED);
}

static PyObject *borrowed_at(PyObject *edge) {
    return edge == Py_None ? Py_NewRef(Py_True) : GET(Node, edge, borrowed);
}

static PyObject *borrowed_from(PyObject *array, PyObject *arrays, PyObject *edges) {
    PyObject *owner = owner_of(array);
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(edges); k++) {
        PyObject *input = PyTuple_GET_ITEM(arrays, k + 1);
        if (PyArray_CheckExact(input) && owner_of(input) == owner)
            return borrowed_at(PyTuple_GET_ITEM(edges, k));
    }
    return Py_NewRef(owner ? Py_False : Py_True);
}

/* What to keep of a saved value. It is the input `at`, or no input if `at` is past the last. */
static PyObject *kept_of(PyObject *operation, PyObject *value, PyObject *arrays, PyObject *edges,
                         Py_ssize_t at) {
    if (!PyArray_CheckExact(value)) return Py_NewRef(value);
    PyObject *edge = at < PyTuple_GET_SIZE(edges) ? PyTuple_GET_ITEM(edges, at) : NULL;
    if (edge && PyArray_NBYTES(ARRAY(value)) <= copy_limit) {
        OWNED *edges_of_input = edge == Py_None || PyArray_BASE(ARRAY(value)) ? NULL : GET(Node, edge, edges);
        const int fresh = edges_of_input ? PyObject_IsTrue(edges_of_input) : 0;
        if (fresh <= 0) return PyErr_Occurred() ? NULL : PyArray_NewCopy(ARRAY(value), NPY_KEEPORDER);
    }
    OWNED *borrowed = edge ? borrowed_at(edge) : borrowed_from(value, arrays, edges);
    if (borrowed == Py_False && !may_be_exposed(value)) return Py_NewRef(value);
    return borrowed ? PyObject_CallFunctionObjArgs(guarded, operation, value, borrowed, NULL) : NULL;
}

static bool keep_saved(PyObject *operation, PyObject *arrays, PyObject *edges, PyObject *result) {
    OWNED *given = PyObject_GetAttr(operation, name._saved),
             *values = given ? PySequence_Tuple(given) : NULL;
    if (!values || !PyTuple_GET_SIZE(values)) return values;
    const Py_ssize_t count = PyTuple_GET_SIZE(values), inputs = PyTuple_GET_SIZE(edges);
    OWNED *saved = PyTuple_New(count), *origins = PyTuple_New(count);
    for (Py_ssize_t k = 0; saved && origins && k < count; k++) {
        PyObject *value = PyTuple_GET_ITEM(values, k);
        Py_ssize_t at = 0;
        while (at < inputs && PyTuple_GET_ITEM(arrays, at + 1) != value) at++;
        PyObject *kept = kept_of(operation, value, arrays, edges, at);
        if (!kept) return false;
        PyTuple_SET_ITEM(saved, k, kept);
        PyTuple_SET_ITEM(origins, k,
                         at < inputs || value == result ? PyLong_FromLong(at < inputs ? at : ~0)
                                                        : Py_NewRef(Py_None));
    }
    return saved && origins && !PyObject_SetAttr(operation, name._saved, saved) &&
           !PyObject_SetAttr(operation, name._origins, origins);
}

static PyObject *new_node(PyObject *operation, PyObject *arrays, PyObject *edges,
                          PyArrayObject *data, Py_ssize_t level) {
    OWNED *cost = PyObject_GetAttr(operation, name.cost),
             *node = cost ? Node->tp_alloc(Node, 0) : NULL;
    if (!node) return NULL;
    const double each = cost == Py_None ? 0 : PyFloat_AsDouble(cost);
    if (each == -1 && PyErr_Occurred()) return NULL;
    const bool made =
        (OWN(Node, node, operation) = Py_NewRef(operation)) && (OWN(Node, node, edges) = Py_NewRef(edges)) &&
        (OWN(Node, node, shape) = PyArray_IntTupleFromIntp(PyArray_NDIM(data), PyArray_DIMS(data))) &&
        (OWN(Node, node, dtype) = Py_NewRef(PyArray_DESCR(data))) &&
        (OWN(Node, node, level) = PyLong_FromSsize_t(level)) &&
        (OWN(Node, node, borrowed) = borrowed_from((PyObject *)data, arrays, edges)) &&
        (OWN(Node, node, cost) = PyFloat_FromDouble(cost == Py_None ? INFINITY : each * PyArray_SIZE(data)));
    return made ? Py_NewRef(node) : NULL;
}

/* Calls `forward`, with our allocator for large inputs only: switching costs a small operation. */
static PyObject *forward(PyObject *arrays) {
    const Py_ssize_t count = PyTuple_GET_SIZE(arrays);
    npy_intp most = 0;
    for (Py_ssize_t k = 1; k < count; k++) {
        PyObject *value = PyTuple_GET_ITEM(arrays, k);
        if (PyArray_CheckExact(value) && PyArray_NBYTES(ARRAY(value)) > most)
            most = PyArray_NBYTES(ARRAY(value));
    }
    const bool large = most >= WORTH_RECYCLING;
    OWNED *previous = large ? PyDataMem_SetHandler(recycling_allocator) : NULL;
    if (large && !previous) return NULL;
    PyObject *type, *error, *traceback;
    PyObject *result = PyObject_VectorcallMethod(name.forward, &PyTuple_GET_ITEM(arrays, 0), count, NULL);
    if (previous) {
        PyErr_Fetch(&type, &error, &traceback);
        Py_XDECREF(PyDataMem_SetHandler(previous));
        PyErr_Restore(type, error, traceback);
    }
    return result;
}

/* run(operation, inputs, recording), or NotImplemented before it has done anything. */
static PyObject *run(PyObject *module, PyObject *const *arguments, Py_ssize_t argument_count) {
    if (argument_count != 3 || !Tensor || !PyTuple_CheckExact(arguments[1]))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *operation = arguments[0], *inputs = arguments[1];
    const Py_ssize_t count = PyTuple_GET_SIZE(inputs);
    if (count > MAX_INPUTS || truth_of(operation, name._uses_blas))
        return PyErr_Clear(), Py_NewRef(Py_NotImplemented);
    /* `arrays` begins with the operation, as the arguments of a method do. */
    OWNED
        *arrays = PyTuple_New(count + 1),
        *edges = PyTuple_New(count);
    if (!arrays || !edges) return NULL;
    PyTuple_SET_ITEM(arrays, 0, Py_NewRef(operation));
    Py_ssize_t level = -1;
    bool any_tensor = false;
    for (Py_ssize_t k = 0; k < count; k++) {
        PyObject *value = PyTuple_GET_ITEM(inputs, k);
        const bool is_tensor = !PyArray_CheckExact(value) && PyObject_TypeCheck(value, Tensor);
        OWNED *data = is_tensor ? TENSOR_FIELD(value, _data) : Py_NewRef(value);
        OWNED *node = is_tensor && data ? TENSOR_FIELD(value, _node) : Py_NewRef(Py_None);
        OWNED *traced = is_tensor && data && node ? TENSOR_FIELD(value, _slot) : Py_NewRef(Py_None);
        OWNED *its_level = node == Py_None                          ? PyLong_FromLong(-1)
                           : node && PyObject_TypeCheck(node, Node) ? GET(Node, node, level)
                                                                    : NULL;
        if (data && (PyArray_IsScalar(data, Number) || PyArray_IsScalar(data, Bool)))
            Py_SETREF(data, PyArray_FromScalar(data, NULL));
        bool usual =
            data && node && traced == Py_None && its_level && PyLong_CheckExact(its_level) &&
            (PyArray_CheckExact(data) || ((PyFloat_CheckExact(data) || PyLong_CheckExact(data)) &&
                                          truth_of(operation, name._takes_scalars) > 0));
        if (!usual) return PyErr_Clear(), Py_NewRef(Py_NotImplemented);
        for (Py_ssize_t other = 1; other <= k; other++)
            if (data && PyTuple_GET_ITEM(arrays, other) == data && PyArray_CheckExact(data))
                Py_SETREF(data, PyArray_View(ARRAY(data), NULL, NULL));
        if (!data) return NULL;
        PyTuple_SET_ITEM(arrays, k + 1, Py_NewRef(data));
        PyTuple_SET_ITEM(edges, k, Py_NewRef(node));
        if (PyLong_AsSsize_t(its_level) > level) level = PyLong_AsSsize_t(its_level);
        any_tensor |= is_tensor;
    }
    if (arguments[2] != Py_True) level = -1;

    OWNED *result = forward(arrays);
    if (!result) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        PyErr_NormalizeException(&type, &error, &traceback);
        Py_XDECREF(PyObject_CallFunction(explain, "OON", error, operation,
                                         PyTuple_GetSlice(arrays, 1, count + 1)));
        PyErr_Restore(type, error, traceback);
        return NULL;
    }
    if (!PyArray_CheckExact(result) && !PyArray_IsScalar(result, Generic))
        return PyObject_CallFunction(finish, "ONOOnO", operation,
                                     PyTuple_GetSlice(arrays, 1, count + 1), edges, result, level,
                                     any_tensor ? Py_True : Py_False);
    if (!any_tensor) return Py_NewRef(result);
    OWNED *data =
        PyArray_CheckExact(result) ? Py_NewRef(result) : PyArray_FromScalar(result, NULL);
    if (!data) return NULL;
    const bool recorded =
        level >= 0 && (PyArray_ISFLOAT(ARRAY(data)) || PyArray_ISCOMPLEX(ARRAY(data)));
    if (recorded && !keep_saved(operation, arrays, edges, result)) return NULL;
    OWNED *tensor = Tensor->tp_alloc(Tensor, 0);
    if (!tensor) return NULL;
    OWN(Tensor, tensor, _data) = Py_NewRef(data), OWN(Tensor, tensor, _slot) = Py_NewRef(Py_None);
    OWN(Tensor, tensor, _node) = recorded ? new_node(operation, arrays, edges, ARRAY(data), level) : Py_NewRef(Py_None);
    return OWN(Tensor, tensor, _node) ? Py_NewRef(tensor) : NULL;
}

static PyObject *use_graph(PyObject *module, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O!O!OOOn", &PyType_Type, &Tensor, &PyType_Type, &Node, &finish,
                          &explain, &guarded, &copy_limit) || !(SLOTS(FIND_SLOT) true))
        return Tensor = NULL, NULL;
    Py_INCREF(arguments); /* Keeps the borrowed arguments alive. */
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"use_graph", use_graph, METH_VARARGS, "use_graph(Tensor, Node, finish, explain, guarded, copy_limit)"},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, "run(operation, inputs, recording)"},
    {NULL},
};

int start_eager(PyObject *module) {
    NAMES(INTERN_NAME)
    return PyModule_AddFunctions(module, functions);
}
