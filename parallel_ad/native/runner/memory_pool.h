/* The blocks that memory_pool.c hands out. */
#pragma once
#include "../extension.h"

/* A block outlives its array, which would hide a stray access from the sanitizer. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

/* Stands just before its memory, and fills a cache line. */
typedef struct Block {
    _Alignas(64) size_t size;    /* With this header. */
    struct Block *below, *above; /* Its neighbours in the chunk. */
    struct Block *next, **link;  /* Its place in a list. Only a free block has a link. */
    int32_t padding;             /* In the first block of a chunk, how far it is from what malloc gave. */
    int32_t shard;
} Block;

void start_pool(void);
Block *take_block(size_t bytes);
void give_block(Block *block);
