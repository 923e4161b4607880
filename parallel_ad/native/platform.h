/* All that differs between Linux, macOS and Windows. No other file includes a system's headers. */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#define NOGDI
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#undef IN
#undef OUT
#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

/* For each turn of a spinning wait. */
static inline void pause_core(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb" ::: "memory"); /* Most cores take `yield` for a no-op. */
#endif
}

/* now()            Nanoseconds on a monotonic clock.
   yield_core()     Lets another thread that is ready have this core.
   Mutex            Starts as UNLOCKED, and needs no destruction.
   ThreadKey        A pointer for each thread, which `destroy` is given when the thread ends.
   around_fork()    Has `before` called before each fork, and `after` in both processes. */
#ifdef _WIN32

static inline int64_t now(void) {
    LARGE_INTEGER count, rate;
    QueryPerformanceCounter(&count), QueryPerformanceFrequency(&rate);
    const int64_t ticks = count.QuadPart, per_second = rate.QuadPart;
    return ticks / per_second * 1000000000 + ticks % per_second * 1000000000 / per_second;
}
static inline void yield_core(void) { SwitchToThread(); }

typedef SRWLOCK Mutex;
#define UNLOCKED SRWLOCK_INIT
static inline void lock_mutex(Mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static inline bool try_mutex(Mutex *mutex) { return TryAcquireSRWLockExclusive(mutex); }
static inline void unlock_mutex(Mutex *mutex) { ReleaseSRWLockExclusive(mutex); }

typedef DWORD ThreadKey;
static inline bool new_thread_key(ThreadKey *key, void (*destroy)(void *)) {
    return (*key = FlsAlloc(destroy)) != FLS_OUT_OF_INDEXES;
}
static inline void *thread_value(ThreadKey key) { return FlsGetValue(key); }
static inline void set_thread_value(ThreadKey key, void *value) { FlsSetValue(key, value); }

static inline void around_fork(void (*before)(void), void (*after)(void)) {}

#else

static inline int64_t now(void) {
    struct timespec time;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &time); /* Its CLOCK_MONOTONIC counts whole microseconds. */
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}
static inline void yield_core(void) { sched_yield(); }

typedef pthread_mutex_t Mutex;
#define UNLOCKED PTHREAD_MUTEX_INITIALIZER
static inline void lock_mutex(Mutex *mutex) { pthread_mutex_lock(mutex); }
static inline bool try_mutex(Mutex *mutex) { return !pthread_mutex_trylock(mutex); }
static inline void unlock_mutex(Mutex *mutex) { pthread_mutex_unlock(mutex); }

typedef pthread_key_t ThreadKey;
static inline bool new_thread_key(ThreadKey *key, void (*destroy)(void *)) {
    return !pthread_key_create(key, destroy);
}
static inline void *thread_value(ThreadKey key) { return pthread_getspecific(key); }
static inline void set_thread_value(ThreadKey key, void *value) { pthread_setspecific(key, value); }

static inline void around_fork(void (*before)(void), void (*after)(void)) {
    pthread_atfork(before, after, after);
}

#endif

/* sleep_while(word, seen, ns)  Sleeps for up to `ns`, which is under an hour, unless the word has
                                ceased to be `seen`. It may return early, so look again.
   wake_sleepers(word, all)     After a change of the word, wakes one or all who sleep on it. */
#if defined(__linux__)

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline void sleep_while(atomic_uint *word, unsigned seen, int64_t ns) {
    const struct timespec limit = {ns / 1000000000, ns % 1000000000};
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, &limit, NULL, 0);
}
static inline void wake_sleepers(atomic_uint *word, bool all) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, all ? INT_MAX : 1, NULL, NULL, 0);
}

#elif defined(__APPLE__)

/* In no header, but the system's C++ library waits with them. The public ones need macOS 14.4. */
int __ulock_wait(uint32_t operation, void *address, uint64_t value, uint32_t microseconds);
int __ulock_wake(uint32_t operation, void *address, uint64_t value);
enum { ULOCK_COMPARE_AND_WAIT = 1, ULOCK_WAKE_ALL = 0x100 };

static inline void sleep_while(atomic_uint *word, unsigned seen, int64_t ns) {
    __ulock_wait(ULOCK_COMPARE_AND_WAIT, word, seen, (uint32_t)(ns / 1000 + 1)); /* 0 is for ever. */
}
static inline void wake_sleepers(atomic_uint *word, bool all) {
    __ulock_wake(ULOCK_COMPARE_AND_WAIT | (all ? ULOCK_WAKE_ALL : 0), word, 0);
}

#elif defined(_WIN32)

static inline void sleep_while(atomic_uint *word, unsigned seen, int64_t ns) {
    WaitOnAddress(word, &seen, sizeof seen, (DWORD)(ns / 1000000 + 1));
}
static inline void wake_sleepers(atomic_uint *word, bool all) {
    (all ? WakeByAddressAll : WakeByAddressSingle)(word);
}

#else
#error "The extension is written for Linux, macOS and Windows."
#endif

/* thread_clock()    Stands for the calling thread while it lives, and is never 0.
   time_used(clock)  The nanoseconds of CPU time that that thread has had, or 0 if it is gone. */
typedef intptr_t ThreadClock;
#if defined(__linux__)

static inline ThreadClock thread_clock(void) {
    clockid_t clock;
    pthread_getcpuclockid(pthread_self(), &clock);
    return clock;
}
static inline int64_t time_used(ThreadClock clock) {
    struct timespec time = {0};
    clock_gettime((clockid_t)clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

#elif defined(__APPLE__)

#include <mach/mach.h>

static inline ThreadClock thread_clock(void) { return pthread_mach_thread_np(pthread_self()); }
static inline int64_t time_used(ThreadClock clock) {
    thread_basic_info_data_t info = {0};
    mach_msg_type_number_t count = THREAD_BASIC_INFO_COUNT;
    thread_info((thread_act_t)clock, THREAD_BASIC_INFO, (thread_info_t)&info, &count);
    return (info.user_time.seconds + info.system_time.seconds) * 1000000000LL +
           (info.user_time.microseconds + info.system_time.microseconds) * 1000LL;
}

#else

static inline ThreadClock thread_clock(void) { return GetCurrentThreadId(); }
static inline int64_t time_used(ThreadClock clock) {
    const HANDLE thread = OpenThread(THREAD_QUERY_LIMITED_INFORMATION, FALSE, (DWORD)clock);
    FILETIME start, end, kernel = {0}, user = {0};
    if (thread) GetThreadTimes(thread, &start, &end, &kernel, &user), CloseHandle(thread);
    return 100 * ((((int64_t)kernel.dwHighDateTime + user.dwHighDateTime) << 32) +
                  kernel.dwLowDateTime + user.dwLowDateTime);
}

#endif

/* Gives the system the pages that `free` has kept. */
static inline void trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

static inline void ask_for_huge_pages(void *memory, size_t bytes) {
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
}
