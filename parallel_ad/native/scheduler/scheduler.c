/* Shares out the tasks of running jobs.

   A task is released when its dependency counter reaches zero. The thread that released it keeps
   the most urgent one, whose inputs are in its cache, and queues the others at its own seat. A
   thread with nothing left steals half of another's queue. A job's leader, the thread that began
   it, works on that job and those within it, and can finish it alone. Helpers work on any.

   A thread that finds nothing to steal waits for its bell. Whoever queues tasks rings two, and tells
   them where to look. Each that steals rings two more, so that a job spreads as a tree does. */
#include "queue.h"

enum {
    SPIN_NS = 400 * 1000, /* Before sleeping, since the next task usually follows at once. */
    LINGER_NS = 50 * 1000 * 1000, /* A helper that has slept this long goes back to the pool. */
    SHORT_TASK_NS = 1000,         /* Too short to be worth reading the clock or another queue. */
};

unsigned long main_thread;
_Thread_local Worker *current_worker;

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
        current_worker = NULL; /* What a handler computes is part of no job. */
        if (PyErr_CheckSignals() < 0) fail(job->call);
        current_worker = worker, worker->signals_checked = now();
        if (!had_gil) drop_gil(worker);
    }
    return !PEEK(job->call->failed);
}

static bool has_long_tasks(const Job *job) { return job->cost > (double)SHORT_TASK_NS * job->count; }

static bool may_begin(Worker *worker, Job *job, int number) {
    return has_long_tasks(job) || !(number % 16) ? may_go_on(worker, job) : !PEEK(job->call->failed);
}

/* Waking */

static int number_of_seat(const Scheduler *scheduler, const Seat *seat) { return (int)(seat - scheduler->seats); }

/* Whether the helper at that seat would get a permit and, unless the work may block, a core. */
static bool has_room(const Scheduler *scheduler, int seat, bool may_block) {
    const int beyond_cores = may_block ? 0 : MAX(scheduler->workers - scheduler->cores, 0);
    return !scheduler->shared->waiting && has_free_permits(scheduler, 1 + (exploring() ? 0 : beyond_cores), seat);
}

/* Sends an idle helper to the tasks at `source`. The search begins near the seat `own`, so that
   threads which wake at once write different words. */
static bool wake_helper(Scheduler *scheduler, int own, int source, bool may_block) {
    const int groups = (scheduler->shared->seats_used + SEATS_IN_GROUP - 1) / SEATS_IN_GROUP;
    for (int k = 0; k < groups; k++) {
        const int group = (own / SEATS_IN_GROUP + k) % groups;
        for (unsigned bits; (bits = scheduler->groups[group].idle);) {
            const int seat = group * SEATS_IN_GROUP + __builtin_ctz(bits);
            const unsigned bit = bits & -bits;
            if (!has_room(scheduler, seat, may_block)) return false;
            if (!(atomic_fetch_and(&scheduler->groups[group].idle, ~bit) & bit)) continue;
            switch_point("chose a helper to wake");
            POKE(scheduler->seats[seat].source, source);
            return ring(&scheduler->seats[seat].bell), true;
        }
    }
    return false;
}

void wake_all_helpers(Scheduler *scheduler) {
    for (int k = 0; k < scheduler->shared->seats_used; k++) ring(&scheduler->seats[k].bell);
}

/* Only compares `job`, which may have ended. */
static bool wake_leader(Seat *seat, Job *job, int source) {
    if (seat->awaited != job || !atomic_compare_exchange_strong(&seat->awaited, &job, NULL))
        return false;
    POKE(seat->source, source);
    return ring(&seat->bell), true;
}

/* Wakes up to `count` threads for a job's tasks at that seat: first the leaders, who have permits already. */
static void wake_for(Worker *worker, Job *job, const Seat *seat, int count) {
    Scheduler *scheduler = worker->scheduler;
    const int own = number_of_seat(scheduler, worker->seat), source = number_of_seat(scheduler, seat);
    for (Job *around = job; around && count; around = around->outer)
        count -= wake_leader(around->leader, around, source);
    while (count-- && wake_helper(scheduler, own, source, job->may_block)) {}
}

/* After taking a task of this job from that seat. */
static void wake_for_rest(Worker *worker, Job *job, Seat *seat) {
    if (may_hold(seat, NULL)) wake_for(worker, may_hold(seat, job) ? job : job->family, seat, 1);
}

/* Queues tasks at our own seat, and wakes up to so many threads to take them. */
static void offer(Worker *worker, Job *job, Entry *heap, int threads) {
    switch_point("is about to queue tasks");
    push(worker->seat, heap);
    if (!worker->scheduler) return;
    switch_point("has queued tasks");
    wake_for(worker, job, worker->seat, MIN(threads, 2));
}

/* The number of a seat with tasks, or -1. */
static int seat_with_tasks(Scheduler *scheduler) {
    for (int k = 0, used = scheduler->shared->seats_used; k < used; k++)
        if (may_hold(&scheduler->seats[k], NULL)) return k;
    return -1;
}

void offer_permit(Scheduler *scheduler) {
    const int source = scheduler->shared->demand ? seat_with_tasks(scheduler) : -1;
    if (source >= 0) wake_helper(scheduler, source, source, scheduler->shared->blocking_jobs);
}

/* Working */

static Seat *next_victim(Worker *worker, int used) {
    if (++worker->victim >= (unsigned)used) worker->victim = 0;
    return &worker->scheduler->seats[worker->victim];
}

/* The next steal begins where the bell rang for. */
static void follow_bell(Worker *worker) { worker->victim = PEEK(worker->seat->source) - 1; }

static Entry *steal(Worker *worker, const Job *within) {
    const int used = worker->scheduler ? worker->scheduler->shared->seats_used : 0;
    for (int k = 0; k < used; k++) {
        Seat *victim = next_victim(worker, used);
        if (victim == worker->seat || !may_hold(victim, within)) continue;
        switch_point("is about to steal");
        Entry *half, *entry = pop(victim, within, &half);
        if (!entry) continue;
        if (half) offer(worker, half->job, half, 1);
        wake_for_rest(worker, entry->job, victim);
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
    if (others) offer(worker, job, others, count);
    return kept;
}

static bool must_stop(const Worker *worker) {
    if (!worker->is_helper) return false;
    struct Shared *shared = worker->scheduler->shared;
    return PEEK(shared->waiting) || PEEK(shared->closed) || permit_was_lent();
}

static void run_task(Worker *worker, Job *job, int number) {
    LogRow *row = job->rows && number < job->count ? &job->rows[1 + number] : NULL;
    worker->call = job->call, worker->breadth = 0;
    if (row) row->start = now();
    job->perform(worker, job, number);
    if (row) row->end = now(), row->thread = (int64_t)PyThread_get_thread_ident();
}

/* After a failure, the tasks that remain are only counted off. */
static void perform(Worker *worker, Job *job, int number) {
    worker->call = job->call; /* The last task's may be gone, and a signal's handler may run here. */
    if (!worker->is_helper && !job->call->shielded && permit_was_lent()) {
        take_gil(worker);
        if (!reclaim_permit()) fail(job->call);
    }
    switch_point("is about to run a task");
    if (may_begin(worker, job, number)) run_task(worker, job, number);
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
        wake_leader(leader, job, 0);
    }
    worker->job = around;
}

/* Waits for the bell, at first without a system call if there is a core to spare. Returns whether it rang. */
static bool await_bell(Worker *worker, unsigned seen, bool spins, int64_t ns, const char *place) {
    const Scheduler *scheduler = worker->scheduler;
    atomic_uint *bell = &worker->seat->bell;
    spins &= PEEK(scheduler->shared->helpers) < scheduler->cores || number_of_seat(scheduler, worker->seat) < scheduler->cores;
    const int64_t since = spins && !exploring() ? now() : 0;
    for (unsigned turn = 1; since && *bell == seen && (turn % 16 || now() - since < SPIN_NS);) relax(turn++);
    return *bell != seen || doze(bell, seen, ns, worker->is_helper, place);
}

/* Leading */

/* A task within the job, or NULL once the job has ended. */
static Entry *await_task(Worker *worker, Job *job) {
    Seat *seat = worker->seat;
    Entry *entry = NULL;
    for (bool spins = true; job->unfinished && !(entry = steal(worker, job));) {
        drop_gil(worker);
        const unsigned seen = seat->bell;
        switch_point("found no task of its job");
        seat->awaited = job;
        if (job->unfinished && !(entry = steal(worker, job)))
            spins = await_bell(worker, seen, spins, SIGNAL_CHECK_NS, "waits for its job");
        const bool was_woken = !atomic_exchange(&seat->awaited, NULL);
        if (entry && was_woken) offer_permit(worker->scheduler); /* Someone counts on us for other tasks. */
        if (entry) break;
        if (was_woken) follow_bell(worker);
        else may_go_on(worker, job);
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

static void run_in_order(Worker *worker, Job *job) {
    for (int number = 0; number < job->count; number++) {
        if (number && !may_begin(worker, job, number)) return;
        run_task(worker, job, number);
    }
}

static void lead(Worker *worker, Job *job) {
    Entry few[32], *others;
    job->entries = job->count <= 32 ? few : malloc(job->count * sizeof(Entry));
    if (!job->entries) return run_in_order(worker, job);
    Job *outer = job->outer = worker->job;
    job->family = outer ? outer->family : job, job->depth = outer ? outer->depth + 1 : 0;
    job->leader = worker->seat;
    POKE(job->unfinished, job->count);
    int count;
    Entry *entry = first_tasks(job, &others, &count);
    if (others) offer(worker, job, others, count);
    /* A helper that leads must see its job through, even if it is wanted elsewhere. */
    const bool is_helper = worker->is_helper;
    worker->is_helper = false;
    for (; entry; entry = await_task(worker, job)) work(worker, entry, job);
    worker->is_helper = is_helper;
    set_float_mode(job->call->float_mode);
    if (job->entries != few) free(job->entries);
}

void run_within(Worker *worker, Job *job, bool overlaps) {
    job->rows = NULL;
    if (overlaps && job->call->log) log_job(job->call->log, job, job->edges, true);
    (overlaps && worker->scheduler ? lead : run_in_order)(worker, job);
    if (job->rows) job->rows->end = now();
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
    struct Shared *shared = worker->scheduler->shared;
    const bool is_outermost = !worker->job;
    shared->callers += is_outermost;
    if (job->may_block) shared->blocking_jobs++;
    if (ask_for_help(worker->scheduler, job, width - 1)) lead(worker, job);
    else fail(job->call);
    shared->demand -= job->demand;
    if (job->may_block) shared->blocking_jobs--;
    shared->callers -= is_outermost;
}

bool run_job(Scheduler *scheduler, Job *job, int width) {
    Call *call = job->call;
    Worker *const outer = current_worker;
    const bool brief = !job->may_block && job->cost < BRIEF_NS && width <= 1;
    Worker worker = {.thread = PyThreadState_Get(), .has_gil = true, .keeps_gil = brief};
    worker.takes_signals = !brief && !call->shielded && PyThread_get_thread_ident() == main_thread;
    if (worker.takes_signals) worker.signals_checked = now();
    call->float_mode = float_mode(), call->log = outer && outer->call ? outer->call->log : own_log;
    if (call->log && !log_outermost_job(call->log, job, scheduler && width > 1)) return false;

    if (job->prelude) drop_gil(&worker), job->prelude(job->prelude_argument);
    const bool admits = scheduler && !brief && !is_admitted();
    if (admits) admit(scheduler, IF_FREE);
    if (scheduler && !job->may_block) width = MIN(width, exploring() ? scheduler->workers : scheduler->cores);
    const bool wants_help = scheduler && !brief && scheduler->workers > 1 && (width > 1 || job->may_block) &&
                            !(call->log && call->log->cut_for);
    const bool nested = outer && outer->scheduler == scheduler && outer->job;
    if (wants_help && has_permit() && !scheduler->shared->closed &&
        !(job->cost < CROWDED_JOB_NS && is_crowded(scheduler)))
        worker.seat = nested ? outer->seat : take_seat(scheduler);

    current_worker = &worker;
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
    current_worker = outer;
    if (job->rows) job->rows->end = now();
    if (admits) dismiss();
    take_gil(&worker);
    if (call->failed) PyErr_Restore(call->error[0], call->error[1], call->error[2]);
    return !call->failed;
}

bool add_task(int number) {
    Worker *worker = current_worker;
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
    offer(worker, job, entry, 1);
    return true;
}

bool current_job_has_failed(void) {
    const Worker *worker = current_worker;
    return worker && worker->job && PEEK(worker->job->call->failed);
}

/* Helping */

/* Works until there is nothing to steal. It holds a permit only meanwhile, so an idle helper keeps
   no caller waiting. Returns false if it got none. */
static bool help_once(Worker *worker) {
    if (!admit(worker->scheduler, AS_HELPER)) return false;
    Entry *entry = next_task(worker, NULL, NULL); /* We may have had to stop before. */
    if (entry) wake_for_rest(worker, entry->job, worker->seat);
    for (; entry || (!must_stop(worker) && (entry = steal(worker, NULL))); entry = NULL) work(worker, entry, NULL);
    drop_gil(worker);
    dismiss();
    return true;
}

/* Returns false if the wait timed out. */
static bool wait_until_needed(Worker *worker, bool spins) {
    Scheduler *scheduler = worker->scheduler;
    const int own = number_of_seat(scheduler, worker->seat);
    atomic_uint *idle = &scheduler->groups[own / SEATS_IN_GROUP].idle;
    const unsigned bit = 1u << own % SEATS_IN_GROUP, seen = worker->seat->bell;
    switch_point("found nothing to help with");
    *idle |= bit;
    switch_point("has said that it sleeps");
    const bool needed = scheduler->shared->closed || (seat_with_tasks(scheduler) >= 0 && has_room(scheduler, own, true)) ||
                        await_bell(worker, seen, spins && !is_crowded(scheduler), LINGER_NS, "has no task");
    /* Whoever clears the bit counts on us to look. */
    if (*idle & bit && atomic_fetch_and(idle, ~bit) & bit) return needed;
    return follow_bell(worker), true;
}

void help(Scheduler *scheduler) {
    struct Shared *shared = scheduler->shared;
    Worker worker = {scheduler, take_seat(scheduler), .thread = PyThreadState_Get(), .has_gil = true, .is_helper = true};
    if (!worker.seat) return (void)may_leave(scheduler, true);
    const FloatMode own_mode = float_mode();
    prefer_permit(worker.victim = number_of_seat(scheduler, worker.seat));
    current_worker = &worker;
    drop_gil(&worker);
    for (bool needed = true; !shared->closed && (needed || !may_leave(scheduler, false));)
        needed = wait_until_needed(&worker, needed && help_once(&worker));
    switch_point("has left");
    /* Once closed, the seat may still hold tasks, which their leader will steal. */
    if (!shared->closed) worker.seat->taken = false;
    offer_permit(scheduler);
    set_float_mode(own_mode);
    current_worker = NULL;
    take_gil(&worker);
}
