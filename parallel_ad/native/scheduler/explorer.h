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

/* A bell is a counter on which one thread sleeps. Read it, then look for a reason to stay awake,
   then `doze` without the GIL, which returns whether the bell rang. Under the explorer a sleep times
   out only when all remaining threads are `idle`, so a lost wake-up shows as a deadlock. */
bool doze(atomic_uint *bell, unsigned seen, int64_t ns, bool idle, const char *place);
void ring(atomic_uint *bell);

/* Yielding now and then lets an oversubscribed core run the thread that we are waiting for. */
static inline void relax(unsigned turn) {
    if (turn % 128 == 127) yield_core();
    pause_core();
}
