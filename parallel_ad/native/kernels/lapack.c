/* Linear systems. kernels/lu.py and kernels/factors.py say what each kernel computes. */
#include "lapack.h"

typedef void Trtrs(char *triangle, char *trans, char *diagonal, int *n, int *columns, void *a,
                   int *lda, void *b, int *ldb, int *info);
typedef void Gbsv(int *n, int *below, int *above, int *columns, void *bands, int *ldab, int *pivots,
                  void *b, int *ldb, int *info);

_Atomic(void *) lapack[ROUTINES][4];
_Atomic(PyObject *) linalg_error;

PyObject *use_lapack(PyObject *module, PyObject *args) {
    static const char *names[2][ROUTINES] = {
        {"getrf", "getrs", "trtrs", "gbsv", "potrf", "potri", "syevd", "geqrf", "orgqr", "gesdd"},
        {"getrf", "getrs", "trtrs", "gbsv", "potrf", "potri", "heevd", "geqrf", "ungqr", "gesdd"}};
    PyObject *capsules, *error;
    if (!PyArg_ParseTuple(args, "OO", &capsules, &error)) return NULL;
    linalg_error = Py_NewRef(error);
    for (int k = 0; k < 4 * ROUTINES; k++) {
        char name[8];
        snprintf(name, sizeof name, "%c%s", "sdcz"[k % 4], names[k % 4 / 2][k / 4]);
        PyObject *capsule = PyMapping_GetItemString(capsules, name);
        void *routine = capsule ? PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)) : NULL;
        Py_XDECREF(capsule);
        if (!routine) return NULL;
        lapack[k / 4][k % 4] = routine;
    }
    Py_RETURN_NONE;
}

bool is_work(npy_intp count, npy_intp m, npy_intp n) {
    if (!count || !m || !n) return false;
    const bool possible = lapack[GESDD][3] && m <= INT_MAX / 8 / n;
    if (!possible) report(PyExc_MemoryError, "LAPACK takes matrices of at most 2**28 elements.");
    return possible;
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
    const npy_intp n = sizes[1], column = n * parts * size;
    const bool direct = steps[5] == parts * size && steps[6] == column;
    if (!n || !sizes[0]) return;
    char *memory =
        n > INT_MAX ? NULL : thread_memory(FOR_MATRICES, (direct ? 0 : n * column) + n * sizeof(int));
    if (!memory || !ROUTINE(GETRF, size, parts)) return report_no_memory();
    int *pivots = (int *)(memory + (direct ? 0 : n * column));
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Block out = OPERAND(1, n, n, steps[5], steps[6]), work = direct ? out : dense_columns(parts, memory, size, n, n);
        copy_numbers(parts, OPERAND(0, n, n, steps[3], steps[4]), work);
        factor_lu(parts, work, pivots);
        if (!direct) copy_numbers(parts, work, out);
        for (npy_intp i = 0; i < n; i++)
            *(int *)(args[2] + r * steps[2] + i * steps[7]) = pivots[i] - 1;
    }
    feclearexcept(FE_ALL_EXCEPT);
}

SIZED(lu_solve) {
    const npy_intp n = sizes[1], k = sizes[2], column = n * parts * size;
    const bool in_blocks = is_solved_in_blocks(parts, n, k);
    const bool direct = in_blocks || (steps[5] == parts * size && steps[6] == column);
    const npy_intp matrices = ((in_blocks ? 0 : k) + (direct ? 0 : n)) * column;
    if (!n || !k || !sizes[0]) return;
    char *work =
        n > INT_MAX || k > INT_MAX ? NULL : thread_memory(FOR_MATRICES, matrices + 2 * n * sizeof(int));
    if (!work || !ROUTINE(GETRS, size, parts)) return report_no_memory();
    int *pivots = (int *)(work + matrices);
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Block given = OPERAND(0, n, n, steps[5], steps[6]);
        Block factors = given;
        if (!direct) factors = dense_columns(parts, work + k * column, size, n, n);
        if (!direct) copy_numbers(parts, given, factors);
        /* Python refuses bad pivots, but another thread could change them after it has looked. */
        for (npy_intp i = 0; i < n; i++)
            pivots[i] =
                (int)MIN((npy_intp) * (volatile unsigned *)(args[1] + r * steps[1] + i * steps[7]),
                         n - 1) +
                1;
        solve_with_lu(parts, factors, pivots, args[3][r * steps[3]], OPERAND(2, n, k, steps[8], steps[9]),
                      OPERAND(4, n, k, steps[10], steps[11]), work);
    }
    feclearexcept(FE_ALL_EXCEPT);
}

SIZED(regular_pivots) {
    for (npy_intp r = 0; r < sizes[0]; r++) {
        if (is_singular_triangle(parts, OPERAND(1, sizes[1], sizes[1], steps[4], steps[5])))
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

static LOOP(lu_slogdet_complex) {
    const npy_intp size = 8, n = sizes[1];
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Block factors = OPERAND(0, n, n, steps[4], steps[5]);
        const bool singular = is_singular_triangle(2, factors);
        Number sign = !singular;
        double total = singular ? -INFINITY : 0;
        for (npy_intp i = 0; !singular && i < n; i++) {
            const Number x = number_in(2, factors, i, i);
            const bool swapped = *(const int *)(args[1] + r * steps[1] + i * steps[6]) != i;
            const double length = cabs(x);
            sign = product_of(2, sign, (swapped ? -x : x) / length);
            total += log(length);
        }
        set_number(2, OPERAND(2, 1, 1, 0, 0), 0, 0, sign);
        *(double *)(args[3] + r * steps[3]) = total;
    }
    feclearexcept(FE_ALL_EXCEPT);
}

SIZED(permuted_rows) {
    const npy_intp n = sizes[1], k = sizes[2];
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Block out = OPERAND(3, n, k, steps[7], steps[8]);
        copy_numbers(parts, OPERAND(0, n, k, steps[4], steps[5]), out);
        for (npy_intp turn = 0; turn < n; turn++) {
            const npy_intp i = args[2][r * steps[2]] ? n - 1 - turn : turn;
            const npy_intp pivot = *(volatile unsigned *)(args[1] + r * steps[1] + i * steps[6]);
            exchange_rows(parts, out, i, MIN(pivot, n - 1));
        }
    }
}

/* `work` has room for `x` and for the triangle. */
INLINE void solve_small_triangle(int parts, Triangle t, Block b, Block x, char *work) {
    const npy_intp size = x.size, element = parts * size, column = x.rows * element;
    /* To LAPACK, a matrix in C order is its own transpose. */
    const bool in_rows = t.a.row == column && t.a.column == element;
    const bool direct = in_rows || (t.a.row == element && t.a.column == column);
    int order = (int)x.rows, columns = (int)x.columns, info;
    const Block solved = dense_columns(parts, work, size, order, columns);
    const Block a = direct ? t.a : dense_columns(parts, work + columns * column, size, order, order);
    if (!direct) copy_numbers(parts, t.a, a);
    copy_numbers(parts, b, solved);
    ((Trtrs *)ROUTINE(TRTRS, size, parts))(t.upper == in_rows ? "L" : "U", in_rows ? "T" : "N", "N", &order, &columns,
                                        a.data, &order, work, &order, &info);
    copy_numbers(parts, solved, x);
}

SIZED(triangular_solve) {
    const npy_intp n = sizes[1], k = sizes[2];
    const bool in_blocks = is_solved_in_blocks(parts, n, k);
    if (!n || !k || !sizes[0]) return;
    char *work = k > INT_MAX ? NULL : thread_memory(FOR_MATRICES, in_blocks ? 0 : (k + n) * n * parts * size);
    if (!work || !ROUTINE(TRTRS, size, parts)) return report_no_memory();
    bool singular = false;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Triangle t = {OPERAND(0, n, n, steps[4], steps[5]), !args[2][r * steps[2]]};
        const Block b = OPERAND(1, n, k, steps[6], steps[7]), x = OPERAND(3, n, k, steps[8], steps[9]);
        if ((singular = is_singular_triangle(parts, t.a))) break;
        if (in_blocks) solve_in_blocks(&(System){t, .b = b, .x = x});
        else solve_small_triangle(parts, t, b, x, work);
    }
    feclearexcept(FE_ALL_EXCEPT);
    if (singular) report(linalg_error, "Singular matrix");
}

SIZED(banded_solve) {
    const npy_intp bands = sizes[1], n = sizes[2], k = sizes[3], column = n * parts * size;
    Gbsv *gbsv = (Gbsv *)ROUTINE(GBSV, size, parts);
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
        copy_numbers(parts, OPERAND(0, bands, n, steps[4], steps[5]), rows_in(dense_columns(parts, work, size, height, n), below, height));
        copy_numbers(parts, OPERAND(1, n, k, steps[6], steps[7]), dense_columns(parts, x, size, n, k));
        gbsv(&order, &below, &above, &columns, work, &height, pivots, x, &order, &info);
        copy_numbers(parts, dense_columns(parts, x, size, n, k), OPERAND(3, n, k, steps[8], steps[9]));
    }
    feclearexcept(FE_ALL_EXCEPT);
    if (info) report(linalg_error, "Singular matrix");
}

FOR_ALL_FOUR(lu_factor, 3, 1, true, CUBE(sizes[1]) / 2)
FOR_ALL_FOUR(lu_solve, 5, 2, true, (sizes[1] + 64.0) * sizes[1] * (sizes[2] + 4))
FOR_ALL_FOUR(regular_pivots, 3, 1, false, 0)
FOR_ALL_FOUR(permuted_rows, 4, 2, false, 20.0 * sizes[1] * sizes[2])
FOR_ALL_FOUR(triangular_solve, 4, 2, true, (sizes[1] + 64.0) * sizes[1] * (sizes[2] + 4) / 2)
FOR_ALL_FOUR(banded_solve, 4, 3, false, 100.0 * sizes[1] * sizes[2] * sizes[3])

const Loop lapack_loops[] = {
    ALL_FOUR(lu_factor, "(n,n)->(n,n),(n)", 1, "ffi", "ddi", "FFi", "DDi"),
    ALL_FOUR(lu_solve, "(n,n),(n),(n,k),()->(n,k)", 4, "fif?f", "did?d", "FiF?F", "DiD?D"),
    ALL_FOUR(regular_pivots, "(n),(n,n)->(n)", 2, "ifi", "idi", "iFi", "iDi"),
    {"valid_pivots", "(n)->(n)", 1, "qi", valid_pivots},
    {"lu_slogdet", "(n,n),(n)->(),()", 2, "didd", lu_slogdet},
    {"lu_slogdet", "(n,n),(n)->(),()", 2, "DiDd", lu_slogdet_complex},
    ALL_FOUR(permuted_rows, "(n,k),(n),()->(n,k)", 3, "fi?f", "di?d", "Fi?F", "Di?D"),
    ALL_FOUR(triangular_solve, "(n,n),(n,k),()->(n,k)", 3, "ff?f", "dd?d", "FF?F", "DD?D"),
    ALL_FOUR(banded_solve, "(b,n),(n,k),()->(n,k)", 3, "ffif", "ddid", "FFiF", "DDiD"),
    {NULL},
};
