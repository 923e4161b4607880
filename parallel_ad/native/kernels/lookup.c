/* Kernels that follow indices. kernels/lookup.py says what each computes. */
#include "indices.h"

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

TAKE_ROW(take_row_b, npy_bool)
TAKE_ROW(take_row_i, int)
TAKE_ROW(take_row_q, int64_t)
TAKE_ROW(take_row_f, float)
TAKE_ROW(take_row_d, double)
TAKE_ROW(take_row_F, float _Complex)
TAKE_ROW(take_row_D, double _Complex)

#define ROW_LOOP(letter, type) {"take_row", "(m,n),()->(n)", 2, type "q" type, take_row_##letter}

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
UNLESS_FAILED(unless_failed_F, float _Complex, PyExc_RuntimeError)
UNLESS_FAILED(unless_failed_D, double _Complex, PyExc_RuntimeError)
UNLESS_FAILED(unless_invalid, int64_t, PyExc_ValueError)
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
    {"unless_failed", "(),(),(k)->()", 3, "F?BF", unless_failed_F},
    {"unless_failed", "(),(),(k)->()", 3, "D?BD", unless_failed_D},
    {"unless_invalid", "(),(),(k)->()", 3, "q?Bq", unless_invalid},
    {"unless_unlike_python", "(),(),(k)->()", 3, "q?Bq", unless_unlike_python},
    {"place", NULL, 3, "qqqq", place},
    ROW_LOOP(b, "?"), ROW_LOOP(i, "i"), ROW_LOOP(q, "q"), ROW_LOOP(f, "f"),
    ROW_LOOP(d, "d"), ROW_LOOP(F, "F"), ROW_LOOP(D, "D"),
    {NULL},
};
