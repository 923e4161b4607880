/* Kernels that follow indices. kernels/lookup.py says what each computes.

   A plan's addresses are checked when it is built, but indices come with each call. So `place`
   refuses bad ones, and the others also skip any that would lead outside the table. */
#include "../extension.h"

/* Read once, since another thread could change an index after it has been checked. */
INLINE int64_t index_at(const char *address) { return *(const volatile int64_t *)address; }

static LOOP(place) {
    for (npy_intp i = 0; i < sizes[0]; i++) {
        const int64_t index = index_at(args[0] + i * steps[0]),
                      lowest = index_at(args[1] + i * steps[1]),
                      length = index_at(args[2] + i * steps[2]);
        if (length < 0 || index < lowest || index >= length)
            return report(PyExc_IndexError, "index %lld is not from %lld to %lld.",
                          (long long)index, (long long)lowest, (long long)((uint64_t)length - 1));
        *(int64_t *)(args[3] + i * steps[3]) = index < 0 ? index + length : index;
    }
}

#define COPY_ROW(T, n, from, from_step, to, to_step)                      \
    if (from_step == sizeof(T) && to_step == sizeof(T) && n >= 8)         \
        memmove(to, from, n * sizeof(T));                                 \
    else                                                                  \
        for (npy_intp j = 0; j < n; j++)                                  \
            *(T *)(to + j * to_step) = *(const T *)(from + j * from_step);

#define TAKE_ROW(name, T)                                                   \
    static LOOP(name) {                                                     \
        const npy_intp n = sizes[2], from_step = steps[4], to_step = steps[5]; \
        for (npy_intp i = 0; i < sizes[0]; i++) {                           \
            const int64_t row = index_at(args[1] + i * steps[1]);           \
            if (row < 0 || row >= sizes[1]) continue;                       \
            const char *from = args[0] + i * steps[0] + row * steps[3];     \
            char *to = args[2] + i * steps[2];                              \
            COPY_ROW(T, n, from, from_step, to, to_step)                    \
        }                                                                   \
    }

#define FOLD_ROWS(name, T, fold)                                                           \
    static LOOP(name) {                                                                    \
        const npy_intp count = sizes[1], n = sizes[2], rows = sizes[3];                    \
        const npy_intp value_step = steps[5], given_step = steps[8], to_step = steps[10];  \
        const npy_intp next_value = steps[4], next_pick = steps[6], next_row = steps[9];   \
        for (npy_intp r = 0; r < sizes[0]; r++) {                                          \
            char *given = args[2] + r * steps[2], *total = args[3] + r * steps[3];         \
            const char *values = args[0] + r * steps[0], *picks = args[1] + r * steps[1];  \
            for (npy_intp row = 0; given != total && row < rows; row++) {                  \
                char *from = given + row * steps[7], *to = total + row * steps[9];         \
                COPY_ROW(T, n, from, given_step, to, to_step)                              \
            }                                                                              \
            for (npy_intp k = 0; k < count; k++) {                                         \
                const int64_t row = index_at(picks + k * next_pick);                       \
                if (row < 0 || row >= rows) continue;                                      \
                const char *value = values + k * next_value;                               \
                char *to = total + row * next_row;                                         \
                if (n == 1) fold(*(T *)to, *(const T *)value);                             \
                else if (value_step == sizeof(T) && to_step == sizeof(T))                  \
                    for (npy_intp j = 0; j < n; j++)                                       \
                        fold(((T *)to)[j], ((const T *)value)[j]);                         \
                else                                                                       \
                    for (npy_intp j = 0; j < n; j++)                                       \
                        fold(*(T *)(to + j * to_step), *(const T *)(value + j * value_step)); \
            }                                                                              \
        }                                                                                  \
    }
#define PUT(total, value) total = value
#define ADD(total, value) total += value
#define RAISE(total, value) total = isgreater(value, total) || isnan(value) ? value : total

#define ROW_KERNELS(letter, T)           \
    TAKE_ROW(take_row_##letter, T)       \
    FOLD_ROWS(put_rows_##letter, T, PUT) \
    FOLD_ROWS(add_rows_##letter, T, ADD)
ROW_KERNELS(b, npy_bool)
ROW_KERNELS(i, int)
ROW_KERNELS(q, int64_t)
TAKE_ROW(take_row_f, float)
FOLD_ROWS(put_rows_f, float, PUT)
FOLD_ROWS(add_rows_in_order, float, ADD)
ROW_KERNELS(d, double)
ROW_KERNELS(F, float _Complex)
ROW_KERNELS(D, double _Complex)
FOLD_ROWS(max_rows_f, float, RAISE)
FOLD_ROWS(max_rows_d, double, RAISE)

/* The first two limits are as in kernels/lookup.py. */
enum { MANY_VALUES = 1024, SPARSEST = 16, CROWDED = 64 };

/* Adds all the values, in double precision for the rows that get many of them.
   Returns false, having done nothing, if there is no such row or no memory. */
static bool add_crowded_rows(const char *values, const char *indices, char *total,
                             const npy_intp *sizes, const npy_intp *steps) {
    const npy_intp count = sizes[1], n = sizes[2], rows = sizes[3];
    npy_intp *slots = calloc(rows, sizeof *slots), crowded = 0;
    if (!slots) return false;
    for (npy_intp k = 0; k < count; k++) {
        const int64_t row = index_at(indices + k * steps[6]);
        if (row >= 0 && row < rows) slots[row]++;
    }
    for (npy_intp row = 0; row < rows; row++) slots[row] = slots[row] > CROWDED ? crowded++ : -1;
    double *sums = crowded ? calloc(crowded * n, sizeof *sums) : NULL;
    for (npy_intp k = 0; sums && k < count; k++) {
        const int64_t row = index_at(indices + k * steps[6]);
        if (row < 0 || row >= rows) continue;
        const char *value = values + k * steps[4];
        char *to = total + row * steps[9];
        if (slots[row] >= 0)
            for (npy_intp j = 0; j < n; j++)
                sums[slots[row] * n + j] += *(const float *)(value + j * steps[5]);
        else
            for (npy_intp j = 0; j < n; j++)
                *(float *)(to + j * steps[10]) += *(const float *)(value + j * steps[5]);
    }
    for (npy_intp row = 0; sums && row < rows; row++)
        for (npy_intp j = 0; slots[row] >= 0 && j < n; j++)
            *(float *)(total + row * steps[9] + j * steps[10]) += sums[slots[row] * n + j];
    const bool done = sums;
    free(sums), free(slots);
    return done;
}

static LOOP(add_rows_f) {
    if (sizes[1] < MANY_VALUES || sizes[3] > SPARSEST * sizes[1])
        return add_rows_in_order(args, sizes, steps, data);
    const npy_intp whole[] = {1, sizes[1], sizes[2], sizes[3]}, copy[] = {1, 0, sizes[2], sizes[3]};
    for (npy_intp r = 0; r < sizes[0]; r++) {
        char *at[4];
        for (int k = 0; k < 4; k++) at[k] = args[k] + r * steps[k];
        add_rows_in_order(at, copy, steps, data);
        at[2] = at[3];
        if (!add_crowded_rows(at[0], at[1], at[3], sizes, steps))
            add_rows_in_order(at, whole, steps, data);
    }
}

#define ROW_LOOPS(letter, type)                                                     \
    {"take_row", "(m,n),()->(n)", 2, type "q" type, take_row_##letter},             \
    {"put_rows", "(k,n),(k),(m,n)->(m,n)", 3, type "q" type type, put_rows_##letter}, \
    {"add_rows", "(k,n),(k),(m,n)->(m,n)", 3, type "q" type type, add_rows_##letter}

#define UNLESS_FAILED(name, T, error)                                                  \
    static LOOP(name) {                                                                \
        for (npy_intp i = 0; i < sizes[0]; i++) {                                      \
            if (args[1][i * steps[1]])                                                 \
                return report_text(error, args[2] + i * steps[2], sizes[1], steps[4]); \
            *(T *)(args[3] + i * steps[3]) = *(const T *)(args[0] + i * steps[0]);     \
        }                                                                              \
    }

static void report_text(PyObject *error, const char *letters, npy_intp count, npy_intp step) {
    char text[sizeof failure.message] = {0};
    for (npy_intp k = 0; k < MIN(count, (npy_intp)sizeof text - 1); k++) text[k] = letters[k * step];
    report(error, "%s", text);
}

static PyObject *number_error;

int start_lookups(void) {
    PyObject *errors = PyImport_ImportModule("parallel_ad.errors");
    number_error = errors ? PyObject_GetAttrString(errors, "NumberError") : NULL;
    Py_XDECREF(errors);
    return number_error ? 0 : -1;
}

UNLESS_FAILED(unless_failed_f, float, PyExc_RuntimeError)
UNLESS_FAILED(unless_failed_d, double, PyExc_RuntimeError)
UNLESS_FAILED(unless_unlike_python, int64_t, number_error)

/* kernels/labels.py says what these compute. */
static bool total_weight(const char *labels, npy_intp count, npy_intp step, const char *weights,
                         npy_intp classes, npy_intp weight_step, int64_t ignored, double *total) {
    for (npy_intp k = 0; k < count; k++) {
        const int64_t label = index_at(labels + k * step);
        if (label == ignored) continue;
        if (label < 0 || label >= classes) {
            report(PyExc_IndexError,
                   "cross_entropy: label %lld is neither from 0 to %lld nor ignore_index (%lld).",
                   (long long)label, (long long)classes - 1, (long long)ignored);
            return false;
        }
        *total += *(const double *)(weights + label * weight_step);
    }
    return true;
}

#define LABEL_FACTORS(name, T)                                                                     \
    static LOOP(name) {                                                                            \
        const npy_intp count = sizes[1], classes = sizes[2], weight_step = steps[8];               \
        const npy_intp width = sizes[3], step = steps[11];                                         \
        for (npy_intp i = 0; i < sizes[0]; i++) {                                                  \
            const char *labels = args[0] + i * steps[0], *weights = args[1] + i * steps[1];        \
            const double spread = *(const double *)(args[2] + i * steps[2]);                       \
            const int64_t ignored = index_at(args[3] + i * steps[3]);                              \
            double total = 0;                                                                      \
            if (!(isgreaterequal(spread, 0) && islessequal(spread, 1)))                            \
                return report(PyExc_ValueError,                                                    \
                              "cross_entropy: label_smoothing must be from 0 to 1, not %g.", spread); \
            if (!total_weight(labels, count, steps[7], weights, classes, weight_step, ignored, &total)) \
                return;                                                                            \
            if (!args[4][i * steps[4]] || total == 0) total = 1;                                   \
            for (npy_intp k = 0; k < count; k++) {                                                 \
                const int64_t label = index_at(labels + k * steps[7]);                             \
                const bool counted = label != ignored && label >= 0 && label < classes;            \
                char *row = args[6] + i * steps[6] + k * steps[10];                                \
                const bool whole = width == classes, smoothed = whole && counted && spread;        \
                if (!smoothed && step == sizeof(T)) memset(row, 0, width * sizeof(T));             \
                else                                                                               \
                    for (npy_intp c = 0; c < width; c++)                                           \
                        *(T *)(row + c * step) = smoothed ? COST(c) * (spread / classes) : 0;      \
                if (counted && width) *(T *)(row + whole * label * step) += COST(label) * (1 - spread); \
            }                                                                                      \
        }                                                                                          \
    }
#define COST(class) (-*(const double *)(weights + (class) * weight_step) / total)
LABEL_FACTORS(label_factors_f, float)
LABEL_FACTORS(label_factors_d, double)

const Loop lookup_loops[] = {
    BOTH(label_factors, "(n),(c),(),(),(),(m)->(n,m)", 6, "qddq?ff", "qddq?dd"),
    BOTH(unless_failed, "(),(),(k)->()", 3, "f?Bf", "d?Bd"),
    {"unless_unlike_python", "(),(),(k)->()", 3, "q?Bq", unless_unlike_python},
    {"place", NULL, 3, "qqqq", place},
    ROW_LOOPS(b, "?"), ROW_LOOPS(i, "i"), ROW_LOOPS(q, "q"), ROW_LOOPS(f, "f"),
    ROW_LOOPS(d, "d"), ROW_LOOPS(F, "F"), ROW_LOOPS(D, "D"),
    BOTH(max_rows, "(k,n),(k),(m,n)->(m,n)", 3, "fqff", "dqdd"),
    {NULL},
};
