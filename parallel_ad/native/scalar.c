/* Kernels without SIMD: rarer dtypes, conversions, and LU through LAPACK. */
#include "extension.h"

#include <complex.h>

#define AT(type, k) (*(type *)(args[k] + i * steps[k]))

#define CHAIN(name, type)                                                   \
    static LOOP(name) {                                                     \
        for (npy_intp i = 0; i < sizes[0]; i++)                             \
            AT(type, 2) = AT(type, 0) == 0 ? 0 : AT(type, 0) * AT(type, 1); \
    }
CHAIN(chain_g, long double)
CHAIN(chain_F, float complex)
CHAIN(chain_D, double complex)
CHAIN(chain_G, long double complex)

/* `read` is applied to each element. */
#define CONVERT_WITH(read, name, source, target)                                    \
    static LOOP(name) {                                                             \
        const npy_intp n = sizes[0];                                                \
        if (steps[0] == sizeof(source) && steps[1] == sizeof(target)) {             \
            const source *from = (const source *)args[0];                           \
            target *to = (target *)args[1];                                         \
            for (npy_intp i = 0; i < n; i++) to[i] = (target)read from[i];          \
        } else                                                                      \
            for (npy_intp i = 0; i < n; i++) AT(target, 1) = (target)read AT(source, 0); \
    }
#define CONVERT(name, source, target) CONVERT_WITH(, name, source, target)
CONVERT(float_to_double, float, double)
CONVERT(double_to_float, double, float)
/* Any nonzero byte is true. */
CONVERT_WITH(!!, bool_to_float, npy_bool, float)
CONVERT_WITH(!!, bool_to_double, npy_bool, double)
CONVERT(long_to_float, int64_t, float)
CONVERT(long_to_double, int64_t, double)
CONVERT(int_to_long, int, int64_t)
CONVERT(long_to_int, int64_t, int)
CONVERT(int_to_float, int, float)
CONVERT(int_to_double, int, double)
CONVERT(float_to_long, float, int64_t)
CONVERT(double_to_long, double, int64_t)
CONVERT_WITH(!!, bool_to_long, npy_bool, int64_t)
CONVERT(copy_bool, npy_bool, npy_bool)
CONVERT(copy_int, int, int)
CONVERT(copy_long, int64_t, int64_t)
CONVERT(copy_F, float complex, float complex)
CONVERT(copy_D, double complex, double complex)

#define SELECT(name, type)                                                                  \
    static LOOP(name) {                                                                     \
        for (npy_intp i = 0; i < sizes[0]; i++)                                             \
            AT(type, 3) = AT(npy_bool, 0) ? AT(type, 1) : AT(type, 2);                      \
    }
SELECT(select_bool, npy_bool)
SELECT(select_int, int)
SELECT(select_long, int64_t)
SELECT(select_F, float complex)
SELECT(select_D, double complex)

/* How many products have overflowed or made a NaN in the runner, where NumPy cannot see it. */
_Atomic int64_t unreported_products;

static LOOP(unreported_since) {
    for (npy_intp i = 0; i < sizes[0]; i++) AT(int64_t, 1) = unreported_products - AT(int64_t, 0);
}

typedef void Getrf(int *m, int *n, void *a, int *lda, int *pivots, int *info);
typedef void Getrs(char *trans, int *n, int *columns, void *a, int *lda, int *pivots, void *b,
                   int *ldb, int *info);
static _Atomic(void *) lapack[4];

PyObject *use_lapack(PyObject *module, PyObject *capsules) {
    static const char *names[] = {"sgetrf", "dgetrf", "sgetrs", "dgetrs"};
    for (int k = 0; k < 4; k++) {
        PyObject *capsule = PyMapping_GetItemString(capsules, names[k]);
        void *routine = capsule ? PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)) : NULL;
        Py_XDECREF(capsule);
        if (!routine) return NULL;
        lapack[k] = routine;
    }
    Py_RETURN_NONE;
}

/* In strips of 8 rows, so that a transposition uses whole cache lines on both sides. */
INLINE void copy_matrix(npy_intp size, npy_intp rows, npy_intp columns, const char *from,
                        npy_intp from_row, npy_intp from_column, char *to, npy_intp to_row,
                        npy_intp to_column) {
    for (npy_intp top = 0; top < rows; top += 8)
        for (npy_intp j = 0; j < columns; j++)
            for (npy_intp i = top; i < MIN(top + 8, rows); i++)
                memcpy(to + i * to_row + j * to_column, from + i * from_row + j * from_column,
                       size);
}

INLINE void factor(npy_intp size, char **args, const npy_intp *sizes, const npy_intp *steps) {
    const npy_intp n = sizes[1], column = n * size;
    Getrf *getrf = (Getrf *)lapack[size == 8];
    const bool direct = steps[5] == size && steps[6] == column;
    if (!n || !sizes[0]) return;
    char *memory =
        n > INT_MAX ? NULL : thread_memory(FOR_KERNEL, (direct ? 0 : n * column) + n * sizeof(int));
    if (!memory || !getrf) return report_no_memory();
    int *pivots = (int *)(memory + (direct ? 0 : n * column)), order = (int)n, info;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        char *out = args[1] + r * steps[1], *work = direct ? out : memory;
        copy_matrix(size, n, n, args[0] + r * steps[0], steps[3], steps[4], work, size, column);
        getrf(&order, &order, work, &order, pivots, &info);
        if (!direct) copy_matrix(size, n, n, work, size, column, out, steps[5], steps[6]);
        for (npy_intp i = 0; i < n; i++)
            *(int *)(args[2] + r * steps[2] + i * steps[7]) = pivots[i] - 1;
    }
    feclearexcept(FE_ALL_EXCEPT);
}

INLINE void solve(npy_intp size, char **args, const npy_intp *sizes, const npy_intp *steps) {
    const npy_intp n = sizes[1], k = sizes[2], column = n * size;
    Getrs *getrs = (Getrs *)lapack[2 + (size == 8)];
    const bool direct = steps[5] == size && steps[6] == column;
    const npy_intp matrices = (k + (direct ? 0 : n)) * column;
    if (!n || !k || !sizes[0]) return;
    char *x =
        n > INT_MAX || k > INT_MAX ? NULL : thread_memory(FOR_KERNEL, matrices + n * sizeof(int));
    if (!x || !getrs) return report_no_memory();
    int *pivots = (int *)(x + matrices), order = (int)n, columns = (int)k, info;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        char *given = args[0] + r * steps[0], *factors = direct ? given : x + k * column;
        if (!direct) copy_matrix(size, n, n, given, steps[5], steps[6], factors, size, column);
        /* Python refuses bad pivots, but another thread could change them after it has looked. */
        for (npy_intp i = 0; i < n; i++)
            pivots[i] =
                (int)MIN((npy_intp) * (volatile unsigned *)(args[1] + r * steps[1] + i * steps[7]),
                         n - 1) +
                1;
        copy_matrix(size, n, k, args[2] + r * steps[2], steps[8], steps[9], x, size, column);
        getrs(args[3][r * steps[3]] ? "T" : "N", &order, &columns, factors, &order, pivots, x,
              &order, &info);
        copy_matrix(size, n, k, x, size, column, args[4] + r * steps[4], steps[10], steps[11]);
    }
    feclearexcept(FE_ALL_EXCEPT);
}

static LOOP(factor_f) { factor(4, args, sizes, steps); }
static LOOP(factor_d) { factor(8, args, sizes, steps); }
static LOOP(solve_f) { solve(4, args, sizes, steps); }
static LOOP(solve_d) { solve(8, args, sizes, steps); }

const Loop scalar_loops[] = {
    {"chain", NULL, 2, "ggg", chain_g},
    {"chain", NULL, 2, "FFF", chain_F},
    {"chain", NULL, 2, "DDD", chain_D},
    {"chain", NULL, 2, "GGG", chain_G},
    {"copy", NULL, 1, "fd", float_to_double},
    {"copy", NULL, 1, "df", double_to_float},
    {"copy", NULL, 1, "?f", bool_to_float},
    {"copy", NULL, 1, "?d", bool_to_double},
    {"copy", NULL, 1, "qf", long_to_float},
    {"copy", NULL, 1, "qd", long_to_double},
    {"copy", NULL, 1, "iq", int_to_long},
    {"copy", NULL, 1, "qi", long_to_int},
    {"copy", NULL, 1, "if", int_to_float},
    {"copy", NULL, 1, "id", int_to_double},
    {"copy", NULL, 1, "fq", float_to_long},
    {"copy", NULL, 1, "dq", double_to_long},
    {"copy", NULL, 1, "?q", bool_to_long},
    {"copy", NULL, 1, "??", copy_bool},
    {"copy", NULL, 1, "ii", copy_int},
    {"copy", NULL, 1, "qq", copy_long},
    {"copy", NULL, 1, "FF", copy_F},
    {"copy", NULL, 1, "DD", copy_D},
    {"select", NULL, 3, "????", select_bool},
    {"select", NULL, 3, "?iii", select_int},
    {"select", NULL, 3, "?qqq", select_long},
    {"select", NULL, 3, "?FFF", select_F},
    {"select", NULL, 3, "?DDD", select_D},
    {"unreported_since", NULL, 1, "qq", unreported_since},
    {"lu_factor", "(n,n)->(n,n),(n)", 1, "ffi", factor_f},
    {"lu_factor", "(n,n)->(n,n),(n)", 1, "ddi", factor_d},
    {"lu_solve", "(n,n),(n),(n,k),()->(n,k)", 4, "fif?f", solve_f},
    {"lu_solve", "(n,n),(n),(n,k),()->(n,k)", 4, "did?d", solve_d},
    {NULL},
};
