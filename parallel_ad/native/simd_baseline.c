/* The SIMD kernels for any CPU. Matrix products are left to BLAS. */
#include "extension.h"

#define VECTOR_BYTES 16
#define TABLE baseline_loops
#include "simd_table.h"
