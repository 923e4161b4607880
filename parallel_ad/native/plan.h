/* A checked plan, and one run of it. compiler/buffers/encoding.py makes what a Plan is built from. */
#pragma once
#include "extension.h"

enum { MAX_OPERANDS = 16, MAX_AXES = 64, MAX_CORE = 16 };
/* Base 0 is the running thread's scratch memory. The others are the arrays of a call. */
enum { SCRATCH };

/* A ufunc's inner loop with its sizes and strides: all of an instruction but its addresses. */
typedef struct {
    PyUFuncGenericFunction function;
    void *data;
    int operands, inputs, outer_axes;
    bool empty;
    npy_intp sizes[1 + MAX_CORE], steps[MAX_OPERANDS + MAX_CORE];
    /* For each axis around the inner loop: its length, then each operand's step. */
    npy_intp *outer;
    npy_intp below[MAX_OPERANDS], above[MAX_OPERANDS], alignment[MAX_OPERANDS];
} Form;

typedef struct {
    int64_t code_start, code_end, successors_start, successors_end;
    int64_t python_call; /* The number to pass to the callback, or -1 for native code. */
} Task;

typedef struct {
    PyObject_HEAD
    PyObject *ufuncs; /* Keeps the loops alive. */
    Py_ssize_t form_count, task_count, base_count;
    Form *forms;
    int64_t *code; /* A form's number, then for each operand `offset << 24 | base`. */
    Task *tasks;   /* The most urgent first, and each after all that it waits for. */
    int64_t *successors, *base_bytes;
    int *predecessors;
    bool *written;
} Plan;

/* Returns false if a loop failed. Then `thread` has an exception, or else `failure` says why. */
bool run_native_task(const Plan *plan, const Task *task, char *const *bases,
                     const PyThreadState *thread);
PyObject *run_plan(Plan *plan, char **bases, PyObject *team, PyObject *callback, bool signals,
                   int64_t *times);
