/* The SIMD kernels for any CPU: NEON on ARM, and SSE2 on x86-64. */
#include "../loops.h"

#define VECTOR_BYTES 16
#define TABLE baseline_loops
#define BLOCKS baseline_blocks
#include "table.h"
