/* The semaphore that bounds how many threads compute. runtime/semaphore.py is the same in Python.

   There is no count for all to write: each permit names its holder, and a thread first tries the
   one that it had last. It may take a free one even past callers that wait, since handing each over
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
    ThreadClock clock;
    Permit *permit; /* Once it has been granted one. */
    int64_t first_since;
    int alerts;
    bool alerted;
};

static _Thread_local struct {
    Scheduler *scheduler;
    Permit *permit;
    ThreadClock clock;
    int latest;
    bool as_helper;
} own;

bool is_admitted(void) { return own.scheduler; }
bool has_permit(void) { return own.permit; }
bool permit_was_lent(void) { return own.permit && PEEK(own.permit->holder) != own.clock; }

bool is_crowded(const Scheduler *scheduler) {
    return !exploring() && now() - PEEK(scheduler->shared->crowded_at) < CROWD_LASTS_NS;
}

void prefer_permit(int seat) { own.latest = seat; }

bool has_free_permits(const Scheduler *scheduler, int count, int seat) {
    for (int k = 0; k < scheduler->workers && count > 0; k++)
        count -= !scheduler->permits[(seat + k) % scheduler->workers].holder;
    return count <= 0;
}

/* Takes a free permit for that thread, or returns NULL. */
static Permit *take_free(Scheduler *scheduler, ThreadClock clock) {
    for (int k = 0; k < scheduler->workers; k++) {
        Permit *permit = &scheduler->permits[(own.latest + k) % scheduler->workers];
        ThreadClock nobody = 0;
        if (permit->holder || !atomic_compare_exchange_strong(&permit->holder, &nobody, clock)) continue;
        return own.latest = (int)(permit - scheduler->permits), permit;
    }
    return NULL;
}

static void remove_waiter(struct Shared *shared, Waiter *waiter) {
    Waiter **link = &shared->first;
    while (*link != waiter) link = &(*link)->next;
    if ((*link = waiter->next) && link == &shared->first) shared->first->first_since = now();
    shared->waiting--;
}

/* With the lock. Gives free permits to whoever has waited too long, and tells the next of any more. */
static void serve_queue(Scheduler *scheduler) {
    struct Shared *shared = scheduler->shared;
    for (Waiter *first; (first = shared->first) && has_free_permits(scheduler, 1, own.latest);) {
        const bool overdue = exploring() ? first->alerts : now() - first->first_since > PASSED_OVER_NS;
        if (!overdue || !(first->permit = take_free(scheduler, first->clock))) {
            if (!first->alerted) first->alerted = true, first->alerts++, ring(&first->bell);
            return;
        }
        remove_waiter(shared, first);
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

/* Returns false if there was none to give, as after a loan. */
static bool give_back(void) {
    Permit *permit = own.permit;
    ThreadClock holder = own.clock;
    own.permit = NULL;
    return permit && atomic_compare_exchange_strong(&permit->holder, &holder, 0);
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
    *link = waiter, waiter->clock = own.clock, waiter->first_since = now();
    shared->waiting++;
    shared->waits++;
    bool interrupted = false;
    for (;;) {
        const bool first = shared->first == waiter;
        own.permit = first ? take_free(scheduler, own.clock) : waiter->permit;
        if (own.permit || interrupted || (first && !exploring() && borrow(scheduler, watch))) break;
        const unsigned seen = waiter->bell;
        waiter->alerted = false;
        unlock_mutex(&shared->lock);
        Py_BEGIN_ALLOW_THREADS
        doze(&waiter->bell, seen, takes_signals ? SIGNAL_CHECK_NS : WATCH_NS, false, "queues for a permit");
        Py_END_ALLOW_THREADS
        interrupted = PyErr_CheckSignals() < 0;
        lock_mutex(&shared->lock);
    }
    if (!waiter->permit) remove_waiter(shared, waiter);
    if (interrupted) give_back();
    serve_queue(scheduler);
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
    own.permit = admission == WAITING || !shared->waiting ? take_free(scheduler, own.clock) : NULL;
    if (!own.permit && admission == AS_HELPER) return false;
    /* At exit, the holders are daemon threads that will never run again. */
    if (!own.permit && admission == WAITING && !is_exiting() && !wait_for_permit(scheduler)) return false;
    own.scheduler = scheduler, own.as_helper = admission == AS_HELPER;
    return true;
}

void dismiss(void) {
    Scheduler *scheduler = own.scheduler;
    own.scheduler = NULL;
    if (!give_back()) return;
    switch_point("gave back a permit");
    if (scheduler->shared->waiting) {
        lock_mutex(&scheduler->shared->lock);
        serve_queue(scheduler);
        unlock_mutex(&scheduler->shared->lock);
    } else if (!own.as_helper)
        offer_permit(scheduler);
}

bool reclaim_permit(void) {
    if (!permit_was_lent()) return true;
    return (own.permit = take_free(own.scheduler, own.clock)) || wait_for_permit(own.scheduler);
}
