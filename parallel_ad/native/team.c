/* Shares out the tasks of running plans among threads, with the GIL released.

   A task is released when its dependency counter reaches zero. The thread that released it keeps
   the most urgent one, whose inputs are in its cache. Each run of a loop's body that is worth
   sharing is a job within a job. A caller works on its own job and those within it. Helpers work
   on any, and linger briefly after the last, since the next call usually follows at once. */
#include "plan.h"
#include "float_mode.h"
#include "platform.h"

enum { SPIN_NS = 400 * 1000, SIGNAL_CHECK_NS = 20 * 1000 * 1000, NONE = -1 };

/* What all the jobs of one call share. */
typedef struct {
    PyObject *arrays, *callback, *error[3];
    FloatMode float_mode; /* The caller's, which helpers compute under. */
    atomic_bool failed;
} Call;

struct Job {
    Job *next, *outer;
    Call *call;
    const Plan *plan;
    char **bases;
    PyObject *tag;  /* NULL for the outermost. */
    int64_t *times; /* If wanted, each task's start, end and thread. */
    int *waiting, *ready; /* The dependency counters, and a heap of task numbers. */
    int ready_count, running;
};

typedef struct {
    /* Guards `jobs`, all that changes in them, `helpers` and `dismissals`. Held for nanoseconds. */
    atomic_bool locked;
    Job *jobs;
    int helpers;
    unsigned dismissals;
    bool spins;
    char own_cache_line[64];
    /* Changes whenever a waiting thread should look again. */
    atomic_uint news;
    atomic_int sleepers;
} Board;

typedef struct {
    PyObject_HEAD
    Board board;
} Team;

/* A thread, while it works without the GIL. */
struct Worker {
    Board *board;
    PyThreadState *thread;
    bool alone, takes_signals;
    int64_t signals_checked;
};

/* Yielding now and then lets an oversubscribed core run the thread that we are waiting for. */
static void relax(unsigned turn) {
    if (turn % 128 == 127) yield_core();
    pause_core();
}

static void lock(Board *board) {
    for (unsigned turn = 0; atomic_exchange_explicit(&board->locked, true, memory_order_acquire);)
        while (atomic_load_explicit(&board->locked, memory_order_relaxed)) relax(turn++);
}

static void unlock(Board *board) { atomic_store_explicit(&board->locked, false, memory_order_release); }

static void announce(Board *board) {
    board->news++;
    if (board->sleepers) wake_sleepers(&board->news, true);
}

static void spin_for_news(Board *board, unsigned seen) {
    const int64_t deadline = now() + (board->spins ? SPIN_NS : 0);
    for (unsigned turn = 0; board->news == seen && (turn % 16 || now() < deadline); turn++) relax(turn);
}

static void wait_for_news(Board *board, unsigned seen) {
    spin_for_news(board, seen);
    if (board->news != seen) return;
    board->sleepers++;
    sleep_while(&board->news, seen, SIGNAL_CHECK_NS);
    board->sleepers--;
}

static void push(Job *job, int task) {
    int at = job->ready_count++;
    for (; at && job->ready[(at - 1) / 2] > task; at = (at - 1) / 2) job->ready[at] = job->ready[(at - 1) / 2];
    job->ready[at] = task;
}

static int claim(Job *job) {
    if (job->call->failed || !job->ready_count) return NONE;
    int task = job->ready[0], last = job->ready[--job->ready_count], at = 0;
    for (int child; (child = 2 * at + 1) < job->ready_count; at = child) {
        if (child + 1 < job->ready_count && job->ready[child + 1] < job->ready[child]) child++;
        if (job->ready[child] > last) break;
        job->ready[at] = job->ready[child];
    }
    job->ready[at] = last;
    job->running++;
    return task;
}

/* With the GIL: keeps the current exception for the caller, unless the call has one already. */
static void fail(Call *call) {
    PyObject *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    const bool first = !atomic_exchange(&call->failed, true);
    if (first) memcpy(call->error, error, sizeof error);
    for (int k = 0; !first && k < 3; k++) Py_XDECREF(error[k]);
}

void fail_natively(Worker *worker, Job *job) {
    PyEval_RestoreThread(worker->thread);
    if (!PyErr_Occurred()) PyErr_SetString(failure.type, failure.message);
    fail(job->call);
    worker->thread = PyEval_SaveThread();
}

bool may_go_on(Worker *worker, Job *job) {
    if (worker->takes_signals && now() - worker->signals_checked > SIGNAL_CHECK_NS) {
        PyEval_RestoreThread(worker->thread);
        if (PyErr_CheckSignals() < 0) fail(job->call);
        worker->thread = PyEval_SaveThread();
        worker->signals_checked = now();
    }
    return !job->call->failed;
}

/* The memory of a nested job as arrays of bytes, each of which keeps the call's own arrays alive. */
static PyObject *arrays_of(const Job *job) {
    PyObject *arrays = PyTuple_New(job->plan->base_count - 1);
    for (Py_ssize_t k = 1; arrays && k < job->plan->base_count; k++) {
        npy_intp bytes = job->plan->base_bytes[k];
        PyObject *array = PyArray_SimpleNewFromData(1, &bytes, NPY_UINT8, job->bases[k]);
        PyTuple_SET_ITEM(arrays, k - 1, array);
        if (!array || PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(job->call->arrays)) < 0)
            Py_CLEAR(arrays);
    }
    return arrays;
}

static void call_python(Worker *worker, Job *job, long long number) {
    PyEval_RestoreThread(worker->thread);
    PyObject *callback = job->call->callback,
             *result = job->tag ? PyObject_CallFunction(callback, "LON", number, job->tag, arrays_of(job))
                                : PyObject_CallFunction(callback, "L", number);
    if (result) Py_DECREF(result);
    else fail(job->call);
    worker->thread = PyEval_SaveThread();
}

static void perform(Worker *worker, Job *job, int number) {
    const Plan *plan = job->plan;
    const Task *task = &plan->tasks[number];
    if (job->times) job->times[3 * number] = now();
    if (plan->controls && plan->controls[number].owner)
        run_control(worker, job, &plan->controls[number], job->bases);
    else if (task->python_call >= 0) call_python(worker, job, task->python_call);
    else if (!run_native_task(plan, task, job->bases, worker->thread, worker, job))
        fail_natively(worker, job);
    if (!job->times) return;
    job->times[3 * number + 1] = now();
    job->times[3 * number + 2] = (int64_t)PyThread_get_thread_ident();
}

/* Reports a task done, and claims the next of the same job unless we were dismissed since `term`.
   After NONE, the job may be gone. */
static int finish(Board *board, Job *job, int number, const unsigned *term) {
    const Task *task = &job->plan->tasks[number];
    int next = NONE;
    lock(board);
    const bool go_on = !job->call->failed && (!term || *term == board->dismissals);
    const int was_ready = job->ready_count;
    for (int64_t edge = task->successors_start; edge < task->successors_end; edge++) {
        int successor = (int)job->plan->successors[edge];
        if (--job->waiting[successor]) continue;
        if (next == NONE && go_on) next = successor;
        else push(job, successor);
    }
    if (next == NONE) job->running--, next = go_on ? claim(job) : NONE;
    const bool news = job->ready_count > was_ready || !job->running;
    unlock(board);
    if (news) announce(board);
    return next;
}

static bool is_within(const Job *job, const Job *outer) {
    while (job && job != outer) job = job->outer;
    return job;
}

/* Shares out a job's tasks, and returns when none of them runs any more. */
static void lead(Worker *worker, Job *job) {
    Board *board = worker->board;
    const int count = (int)job->plan->task_count;
    int *counters = malloc((2 * (size_t)count + 1) * sizeof(int));
    if (!counters) {
        in_runner = true, report_no_memory(), in_runner = false;
        return fail_natively(worker, job);
    }
    job->waiting = memcpy(counters, job->plan->predecessors, count * sizeof(int));
    job->ready = counters + count;
    for (int task = 0; task < count; task++)
        if (!job->waiting[task]) push(job, task);
    lock(board);
    job->next = board->jobs, board->jobs = job;
    int task = claim(job);
    unlock(board);
    announce(board);
    for (Job *current = job;; may_go_on(worker, job)) {
        if (task != NONE) {
            perform(worker, current, task);
            task = finish(board, current, task, NULL);
            continue;
        }
        const unsigned seen = board->news;
        lock(board);
        const bool over = (task = claim(current = job)) == NONE && !job->running;
        for (Job **link = &board->jobs; task == NONE && *link; link = &(*link)->next) {
            if (over && *link == job) {
                *link = job->next;
                break;
            }
            if (!over && is_within(current = *link, job)) task = claim(current);
        }
        unlock(board);
        if (over) break;
        if (task == NONE) wait_for_news(board, seen);
    }
    free(counters);
}

bool run_part(Worker *worker, Job *outer, const Part *part, char **bases) {
    Job job = {.outer = outer, .call = outer->call, .plan = part->plan, .bases = bases, .tag = part->tag};
    if (part->parallel && !worker->alone) lead(worker, &job);
    else
        for (int task = 0; task < part->plan->task_count; task++) {
            if (task && !(task % 8 ? !job.call->failed : may_go_on(worker, &job))) break;
            perform(worker, &job, task);
        }
    return !job.call->failed;
}

PyObject *run_plan(Plan *plan, PyObject *arrays, char **bases, PyObject *team, PyObject *callback,
                   bool signals, int64_t *times) {
    Call call = {.arrays = arrays, .callback = callback, .float_mode = float_mode()};
    Job job = {.call = &call, .plan = plan, .bases = bases, .times = times};
    Board own = {0};
    Worker worker = {.board = team == Py_None ? &own : &((Team *)team)->board, .alone = team == Py_None,
                     .takes_signals = signals, .signals_checked = signals ? now() : 0};
    worker.thread = PyEval_SaveThread();
    lead(&worker, &job);
    PyEval_RestoreThread(worker.thread);
    if (!call.failed) Py_RETURN_NONE;
    PyErr_Restore(call.error[0], call.error[1], call.error[2]);
    return NULL;
}

static void help(Worker *worker) {
    Board *board = worker->board;
    const FloatMode own_mode = float_mode();
    lock(board);
    board->helpers++;
    const unsigned term = board->dismissals;
    for (bool lingered = false; term == board->dismissals; lock(board)) {
        const unsigned seen = board->news;
        Job *job = board->jobs;
        int task = NONE;
        while (job && (task = claim(job)) == NONE) job = job->next;
        const bool any_job = board->jobs;
        if (!any_job && lingered) break;
        unlock(board);
        if (!job) (any_job ? wait_for_news : spin_for_news)(board, seen);
        else set_float_mode(job->call->float_mode);
        for (; task != NONE; task = finish(board, job, task, &term)) perform(worker, job, task);
        lingered = !any_job && board->news == seen;
    }
    board->helpers--;
    unlock(board);
    set_float_mode(own_mode);
}

static PyObject *serve(Team *team, PyObject *unused) {
    Worker worker = {.board = &team->board, .thread = PyEval_SaveThread()};
    help(&worker);
    PyEval_RestoreThread(worker.thread);
    Py_RETURN_NONE;
}

static PyObject *dismiss(Team *team, PyObject *unused) {
    lock(&team->board);
    team->board.dismissals++;
    unlock(&team->board);
    announce(&team->board);
    Py_RETURN_NONE;
}

static PyObject *helpers(Team *team, PyObject *unused) {
    team->board.news++; /* Whoever asks is about to bring work, so lingering starts again. */
    lock(&team->board);
    int count = team->board.helpers;
    unlock(&team->board);
    return PyLong_FromLong(count);
}

static PyObject *new_team(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    int spins;
    Team *team = PyArg_ParseTuple(arguments, "p", &spins) ? (Team *)type->tp_alloc(type, 0) : NULL;
    if (team) team->board.spins = spins;
    return (PyObject *)team;
}

static PyMethodDef team_methods[] = {
    {"serve", (PyCFunction)serve, METH_NOARGS, "Work on running plans until there are none."},
    {"dismiss", (PyCFunction)dismiss, METH_NOARGS, "Make every `serve` return after its current task."},
    {"helpers", (PyCFunction)helpers, METH_NOARGS, "How many threads are in `serve`."},
    {NULL},
};

PyTypeObject TeamType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native._extension.Team",
    .tp_doc = "Team(spins): where the threads of one engine meet.",
    .tp_basicsize = sizeof(Team),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new_team,
    .tp_methods = team_methods,
};
