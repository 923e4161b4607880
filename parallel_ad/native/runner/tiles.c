/* An eager call of a kernel with core dimensions, in tiles that the workers share.
   `Tiles.run` in kernels/tiling.py defines it. Nothing is planned, so a new shape costs nothing. */
#include "../python/calls.h"

enum { MAX_DIMENSIONS = MAX_CORE + 8 };

/* Dimensions are numbered as the ufunc numbers its core ones. The loop axes follow those. */
typedef struct {
    Job job;
    const PyUFuncObject *ufunc;
    PyUFuncGenericFunction function;
    int cores, loops, cut_count, cut[MAX_DIMENSIONS];
    const int64_t *bounds; /* For each tile and each dimension that is cut, a start and a stop. */
    npy_intp lengths[MAX_DIMENSIONS];
    struct {
        char *data;
        npy_intp per_tile, along[MAX_DIMENSIONS];
    } operands[MAX_OPERANDS];
    npy_intp steps[MAX_OPERANDS + MAX_CORE];
    atomic_int troubles;
} Tiled;

static void run_loops(const Tiled *call, int axis, const npy_intp *sizes, char *const *start) {
    const int count = call->ufunc->nargs, dimension = call->cores + axis;
    char *pointers[MAX_OPERANDS];
    if (axis + 1 >= call->loops) {
        memcpy(pointers, start, count * sizeof *start);
        return call->function(pointers, sizes, call->steps, NULL);
    }
    for (npy_intp i = 0; i < sizes[1 + dimension] && !failure.type; i++) {
        for (int k = 0; k < count; k++) pointers[k] = start[k] + i * call->operands[k].along[dimension];
        run_loops(call, axis + 1, sizes, pointers);
    }
}

static void run_tile(Worker *worker, Job *job, int number) {
    Tiled *call = (Tiled *)job;
    npy_intp sizes[1 + MAX_DIMENSIONS];
    char *start[MAX_OPERANDS];
    drop_gil(worker);
    worker->breadth = job->count;
    memcpy(sizes + 1, call->lengths, (call->cores + call->loops) * sizeof *sizes);
    const int64_t *bounds = call->bounds + 2 * call->cut_count * number;
    for (int c = 0; c < call->cut_count; c++) sizes[1 + call->cut[c]] = bounds[2 * c + 1] - bounds[2 * c];
    sizes[0] = call->loops ? sizes[call->cores + call->loops] : 1;
    for (int k = 0; k < call->ufunc->nargs; k++) {
        start[k] = call->operands[k].data + number * call->operands[k].per_tile;
        for (int c = 0; c < call->cut_count; c++)
            start[k] += bounds[2 * c] * call->operands[k].along[call->cut[c]];
    }
    if (fetestexcept(TROUBLES)) feclearexcept(TROUBLES);
    in_runner = true, failure.type = NULL, withheld_flags = 0;
    run_loops(call, 0, sizes, start);
    in_runner = false;
    const int raised = withheld_flags | fetestexcept(TROUBLES);
    if (raised) call->troubles |= raised;
    if (failure.type) fail_natively(worker, job);
}

static PyUFuncGenericFunction loop_for(const PyUFuncObject *ufunc, PyObject *const *arrays) {
    for (int k = 0; k < ufunc->nargs; k++)
        if (!PyArray_Check(arrays[k]) || !PyArray_ISBEHAVED_RO(ARRAY(arrays[k])) ||
            (k >= ufunc->nin && !PyArray_ISWRITEABLE(ARRAY(arrays[k]))))
            return NULL;
    for (int loop = 0; loop < ufunc->ntypes; loop++) {
        int k = 0;
        while (k < ufunc->nargs && ufunc->types[loop * ufunc->nargs + k] == PyArray_TYPE(ARRAY(arrays[k]))) k++;
        if (k == ufunc->nargs) return ufunc->data && ufunc->data[loop] ? NULL : ufunc->functions[loop];
    }
    return NULL;
}

/* An input may lack leading axes, or have one more, with an entry for each tile. */
static bool take_operand(Tiled *call, int k, PyArrayObject *array, int *next_step) {
    const PyUFuncObject *ufunc = call->ufunc;
    const int axes = call->loops + ufunc->core_num_dims[k], extra = PyArray_NDIM(array) - axes;
    if (extra && k >= ufunc->nin) return false;
    if (extra > 1 || (extra == 1 && PyArray_DIM(array, 0) != call->job.count)) return false;
    call->operands[k].data = PyArray_BYTES(array);
    call->operands[k].per_tile = extra == 1 ? PyArray_STRIDE(array, 0) : 0;
    memset(call->operands[k].along, 0, (call->cores + call->loops) * sizeof(npy_intp));
    call->steps[k] = 0;
    for (int axis = 0; axis < axes; axis++) {
        const bool is_loop = axis < call->loops, is_there = axis + extra >= 0;
        const int dimension = is_loop ? call->cores + axis
                                      : ufunc->core_dim_ixs[ufunc->core_offsets[k] + axis - call->loops];
        const npy_intp stride = is_there ? PyArray_STRIDE(array, axis + extra) : 0;
        npy_intp *length = &call->lengths[dimension];
        if (is_there && *length < 0) *length = PyArray_DIM(array, axis + extra);
        if (is_there && *length != PyArray_DIM(array, axis + extra)) return false;
        call->operands[k].along[dimension] += stride;
        call->steps[is_loop ? k : (*next_step)++] = stride;
    }
    return true;
}

static bool take_shapes(Tiled *call, PyObject *const *arrays, PyObject *cut) {
    const PyUFuncObject *ufunc = call->ufunc;
    const int last = ufunc->nargs - 1;
    int next_step = ufunc->nargs;
    call->cores = ufunc->core_num_dim_ix;
    call->loops = PyArray_NDIM(ARRAY(arrays[last])) - ufunc->core_num_dims[last];
    const int dimensions = call->cores + call->loops;
    if (call->loops < 0 || dimensions > MAX_DIMENSIONS || call->cut_count > dimensions ||
        ufunc->core_offsets[last] + ufunc->core_num_dims[last] > MAX_CORE)
        return false;
    for (int d = 0; d < dimensions; d++) call->lengths[d] = d < call->cores ? ufunc->core_dim_sizes[d] : -1;
    for (int k = 0; k <= last; k++)
        if (!take_operand(call, k, ARRAY(arrays[k]), &next_step)) return false;
    for (int d = 0; d < dimensions; d++)
        if (call->lengths[d] < 0) return false;
    for (int c = 0; c < call->cut_count; c++) {
        const long dimension = PyLong_AsLong(PyTuple_GET_ITEM(cut, c));
        if (dimension < 0 || dimension >= dimensions || (c && dimension <= call->cut[c - 1]))
            return PyErr_Clear(), false;
        call->cut[c] = (int)dimension;
        for (int tile = 0; tile < call->job.count; tile++) {
            const int64_t *bounds = call->bounds + 2 * (call->cut_count * tile + c);
            if (bounds[0] < 0 || bounds[0] > bounds[1] || bounds[1] > call->lengths[dimension]) return false;
        }
    }
    return true;
}

static PyObject *in_tiles(PyObject *module, PyObject *arguments) {
    Tiled call; /* Not cleared as a whole: most of it is never used. */
    Call shared = {0};
    PyObject *operands, *cut;
    const char *bounds;
    Py_ssize_t bytes;
    int count, reports;
    double cost;
    if (!PyArg_ParseTuple(arguments, "O!O!iO!y#dp", &PyUFunc_Type, &call.ufunc, &PyTuple_Type, &operands,
                          &count, &PyTuple_Type, &cut, &bounds, &bytes, &cost, &reports))
        return NULL;
    PyObject *const *arrays = &PyTuple_GET_ITEM(operands, 0);
    call.job = (Job){run_tile, &shared, count, .cost = cost, .name = call.ufunc->name};
    call.cut_count = (int)MIN(PyTuple_GET_SIZE(cut), MAX_DIMENSIONS + 1), call.troubles = 0;
    call.bounds = (const int64_t *)bounds;
    if (!call.ufunc->core_enabled || call.ufunc->nargs > MAX_OPERANDS || count < 1 ||
        PyTuple_GET_SIZE(operands) != call.ufunc->nargs ||
        bytes != (Py_ssize_t)count * call.cut_count * 16 || (uintptr_t)bounds % 8 ||
        !(call.function = loop_for(call.ufunc, arrays)) || !take_shapes(&call, arrays, cut))
        Py_RETURN_FALSE;
    OWNED *scheduler = (PyObject *)current_scheduler();
    const int width = (int)MIN(MAX(count, cost / PIECE_NS), MAX_WORKERS);
    if (!scheduler || !run_job((Scheduler *)scheduler, &call.job, width)) return NULL;
    if (reports && !report_troubles(call.ufunc->name, call.troubles)) return NULL;
    Py_RETURN_TRUE;
}

PyMethodDef tile_functions[] = {
    {"in_tiles", in_tiles, METH_VARARGS,
     "in_tiles(ufunc, operands, count, cut, bounds, cost, reports). False if it has done nothing."},
    {NULL},
};
