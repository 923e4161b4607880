/* Per-thread scratch memory, and a NumPy allocator that keeps freed blocks for reuse. */
#include "extension.h"
#include "platform.h"

/* A block outlives its array and is larger, which would hide a stray access from the sanitizer. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

enum { LINE = 64, SMALL = 2048, HUGE_PAGE = 2 << 20, CLASSES = 64 * 8 };
static const size_t MAX_CACHED = (size_t)1 << 30, SLACK = 16 << 20;

/* Stands just before the memory that is handed out. */
typedef struct Block {
    struct Block *next;
    void *start;
    size_t capacity, used;
} Block;

/* Guards the four variables below. */
static Mutex lock = UNLOCKED;
static Block *cache[CLASSES];
static size_t live, cached, peak;

/* Eight classes for each doubling of size. */
static int class_of(size_t bytes, size_t *capacity) {
    int shift = 60 - __builtin_clzll(bytes - 1);
    size_t units = ((bytes - 1) >> shift) + 1;
    *capacity = units << shift;
    return shift * 8 + (int)units - 9;
}

static Block *new_block(size_t capacity) {
    size_t alignment = capacity >= HUGE_PAGE ? HUGE_PAGE : capacity > SMALL ? LINE : 16;
    char *start = malloc(capacity + alignment + sizeof(Block));
    if (!start) return NULL;
    char *memory = (char *)(((uintptr_t)start + sizeof(Block) + alignment - 1) & -alignment);
    if (alignment == HUGE_PAGE) ask_for_huge_pages(memory, capacity & -alignment);
    Block *block = (Block *)memory - 1;
    *block = (Block){.start = start, .capacity = capacity};
    return block;
}

static void *hand_out(Block *block, size_t bytes) {
    if (!block) return NULL;
    ASAN_POISON_MEMORY_REGION(block + 1, block->capacity);
    ASAN_UNPOISON_MEMORY_REGION(block + 1, bytes);
    block->used = bytes;
    return block + 1;
}

/* Sizes come and go, so the cache may not grow far past the most that was ever in use. */
static void trim(void) {
    for (int class = CLASSES - 1; class >= 0; class--)
        while (cache[class] && live + cached > 2 * peak + SLACK) {
            Block *block = cache[class];
            cache[class] = block->next;
            cached -= block->capacity;
            free(block->start);
        }
}

static void *allocate(void *context, size_t bytes) {
    Block *block = NULL;
    size_t capacity = bytes;
    if (bytes > SIZE_MAX / 4) return NULL;
    if (bytes > SMALL && bytes <= MAX_CACHED) {
        int class = class_of(bytes, &capacity);
        lock_mutex(&lock);
        if ((live += capacity) > peak) peak = live;
        if ((block = cache[class])) {
            cache[class] = block->next;
            cached -= capacity;
        } else {
            trim();
            if (!(block = new_block(capacity))) live -= capacity;
        }
        unlock_mutex(&lock);
    } else {
        block = new_block(capacity);
    }
    return hand_out(block, bytes);
}

static void release(void *context, void *memory, size_t bytes) {
    if (!memory) return;
    Block *block = (Block *)memory - 1;
    size_t capacity = block->capacity;
    bool keep = false;
    ASAN_POISON_MEMORY_REGION(memory, capacity);
    if (capacity > SMALL && capacity <= MAX_CACHED) {
        int class = class_of(capacity, &capacity);
        lock_mutex(&lock);
        live -= capacity;
        if ((keep = cached + capacity <= MAX_CACHED)) {
            block->next = cache[class];
            cache[class] = block;
            cached += capacity;
        }
        unlock_mutex(&lock);
    }
    if (!keep) free(block->start);
}

static void *allocate_zeros(void *context, size_t count, size_t size) {
    size_t bytes;
    void *memory = __builtin_mul_overflow(count, size, &bytes) ? NULL : allocate(context, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

static void *reallocate(void *context, void *old, size_t bytes) {
    void *memory = allocate(context, bytes);
    if (memory && old) {
        memcpy(memory, old, MIN(bytes, ((Block *)old - 1)->used));
        release(context, old, 0);
    }
    return memory;
}

static PyDataMem_Handler recycling = {
    "parallel_ad", 1, {NULL, allocate, allocate_zeros, reallocate, release}};

PyObject *set_allocator(PyObject *module, PyObject *handler) {
    if (!PyCapsule_IsValid(handler, "mem_handler"))
        return PyErr_Format(PyExc_TypeError, "not a NumPy allocator");
    return PyDataMem_SetHandler(handler);
}

static ThreadKey scratch_keys[PURPOSES];

static void free_block(void *block) {
    if (block) free(((Block *)block)->start);
}

char *thread_memory(int purpose, size_t bytes) {
    Block *block = thread_value(scratch_keys[purpose]);
    if (!block || block->capacity < bytes) {
        free_block(block);
        set_thread_value(scratch_keys[purpose], block = new_block(bytes + SMALL + 1));
    }
    return hand_out(block, bytes);
}

static void lock_for_fork(void) { lock_mutex(&lock); }
static void unlock_after_fork(void) { unlock_mutex(&lock); }

int start_memory(PyObject *module) {
    for (int purpose = 0; purpose < PURPOSES; purpose++)
        if (!new_thread_key(&scratch_keys[purpose], free_block)) return PyErr_NoMemory(), -1;
    around_fork(lock_for_fork, unlock_after_fork);
    PyObject *capsule = PyCapsule_New(&recycling, "mem_handler", NULL);
    int status = PyModule_AddObjectRef(module, "recycling_allocator", capsule);
    Py_XDECREF(capsule);
    return status;
}
