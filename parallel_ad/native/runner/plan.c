/* Builds a Plan, proving that no instruction can reach outside its arrays. */
#include "plan.h"

int refuse(const char *what) {
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "invalid plan: %s", what);
    return -1;
}

int64_t *integers(PyObject *sequence, Py_ssize_t *count) {
    PyArrayObject *array =
        (PyArrayObject *)PyArray_FROMANY(sequence, NPY_INT64, 1, 1, NPY_ARRAY_IN_ARRAY);
    if (!array) return NULL;
    *count = PyArray_SIZE(array);
    int64_t *copy = PyMem_RawMalloc(*count * sizeof *copy + 1);
    if (copy) memcpy(copy, PyArray_DATA(array), *count * sizeof *copy);
    else PyErr_NoMemory();
    Py_DECREF(array);
    return copy;
}

static bool extend(Form *form, int operand, int64_t length, int64_t step) {
    int64_t span;
    if (length < 0 || step % form->alignment[operand] ||
        __builtin_mul_overflow(length - 1, step, &span) || span > MAX_BYTES || span < -MAX_BYTES)
        return false;
    if (!length) form->above[operand] = -MAX_BYTES * 128; /* It has no element to reach. */
    else if (span < 0) form->below[operand] += span;
    else form->above[operand] += span;
    return true;
}

static int make_room_for_bounds(Form *form) {
    if (!(form->below = PyMem_RawCalloc(4 * form->operands + 1, sizeof(npy_intp))))
        return PyErr_NoMemory(), -1;
    form->above = form->below + form->operands, form->alignment = form->above + form->operands;
    form->cut.steps = form->alignment + form->operands;
    return 0;
}

/* `numbers` holds: the most pieces that it is worth, the count of inputs, the two sizes that the code
   takes, and its Cut's unit, workspace and has_totals. Then for each operand, the least and the
   greatest distance from its address, and its step to the next unit. The generator works those out
   from the very addresses that it emits, and it assumes no alignment. */
static int read_generated(Form *form, PyObject *address, const int64_t *numbers, Py_ssize_t count) {
    enum { HEAD = 7 };
    const Py_ssize_t operands = (count - HEAD) / 3;
    if (count != HEAD + 3 * operands || operands < 1 || operands > MAX_GENERATED_OPERANDS || numbers[1] < 0 || numbers[4] < 1)
        return refuse("malformed form");
    *form = (Form){.function = (PyUFuncGenericFunction)PyLong_AsVoidPtr(address),
                   .operands = operands, .inputs = MIN(numbers[1], operands), .generated = true,
                   .sizes = {numbers[2], numbers[3]},
                   .cut = {0, numbers[2], numbers[4], numbers[2] / numbers[4], NULL, (double)numbers[0] * PIECE_NS, numbers[5], numbers[6]}};
    if (!form->function) return refuse("no code");
    if (make_room_for_bounds(form) < 0) return -1;
    for (int k = 0; k < operands; k++) {
        const int64_t below = numbers[HEAD + 3 * k], above = numbers[HEAD + 3 * k + 1], step = numbers[HEAD + 3 * k + 2];
        const double last = (double)step * MAX(form->cut.units - 1, 0);
        if (below < -MAX_BYTES || below > 0 || above < 1 || above > MAX_BYTES || last < below || last >= above)
            return refuse("bad reach");
        form->below[k] = below, form->above[k] = above, form->alignment[k] = 1, form->cut.steps[k] = step;
    }
    if (numbers[0] < 2 && !form->cut.has_totals) form->cut.units = 1;
    return 0;
}

/* The outermost axis that is long enough, or else the longest. A loop may take its elements a
   vector at a time, and the rest in another way, so the innermost is cut at whole vectors. */
static void choose_cut(Form *form, int64_t pieces, bool is_elementwise) {
    Cut *cut = &form->cut;
    cut->axis = -1, cut->nanoseconds = (double)pieces * PIECE_NS;
    for (int axis = 0; axis <= form->outer_axes && cut->units < pieces && pieces > 1 && !form->data; axis++) {
        const npy_intp *outer = form->outer + axis * (form->operands + 1);
        const npy_intp unit = axis == form->outer_axes && (is_elementwise || llabs(outer[1]) <= 16) ? 64 : 1;
        bool is_apart = true;
        for (int k = form->inputs; k < form->operands; k++) is_apart &= outer[1 + k] != 0;
        if (!is_apart || outer[0] / unit <= cut->units) continue;
        cut->axis = axis, cut->length = outer[0], cut->unit = unit, cut->units = outer[0] / unit;
        for (int k = 0; k < form->operands; k++) cut->steps[k] = unit * outer[1 + k];
    }
}

/* `numbers` holds: the most pieces that it is worth, the loop's index, the count of loop axes, their lengths,
   the core dimensions, and then each operand's strides, loop axes first. The last loop axis is the inner loop's. */
static int read_form(Form *form, PyUFuncObject *ufunc, const int64_t *numbers, Py_ssize_t count) {
    const int operands = ufunc->nargs,
              dimensions = ufunc->core_enabled ? ufunc->core_num_dim_ix : 0;
    int core_axes = 0;
    for (int k = 0; ufunc->core_enabled && k < operands; k++) core_axes += ufunc->core_num_dims[k];
    if (count < 3 || operands > MAX_OPERANDS || core_axes > MAX_CORE)
        return refuse("too many operands");
    const int64_t loop = numbers[1], axes = numbers[2];
    if (loop < 0 || loop >= ufunc->ntypes || !ufunc->functions[loop] || axes < 1 ||
        axes > MAX_AXES || count != 3 + axes + dimensions + operands * axes + core_axes)
        return refuse("malformed form");
    const int64_t *lengths = numbers + 3, *core = lengths + axes, *strides = core + dimensions;
    *form = (Form){ufunc->functions[loop], ufunc->data ? ufunc->data[loop] : NULL, operands,
                   ufunc->nin, axes - 1};
    if (!(form->outer = PyMem_RawMalloc(axes * (operands + 1) * sizeof(npy_intp))))
        return PyErr_NoMemory(), -1;
    if (make_room_for_bounds(form) < 0) return -1;
    form->sizes[0] = lengths[axes - 1];
    for (int d = 0; d < dimensions; d++) {
        if (ufunc->core_dim_sizes[d] >= 0 && ufunc->core_dim_sizes[d] != core[d])
            return refuse("fixed size");
        form->sizes[1 + d] = core[d];
    }
    for (int k = 0, next_core = operands; k < operands; k++) {
        int type = ufunc->types[loop * operands + k];
        if (!PyTypeNum_ISNUMBER(type)) return refuse("not a numeric loop");
        PyArray_Descr *dtype = PyArray_DescrFromType(type);
        form->above[k] = PyDataType_ELSIZE(dtype);
        form->alignment[k] = PyDataType_ALIGNMENT(dtype);
        Py_DECREF(dtype);
        for (int axis = 0; axis < axes; axis++, strides++) {
            if (!extend(form, k, lengths[axis], *strides)) return refuse("bad stride");
            form->empty |= !lengths[axis];
            form->outer[axis * (operands + 1)] = lengths[axis];
            form->outer[axis * (operands + 1) + 1 + k] = form->steps[k] = *strides;
        }
        for (int axis = 0; ufunc->core_enabled && axis < ufunc->core_num_dims[k];
             axis++, strides++) {
            if (!extend(form, k, core[ufunc->core_dim_ixs[ufunc->core_offsets[k] + axis]],
                        *strides))
                return refuse("bad stride");
            form->steps[next_core++] = *strides;
        }
    }
    return choose_cut(form, numbers[0], !ufunc->core_enabled), 0;
}

static int read_forms(Plan *plan, PyObject *descriptions) {
    const Py_ssize_t count = PyTuple_GET_SIZE(plan->ufuncs);
    if (PyTuple_GET_SIZE(descriptions) != count) return refuse("one form for each ufunc");
    if (!(plan->forms = PyMem_RawCalloc(count + 1, sizeof(Form)))) return PyErr_NoMemory(), -1;
    plan->form_count = count;
    for (Py_ssize_t f = 0, length; f < count; f++) {
        PyObject *ufunc = PyTuple_GET_ITEM(plan->ufuncs, f);
        const bool generated = PyLong_CheckExact(ufunc);
        if (!generated && !PyObject_TypeCheck(ufunc, &PyUFunc_Type)) return refuse("not a ufunc");
        int64_t *numbers = integers(PyTuple_GET_ITEM(descriptions, f), &length);
        int status = !numbers    ? -1
                     : generated ? read_generated(&plan->forms[f], ufunc, numbers, length)
                                 : read_form(&plan->forms[f], (PyUFuncObject *)ufunc, numbers, length);
        PyMem_RawFree(numbers);
        if (status < 0) return -1;
    }
    return 0;
}

static int check_code(Plan *plan, int64_t at, int64_t end) {
    while (at < end) {
        if (plan->code[at] < 0 || plan->code[at] >= plan->form_count) return refuse("unknown form");
        const Form *form = &plan->forms[plan->code[at++]];
        if (at + form->operands > end) return refuse("missing operand");
        for (int k = 0; k < form->operands; k++, at++) {
            int64_t base = BASE(plan->code[at]), offset = OFFSET(plan->code[at]);
            if (base >= plan->base_count || offset % form->alignment[k])
                return refuse("bad address");
            if (form->above[k] > 0 &&
                (offset + form->below[k] < 0 || offset + form->above[k] > plan->base_bytes[base]))
                return refuse("an operand is out of bounds");
            plan->written[base] |= k >= form->inputs;
            plan->alignment[base] = MAX(plan->alignment[base], form->alignment[k]);
        }
    }
    return 0;
}

static int check_tasks(Plan *plan, Py_ssize_t code_length, Py_ssize_t edge_count) {
    for (Py_ssize_t t = 0; t < plan->task_count; t++) {
        const Task *task = &plan->tasks[t];
        if (task->code_start < 0 || task->code_end > code_length || task->successors_start < 0 ||
            task->successors_end > edge_count || task->breadth < 0 || task->breadth > INT_MAX)
            return refuse("a task is out of bounds");
        for (int64_t edge = task->successors_start; edge < task->successors_end; edge++) {
            int64_t successor = plan->successors[edge];
            if (successor <= t || successor >= plan->task_count)
                return refuse("tasks are out of order");
            plan->predecessors[successor]++;
        }
        if (check_code(plan, task->code_start, task->code_end) < 0) return -1;
    }
    return 0;
}

static int read_controls(Plan *plan, PyObject *by_task) {
    if (!by_task || !PyTuple_GET_SIZE(by_task)) return 0;
    if (PyTuple_GET_SIZE(by_task) != plan->task_count) return refuse("one control for each task");
    if (!(plan->controls = PyMem_RawCalloc(plan->task_count, sizeof(Control))))
        return PyErr_NoMemory(), -1;
    for (Py_ssize_t t = 0; t < plan->task_count; t++) {
        PyObject *description = PyTuple_GET_ITEM(by_task, t);
        if (description != Py_None && read_control(plan, &plan->controls[t], description) < 0)
            return -1;
    }
    return 0;
}

static int read_plan(Plan *plan, PyObject *arguments) {
    PyObject *ufuncs, *forms, *code, *tasks, *successors, *base_bytes, *controls = NULL;
    Py_ssize_t code_length, task_numbers, edge_count;
    if (!PyArg_ParseTuple(arguments, "O!O!OOOO|O!", &PyTuple_Type, &ufuncs, &PyTuple_Type, &forms,
                          &code, &tasks, &successors, &base_bytes, &PyTuple_Type, &controls))
        return -1;
    plan->ufuncs = Py_NewRef(ufuncs);
    if (read_forms(plan, forms) < 0 || !(plan->code = integers(code, &code_length)) ||
        !(plan->tasks = (Task *)integers(tasks, &task_numbers)) ||
        !(plan->successors = integers(successors, &edge_count)) ||
        !(plan->base_bytes = integers(base_bytes, &plan->base_count)))
        return -1;
    plan->task_count = task_numbers / (sizeof(Task) / sizeof(int64_t));
    if (plan->base_count < 1 || plan->task_count > INT_MAX || edge_count > INT_MAX)
        return refuse("bad size");
    for (Py_ssize_t base = 0; base < plan->base_count; base++)
        if (plan->base_bytes[base] < 0 || plan->base_bytes[base] > MAX_BYTES)
            return refuse("bad array size");
    plan->predecessors = PyMem_RawCalloc(plan->task_count + 1, sizeof(int));
    plan->written = PyMem_RawCalloc(plan->base_count, sizeof(bool));
    plan->alignment = PyMem_RawCalloc(plan->base_count, sizeof(int64_t));
    if (!plan->predecessors || !plan->written || !plan->alignment) return PyErr_NoMemory(), -1;
    return check_tasks(plan, code_length, edge_count) < 0 ? -1 : read_controls(plan, controls);
}

static PyObject *new_plan(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *plan = type->tp_alloc(type, 0);
    if (plan && read_plan((Plan *)plan, arguments) < 0) Py_CLEAR(plan);
    return plan;
}

static void free_plan(Plan *plan) {
    for (Py_ssize_t f = 0; f < plan->form_count; f++)
        PyMem_RawFree(plan->forms[f].outer), PyMem_RawFree(plan->forms[f].below);
    for (Py_ssize_t t = 0; plan->controls && t < plan->task_count; t++)
        free_control(&plan->controls[t]);
    void *parts[] = {plan->forms,        plan->code,       plan->tasks,
                     plan->successors,   plan->base_bytes, plan->controls,
                     plan->predecessors, plan->written,    plan->alignment};
    for (size_t k = 0; k < sizeof parts / sizeof *parts; k++) PyMem_RawFree(parts[k]);
    Py_XDECREF(plan->ufuncs);
    Py_TYPE(plan)->tp_free(plan);
}

/* The lowest address of an array, if it is aligned and its elements span exactly `bytes`. */
static char *block_of(PyObject *object, int64_t bytes, int64_t alignment, bool written) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_Check(object) && PyTypeNum_ISNUMBER(PyArray_TYPE(array)) &&
        PyArray_ISALIGNED(array) && (!written || PyArray_ISWRITEABLE(array))) {
        npy_intp below = 0, above = PyArray_ITEMSIZE(array);
        for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
            npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
            *(reach < 0 ? &below : &above) += reach;
        }
        if (!PyArray_SIZE(array)) below = above = 0;
        char *lowest = PyArray_BYTES(array) + below;
        if (above - below == bytes && (!bytes || (uintptr_t)lowest % MAX(alignment, 1) == 0))
            return lowest;
    }
    return refuse("an array is not what was planned for"), NULL;
}

bool run_on_arrays(Plan *plan, PyObject *const *arrays, const Request *request) {
    char *few[64], **bases = plan->base_count <= 64 ? few : malloc(plan->base_count * sizeof *bases);
    bool done = bases || PyErr_NoMemory();
    for (Py_ssize_t k = 1; done && k < plan->base_count; k++)
        done = (bases[k] = block_of(arrays[k - 1], plan->base_bytes[k], plan->alignment[k],
                                    plan->written[k]));
    done = done && run_plan(plan, bases, request);
    if (bases != few) free(bases);
    return done;
}

static PyObject *run(Plan *plan, PyObject *arguments) {
    Request request = {.width = 1, .cost = INFINITY};
    if (!PyArg_ParseTuple(arguments, "O!|O!idO", &PyTuple_Type, &request.arrays, &SchedulerType,
                          &request.scheduler, &request.width, &request.cost, &request.callback))
        return NULL;
    if (PyTuple_GET_SIZE(request.arrays) != plan->base_count - 1)
        return refuse("wrong number of arrays"), NULL;
    if (request.callback == Py_None) request.callback = NULL;
    if (!run_on_arrays(plan, &PyTuple_GET_ITEM(request.arrays, 0), &request)) return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef plan_methods[] = {
    {"run", (PyCFunction)run, METH_VARARGS, "run(arrays, scheduler, width, cost, callback)"},
    {NULL},
};

static PyObject *get_routines(Plan *plan, void *unused) { return Py_NewRef(plan->ufuncs); }
static PyGetSetDef plan_getters[] = {{"routines", (getter)get_routines, NULL, "The ufuncs that it was given."}, {NULL}};

PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native._extension.Plan",
    .tp_doc = "Plan(ufuncs, forms, code, tasks, successors, base_bytes, controls=())",
    .tp_basicsize = sizeof(Plan),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new_plan,
    .tp_dealloc = (destructor)free_plan,
    .tp_methods = plan_methods,
    .tp_getset = plan_getters,
};
