/* The twins of engine/commit.py and optim/step.py. They leave unusual cases to Python.

   A step writes each new weight over its gradient, and each running array in place, if nothing
   else refers to those. Both are reached only under the locks that the step holds. The old weight
   is never written, since a forward pass may pick it up at any moment. */
#include "calls.h"
#include "ownership.h"

#define NAMES(X) \
    X(frozen) X(hooks) X(shape) X(dtype) X(grad) X(parameter) X(history) X(_data) X(_node)
DECLARE_NAMES;

enum { SGD = 1, ADAM, MAX_BUFFERS = 2, MAX_SCALARS = 6 };
enum { TILE = 1 << 15, CHUNK = 1 << 10 }; /* In elements. */
enum { FAULTS = FE_DIVBYZERO | FE_OVERFLOW | FE_INVALID };
static const double NS_PER_BYTE = 0.03;

static bool is_block_like(PyObject *object, PyObject *other) {
    return is_real_block(object) && PyArray_TYPE(ARRAY(object)) == PyArray_TYPE(ARRAY(other)) &&
           PyArray_SAMESHAPE(ARRAY(object), ARRAY(other));
}

#define FOR_REALS(define) define(float) define(double)

/* Steps. optim/algorithms.py defines the rules, and gives the meaning of their scalars. */

typedef struct {
    int kind;
    double factor, decay, scalars[MAX_SCALARS];
    PyUFuncGenericFunction adam[2];
} Rule;

typedef struct {
    Rule rule;
    npy_intp start, size; /* Among the elements of all updates. */
    int buffers;
    bool is_double;
    /* The weight and then the running arrays. */
    char *grad, *old[1 + MAX_BUFFERS], *new[1 + MAX_BUFFERS];
} Update;

typedef struct {
    PyObject_HEAD
    PyObject *kept; /* A list that keeps the arrays alive. */
    Update *updates;
    Py_ssize_t count, capacity;
    npy_intp size;
    double cost;
    const char *name;
    int keeps_history;
    atomic_int troubles; /* The floating-point flags that it raised. */
} Step;

/* An input may be the very array that is the output, so each element is read before it is written. */
#define STEPPING(T)                                                                               \
    static void update_##T(const Update *update, npy_intp at, npy_intp n) {                       \
        const Rule *rule = &update->rule;                                                         \
        const T *grad = (T *)update->grad + at, *weight = (T *)update->old[0] + at;               \
        T *next = (T *)update->new[0] + at, s[MAX_SCALARS];                                       \
        const T factor = rule->factor, decay = rule->decay;                                       \
        for (int k = 0; k < MAX_SCALARS; k++) s[k] = rule->scalars[k];                            \
        if (rule->factor != 1) {                                                                  \
            EACH(next[k] = grad[k] * factor);                                                     \
            grad = next;                                                                          \
        }                                                                                         \
        if (rule->decay) {                                                                        \
            EACH(next[k] = grad[k] + decay * weight[k]);                                          \
            grad = next;                                                                          \
        }                                                                                         \
        if (rule->kind == ADAM) {                                                                 \
            const npy_intp one = sizeof(T), steps[] = {one, one, one, one, [10] = one, one, one}; \
            void *operands[] = {(T *)weight, (T *)grad, (T *)update->old[1] + at,                 \
                                (T *)update->old[2] + at, s, s + 1, s + 2, s + 3, s + 4, s + 5,   \
                                next, (T *)update->new[1] + at, (T *)update->new[2] + at};        \
            return rule->adam[sizeof(T) == 8]((char **)operands, &n, steps, NULL);                \
        }                                                                                         \
        const T descent = s[0], momentum = s[1], push = s[2];                                     \
        if (update->buffers) {                                                                    \
            const T *velocity = (T *)update->old[1] + at;                                         \
            T *faster = (T *)update->new[1] + at;                                                 \
            EACH(faster[k] = velocity[k] * momentum + push * grad[k]);                            \
            if (s[3]) EACH(next[k] = faster[k] * momentum + grad[k]);                             \
            grad = s[3] ? next : faster;                                                          \
        }                                                                                         \
        EACH(next[k] = grad[k] * descent + weight[k]);                                            \
    }
#ifdef __clang__
#define EACH(statement) _Pragma("clang loop vectorize(assume_safety)") for (npy_intp k = 0; k < n; k++) statement
#else
#define EACH(statement) _Pragma("GCC ivdep") for (npy_intp k = 0; k < n; k++) statement
#endif
FOR_REALS(STEPPING)

typedef struct {
    Job job;
    Step *step;
} StepJob;

static void update_tile(Worker *worker, Job *job, int number) {
    Step *step = ((StepJob *)job)->step;
    const npy_intp start = (npy_intp)number * TILE, end = MIN(start + TILE, step->size);
    Py_ssize_t low = 0;
    for (Py_ssize_t high = step->count; high - low > 1;) {
        const Py_ssize_t middle = (low + high) / 2;
        *(step->updates[middle].start <= start ? &low : &high) = middle;
    }
    drop_gil(worker);
    if (fetestexcept(FAULTS)) feclearexcept(FAULTS);
    for (const Update *update = step->updates + low; update < step->updates + step->count && update->start < end; update++) {
        const npy_intp last = MIN(end - update->start, update->size);
        for (npy_intp at = MAX(start - update->start, 0); at < last; at += CHUNK)
            (update->is_double ? update_double : update_float)(update, at, MIN(CHUNK, last - at));
    }
    if (fetestexcept(FAULTS)) step->troubles |= fetestexcept(FAULTS);
}

/* It can fail only before it has written anything. */
static PyObject *run(Step *step, PyObject *arguments, PyObject *keywords) {
    Call call = {.shielded = true};
    StepJob job = {{update_tile, &call, (int)((step->size + TILE - 1) / TILE), .cost = step->cost, .name = step->name,
                    .bytes = (int64_t)(step->cost / NS_PER_BYTE)}, step};
    const bool done = run_flat_job(&job.job);
    step->count = step->size = 0;
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *reused_or_new(PyObject *array, bool donatable) {
    const bool weakly_held = *(PyObject **)((char *)array + PyArray_Type.tp_weaklistoffset);
    return donatable && !weakly_held ? Py_NewRef(array) : PyArray_NewLikeArray(ARRAY(array), NPY_CORDER, NULL, 0);
}

static PyObject *zeros_like(PyObject *array) {
    return PyArray_ZEROS(PyArray_NDIM(ARRAY(array)), PyArray_DIMS(ARRAY(array)), PyArray_TYPE(ARRAY(array)), 0);
}

static bool append(PyObject *list, PyObject *new_reference) {
    OWNED *item = new_reference;
    return item && PyList_Append(list, item) == 0;
}

static bool read_rule(Rule *rule, PyObject *description, PyObject *names) {
    PyUFuncObject *adam = NULL;
    PyObject *scalars;
    if (!PyTuple_Check(description) ||
        !PyArg_ParseTuple(description, "idO!|O!", &rule->kind, &rule->decay, &PyTuple_Type, &scalars, &PyUFunc_Type, &adam))
        return false;
    const Py_ssize_t buffers = PyTuple_GET_SIZE(names);
    if (PyTuple_GET_SIZE(scalars) > MAX_SCALARS ||
        !(rule->kind == SGD ? buffers <= 1 : rule->kind == ADAM && buffers == 2 && adam && !strcmp(adam->name, "adam")))
        return false;
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(scalars); k++)
        rule->scalars[k] = PyFloat_AsDouble(PyTuple_GET_ITEM(scalars, k));
    for (int k = 0; adam && k < 2; k++) rule->adam[k] = adam->functions[k];
    return !PyErr_Occurred();
}

/* One group's share of a step. */
typedef struct {
    PyObject *names, *rule_at, *swaps;
    Rule rule;
    Py_ssize_t rule_count; /* The count of steps that `rule` is for, which most slots share. */
    bool has_rule;
} Group;

static bool find_rule(Group *group, Py_ssize_t count) {
    if (count == group->rule_count) return group->has_rule;
    OWNED *description = PyObject_CallFunction(group->rule_at, "n", group->rule_count = count);
    return group->has_rule = description && description != Py_None && read_rule(&group->rule, description, group->names);
}

static Update *new_update(Step *step) {
    if (step->count == step->capacity) {
        Update *more = realloc(step->updates, (2 * step->capacity + 8) * sizeof *more);
        if (!more) return PyErr_NoMemory(), NULL;
        step->updates = more, step->capacity = 2 * step->capacity + 8;
    }
    return &step->updates[step->count];
}

static void count_update(Step *step) {
    const Update *update = &step->updates[step->count++];
    step->size += update->size;
    step->cost += update->size * (update->is_double ? 8 : 4) * (3 + 2 * update->buffers) * NS_PER_BYTE;
}

/* Returns false if the slot is left to Python, or on an exception. */
static bool take_slot(Step *step, Group *group, PyObject *slot) {
    OWNED *parameter = PyObject_GetAttr(slot, name.parameter);
    OWNED *leaf = parameter ? PyObject_GetAttr(parameter, name._node) : NULL;
    OWNED *grad = leaf ? PyObject_GetAttr(leaf, name.grad) : NULL;
    if (!grad || grad == Py_None) return grad;
    if (!PyArray_CheckExact(grad)) return false;
    Py_ssize_t grad_references = 2; /* The leaf's, and ours. */
    if (!PyArray_ISCARRAY_RO(ARRAY(grad))) {
        Py_SETREF(grad, packed(grad));
        grad_references = 1;
    }
    OWNED *weight = grad ? PyObject_GetAttr(parameter, name._data) : NULL;
    OWNED *history = weight ? PyObject_GetAttr(slot, name.history) : NULL;
    PyObject *buffers, *old[MAX_BUFFERS];
    Py_ssize_t count;
    if (!history || !is_real_block(weight) || !is_block_like(grad, weight) ||
        !PyArg_ParseTuple(history, "nO!", &count, &PyDict_Type, &buffers) || !find_rule(group, ++count))
        return false;
    const int buffer_count = (int)PyTuple_GET_SIZE(group->names);
    if (count > 1 && PyDict_Size(buffers) != buffer_count) return false; /* A setting has been switched. */
    for (int k = 0; k < buffer_count; k++)
        if ((old[k] = PyDict_GetItem(buffers, PyTuple_GET_ITEM(group->names, k))) && !is_block_like(old[k], weight))
            return false;

    Update *update = new_update(step);
    OWNED *new_weight = update ? reused_or_new(grad, is_donatable(grad, grad_references)) : NULL;
    OWNED *new_buffers = new_weight ? PyDict_New() : NULL;
    if (!new_buffers) return false;
    *update = (Update){group->rule, step->size, PyArray_SIZE(ARRAY(weight)), buffer_count,
                       PyArray_TYPE(ARRAY(weight)) == NPY_DOUBLE, PyArray_BYTES(ARRAY(grad)),
                       {PyArray_BYTES(ARRAY(weight))}, {PyArray_BYTES(ARRAY(new_weight))}};
    const bool own_history = !step->keeps_history && is_unshared(history, 2) && is_unshared(buffers, 1);
    for (int k = 0; k < buffer_count; k++) {
        OWNED *new = old[k] ? reused_or_new(old[k], own_history && is_donatable(old[k], 1)) : zeros_like(weight);
        if (!new || PyDict_SetItem(new_buffers, PyTuple_GET_ITEM(group->names, k), new) < 0) return false;
        update->old[1 + k] = PyArray_BYTES(ARRAY(old[k] ? old[k] : new));
        update->new[1 + k] = PyArray_BYTES(ARRAY(new));
    }
    if (!append(step->kept, PyTuple_Pack(5, grad, weight, history, new_weight, new_buffers)) ||
        !append(group->swaps, PyTuple_Pack(3, parameter, name._data, new_weight)) ||
        !append(group->swaps, PyTuple_Pack(3, leaf, name.grad, Py_None)) ||
        !append(group->swaps, Py_BuildValue("(OO(nO))", slot, name.history, count, new_buffers)))
        return false;
    return count_update(step), true;
}

static PyObject *take(Step *step, PyObject *arguments) {
    Group group = {0};
    PyObject *slots;
    if (!PyArg_ParseTuple(arguments, "O!O!OdO!", &PyTuple_Type, &slots, &PyTuple_Type, &group.names,
                          &group.rule_at, &group.rule.factor, &PyList_Type, &group.swaps))
        return NULL;
    OWNED *left = PyList_New(0);
    for (Py_ssize_t k = 0; left && k < PyTuple_GET_SIZE(slots); k++) {
        PyObject *slot = PyTuple_GET_ITEM(slots, k);
        if (!take_slot(step, &group, slot) && (PyErr_Occurred() || PyList_Append(left, slot) < 0)) return NULL;
    }
    return Py_XNewRef(left);
}

static PyObject *troubles(Step *step, PyObject *unused) {
    static const struct { int flag; const char *mode, *kind; } kinds[] = {
        {FE_DIVBYZERO, "divide", "divide by zero"}, {FE_OVERFLOW, "over", "overflow"}, {FE_INVALID, "invalid", "invalid value"}};
    OWNED *found = PyList_New(0);
    for (size_t k = 0; found && k < sizeof kinds / sizeof *kinds; k++)
        if (step->troubles & kinds[k].flag && !append(found, Py_BuildValue("ss", kinds[k].mode, kinds[k].kind)))
            return NULL;
    return Py_XNewRef(found);
}

static PyObject *new_step(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Step *step = (Step *)type->tp_alloc(type, 0);
    if (step && !(PyArg_ParseTuple(arguments, "p", &step->keeps_history) && (step->kept = PyList_New(0))))
        Py_CLEAR(step);
    if (step) step->name = "optimizer step";
    return (PyObject *)step;
}

static void free_step(Step *step) {
    Py_XDECREF(step->kept);
    free(step->updates);
    Py_TYPE(step)->tp_free(step);
}

static PyMethodDef step_methods[] = {
    {"take", (PyCFunction)take, METH_VARARGS,
     "take(slots, buffers' names, rule_at, factor, swaps): add to `swaps`, and return the slots that are left."},
    {"troubles", (PyCFunction)troubles, METH_NOARGS, "Its floating-point errors: `np.errstate`'s keys, and their names."},
    {NULL},
};

static PyTypeObject StepType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native._extension.DenseStep",
    .tp_doc = "DenseStep(keeps_history): a store for `assign_all`, which fills the arrays of its swaps.",
    .tp_basicsize = sizeof(Step),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new_step,
    .tp_call = (ternaryfunc)run,
    .tp_dealloc = (destructor)free_step,
    .tp_methods = step_methods,
};

/* Commits */

/* Returns false if it is left to Python. Adding an earlier gradient is a step of SGD with a rate of -1. */
static bool take_gradient(PyObject **made, PyObject *leaf, PyObject *gradient) {
    OWNED *shape = PyObject_GetAttr(leaf, name.shape), *dtype = shape ? PyObject_GetAttr(leaf, name.dtype) : NULL;
    OWNED *earlier = dtype ? PyObject_GetAttr(leaf, name.grad) : NULL;
    if (!earlier || truth_of(leaf, name.frozen) || truth_of(leaf, name.hooks)) return false;
    if (!PyArray_Check(gradient) && !PyArray_IsScalar(gradient, Generic)) { /* A SparseGradient. */
        OWNED *own_shape = PyObject_GetAttr(gradient, name.shape);
        OWNED *own_dtype = own_shape ? PyObject_GetAttr(gradient, name.dtype) : NULL;
        return earlier == Py_None && own_dtype == dtype && PyObject_RichCompareBool(own_shape, shape, Py_EQ) > 0;
    }
    if (!has_layout(gradient, shape, dtype)) return false;
    if (earlier == Py_None) return true;
    if (!is_real_block(gradient) || !PyArray_ISWRITEABLE(ARRAY(gradient)) || !is_block_like(earlier, gradient)) return false;
    if (!*made && !(*made = PyObject_CallOneArg((PyObject *)&StepType, Py_False))) return false;
    Step *sums = (Step *)*made;
    sums->name = "commit";
    Update *update = new_update(sums);
    if (!update || PyList_Append(sums->kept, earlier) < 0) return false;
    char *own = PyArray_BYTES(ARRAY(gradient));
    *update = (Update){{SGD, 1, 0, {1}}, sums->size, PyArray_SIZE(ARRAY(gradient)), 0,
                       PyArray_TYPE(ARRAY(gradient)) == NPY_DOUBLE, own, {PyArray_BYTES(ARRAY(earlier))}, {own}};
    return count_update(sums), true;
}

/* The sums go into the pass's own arrays, so until the swaps nothing has changed for anyone else. */
static PyObject *commit(PyObject *module, PyObject *gradients) {
    if (!PyDict_CheckExact(gradients)) Py_RETURN_FALSE;
    OWNED *sums = NULL;
    PyObject *leaf, *gradient;
    for (Py_ssize_t at = 0; PyDict_Next(gradients, &at, &leaf, &gradient);)
        if (!take_gradient(&sums, leaf, gradient)) return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    if (sums) {
        OWNED *done = run((Step *)sums, NULL, NULL);
        if (!done || !report_troubles("add", ((Step *)sums)->troubles)) return NULL;
    }
    for (Py_ssize_t at = 0; PyDict_Next(gradients, &at, &leaf, &gradient);) {
        switch_point("is about to commit one gradient");
        if (PyObject_SetAttr(leaf, name.grad, gradient) < 0) return NULL;
    }
    Py_RETURN_TRUE;
}

static PyMethodDef functions[] = {
    {"commit", commit, METH_O, "With the leaves locked: commit a dict of gradients, or return False."},
    {NULL},
};

int start_updates(PyObject *module) {
    NAMES(INTERN_NAME)
    return PyModule_AddType(module, &StepType) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
