/* A NumPy allocator that draws on memory_pool.c, and per-thread scratch memory. */
#include "memory_pool.h"
#include "../platform.h"

enum { SMALL = 2048, LINE = 64 };

/* Every array's memory has its size just before it, which tells where it came from. */
#define SIZE_OF(memory) ((size_t *)(memory))[-1]
enum { SMALL_HEADER = 16 };
_Static_assert(offsetof(Block, shard) + sizeof(int32_t) + sizeof(size_t) <= sizeof(Block), "");

static void *allocate(void *context, size_t bytes) {
    char *memory;
    if (bytes <= SMALL) {
        if (!(memory = malloc(bytes + SMALL_HEADER))) return NULL;
        memory += SMALL_HEADER;
    } else {
        Block *block = bytes > SIZE_MAX / 4 ? NULL : take_block(bytes);
        if (!block) return NULL;
        memory = (char *)(block + 1);
        ASAN_POISON_MEMORY_REGION(memory, block->size - sizeof *block);
        ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    }
    SIZE_OF(memory) = bytes;
    return memory;
}

static void release(void *context, void *memory, size_t bytes) {
    if (!memory) return;
    if (SIZE_OF(memory) <= SMALL) return free((char *)memory - SMALL_HEADER);
    ASAN_POISON_MEMORY_REGION(memory, SIZE_OF(memory));
    give_block((Block *)memory - 1);
}

static void *allocate_zeros(void *context, size_t count, size_t size) {
    size_t bytes;
    void *memory = __builtin_mul_overflow(count, size, &bytes) ? NULL : allocate(context, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

static void *reallocate(void *context, void *old, size_t bytes) {
    void *memory = allocate(context, bytes);
    if (memory && old) {
        memcpy(memory, old, MIN(bytes, SIZE_OF(old)));
        release(context, old, 0);
    }
    return memory;
}

static PyDataMem_Handler recycling = {
    "parallel_ad", 1, {NULL, allocate, allocate_zeros, reallocate, release}};
PyObject *recycling_allocator;

PyObject *set_allocator(PyObject *module, PyObject *handler) {
    if (!PyCapsule_IsValid(handler, "mem_handler"))
        return PyErr_Format(PyExc_TypeError, "not a NumPy allocator");
    return PyDataMem_SetHandler(handler);
}

static ThreadKey scratch_keys[PURPOSES];

/* It lives as long as its thread, so it stays out of the pool. It begins with its capacity. */
char *thread_memory(int purpose, size_t bytes) {
    size_t *kept = thread_value(scratch_keys[purpose]);
    if (!kept || *kept < bytes) {
        free(kept);
        kept = bytes > SIZE_MAX / 4 ? NULL : malloc(bytes + SMALL + 2 * LINE);
        set_thread_value(scratch_keys[purpose], kept);
        if (!kept) return NULL;
        *kept = bytes + SMALL;
    }
    char *memory = (char *)(((uintptr_t)kept + LINE) & -(uintptr_t)LINE);
    ASAN_POISON_MEMORY_REGION(memory, *kept);
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    return memory;
}

int start_memory(PyObject *module) {
    for (int purpose = 0; purpose < PURPOSES; purpose++)
        if (!new_thread_key(&scratch_keys[purpose], free)) return PyErr_NoMemory(), -1;
    start_pool();
    recycling_allocator = PyCapsule_New(&recycling, "mem_handler", NULL);
    return PyModule_AddObjectRef(module, "recycling_allocator", recycling_allocator);
}
