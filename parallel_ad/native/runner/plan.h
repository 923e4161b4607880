/* A checked plan, and one run of it. backends/cpu/encoding.py makes what a Plan is built from. */
#pragma once
#include "../extension.h"

enum { MAX_OPERANDS = 16, MAX_GENERATED_OPERANDS = 512, MAX_AXES = 64, MAX_CORE = 56 };
/* Base 0 is the running thread's scratch memory. The others are the arrays of a call. */
enum { SCRATCH };
#define BASE(operand) ((operand) & 0xffffff)
#define OFFSET(operand) ((operand) >> 24)
#define MAX_BYTES ((int64_t)1 << 38)

/* How workers may share an instruction: by whole units of one loop axis. */
typedef struct {
    int axis;
    npy_intp length, unit, units;
    npy_intp *steps; /* For each operand, from one unit to the next. */
    double nanoseconds;
    /* Of generated code: the bytes of its last operand, if each thread needs its own, and whether
       each unit leaves partial sums, and so must be a call of its own. */
    npy_intp workspace;
    bool has_totals;
} Cut;

/* A ufunc's inner loop with its sizes and strides: all of an instruction but its addresses. */
typedef struct {
    PyUFuncGenericFunction function;
    void *data;
    int operands, inputs, outer_axes;
    bool empty, generated;
    npy_intp sizes[1 + MAX_CORE], steps[MAX_OPERANDS + MAX_CORE];
    /* For each axis around the inner loop: its length, then each operand's step. */
    npy_intp *outer;
    npy_intp *below, *above, *alignment; /* For each operand. */
    Cut cut;
} Form;

typedef struct {
    int64_t code_start, code_end, successors_start, successors_end;
    int64_t python_call; /* The number to pass to the callback, or -1 for native code. */
    int64_t breadth;     /* About how many tasks can run beside it, itself included. */
} Task;

/* Where one array of a nested plan lies in the outer one's, and how far it moves with each step.
   A carry has two slots, which swap. Any other slot is its own partner. */
typedef struct {
    int64_t operand, bytes, step, partner;
} Slot;

typedef struct {
    struct Plan *plan;
    int parallel;
    PyObject *tag; /* Tells the callback which plan a Python task belongs to. */
} Part;

/* Runs the first part or the second, as the byte in the slot `flag` says, if it `branches`. Or
   else its one part: `limit` times, or while the flag is set and at most that often. */
typedef struct {
    PyObject *owner; /* Of the parts. NULL if the task is no control. */
    int branches, part_count;
    long long limit;
    Py_ssize_t flag, counter, slot_count; /* The first two are slots, or -1. */
    Slot *slots;
    Part parts[2];
} Control;

typedef struct Plan {
    PyObject_HEAD
    PyObject *ufuncs; /* Keeps the loops alive. */
    Py_ssize_t form_count, task_count, base_count;
    Form *forms;
    int64_t *code; /* A form's number, then for each operand `offset << 24 | base`. */
    Task *tasks;   /* The most urgent first, and each after all that it waits for. */
    Control *controls; /* One for each task, or NULL if the plan has none. */
    int64_t *successors, *base_bytes, *alignment;
    int *predecessors;
    bool *written;
} Plan;

int refuse(const char *what);
/* Copies a sequence of whole numbers to new memory. */
int64_t *integers(PyObject *sequence, Py_ssize_t *count);

typedef struct Job Job;
typedef struct Worker Worker;
int read_control(Plan *plan, Control *control, PyObject *description);
void free_control(Control *control);
void run_control(Worker *worker, Job *job, const Control *control, char *const *bases);
/* These two return false once the call has failed, as it does after Ctrl-C. */
bool run_part(Worker *worker, Job *outer, const Part *part, char **bases);
bool may_go_on(Worker *worker, Job *job);
/* Fails the call with this thread's exception, or else its `failure`. */
void fail_natively(Worker *worker, Job *job);

/* Returns false if a loop failed. Then `thread` has an exception, or else `failure` says why. */
bool run_native_task(const Plan *plan, const Task *task, char *const *bases,
                     const PyThreadState *thread, Worker *worker, Job *job);

typedef struct {
    PyObject *scheduler;              /* NULL to work alone. */
    PyObject *callback, *arrays; /* For Python tasks, or NULL if there are none. */
    int width;                   /* How many threads it can keep busy. */
    double cost;                 /* Roughly, in nanoseconds. */
    void (*prelude)(void *), *prelude_argument; /* If any, called first and without the GIL. */
} Request;
/* These two return false on an exception. There is an array for each base but the first. */
bool run_plan(Plan *plan, char **bases, const Request *request);
bool run_on_arrays(Plan *plan, PyObject *const *arrays, const Request *request);
