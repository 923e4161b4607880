/* The scheduler of native and Python tasks. runtime/scheduler.py does its job without C.

   semaphore.c    the permits that bound how many threads compute
   queue.h        each worker's ready tasks, the most urgent first
   scheduler.c    dependency counters, stealing, sleeping and waking
   pieces.c       how a kernel shares one call among the workers
   log.c          when each task ran, for the profiler
   helpers.c      the Scheduler as Python sees it, and jobs whose tasks are Python calls
   runner/runs.c  jobs whose tasks are those of a Plan

   An atomic is sequentially consistent unless the code says otherwise. A thread announces that it
   will sleep and then looks for work, while another adds work and then looks for sleepers. So at
   least one sees the other.

   No word is written by all workers for each task. Each has its own queue, permit and bell, and an
   idle one watches only its bell. The bits that say who is idle are shared by eight. */
#pragma once
#include "explorer.h"
#include "../float_mode.h"
#include "../runner/plan.h"

enum { MAX_WORKERS = 1024, SEATS_PER_WORKER = 3, SEATS_IN_GROUP = 8, CACHE_LINE = 64 };
enum {
    /* Work this short keeps the GIL and takes no permit: handing either over would cost more. */
    BRIEF_NS = 60 * 1000,
    /* While several threads are calling, shorter jobs get no helpers: the callers fill the cores. */
    CROWDED_JOB_NS = 500 * 1000,
    CROWD_LASTS_NS = 20 * 1000 * 1000,
    SIGNAL_CHECK_NS = 20 * 1000 * 1000,
};
#define OWN_LINE _Alignas(CACHE_LINE)
#define PEEK(atomic) atomic_load_explicit(&(atomic), memory_order_relaxed)
#define POKE(atomic, value) atomic_store_explicit(&(atomic), value, memory_order_relaxed)

/* A task of a running job, with its dependency counter and its place in a queue. */
typedef struct Entry {
    Job *job;
    struct Entry *left, *right;
    int64_t rank; /* Lower is more urgent: an inner job first, then by the task's number. */
    atomic_int waiting;
} Entry;

/* One thread's queue of ready tasks. Seats outlive jobs, so a thief may always look at one. */
typedef struct {
    OWN_LINE atomic_bool locked; /* Guards `top`. Held for nanoseconds. */
    Entry *top;
    /* The top's rank, job and outermost job, for thieves to compare without the lock. */
    _Atomic int64_t rank;
    _Atomic(Job *) job, family;
    OWN_LINE atomic_bool taken;
    atomic_uint bell;
    atomic_int source;      /* The seat with the tasks that the bell last rang for. */
    _Atomic(Job *) awaited; /* Set while the leader of that job waits here. */
} Seat;

typedef struct {
    OWN_LINE atomic_uint idle; /* A bit for each seat whose helper waits for its bell. */
} SeatGroup;

typedef struct {
    OWN_LINE _Atomic ThreadClock holder; /* 0 if it is free. */
} Permit;

typedef struct Waiter Waiter;
typedef struct {
    PyObject_HEAD
    PyObject *pool; /* The WorkerPool, whose `summon` sends helpers. */
    int workers, cores;
    struct Shared {
        OWN_LINE _Atomic ThreadClock caller; /* The latest to ask for a permit, and when that last changed. */
        _Atomic int64_t crowded_at;
        OWN_LINE atomic_int demand;        /* The helpers that all jobs have asked for. */
        atomic_int callers, blocking_jobs; /* Those who lead a job, and the jobs that call Python. */
        OWN_LINE atomic_int waiting;       /* Callers in the queue for a permit. */
        atomic_int seats_used, helpers;    /* Helpers that have yet to arrive count too. */
        atomic_bool closed;
        /* Guards the queue of callers, `expected`, and changes to `helpers`. */
        OWN_LINE Mutex lock;
        Waiter *first;
        int expected;
        atomic_llong waits, loans;
    } *shared;
    Permit *permits;
    Seat *seats;
    SeatGroup *groups;
    void *memory;
} Scheduler;

/* log.c. Rows that profiling/recorder.py reads: for each job one of its own, and then one for each task. */
typedef struct {
    int64_t subject, start, end, thread; /* The first is the address of a Plan, or of a name in `subjects`. */
    int64_t tasks; /* In a job's row, their count, which is negative if they may not overlap. Else 0. */
    int64_t bytes;
} LogRow;
typedef struct {
    LogRow *rows;
    int64_t capacity;
    _Atomic int64_t used;
    int cut_for;        /* If not 0, the caller works alone, but kernels make pieces for so many workers. */
    PyObject *subjects; /* A list with the Plan or the name of each outermost job. */
} Log;
extern _Thread_local Log *own_log;
/* Sets the job's `rows`, which are NULL if there is no room. */
void log_job(Log *log, Job *job, const void *subject, bool overlaps);
/* The same with the GIL, unless its tasks are Python calls. False on an exception. */
bool log_outermost_job(Log *log, Job *job, bool overlaps);

/* What a job shares with the runs of loop bodies within it. */
typedef struct {
    PyObject *error[3];
    FloatMode float_mode; /* The caller's, which helpers compute under. */
    Log *log;             /* The caller's, or NULL. */
    atomic_bool failed;
    bool shielded; /* It cannot fail, and Ctrl-C waits for its end. */
} Call;

struct Job {
    void (*perform)(Worker *worker, Job *job, int number);
    Call *call;
    int count;
    const Plan *edges; /* NULL if the tasks are independent. */
    bool may_block;    /* It calls Python, so more threads than cores may be of use. */
    double cost;       /* Roughly, in nanoseconds. */
    void (*prelude)(void *), *prelude_argument; /* As in a Request. */
    const char *name; /* For the profiler, with the bytes that it moves, if no Plan tells. */
    int64_t bytes;
    /* The rest is the scheduler's. */
    LogRow *rows;
    Job *outer, *family;
    int depth;
    Seat *leader;
    Entry *entries;
    atomic_int demand;
    OWN_LINE atomic_int unfinished;
};

/* A thread, inside the scheduler. It takes and drops the GIL only when it must. */
struct Worker {
    Scheduler *scheduler; /* NULL if it works alone. */
    Seat *seat;
    Job *job; /* The job of the task that it is running. */
    Call *call;
    int breadth; /* About how many tasks can run beside that one, itself included. 0 if it must stay whole. */
    PyThreadState *thread;
    bool has_gil, keeps_gil, is_helper, takes_signals;
    int64_t signals_checked;
    unsigned victim;
};

static inline void take_gil(Worker *worker) {
    if (!worker->has_gil) PyEval_RestoreThread(worker->thread), worker->has_gil = true;
}

static inline void drop_gil(Worker *worker) {
    if (worker->has_gil && !worker->keeps_gil) PyEval_SaveThread(), worker->has_gil = false;
}

/* semaphore.c. A thread is `admitted` from `admit` to `dismiss`, which do not nest. */
typedef enum { WAITING, IF_FREE, AS_HELPER } Admission;
bool is_admitted(void);
bool has_permit(void);
/* WAITING needs the GIL, and returns false on an exception. IF_FREE admits with or without one. */
bool admit(Scheduler *scheduler, Admission admission);
void dismiss(void);
bool permit_was_lent(void);
bool reclaim_permit(void); /* With the GIL. */
bool is_crowded(const Scheduler *scheduler);
/* Whether at least so many permits are free. The search begins at the one that this seat prefers. */
bool has_free_permits(const Scheduler *scheduler, int count, int seat);
void prefer_permit(int seat);

/* scheduler.c. These two need the GIL, and return false on an exception. */
extern unsigned long main_thread;
extern _Thread_local Worker *current_worker;
/* Runs a job to its end, with up to `width` threads of the scheduler, which may be NULL. */
bool run_job(Scheduler *scheduler, Job *job, int width);
/* From a task: adds one to its job. */
bool add_task(int number);
bool current_job_has_failed(void);
/* Runs a job from within a task: with any workers at hand if its tasks may `overlap`. */
void run_within(Worker *worker, Job *job, bool overlaps);
void help(Scheduler *scheduler);
void offer_permit(Scheduler *scheduler);
void wake_all_helpers(Scheduler *scheduler);
/* Keeps the current exception for the caller, unless the call has one already. With the GIL. */
void fail(Call *call);

/* helpers.c */
bool summon_helpers(Scheduler *scheduler);
bool may_leave(Scheduler *scheduler, bool in_any_case);
/* Runs independent tasks with the calling thread's engine, or alone if they are brief. As `run_job`. */
bool run_flat_job(Job *job);
/* The scheduler of the calling thread's engine, as a new reference. */
Scheduler *current_scheduler(void);
