/* The pool of reusable memory for arrays and arenas of all sizes.

   It comes from the system in chunks. A block is cut from a free one, and merges with its free
   neighbours when it is given back, so what one shape has left serves the next. A very large block
   has a chunk to itself, so that a long-lived small array cannot block its reuse.

   Chunks that are in use belong to shards, each with its own lock. All threads begin with the first,
   and one that often finds it busy moves to another for good. So only threads that really collide
   keep memory apart. Empty chunks belong to all. */
#include "memory_pool.h"
#include "../platform.h"

enum { CHUNK = 64 << 20, HUGE_PAGE = 2 << 20, LEAST_REST = 2048, BINS = 28 * 8, TRIES = 4, SHARDS = 64, PATIENCE = 16 };
static const size_t MAX_UNUSED = (size_t)1 << 30;

typedef struct {
    _Alignas(64) Mutex lock; /* Guards the rest, and the headers in its chunks. */
    Block *bins[BINS];       /* Free parts of chunks, by size. */
    _Atomic size_t live, peak; /* Bytes in use, and the most since the last count of all. Others may read them. */
} Shard;
static Shard shards[SHARDS];
static _Thread_local int own_shard, collisions;

/* Guards the variables below. It is taken after a shard's, and only to get or return a whole chunk. */
static Mutex lock = UNLOCKED;
static Block *idle;
static size_t held, peak;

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

static void split(Block **bins, Block *block, size_t size) {
    if (block->size < size + LEAST_REST) return;
    Block *rest = (Block *)((char *)block + size);
    ASAN_UNPOISON_MEMORY_REGION(rest, sizeof *rest);
    *rest = (Block){.size = block->size - size, .below = block, .above = block->above, .shard = block->shard};
    if (rest->above) rest->above->below = rest;
    block->above = rest, block->size = size;
    link_in(&bins[bin_of(rest->size)], rest);
}

static Block *free_part(Block **bins, size_t size) {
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
        const Block *chunk = unlinked(idle);
        free((char *)chunk - chunk->padding);
    }
}

/* The bytes in use now. It also brings `peak` up to date. */
static size_t count_live(void) {
    size_t live = 0, highest = 0;
    for (Shard *shard = shards; shard < shards + SHARDS; shard++) {
        const size_t own = shard->live;
        live += own;
        if (shard->peak) highest += atomic_exchange(&shard->peak, own);
    }
    return peak = MAX(peak, highest), live;
}

static Block *whole_chunk(size_t size) {
    Block *best = NULL;
    for (Block *chunk = idle; chunk; chunk = chunk->next)
        if (chunk->size >= size && chunk->size / 2 < size && (!best || chunk->size < best->size))
            best = chunk;
    if (best) return unlinked(best);
    /* Room to spare, which costs nothing until it is touched, so that a little more fits later. */
    if (size != CHUNK) size += size / 8 & -sizeof(Block);
    const size_t live = count_live(), allowed = (live + size > peak ? live + size : peak) + peak / 4;
    shrink_to(allowed - size);
    trim_heap(); /* Arrays that were made outside the pool, such as first weights, may have gone. */
    char *start = malloc(size + HUGE_PAGE);
    if (!start) shrink_to(0), start = malloc(size + HUGE_PAGE);
    if (!start) return NULL;
    Block *chunk = (Block *)(((uintptr_t)start + HUGE_PAGE - 1) & -(uintptr_t)HUGE_PAGE);
    ask_for_huge_pages(chunk, size & -(size_t)HUGE_PAGE);
    *chunk = (Block){.size = size, .padding = (int32_t)((char *)chunk - start)};
    held += size;
    return chunk;
}

static void add_live(Shard *shard, size_t bytes) {
    const size_t live = atomic_load_explicit(&shard->live, memory_order_relaxed) + bytes;
    atomic_store_explicit(&shard->live, live, memory_order_relaxed);
    if (live > shard->peak) atomic_store_explicit(&shard->peak, live, memory_order_relaxed);
}

static Shard *locked_shard(void) {
    static atomic_uint moves;
    if (try_mutex(&shards[own_shard].lock)) return &shards[own_shard];
    if (!own_shard && ++collisions == PATIENCE) own_shard = 1 + moves++ % (SHARDS - 1);
    return lock_mutex(&shards[own_shard].lock), &shards[own_shard];
}

Block *take_block(size_t bytes) {
    const size_t size = (bytes + 2 * sizeof(Block) - 1) & -sizeof(Block);
    const bool shares = size <= CHUNK / 2;
    Shard *shard = locked_shard();
    Block *block = shares ? free_part(shard->bins, size) : NULL;
    if (!block) {
        lock_mutex(&lock);
        if ((block = whole_chunk(shares ? CHUNK : size))) block->shard = own_shard;
        unlock_mutex(&lock);
    }
    if (block && shares) split(shard->bins, block, size);
    if (block) add_live(shard, block->size);
    unlock_mutex(&shard->lock);
    return block;
}

void give_block(Block *block) {
    Shard *shard = &shards[block->shard];
    lock_mutex(&shard->lock);
    add_live(shard, -block->size);
    if (block->above && block->above->link) join(block, unlinked(block->above));
    if (block->below && block->below->link) {
        Block *lower = unlinked(block->below);
        join(lower, block);
        block = lower;
    }
    if (block->below || block->above) link_in(&shard->bins[bin_of(block->size)], block);
    else {
        lock_mutex(&lock);
        link_in(&idle, block);
        if (held > MAX_UNUSED) shrink_to(count_live() + MAX_UNUSED);
        unlock_mutex(&lock);
    }
    unlock_mutex(&shard->lock);
}

static void lock_for_fork(void) {
    for (int k = 0; k < SHARDS; k++) lock_mutex(&shards[k].lock);
}

static void unlock_after_fork(void) {
    for (int k = 0; k < SHARDS; k++) unlock_mutex(&shards[k].lock);
}

void start_pool(void) {
    for (int k = 0; k < SHARDS; k++) shards[k].lock = (Mutex)UNLOCKED;
    around_fork(lock_for_fork, unlock_after_fork);
}
