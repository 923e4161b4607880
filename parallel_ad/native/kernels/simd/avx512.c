/* The SIMD kernels, compiled for AVX-512. */
#include "../loops.h"

#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx2,fma,avx512f,avx512dq,avx512bw,avx512vl"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512f,avx512dq,avx512bw,avx512vl")
#endif

#define VECTOR_BYTES 64
#define TABLE avx512_loops
#define BLOCKS avx512_blocks
#include "table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
