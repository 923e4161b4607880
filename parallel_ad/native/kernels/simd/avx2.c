/* The SIMD kernels, compiled for AVX2. */
#include "../loops.h"

#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define VECTOR_BYTES 32
#define TABLE avx2_loops
#define BLOCKS avx2_blocks
#include "table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
