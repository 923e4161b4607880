/* The Team as Python sees it: how helpers come and go, and jobs whose tasks are Python calls. */
#include "queue.h"

static PyObject *find_team;

Team *current_team(void) {
    PyObject *team = find_team ? PyObject_CallNoArgs(find_team) : NULL;
    if (team && PyObject_TypeCheck(team, &TeamType)) return (Team *)team;
    Py_XDECREF(team);
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_TypeError, "There is no native Team.");
    return NULL;
}

static bool lacks_helpers(const Team *team) {
    struct Shared *shared = team->shared;
    const int threads = shared->blocking_jobs || exploring() ? team->workers : MIN(team->workers, team->cores);
    return !shared->closed && shared->helpers < MIN(shared->demand, threads - 1);
}

bool summon_helpers(Team *team) {
    if (!lacks_helpers(team)) return true;
    PyObject *result = PyObject_CallOneArg(team->summon, (PyObject *)team);
    Py_XDECREF(result);
    return result;
}

/* A job raises `demand` and then counts the helpers, so one of us sees the other. */
bool may_leave(Team *team, bool in_any_case) {
    struct Shared *shared = team->shared;
    switch_point("would go back to the pool");
    lock_mutex(&shared->lock);
    shared->helpers--;
    const bool leaves = in_any_case || !shared->demand;
    if (!leaves) shared->helpers++;
    unlock_mutex(&shared->lock);
    return leaves;
}

static PyObject *enlist(Team *team, PyObject *unused) {
    lock_mutex(&team->shared->lock);
    const bool needed = lacks_helpers(team);
    team->shared->helpers += needed;
    team->shared->expected += needed;
    unlock_mutex(&team->shared->lock);
    return PyBool_FromLong(needed);
}

/* A submit that raised may still run, so an arrival may not be expected. */
static bool settle_arrival(struct Shared *shared, bool came) {
    lock_mutex(&shared->lock);
    const bool expected = shared->expected > 0;
    if (expected) shared->expected--, shared->helpers -= !came;
    unlock_mutex(&shared->lock);
    return expected;
}

static PyObject *give_up(Team *team, PyObject *unused) {
    settle_arrival(team->shared, false);
    Py_RETURN_NONE;
}

static PyObject *serve(Team *team, PyObject *unused) {
    if (settle_arrival(team->shared, true)) help(team);
    Py_RETURN_NONE;
}

static PyObject *close_team(Team *team, PyObject *unused) {
    team->shared->closed = true;
    wake_all_helpers(team);
    return PyBool_FromLong(!team->shared->demand && !is_admitted());
}

static PyObject *with_permit(Team *team, PyObject *work) {
    if (is_admitted()) return PyObject_CallNoArgs(work);
    if (!admit(team, WAITING)) return NULL;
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

static PyObject *run(Team *team, PyObject *arguments) {
    Call call = {0};
    PythonJob python = {{.perform = call_function, .call = &call, .may_block = true, .cost = INFINITY}};
    if (!PyArg_ParseTuple(arguments, "Oi", &python.function, &python.job.count)) return NULL;
    const int count = python.job.count;
    return count <= 0 || run_job(team, &python.job, MIN(count, team->workers)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *add(Team *team, PyObject *arguments) {
    int number;
    return PyArg_ParseTuple(arguments, "i", &number) && add_task(number) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *has_failed(Team *team, PyObject *unused) {
    return PyBool_FromLong(current_job_has_failed());
}

static PyObject *counts(Team *team, PyObject *unused) {
    struct Shared *shared = team->shared;
    return Py_BuildValue("{sisisLsLsL}", "permits", team->workers - shared->free, "helpers",
                         (int)shared->helpers, "waits", (long long)shared->waits, "wake_ups",
                         (long long)shared->wake_ups, "loans", (long long)shared->loans);
}

static PyObject *new_team(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    int workers, cores;
    PyObject *summon;
    if (!PyArg_ParseTuple(arguments, "iiO", &workers, &cores, &summon)) return NULL;
    if (workers < 1 || workers > MAX_WORKERS || cores < 1)
        return PyErr_Format(PyExc_ValueError, "A Team has from 1 to %d workers.", MAX_WORKERS);
    Team *team = (Team *)type->tp_alloc(type, 0);
    if (!team) return NULL;
    const int seats = SEATS_PER_WORKER * workers;
    team->workers = workers, team->cores = cores, team->summon = Py_NewRef(summon);
    team->memory = calloc(1, CACHE_LINE + sizeof(struct Shared) + workers * sizeof(Permit) + seats * sizeof(Seat));
    if (!team->memory) return Py_DECREF(team), PyErr_NoMemory();
    team->shared = (struct Shared *)(((uintptr_t)team->memory + CACHE_LINE - 1) & -CACHE_LINE);
    team->permits = (Permit *)(team->shared + 1), team->seats = (Seat *)(team->permits + workers);
    team->shared->lock = (Mutex)UNLOCKED, team->shared->free = workers;
    team->shared->crowded_at = -CROWD_LASTS_NS;
    for (int k = 0; k < seats; k++) POKE(team->seats[k].rank, EMPTY);
    return (PyObject *)team;
}

static void free_team(Team *team) {
    free(team->memory);
    Py_XDECREF(team->summon);
    Py_TYPE(team)->tp_free(team);
}

static PyMethodDef methods[] = {
    {"with_permit", (PyCFunction)with_permit, METH_O, "Call `work` once this thread has a permit."},
    {"run", (PyCFunction)run, METH_VARARGS, "run(function, count): call it with each number below that."},
    {"add", (PyCFunction)add, METH_VARARGS, "From such a call: have it called with this number too."},
    {"has_failed", (PyCFunction)has_failed, METH_NOARGS, "From such a call: whether to give up."},
    {"enlist", (PyCFunction)enlist, METH_NOARGS, "Whether a helper is lacking. One is then expected."},
    {"give_up", (PyCFunction)give_up, METH_NOARGS, "An expected helper will not come."},
    {"serve", (PyCFunction)serve, METH_NOARGS, "Help, until there has been no job for a while."},
    {"close", (PyCFunction)close_team, METH_NOARGS, "Send helpers away. Returns whether all are idle."},
    {"counts", (PyCFunction)counts, METH_NOARGS, "What is in use now, and what has happened so far."},
    {NULL},
};

PyTypeObject TeamType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native._extension.Team",
    .tp_doc = "Team(workers, cores, summon): the permits and queues of one engine.",
    .tp_basicsize = sizeof(Team),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new_team,
    .tp_dealloc = (destructor)free_team,
    .tp_methods = methods,
};

static PyObject *use_runtime(PyObject *module, PyObject *arguments) {
    PyObject *finder;
    if (!PyArg_ParseTuple(arguments, "Ok", &finder, &main_thread)) return NULL;
    Py_XSETREF(find_team, Py_NewRef(finder));
    Py_RETURN_NONE;
}

static PyObject *reclaim(PyObject *module, PyObject *unused) {
    return reclaim_permit() ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef runtime_functions[] = {
    {"use_runtime", use_runtime, METH_VARARGS, "use_runtime(current_team, main thread's identifier)"},
    {"reclaim_permit", reclaim, METH_NOARGS, "If this thread's permit was lent, wait for another."},
    {NULL},
};
