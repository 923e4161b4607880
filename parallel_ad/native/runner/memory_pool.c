/* The pool of reusable memory for arrays and arenas of all sizes.

   It comes from the system in chunks. A block is cut from a free one, and merges with its free
   neighbours when it is given back, so what one shape has left serves the next. A very large block
   has a chunk to itself, so that a long-lived small array cannot block its reuse. */
#include "memory_pool.h"
#include "../platform.h"

enum { CHUNK = 64 << 20, HUGE_PAGE = 2 << 20, LEAST_REST = 2048, BINS = 28 * 8, TRIES = 4 };
static const size_t MAX_UNUSED = (size_t)1 << 30;

/* Guards the variables below, and every header. */
static Mutex lock = UNLOCKED;
static Block *bins[BINS], *idle; /* Free parts of chunks, by size, and whole chunks. */
static size_t live, held, peak;

/* Eight bins for each doubling of size. */
static int bin_of(size_t size) {
    const int shift = 60 - __builtin_clzll(size);
    return shift * 8 + (int)(size >> shift) - 8;
}

static void link_in(Block **list, Block *block) {
    if ((block->next = *list)) block->next->link = &block->next;
    *(block->link = list) = block;
}

static Block *unlinked(Block *block) {
    if ((*block->link = block->next)) block->next->link = block->link;
    block->link = NULL;
    return block;
}

static void join(Block *lower, Block *upper) {
    lower->size += upper->size;
    if ((lower->above = upper->above)) lower->above->below = lower;
}

static void split(Block *block, size_t size) {
    if (block->size < size + LEAST_REST) return;
    Block *rest = (Block *)((char *)block + size);
    ASAN_UNPOISON_MEMORY_REGION(rest, sizeof *rest);
    *rest = (Block){.size = block->size - size, .below = block, .above = block->above};
    if (rest->above) rest->above->below = rest;
    block->above = rest, block->size = size;
    link_in(&bins[bin_of(rest->size)], rest);
}

static Block *free_part(size_t size) {
    int bin = bin_of(size), tries = TRIES;
    for (Block *block = bins[bin]; block && tries--; block = block->next)
        if (block->size >= size) return unlinked(block);
    while (++bin < BINS)
        if (bins[bin]) return unlinked(bins[bin]);
    return NULL;
}

static void shrink_to(size_t limit) {
    while (idle && held > limit) {
        held -= idle->size;
        free(unlinked(idle)->start);
    }
}

static Block *whole_chunk(size_t size) {
    Block *best = NULL;
    for (Block *chunk = idle; chunk; chunk = chunk->next)
        if (chunk->size >= size && chunk->size / 2 < size && (!best || chunk->size < best->size))
            best = chunk;
    if (best) return unlinked(best);
    /* Room to spare, which costs nothing until it is touched, so that a little more fits later. */
    if (size != CHUNK) size += size / 8 & -sizeof(Block);
    const size_t allowed = (live + size > peak ? live + size : peak) + peak / 4;
    shrink_to(allowed - size);
    trim_heap(); /* Arrays that were made outside the pool, such as first weights, may have gone. */
    char *start = malloc(size + HUGE_PAGE);
    if (!start) shrink_to(0), start = malloc(size + HUGE_PAGE);
    if (!start) return NULL;
    Block *chunk = (Block *)(((uintptr_t)start + HUGE_PAGE - 1) & -(uintptr_t)HUGE_PAGE);
    ask_for_huge_pages(chunk, size & -(size_t)HUGE_PAGE);
    *chunk = (Block){.size = size, .start = start};
    held += size;
    return chunk;
}

Block *take_block(size_t bytes) {
    const size_t size = (bytes + 2 * sizeof(Block) - 1) & -sizeof(Block);
    const bool shares = size <= CHUNK / 2;
    lock_mutex(&lock);
    Block *block = shares ? free_part(size) : NULL;
    if (!block) block = whole_chunk(shares ? CHUNK : size);
    if (block && shares) split(block, size);
    if (block && (live += block->size) > peak) peak = live;
    unlock_mutex(&lock);
    return block;
}

void give_block(Block *block) {
    lock_mutex(&lock);
    live -= block->size;
    if (block->above && block->above->link) join(block, unlinked(block->above));
    if (block->below && block->below->link) {
        Block *lower = unlinked(block->below);
        join(lower, block);
        block = lower;
    }
    link_in(block->below || block->above ? &bins[bin_of(block->size)] : &idle, block);
    shrink_to(live + MAX_UNUSED);
    unlock_mutex(&lock);
}

static void lock_for_fork(void) { lock_mutex(&lock); }
static void unlock_after_fork(void) { unlock_mutex(&lock); }

void start_pool(void) { around_fork(lock_for_fork, unlock_after_fork); }
