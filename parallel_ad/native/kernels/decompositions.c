/* Decompositions and inverses. kernels/factors.py says what each kernel computes.

   Like NumPy's, they work in double precision whatever the dtype. */
#include "lapack.h"

typedef void Syevd(char *job, char *triangle, int *n, double *a, int *lda, double *values,
                   double *work, int *lwork, int *iwork, int *liwork, int *info);
typedef void Heevd(char *job, char *triangle, int *n, double *a, int *lda, double *values,
                   double *work, int *lwork, double *rwork, int *lrwork, int *iwork, int *liwork, int *info);
typedef void Geqrf(int *m, int *n, double *a, int *lda, double *tau, double *work, int *lwork,
                   int *info);
typedef void Orgqr(int *m, int *n, int *k, double *a, int *lda, double *tau, double *work,
                   int *lwork, int *info);
typedef void Gesdd(char *job, int *m, int *n, double *a, int *lda, double *s, double *u, int *ldu,
                   double *vt, int *ldvt, double *work, int *lwork, int *iwork, int *info);
typedef void ComplexGesdd(char *job, int *m, int *n, double *a, int *lda, double *s, double *u, int *ldu,
                          double *vt, int *ldvt, double *work, int *lwork, double *rwork, int *iwork, int *info);
#define CALL(Type, routine) ((Type *)ROUTINE(routine, 8, parts))

INLINE void load(int parts, Block m, double *to) { copy_numbers(parts, m, dense_columns(parts, to, 8, m.rows, m.columns)); }
INLINE void store(int parts, double *from, npy_intp height, Block m) {
    copy_numbers(parts, rows_in(dense_columns(parts, from, 8, height, m.columns), 0, m.rows), m);
}

static void finish(int info, const char *message) {
    feclearexcept(FE_ALL_EXCEPT);
    if (info) report(linalg_error, "%s", message);
}

INLINE int factor_cholesky(int parts, Block given, Block a) {
    const npy_intp n = a.rows;
    if (parts == 1 && n >= SMALLEST_IN_BLOCKS) return cholesky_in_blocks(given, a);
    load(parts, flipped(given), (double *)a.data);
    const int info = cholesky_by_lapack(parts, a);
    for (npy_intp i = 0; i < n; i++) fill((double *)address_in(a, i, i + 1), parts * (n - i - 1), 0);
    return info;
}

SIZED(cholesky) {
    const npy_intp n = sizes[1];
    if (!is_work(sizes[0], n, n)) return;
    const bool direct = size == 8 && steps[4] == 8 * parts * n && steps[5] == 8 * parts;
    double *memory = doubles(direct ? 0 : parts * n * n);
    int info = 0;
    for (npy_intp r = 0; memory && r < sizes[0] && !info; r++) {
        const Block out = OPERAND(1, n, n, steps[4], steps[5]), a = dense_square(parts, direct ? (double *)out.data : memory, n);
        info = factor_cholesky(parts, OPERAND(0, n, n, steps[2], steps[3]), a);
        if (!direct) copy_numbers(parts, a, out);
    }
    finish(info, "Matrix is not positive definite");
}

/* To LAPACK, the lower triangle of a matrix in C order is an upper one. */
INLINE void invert_small_factor(Block factor, Block inverse, double *a) {
    int n = (int)factor.rows, info;
    load(1, flipped(factor), a);
    ((Potrf *)ROUTINE(POTRI, 8, 1))("U", &n, a, &n, &info);
    for (int i = 1; i < n; i++)
        for (int j = 0; j < i; j++) a[i + j * n] = a[j + i * n];
    if ((char *)a != inverse.data) store(1, a, n, flipped(inverse));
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
        if ((singular = is_singular_triangle(parts, factor))) break;
        if (n < SMALLEST_IN_BLOCKS) invert_small_factor(factor, out, in_place ? (double *)out.data : memory);
        else invert_large_factor(factor, out, memory, direct);
    }
    finish(singular, "Matrix is not positive definite");
}

SIZED(inverse) {
    const npy_intp n = sizes[1], area = parts * n * n;
    double *a = is_work(sizes[0], n, n) ? doubles(2 * area + n) : NULL;
    if (!a) return;
    const Block factors = dense_columns(parts, a, 8, n, n);
    int *pivots = (int *)(a + 2 * area);
    bool singular = false;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        copy_numbers(parts, OPERAND(0, n, n, steps[2], steps[3]), factors);
        if ((singular = factor_lu(parts, factors, pivots))) break;
        solve_with_lu(parts, factors, pivots, false, (Block){0}, OPERAND(1, n, n, steps[4], steps[5]), (char *)(a + area));
    }
    finish(singular, "Singular matrix");
}

/* Only complex matrices need the workspace of `reals`. Lengths of -1 ask how long each has to be. */
INLINE int run_evd(int parts, char *triangle, int n, double *a, double *values, double *work, int length,
                   double *reals, int real_count, int *integers, int count) {
    int info;
    if (parts == 1) CALL(Syevd, SYEVD)("V", triangle, &n, a, &n, values, work, &length, integers, &count, &info);
    else CALL(Heevd, SYEVD)("V", triangle, &n, a, &n, values, work, &length, reals, &real_count, integers, &count, &info);
    return info;
}

SIZED(eigh) {
    const npy_intp n = sizes[1];
    if (!is_work(sizes[0], n, n)) return;
    double wanted[2] = {0}, wanted_reals = 0;
    int count = 0, info = 0;
    run_evd(parts, "L", (int)n, NULL, NULL, wanted, -1, &wanted_reals, -1, &count, -1);
    const npy_intp length = (npy_intp)wanted[0], real_count = (npy_intp)wanted_reals;
    double *a = doubles(parts * (n * n + length) + n + real_count + count);
    if (!a) return;
    double *work = a + parts * n * n, *values = work + parts * length, *reals = values + n;
    for (npy_intp r = 0; r < sizes[0] && !info; r++) {
        load(parts, OPERAND(0, n, n, steps[4], steps[5]), a);
        info = run_evd(parts, args[1][r * steps[1]] ? "L" : "U", (int)n, a, values, work, (int)length, reals,
                       (int)real_count, (int *)(reals + real_count), count);
        store(1, values, n, OPERAND(2, n, 1, steps[6], 0));
        store(parts, a, n, OPERAND(3, n, n, steps[7], steps[8]));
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
    double *a = doubles(parts * (m * widest + k * n + steps_taken + length));
    if (!a) return;
    double *upper = a + parts * m * widest, *tau = upper + parts * k * n, *work = tau + parts * steps_taken;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        load(parts, OPERAND(0, m, n, steps[4], steps[5]), a);
        CALL(Geqrf, GEQRF)(&rows, &columns, a, &rows, tau, work, &length, &info);
        for (npy_intp j = 0; j < n; j++)
            for (npy_intp i = 0; i < parts * k; i++) upper[i + j * parts * k] = i / parts <= j ? a[i + j * parts * m] : 0;
        CALL(Orgqr, ORGQR)(&rows, &kept, &steps_taken, a, &rows, tau, work, &length, &info);
        store(parts, a, m, OPERAND(2, m, k, steps[6], steps[7]));
        store(parts, upper, k, OPERAND(3, k, n, steps[8], steps[9]));
    }
    feclearexcept(FE_ALL_EXCEPT);
}

/* As `run_evd`. V has `height` rows. */
INLINE int run_gesdd(int parts, char *job, int m, int n, int height, double *a, double *s, double *u, double *vt,
                     double *work, int length, double *reals, int *integers) {
    int info;
    if (parts == 1) CALL(Gesdd, GESDD)(job, &m, &n, a, &m, s, u, &m, vt, &height, work, &length, integers, &info);
    else CALL(ComplexGesdd, GESDD)(job, &m, &n, a, &m, s, u, &m, vt, &height, work, &length, reals, integers, &info);
    return info;
}

SIZED(svd) {
    const npy_intp m = sizes[1], n = sizes[2], p = sizes[3], k = sizes[4], q = sizes[5];
    const bool full = p == m && q == n;
    if (!is_work(sizes[0], m, n) || !is_work(1, m, p) || !is_work(1, q, n)) return;
    if (k != MIN(m, n) || !(full || (p == k && q == k)))
        return report(PyExc_ValueError, "svd got results of a wrong shape.");
    char *job = full ? "A" : "S";
    double wanted[2] = {0}, unused = 0;
    int info = 0;
    run_gesdd(parts, job, (int)m, (int)n, (int)q, NULL, NULL, NULL, NULL, wanted, -1, &unused, &info);
    const npy_intp length = (npy_intp)wanted[0], real_count = parts == 2 ? k * MAX(5 * k + 7, 2 * (m + n) + 1) : 0;
    double *a = doubles(parts * (m * n + m * p + q * n + length) + real_count + 5 * k);
    if (!a) return;
    double *work = a + parts * m * n, *u = work + parts * length, *vt = u + parts * m * p, *s = vt + parts * q * n;
    info = 0;
    for (npy_intp r = 0; r < sizes[0] && !info; r++) {
        load(parts, OPERAND(0, m, n, steps[5], steps[6]), a);
        if (all_finite(a, parts * m * n)) {
            info = run_gesdd(parts, job, (int)m, (int)n, (int)q, a, s, u, vt, work, (int)length, s + k,
                             (int *)(s + k + real_count));
        } else { /* LAPACK may never return from an infinity. */
            for (npy_intp i = 0; i < parts * m * n; i++) info |= isnan(a[i]) != 0;
            fill(u, s + k - u, NAN);
        }
        store(parts, u, m, OPERAND(2, m, p, steps[7], steps[8]));
        store(1, s, k, OPERAND(3, k, 1, steps[9], 0));
        store(parts, vt, q, OPERAND(4, q, n, steps[10], steps[11]));
    }
    finish(info, "SVD did not converge");
}

FOR_ALL_FOUR(cholesky, 2, 1, true, CUBE(sizes[1]) / 4)
FOR_BOTH_SIZES(cholesky_inverse, 2, 1, true, CUBE(sizes[1]) / 2)
FOR_ALL_FOUR(inverse, 2, 1, true, 1.5 * CUBE(sizes[1]))
FOR_ALL_FOUR(eigh, 4, 1, false, 12 * CUBE(sizes[1]))
FOR_ALL_FOUR(qr, 4, 3, false, 4 * (sizes[2] + 64.0) * sizes[1] * sizes[3])
FOR_ALL_FOUR(svd, 5, 5, false, 24 * (sizes[4] + 64.0) * sizes[1] * sizes[2])

const Loop decomposition_loops[] = {
    ALL_FOUR(cholesky, "(n,n)->(n,n)", 1, "ff", "dd", "FF", "DD"),
    BOTH(cholesky_inverse, "(n,n)->(n,n)", 1, "ff", "dd"),
    ALL_FOUR(inverse, "(n,n)->(n,n)", 1, "ff", "dd", "FF", "DD"),
    ALL_FOUR(eigh, "(n,n),()->(n),(n,n)", 2, "f?ff", "d?dd", "F?fF", "D?dD"),
    ALL_FOUR(qr, "(m,n),()->(m,k),(k,n)", 2, "f?ff", "d?dd", "F?FF", "D?DD"),
    ALL_FOUR(svd, "(m,n),()->(m,p),(k),(q,n)", 2, "f?fff", "d?ddd", "F?FfF", "D?DdD"),
    {NULL},
};
