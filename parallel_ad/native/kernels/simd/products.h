/* The kernels made of matmul.h's product. kernels/products.py says what each computes. */

#include "../../float_mode.h"

#ifndef OPERAND
#define OPERAND(k, first) \
    (Matrix) { args[k] + r *steps[k], steps[first + 2 * k], steps[first + 2 * k + 1] }
#define ELEMENT(x, i, j) (*(T *)((x).data + (i) * (x).row + (j) * (x).column))
#define DENSE(data, columns) (Matrix){(char *)(data), (columns) * SIZE, SIZE}
enum { NONZERO = 1, NOT_FINITE = 2 };
typedef struct {
    char **args;
    const npy_intp *sizes, *steps;
    int operands;
    bool zeros_win;
} ProductBatch;
#endif

static void F(halves)(npy_intp m, npy_intp k, npy_intp n, Matrix a, Matrix b, Matrix addend, Matrix c);

/* A long sum is halved, so that its rounding error grows as that of a pairwise sum does. */
INLINE void F(pairwise_product)(npy_intp m, npy_intp k, npy_intp n, Matrix a, Matrix b,
                                Matrix addend, Matrix c) {
    if (k > (m == 1 || n == 1 ? 2048 : 16384)) F(halves)(m, k, n, a, b, addend, c);
    else F(product)(m, k, n, a, b, addend, c);
}

static void F(halves)(npy_intp m, npy_intp k, npy_intp n, Matrix a, Matrix b, Matrix addend, Matrix c) {
    const npy_intp half = k / 128 * 64;
    T few[64], *first = m * n <= 64 ? few : malloc(m * n * SIZE);
    if (!first) return report_no_memory();
    F(pairwise_product)(m, half, n, a, b, addend, DENSE(first, n));
    F(pairwise_product)(m, k - half, n, from(a, 0, half), from(b, half, 0), (Matrix){0}, c);
    for (npy_intp i = 0; i < m; i++)
        for (npy_intp j = 0; j < n; j++) ELEMENT(c, i, j) += first[i * n + j];
    if (first != few) free(first);
}

/* Tests the bits, so that no floating-point flag is raised. */
INLINE bool F(all_finite)(const char *x, npy_intp x_step, npy_intp n) {
    const BITS exponent = SIZE == 4 ? 0x7f800000 : (BITS)0x7ff0000000000000;
    if (x_step == SIZE) {
        MASK found = {0};
        ALONG_ROW(found |= ((MASK)GET(x, 0) & exponent) == exponent);
        return !F(any)(found);
    }
    BITS largest = 0, bits;
    for (; n--; x += x_step) {
        memcpy(&bits, x, SIZE);
        largest = (bits & exponent) > largest ? bits & exponent : largest;
    }
    return largest != exponent;
}

/* An infinity or NaN in an operand spoils a whole row or column of the product `c`, and so shows
   in its first column or row. */
INLINE bool F(is_spoilt)(npy_intp m, npy_intp n, Matrix c) {
    if (!m || !n) return false;
    if (n > 1 && !F(all_finite)(c.data, c.column, n)) return true;
    return (m > 1 || n == 1) && !F(all_finite)(c.data, c.row, m);
}

/* Copies `x` with zeros for what is not finite, and notes what each row and column holds. */
static Matrix F(finite_part)(npy_intp height, npy_intp width, Matrix x, T *copy, char *rows,
                             char *columns) {
    if (llabs(x.row) < llabs(x.column) && height > 1 && x.row)
        return transposed(F(finite_part)(width, height, transposed(x), copy, columns, rows));
    for (npy_intp i = 0; i < height; i++) {
        char row = 0;
        for (npy_intp j = 0; j < width; j++) {
            const T value = ELEMENT(x, i, j);
            const char holds = (value != 0) * NONZERO | !isfinite(value) * NOT_FINITE;
            copy[i * width + j] = isfinite(value) ? value : 0;
            row |= holds, columns[j] |= holds;
        }
        rows[i] = row;
    }
    return DENSE(copy, width);
}

/* The product in which zeros win: that of the finite parts, plus the other terms that have no
   zero factor. Where a mask was meant to hide the NaNs, there are no such terms. */
static __attribute__((noinline)) void F(mend)(npy_intp m, npy_intp k, npy_intp n, Matrix a,
                                              Matrix b, Matrix addend, Matrix c) {
    npy_intp *live = calloc(k * sizeof *live + (m + n) * k * SIZE + m + 2 * k + n, 1), count = 0;
    if (!live) return report_no_memory();
    T *copy_a = (T *)(live + k), *copy_b = copy_a + m * k;
    char *rows = (char *)(copy_b + k * n), *left = rows + m, *right = left + k, *columns = right + k;
    F(pairwise_product)(m, k, n, F(finite_part)(m, k, a, copy_a, rows, left),
                        F(finite_part)(k, n, b, copy_b, right, columns), addend, c);
    for (npy_intp at = 0; at < k; at++)
        if (left[at] & right[at] & NONZERO && (left[at] | right[at]) & NOT_FINITE) live[count++] = at;
    for (npy_intp i = 0; count && i < m; i++)
        for (npy_intp j = 0; j < n; j++) {
            if (!(rows[i] & columns[j] & NONZERO && (rows[i] | columns[j]) & NOT_FINITE)) continue;
            T *sum = &ELEMENT(c, i, j);
            for (npy_intp at = 0; at < count && !isnan(*sum); at++) {
                const T x = ELEMENT(a, i, live[at]), y = ELEMENT(b, live[at], j);
                if (x != 0 && y != 0 && !(isfinite(x) && isfinite(y))) *sum += x * y;
            }
        }
    free(live);
    feclearexcept(FE_INVALID);
}

/* Keeps only the flags that the results confirm: an infinity times the zeros of unused lanes is
   no fault of the product. In the runner they are moved, or each later product would be reviewed. */
static __attribute__((noinline)) void F(review_flags)(char **args, const npy_intp *sizes,
                                                      const npy_intp *steps, int operands) {
    bool infinity = false, nan = false;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Matrix c = OPERAND((operands - 1), operands);
        for (npy_intp i = 0; i < sizes[1]; i++) {
            if (F(all_finite)(from(c, i, 0).data, c.column, sizes[3])) continue;
            for (npy_intp j = 0; j < sizes[3]; j++)
                infinity |= isinf(ELEMENT(c, i, j)) != 0, nan |= isnan(ELEMENT(c, i, j)) != 0;
        }
    }
    if (infinity && !nan) feclearexcept(FE_INVALID);
    if (!in_runner) return;
    withheld_flags |= fetestexcept(FE_UNDERFLOW | (infinity || nan ? FE_INVALID | FE_OVERFLOW : 0));
    F(forget_flags)();
}

static void F(some_products)(void *argument, Piece piece) {
    const ProductBatch *batch = argument;
    char **const args = batch->args;
    const npy_intp *const steps = batch->steps, m = batch->sizes[1], k = batch->sizes[2], n = batch->sizes[3];
    const int operands = batch->operands;
    const Range own = range_of(piece, batch->sizes[0], 1);
    for (npy_intp r = own.start; r < own.stop; r++) {
        const Matrix a = OPERAND(0, operands), b = OPERAND(1, operands);
        const Matrix addend = operands == 4 ? OPERAND(2, 4) : (Matrix){0};
        const Matrix c = OPERAND((operands - 1), operands);
        F(pairwise_product)(m, k, n, a, b, addend, c);
        if (batch->zeros_win && F(is_spoilt)(m, n, c)) F(mend)(m, k, n, a, b, addend, c);
    }
}

INLINE void F(products)(char **args, const npy_intp *sizes, const npy_intp *steps, int operands,
                        bool zeros_win) {
    ProductBatch batch = {args, sizes, steps, operands, zeros_win};
    const double each = sizes[0] > 1 ? F(product_time)(sizes[1], sizes[2], sizes[3]) + 20 : 0;
    const int pieces = pieces_up_to(sizes[0] * each, sizes[0]);
    /* A few large products are better shared one after another. */
    if (pieces < 2 || pieces_for(each) > pieces) F(some_products)(&batch, (Piece){0, 1});
    else share_pieces(pieces, F(some_products), &batch);
    if (invalid_or_overflowed()) F(review_flags)(args, sizes, steps, operands);
}

static LOOP(F(matmul)) { F(products)(args, sizes, steps, 3, false); }
static LOOP(F(matmul_add)) { F(products)(args, sizes, steps, 4, false); }
static LOOP(F(chain_matmul)) { F(products)(args, sizes, steps, 3, true); }
static LOOP(F(chain_matmul_add)) { F(products)(args, sizes, steps, 4, true); }
