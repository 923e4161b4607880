/* How native threads sleep and wake, and where testing/explorer.py may switch between them. */
#pragma once
#include "../extension.h"
#include "../platform.h"

extern atomic_int explored_threads;
bool is_explored_thread(void);
void reach_point(const char *place);

/* Whether this thread belongs to a scenario. No choice may then depend on a clock. */
static inline bool exploring(void) {
    return __builtin_expect(atomic_load_explicit(&explored_threads, memory_order_relaxed), 0) &&
           is_explored_thread();
}

/* Stands between two accesses to what threads share. Never under a native lock. */
static inline void switch_point(const char *place) {
    if (exploring()) reach_point(place);
}

/* A bell is a count of rings, on which one thread sleeps. Read it, then look for a reason to stay
   awake, then `doze`, which is without the GIL and says whether it rang. Under the explorer time
   never runs out, so that a lost ring is a deadlock, except when all who are left are `idle`. */
bool doze(atomic_uint *bell, unsigned seen, int64_t ns, bool idle, const char *place);
void ring(atomic_uint *bell);

/* Yielding now and then lets an oversubscribed core run the thread that we are waiting for. */
static inline void relax(unsigned turn) {
    if (turn % 128 == 127) yield_core();
    pause_core();
}
