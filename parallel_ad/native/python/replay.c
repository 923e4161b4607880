/* `Program.run`. compiler/programs/native_replay.py describes a Program to this file.

   A call's values are numbered. Those that no later stage needs are dropped at once, so that a
   step finds that nobody else holds its gradients. */
#include "access.h"
#include "calls.h"

#define NAMES(X) X(_data)
DECLARE_NAMES;
enum { FEW = 64 };
static const double NS_PER_LOOKED_UP_BYTE = 0.2;

typedef struct {
    Py_ssize_t count;
    int64_t *at;
} Numbers;

/* The objects are borrowed from the description. */
typedef struct {
    PyObject *tensors; /* Each with its shape and dtype. None if only `read` can read them. */
    PyObject *lookups; /* Each is a Table, whether an argument has its indices, their position,
                          and the shape and dtype of its rows. */
    PyObject *read;    /* (arguments, the previous stage's results) -> its outside inputs */
    PyObject *written; /* A shape and a dtype for each array to make. */
    PyObject *plan;    /* A Plan, or a function of the arrays and a dict for objects, or None. */
    PyObject *effect;  /* A function of the stage's results and the arguments, or None. */
    int width;
    double cost;
    Numbers outside, made, operands, leaving, dying;
} Stage;

typedef struct {
    PyObject_HEAD
    PyObject *description, *fixed, *array_of, *constants, *structure, *unflatten, *allocator;
    Numbers positions, inputs, scattered, places, scalars;
    Py_ssize_t stage_count;
    Stage *stages;
    bool is_brief;
} Replay;

/* The state of one call. A value that is NULL here is the fixed one. */
typedef struct {
    const Replay *replay;
    PyObject **values, *arguments, *scheduler, *objects;
    PyObject *reads; /* The accesses that have yet to fill the current stage's rows, or NULL. */
    bool pinned;
} Frame;

static PyTypeObject *plain_tensors[2];

bool is_plain_tensor(PyObject *tensor) {
    return Py_IS_TYPE(tensor, plain_tensors[0]) || Py_IS_TYPE(tensor, plain_tensors[1]);
}

static PyObject *value_at(const Frame *frame, int64_t number) {
    return frame->values[number] ? frame->values[number] : PyTuple_GET_ITEM(frame->replay->fixed, number);
}

static bool keep(Frame *frame, int64_t number, PyObject *new_reference) {
    Py_XSETREF(frame->values[number], new_reference);
    return new_reference;
}

static bool bind(Frame *frame) {
    const Replay *replay = frame->replay;
    for (Py_ssize_t k = 0; k < replay->inputs.count; k++) {
        PyObject *given = PyList_GetItem(frame->arguments, replay->positions.at[k]);
        if (!given) return false;
        const bool usual = PyArray_CheckExact(given) || PyFloat_CheckExact(given);
        if (!keep(frame, replay->inputs.at[k], usual ? packed(given) : PyObject_CallOneArg(replay->array_of, given)))
            return false;
    }
    for (Py_ssize_t k = 0; k < replay->scattered.count; k++)
        if (!keep(frame, replay->scattered.at[k], packed(value_at(frame, replay->scattered.at[k])))) return false;
    return true;
}

static PyObject *new_array(PyObject *const *layout) {
    npy_intp shape[NPY_MAXDIMS];
    const int axes = (int)PyTuple_GET_SIZE(layout[0]);
    for (int axis = 0; axis < axes; axis++) shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(layout[0], axis));
    return PyArray_Empty(axes, shape, (PyArray_Descr *)Py_NewRef(layout[1]), 0);
}

static double bytes_of(PyObject *const *layout) {
    double bytes = PyDataType_ELSIZE((PyArray_Descr *)layout[1]);
    for (int axis = 0; axis < PyTuple_GET_SIZE(layout[0]); axis++) bytes *= PyLong_AsDouble(PyTuple_GET_ITEM(layout[0], axis));
    return bytes;
}

static bool begin_lookups(Frame *frame, const Stage *stage, PyObject *left) {
    const Py_ssize_t count = PyTuple_GET_SIZE(stage->lookups);
    OWNED *reads = PyList_New(0);
    for (Py_ssize_t k = 0; reads && k < count; k++) {
        PyObject **entry = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(stage->lookups, k));
        PyObject *among = entry[1] == Py_True ? frame->arguments : left;
        PyObject *indices = among ? PyList_GetItem(among, PyLong_AsSsize_t(entry[2])) : NULL;
        const int64_t number = stage->outside.at[stage->outside.count - count + k];
        switch_point("is about to queue one lookup");
        OWNED *read = indices && keep(frame, number, new_array(entry + 3))
                          ? begin_read(entry[0], indices, frame->values[number])
                          : NULL;
        if (!read || PyList_Append(reads, read) < 0) break;
    }
    frame->reads = reads ? PyList_AsTuple(reads) : NULL;
    PyErr_Clear();
    return frame->reads && PyTuple_GET_SIZE(frame->reads) == count;
}

static void finish_lookups(Frame *frame) {
    if (frame->reads) Py_XDECREF(finish_accesses(NULL, frame->reads));
    Py_CLEAR(frame->reads);
}

/* Reads the Parameters without locks. Returns false, with no exception, if a swap came between. */
static bool read_tensors(Frame *frame, const Stage *stage, PyObject *left) {
    const uint64_t token = begin_reading();
    if (PyTuple_GET_SIZE(stage->lookups) && !begin_lookups(frame, stage, left)) return false;
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(stage->tensors); k++) {
        PyObject **entry = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(stage->tensors, k));
        switch_point("is about to read one Parameter");
        if (!is_plain_tensor(entry[0]) || !keep(frame, stage->outside.at[k], PyObject_GetAttr(entry[0], name._data)))
            return PyErr_Clear(), false;
        PyObject *array = frame->values[stage->outside.at[k]];
        if (!has_layout(array, entry[1], entry[2]) || !PyArray_ISCARRAY_RO(ARRAY(array))) return false;
    }
    return end_reading(token);
}

static bool read_outside(Frame *frame, const Stage *stage, PyObject *left) {
    if (!stage->outside.count || (stage->tensors != Py_None && !frame->pinned && read_tensors(frame, stage, left)))
        return true;
    finish_lookups(frame);
    OWNED *arrays = PyObject_CallFunctionObjArgs(stage->read, frame->arguments, left ? left : Py_None, NULL);
    for (Py_ssize_t k = 0; arrays && k < stage->outside.count; k++) {
        PyObject *array = PyList_GetItem(arrays, k);
        if (!array || !keep(frame, stage->outside.at[k], packed(array))) return false;
    }
    return arrays;
}

static bool make_arrays(Frame *frame, const Stage *stage) {
    for (Py_ssize_t k = 0; k < stage->made.count; k++)
        if (!keep(frame, stage->made.at[k], new_array(PySequence_Fast_ITEMS(PyTuple_GET_ITEM(stage->written, k)))))
            return false;
    return true;
}

static PyObject *gathered(const Frame *frame, Numbers numbers, PyObject *(*make)(Py_ssize_t)) {
    PyObject *sequence = make(numbers.count);
    for (Py_ssize_t k = 0; sequence && k < numbers.count; k++)
        PySequence_Fast_ITEMS(sequence)[k] = Py_NewRef(value_at(frame, numbers.at[k]));
    return sequence;
}

static bool compute(Frame *frame, const Stage *stage) {
    if (!Py_IS_TYPE(stage->plan, &PlanType)) finish_lookups(frame);
    if (stage->plan == Py_None) return true;
    if (Py_IS_TYPE(stage->plan, &PlanType)) {
        PyObject *few[FEW], **arrays = stage->operands.count <= FEW ? few : malloc(stage->operands.count * sizeof *few);
        if (!arrays) return PyErr_NoMemory();
        for (Py_ssize_t k = 0; k < stage->operands.count; k++) arrays[k] = value_at(frame, stage->operands.at[k]);
        Request request = {frame->scheduler, .width = stage->width, .cost = stage->cost};
        if (frame->reads) { /* The GIL is then given up once, for the lookups and the plan. */
            request.cost += cost_of_accesses(frame->reads);
            request.prelude = complete_accesses, request.prelude_argument = frame->reads;
        }
        const bool done = run_on_arrays((Plan *)stage->plan, arrays, &request);
        if (arrays != few) free(arrays);
        finish_lookups(frame);
        return done;
    }
    if (!frame->objects && !(frame->objects = PyDict_New())) return false;
    OWNED *arrays = gathered(frame, stage->operands, PyTuple_New);
    OWNED *result = arrays ? PyObject_CallFunctionObjArgs(stage->plan, arrays, frame->objects, NULL) : NULL;
    return result;
}

/* Returns the list of the last stage's results. */
static PyObject *run_stages(Frame *frame) {
    OWNED *left = NULL;
    for (const Stage *stage = frame->replay->stages; stage < frame->replay->stages + frame->replay->stage_count; stage++) {
        if (!read_outside(frame, stage, left) || !make_arrays(frame, stage) || !compute(frame, stage)) return NULL;
        Py_XSETREF(left, gathered(frame, stage->leaving, PyList_New));
        if (!left) return NULL;
        for (Py_ssize_t k = 0; k < stage->dying.count; k++) Py_CLEAR(frame->values[stage->dying.at[k]]);
        if (stage->effect == Py_None) continue;
        OWNED *result = PyObject_CallFunctionObjArgs(stage->effect, left, frame->arguments, NULL);
        if (!result) return NULL;
        Py_CLEAR(left);
    }
    return Py_XNewRef(left);
}

/* As in trees.py, for the three plain containers. */
static PyObject *unflattened(PyObject *structure, PyObject *leaves, Py_ssize_t *next) {
    if (structure == Py_None) return Py_XNewRef(PyList_GetItem(leaves, (*next)++));
    PyObject *kind, *keys, *children;
    if (!PyArg_ParseTuple(structure, "OOO!", &kind, &keys, &PyTuple_Type, &children)) return NULL;
    const Py_ssize_t count = PyTuple_GET_SIZE(children);
    OWNED *made = keys != Py_None ? PyDict_New() : kind == (PyObject *)&PyList_Type ? PyList_New(count) : PyTuple_New(count);
    for (Py_ssize_t k = 0; made && k < count; k++) {
        OWNED *item = unflattened(PyTuple_GET_ITEM(children, k), leaves, next);
        if (!item || (keys != Py_None && PyDict_SetItem(made, PyTuple_GET_ITEM(keys, k), item) < 0)) return NULL;
        if (keys == Py_None) PySequence_Fast_ITEMS(made)[k] = Py_NewRef(item);
    }
    return Py_XNewRef(made);
}

static PyObject *result_of(const Replay *replay, PyObject *outputs) {
    OWNED *leaves = PySequence_List(replay->constants);
    for (Py_ssize_t k = 0; leaves && k < replay->places.count; k++) {
        PyObject *output = Py_XNewRef(PyList_GetItem(outputs, k));
        if (output && replay->scalars.at[k]) output = PyArray_Return(ARRAY(output));
        if (!output || PyList_SetItem(leaves, replay->places.at[k], output) < 0) return NULL;
    }
    if (!leaves) return NULL;
    Py_ssize_t next = 0;
    return replay->unflatten == Py_None ? unflattened(replay->structure, leaves, &next)
                                        : PyObject_CallOneArg(replay->unflatten, leaves);
}

static PyObject *run_frame(Frame *frame) {
    const Replay *replay = frame->replay;
    OWNED *usual = replay->allocator == Py_None ? Py_NewRef(Py_None) : PyDataMem_SetHandler(replay->allocator);
    OWNED *outputs = usual && bind(frame) ? run_stages(frame) : NULL;
    if (usual && usual != Py_None) {
        PyObject *error[3];
        PyErr_Fetch(&error[0], &error[1], &error[2]);
        Py_XDECREF(PyDataMem_SetHandler(usual));
        PyErr_Restore(error[0], error[1], error[2]);
    }
    return outputs ? result_of(replay, outputs) : NULL;
}

PyObject *replay(PyObject *self, PyObject *arguments, bool pinned) {
    const Replay *replay = (Replay *)self;
    const Py_ssize_t count = PyTuple_GET_SIZE(replay->fixed);
    OWNED *scheduler = replay->is_brief ? NULL : (PyObject *)current_scheduler();
    const bool admits = scheduler && !is_admitted();
    if (!replay->is_brief && (!scheduler || (admits && !admit((Scheduler *)scheduler, WAITING)))) return NULL;
    PyObject *few[FEW] = {0};
    Frame frame = {replay, count <= FEW ? few : calloc(count, sizeof *few), arguments, scheduler, .pinned = pinned};
    PyObject *result = frame.values ? run_frame(&frame) : PyErr_NoMemory();
    for (Py_ssize_t k = 0; frame.values && k < count; k++) Py_XDECREF(frame.values[k]);
    Py_XDECREF(frame.objects);
    finish_lookups(&frame);
    if (frame.values != few) free(frame.values);
    if (admits) dismiss();
    return result;
}

static PyObject *call(PyObject *self, PyObject *arguments, PyObject *keywords) {
    PyObject *flat;
    int pinned;
    return PyArg_ParseTuple(arguments, "O!p", &PyList_Type, &flat, &pinned) ? replay(self, flat, pinned) : NULL;
}

static int read_numbers(PyObject *sequence, Numbers *numbers) {
    return (numbers->at = integers(sequence, &numbers->count)) != NULL;
}

static bool are_below(Numbers numbers, Py_ssize_t limit) {
    for (Py_ssize_t k = 0; k < numbers.count; k++)
        if (numbers.at[k] < 0 || numbers.at[k] >= limit) return false;
    return true;
}

/* Whether it is a tuple of `count` tuples, each of which ends with a shape and a dtype. */
static bool are_layouts(PyObject *entries, Py_ssize_t count, Py_ssize_t length) {
    bool all = PyTuple_Check(entries) && PyTuple_GET_SIZE(entries) == count;
    for (Py_ssize_t k = 0; all && k < count; k++) {
        PyObject *entry = PyTuple_GET_ITEM(entries, k), *shape;
        all = PyTuple_Check(entry) && PyTuple_GET_SIZE(entry) == length &&
              PyTuple_Check(shape = PyTuple_GET_ITEM(entry, length - 2)) && PyTuple_GET_SIZE(shape) <= NPY_MAXDIMS &&
              PyArray_DescrCheck(PyTuple_GET_ITEM(entry, length - 1));
    }
    return all;
}

static bool read_stage(Stage *stage, PyObject *description, Py_ssize_t values) {
    return PyTuple_Check(description) &&
           PyArg_ParseTuple(description, "OO!OO&OO&OidO&O&O&O", &stage->tensors, &PyTuple_Type, &stage->lookups,
                            &stage->read, read_numbers,
                            &stage->outside, &stage->written, read_numbers, &stage->made, &stage->plan,
                            &stage->width, &stage->cost, read_numbers, &stage->operands, read_numbers,
                            &stage->leaving, read_numbers, &stage->dying, &stage->effect) &&
           are_below(stage->outside, values) && are_below(stage->made, values) && are_below(stage->operands, values) &&
           are_below(stage->leaving, values) && are_below(stage->dying, values) &&
           are_layouts(stage->written, stage->made.count, 2) &&
           are_layouts(stage->lookups, PyTuple_GET_SIZE(stage->lookups), 5) &&
           (stage->tensors == Py_None ||
            are_layouts(stage->tensors, stage->outside.count - PyTuple_GET_SIZE(stage->lookups), 3)) &&
           (!Py_IS_TYPE(stage->plan, &PlanType) || ((Plan *)stage->plan)->base_count == stage->operands.count + 1);
}

static bool read_replay(Replay *self, PyObject *description) {
    PyObject *stages;
    self->description = Py_NewRef(description);
    if (!PyArg_ParseTuple(description, "O!O&O&OO&O!O!O&O&OOO", &PyTuple_Type, &self->fixed, read_numbers,
                          &self->positions, read_numbers, &self->inputs, &self->array_of, read_numbers,
                          &self->scattered, &PyTuple_Type, &stages, &PyTuple_Type, &self->constants,
                          read_numbers, &self->places, read_numbers, &self->scalars, &self->structure,
                          &self->unflatten, &self->allocator))
        return false;
    const Py_ssize_t values = PyTuple_GET_SIZE(self->fixed);
    if (!are_below(self->inputs, values) || !are_below(self->scattered, values) ||
        self->positions.count != self->inputs.count || self->scalars.count != self->places.count ||
        !(self->stages = PyMem_RawCalloc(PyTuple_GET_SIZE(stages), sizeof(Stage))))
        return false;
    double cost = 0;
    for (Stage *stage = self->stages; self->stage_count < PyTuple_GET_SIZE(stages); stage++) {
        if (!read_stage(stage, PyTuple_GET_ITEM(stages, self->stage_count++), values)) return false;
        const bool in_python = stage->plan != Py_None && !Py_IS_TYPE(stage->plan, &PlanType);
        cost += in_python || stage->width > 1 ? INFINITY : stage->cost;
        for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(stage->lookups); k++)
            cost += bytes_of(PySequence_Fast_ITEMS(PyTuple_GET_ITEM(stage->lookups, k)) + 3) * NS_PER_LOOKED_UP_BYTE;
    }
    self->is_brief = cost < BRIEF_NS;
    return self->stage_count && self->stages[self->stage_count - 1].effect == Py_None;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *self = type->tp_alloc(type, 0);
    if (self && !read_replay((Replay *)self, arguments)) {
        refuse("not a replay");
        Py_CLEAR(self);
    }
    return self;
}

static int traverse(Replay *self, visitproc visit, void *arg) {
    Py_VISIT(self->description);
    return 0;
}

static void destroy(Replay *self) {
    PyObject_GC_UnTrack(self);
    for (Stage *stage = self->stages; stage < self->stages + self->stage_count; stage++) {
        void *parts[] = {stage->outside.at, stage->made.at, stage->operands.at, stage->leaving.at, stage->dying.at};
        for (size_t k = 0; k < sizeof parts / sizeof *parts; k++) PyMem_RawFree(parts[k]);
    }
    void *parts[] = {self->positions.at, self->inputs.at, self->scattered.at, self->places.at, self->scalars.at, self->stages};
    for (size_t k = 0; k < sizeof parts / sizeof *parts; k++) PyMem_RawFree(parts[k]);
    Py_XDECREF(self->description);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject ReplayType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native._extension.Replay",
    .tp_doc = "A Program's stages. Call it with the flat arguments, and whether a snapshot is open.",
    .tp_basicsize = sizeof(Replay),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_call = call,
    .tp_dealloc = (destructor)destroy,
    .tp_traverse = (traverseproc)traverse,
};

static PyObject *use_tensors(PyObject *module, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyType_Type, plain_tensors, &PyType_Type, plain_tensors + 1))
        return NULL;
    Py_INCREF(arguments); /* Keeps the borrowed arguments alive. */
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"use_tensors", use_tensors, METH_VARARGS, "use_tensors(Parameter, Tensor)"},
    {NULL},
};

int start_replay(PyObject *module) {
    NAMES(INTERN_NAME)
    return PyModule_AddType(module, &ReplayType) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
