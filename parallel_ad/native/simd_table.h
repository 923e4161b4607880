/* Instantiates the SIMD kernels for float and double, and lists them.
   The templates see T (the element), V (a vector of them), and F(name), which adds a suffix. */

#define V F(Vector)
#define MASK F(Mask)
#define SIZE ((npy_intp)sizeof(T))
#define LANES (VECTOR_BYTES / SIZE)

#define T float
#define BITS int32_t
#define F(name) name##_f
#define INTRINSIC(name) name##_ps
#include "simd_vector.h"
#include "simd_elementwise.h"
#include "simd_rows.h"
#include "simd_matmul.h"
#include "simd_products.h"
#include "simd_sparse.h"
#undef T
#undef BITS
#undef F
#undef INTRINSIC

#define T double
#define BITS int64_t
#define F(name) name##_d
#define INTRINSIC(name) name##_pd
#include "simd_vector.h"
#include "simd_elementwise.h"
#include "simd_rows.h"
#include "simd_matmul.h"
#include "simd_products.h"
#include "simd_sparse.h"

const Loop TABLE[] = {
    BOTH(chain, NULL, 2, "fff", "ddd"),
    BOTH(mutual_chain, NULL, 2, "fff", "ddd"),
    BOTH(chain_divide, NULL, 2, "fff", "ddd"),
    BOTH(gate, NULL, 3, "ffff", "dddd"),
    BOTH(select, NULL, 3, "?fff", "?ddd"),
    BOTH(copy, NULL, 1, "ff", "dd"),
    BOTH(sigmoid, NULL, 1, "ff", "dd"),
    BOTH(sigmoid_grad, NULL, 2, "fff", "ddd"),
    BOTH(tanh_grad, NULL, 2, "fff", "ddd"),
    BOTH(gelu, NULL, 1, "ff", "dd"),
    BOTH(gelu_slope, NULL, 1, "ff", "dd"),
    BOTH(adam, NULL, 10, "fffffffffffff", "ddddddddddddd"),
    BOTH(row_sum, "(n)->()", 1, "ff", "dd"),
    BOTH(row_max, "(n)->()", 1, "ff", "dd"),
    BOTH(row_min, "(n)->()", 1, "ff", "dd"),
    BOTH(softmax, "(n)->(n)", 1, "ff", "dd"),
    BOTH(log_softmax, "(n)->(n)", 1, "ff", "dd"),
    BOTH(softmax_grad, "(n),(n)->(n)", 2, "fff", "ddd"),
    BOTH(log_softmax_grad, "(n),(n)->(n)", 2, "fff", "ddd"),
    BOTH(normalize, "(n),()->(n)", 2, "fff", "ddd"),
    BOTH(normalize_grad, "(n),(n),()->(n)", 3, "ffff", "dddd"),
    BOTH(sparse_row, "(v),(p),(k),(m,n),(),(),()->(n)", 7, "fiifii?f", "diidii?d"),
    BOTH(row_dot, "(m,n),(p,n),(),()->()", 4, "ffiif", "ddiid"),
    BOTH(matmul, "(m,k),(k,n)->(m,n)", 2, "fff", "ddd"),
    BOTH(matmul_add, "(m,k),(k,n),(m,n)->(m,n)", 3, "ffff", "dddd"),
    BOTH(chain_matmul, "(m,k),(k,n)->(m,n)", 2, "fff", "ddd"),
    BOTH(chain_matmul_add, "(m,k),(k,n),(m,n)->(m,n)", 3, "ffff", "dddd"),
    {NULL},
};
