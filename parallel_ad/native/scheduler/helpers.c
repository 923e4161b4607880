/* The Scheduler as Python sees it: how helpers come and go, and jobs whose tasks are Python calls. */
#include "../python/references.h"
#include "queue.h"

static PyObject *find_scheduler;

Scheduler *current_scheduler(void) {
    PyObject *scheduler = find_scheduler ? PyObject_CallNoArgs(find_scheduler) : NULL;
    if (scheduler && PyObject_TypeCheck(scheduler, &SchedulerType)) return (Scheduler *)scheduler;
    Py_XDECREF(scheduler);
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_TypeError, "There is no native Scheduler.");
    return NULL;
}

bool run_flat_job(Job *job) {
    if (job->cost < BRIEF_NS) return run_job(NULL, job, 1);
    OWNED *scheduler = (PyObject *)current_scheduler();
    return scheduler && run_job((Scheduler *)scheduler, job, job->count);
}

static bool lacks_helpers(const Scheduler *scheduler) {
    struct Shared *shared = scheduler->shared;
    const int threads = shared->blocking_jobs || exploring() ? scheduler->workers : MIN(scheduler->workers, scheduler->cores);
    return !shared->closed && shared->helpers < MIN(shared->demand, threads - 1);
}

bool summon_helpers(Scheduler *scheduler) {
    if (!lacks_helpers(scheduler)) return true;
    PyObject *result = PyObject_CallMethod(scheduler->pool, "summon", "O", scheduler);
    Py_XDECREF(result);
    return result;
}

/* A job raises `demand` and then counts the helpers, so either it sees this helper leave or this helper stays. */
bool may_leave(Scheduler *scheduler, bool in_any_case) {
    struct Shared *shared = scheduler->shared;
    switch_point("would go back to the pool");
    lock_mutex(&shared->lock);
    shared->helpers--;
    const bool leaves = in_any_case || !shared->demand;
    if (!leaves) shared->helpers++;
    unlock_mutex(&shared->lock);
    return leaves;
}

static PyObject *enlist(Scheduler *scheduler, PyObject *unused) {
    lock_mutex(&scheduler->shared->lock);
    const bool needed = lacks_helpers(scheduler);
    scheduler->shared->helpers += needed;
    scheduler->shared->expected += needed;
    unlock_mutex(&scheduler->shared->lock);
    return PyBool_FromLong(needed);
}

/* Returns whether the helper was expected. It is not if its submit raised, yet ran. */
static bool settle_arrival(struct Shared *shared, bool came) {
    lock_mutex(&shared->lock);
    const bool expected = shared->expected > 0;
    if (expected) shared->expected--, shared->helpers -= !came;
    unlock_mutex(&shared->lock);
    return expected;
}

static PyObject *give_up(Scheduler *scheduler, PyObject *unused) {
    settle_arrival(scheduler->shared, false);
    Py_RETURN_NONE;
}

static PyObject *serve(Scheduler *scheduler, PyObject *unused) {
    if (settle_arrival(scheduler->shared, true)) help(scheduler);
    Py_RETURN_NONE;
}

static PyObject *close_scheduler(Scheduler *scheduler, PyObject *unused) {
    scheduler->shared->closed = true;
    wake_all_helpers(scheduler);
    return PyBool_FromLong(!scheduler->shared->demand && !is_admitted());
}

static PyObject *with_permit(Scheduler *scheduler, PyObject *work) {
    if (is_admitted()) return PyObject_CallNoArgs(work);
    if (!admit(scheduler, WAITING)) return NULL;
    PyObject *result = PyObject_CallNoArgs(work);
    dismiss();
    return result;
}

typedef struct {
    Job job;
    PyObject *function;
} PythonJob;

static void call_function(Worker *worker, Job *job, int number) {
    take_gil(worker);
    PyObject *result = PyObject_CallFunction(((PythonJob *)job)->function, "i", number);
    if (result) Py_DECREF(result);
    else fail(job->call);
}

static PyObject *run(Scheduler *scheduler, PyObject *arguments) {
    Call call = {0};
    PythonJob python = {{.perform = call_function, .call = &call, .may_block = true, .cost = INFINITY}};
    if (!PyArg_ParseTuple(arguments, "Oi", &python.function, &python.job.count)) return NULL;
    const int count = python.job.count;
    return count <= 0 || run_job(scheduler, &python.job, MIN(count, scheduler->workers)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *add(Scheduler *scheduler, PyObject *arguments) {
    int number;
    return PyArg_ParseTuple(arguments, "i", &number) && add_task(number) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *has_failed(Scheduler *scheduler, PyObject *unused) {
    return PyBool_FromLong(current_job_has_failed());
}

static PyObject *counts(Scheduler *scheduler, PyObject *unused) {
    struct Shared *shared = scheduler->shared;
    int held = 0;
    for (int k = 0; k < scheduler->workers; k++) held += !!scheduler->permits[k].holder;
    return Py_BuildValue("{sisisLsL}", "permits", held, "helpers", (int)shared->helpers, "waits",
                         (long long)shared->waits, "loans", (long long)shared->loans);
}

static PyObject *new_scheduler(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    int workers, cores;
    PyObject *pool;
    if (!PyArg_ParseTuple(arguments, "iiO", &workers, &cores, &pool)) return NULL;
    if (workers < 1 || workers > MAX_WORKERS || cores < 1)
        return PyErr_Format(PyExc_ValueError, "A Scheduler has from 1 to %d workers.", MAX_WORKERS);
    Scheduler *scheduler = (Scheduler *)type->tp_alloc(type, 0);
    if (!scheduler) return NULL;
    const int seats = SEATS_PER_WORKER * workers, groups = seats / SEATS_IN_GROUP + 1;
    scheduler->workers = workers, scheduler->cores = cores, scheduler->pool = Py_NewRef(pool);
    scheduler->memory = calloc(1, CACHE_LINE + sizeof(struct Shared) + workers * sizeof(Permit) +
                                      seats * sizeof(Seat) + groups * sizeof(SeatGroup));
    if (!scheduler->memory) return Py_DECREF(scheduler), PyErr_NoMemory();
    scheduler->shared = (struct Shared *)(((uintptr_t)scheduler->memory + CACHE_LINE - 1) & -CACHE_LINE);
    scheduler->permits = (Permit *)(scheduler->shared + 1), scheduler->seats = (Seat *)(scheduler->permits + workers);
    scheduler->groups = (SeatGroup *)(scheduler->seats + seats);
    scheduler->shared->lock = (Mutex)UNLOCKED;
    scheduler->shared->crowded_at = -CROWD_LASTS_NS;
    for (int k = 0; k < seats; k++) POKE(scheduler->seats[k].rank, EMPTY);
    return (PyObject *)scheduler;
}

static void free_scheduler(Scheduler *scheduler) {
    free(scheduler->memory);
    Py_XDECREF(scheduler->pool);
    Py_TYPE(scheduler)->tp_free(scheduler);
}

static PyMethodDef methods[] = {
    {"with_permit", (PyCFunction)with_permit, METH_O, "Call `work` once this thread has a permit."},
    {"run", (PyCFunction)run, METH_VARARGS, "run(function, count): call it with each number below that."},
    {"add", (PyCFunction)add, METH_VARARGS, "From such a call: have it called with this number too."},
    {"has_failed", (PyCFunction)has_failed, METH_NOARGS, "From such a call: whether to give up."},
    {"enlist", (PyCFunction)enlist, METH_NOARGS, "Whether another helper is needed. If so, it is counted as coming."},
    {"give_up", (PyCFunction)give_up, METH_NOARGS, "An expected helper will not come."},
    {"serve", (PyCFunction)serve, METH_NOARGS, "Help, until there has been no job for a while."},
    {"close", (PyCFunction)close_scheduler, METH_NOARGS, "Send helpers away. Returns whether all are idle."},
    {"counts", (PyCFunction)counts, METH_NOARGS, "Permits and helpers in use, and the waits and loans so far."},
    {NULL},
};

PyTypeObject SchedulerType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native._extension.Scheduler",
    .tp_doc = "Scheduler(workers, cores, pool): the permits and queues of one engine.",
    .tp_basicsize = sizeof(Scheduler),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new_scheduler,
    .tp_dealloc = (destructor)free_scheduler,
    .tp_methods = methods,
};

static PyObject *use_runtime(PyObject *module, PyObject *arguments) {
    PyObject *finder;
    if (!PyArg_ParseTuple(arguments, "Ok", &finder, &main_thread)) return NULL;
    Py_XSETREF(find_scheduler, Py_NewRef(finder));
    Py_RETURN_NONE;
}

static PyObject *reclaim(PyObject *module, PyObject *unused) {
    return reclaim_permit() ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef runtime_functions[] = {
    {"use_runtime", use_runtime, METH_VARARGS, "use_runtime(current_scheduler, main thread's identifier)"},
    {"reclaim_permit", reclaim, METH_NOARGS, "If this thread's permit was lent, wait for another."},
    {NULL},
};
