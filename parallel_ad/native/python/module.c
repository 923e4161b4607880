/* The extension module: picks the kernels for this CPU and publishes them as ufuncs. */
#define IMPORTS_NUMPY
#include "calls.h"
#include "../kernels/matrices.h"

extern PyMethodDef elementwise_functions[], norm_functions[];
enum { MAX_UFUNCS = 256, MAX_LOOPS = 48, MAX_TYPES = 128 };

/* NumPy keeps pointers into these for as long as the ufunc lives. */
static struct {
    const Loop *first;
    int loops, operands;
    PyUFuncGenericFunction functions[MAX_LOOPS];
    void *data[MAX_LOOPS];
    char types[MAX_TYPES];
} ufuncs[MAX_UFUNCS];

static char type_number(char letter) {
    static const char letters[] = "?iqfdgFDGB";
    static const char numbers[] = {NPY_BOOL,   NPY_INT,     NPY_INT64,
                                   NPY_FLOAT,  NPY_DOUBLE,  NPY_LONGDOUBLE,
                                   NPY_CFLOAT, NPY_CDOUBLE, NPY_CLONGDOUBLE, NPY_UBYTE};
    return numbers[strchr(letters, letter) - letters];
}

static void collect(const Loop *loop) {
    for (; loop->name; loop++) {
        int u = 0;
        while (ufuncs[u].first && strcmp(ufuncs[u].first->name, loop->name)) u++;
        if (u == MAX_UFUNCS - 1 || ufuncs[u].loops == MAX_LOOPS ||
            (ufuncs[u].loops + 1) * strlen(loop->types) > MAX_TYPES)
            Py_FatalError("The table of ufuncs in module.c is too small for the kernels.");
        ufuncs[u].first = loop;
        int operands = ufuncs[u].operands = (int)strlen(loop->types), index = ufuncs[u].loops++;
        ufuncs[u].functions[index] = loop->function;
        for (int k = 0; k < operands; k++)
            ufuncs[u].types[index * operands + k] = type_number(loop->types[k]);
    }
}

static int adopt(PyObject *module, const Loop *loops, const BlockRoutines *blocks, const char *name, int vector_bytes) {
    collect(loops);
    block_routines = blocks;
    if (start_products(loops) < 0) return -1;
    if (PyModule_AddStringConstant(module, "instruction_set", name) < 0) return -1;
    if (PyModule_AddStringConstant(module, "kernel_dtypes", "fd") < 0) return -1;
    return PyModule_AddIntConstant(module, "panel_bytes", VECTORS_IN_PANEL(vector_bytes) * vector_bytes);
}

/* PARALLEL_AD_SIMD names the widest instruction set to use, so that the others can be tested. */
static int adopt_best(PyObject *module) {
#ifdef __x86_64__
    const char *limit = getenv("PARALLEL_AD_SIMD");
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                !(limit && !strcmp(limit, "baseline"));
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                  !(limit && !strcmp(limit, "avx2"));
    if (avx512) return adopt(module, avx512_loops, avx512_blocks, "avx512", 64);
    if (avx2) return adopt(module, avx2_loops, avx2_blocks, "avx2", 32);
#endif
#ifdef __aarch64__
    return adopt(module, baseline_loops, baseline_blocks, "neon", 16);
#else
    return adopt(module, baseline_loops, baseline_blocks, "baseline", 16);
#endif
}

static int add_ufuncs(PyObject *module) {
    memset(ufuncs, 0, sizeof ufuncs);
    if (adopt_best(module) < 0) return -1;
    collect(scalar_loops);
    collect(lookup_loops);
    collect(scatter_loops);
    collect(lapack_loops);
    collect(decomposition_loops);
    collect(determinant_loops);
    collect(exponential_loops);
    collect(product_loops);
    collect(sequence_loops);
    collect(dropout_loops);
    collect(random_loops);
    for (int u = 0; ufuncs[u].first; u++) {
        const Loop *loop = ufuncs[u].first;
        PyObject *ufunc = PyUFunc_FromFuncAndDataAndSignature(
            ufuncs[u].functions, ufuncs[u].data, ufuncs[u].types, ufuncs[u].loops, loop->inputs,
            ufuncs[u].operands - loop->inputs, PyUFunc_None, loop->name, NULL, 0, loop->signature);
        int status = PyModule_AddObjectRef(module, loop->name, ufunc);
        Py_XDECREF(ufunc);
        if (status < 0) return -1;
    }
    return 0;
}

static PyObject *inner_loop(PyObject *module, PyObject *arguments) {
    PyUFuncObject *ufunc;
    int loop;
    if (!PyArg_ParseTuple(arguments, "O!i", &PyUFunc_Type, &ufunc, &loop)) return NULL;
    if (loop < 0 || loop >= ufunc->ntypes || !ufunc->functions[loop])
        return PyErr_Format(PyExc_ValueError, "%s has no loop %d.", ufunc->name, loop);
    return Py_BuildValue("NN", PyLong_FromVoidPtr((void *)ufunc->functions[loop]),
                         PyLong_FromVoidPtr(ufunc->data ? ufunc->data[loop] : NULL));
}

static PyMethodDef functions[] = {
    {"inner_loop", inner_loop, METH_VARARGS, "The addresses of a ufunc's loop and of its data."},
    {"set_allocator", set_allocator, METH_O, "Set NumPy's allocator, and return the last one."},
    {"checksum", checksum, METH_VARARGS, "checksum(array, known=None)"},
    {"use_lapack", use_lapack, METH_VARARGS, "Take cython_lapack's capsules, and LinAlgError."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_extension", NULL, -1, functions};

PyMODINIT_FUNC PyInit__extension(void) {
    import_array();
    import_umath();
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (PyModule_AddFunctions(module, explorer_functions) < 0 ||
        PyModule_AddFunctions(module, log_functions) < 0 ||
        PyModule_AddFunctions(module, runtime_functions) < 0 ||
        PyModule_AddFunctions(module, norm_functions) < 0 ||
        PyModule_AddFunctions(module, tile_functions) < 0 ||
        PyModule_AddFunctions(module, elementwise_functions) < 0 || start_calls(module) < 0)
        return Py_DECREF(module), NULL;
    if (start_memory(module) < 0 || start_eager(module) < 0 || start_following(module) < 0 ||
        add_ufuncs(module) < 0 ||
        start_access(module) < 0 || start_sequences() < 0 || start_lookups() < 0 ||
        PyModule_AddType(module, &GuardsType) < 0 || PyModule_AddType(module, &ProfileHookType) < 0 ||
        PyModule_AddType(module, &PlanType) < 0 || PyModule_AddType(module, &SchedulerType) < 0)
        Py_CLEAR(module);
    return module;
}
