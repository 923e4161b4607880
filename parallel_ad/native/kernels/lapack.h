/* Linear algebra: SciPy's LAPACK, once `use_lapack` has been called, and our own ways for large matrices. */
#pragma once

#include "../extension.h"
#include "batches.h"
#include "matrices.h"

typedef void Potrf(char *triangle, int *n, double *a, int *lda, int *info);
typedef void Getrf(int *m, int *n, void *a, int *lda, int *pivots, int *info);
typedef void Getrs(char *trans, int *n, int *columns, void *a, int *lda, int *pivots, void *b,
                   int *ldb, int *info);

enum { GETRF, GETRS, TRTRS, GBSV, POTRF, POTRI, SYEVD, GEQRF, ORGQR, GESDD, ROUTINES };
/* Each routine for float, and for double. Their matrices are stored column by column. */
extern _Atomic(void *) lapack[ROUTINES][2];
extern _Atomic(PyObject *) linalg_error;

/* Smaller matrices go to LAPACK whole. */
enum { SMALLEST_IN_BLOCKS = 128 };
/* One column is solved as fast as the matrix is read, and only a long read repays sharing. */
INLINE bool is_solved_in_blocks(npy_intp n, npy_intp columns) { return n >= (columns > 1 ? SMALLEST_IN_BLOCKS : 2048); }
/* Large blocks make quicker products, and small ones leave less that cannot be shared. */
INLINE npy_intp block_for(npy_intp n) { return n < 800 ? 48 : n < 2400 ? 96 : LARGEST_BLOCK; }

/* In place, in contiguous rows of doubles, whose lower triangle is to LAPACK an upper one. */
INLINE int cholesky_by_lapack(Block a) {
    int order = (int)a.rows, pitch = (int)(a.row / a.size), info;
    ((Potrf *)lapack[POTRF][1])("U", &order, (double *)a.data, &pitch, &info);
    return info;
}

/* The lower factor goes to `a`. As from LAPACK, a status other than 0 means that there is none. */
int cholesky_in_blocks(Block given, Block a);

/* In place, in contiguous columns. Pivots count from 1. True if the matrix is singular. */
INLINE bool lu_by_lapack(Block a, int *pivots) {
    int rows = (int)a.rows, columns = (int)a.columns, pitch = (int)(a.column / a.size), info;
    ((Getrf *)lapack[GETRF][a.size == 8])(&rows, &columns, a.data, &pitch, pivots, &info);
    return info;
}

bool lu_in_blocks(Block a, int *pivots);
INLINE bool factor_lu(Block a, int *pivots) { return a.rows < SMALLEST_IN_BLOCKS ? lu_by_lapack(a, pivots) : lu_in_blocks(a, pivots); }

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
INLINE void solve_with_lu(Block factors, int *pivots, bool transposed, Block b, Block x, char *work) {
    if (is_solved_in_blocks(x.rows, x.columns)) return solve_large_with_lu(factors, pivots, transposed, b, x);
    const Block solved = by_columns(work, factors.size, x.rows, x.columns);
    if (b.data) copy_block(b, solved);
    else memset(work, 0, x.columns * solved.column);
    for (npy_intp i = 0; !b.data && i < x.rows; i++) set_in(solved, i, i, 1);
    int n = (int)x.rows, columns = (int)x.columns, info;
    ((Getrs *)lapack[GETRS][factors.size == 8])(transposed ? "T" : "N", &n, &columns, factors.data, &n, pivots, work, &n, &info);
    copy_block(solved, x);
}

/* Matrix `r` of an operand. */
#define OPERAND(k, rows, columns, row, column) \
    (Block) { args[k] + r * steps[k], size, rows, columns, row, column }

#define SIZED(name) \
    INLINE void name(npy_intp size, char **args, const npy_intp *sizes, const npy_intp *steps)

/* The two loops of such a function, which share a batch among idle workers. One matrix takes as long
   as `multiply_adds` in a product, which sees `sizes`. With `in_blocks`, a large one is shared too. */
#define FOR_BOTH_SIZES(name, operands, dimensions, in_blocks, multiply_adds) \
    FOR_SIZE(name, _f, 4, operands, dimensions, in_blocks, multiply_adds)    \
    FOR_SIZE(name, _d, 8, operands, dimensions, in_blocks, multiply_adds)
#define FOR_SIZE(name, suffix, size, operands, dimensions, in_blocks, multiply_adds)             \
    static LOOP(name##suffix##_in_turn) { name(size, args, sizes, steps); }                      \
    static LOOP(name##suffix) {                                                                  \
        const double each = 200 + time_of(size, multiply_adds);                                  \
        share_batch((Batch){name##suffix##_in_turn, operands, dimensions, args, sizes, steps}, each, \
                    in_blocks && sizes[1] >= SMALLEST_IN_BLOCKS ? each : 0);                     \
    }
/* LAPACK is far from a product's speed on a small matrix. */
#define CUBE(n) (((n) + 64.0) * (n) * (n))
