/* Shares out the tasks of running jobs.

   A task is released when its dependency counter reaches zero. The thread that released it keeps
   the most urgent one, whose inputs are in its cache, and queues the others at its own seat. A
   thread with nothing left steals half of another's queue. A job's leader, the thread that began
   it, works on that job and those within it, and can finish it alone. Helpers work on any. */
#include "queue.h"

enum {
    SPIN_NS = 400 * 1000, /* Before sleeping, since the next task usually follows at once. */
    LINGER_NS = 50 * 1000 * 1000, /* A helper that has slept this long goes back to the pool. */
    WAKE_AT_ONCE = 2,             /* Woken helpers wake more, which spreads the system calls. */
    SHORT_TASK_NS = 1000,         /* Too short to be worth reading the clock or another queue. */
};

unsigned long main_thread;
static _Thread_local Worker *current;

void fail(Call *call) {
    PyObject *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    const bool first = !atomic_exchange(&call->failed, true);
    if (first) memcpy(call->error, error, sizeof error);
    for (int k = 0; !first && k < 3; k++) Py_XDECREF(error[k]);
}

bool may_go_on(Worker *worker, Job *job) {
    if (worker->takes_signals && now() - worker->signals_checked > SIGNAL_CHECK_NS) {
        const bool had_gil = worker->has_gil;
        take_gil(worker);
        current = NULL; /* What a handler computes is part of no job. */
        if (PyErr_CheckSignals() < 0) fail(job->call);
        current = worker, worker->signals_checked = now();
        if (!had_gil) drop_gil(worker);
    }
    return !PEEK(job->call->failed);
}

static bool has_long_tasks(const Job *job) { return job->cost > (double)SHORT_TASK_NS * job->count; }

static bool may_begin(Worker *worker, Job *job, int number) {
    return has_long_tasks(job) || !(number % 16) ? may_go_on(worker, job) : !PEEK(job->call->failed);
}

/* Waking */

/* How many more threads could be of use. */
static int room(const Scheduler *scheduler, bool may_block) {
    const int free = scheduler->shared->waiting ? 0 : scheduler->shared->free;
    return may_block ? free : free - MAX(scheduler->workers - scheduler->cores, 0);
}

static bool wake_helper(Scheduler *scheduler) {
    struct Shared *shared = scheduler->shared;
    for (int word = 0; word * 64 < shared->seats_used; word++)
        for (uint64_t bits; (bits = shared->sleeping[word]);) {
            const uint64_t lowest = bits & -bits;
            if (!(atomic_fetch_and(&shared->sleeping[word], ~lowest) & lowest)) continue;
            shared->searching++;
            shared->wake_ups++;
            switch_point("chose a helper to wake");
            ring(&scheduler->seats[word * 64 + __builtin_ctzll(lowest)].bell);
            return true;
        }
    return false;
}

void wake_all_helpers(Scheduler *scheduler) {
    while (wake_helper(scheduler)) {}
}

static void wake_helpers(Scheduler *scheduler, int tasks, bool may_block) {
    const int wanted = MIN(tasks, room(scheduler, may_block)) - scheduler->shared->searching;
    for (int woken = 0; woken < MIN(wanted, WAKE_AT_ONCE) && wake_helper(scheduler);) woken++;
}

/* Only compares `job`, which may have ended. */
static bool wake_leader(Seat *seat, Job *job) {
    if (seat->awaited != job || !atomic_compare_exchange_strong(&seat->awaited, &job, NULL))
        return false;
    return ring(&seat->bell), true;
}

/* Queues tasks, and wakes threads to take them: first the leaders, who have permits already. */
static void share(Worker *worker, Job *job, Entry *heap, int tasks) {
    switch_point("is about to queue tasks");
    push(worker->seat, heap);
    if (!worker->scheduler) return;
    switch_point("has queued tasks");
    for (Job *around = job; around && tasks; around = around->outer)
        tasks -= wake_leader(around->leader, around);
    if (tasks) wake_helpers(worker->scheduler, tasks, job->may_block);
}

static bool has_tasks(Scheduler *scheduler) {
    for (int k = 0, used = scheduler->shared->seats_used; k < used; k++)
        if (may_hold(&scheduler->seats[k], NULL)) return true;
    return false;
}

void offer_permit(Scheduler *scheduler) {
    if (scheduler->shared->demand && has_tasks(scheduler))
        wake_helpers(scheduler, scheduler->workers, scheduler->shared->blocking_jobs);
}

/* Working */

static Seat *next_victim(Worker *worker, int used) {
    if (++worker->victim >= (unsigned)used) worker->victim = 0;
    return &worker->scheduler->seats[worker->victim];
}

static Entry *steal(Worker *worker, const Job *within) {
    const int used = worker->scheduler ? worker->scheduler->shared->seats_used : 0;
    for (int k = 0; k < used; k++) {
        Seat *victim = next_victim(worker, used);
        if (victim == worker->seat || !may_hold(victim, within)) continue;
        switch_point("is about to steal");
        Entry *half, *entry = pop(victim, within, &half);
        if (!entry) continue;
        /* These were in no queue for a moment, so a thread may have gone to sleep without them. */
        if (half) share(worker, entry->job, half, MAX_WORKERS);
        return entry;
    }
    return NULL;
}

/* Our most urgent task, or that of one other seat if it is more so. With two workers that is the
   order of a single queue, and with many it stays near it. */
static Entry *next_task(Worker *worker, const Job *within, const Job *latest) {
    Seat *own = worker->seat;
    if (!may_hold(own, within)) return NULL;
    switch_point("is about to take its next task");
    if (worker->scheduler && latest && latest->edges && PEEK(own->job) == latest && has_long_tasks(latest)) {
        const int used = worker->scheduler->shared->seats_used;
        Seat *other = next_victim(worker, used);
        if (other == own) other = next_victim(worker, used);
        if (PEEK(other->job) == latest && PEEK(other->rank) < PEEK(own->rank)) {
            Entry *entry = pop(other, latest, NULL);
            if (entry) return entry;
        }
    }
    return pop(own, within, NULL);
}

/* Counts down a finished task's successors, and queues the ready ones. With `go_on`, returns the first. */
static Entry *release_successors(Worker *worker, Job *job, int number, bool go_on) {
    if (!job->edges) return NULL;
    const Task *task = &job->edges->tasks[number];
    Entry *kept = NULL, *others = NULL;
    int count = 0;
    for (int64_t edge = task->successors_start; edge < task->successors_end; edge++) {
        Entry *successor = &job->entries[job->edges->successors[edge]];
        switch_point("is about to count down");
        /* Whoever reads 1 is the last, and need not write. */
        if (successor->waiting != 1 && --successor->waiting) continue;
        if (go_on && !kept) kept = successor;
        else others = merged(others, successor), count++;
    }
    if (others) share(worker, job, others, count);
    return kept;
}

static bool must_stop(const Worker *worker) {
    if (!worker->is_helper) return false;
    struct Shared *shared = worker->scheduler->shared;
    return PEEK(shared->waiting) || PEEK(shared->closed) || permit_was_lent();
}

/* After a failure, the tasks that remain are only counted off. */
static void perform(Worker *worker, Job *job, int number) {
    if (!worker->is_helper && !job->call->shielded && permit_was_lent()) {
        take_gil(worker);
        if (!reclaim_permit()) fail(job->call);
    }
    switch_point("is about to run a task");
    if (may_begin(worker, job, number)) job->perform(worker, job, number);
    switch_point("has run a task");
}

/* Runs this task, and then whatever our own queue holds within that job. */
static void work(Worker *worker, Entry *entry, const Job *within) {
    Job *const around = worker->job;
    while (entry) {
        /* The job cannot end, and so stays in memory, until we have reported these. */
        Job *job = worker->job = entry->job;
        int done = 0;
        set_float_mode(job->call->float_mode);
        for (; entry && entry->job == job; done++) {
            const int number = number_of(entry);
            if (number >= job->count) free(entry);
            perform(worker, job, number);
            const bool go_on = !must_stop(worker);
            entry = release_successors(worker, job, number, go_on);
            if (!entry && go_on) entry = next_task(worker, within, job);
        }
        Seat *leader = job->leader;
        if (atomic_fetch_sub(&job->unfinished, done) != done) continue;
        switch_point("has finished a job");
        wake_leader(leader, job);
    }
    worker->job = around;
}

static bool keeps_spinning(const Scheduler *scheduler, int64_t since, unsigned turn) {
    if (exploring()) return false;
    if (turn % 16) return true;
    const int awake = scheduler->workers - PEEK(scheduler->shared->free) + PEEK(scheduler->shared->searching);
    return now() - since < SPIN_NS && (awake <= scheduler->cores || scheduler->workers <= scheduler->cores);
}

/* Leading */

/* A task within the job, or NULL once the job has ended. */
static Entry *await_task(Worker *worker, Job *job) {
    Seat *seat = worker->seat;
    Entry *entry = NULL;
    int64_t since = 0;
    for (unsigned turn = 0; job->unfinished && !(entry = steal(worker, job));) {
        drop_gil(worker);
        if (!since) since = now();
        if (keeps_spinning(worker->scheduler, since, turn)) {
            relax(turn++);
            continue;
        }
        const unsigned seen = seat->bell;
        switch_point("found no task of its job");
        seat->awaited = job;
        if (job->unfinished && !(entry = steal(worker, job)))
            doze(&seat->bell, seen, SIGNAL_CHECK_NS, false, "waits for its job");
        seat->awaited = NULL;
        if (entry) break;
        may_go_on(worker, job);
    }
    return entry;
}

/* Makes the entries. Returns the first that is ready, and the others as a heap. */
static Entry *first_tasks(Job *job, Entry **others, int *count) {
    Entry *first = NULL, *parent = NULL;
    *others = NULL, *count = 0;
    for (int number = 0; number < job->count; number++) {
        Entry *entry = &job->entries[number];
        const int waiting = job->edges ? job->edges->predecessors[number] : 0;
        entry->job = job, entry->rank = rank_of(job, number), entry->left = entry->right = NULL;
        POKE(entry->waiting, waiting);
        if (waiting) continue;
        if (!first) first = entry;
        else if (++*count == 1) *others = parent = entry;
        else if (!parent->left) parent->left = entry;
        else { /* The tree fills level by level, so each child holds about half. */
            parent->right = entry;
            while (PEEK((++parent)->waiting)) {}
        }
    }
    return first;
}

void run_in_order(Worker *worker, Job *job) {
    for (int number = 0; number < job->count; number++) {
        if (number && !may_begin(worker, job, number)) return;
        job->perform(worker, job, number);
    }
}

void lead(Worker *worker, Job *job) {
    Entry few[32], *others;
    job->entries = job->count <= 32 ? few : malloc(job->count * sizeof(Entry));
    if (!job->entries) return take_gil(worker), PyErr_NoMemory(), fail(job->call);
    Job *outer = job->outer = worker->job;
    job->family = outer ? outer->family : job, job->depth = outer ? outer->depth + 1 : 0;
    job->leader = worker->seat;
    POKE(job->unfinished, job->count);
    int count;
    Entry *entry = first_tasks(job, &others, &count);
    if (others) share(worker, job, others, count);
    /* A helper that leads must see its job through, even if it is wanted elsewhere. */
    const bool is_helper = worker->is_helper;
    worker->is_helper = false;
    for (; entry; entry = await_task(worker, job)) work(worker, entry, job);
    worker->is_helper = is_helper;
    set_float_mode(job->call->float_mode);
    if (job->entries != few) free(job->entries);
}

static Seat *take_seat(Scheduler *scheduler) {
    struct Shared *shared = scheduler->shared;
    for (int k = 0; k < SEATS_PER_WORKER * scheduler->workers; k++) {
        if (PEEK(scheduler->seats[k].taken) || atomic_exchange(&scheduler->seats[k].taken, true)) continue;
        for (int used = shared->seats_used; used <= k;)
            if (atomic_compare_exchange_weak(&shared->seats_used, &used, k + 1)) break;
        return &scheduler->seats[k];
    }
    return NULL;
}

static bool ask_for_help(Scheduler *scheduler, Job *job, int helpers) {
    job->demand += helpers;
    scheduler->shared->demand += helpers;
    switch_point("has asked for help");
    return summon_helpers(scheduler);
}

static void lead_scheduler(Worker *worker, Job *job, int width) {
    Scheduler *scheduler = worker->scheduler;
    if (job->may_block) scheduler->shared->blocking_jobs++;
    if (ask_for_help(scheduler, job, width - 1)) lead(worker, job);
    else fail(job->call);
    scheduler->shared->demand -= job->demand;
    if (job->may_block) scheduler->shared->blocking_jobs--;
}

bool run_job(Scheduler *scheduler, Job *job, int width) {
    Call *call = job->call;
    Worker *const outer = current;
    const bool brief = !job->may_block && job->cost < BRIEF_NS && width <= 1;
    Worker worker = {.thread = PyThreadState_Get(), .has_gil = true, .keeps_gil = brief};
    worker.takes_signals = !brief && !call->shielded && PyThread_get_thread_ident() == main_thread;
    if (worker.takes_signals) worker.signals_checked = now();
    call->float_mode = float_mode();

    if (job->prelude) drop_gil(&worker), job->prelude(job->prelude_argument);
    const bool admits = scheduler && !brief && !is_admitted();
    if (admits) admit(scheduler, IF_FREE);
    if (scheduler && !job->may_block) width = MIN(width, exploring() ? scheduler->workers : scheduler->cores);
    const bool wants_help = scheduler && !brief && scheduler->workers > 1 && (width > 1 || job->may_block);
    const bool nested = outer && outer->scheduler == scheduler && outer->job;
    if (wants_help && has_permit() && !scheduler->shared->closed &&
        !(job->cost < CROWDED_JOB_NS && is_crowded(scheduler)))
        worker.seat = nested ? outer->seat : take_seat(scheduler);

    current = &worker;
    if (worker.seat) {
        take_gil(&worker); /* A prelude has dropped it, and helpers may have to be summoned. */
        worker.scheduler = scheduler, worker.job = nested ? outer->job : NULL;
        lead_scheduler(&worker, job, width);
        if (!nested) atomic_store_explicit(&worker.seat->taken, false, memory_order_release);
    } else if (job->may_block && !job->edges) { /* Its tasks may add more. */
        Seat unseen = {.rank = EMPTY};
        worker.seat = &unseen;
        lead(&worker, job);
    } else
        run_in_order(&worker, job);
    current = outer;
    if (admits) dismiss();
    take_gil(&worker);
    if (call->failed) PyErr_Restore(call->error[0], call->error[1], call->error[2]);
    return !call->failed;
}

bool add_task(int number) {
    Worker *worker = current;
    Job *job = worker ? worker->job : NULL;
    if (!job || job->edges || number < job->count)
        return PyErr_SetString(PyExc_ValueError, "Only a task can add to its job."), false;
    Scheduler *scheduler = worker->scheduler;
    if (scheduler && job->demand < MIN(job->unfinished, scheduler->workers) && !ask_for_help(scheduler, job, 1))
        return false;
    Entry *entry = calloc(1, sizeof *entry);
    if (!entry) return PyErr_NoMemory(), false;
    entry->job = job, entry->rank = rank_of(job, number);
    job->unfinished++;
    share(worker, job, entry, 1);
    return true;
}

bool current_job_has_failed(void) {
    return current && current->job && PEEK(current->job->call->failed);
}

/* Helping */

/* Holds a permit only while it has a task, so an idle helper keeps no caller waiting. */
static bool help_once(Worker *worker) {
    Scheduler *scheduler = worker->scheduler;
    if (!has_tasks(scheduler) || !admit(scheduler, AS_HELPER)) return false;
    Entry *entry = next_task(worker, NULL, NULL);
    const bool found = entry || (entry = steal(worker, NULL));
    if (found) {
        /* Others may have woken nobody, trusting that we were still searching. */
        scheduler->shared->searching--;
        switch_point("has stopped searching");
        offer_permit(scheduler);
        for (; entry; entry = must_stop(worker) ? NULL : steal(worker, NULL)) work(worker, entry, NULL);
        drop_gil(worker);
        scheduler->shared->searching++;
    }
    dismiss();
    return found;
}

/* Returns false if the sleep timed out. */
static bool sleep_until_needed(Worker *worker) {
    Scheduler *scheduler = worker->scheduler;
    struct Shared *shared = scheduler->shared;
    const ptrdiff_t index = worker->seat - scheduler->seats;
    const uint64_t bit = (uint64_t)1 << index % 64;
    const unsigned seen = worker->seat->bell;
    switch_point("found nothing to help with");
    shared->sleeping[index / 64] |= bit;
    shared->searching--;
    switch_point("has said that it sleeps");
    const bool needed = shared->closed || (room(scheduler, true) > 0 && has_tasks(scheduler)) ||
                        doze(&worker->seat->bell, seen, LINGER_NS, true, "has no task");
    /* Whoever clears the bit counts us as searching. */
    if (!(atomic_fetch_and(&shared->sleeping[index / 64], ~bit) & bit)) return true;
    shared->searching++;
    return needed;
}

void help(Scheduler *scheduler) {
    struct Shared *shared = scheduler->shared;
    Worker worker = {scheduler, take_seat(scheduler), .thread = PyThreadState_Get(), .has_gil = true, .is_helper = true};
    if (!worker.seat) return (void)may_leave(scheduler, true);
    const FloatMode own_mode = float_mode();
    worker.victim = (unsigned)(worker.seat - scheduler->seats), current = &worker;
    drop_gil(&worker);
    shared->searching++;
    int64_t since = now();
    for (unsigned turn = 0; !shared->closed;) {
        if (help_once(&worker)) since = now(), turn = 0;
        else if (keeps_spinning(scheduler, since, turn) && (turn % 16 || !is_crowded(scheduler))) relax(turn++);
        else if (sleep_until_needed(&worker)) since = now(), turn = 0;
        else if (may_leave(scheduler, false)) break;
    }
    shared->searching--;
    switch_point("has left");
    /* Once closed, the seat may still hold tasks, which their leader will steal. */
    if (!shared->closed) worker.seat->taken = false;
    offer_permit(scheduler);
    set_float_mode(own_mode);
    current = NULL;
    take_gil(&worker);
}
