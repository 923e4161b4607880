/* Instantiates the SIMD kernels for float and double, and lists them.
   The templates see T (the element), V (a vector of them), and F(name), which adds a suffix. */

#include "../operands.h"
#include "../sliding.h"

#define V F(Vector)
#define MASK F(Mask)
#define SIZE ((npy_intp)sizeof(T))
#define LANES (VECTOR_BYTES / SIZE)
#define LINE (64 / SIZE) /* Elements in a cache line. */

#define T float
#define BITS int32_t
#define UNSIGNED uint32_t
#define F(name) name##_f
#define INTRINSIC(name) name##_ps
#include "kernels.h"
#undef T
#undef BITS
#undef UNSIGNED
#undef F
#undef INTRINSIC

#define T double
#define BITS int64_t
#define UNSIGNED uint64_t
#define F(name) name##_d
#define INTRINSIC(name) name##_pd
#include "kernels.h"
#undef T

#include "kernels.h"
