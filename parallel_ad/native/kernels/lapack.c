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

SIZED(lu_factor) {
    const npy_intp n = sizes[1], column = n * size;
    Getrf *getrf = (Getrf *)lapack[GETRF][size == 8];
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

SIZED(lu_solve) {
    const npy_intp n = sizes[1], k = sizes[2], column = n * size;
    Getrs *getrs = (Getrs *)lapack[GETRS][size == 8];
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

SIZED(regular_pivots) {
    for (npy_intp r = 0; r < sizes[0]; r++)
        for (npy_intp i = 0; i < sizes[1]; i++) {
            const char *pivot = args[1] + r * steps[1] + i * (steps[4] + steps[5]);
            if (size == 8 ? *(const double *)pivot == 0 : *(const float *)pivot == 0)
                return report(linalg_error, "Singular matrix");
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

SIZED(triangular_solve) {
    const npy_intp n = sizes[1], k = sizes[2], column = n * size;
    Trtrs *trtrs = (Trtrs *)lapack[TRTRS][size == 8];
    /* To LAPACK, a matrix in C order is its own transpose. */
    const bool flipped = steps[4] == column && steps[5] == size;
    const bool direct = flipped || (steps[4] == size && steps[5] == column);
    if (!n || !k || !sizes[0]) return;
    char *x = n > INT_MAX || k > INT_MAX
                  ? NULL
                  : thread_memory(FOR_KERNEL, (k + (direct ? 0 : n)) * column);
    if (!x || !trtrs) return report_no_memory();
    int order = (int)n, columns = (int)k, info = 0;
    for (npy_intp r = 0; r < sizes[0] && !info; r++) {
        char *given = args[0] + r * steps[0], *a = direct ? given : x + k * column;
        const bool lower = args[2][r * steps[2]];
        if (!direct) copy_matrix(size, n, n, given, steps[4], steps[5], a, size, column);
        copy_matrix(size, n, k, args[1] + r * steps[1], steps[6], steps[7], x, size, column);
        trtrs(lower != flipped ? "L" : "U", flipped ? "T" : "N", "N", &order, &columns, a, &order,
              x, &order, &info);
        copy_matrix(size, n, k, x, size, column, args[3] + r * steps[3], steps[8], steps[9]);
    }
    feclearexcept(FE_ALL_EXCEPT);
    if (info) report(linalg_error, "Singular matrix");
}

SIZED(banded_solve) {
    const npy_intp bands = sizes[1], n = sizes[2], k = sizes[3], column = n * size;
    Gbsv *gbsv = (Gbsv *)lapack[GBSV][size == 8];
    if (!n || !k || !bands || !sizes[0]) return;
    /* Row swaps fill as many more bands as lie below the diagonal. */
    const npy_intp matrices = (k + 2 * bands) * column;
    char *x = n > INT_MAX || k > INT_MAX || bands > INT_MAX / 2
                  ? NULL
                  : thread_memory(FOR_KERNEL, matrices + n * sizeof(int));
    if (!x || !gbsv) return report_no_memory();
    char *work = x + k * column;
    int *pivots = (int *)(x + matrices), order = (int)n, columns = (int)k, info = 0;
    for (npy_intp r = 0; r < sizes[0] && !info; r++) {
        const npy_intp given = *(volatile unsigned *)(args[2] + r * steps[2]);
        int below = (int)MIN(given, bands - 1), above = (int)bands - 1 - below;
        int height = (int)bands + below;
        copy_matrix(size, bands, n, args[0] + r * steps[0], steps[4], steps[5], work + below * size,
                    size, height * size);
        copy_matrix(size, n, k, args[1] + r * steps[1], steps[6], steps[7], x, size, column);
        gbsv(&order, &below, &above, &columns, work, &height, pivots, x, &order, &info);
        copy_matrix(size, n, k, x, size, column, args[3] + r * steps[3], steps[8], steps[9]);
    }
    feclearexcept(FE_ALL_EXCEPT);
    if (info) report(linalg_error, "Singular matrix");
}

FOR_BOTH_SIZES(lu_factor)
FOR_BOTH_SIZES(lu_solve)
FOR_BOTH_SIZES(regular_pivots)
FOR_BOTH_SIZES(triangular_solve)
FOR_BOTH_SIZES(banded_solve)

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
