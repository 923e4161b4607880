/* The common case of following: an operation or a backward pass that has been met before.
   compiler/following/ defines both, and whatever is unusual goes back to that code. */
#include "slots.h"

#include <float.h>

#define NAMES(X)                                                                                   \
    X(_takes_scalars) X(_builtin) X(_cells) X(_entry) X(_stretch) X(_varied) X(index) \
    X(adopt) X(apply_in_python) X(check) X(enter) X(refresh) X(watcher) X(recording) X(operation)
DECLARE_NAMES;

/* The slots that this file uses, by class. */
#define SLOTS(X)                                                                                   \
    X(Cell, array) X(Cell, call) X(Cell, dtype) X(Cell, entry) X(Cell, index) X(Cell, number)      \
    X(Cell, output) X(Cell, shape) X(Cell, source) X(Cell, stretch) X(Cell, taken)                 \
    X(Cell, is_number) X(Cell, ndim) X(Backing, array) X(Backing, copy) X(Inputs, arrays)          \
    X(Pending, _cell) X(Pending, _backing) X(Pending, _link) X(Pending, _node)                     \
    X(Node, borrowed) X(Node, cost) X(Node, dtype) X(Node, edges) X(Node, level)                   \
    X(Node, operation) X(Node, shape) X(Stretch, cells) X(Stretch, entry) X(Stretch, token)        \
    X(Entry, children) X(Entry, cost) X(Entry, has_node) X(Entry, is_usual) X(Entry, layouts)      \
    X(Entry, may_raise) X(Entry, picks) X(Entry, varying) X(Entry, ranges) X(Inputs, tensors)       \
    X(Call, inputs) X(Entry, picks_from) X(Leaf, frozen) X(Tensor, _data)                                                                     \
    X(Call, journal) X(Call, stretch) X(Call, tensors) X(Call, thread)
DECLARE_SLOTS;

enum { MAX_INPUTS = 8, SMALL_BYTES = 1 << 16 };
static PyTypeObject *Cell, *Pending, *PendingArray, *Parameter, *Tensor, *Node, *Stretch, *Entry, *Inputs, *Call,
    *Backing, *Leaf;
static PyObject *mode_variable, *error_variable, *harmless_state, *picking, *key_of_other, *linking;

static PyObject *key_of(PyObject *value, long depth) {
    PyTypeObject *kind = Py_TYPE(value);
    if (kind == &PyLong_Type || kind == &PyUnicode_Type || value == Py_None) return Py_NewRef(value);
    if (kind == &PyBool_Type || kind == &PyBoolArrType_Type) return PyTuple_Pack(2, kind, value);
    if (kind == &PyFloat_Type) {
        const double number = PyFloat_AS_DOUBLE(value);
        return Py_BuildValue("Oy#", kind, &number, (Py_ssize_t)sizeof number);
    }
    if (kind == &PyFloatArrType_Type || kind == &PyDoubleArrType_Type || kind == &PyLongArrType_Type) {
        int64_t bits = 0;
        PyArray_ScalarAsCtype(value, &bits);
        return Py_BuildValue("OL", kind, (long long)bits);
    }
    /* A function that is not nested is made only once, so its id is its key. */
    if (kind == &PyFunction_Type && !(((PyCodeObject *)PyFunction_GET_CODE(value))->co_flags & CO_NESTED))
        return Py_BuildValue("ON", &PyBaseObject_Type, PyLong_FromVoidPtr(value));
    if (PyArray_DescrCheck(value)) return PyTuple_Pack(2, kind, value);
    if (!depth || (kind != &PyTuple_Type && kind != &PyDict_Type))
        return PyObject_CallFunction(key_of_other, "Ol", value, depth);
    OWNED *parts = kind == &PyTuple_Type ? Py_NewRef(value) : PyDict_Items(value);
    OWNED *key = parts ? PyTuple_New(PySequence_Fast_GET_SIZE(parts) + 1) : NULL;
    if (!key) return NULL;
    PyTuple_SET_ITEM(key, 0, Py_NewRef(kind));
    for (Py_ssize_t k = 1; k < PyTuple_GET_SIZE(key); k++) {
        PyObject *part = key_of(PySequence_Fast_ITEMS(parts)[k - 1], depth - 1);
        if (!part) return NULL;
        PyTuple_SET_ITEM(key, k, part);
    }
    return Py_NewRef(key);
}

enum { DEEPEST = 16 };

static PyObject *call_key_of(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    const long depth = count > 1 ? PyLong_AsLong(given[1]) : DEEPEST;
    return count && depth >= 0 ? key_of(given[0], depth) : PyErr_Format(PyExc_TypeError, "key_of(value, depth)");
}

/* A new reference, or NULL with no exception if it has none. */
static PyObject *item_of(PyObject *dict, PyObject *key) {
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *value;
    PyDict_GetItemRef(dict, key, &value);
    return value;
#else
    return Py_XNewRef(PyDict_GetItemWithError(dict, key));
#endif
}

static PyObject *new_cell(PyObject *call, PyObject *shape, PyObject *dtype, PyObject *array) {
    PyObject *cell = Cell->tp_alloc(Cell, 0);
    if (!cell) return NULL;
    OWN(Cell, cell, call) = Py_NewRef(call), OWN(Cell, cell, array) = Py_NewRef(array);
    OWN(Cell, cell, shape) = Py_NewRef(shape), OWN(Cell, cell, dtype) = Py_NewRef(dtype);
    OWN(Cell, cell, stretch) = Py_NewRef(Py_None), OWN(Cell, cell, entry) = Py_NewRef(Py_None);
    OWN(Cell, cell, source) = Py_NewRef(Py_None), OWN(Cell, cell, taken) = Py_NewRef(Py_None);
    OWN(Cell, cell, index) = PyLong_FromLong(0), OWN(Cell, cell, output) = PyLong_FromLong(0);
    OWN(Cell, cell, number) = PyLong_FromLong(-1), OWN(Cell, cell, is_number) = Py_NewRef(Py_False);
    OWN(Cell, cell, ndim) = PyLong_FromSsize_t(PyTuple_GET_SIZE(shape));
    return cell;
}

static PyObject *cell_of_array(PyObject *call, PyObject *array) {
    OWNED *shape = PyArray_IntTupleFromIntp(PyArray_NDIM(ARRAY(array)), PyArray_DIMS(ARRAY(array)));
    return shape ? new_cell(call, shape, (PyObject *)PyArray_DESCR(ARRAY(array)), array) : NULL;
}

static PyObject *new_pending(PyObject *call, PyTypeObject *kind, PyObject *cell, PyObject *node) {
    OWNED *tensor = kind->tp_alloc(kind, 0);
    if (!tensor) return NULL;
    OWN(Pending, tensor, _cell) = Py_NewRef(cell), OWN(Pending, tensor, _node) = Py_NewRef(node);
    OWN(Pending, tensor, _backing) = Py_NewRef(Py_None), OWN(Pending, tensor, _link) = Py_NewRef(Py_None);
    OWNED *reference = PyWeakref_NewRef(tensor, NULL);
    return reference && PyList_Append(OWN(Call, call, tensors), reference) == 0 ? Py_NewRef(tensor) : NULL;
}

/* Gives the Cell the stretch's next number. */
static bool add_cell(PyObject *stretch, PyObject *cell) {
    PyObject *cells = OWN(Stretch, stretch, cells);
    OWNED *index = PyLong_FromSsize_t(PyList_GET_SIZE(cells));
    return index && SET(Cell, cell, index, index) && PyList_Append(cells, cell) == 0 && SET(Cell, cell, stretch, stretch);
}

/* `append_outputs` in operations.py, for one of the entry's outputs. */
static PyObject *add_output(PyObject *call, PyObject *stretch, PyObject *entry, Py_ssize_t output) {
    PyObject **layout = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(OWN(Entry, entry, layouts), output));
    OWNED *cell = new_cell(call, layout[0], layout[1], Py_None), *place = PyLong_FromSsize_t(output);
    return cell && place && SET(Cell, cell, entry, entry) && SET(Cell, cell, output, place) && add_cell(stretch, cell)
               ? Py_NewRef(cell) : NULL;
}

/* The entry for this Cell as the next input, or NULL. A frozen Parameter is left to Python. */
static PyObject *entry_of_input(PyObject *entry, PyObject *cell) {
    OWNED *array = GET(Cell, cell, array), *source = GET(Cell, cell, source);
    if (!array || array == Py_None || !source) return NULL;
    if (Py_IS_TYPE(source, Parameter)) {
        OWNED *leaf = GET(Pending, source, _node), *frozen = leaf && Py_IS_TYPE(leaf, Leaf) ? GET(Leaf, leaf, frozen) : NULL;
        if (frozen != Py_False) return NULL;
    }
    OWNED *key = PyTuple_Pack(2, OWN(Cell, cell, shape), OWN(Cell, cell, dtype));
    return key ? item_of(OWN(Entry, entry, children), key) : NULL;
}

/* `CallInputs.of_tensor`, if the Parameter's array is the library's alone. Otherwise NULL. */
static PyObject *cell_of_parameter(PyObject *call, PyObject *parameter) {
    OWNED *array = GET(Tensor, parameter, _data);
    if (!array || !PyArray_CheckExact(array) || PyArray_BASE(ARRAY(array)) ||
        __atomic_load_n(&((PyArrayObject_fields *)array)->weakreflist, __ATOMIC_RELAXED))
        return NULL;
    PyObject *tensors = OWN(Inputs, OWN(Call, call, inputs), tensors);
    OWNED *known = item_of(tensors, parameter), *held = known ? GET(Cell, known, array) : NULL;
    if (known || PyErr_Occurred()) return held == array ? Py_NewRef(known) : NULL;
    OWNED *cell = cell_of_array(call, array);
    return cell && SET(Cell, cell, source, parameter) && SET(Cell, cell, taken, array) &&
                   PyDict_SetItem(tensors, parameter, cell) == 0
               ? Py_NewRef(cell) : NULL;
}

static bool is_one_block(PyObject *array) {
    return PyArray_CheckExact(array) && PyArray_ISCARRAY_RO(ARRAY(array)) && PyArray_ISNUMBER(ARRAY(array));
}

/* `CallInputs.stand_in`, for an ndarray. */
static PyObject *new_stand_in(PyObject *call, PyObject *array) {
    OWNED *cell = cell_of_array(call, array), *backing = cell ? Backing->tp_alloc(Backing, 0) : NULL;
    OWNED *tensor = backing ? new_pending(call, PendingArray, cell, Py_None) : NULL;
    return tensor && SET(Backing, backing, array, array) && SET(Backing, backing, copy, Py_None) &&
                   SET(Pending, tensor, _backing, backing)
               ? Py_NewRef(tensor) : NULL;
}

/* `CallInputs.of_array`, for one block. */
static PyObject *stand_in_for(PyObject *call, PyObject *array) {
    PyObject *arrays = OWN(Inputs, OWN(Call, call, inputs), arrays);
    OWNED *key = PyLong_FromVoidPtr(array), *known = key ? item_of(arrays, key) : NULL;
    if (known || PyErr_Occurred()) return Py_XNewRef(known);
    OWNED *tensor = new_stand_in(call, array);
    return tensor && PyDict_SetItem(arrays, key, tensor) == 0 ? Py_NewRef(tensor) : NULL;
}

/* `CallInputs.refresh`, for a first use or an unchanged block. False leaves it to Python. */
static bool is_refreshed(PyObject *tensor) {
    OWNED *backing = GET(Pending, tensor, _backing);
    if (!backing || backing == Py_None) return backing;
    OWNED *array = GET(Backing, backing, array), *copy = GET(Backing, backing, copy);
    if (!array || !copy || !is_one_block(array)) return false;
    if (copy != Py_None)
        return is_one_block(copy) && PyArray_DESCR(ARRAY(array)) == PyArray_DESCR(ARRAY(copy)) &&
               PyArray_SAMESHAPE(ARRAY(array), ARRAY(copy)) &&
               !memcmp(PyArray_DATA(ARRAY(array)), PyArray_DATA(ARRAY(copy)), PyArray_NBYTES(ARRAY(array)));
    PyObject *cell = OWN(Pending, tensor, _cell);
    OWNED *held = GET(Cell, cell, array), *made = held == array ? PyArray_NewCopy(ARRAY(array), NPY_CORDER) : NULL;
    return made && SET(Backing, backing, copy, made) && SET(Cell, cell, array, made);
}

static bool is_own(PyObject *call, PyObject *value) {
    return (Py_IS_TYPE(value, Pending) || Py_IS_TYPE(value, PendingArray)) &&
           OWN(Cell, OWN(Pending, value, _cell), call) == call;
}

/* Whether the user's array is so small that comparing all of it is as cheap as picking a part. */
static bool is_small(PyObject *call, PyObject *value) {
    OWNED *backing = is_own(call, value) ? GET(Pending, value, _backing) : NULL;
    OWNED *array = backing && backing != Py_None ? GET(Backing, backing, array) : Py_NewRef(value);
    return array && PyArray_CheckExact(array) && PyArray_NBYTES(ARRAY(array)) <= SMALL_BYTES;
}

/* `_enter_scalars` in operations.py, for a float beside one array of floats. Otherwise NULL. */
static PyObject *cell_of_float(PyObject *call, PyObject *scalar, PyObject *other) {
    if (!PyFloat_CheckExact(scalar) || !Py_IS_TYPE(other, Cell) || !(fabs(PyFloat_AS_DOUBLE(scalar)) <= FLT_MAX)) return NULL;
    const int type = ((PyArray_Descr *)OWN(Cell, other, dtype))->type_num;
    OWNED *array = type == NPY_FLOAT || type == NPY_DOUBLE ? PyArray_SimpleNew(0, NULL, type) : NULL;
    return array && PyArray_SETITEM(ARRAY(array), PyArray_DATA(ARRAY(array)), scalar) == 0 ? cell_of_array(call, array) : NULL;
}

/* An array that has all the elements of this Cell, or None. */
static PyObject *origin_of(PyObject *stretch, PyObject *cell) {
    PyObject *array;
    while ((array = GET(Cell, cell, array)) == Py_None && OWN(Cell, cell, stretch) == stretch) {
        PyObject *number = OWN(Entry, OWN(Cell, cell, entry), picks_from);
        if (number == Py_None) break;
        Py_DECREF(array);
        cell = PyList_GET_ITEM(OWN(Stretch, stretch, cells), PyLong_AsSsize_t(number));
    }
    return array;
}

/* The first part of `Stretch.check`, for indices that have been computed or are picked from such. */
static bool are_in_range(PyObject *stretch, PyObject *entry, PyObject **values) {
    PyObject *ranges = OWN(Entry, entry, ranges);
    for (Py_ssize_t k = 0; ranges != Py_None && k < PyList_GET_SIZE(ranges); k++) {
        PyObject **range = PySequence_Fast_ITEMS(PyList_GET_ITEM(ranges, k));
        OWNED *array = origin_of(stretch, values[PyLong_AsSsize_t(range[0])]);
        if (!array || !is_one_block(array) || PyArray_TYPE(ARRAY(array)) != NPY_INT64) return false;
        const int64_t low = PyLong_AsLongLong(range[1]), high = PyLong_AsLongLong(range[2]), *at = PyArray_DATA(ARRAY(array));
        for (npy_intp left = PyArray_SIZE(ARRAY(array)); left--; at++)
            if (*at < low || *at >= high) return false;
    }
    return ranges != Py_None;
}

/* The Cell or the scalar for one input, and its node. NULL with no exception leaves it to Python. */
static PyObject *operand_of(PyObject *call, PyObject *kind, PyObject *value, PyObject **node, bool *is_tensor) {
    if (PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyBool_Check(value) || value == Py_None ||
        PyArray_IsScalar(value, Number) || PyArray_IsScalar(value, Bool))
        return Py_NewRef(value);
    if (Py_IS_TYPE(value, Parameter)) {
        OWNED *cell = cell_of_parameter(call, value);
        if (cell) return *is_tensor = true, (*node = GET(Pending, value, _node)) ? Py_NewRef(cell) : NULL;
        if (PyErr_Occurred()) return NULL;
    }
    OWNED *tensor = Py_NewRef(value);
    if (!is_own(call, value) || OWN(Pending, value, _backing) != Py_None) {
        const bool is_array = PyArray_CheckExact(value) && PyArray_ISNUMBER(ARRAY(value));
        if (!(is_array || PyObject_TypeCheck(value, Tensor))) return NULL;
        const bool picks = PySet_Contains(picking, kind);
        if (picks && !is_small(call, value)) return NULL;
        if (is_one_block(value)) Py_SETREF(tensor, stand_in_for(call, value));
        if (tensor && !(is_own(call, tensor) && is_refreshed(tensor)))
            Py_SETREF(tensor, PyErr_Occurred() || picks ? NULL : PyObject_CallMethodOneArg(call, name.adopt, tensor));
        if (!tensor || !is_own(call, tensor)) return NULL;
    }
    PyObject *cell = OWN(Pending, tensor, _cell);
    if (PyArray_IsScalar(OWN(Cell, cell, source), Generic) || OWN(Cell, cell, is_number) == Py_True) return NULL;
    *is_tensor |= Py_IS_TYPE(tensor, Pending);
    *node = Py_NewRef(OWN(Pending, tensor, _node));
    return Py_NewRef(cell);
}

static PyObject *new_node(PyObject *operation, PyObject *edges, PyObject *entry, PyObject *cell, Py_ssize_t level) {
    OWNED *node = Node->tp_alloc(Node, 0);
    if (!node) return NULL;
    OWN(Node, node, operation) = Py_NewRef(operation), OWN(Node, node, edges) = Py_NewRef(edges);
    OWN(Node, node, shape) = Py_NewRef(OWN(Cell, cell, shape)), OWN(Node, node, dtype) = Py_NewRef(OWN(Cell, cell, dtype));
    OWN(Node, node, cost) = Py_NewRef(OWN(Entry, entry, cost)), OWN(Node, node, borrowed) = Py_NewRef(Py_False);
    return (OWN(Node, node, level) = PyLong_FromSsize_t(level)) ? Py_NewRef(node) : NULL;
}

static bool note_saved(PyObject *operation, PyObject *entry, PyObject *stretch, PyObject **values) {
    PyObject *picks = OWN(Entry, entry, picks);
    OWNED *cells = PyTuple_New(PyTuple_GET_SIZE(picks));
    for (Py_ssize_t k = 0; cells && k < PyTuple_GET_SIZE(picks); k++)
        PyTuple_SET_ITEM(cells, k, Py_NewRef(values[PyLong_AsSsize_t(PyTuple_GET_ITEM(picks, k))]));
    return cells && !PyObject_SetAttr(operation, name._entry, entry) && !PyObject_SetAttr(operation, name._cells, cells) &&
           !PyObject_SetAttr(operation, name._stretch, OWN(Stretch, stretch, token));
}

static Py_ssize_t place_among(PyObject **items, Py_ssize_t count, PyObject *item) {
    Py_ssize_t place = 0;
    while (place < count && items[place] != item) place++;
    return place;
}

/* `put_off` in operations.py. It changes the stretch only once it has found the entry. */
static PyObject *put_off(PyObject *call, PyObject *operation, PyObject *inputs, PyObject *settings, bool recording) {
    const Py_ssize_t count = PyTuple_GET_SIZE(inputs);
    PyObject *kind = (PyObject *)Py_TYPE(operation);
    OWNED *operands = PyTuple_New(count), *edges = PyTuple_New(count), *key = PyTuple_New(count + 2);
    if (!operands || !edges || !key) return NULL;
    Py_ssize_t level = -1;
    bool is_tensor = false;
    for (Py_ssize_t k = 0; k < count; k++) {
        OWNED *node = NULL;
        PyObject *operand = operand_of(call, kind, PyTuple_GET_ITEM(inputs, k), &node, &is_tensor);
        if (!operand) return NULL;
        PyTuple_SET_ITEM(operands, k, operand);
        PyTuple_SET_ITEM(edges, k, Py_NewRef(recording && node ? node : Py_None));
        if (PyTuple_GET_ITEM(edges, k) != Py_None && PyLong_AsSsize_t(OWN(Node, node, level)) > level)
            level = PyLong_AsSsize_t(OWN(Node, node, level));
    }

    OWNED *stretch = GET(Call, call, stretch), *entry = stretch ? GET(Stretch, stretch, entry) : NULL;
    if (!entry) return NULL;
    PyObject *values[MAX_INPUTS + 1], *entering[MAX_INPUTS];
    Py_ssize_t given = 0, entered = 0, scalar = -1;
    for (Py_ssize_t k = 0; k < count; k++) {
        PyObject *operand = PyTuple_GET_ITEM(operands, k);
        if (!Py_IS_TYPE(operand, Cell))
            scalar = k;
        else if (OWN(Cell, operand, stretch) != stretch && place_among(entering, entered, operand) == entered)
            Py_SETREF(entry, entry_of_input(entry, entering[entered++] = operand));
        if (!entry) return NULL;
    }
    if (scalar >= 0 && PySet_Size(OWN(Entry, entry, varying))) {
        OWNED *place = count == 2 && truth_of(operation, name._takes_scalars) > 0 ? Py_BuildValue("On", kind, scalar) : NULL;
        PyObject **pair = &PyTuple_GET_ITEM(operands, 0);
        PyObject *cell = place && PySet_Contains(OWN(Entry, entry, varying), place) > 0
                             ? cell_of_float(call, pair[scalar], pair[1 - scalar]) : NULL;
        if (!cell) return NULL;
        Py_SETREF(pair[scalar], cell);
        Py_SETREF(entry, entry_of_input(entry, entering[entered++] = cell));
        if (!entry) return NULL;
    }
    for (Py_ssize_t k = 0; k < count; k++) {
        PyObject *operand = PyTuple_GET_ITEM(operands, k), *code;
        if (!Py_IS_TYPE(operand, Cell)) {
            OWNED *literal = key_of(operand, DEEPEST);
            code = literal ? PyTuple_Pack(1, literal) : NULL;
        } else {
            Py_ssize_t index = place_among(entering, entered, operand);
            index = index < entered ? index + PyList_GET_SIZE(OWN(Stretch, stretch, cells))
                                    : PyLong_AsSsize_t(OWN(Cell, operand, index));
            values[given++] = operand;
            code = PyLong_FromSsize_t(PyTuple_GET_ITEM(edges, k) == Py_None ? index : ~index);
        }
        if (!code) return NULL;
        PyTuple_SET_ITEM(key, k + 2, code);
    }
    PyTuple_SET_ITEM(key, 0, Py_NewRef(kind));
    PyObject *described = PyDict_GET_SIZE(settings) ? key_of(settings, DEEPEST) : Py_NewRef(Py_None);
    if (!described) return NULL;
    PyTuple_SET_ITEM(key, 1, described);
    OWNED *found = item_of(OWN(Entry, entry, children), key);
    if (!found || OWN(Entry, found, is_usual) != Py_True) return NULL;

    for (Py_ssize_t k = 0; k < entered; k++)
        if (!add_cell(stretch, entering[k])) return NULL;
    if (OWN(Entry, found, may_raise) == Py_True && !are_in_range(stretch, found, values)) {
        OWNED *checked = SET(Stretch, stretch, entry, entry) ? PyObject_CallMethodOneArg(stretch, name.check, found) : NULL;
        if (!checked) return NULL;
    }
    OWNED *cell = add_output(call, stretch, found, 0), *node = Py_NewRef(Py_None);
    if (!cell || !SET(Stretch, stretch, entry, found)) return NULL;
    if (OWN(Entry, found, has_node) == Py_True) {
        values[given] = cell;
        Py_SETREF(node, note_saved(operation, found, stretch, values) ? new_node(operation, edges, found, cell, level) : NULL);
    }
    return node ? new_pending(call, is_tensor ? Pending : PendingArray, cell, node) : NULL;
}

/* `Following.apply_in_python`: (call, operation, inputs, settings). */
static PyObject *apply(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 4 || !Call || !PyObject_TypeCheck(given[0], Call))
        return PyErr_Format(PyExc_TypeError, "apply(call, operation, inputs, settings)");
    OWNED *mode = NULL, *errors = NULL, *thread = GET(Call, given[0], thread), *journal = GET(Call, given[0], journal);
    if (!thread || !journal || PyContextVar_Get(mode_variable, NULL, &mode) < 0 ||
        PyContextVar_Get(error_variable, NULL, &errors) < 0)
        return NULL;
    OWNED *watcher = PyObject_GetAttr(mode, name.watcher), *harmless = PySequence_GetItem(harmless_state, 0);
    if (!watcher || !harmless) return NULL;
    if (watcher == Py_None && errors == harmless && journal == Py_None && thread != Py_None &&
        PyLong_AsUnsignedLong(thread) == PyThread_get_thread_ident() && PyTuple_CheckExact(given[2]) &&
        PyTuple_GET_SIZE(given[2]) <= MAX_INPUTS && PyDict_CheckExact(given[3]) && truth_of(given[1], name._builtin) > 0) {
        PyObject *result = put_off(given[0], given[1], given[2], given[3], truth_of(mode, name.recording));
        if (result || PyErr_Occurred()) return result;
    }
    return PyObject_VectorcallMethod(name.apply_in_python, given, count, NULL);
}

static bool are_all(PyObject *sequence, PyTypeObject *kind) {
    bool all = PyList_CheckExact(sequence);
    for (Py_ssize_t k = 0; all && k < PyList_GET_SIZE(sequence); k++) all = PyObject_TypeCheck(PyList_GET_ITEM(sequence, k), kind);
    return all;
}

/* `enter_all` in calls.py: (call, cells). */
static PyObject *enter_all(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 2 || !Call || !PyObject_TypeCheck(given[0], Call) || !are_all(given[1], Cell))
        return PyErr_Format(PyExc_TypeError, "enter_all(call, cells)");
    OWNED *stretch = GET(Call, given[0], stretch), *codes = PyList_New(0);
    for (Py_ssize_t k = 0; stretch && codes && k < PyList_GET_SIZE(given[1]); k++) {
        PyObject *cell = PyList_GET_ITEM(given[1], k);
        if (OWN(Cell, cell, stretch) != stretch) {
            OWNED *entry = entry_of_input(OWN(Stretch, stretch, entry), cell);
            if (PyErr_Occurred() || (entry && !(add_cell(stretch, cell) && SET(Stretch, stretch, entry, entry)))) return NULL;
            OWNED *entered = entry ? Py_NewRef(Py_True) : PyObject_CallMethodOneArg(given[0], name.enter, cell);
            if (entered != Py_True) return entered ? Py_NewRef(Py_None) : NULL;
        }
        if (PyList_Append(codes, OWN(Cell, cell, index)) < 0) return NULL;
    }
    return stretch ? Py_XNewRef(codes) : NULL;
}

/* `append_outputs` in operations.py: (call, entry). */
static PyObject *append(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 2 || !Call || !PyObject_TypeCheck(given[0], Call) || !PyObject_TypeCheck(given[1], Entry))
        return PyErr_Format(PyExc_TypeError, "append(call, entry)");
    OWNED *stretch = GET(Call, given[0], stretch), *cells = PyList_New(0);
    for (Py_ssize_t k = 0; stretch && cells && k < PyTuple_GET_SIZE(OWN(Entry, given[1], layouts)); k++) {
        OWNED *cell = add_output(given[0], stretch, given[1], k);
        if (!cell || PyList_Append(cells, cell) < 0) return NULL;
    }
    return stretch && cells && SET(Stretch, stretch, entry, given[1]) ? Py_NewRef(cells) : NULL;
}

/* `pending_tensors` in core/pending.py. */
static PyObject *pending_tensors(PyObject *module, PyObject *cells) {
    if (!Call || !are_all(cells, Cell)) return PyErr_Format(PyExc_TypeError, "pending_tensors(cells)");
    OWNED *tensors = PyList_New(0);
    for (Py_ssize_t k = 0; tensors && k < PyList_GET_SIZE(cells); k++) {
        PyObject *cell = PyList_GET_ITEM(cells, k);
        OWNED *tensor = new_pending(OWN(Cell, cell, call), Pending, cell, Py_None);
        if (!tensor || PyList_Append(tensors, tensor) < 0) return NULL;
    }
    return Py_XNewRef(tensors);
}

/* Appends the number of `key` among those that `numbers` has met. */
static bool append_number(PyObject *list, PyObject *numbers, PyObject *key) {
    OWNED *next = PyLong_FromSsize_t(PyDict_GET_SIZE(numbers));
    PyObject *number = next ? PyDict_SetDefault(numbers, key, next) : NULL;
    return number && PyList_Append(list, number) == 0;
}

static bool append_attribute(PyObject *list, PyObject *owner, PyObject *attribute) {
    OWNED *value = PyObject_GetAttr(owner, attribute);
    return value && PyList_Append(list, value) == 0;
}

/* `structure_of` in passes.py: (call, nodes, children, cells). */
static PyObject *structure_of(PyObject *module, PyObject *arguments) {
    PyObject *call, *nodes, *children, *cells;
    if (!PyArg_ParseTuple(arguments, "OO!O!O!", &call, &PyList_Type, &nodes, &PyDict_Type, &children, &PyDict_Type, &cells))
        return NULL;
    if (!Node || !are_all(nodes, Node)) return PyErr_Format(PyExc_TypeError, "structure_of needs nodes");
    OWNED *key = PyList_New(0), *numbers = PyDict_New();
    for (Py_ssize_t k = 0; key && numbers && k < PyList_GET_SIZE(nodes); k++) {
        PyObject *node = PyList_GET_ITEM(nodes, k);
        OWNED *operation = GET(Node, node, operation);
        if (!operation || !append_number(key, numbers, node)) return NULL;
        if (operation == Py_None && !PyObject_Length(OWN(Node, node, edges))) { /* An end. */
            if (PyList_Append(key, OWN(Node, node, shape)) < 0 || PyList_Append(key, OWN(Node, node, dtype)) < 0) return NULL;
            continue;
        }
        if (operation == Py_None) Py_RETURN_NONE;
        OWNED *entry = PyObject_GetAttr(operation, name._entry), *saved = entry ? PyObject_GetAttr(operation, name._cells) : NULL;
        if (!saved || !PyTuple_CheckExact(saved)) return saved ? PyErr_Format(PyExc_TypeError, "_cells must be a tuple") : NULL;
        if (entry == Py_None && PySet_Contains(linking, (PyObject *)Py_TYPE(operation)) <= 0) Py_RETURN_NONE;
        if (!(entry == Py_None ? append_attribute(key, operation, name.index) : PyList_Append(key, entry) == 0) ||
            !append_attribute(key, operation, name._varied))
            return NULL;
        for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(saved); at++) {
            PyObject *cell = PyTuple_GET_ITEM(saved, at);
            if (!Py_IS_TYPE(cell, Cell) || OWN(Cell, cell, call) != call) Py_RETURN_NONE;
            if (!append_number(key, cells, cell)) return NULL;
        }
        OWNED *edges = PySequence_Tuple(OWN(Node, node, edges));
        if (!edges) return NULL;
        for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(edges); at++) {
            PyObject *edge = PyTuple_GET_ITEM(edges, at);
            if (!(PyDict_Contains(children, edge) > 0 ? append_number(key, numbers, edge) : PyList_Append(key, Py_None) == 0))
                return NULL;
        }
    }
    return key && numbers ? Py_NewRef(key) : NULL;
}

#define GETTER(field)                                                                              \
    static PyObject *field##_of(PyObject *module, PyObject *tensor) {                              \
        if (!Call || !PyObject_TypeCheck(tensor, Pending)) return PyErr_Format(PyExc_TypeError, #field " needs a Tensor"); \
        OWNED *cell = GET(Pending, tensor, _cell);                                                 \
        return !cell ? NULL : Py_IS_TYPE(cell, Cell) ? Py_NewRef(OWN(Cell, cell, field)) : PyObject_GetAttrString(cell, #field); \
    }
GETTER(shape)
GETTER(dtype)
GETTER(ndim)

static PyObject *use_following(PyObject *module, PyObject *arguments) {
    PyTypeObject **kinds[] = {&Cell, &Pending, &PendingArray, &Parameter, &Tensor, &Node, &Stretch, &Entry, &Inputs, &Call, &Backing, &Leaf};
    PyObject *classes;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!O!O!", &PyList_Type, &classes, &PyContextVar_Type, &mode_variable,
                          &PyContextVar_Type, &error_variable, &PyList_Type, &harmless_state, &PyFrozenSet_Type, &picking,
                          &PyFrozenSet_Type, &linking))
        return NULL;
    if (!are_all(classes, &PyType_Type) || PyList_GET_SIZE(classes) != sizeof kinds / sizeof *kinds)
        return PyErr_Format(PyExc_TypeError, "use_following needs twelve classes");
    for (size_t k = 0; k < sizeof kinds / sizeof *kinds; k++) *kinds[k] = (PyTypeObject *)Py_NewRef(PyList_GET_ITEM(classes, k));
    if (!(SLOTS(FIND_SLOT) true)) return Call = NULL, NULL;
    Py_INCREF(arguments); /* Keeps the borrowed arguments alive. */
    Py_RETURN_NONE;
}

static PyObject *use_keys(PyObject *module, PyObject *function) {
    key_of_other = Py_NewRef(function);
    Py_RETURN_NONE;
}

#define FAST(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL
static PyMethodDef functions[] = {
    {"use_following", use_following, METH_VARARGS, "use_following(classes, mode, errors, harmless, picking, linking)"},
    {"shape_of", shape_of, METH_O, "shape_of(pending)"},
    {"dtype_of", dtype_of, METH_O, "dtype_of(pending)"},
    {"ndim_of", ndim_of, METH_O, "ndim_of(pending)"},
    {"use_keys", use_keys, METH_O, "use_keys(key_of_other)"},
    {"key_of", FAST(call_key_of), "key_of(value, depth=16)"},
    {"enter_all", FAST(enter_all), "enter_all(call, cells)"},
    {"append_outputs", FAST(append), "append_outputs(call, entry)"},
    {"pending_tensors", pending_tensors, METH_O, "pending_tensors(cells)"},
    {"structure_of", structure_of, METH_VARARGS, "structure_of(call, nodes, children, cells)"},
    {NULL},
};

int start_following(PyObject *module) {
    NAMES(INTERN_NAME)
    static PyMethodDef definition = {"follow", FAST(apply), "A method: follow(call, operation, inputs, settings)"};
    OWNED *function = PyCFunction_New(&definition, NULL), *method = function ? PyInstanceMethod_New(function) : NULL;
    return method && PyModule_AddObjectRef(module, "follow", method) == 0 ? PyModule_AddFunctions(module, functions) : -1;
}
