/* The common case of eager mode's two hot loops. Their definitions are `run` in core/operation.py
   and `visit_serially` in engine/visitor.py, and whatever is unusual goes back to that code. */
#include "references.h"

#define NAMES(X)                                                                                  \
    X(forward)                                                                                    \
    X(backward) X(cost) X(_saved) X(_origins) X(_fingerprints) X(_outputs) X(_builtin)            \
        X(_uses_blas) X(_takes_scalars) X(_data) X(_node) X(_slot) X(operation) X(edges) X(shape) \
            X(dtype) X(level) X(borrowed) X(frozen) X(roots) X(children) X(inner) X(ends)         \
                X(reaches_outside) X(costly) X(partition) X(pinned) X(stand_ins) X(tracer)        \
                    X(watcher) X(recording) X(apply) X(_settings)
DECLARE_NAMES;

enum { MAX_INPUTS = 8, SMALL_SUM = 512, WORTH_RECYCLING = 16384 };
static PyTypeObject *Tensor, *Node;
static PyObject *finish, *explain, *guarded, *mode_variable, *apply_in_python, *run_in_python;
static Py_ssize_t copy_limit;

/* Sets an attribute to a new reference, which may be NULL after an error. */
static bool give(PyObject *owner, PyObject *attribute, PyObject *value) {
    OWNED *held = value;
    return held && PyObject_SetAttr(owner, attribute, held) == 0;
}

/* `owner_of` in core/exposure.py, or NULL if the way there leads through another kind of object. */
static PyObject *owner_of(PyObject *array) {
    while (array && PyArray_BASE(ARRAY(array)))
        array = PyArray_Check(PyArray_BASE(ARRAY(array))) ? PyArray_BASE(ARRAY(array)) : NULL;
    return array;
}

/* An exposed array has a weak reference, and few others do. */
static bool may_be_exposed(PyObject *array) {
    PyArrayObject_fields *owner = (PyArrayObject_fields *)owner_of(array);
    return !owner || __atomic_load_n(&owner->weakreflist, __ATOMIC_RELAXED);
}

static PyObject *borrowed_at(PyObject *edge) {
    return edge == Py_None ? Py_NewRef(Py_True) : PyObject_GetAttr(edge, name.borrowed);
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

/* What to keep of a saved value, which is the input `at`, or else none of them. */
static PyObject *kept_of(PyObject *operation, PyObject *value, PyObject *arrays, PyObject *edges,
                         Py_ssize_t at) {
    if (!PyArray_CheckExact(value)) return Py_NewRef(value);
    PyObject *edge = at < PyTuple_GET_SIZE(edges) ? PyTuple_GET_ITEM(edges, at) : NULL;
    if (edge && PyArray_NBYTES(ARRAY(value)) <= copy_limit) {
        int fresh = edge == Py_None || PyArray_BASE(ARRAY(value)) ? 0 : truth_of(edge, name.edges);
        if (fresh <= 0) return fresh ? NULL : PyArray_NewCopy(ARRAY(value), NPY_KEEPORDER);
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
    bool made =
        give(node, name.operation, Py_NewRef(operation)) &&
        give(node, name.edges, Py_NewRef(edges)) &&
        give(node, name.shape, PyArray_IntTupleFromIntp(PyArray_NDIM(data), PyArray_DIMS(data))) &&
        give(node, name.dtype, Py_NewRef(PyArray_DESCR(data))) &&
        give(node, name.level, PyLong_FromSsize_t(level)) &&
        give(node, name.borrowed, borrowed_from((PyObject *)data, arrays, edges)) &&
        give(node, name.cost,
             PyFloat_FromDouble(cost == Py_None ? INFINITY : each * PyArray_SIZE(data)));
    return made ? Py_NewRef(node) : NULL;
}

/* Calls `forward`. Changing the allocator takes as long as a small operation does. */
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
        OWNED *data = is_tensor ? PyObject_GetAttr(value, name._data) : Py_NewRef(value);
        OWNED *node = is_tensor ? PyObject_GetAttr(value, name._node) : Py_NewRef(Py_None);
        OWNED *slot = is_tensor ? PyObject_GetAttr(value, name._slot) : Py_NewRef(Py_None);
        OWNED *its_level =
            node && node != Py_None ? PyObject_GetAttr(node, name.level) : PyLong_FromLong(-1);
        if (data && (PyArray_IsScalar(data, Number) || PyArray_IsScalar(data, Bool)))
            Py_SETREF(data, PyArray_FromScalar(data, NULL));
        bool usual =
            data && node && slot == Py_None && its_level && PyLong_CheckExact(its_level) &&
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
    bool made =
        tensor && give(tensor, name._data, Py_NewRef(data)) &&
        give(tensor, name._slot, Py_NewRef(Py_None)) &&
        give(tensor, name._node,
             recorded ? new_node(operation, arrays, edges, ARRAY(data), level)
                      : Py_NewRef(Py_None));
    return made ? Py_NewRef(tensor) : NULL;
}

/* `Operation.apply`: (class, *inputs, **settings). */
static PyObject *apply(PyObject *module, PyObject *const *given, Py_ssize_t count, PyObject *names) {
    OWNED *mode = NULL;
    if (!count || !Tensor) return PyErr_Format(PyExc_TypeError, "apply(class, *inputs, **settings)");
    if (PyContextVar_Get(mode_variable, NULL, &mode) < 0) return NULL;
    OWNED *tracer = PyObject_GetAttr(mode, name.tracer);
    if (!tracer) return NULL;
    PyObject *unusual[] = {name.partition, name.pinned, name.stand_ins, name.watcher};
    for (size_t k = 0; k < sizeof unusual / sizeof *unusual; k++) {
        OWNED *value = PyObject_GetAttr(mode, unusual[k]);
        if (value != Py_None && !(value && PyDict_CheckExact(value) && !PyDict_GET_SIZE(value)))
            return value ? PyObject_Vectorcall(apply_in_python, given, count, names) : NULL;
    }
    OWNED *operation = PyObject_Vectorcall(given[0], given + count, 0, names);
    OWNED *inputs = operation ? PyTuple_New(count - 1) : NULL, *settings = inputs ? PyDict_New() : NULL;
    if (!settings) return NULL;
    for (Py_ssize_t k = 1; k < count; k++) PyTuple_SET_ITEM(inputs, k - 1, Py_NewRef(given[k]));
    for (Py_ssize_t k = 0; names && k < PyTuple_GET_SIZE(names); k++)
        if (PyDict_SetItem(settings, PyTuple_GET_ITEM(names, k), given[count + k]) < 0) return NULL;
    if (tracer != Py_None)
        return PyObject_VectorcallMethod(name.apply, (PyObject *[]){tracer, operation, inputs, settings}, 4, NULL);
    OWNED *recording = PyObject_GetAttr(mode, name.recording);
    OWNED *result = recording ? run(module, (PyObject *[]){operation, inputs, recording}, 3) : NULL;
    if (result != Py_NotImplemented) return Py_XNewRef(result);
    if (PyObject_SetAttr(operation, name._settings, settings) < 0) return NULL;
    return PyObject_Vectorcall(run_in_python, (PyObject *[]){operation, inputs, mode}, 3, NULL);
}

/* at_risk(operations): a list that has all those which saved an array that the user can reach. */
static PyObject *at_risk(PyObject *module, PyObject *operations) {
    OWNED *all = PySequence_Tuple(operations), *found = all ? PyList_New(0) : NULL;
    for (Py_ssize_t k = 0; found && k < PyTuple_GET_SIZE(all); k++) {
        PyObject *operation = PyTuple_GET_ITEM(all, k);
        OWNED *given = PyObject_GetAttr(operation, name._saved),
                 *saved = given ? PySequence_Tuple(given) : NULL;
        int risky = saved ? truth_of(operation, name._fingerprints) : -1;
        for (Py_ssize_t at = 0; !risky && at < PyTuple_GET_SIZE(saved); at++)
            risky = PyArray_CheckExact(PyTuple_GET_ITEM(saved, at)) &&
                    may_be_exposed(PyTuple_GET_ITEM(saved, at));
        if (risky < 0 || (risky && PyList_Append(found, operation) < 0)) return NULL;
    }
    return Py_XNewRef(found);
}

/* The state of `Traversal._discover` in engine/traversal.py. */
typedef struct {
    PyObject *children, *inner, *ends, *pending, *targets;
    Py_ssize_t floor;
    double threshold, costly;
    bool reaches_outside, met_frozen;
} Walk;

static bool meet(Walk *walk, PyObject *node) {
    PyObject *count = PyDict_GetItemWithError(walk->children, node);
    OWNED *more = PyLong_FromSsize_t(count ? PyLong_AsSsize_t(count) + 1 : 1);
    if (count) return more && PyDict_SetItem(walk->children, node, more) == 0;
    OWNED *level = PyErr_Occurred() ? NULL : PyObject_GetAttr(node, name.level);
    OWNED *edges = level ? PyObject_GetAttr(node, name.edges) : NULL;
    if (!edges) return false;
    if (PyLong_AsSsize_t(level) < walk->floor) return walk->reaches_outside = true;
    const bool has_edges = PyObject_IsTrue(edges) > 0, is_target = PySet_Contains(walk->targets, node) > 0;
    if (has_edges && !is_target) {
        OWNED *cost = PyObject_GetAttr(node, name.cost);
        if (cost && PyFloat_AsDouble(cost) >= walk->threshold) walk->costly += PyFloat_AsDouble(cost);
        return !PyErr_Occurred() && !PyDict_SetItem(walk->children, node, more) &&
               !PyList_Append(walk->inner, node) && !PyList_Append(walk->pending, edges);
    }
    const bool frozen = truth_of(node, name.frozen) > 0;
    if (!is_target && (walk->floor || frozen)) return walk->met_frozen |= frozen, !PyErr_Occurred();
    walk->reaches_outside |= has_edges;
    return !PyErr_Occurred() && !PyDict_SetItem(walk->children, node, more) && !PyList_Append(walk->ends, node);
}

static PyObject *discover(PyObject *module, PyObject *arguments) {
    Walk walk = {0};
    PyObject *traversal;
    if (!PyArg_ParseTuple(arguments, "OO!nd", &traversal, &PySet_Type, &walk.targets, &walk.floor, &walk.threshold))
        return NULL;
    OWNED *children = PyObject_GetAttr(traversal, name.children);
    OWNED *inner = children ? PyObject_GetAttr(traversal, name.inner) : NULL;
    OWNED *ends = inner ? PyObject_GetAttr(traversal, name.ends) : NULL;
    OWNED *pending = ends ? Py_BuildValue("[N]", PyObject_GetAttr(traversal, name.roots)) : NULL;
    if (!pending) return NULL;
    walk.children = children, walk.inner = inner, walk.ends = ends, walk.pending = pending;
    for (Py_ssize_t count; (count = PyList_GET_SIZE(pending));) {
        OWNED *nodes = PySequence_Tuple(PyList_GET_ITEM(pending, count - 1));
        if (!nodes || PyList_SetSlice(pending, count - 1, count, NULL) < 0) return NULL;
        for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(nodes); k++)
            if (PyTuple_GET_ITEM(nodes, k) != Py_None && !meet(&walk, PyTuple_GET_ITEM(nodes, k))) return NULL;
    }
    const bool noted = give(traversal, name.reaches_outside, PyBool_FromLong(walk.reaches_outside)) &&
                       give(traversal, name.costly, PyFloat_FromDouble(walk.costly));
    return noted ? PyBool_FromLong(walk.met_frozen) : NULL;
}

/* The state of one serial pass, and the Python functions that define its steps. */
typedef struct {
    PyObject *ready, *waiting, *sums, *operations, *gradients, *mode;
    PyObject *total_of, *entries_of, *gradient_of, *accumulate, *one_entry_each;
} Pass;

static PyObject *pop(PyObject *dict, PyObject *key) {
    PyObject *value = PyDict_GetItemWithError(dict, key);
    if (!value) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    Py_INCREF(value);
    PyDict_DelItem(dict, key);
    return value;
}

static PyObject *entries_of(Pass *pass, PyObject *node, PyObject *operation, PyObject *grad,
                            bool builtin, Py_ssize_t inputs) {
    OWNED *saved = PyObject_GetAttr(operation, name._saved);
    if (!builtin || !saved || !PyTuple_CheckExact(saved) || PyTuple_GET_SIZE(saved) > MAX_INPUTS ||
        truth_of(operation, name._outputs))
        return PyErr_Clear(), PyObject_CallFunctionObjArgs(pass->entries_of, node, operation, grad,
                                                           pass->mode, NULL);
    PyObject *arguments[MAX_INPUTS + 2] = {operation, grad};
    memcpy(arguments + 2, &PyTuple_GET_ITEM(saved, 0), PyTuple_GET_SIZE(saved) * sizeof *arguments);
    OWNED *entries =
        PyObject_VectorcallMethod(name.backward, arguments, PyTuple_GET_SIZE(saved) + 2, NULL);
    if (!entries || (PyTuple_CheckExact(entries) && PyTuple_GET_SIZE(entries) == inputs))
        return Py_XNewRef(entries);
    if (inputs == 1 && PyArray_CheckExact(entries)) return PyTuple_Pack(1, entries);
    return PyObject_CallFunction(pass->one_entry_each, "OnO", entries, inputs, operation);
}

static bool fits(PyObject *part, PyObject *edge) {
    if (!PyArray_CheckExact(part)) return false;
    OWNED *dtype = PyObject_GetAttr(edge, name.dtype),
             *shape = PyObject_GetAttr(edge, name.shape);
    bool same = dtype == (PyObject *)PyArray_DESCR(ARRAY(part)) && shape &&
                PyTuple_CheckExact(shape) && PyTuple_GET_SIZE(shape) == PyArray_NDIM(ARRAY(part));
    for (int axis = 0; same && axis < PyArray_NDIM(ARRAY(part)); axis++)
        same = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis)) == PyArray_DIM(ARRAY(part), axis);
    return PyErr_Clear(), same;
}

static bool pass_on(Pass *pass, PyObject *entries, Py_ssize_t position, PyObject *edge,
                    PyObject *operation, bool builtin) {
    OWNED *part = PySequence_GetItem(entries, position);
    if (part && builtin && PyFunction_Check(part)) Py_SETREF(part, PyObject_CallNoArgs(part));
    if (part && !(builtin && fits(part, edge)))
        Py_SETREF(part, PyObject_CallFunction(pass->gradient_of, "OOOnO", part, edge, operation,
                                              position, pass->mode));
    if (!part || part == Py_None) return part;
    OWNED *so_far = Py_XNewRef(PyDict_GetItemWithError(pass->sums, edge));
    if (so_far && PyArray_CheckExact(so_far) && PyArray_CheckExact(part) &&
        PyArray_SIZE(ARRAY(part)) <= SMALL_SUM)
        Py_SETREF(part, PyNumber_Add(so_far, part));
    else if (so_far)
        Py_SETREF(part, PyObject_CallFunctionObjArgs(pass->accumulate, so_far, part, edge, NULL));
    return part && PyDict_SetItem(pass->sums, edge, part) == 0;
}

static bool visit_node(Pass *pass, PyObject *node) {
    OWNED *grad = pop(pass->sums, node), *operation = grad ? pop(pass->operations, node) : NULL;
    if (operation && !PyArray_CheckExact(grad))
        Py_SETREF(grad, PyObject_CallFunctionObjArgs(pass->total_of, grad, node, NULL));
    if (!grad || !operation) return false;
    if (operation == Py_None) return PyDict_SetItem(pass->gradients, node, grad) == 0;
    OWNED *listed = PyObject_GetAttr(node, name.edges),
             *edges = listed ? PySequence_Tuple(listed) : NULL;
    const int builtin = edges ? truth_of(operation, name._builtin) : -1;
    if (builtin < 0) return false;
    OWNED *entries =
        grad == Py_None ? Py_NewRef(grad)
                        : entries_of(pass, node, operation, grad, builtin, PyTuple_GET_SIZE(edges));
    for (Py_ssize_t position = 0; entries && position < PyTuple_GET_SIZE(edges); position++) {
        PyObject *edge = PyTuple_GET_ITEM(edges, position),
                 *counter = PyDict_GetItemWithError(pass->waiting, edge);
        if (!counter) continue;
        const Py_ssize_t left = PyLong_AsSsize_t(counter) - 1;
        if (entries != Py_None && !pass_on(pass, entries, position, edge, operation, builtin))
            return false;
        OWNED *fewer = PyLong_FromSsize_t(left);
        if (!fewer || (left ? PyDict_SetItem(pass->waiting, edge, fewer)
                            : PyList_Append(pass->ready, edge)) < 0)
            return false;
    }
    return entries && !PyErr_Occurred();
}

static PyObject *visit(PyObject *module, PyObject *arguments) {
    Pass pass;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!O!O(OOOOO)", &PyList_Type, &pass.ready, &PyDict_Type,
                          &pass.waiting, &PyDict_Type, &pass.sums, &PyDict_Type, &pass.operations,
                          &PyDict_Type, &pass.gradients, &pass.mode, &pass.total_of,
                          &pass.entries_of, &pass.gradient_of, &pass.accumulate,
                          &pass.one_entry_each))
        return NULL;
    for (Py_ssize_t count; (count = PyList_GET_SIZE(pass.ready));) {
        OWNED *node = Py_NewRef(PyList_GET_ITEM(pass.ready, count - 1));
        if (PyList_SetSlice(pass.ready, count - 1, count, NULL) < 0 || !visit_node(&pass, node))
            return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *use_graph(PyObject *module, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O!O!OOOnO!OO", &PyType_Type, &Tensor, &PyType_Type, &Node, &finish,
                          &explain, &guarded, &copy_limit, &PyContextVar_Type, &mode_variable,
                          &apply_in_python, &run_in_python))
        return Tensor = NULL, NULL;
    Py_INCREF(arguments); /* Keeps them for good. */
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"use_graph", use_graph, METH_VARARGS,
     "use_graph(Tensor, Node, finish, explain, guarded, copy_limit, mode, apply, run)"},
    {"discover", discover, METH_VARARGS, "discover(traversal, targets, floor, threshold)"},
    {"apply", (PyCFunction)(void (*)(void))apply, METH_FASTCALL | METH_KEYWORDS,
     "apply(kind, *inputs, **settings)"},
    {"at_risk", at_risk, METH_O, "at_risk(operations)"},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, "run(operation, inputs, recording)"},
    {"visit", visit, METH_VARARGS,
     "visit(ready, waiting, sums, operations, gradients, mode, steps)"},
    {NULL},
};

int start_eager(PyObject *module) {
    NAMES(INTERN_NAME)
    return PyModule_AddFunctions(module, functions);
}
