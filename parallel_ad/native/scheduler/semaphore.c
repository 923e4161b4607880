/* The semaphore that bounds how many threads compute. runtime/semaphore.py is the same in Python.

   Taking a free permit is one atomic step, even past callers that wait: handing each one over
   would put two threads to sleep and wake two for every pass. But the first in the queue is
   passed over only briefly.

   A rule may wait for another thread's pass. So when no holder has computed for a while, the
   first in the queue borrows a permit, and its holder queues for another before it goes on. */
#include "scheduler.h"

enum { PASSED_OVER_NS = 2 * 1000 * 1000, WATCH_NS = 250 * 1000 * 1000 };

/* The scheduler's lock guards all but `bell`. */
struct Waiter {
    Waiter *next;
    atomic_uint bell;
    int64_t first_since;
    int alerts;
    bool alerted, granted;
};

static _Thread_local struct {
    Scheduler *scheduler;
    Permit *permit;
    ThreadClock clock;
    unsigned latest;
    bool as_helper;
} own;

bool is_admitted(void) { return own.scheduler; }
bool has_permit(void) { return own.permit; }
bool permit_was_lent(void) { return own.permit && PEEK(own.permit->holder) != own.clock; }

bool is_crowded(const Scheduler *scheduler) {
    return !exploring() && now() - PEEK(scheduler->shared->crowded_at) < CROWD_LASTS_NS;
}

static bool count_down(struct Shared *shared) {
    for (int free = shared->free; free > 0;)
        if (atomic_compare_exchange_weak(&shared->free, &free, free - 1)) return true;
    return false;
}

/* After a `count_down`, one of the permits is sure to have no holder. */
static void pick_up(Scheduler *scheduler) {
    for (;; own.latest++) {
        ThreadClock nobody = 0;
        own.permit = &scheduler->permits[own.latest % scheduler->workers];
        if (atomic_compare_exchange_strong(&own.permit->holder, &nobody, own.clock)) return;
    }
}

static void remove_waiter(struct Shared *shared, Waiter *waiter) {
    Waiter **link = &shared->first;
    while (*link != waiter) link = &(*link)->next;
    if ((*link = waiter->next) && link == &shared->first) shared->first->first_since = now();
    shared->waiting--;
}

/* With the lock. Gives free permits to whoever has waited too long, and tells the next of any more. */
static void serve_queue(struct Shared *shared) {
    for (Waiter *first; (first = shared->first) && shared->free > 0;) {
        const bool overdue = exploring() ? first->alerts : now() - first->first_since > PASSED_OVER_NS;
        if (!overdue || !count_down(shared)) {
            if (!first->alerted) first->alerted = true, first->alerts++, ring(&first->bell);
            return;
        }
        remove_waiter(shared, first);
        first->granted = true;
        ring(&first->bell);
    }
}

typedef struct {
    int64_t since;
    struct {
        ThreadClock holder;
        int64_t used;
    } seen[];
} Watch;

/* Borrows a permit if, since the last look, the holders are the same and have used almost no CPU. */
static bool borrow(Scheduler *scheduler, Watch *watch) {
    const int64_t elapsed = now() - watch->since;
    if (elapsed < WATCH_NS) return false;
    bool stalled = watch->since;
    int64_t used = 0;
    for (int k = 0; k < scheduler->workers; k++) {
        const ThreadClock holder = scheduler->permits[k].holder;
        const int64_t total = holder ? time_used(holder) : 0;
        stalled &= holder && holder == watch->seen[k].holder;
        used += total - watch->seen[k].used;
        watch->seen[k].holder = holder, watch->seen[k].used = total;
    }
    watch->since = now();
    if (!stalled || used > MAX(elapsed / 10, elapsed / 50 * scheduler->workers)) return false;
    if (!atomic_compare_exchange_strong(&scheduler->permits[0].holder, &watch->seen[0].holder, own.clock))
        return false;
    own.permit = &scheduler->permits[0], scheduler->shared->loans++;
    return true;
}

/* Takes the GIL before the permit, so that it holds no permit while it waits for the GIL. */
static bool wait_for_permit(Scheduler *scheduler) {
    struct Shared *shared = scheduler->shared;
    /* Not on the stack, since at exit a daemon thread may end where it asks for the GIL. */
    Waiter *waiter = calloc(1, sizeof *waiter);
    Watch *watch = calloc(1, sizeof *watch + scheduler->workers * sizeof *watch->seen);
    if (!waiter || !watch) return free(waiter), free(watch), PyErr_NoMemory(), false;
    const bool takes_signals = PyThread_get_thread_ident() == main_thread;
    switch_point("found no permit");
    lock_mutex(&shared->lock);
    Waiter **link = &shared->first;
    while (*link) link = &(*link)->next;
    *link = waiter, waiter->first_since = now();
    shared->waiting++;
    shared->waits++;
    bool counted, interrupted = false;
    for (;;) {
        const bool first = shared->first == waiter;
        counted = waiter->granted || (first && count_down(shared));
        if (counted || interrupted || (first && !exploring() && borrow(scheduler, watch))) break;
        const unsigned seen = waiter->bell;
        waiter->alerted = false;
        unlock_mutex(&shared->lock);
        Py_BEGIN_ALLOW_THREADS
        doze(&waiter->bell, seen, takes_signals ? SIGNAL_CHECK_NS : WATCH_NS, false, "queues for a permit");
        Py_END_ALLOW_THREADS
        interrupted = PyErr_CheckSignals() < 0;
        lock_mutex(&shared->lock);
    }
    if (!waiter->granted) remove_waiter(shared, waiter);
    if (counted && interrupted) shared->free++;
    else if (counted) pick_up(scheduler);
    serve_queue(shared);
    unlock_mutex(&shared->lock);
    free(waiter), free(watch);
    offer_permit(scheduler);
    return !interrupted;
}

static bool is_exiting(void) {
#if PY_VERSION_HEX >= 0x030D0000
    return Py_IsFinalizing();
#else
    return _Py_IsFinalizing();
#endif
}

bool admit(Scheduler *scheduler, Admission admission) {
    struct Shared *shared = scheduler->shared;
    switch_point("asks for a permit");
    own.clock = thread_clock();
    if (admission != AS_HELPER && PEEK(shared->caller) != own.clock) {
        if (PEEK(shared->caller)) POKE(shared->crowded_at, now());
        POKE(shared->caller, own.clock);
    }
    if ((admission == WAITING || !shared->waiting) && count_down(shared)) pick_up(scheduler);
    else if (admission == AS_HELPER) return false;
    /* At exit, the holders are daemon threads that will never run again. */
    else if (admission == WAITING && !is_exiting() && !wait_for_permit(scheduler)) return false;
    own.scheduler = scheduler, own.as_helper = admission == AS_HELPER;
    return true;
}

void dismiss(void) {
    Scheduler *scheduler = own.scheduler;
    Permit *permit = own.permit;
    ThreadClock holder = own.clock;
    own.scheduler = NULL, own.permit = NULL;
    if (!permit || !atomic_compare_exchange_strong(&permit->holder, &holder, 0)) return;
    scheduler->shared->free++;
    switch_point("gave back a permit");
    if (scheduler->shared->waiting) {
        lock_mutex(&scheduler->shared->lock);
        serve_queue(scheduler->shared);
        unlock_mutex(&scheduler->shared->lock);
    } else if (!own.as_helper)
        offer_permit(scheduler);
}

bool reclaim_permit(void) {
    if (!permit_was_lent()) return true;
    own.permit = NULL;
    if (!count_down(own.scheduler->shared)) return wait_for_permit(own.scheduler);
    return pick_up(own.scheduler), true;
}
