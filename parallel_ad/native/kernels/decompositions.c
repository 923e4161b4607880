/* Decompositions, inverses and determinants. kernels/factors.py says what each kernel computes.

   Like NumPy's, they work in double precision whatever the dtype. */
#include "lapack.h"

#include <float.h>

typedef void Syevd(char *job, char *triangle, int *n, double *a, int *lda, double *values,
                   double *work, int *lwork, int *iwork, int *liwork, int *info);
typedef void Geqrf(int *m, int *n, double *a, int *lda, double *tau, double *work, int *lwork,
                   int *info);
typedef void Orgqr(int *m, int *n, int *k, double *a, int *lda, double *tau, double *work,
                   int *lwork, int *info);
typedef void Gesdd(char *job, int *m, int *n, double *a, int *lda, double *s, double *u, int *ldu,
                   double *vt, int *ldvt, double *work, int *lwork, int *iwork, int *info);
#define CALL(Type, routine) ((Type *)lapack[routine][1])

INLINE void load(Block m, double *to) { copy_block(m, by_columns(to, 8, m.rows, m.columns)); }
INLINE void store(double *from, npy_intp height, Block m) { copy_block(rows_in(by_columns(from, 8, height, m.columns), 0, m.rows), m); }

static void fill(double *x, npy_intp count, double value) {
    for (npy_intp i = 0; i < count; i++) x[i] = value;
}

static bool all_finite(const double *x, npy_intp count) {
    bool finite = true;
    for (npy_intp i = 0; i < count; i++) finite &= isfinite(x[i]) != 0;
    return finite;
}

/* Whether there is work to do, of a size that LAPACK's integers can count. */
static bool is_work(npy_intp count, npy_intp m, npy_intp n) {
    if (!count || !m || !n) return false;
    const bool possible = lapack[GESDD][1] && m <= INT_MAX / 8 / n;
    if (!possible) report(PyExc_MemoryError, "LAPACK takes matrices of at most 2**28 elements.");
    return possible;
}

static double *doubles(npy_intp count) {
    double *memory = (double *)thread_memory(FOR_MATRICES, (count + 1) * sizeof(double));
    if (!memory) report_no_memory();
    return memory;
}

static void finish(int info, const char *message) {
    feclearexcept(FE_ALL_EXCEPT);
    if (info) report(linalg_error, "%s", message);
}

INLINE int factor_cholesky(Block given, Block a) {
    const npy_intp n = a.rows;
    if (n >= SMALLEST_IN_BLOCKS) return cholesky_in_blocks(given, a);
    load(flipped(given), (double *)a.data);
    const int info = cholesky_by_lapack(a);
    for (npy_intp i = 0; i < n; i++) fill((double *)address_in(a, i, i + 1), n - i - 1, 0);
    return info;
}

SIZED(cholesky) {
    const npy_intp n = sizes[1];
    if (!is_work(sizes[0], n, n)) return;
    const bool direct = size == 8 && steps[4] == 8 * n && steps[5] == 8;
    double *memory = doubles(direct ? 0 : n * n);
    int info = 0;
    for (npy_intp r = 0; memory && r < sizes[0] && !info; r++) {
        const Block out = OPERAND(1, n, n, steps[4], steps[5]), a = by_rows(direct ? out.data : (char *)memory, 8, n, n);
        info = factor_cholesky(OPERAND(0, n, n, steps[2], steps[3]), a);
        if (!direct) copy_block(a, out);
    }
    finish(info, "Matrix is not positive definite");
}

/* To LAPACK, the lower triangle of a matrix in C order is an upper one. */
INLINE void invert_small_factor(Block factor, Block inverse, double *a) {
    int n = (int)factor.rows, info;
    load(flipped(factor), a);
    CALL(Potrf, POTRI)("U", &n, a, &n, &info);
    for (int i = 1; i < n; i++)
        for (int j = 0; j < i; j++) a[i + j * n] = a[j + i * n];
    if ((char *)a != inverse.data) store(a, n, flipped(inverse));
}

/* Each narrow strip of the inverse reads both triangles, which is quickest along their rows. */
static void invert_large_factor(Block factor, Block inverse, double *memory, bool direct) {
    const npy_intp n = factor.rows;
    const Block upper = by_rows(memory, 8, n, n), lower = direct ? factor : by_rows(memory + n * n, 8, n, n);
    if (!direct) copy_block(factor, lower);
    copy_block(flipped(lower), upper);
    solve_in_blocks(&(System){{lower}, {upper, true}, .x = inverse, .symmetric = true});
}

SIZED(cholesky_inverse) {
    const npy_intp n = sizes[1];
    if (!is_work(sizes[0], n, n)) return;
    const bool direct = size == 8 && steps[3] == 8, in_place = size == 8 && steps[4] == 8 * n && steps[5] == 8;
    double *memory = doubles((direct ? 1 : 2) * n * n);
    bool singular = false;
    for (npy_intp r = 0; memory && r < sizes[0]; r++) {
        const Block factor = OPERAND(0, n, n, steps[2], steps[3]), out = OPERAND(1, n, n, steps[4], steps[5]);
        if ((singular = has_zero_on_diagonal(factor))) break;
        if (n < SMALLEST_IN_BLOCKS) invert_small_factor(factor, out, in_place ? (double *)out.data : memory);
        else invert_large_factor(factor, out, memory, direct);
    }
    finish(singular, "Matrix is not positive definite");
}

/* Overwrites `a` with its LU factors. The product keeps its exponent apart, against overflow. */
static double factored_determinant(int n, double *a, int *pivots) {
    int exponent = 0, more;
    double product = 1;
    factor_lu(by_columns(a, 8, n, n), pivots);
    for (npy_intp i = 0; i < n; i++) {
        const double pivot = pivots[i] == i + 1 ? a[i + i * n] : -a[i + i * n];
        if (pivot == 0) return 0;
        product = frexp(product * pivot, &more);
        exponent += isfinite(product) ? more : 0;
    }
    return ldexp(product, exponent);
}

SIZED(inverse) {
    const npy_intp n = sizes[1];
    double *a = is_work(sizes[0], n, n) ? doubles(2 * n * n + n) : NULL;
    if (!a) return;
    const Block factors = by_columns(a, 8, n, n);
    int *pivots = (int *)(a + 2 * n * n);
    bool singular = false;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        copy_block(OPERAND(0, n, n, steps[2], steps[3]), factors);
        if ((singular = factor_lu(factors, pivots))) break;
        solve_with_lu(factors, pivots, false, (Block){0}, OPERAND(1, n, n, steps[4], steps[5]), (char *)(a + n * n));
    }
    finish(singular, "Singular matrix");
}

SIZED(determinant) {
    const npy_intp n = sizes[1];
    double *a = is_work(sizes[0], n, n) ? doubles(n * n + n) : NULL;
    for (npy_intp r = 0; a && r < sizes[0]; r++) {
        load(OPERAND(0, n, n, steps[2], steps[3]), a);
        set_in(OPERAND(1, 1, 1, 0, 0), 0, 0, factored_determinant((int)n, a, (int *)(a + n * n)));
    }
    feclearexcept(FE_ALL_EXCEPT);
}

/* The length of gesdd's workspace, when V has `height` rows. */
static int svd_workspace(char *job, int m, int n, int height) {
    double wanted = 0;
    int query = -1, info;
    CALL(Gesdd, GESDD)(job, &m, &n, NULL, &m, NULL, NULL, &m, NULL, &height, &wanted, &query,
                       &query, &info);
    return (int)wanted;
}

SIZED(cofactors) {
    const npy_intp n = sizes[1], area = n * n;
    if (!is_work(sizes[0], n, n)) return;
    int order = (int)n, length = svd_workspace("A", order, order, order), info = 0;
    double *a = doubles(4 * area + 5 * n + length);
    if (!a) return;
    double *x = a + area, *u = x + area, *vt = u + area, *s = vt + area, *work = s + n;
    int *integers = (int *)(work + length);
    for (npy_intp r = 0; r < sizes[0] && !info; r++) {
        const Block given = OPERAND(0, n, n, steps[2], steps[3]);
        const Block adjugate = flipped(OPERAND(1, n, n, steps[4], steps[5]));
        load(given, a);
        const bool finite = all_finite(a, area);
        const double value = factored_determinant(order, a, integers);
        solve_with_lu(by_columns(a, 8, n, n), integers, false, (Block){0}, by_columns(x, 8, n, n), (char *)u);
        for (npy_intp i = 0; i < area; i++) x[i] *= finite ? value : NAN;
        /* The SVD is slower, but divides by nothing. */
        if (finite && !(fabs(value) >= DBL_MIN && all_finite(x, area))) {
            load(given, a);
            CALL(Gesdd, GESDD)("A", &order, &order, a, &order, s, u, &order, vt, &order, work,
                               &length, integers, &info);
            double turn = factored_determinant(order, memcpy(a, u, area * sizeof *a), integers);
            turn *= factored_determinant(order, memcpy(a, vt, area * sizeof *a), integers);
            fill(x, area, 0);
            for (npy_intp k = 0; k < n; k++) {
                double others = copysign(1, turn);
                for (npy_intp i = 0; i < n; i++) others *= i == k ? 1 : s[i];
                for (npy_intp j = 0; others != 0 && j < n; j++)
                    for (npy_intp i = 0; i < n; i++)
                        x[i + j * n] += vt[k + i * n] * others * u[j + k * n];
            }
        }
        store(x, n, adjugate);
    }
    finish(info, "SVD did not converge");
}

SIZED(eigh) {
    const npy_intp n = sizes[1];
    if (!is_work(sizes[0], n, n)) return;
    double wanted = 0;
    int order = (int)n, query = -1, count = 0, info = 0;
    CALL(Syevd, SYEVD)("V", "L", &order, NULL, &order, NULL, &wanted, &query, &count, &query, &info);
    int length = (int)wanted;
    double *a = doubles(n * n + n + length + count);
    if (!a) return;
    double *values = a + n * n, *work = values + n;
    for (npy_intp r = 0; r < sizes[0] && !info; r++) {
        load(OPERAND(0, n, n, steps[4], steps[5]), a);
        CALL(Syevd, SYEVD)("V", args[1][r * steps[1]] ? "L" : "U", &order, a, &order, values, work,
                           &length, (int *)(work + length), &count, &info);
        store(values, n, OPERAND(2, n, 1, steps[6], 0));
        store(a, n, OPERAND(3, n, n, steps[7], steps[8]));
    }
    finish(info, "Eigenvalues did not converge");
}

/* The shapes of the results say whether they are complete, so the flag is not read. */
SIZED(qr) {
    const npy_intp m = sizes[1], n = sizes[2], k = sizes[3], widest = n > k ? n : k;
    if (!n || !is_work(sizes[0], m, widest)) return;
    if (k != m && k != MIN(m, n)) return report(PyExc_ValueError, "qr got results of a wrong shape.");
    int rows = (int)m, columns = (int)n, kept = (int)k, steps_taken = (int)MIN(m, n), info = 0;
    int length = (int)MIN(64 * widest, INT_MAX);
    double *a = doubles(m * widest + k * n + steps_taken + length);
    if (!a) return;
    double *upper = a + m * widest, *tau = upper + k * n, *work = tau + steps_taken;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        load(OPERAND(0, m, n, steps[4], steps[5]), a);
        CALL(Geqrf, GEQRF)(&rows, &columns, a, &rows, tau, work, &length, &info);
        for (npy_intp j = 0; j < n; j++)
            for (npy_intp i = 0; i < k; i++) upper[i + j * k] = i <= j ? a[i + j * m] : 0;
        CALL(Orgqr, ORGQR)(&rows, &kept, &steps_taken, a, &rows, tau, work, &length, &info);
        store(a, m, OPERAND(2, m, k, steps[6], steps[7]));
        store(upper, k, OPERAND(3, k, n, steps[8], steps[9]));
    }
    feclearexcept(FE_ALL_EXCEPT);
}

SIZED(svd) {
    const npy_intp m = sizes[1], n = sizes[2], p = sizes[3], k = sizes[4], q = sizes[5];
    const bool full = p == m && q == n;
    if (!is_work(sizes[0], m, n) || !is_work(1, m, p) || !is_work(1, q, n)) return;
    if (k != MIN(m, n) || !(full || (p == k && q == k)))
        return report(PyExc_ValueError, "svd got results of a wrong shape.");
    char *job = full ? "A" : "S";
    int rows = (int)m, columns = (int)n, height = (int)q, info = 0;
    int length = svd_workspace(job, rows, columns, height);
    double *a = doubles(m * n + m * p + q * n + 5 * k + length);
    if (!a) return;
    double *u = a + m * n, *vt = u + m * p, *s = vt + q * n, *work = s + k;
    for (npy_intp r = 0; r < sizes[0] && !info; r++) {
        load(OPERAND(0, m, n, steps[5], steps[6]), a);
        if (all_finite(a, m * n)) {
            CALL(Gesdd, GESDD)(job, &rows, &columns, a, &rows, s, u, &rows, vt, &height, work,
                               &length, (int *)(work + length), &info);
        } else { /* LAPACK may never return from an infinity. */
            for (npy_intp i = 0; i < m * n; i++) info |= isnan(a[i]) != 0;
            fill(u, m * p + q * n + k, NAN);
        }
        store(u, m, OPERAND(2, m, p, steps[7], steps[8]));
        store(s, k, OPERAND(3, k, 1, steps[9], 0));
        store(vt, q, OPERAND(4, q, n, steps[10], steps[11]));
    }
    finish(info, "SVD did not converge");
}

FOR_BOTH_SIZES(cholesky, 2, 1, true, CUBE(sizes[1]) / 4)
FOR_BOTH_SIZES(cholesky_inverse, 2, 1, true, CUBE(sizes[1]) / 2)
FOR_BOTH_SIZES(inverse, 2, 1, true, 1.5 * CUBE(sizes[1]))
FOR_BOTH_SIZES(determinant, 2, 1, true, CUBE(sizes[1]) / 2)
FOR_BOTH_SIZES(cofactors, 2, 1, true, 1.5 * CUBE(sizes[1]))
FOR_BOTH_SIZES(eigh, 4, 1, false, 12 * CUBE(sizes[1]))
FOR_BOTH_SIZES(qr, 4, 3, false, 4 * (sizes[2] + 64.0) * sizes[1] * sizes[3])
FOR_BOTH_SIZES(svd, 5, 5, false, 24 * (sizes[4] + 64.0) * sizes[1] * sizes[2])

const Loop decomposition_loops[] = {
    BOTH(cholesky, "(n,n)->(n,n)", 1, "ff", "dd"),
    BOTH(cholesky_inverse, "(n,n)->(n,n)", 1, "ff", "dd"),
    BOTH(inverse, "(n,n)->(n,n)", 1, "ff", "dd"),
    BOTH(determinant, "(n,n)->()", 1, "ff", "dd"),
    BOTH(cofactors, "(n,n)->(n,n)", 1, "ff", "dd"),
    BOTH(eigh, "(n,n),()->(n),(n,n)", 2, "f?ff", "d?dd"),
    BOTH(qr, "(m,n),()->(m,k),(k,n)", 2, "f?ff", "d?dd"),
    BOTH(svd, "(m,n),()->(m,p),(k),(q,n)", 2, "f?fff", "d?ddd"),
    {NULL},
};
