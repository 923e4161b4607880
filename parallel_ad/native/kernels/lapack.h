/* Linear algebra: SciPy's LAPACK, once `use_lapack` has been called, and our own ways for large matrices. */
#pragma once

#include "batches.h"
#include "numbers.h"

typedef void Potrf(char *triangle, int *n, double *a, int *lda, int *info);
typedef void Getrf(int *m, int *n, void *a, int *lda, int *pivots, int *info);
typedef void Getrs(char *trans, int *n, int *columns, void *a, int *lda, int *pivots, void *b,
                   int *ldb, int *info);

enum { GETRF, GETRS, TRTRS, GBSV, POTRF, POTRI, SYEVD, GEQRF, ORGQR, GESDD, ROUTINES };
/* Each routine for float and double, and then for the complex types. Their matrices are stored column by column. */
extern _Atomic(void *) lapack[ROUTINES][4];
#define ROUTINE(which, size, parts) lapack[which][((size) == 8) + 2 * ((parts) == 2)]
extern _Atomic(PyObject *) linalg_error;

/* Whether there is work to do, of a size that LAPACK's integers can count. */
bool is_work(npy_intp count, npy_intp m, npy_intp n);

/* Smaller matrices go to LAPACK whole, as complex ones do. */
enum { SMALLEST_IN_BLOCKS = 128 };
/* One column is solved as fast as the matrix is read, and only a long read repays sharing. */
INLINE bool is_solved_in_blocks(int parts, npy_intp n, npy_intp columns) {
    return parts == 1 && n >= (columns > 1 ? SMALLEST_IN_BLOCKS : 2048);
}
/* Large blocks make quicker products, and small ones leave less that cannot be shared. */
INLINE npy_intp block_for(npy_intp n) { return n < 800 ? 48 : n < 2400 ? 96 : LARGEST_BLOCK; }

/* In place, in contiguous rows of doubles, whose lower triangle is to LAPACK an upper one. */
INLINE int cholesky_by_lapack(int parts, Block a) {
    int order = (int)a.rows, pitch = (int)(a.row / a.size / parts), info;
    ((Potrf *)ROUTINE(POTRF, 8, parts))("U", &order, (double *)a.data, &pitch, &info);
    return info;
}

/* The lower factor goes to `a`. As from LAPACK, a status other than 0 means that there is none. */
int cholesky_in_blocks(Block given, Block a);

/* In place, in contiguous columns. Pivots count from 1. True if the matrix is singular. */
INLINE bool lu_by_lapack(int parts, Block a, int *pivots) {
    int rows = (int)a.rows, columns = (int)a.columns, pitch = (int)(a.column / a.size / parts), info;
    ((Getrf *)ROUTINE(GETRF, a.size, parts))(&rows, &columns, a.data, &pitch, pivots, &info);
    return info;
}

bool lu_in_blocks(Block a, int *pivots);
INLINE bool factor_lu(int parts, Block a, int *pivots) {
    return parts == 2 || a.rows < SMALLEST_IN_BLOCKS ? lu_by_lapack(parts, a, pivots) : lu_in_blocks(a, pivots);
}

/* x[order_of_x] = inv(second) @ inv(first) @ b[order_of_b]. Without data, `second` and `b` are the identity. */
typedef struct {
    Triangle first, second;
    Block b, x;
    const int *order_of_b, *order_of_x;
    /* If `first` is lower, `second` is its transpose, and `b` is the identity. */
    bool symmetric;
} System;
void solve_in_blocks(const System *system);

void solve_large_with_lu(Block factors, int *pivots, bool transposed, Block b, Block x);

/* With the results of `factor_lu`. `pivots` has room for as many more, and `b` may lack data, as above.
   A small system is solved in `work`, which holds as many of the factors' elements as `x` has. */
INLINE void solve_with_lu(int parts, Block factors, int *pivots, bool transposed, Block b, Block x, char *work) {
    if (is_solved_in_blocks(parts, x.rows, x.columns)) return solve_large_with_lu(factors, pivots, transposed, b, x);
    const Block solved = dense_columns(parts, work, factors.size, x.rows, x.columns);
    if (b.data) copy_numbers(parts, b, solved);
    else memset(work, 0, x.columns * solved.column);
    for (npy_intp i = 0; !b.data && i < x.rows; i++) set_in(solved, i, i, 1);
    int n = (int)x.rows, columns = (int)x.columns, info;
    ((Getrs *)ROUTINE(GETRS, factors.size, parts))(transposed ? "T" : "N", &n, &columns, factors.data, &n, pivots, work, &n, &info);
    copy_numbers(parts, solved, x);
}

/* The loops of a SIZED function, which share a batch among idle workers. One real matrix takes as long
   as `multiply_adds` in a product, which sees `sizes`. With `in_blocks`, a large real one is shared too. */
#define FOR_BOTH_SIZES(name, ...) FOR_DTYPE(name, _f, 4, 1, __VA_ARGS__) FOR_DTYPE(name, _d, 8, 1, __VA_ARGS__)
#define FOR_ALL_FOUR(name, ...) \
    FOR_BOTH_SIZES(name, __VA_ARGS__) FOR_DTYPE(name, _F, 4, 2, __VA_ARGS__) FOR_DTYPE(name, _D, 8, 2, __VA_ARGS__)
#define FOR_DTYPE(name, suffix, size, parts, operands, dimensions, in_blocks, multiply_adds)         \
    static LOOP(name##suffix##_in_turn) { name(size, parts, args, sizes, steps); }                   \
    static LOOP(name##suffix) {                                                                      \
        const double each = 200 + parts * parts * time_of(size, multiply_adds);                      \
        share_batch((Batch){name##suffix##_in_turn, operands, dimensions, args, sizes, steps}, each, \
                    in_blocks && parts == 1 && sizes[1] >= SMALLEST_IN_BLOCKS ? each : 0);           \
    }
/* LAPACK is far from a product's speed on a small matrix. */
#define CUBE(n) (((n) + 64.0) * (n) * (n))
