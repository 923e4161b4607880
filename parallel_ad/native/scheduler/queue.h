/* A seat's queue: a skew heap that is threaded through the entries, so it needs no memory.

   All entries in one queue belong to one job and those around it, and the innermost is on top. So
   a thread that may work only within some job need look at nothing but the top. */
#pragma once
#include "scheduler.h"

#define EMPTY INT64_MAX

static inline int64_t rank_of(const Job *job, int number) {
    return number - ((int64_t)job->depth << 32);
}

static inline int number_of(const Entry *entry) { return (int)(uint32_t)entry->rank; }

static inline bool is_within(const Job *job, const Job *outer) {
    while (outer && job && job != outer) job = job->outer;
    return job;
}

static inline Entry *merged(Entry *a, Entry *b) {
    Entry *top, **link = &top;
    while (a && b) {
        Entry *first = a->rank < b->rank ? a : b;
        b = first == a ? b : a, a = first->right;
        *link = first, first->right = first->left, link = &first->left;
    }
    *link = a ? a : b;
    return top;
}

static inline void lock_seat(Seat *seat) {
    for (unsigned turn = 0; atomic_exchange_explicit(&seat->locked, true, memory_order_acquire);)
        while (PEEK(seat->locked)) relax(turn++);
}

static inline void unlock_seat(Seat *seat) {
    atomic_store_explicit(&seat->locked, false, memory_order_release);
}

static inline void push(Seat *seat, Entry *heap) {
    lock_seat(seat);
    const Entry *top = seat->top = merged(seat->top, heap);
    POKE(seat->job, top->job), POKE(seat->family, top->job->family);
    seat->rank = top->rank;
    unlock_seat(seat);
}

/* The top entry, if it is within that job or that is NULL. With `half`, also about half the rest. */
static inline Entry *pop(Seat *seat, const Job *within, Entry **half) {
    lock_seat(seat);
    Entry *entry = seat->top && is_within(seat->top->job, within) ? seat->top : NULL;
    if (entry) {
        if (half) *half = entry->right, entry->right = NULL;
        const Entry *top = seat->top = merged(entry->left, entry->right);
        entry->left = entry->right = NULL;
        POKE(seat->job, top ? top->job : NULL), POKE(seat->rank, top ? top->rank : EMPTY);
    }
    unlock_seat(seat);
    return entry;
}

/* Without the lock, so true is only a hint. */
static inline bool may_hold(Seat *seat, const Job *within) {
    const int64_t rank = seat->rank;
    if (!within) return rank != EMPTY;
    if (rank > rank_of(within, INT_MAX)) return false;
    return rank >= rank_of(within, 0) ? PEEK(seat->job) == within : PEEK(seat->family) == within->family;
}
