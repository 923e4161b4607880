/* An eager call of an elementwise ufunc, in tiles that the workers share if the arrays are large,
   and with the GIL kept if they are small. */
#include "../python/calls.h"

/* Up to this size the inner loop is called directly. NumPy's dispatch costs more than the work, and
   from 500 elements so does getting back the GIL, which NumPy gives away. */
enum { SMALL_BYTES = 32 << 10 };
enum { MAX_INPUTS = 4, LEAST_TILES = 4, SHORTEST_RUN = 32, TILE_NS = 6500 };

/* The bytes that take about TILE_NS. Most functions only move memory, but these compute. */
static npy_intp tile_bytes(const PyUFuncObject *ufunc) {
    static const char *const costly[] = {"exp", "log", "sin", "cos", "tan", "arc", "pow", "sigmoid", "silu", "gelu"};
    for (size_t k = 0; k < sizeof costly / sizeof *costly; k++)
        if (!strncmp(ufunc->name, costly[k], strlen(costly[k]))) return 16 << 10;
    return 64 << 10;
}

typedef struct {
    Job job;
    PyUFuncGenericFunction function;
    int operands;
    npy_intp size, tile, itemsize;
    /* Element `i` of the result's memory goes with element `i / repeats % period` of an operand's. */
    npy_intp repeats[MAX_INPUTS + 1], periods[MAX_INPUTS + 1], steps[MAX_INPUTS + 1];
    char *starts[MAX_INPUTS + 1];
    union {
        float single;
        double wide;
    } numbers[MAX_INPUTS];
    atomic_int troubles;
} Tiled;

static void run_tile(Worker *worker, Job *job, int number) {
    Tiled *call = (Tiled *)job;
    const npy_intp end = MIN((number + 1) * call->tile, call->size);
    if (worker) drop_gil(worker);
    if (fetestexcept(TROUBLES)) feclearexcept(TROUBLES);
    for (npy_intp at = number * call->tile, count; at < end; at += count) {
        char *pointers[MAX_INPUTS + 1];
        count = end - at;
        for (int k = 0; k < call->operands; k++) {
            const npy_intp run = call->steps[k] ? call->periods[k] : call->repeats[k];
            pointers[k] = call->starts[k] + at / call->repeats[k] % call->periods[k] * call->itemsize;
            count = MIN(count, run - at % run);
        }
        call->function(pointers, &count, call->steps, NULL);
    }
    if (fetestexcept(TROUBLES)) call->troubles |= fetestexcept(TROUBLES);
}

static bool is_broadcast(PyArrayObject *array) {
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        if (PyArray_DIM(array, axis) > 1 && !PyArray_STRIDE(array, axis)) return true;
    return false;
}

/* The axes of `large`, from the fastest in memory, or in C order if it is broadcast. */
static void order_axes(PyArrayObject *large, int *axes) {
    const bool broadcast = is_broadcast(large);
    for (int k = 0; k < PyArray_NDIM(large); k++) {
        const int axis = PyArray_NDIM(large) - 1 - k;
        int at = k;
        for (; !broadcast && at && PyArray_STRIDE(large, axes[at - 1]) > PyArray_STRIDE(large, axis); at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
}

static bool take_number(Tiled *call, int k, PyObject *number) {
    const double value = PyFloat_AsDouble(number);
    if (PyErr_Occurred()) return PyErr_Clear(), false;
    /* Other values are left to NumPy, which may warn as it converts them. */
    if (value && !(isgreater(fabs(value), 1e-30) && isless(fabs(value), 1e15))) return false;
    if (call->itemsize == sizeof(float)) call->numbers[k].single = (float)value;
    else call->numbers[k].wide = value;
    call->starts[k] = (char *)&call->numbers[k], call->repeats[k] = call->size, call->periods[k] = 1;
    return true;
}

/* Takes an array that is a block along some neighbouring axes, and broadcast along the others. */
static bool take_array(Tiled *call, int k, PyArrayObject *array, PyArrayObject *large, const int *axes) {
    const int missing = PyArray_NDIM(large) - PyArray_NDIM(array);
    if (missing < 0 || PyArray_TYPE(array) != PyArray_TYPE(large) || !PyArray_ISBEHAVED_RO(array)) return false;
    npy_intp repeats = 1, period = 1, outside = 1;
    for (const int *axis = axes; axis < axes + PyArray_NDIM(large); axis++) {
        const npy_intp length = PyArray_DIM(large, *axis),
                       own = *axis < missing ? 1 : PyArray_DIM(array, *axis - missing),
                       stride = own == 1 ? 0 : PyArray_STRIDE(array, *axis - missing);
        if (own != 1 && own != length) return false;
        if (stride && (outside > 1 || stride != period * call->itemsize)) return false;
        *(stride ? &period : period > 1 ? &outside : &repeats) *= length;
    }
    call->starts[k] = PyArray_BYTES(array), call->repeats[k] = repeats, call->periods[k] = period;
    call->steps[k] = repeats > 1 ? 0 : call->itemsize;
    return (repeats > 1 ? repeats : period) >= MIN(SHORTEST_RUN, call->size);
}

static bool take_input(Tiled *call, int k, PyObject *input, PyArrayObject *large, const int *axes) {
    if (PyFloat_CheckExact(input) || PyLong_CheckExact(input)) return take_number(call, k, input);
    return PyArray_CheckExact(input) && take_array(call, k, ARRAY(input), large, axes);
}

/* A loop that takes data, as SciPy's do, may depend on the settings of its thread. */
static PyUFuncGenericFunction loop_for(const PyUFuncObject *ufunc, int type) {
    for (int loop = 0; loop < ufunc->ntypes; loop++) {
        int k = 0;
        while (k < ufunc->nargs && ufunc->types[loop * ufunc->nargs + k] == type) k++;
        if (k == ufunc->nargs) return ufunc->data && ufunc->data[loop] ? NULL : ufunc->functions[loop];
    }
    return NULL;
}

/* The result goes `into` that array, which is `large`, or else into a new one. */
static PyObject *run_tiles(Tiled *call, const PyUFuncObject *ufunc, PyArrayObject *large, const int *axes, PyObject *into) {
    npy_intp strides[NPY_MAXDIMS], stride = call->itemsize;
    for (int k = 0; k < PyArray_NDIM(large); stride *= PyArray_DIM(large, axes[k++])) strides[axes[k]] = stride;
    OWNED *result = into ? Py_NewRef(into)
                         : PyArray_New(&PyArray_Type, PyArray_NDIM(large), PyArray_DIMS(large), PyArray_TYPE(large),
                                       strides, NULL, 0, 0, NULL);
    if (!result) return NULL;
    Call shared = {0};
    take_array(call, ufunc->nin, ARRAY(result), large, axes);
    call->operands = ufunc->nargs, call->job.count = (int)((call->size + call->tile - 1) / call->tile);
    call->job.perform = run_tile, call->job.call = &shared, call->job.name = ufunc->name;
    call->job.cost = (double)call->job.count * TILE_NS;
    if (call->job.count == 1) run_tile(NULL, &call->job, 0);
    else {
        OWNED *scheduler = (PyObject *)current_scheduler();
        if (!scheduler || !run_job((Scheduler *)scheduler, &call->job, call->job.count)) return NULL;
    }
    return report_troubles(ufunc->name, call->troubles) ? Py_NewRef(result) : NULL;
}

/* What the function gives, or else NULL with no exception, if that is left to NumPy. */
static PyObject *in_tiles(PyObject *function, PyObject *const *inputs, Py_ssize_t count, PyObject *into) {
    PyArrayObject *large = NULL;
    for (Py_ssize_t k = 0; k < count; k++)
        if (PyArray_CheckExact(inputs[k]) && PyArray_SIZE(ARRAY(inputs[k])) > 1 &&
            (!large || PyArray_SIZE(ARRAY(inputs[k])) + is_broadcast(large) > PyArray_SIZE(large)))
            large = ARRAY(inputs[k]);
    const PyUFuncObject *ufunc = (PyUFuncObject *)function;
    if (!large || !Py_IS_TYPE(function, &PyUFunc_Type) || ufunc->core_enabled || ufunc->nout != 1 || ufunc->nin != count ||
        count > MAX_INPUTS || (PyArray_TYPE(large) != NPY_FLOAT && PyArray_TYPE(large) != NPY_DOUBLE) ||
        (into && into != (PyObject *)large))
        return NULL;
    const npy_intp bytes = PyArray_NBYTES(large), tile = bytes <= SMALL_BYTES ? bytes : tile_bytes(ufunc);
    if (bytes > SMALL_BYTES && bytes < LEAST_TILES * tile) return NULL;
    Tiled call = {.function = loop_for(ufunc, PyArray_TYPE(large)), .size = PyArray_SIZE(large),
                  .tile = tile / PyArray_ITEMSIZE(large), .itemsize = PyArray_ITEMSIZE(large)};
    int taken = 0, axes[NPY_MAXDIMS];
    order_axes(large, axes);
    while (taken < count && take_input(&call, taken, inputs[taken], large, axes)) taken++;
    return call.function && taken == count ? run_tiles(&call, ufunc, large, axes, into) : NULL;
}

/* elementwise(function, *inputs) gives what `function(*inputs)` gives. */
static PyObject *elementwise(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (!count--) return PyErr_Format(PyExc_TypeError, "elementwise needs a function.");
    PyObject *result = in_tiles(arguments[0], arguments + 1, count, NULL);
    return result || PyErr_Occurred() ? result : PyObject_Vectorcall(arguments[0], arguments + 1, count, NULL);
}

/* The same with the result written over the first input, which must share no memory with the others. */
static PyObject *in_place(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count-- < 2) return PyErr_Format(PyExc_TypeError, "in_place needs a function and an input.");
    PyObject *target = arguments[1];
    const bool may_write = PyArray_CheckExact(target) && PyArray_ISWRITEABLE(ARRAY(target)) && !is_broadcast(ARRAY(target));
    PyObject *result = may_write ? in_tiles(arguments[0], arguments + 1, count, target) : NULL;
    if (result || PyErr_Occurred()) return result;
    Py_RETURN_NONE;
}

PyMethodDef elementwise_functions[] = {
    {"elementwise", (PyCFunction)(void (*)(void))elementwise, METH_FASTCALL, "elementwise(function, *inputs)"},
    {"in_place", (PyCFunction)(void (*)(void))in_place, METH_FASTCALL, "in_place(function, *inputs): the first, or None if it has done nothing."},
    {NULL},
};
