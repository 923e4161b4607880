/* Linear systems. kernels/lu.py and kernels/factors.py say what each kernel computes. */
#include "lapack.h"

typedef void Trtrs(char *triangle, char *trans, char *diagonal, int *n, int *columns, void *a,
                   int *lda, void *b, int *ldb, int *info);
typedef void Gbsv(int *n, int *below, int *above, int *columns, void *bands, int *ldab, int *pivots,
                  void *b, int *ldb, int *info);

_Atomic(void *) lapack[ROUTINES][2];
_Atomic(PyObject *) linalg_error;

PyObject *use_lapack(PyObject *module, PyObject *args) {
    static const char *names[] = {"getrf", "getrs", "trtrs", "gbsv",  "potrf",
                                  "potri", "syevd", "geqrf", "orgqr", "gesdd"};
    PyObject *capsules, *error;
    if (!PyArg_ParseTuple(args, "OO", &capsules, &error)) return NULL;
    linalg_error = Py_NewRef(error);
    for (int k = 0; k < 2 * ROUTINES; k++) {
        char name[8];
        snprintf(name, sizeof name, "%c%s", "sd"[k % 2], names[k / 2]);
        PyObject *capsule = PyMapping_GetItemString(capsules, name);
        void *routine = capsule ? PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)) : NULL;
        Py_XDECREF(capsule);
        if (!routine) return NULL;
        lapack[k / 2][k % 2] = routine;
    }
    Py_RETURN_NONE;
}

void solve_large_with_lu(Block factors, int *pivots, bool transposed, Block b, Block x) {
    const int n = (int)x.rows;
    int *order = pivots + n;
    for (int i = 0; i < n; i++) order[i] = i;
    for (int i = 0; i < n; i++) {
        const int other = order[pivots[i] - 1];
        order[pivots[i] - 1] = order[i], order[i] = other;
    }
    const Block a = transposed ? flipped(factors) : factors;
    solve_in_blocks(&(System){{a, false, !transposed}, {a, true, transposed}, b, x,
                              transposed ? NULL : order, transposed ? order : NULL});
}

SIZED(lu_factor) {
    const npy_intp n = sizes[1], column = n * size;
    const bool direct = steps[5] == size && steps[6] == column;
    if (!n || !sizes[0]) return;
    char *memory =
        n > INT_MAX ? NULL : thread_memory(FOR_MATRICES, (direct ? 0 : n * column) + n * sizeof(int));
    if (!memory || !lapack[GETRF][size == 8]) return report_no_memory();
    int *pivots = (int *)(memory + (direct ? 0 : n * column));
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Block out = OPERAND(1, n, n, steps[5], steps[6]), work = direct ? out : by_columns(memory, size, n, n);
        copy_block(OPERAND(0, n, n, steps[3], steps[4]), work);
        factor_lu(work, pivots);
        if (!direct) copy_block(work, out);
        for (npy_intp i = 0; i < n; i++)
            *(int *)(args[2] + r * steps[2] + i * steps[7]) = pivots[i] - 1;
    }
    feclearexcept(FE_ALL_EXCEPT);
}

SIZED(lu_solve) {
    const npy_intp n = sizes[1], k = sizes[2], column = n * size;
    const bool in_blocks = is_solved_in_blocks(n, k);
    const bool direct = in_blocks || (steps[5] == size && steps[6] == column);
    const npy_intp matrices = ((in_blocks ? 0 : k) + (direct ? 0 : n)) * column;
    if (!n || !k || !sizes[0]) return;
    char *work =
        n > INT_MAX || k > INT_MAX ? NULL : thread_memory(FOR_MATRICES, matrices + 2 * n * sizeof(int));
    if (!work || !lapack[GETRS][size == 8]) return report_no_memory();
    int *pivots = (int *)(work + matrices);
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Block given = OPERAND(0, n, n, steps[5], steps[6]);
        Block factors = given;
        if (!direct) factors = by_columns(work + k * column, size, n, n);
        if (!direct) copy_block(given, factors);
        /* Python refuses bad pivots, but another thread could change them after it has looked. */
        for (npy_intp i = 0; i < n; i++)
            pivots[i] =
                (int)MIN((npy_intp) * (volatile unsigned *)(args[1] + r * steps[1] + i * steps[7]),
                         n - 1) +
                1;
        solve_with_lu(factors, pivots, args[3][r * steps[3]], OPERAND(2, n, k, steps[8], steps[9]),
                      OPERAND(4, n, k, steps[10], steps[11]), work);
    }
    feclearexcept(FE_ALL_EXCEPT);
}

SIZED(regular_pivots) {
    for (npy_intp r = 0; r < sizes[0]; r++) {
        if (has_zero_on_diagonal(OPERAND(1, sizes[1], sizes[1], steps[4], steps[5])))
            return report(linalg_error, "Singular matrix");
        for (npy_intp i = 0; i < sizes[1]; i++)
            *(int *)(args[2] + r * steps[2] + i * steps[6]) =
                *(const int *)(args[0] + r * steps[0] + i * steps[3]);
    }
}

static LOOP(valid_pivots) {
    for (npy_intp r = 0; r < sizes[0]; r++)
        for (npy_intp i = 0; i < sizes[1]; i++) {
            const int64_t row = *(const int64_t *)(args[0] + r * steps[0] + i * steps[2]);
            if (row < 0 || row >= sizes[1])
                return report(PyExc_ValueError,
                              "pivots must be from 0 to %zd, as lu_factor gives them, not %lld.",
                              sizes[1] - 1, (long long)row);
            *(int *)(args[1] + r * steps[1] + i * steps[3]) = (int)row;
        }
}

static LOOP(lu_slogdet) {
    for (npy_intp r = 0; r < sizes[0]; r++) {
        double sign = 1, total = 0;
        for (npy_intp i = 0; i < sizes[1]; i++) {
            const double x = *(const double *)(args[0] + r * steps[0] + i * (steps[4] + steps[5]));
            const bool swapped = *(const int *)(args[1] + r * steps[1] + i * steps[6]) != i;
            sign = x == 0 || sign == 0 ? 0 : swapped != (x < 0) ? -sign : sign;
            total += log(fabs(x));
        }
        *(double *)(args[2] + r * steps[2]) = sign;
        *(double *)(args[3] + r * steps[3]) = sign == 0 ? -INFINITY : total;
    }
    feclearexcept(FE_ALL_EXCEPT);
}

/* `work` has room for `x` and for the triangle. */
INLINE void solve_small_triangle(Triangle t, Block b, Block x, char *work) {
    const npy_intp size = x.size, column = x.rows * size;
    /* To LAPACK, a matrix in C order is its own transpose. */
    const bool in_rows = t.a.row == column && t.a.column == size;
    const bool direct = in_rows || (t.a.row == size && t.a.column == column);
    int order = (int)x.rows, columns = (int)x.columns, info;
    const Block solved = by_columns(work, size, order, columns);
    const Block a = direct ? t.a : by_columns(work + columns * column, size, order, order);
    if (!direct) copy_block(t.a, a);
    copy_block(b, solved);
    ((Trtrs *)lapack[TRTRS][size == 8])(t.upper == in_rows ? "L" : "U", in_rows ? "T" : "N", "N", &order, &columns,
                                        a.data, &order, work, &order, &info);
    copy_block(solved, x);
}

SIZED(triangular_solve) {
    const npy_intp n = sizes[1], k = sizes[2];
    const bool in_blocks = is_solved_in_blocks(n, k);
    if (!n || !k || !sizes[0]) return;
    char *work = k > INT_MAX ? NULL : thread_memory(FOR_MATRICES, in_blocks ? 0 : (k + n) * n * size);
    if (!work || !lapack[TRTRS][size == 8]) return report_no_memory();
    bool singular = false;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Triangle t = {OPERAND(0, n, n, steps[4], steps[5]), !args[2][r * steps[2]]};
        const Block b = OPERAND(1, n, k, steps[6], steps[7]), x = OPERAND(3, n, k, steps[8], steps[9]);
        if ((singular = has_zero_on_diagonal(t.a))) break;
        if (in_blocks) solve_in_blocks(&(System){t, .b = b, .x = x});
        else solve_small_triangle(t, b, x, work);
    }
    feclearexcept(FE_ALL_EXCEPT);
    if (singular) report(linalg_error, "Singular matrix");
}

SIZED(banded_solve) {
    const npy_intp bands = sizes[1], n = sizes[2], k = sizes[3], column = n * size;
    Gbsv *gbsv = (Gbsv *)lapack[GBSV][size == 8];
    if (!n || !k || !bands || !sizes[0]) return;
    /* Row swaps fill as many more bands as lie below the diagonal. */
    const npy_intp matrices = (k + 2 * bands) * column;
    char *x = n > INT_MAX || k > INT_MAX || bands > INT_MAX / 2
                  ? NULL
                  : thread_memory(FOR_MATRICES, matrices + n * sizeof(int));
    if (!x || !gbsv) return report_no_memory();
    char *work = x + k * column;
    int *pivots = (int *)(x + matrices), order = (int)n, columns = (int)k, info = 0;
    for (npy_intp r = 0; r < sizes[0] && !info; r++) {
        const npy_intp given = *(volatile unsigned *)(args[2] + r * steps[2]);
        int below = (int)MIN(given, bands - 1), above = (int)bands - 1 - below;
        int height = (int)bands + below;
        copy_block(OPERAND(0, bands, n, steps[4], steps[5]), rows_in(by_columns(work, size, height, n), below, height));
        copy_block(OPERAND(1, n, k, steps[6], steps[7]), by_columns(x, size, n, k));
        gbsv(&order, &below, &above, &columns, work, &height, pivots, x, &order, &info);
        copy_block(by_columns(x, size, n, k), OPERAND(3, n, k, steps[8], steps[9]));
    }
    feclearexcept(FE_ALL_EXCEPT);
    if (info) report(linalg_error, "Singular matrix");
}

FOR_BOTH_SIZES(lu_factor, 3, 1, true, CUBE(sizes[1]) / 2)
FOR_BOTH_SIZES(lu_solve, 5, 2, true, (sizes[1] + 64.0) * sizes[1] * (sizes[2] + 4))
FOR_BOTH_SIZES(regular_pivots, 3, 1, false, 0)
FOR_BOTH_SIZES(triangular_solve, 4, 2, true, (sizes[1] + 64.0) * sizes[1] * (sizes[2] + 4) / 2)
FOR_BOTH_SIZES(banded_solve, 4, 3, false, 100.0 * sizes[1] * sizes[2] * sizes[3])

const Loop lapack_loops[] = {
    BOTH(lu_factor, "(n,n)->(n,n),(n)", 1, "ffi", "ddi"),
    BOTH(lu_solve, "(n,n),(n),(n,k),()->(n,k)", 4, "fif?f", "did?d"),
    BOTH(regular_pivots, "(n),(n,n)->(n)", 2, "ifi", "idi"),
    {"valid_pivots", "(n)->(n)", 1, "qi", valid_pivots},
    {"lu_slogdet", "(n,n),(n)->(),()", 2, "didd", lu_slogdet},
    BOTH(triangular_solve, "(n,n),(n,k),()->(n,k)", 3, "ff?f", "dd?d"),
    BOTH(banded_solve, "(b,n),(n,k),()->(n,k)", 3, "ffif", "ddid"),
    {NULL},
};
