/* Kernels that go through a row in order. kernels/sequences.py says what each computes. */
#include "../extension.h"

#include <complex.h>
#include <math.h>

/* Element j of operand k in row r. It is the `core`-th of those that have the row's axis. */
#define AT(T, k, core, j) (*(T *)(args[k] + r * steps[k] + (j) * steps[operands + core]))
#define EACH_ROW(count) for (npy_intp r = 0, n = sizes[1], operands = count; r < sizes[0]; r++)

#define PLUS(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
/* A NaN, once met, stays. */
#define HIGHEST(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define LOWEST(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define RUNNING(name, T, WIDE, combine)                              \
    static LOOP(name) {                                              \
        EACH_ROW(2) {                                                \
            WIDE total = 0;                                          \
            for (npy_intp j = 0; j < n; j++) {                       \
                const WIDE x = AT(T, 0, 0, j);                       \
                AT(T, 1, 1, j) = total = j ? combine(total, x) : x;  \
            }                                                        \
        }                                                            \
    }
#define TOTAL(name, T, WIDE, start, combine)                                         \
    static LOOP(name) {                                                              \
        EACH_ROW(2) {                                                                \
            WIDE total = start;                                                      \
            for (npy_intp j = 0; j < n; j++) total = combine(total, AT(T, 0, 0, j)); \
            *(T *)(args[1] + r * steps[1]) = total;                                  \
        }                                                                            \
    }
/* Integers are unsigned here, so that they wrap round as NumPy's do. */
RUNNING(running_sum_f, float, double, PLUS)
RUNNING(running_sum_d, double, double, PLUS)
RUNNING(running_sum_q, uint64_t, uint64_t, PLUS)
RUNNING(running_sum_F, float complex, double complex, PLUS)
RUNNING(running_sum_D, double complex, double complex, PLUS)
RUNNING(running_product_f, float, float, TIMES)
RUNNING(running_product_d, double, double, TIMES)
RUNNING(running_product_q, uint64_t, uint64_t, TIMES)
RUNNING(running_product_F, float complex, float complex, TIMES)
RUNNING(running_product_D, double complex, double complex, TIMES)
RUNNING(running_max_f, float, float, HIGHEST)
RUNNING(running_max_d, double, double, HIGHEST)
RUNNING(running_max_q, int64_t, int64_t, LARGER)
RUNNING(running_min_f, float, float, LOWEST)
RUNNING(running_min_d, double, double, LOWEST)
RUNNING(running_min_q, int64_t, int64_t, MIN)
TOTAL(row_product_f, float, float, 1, TIMES)
TOTAL(row_product_d, double, double, 1, TIMES)
TOTAL(row_product_q, uint64_t, uint64_t, 1, TIMES)
TOTAL(row_product_F, float complex, float complex, 1, TIMES)
TOTAL(row_product_D, double complex, double complex, 1, TIMES)
TOTAL(row_sum_q, uint64_t, uint64_t, 0, PLUS)
TOTAL(row_sum_F, float complex, double complex, 0, PLUS)
TOTAL(row_max_q, int64_t, int64_t, INT64_MIN, LARGER)
TOTAL(row_min_q, int64_t, int64_t, INT64_MAX, MIN)

static double complex in_pairs(const char *x, npy_intp step, npy_intp n) {
    if (n > 32) return in_pairs(x, step, n / 2) + in_pairs(x + n / 2 * step, step, n - n / 2);
    double complex total = 0;
    for (npy_intp j = 0; j < n; j++) total += *(const double complex *)(x + j * step);
    return total;
}

static LOOP(row_sum_D) {
    for (npy_intp r = 0; r < sizes[0]; r++)
        *(double complex *)(args[1] + r * steps[1]) = in_pairs(args[0] + r * steps[0], steps[2], sizes[1]);
}

/* NumPy's own routines, so that ties come in its order. They need no GIL for numbers. */
static PyArray_ArrFuncs *of_f, *of_d, *of_q;

int start_sequences(void) {
    const int types[] = {NPY_FLOAT, NPY_DOUBLE, NPY_INT64};
    PyArray_ArrFuncs **found[] = {&of_f, &of_d, &of_q};
    for (int k = 0; k < 3; k++) {
        PyArray_Descr *dtype = PyArray_DescrFromType(types[k]);
        if (!dtype) return -1;
        *found[k] = PyDataType_GetArrFuncs(dtype);
        Py_DECREF(dtype);
    }
    return 0;
}

static bool put_in_order(PyArray_ArrFuncs *routines, void *values, npy_intp *order, npy_intp n,
                         bool stable) {
    for (npy_intp j = 0; j < n; j++) order[j] = j;
    return routines->argsort[stable ? NPY_STABLESORT : NPY_QUICKSORT](values, order, n, NULL) >= 0;
}

#define SORTS(letter, T)                                                                     \
    static LOOP(sorted_row_##letter) {                                                       \
        T *row = (T *)thread_memory(FOR_KERNEL, sizes[1] * sizeof(T) + 1);                   \
        EACH_ROW(2) {                                                                        \
            for (npy_intp j = 0; row && j < n; j++) row[j] = AT(T, 0, 0, j);                 \
            if (!row || of_##letter->sort[NPY_QUICKSORT](row, n, NULL) < 0)                  \
                return report_no_memory();                                                   \
            for (npy_intp j = 0; j < n; j++) AT(T, 1, 1, j) = row[j];                        \
        }                                                                                    \
    }                                                                                        \
    static LOOP(row_order_##letter) {                                                        \
        npy_intp *order = (npy_intp *)thread_memory(FOR_KERNEL, sizes[1] * 16 + 1);          \
        if (!order) return report_no_memory();                                               \
        T *row = (T *)(order + sizes[1]);                                                    \
        EACH_ROW(3) {                                                                        \
            for (npy_intp j = 0; j < n; j++) row[j] = AT(T, 0, 0, j);                        \
            if (!put_in_order(of_##letter, row, order, n, args[1][r * steps[1]]))            \
                return report_no_memory();                                                   \
            for (npy_intp j = 0; j < n; j++) AT(int64_t, 2, 1, j) = order[j];                \
        }                                                                                    \
    }                                                                                        \
    static LOOP(sorted_place_##letter) {                                                     \
        EACH_ROW(4) {                                                                        \
            const T x = *(T *)(args[1] + r * steps[1]);                                      \
            const bool right = args[2][r * steps[2]];                                        \
            npy_intp low = 0, high = n;                                                      \
            while (low < high) {                                                             \
                const npy_intp middle = low + (high - low) / 2;                              \
                const T y = AT(T, 0, 0, middle), a = right ? x : y, b = right ? y : x;       \
                if ((a < b || (b != b && a == a)) != right) low = middle + 1; /* NaN is last. */ \
                else high = middle;                                                          \
            }                                                                                \
            *(int64_t *)(args[3] + r * steps[3]) = low;                                      \
        }                                                                                    \
    }
SORTS(f, float)
SORTS(d, double)
SORTS(q, int64_t)

#define MATCH(letter, T)                                                                       \
    static LOOP(match_by_value_##letter) {                                                     \
        npy_intp *from = (npy_intp *)thread_memory(FOR_KERNEL, sizes[1] * 24 + 1);             \
        if (!from) return report_no_memory();                                                  \
        npy_intp *to = from + sizes[1];                                                        \
        T *row = (T *)(to + sizes[1]);                                                         \
        EACH_ROW(4) {                                                                          \
            for (npy_intp j = 0; j < n; j++) row[j] = AT(T, 2, 2, j);                          \
            if (!put_in_order(of_##letter, row, to, n, true)) return report_no_memory();       \
            for (npy_intp j = 0; j < n; j++) row[j] = AT(T, 1, 1, j);                          \
            if (!put_in_order(of_##letter, row, from, n, true)) return report_no_memory();     \
            for (npy_intp start = 0, stop; start < n; start = stop) {                          \
                double total = AT(T, 0, 0, from[start]);                                       \
                for (stop = start + 1; stop < n && row[from[stop]] == row[from[start]]; stop++) \
                    total += AT(T, 0, 0, from[stop]);                                          \
                for (npy_intp j = start; j < stop; j++) AT(T, 3, 3, to[j]) = total / (stop - start); \
            }                                                                                  \
        }                                                                                      \
    }
MATCH(f, float)
MATCH(d, double)

#define WITH_INTEGERS(name, signature, inputs, f, d, q) \
    BOTH(name, signature, inputs, f, d), {#name, signature, inputs, q, name##_q}

const Loop sequence_loops[] = {
    WITH_INTEGERS(running_sum, "(n)->(n)", 1, "ff", "dd", "qq"),
    {"running_sum", "(n)->(n)", 1, "FF", running_sum_F},
    {"running_sum", "(n)->(n)", 1, "DD", running_sum_D},
    WITH_INTEGERS(running_product, "(n)->(n)", 1, "ff", "dd", "qq"),
    {"running_product", "(n)->(n)", 1, "FF", running_product_F},
    {"running_product", "(n)->(n)", 1, "DD", running_product_D},
    WITH_INTEGERS(running_max, "(n)->(n)", 1, "ff", "dd", "qq"),
    WITH_INTEGERS(running_min, "(n)->(n)", 1, "ff", "dd", "qq"),
    WITH_INTEGERS(row_product, "(n)->()", 1, "ff", "dd", "qq"),
    {"row_product", "(n)->()", 1, "FF", row_product_F},
    {"row_product", "(n)->()", 1, "DD", row_product_D},
    {"row_sum", "(n)->()", 1, "qq", row_sum_q},
    {"row_sum", "(n)->()", 1, "FF", row_sum_F},
    {"row_sum", "(n)->()", 1, "DD", row_sum_D},
    {"row_max", "(n)->()", 1, "qq", row_max_q},
    {"row_min", "(n)->()", 1, "qq", row_min_q},
    WITH_INTEGERS(sorted_row, "(n)->(n)", 1, "ff", "dd", "qq"),
    WITH_INTEGERS(row_order, "(n),()->(n)", 2, "f?q", "d?q", "q?q"),
    WITH_INTEGERS(sorted_place, "(n),(),()->()", 3, "ff?q", "dd?q", "qq?q"),
    BOTH(match_by_value, "(n),(n),(n)->(n)", 3, "ffff", "dddd"),
    {NULL},
};
