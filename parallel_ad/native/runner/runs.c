/* One run of a Plan, as a job. Each run of a loop's body is a job within it. */
#include "../scheduler/scheduler.h"

typedef struct {
    Job job;
    char **bases;
    PyObject *arrays, *callback; /* Those of the outermost. */
    PyObject *tag;               /* NULL for the outermost. */
} Run;

void fail_natively(Worker *worker, Job *job) {
    take_gil(worker);
    if (!PyErr_Occurred()) PyErr_SetString(failure.type, failure.message);
    fail(job->call);
}

/* The memory of a nested run as arrays of bytes, each of which keeps the call's own arrays alive. */
static PyObject *arrays_of(const Run *run) {
    const Plan *plan = run->job.edges;
    PyObject *arrays = PyTuple_New(plan->base_count - 1);
    for (Py_ssize_t k = 1; arrays && k < plan->base_count; k++) {
        npy_intp bytes = plan->base_bytes[k];
        PyObject *array = PyArray_SimpleNewFromData(1, &bytes, NPY_UINT8, run->bases[k]);
        PyTuple_SET_ITEM(arrays, k - 1, array);
        if (!array || PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(run->arrays)) < 0)
            Py_CLEAR(arrays);
    }
    return arrays;
}

static void call_python(Worker *worker, Run *run, long long number) {
    take_gil(worker);
    PyObject *result = run->tag ? PyObject_CallFunction(run->callback, "LON", number, run->tag, arrays_of(run))
                                : PyObject_CallFunction(run->callback, "L", number);
    if (result) Py_DECREF(result);
    else fail(run->job.call);
}

static void perform(Worker *worker, Job *job, int number) {
    Run *run = (Run *)job;
    const Plan *plan = job->edges;
    const Task *task = &plan->tasks[number];
    worker->breadth = (int)task->breadth;
    if (plan->controls && plan->controls[number].owner)
        run_control(worker, job, &plan->controls[number], run->bases);
    else if (task->python_call >= 0) call_python(worker, run, task->python_call);
    else if (drop_gil(worker), !run_native_task(plan, task, run->bases, worker->thread, worker, job))
        fail_natively(worker, job);
}

bool run_part(Worker *worker, Job *outer, const Part *part, char **bases) {
    const Plan *plan = part->plan;
    const Run *around = (Run *)outer;
    Run run; /* Not cleared as a whole, which would show in a loop of scalars. */
    run.job.perform = perform, run.job.call = outer->call, run.job.edges = plan;
    run.job.count = (int)plan->task_count, run.job.may_block = outer->may_block, run.job.cost = INFINITY;
    run.bases = bases, run.arrays = around->arrays, run.callback = around->callback;
    run.job.bytes = 0, run.tag = part->tag;
    run_within(worker, &run.job, part->parallel);
    return !PEEK(outer->call->failed);
}

bool run_plan(Plan *plan, char **bases, const Request *request) {
    Call call = {0};
    Run run = {{perform, &call, (int)plan->task_count, plan, request->callback != NULL, request->cost,
                request->prelude, request->prelude_argument},
               bases, request->arrays, request->callback ? request->callback : Py_None};
    return run_job((Scheduler *)request->scheduler, &run.job, request->width);
}
