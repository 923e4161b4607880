/* All that a kernel needs. The SIMD kernels are slow to compile, so they see nothing else. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL parallel_ad_array_api
#define PY_UFUNC_UNIQUE_SYMBOL parallel_ad_ufunc_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#define NO_IMPORT_UFUNC
#endif
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#include <fenv.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* A product takes its right operand a panel at a time: 4 vectors wide with 32 registers, else 2. */
#ifdef __aarch64__
#define VECTORS_IN_PANEL(vector_bytes) 4
#else
#define VECTORS_IN_PANEL(vector_bytes) ((vector_bytes) == 64 ? 4 : 2)
#endif

/* Every kernel is the inner loop of a ufunc. */
#define LOOP(name) void name(char **args, const npy_intp *sizes, const npy_intp *steps, void *data)

/* One loop of a ufunc. `types` has a dtype character for each operand. Tables end with zeros. */
typedef struct {
    const char *name, *signature;
    int inputs;
    const char *types;
    PyUFuncGenericFunction function;
} Loop;

#define BOTH(name, signature, inputs, floats, doubles) \
    {#name, signature, inputs, floats, name##_f}, {#name, signature, inputs, doubles, name##_d}

/* Memory of the calling thread, aligned to a cache line and valid until the next request for the
   same purpose. NULL if there is none to be had. */
enum { FOR_KERNEL, FOR_TASK, PURPOSES };
char *thread_memory(int purpose, size_t bytes);

/* Raises from a loop, which may not hold the GIL. In the runner, that is left to the task's end. */
void report(PyObject *type, const char *format, ...) __attribute__((format(printf, 2, 3)));
void report_no_memory(void);
typedef struct {
    PyObject *type;
    char message[256];
} Failure;
extern _Thread_local bool in_runner;
extern _Thread_local Failure failure;
/* Floating-point flags that a loop has cleared in the runner, though its results confirm them. */
extern _Thread_local int withheld_flags;
