/* Decompositions, inverses and determinants. kernels/factors.py says what each kernel computes.

   Like NumPy's, they work in double precision whatever the dtype. */
#include "lapack.h"

#include <float.h>

typedef void Potrf(char *triangle, int *n, double *a, int *lda, int *info);
typedef void Syevd(char *job, char *triangle, int *n, double *a, int *lda, double *values,
                   double *work, int *lwork, int *iwork, int *liwork, int *info);
typedef void Geqrf(int *m, int *n, double *a, int *lda, double *tau, double *work, int *lwork,
                   int *info);
typedef void Orgqr(int *m, int *n, int *k, double *a, int *lda, double *tau, double *work,
                   int *lwork, int *info);
typedef void Gesdd(char *job, int *m, int *n, double *a, int *lda, double *s, double *u, int *ldu,
                   double *vt, int *ldvt, double *work, int *lwork, int *iwork, int *info);
#define CALL(Type, routine) ((Type *)lapack[routine][1])

/* One matrix of an operand. */
typedef struct {
    char *data;
    npy_intp size, rows, columns, row, column;
} Matrix;
#define OPERAND(k, rows, columns, row, column) \
    (Matrix) { args[k] + r * steps[k], size, rows, columns, row, column }

INLINE Matrix transposed(Matrix m) {
    return (Matrix){m.data, m.size, m.columns, m.rows, m.column, m.row};
}

/* A transposition goes in strips of 8 rows, and so uses whole cache lines on both sides. */
#define FOR_ELEMENTS(m)                                                            \
    const npy_intp strip = m.row == m.size ? m.rows : 8;                           \
    for (npy_intp top = 0; top < m.rows; top += strip)                             \
        for (npy_intp j = 0; j < m.columns; j++)                                   \
            for (npy_intp i = top, end = MIN(top + strip, m.rows); i < end; i++)

static void load(Matrix m, double *to) {
    FOR_ELEMENTS(m) {
        const char *from = m.data + i * m.row + j * m.column;
        to[i + j * m.rows] = m.size == 8 ? *(const double *)from : *(const float *)from;
    }
}

static void store(const double *from, npy_intp height, Matrix m) {
    FOR_ELEMENTS(m) {
        char *to = m.data + i * m.row + j * m.column;
        if (m.size == 8)
            *(double *)to = from[i + j * height];
        else
            *(float *)to = (float)from[i + j * height];
    }
}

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
    double *memory = (double *)thread_memory(FOR_KERNEL, (count + 1) * sizeof(double));
    if (!memory) report_no_memory();
    return memory;
}

static void finish(int info, const char *message) {
    feclearexcept(FE_ALL_EXCEPT);
    if (info) report(linalg_error, "%s", message);
}

/* To LAPACK, the lower triangle of a matrix in C order is an upper one. */
INLINE void on_triangle(int routine, npy_intp size, char **args, const npy_intp *sizes,
                        const npy_intp *steps) {
    const npy_intp n = sizes[1];
    if (!is_work(sizes[0], n, n)) return;
    const bool direct = size == 8 && steps[4] == 8 * n && steps[5] == 8;
    double *memory = doubles(direct ? 0 : n * n);
    if (!memory) return;
    int order = (int)n, info = 0;
    for (npy_intp r = 0; r < sizes[0] && !info; r++) {
        const Matrix out = OPERAND(1, n, n, steps[4], steps[5]);
        double *a = direct ? (double *)out.data : memory;
        load(transposed(OPERAND(0, n, n, steps[2], steps[3])), a);
        CALL(Potrf, routine)("U", &order, a, &order, &info);
        for (npy_intp j = 0; routine == POTRF && j < n; j++) fill(a + j * n + j + 1, n - j - 1, 0);
        for (npy_intp left = 0; routine == POTRI && left < n; left += 8)
            for (npy_intp i = left + 1; i < n; i++)
                for (npy_intp j = left; j < MIN(left + 8, i); j++) a[i + j * n] = a[j + i * n];
        if (!direct) store(a, n, transposed(out));
    }
    finish(info, "Matrix is not positive definite");
}

SIZED(cholesky) { on_triangle(POTRF, size, args, sizes, steps); }
SIZED(cholesky_inverse) { on_triangle(POTRI, size, args, sizes, steps); }

/* Overwrites `a` with its LU factors. The product keeps its exponent apart, against overflow. */
static double factored_determinant(int n, double *a, int *pivots) {
    int info, exponent = 0, more;
    double product = 1;
    CALL(Getrf, GETRF)(&n, &n, a, &n, pivots, &info);
    for (npy_intp i = 0; i < n; i++) {
        const double pivot = pivots[i] == i + 1 ? a[i + i * n] : -a[i + i * n];
        if (pivot == 0) return 0;
        product = frexp(product * pivot, &more);
        exponent += isfinite(product) ? more : 0;
    }
    return ldexp(product, exponent);
}

static void invert_factors(int n, double *factors, int *pivots, double *inverse) {
    int info;
    fill(inverse, (npy_intp)n * n, 0);
    for (npy_intp i = 0; i < n; i++) inverse[i + i * n] = 1;
    CALL(Getrs, GETRS)("N", &n, &n, factors, &n, pivots, inverse, &n, &info);
}

SIZED(inverse) {
    const npy_intp n = sizes[1];
    double *a = is_work(sizes[0], n, n) ? doubles(2 * n * n + n) : NULL;
    if (!a) return;
    double *x = a + n * n;
    int *pivots = (int *)(x + n * n), order = (int)n, info = 0;
    for (npy_intp r = 0; r < sizes[0] && !info; r++) {
        load(OPERAND(0, n, n, steps[2], steps[3]), a);
        CALL(Getrf, GETRF)(&order, &order, a, &order, pivots, &info);
        invert_factors(order, a, pivots, x);
        store(x, n, OPERAND(1, n, n, steps[4], steps[5]));
    }
    finish(info, "Singular matrix");
}

SIZED(determinant) {
    const npy_intp n = sizes[1];
    double *a = is_work(sizes[0], n, n) ? doubles(n * n + n) : NULL;
    for (npy_intp r = 0; a && r < sizes[0]; r++) {
        load(OPERAND(0, n, n, steps[2], steps[3]), a);
        const double value = factored_determinant((int)n, a, (int *)(a + n * n));
        store(&value, 1, OPERAND(1, 1, 1, 0, 0));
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
        const Matrix given = OPERAND(0, n, n, steps[2], steps[3]);
        const Matrix adjugate = transposed(OPERAND(1, n, n, steps[4], steps[5]));
        load(given, a);
        const bool finite = all_finite(a, area);
        const double value = factored_determinant(order, a, integers);
        invert_factors(order, a, integers, x);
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

FOR_BOTH_SIZES(cholesky)
FOR_BOTH_SIZES(cholesky_inverse)
FOR_BOTH_SIZES(inverse)
FOR_BOTH_SIZES(determinant)
FOR_BOTH_SIZES(cofactors)
FOR_BOTH_SIZES(eigh)
FOR_BOTH_SIZES(qr)
FOR_BOTH_SIZES(svd)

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
