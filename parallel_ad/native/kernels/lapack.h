/* SciPy's LAPACK, once `use_lapack` has been called. Its matrices are stored column by column. */
#pragma once

#include "../extension.h"

typedef void Getrf(int *m, int *n, void *a, int *lda, int *pivots, int *info);
typedef void Getrs(char *trans, int *n, int *columns, void *a, int *lda, int *pivots, void *b,
                   int *ldb, int *info);

enum { GETRF, GETRS, TRTRS, GBSV, POTRF, POTRI, SYEVD, GEQRF, ORGQR, GESDD, ROUTINES };
/* Each routine for float, and for double. */
extern _Atomic(void *) lapack[ROUTINES][2];
extern _Atomic(PyObject *) linalg_error;

/* The two loops of an inline function that takes the size of an element first. */
#define FOR_BOTH_SIZES(name)                               \
    static LOOP(name##_f) { name(4, args, sizes, steps); } \
    static LOOP(name##_d) { name(8, args, sizes, steps); }
#define SIZED(name) \
    INLINE void name(npy_intp size, char **args, const npy_intp *sizes, const npy_intp *steps)
