/* The exponential of a matrix and its Fréchet derivative, by scaling and squaring, in double precision.

   The scaled matrix goes into a Taylor polynomial, which needs no solve. While the result is squared,
   its diagonal is kept both as it is and less one. So a slow rate is not rounded away beside a fast
   one, and squaring more often than the spectrum needs costs no accuracy. */
#include "lapack.h"

/* Up to this 1-norm, the terms beyond DEGREE are below rounding, in the derivative too. */
enum { POWERS = 4, DEGREE = 16 };
#define LARGEST_NORM 0.68
enum { TINY = 4 };

/* A matrix in dense rows, and its derivative if that is wanted. */
typedef struct {
    double *value, *slope;
} Dual;

typedef struct {
    int parts;
    npy_intp n, area;
    /* The first power is the scaled matrix. */
    Dual powers[POWERS], sum, next;
    double *spare;
    Number *diagonal, *less_one;
} Work;

INLINE Block square(const Work *w, double *data) { return dense_square(w->parts, data, w->n); }

INLINE void add_scaled(double *restrict to, double factor, const double *restrict x, npy_intp count) {
    for (npy_intp i = 0; i < count; i++) to[i] += factor * x[i];
}

/* c += a @ b. With a constant `n`, this is done before a general product has started. */
INLINE void add_tiny_product(int parts, int n, const double *restrict a, const double *restrict b, double *restrict c) {
    const int width = parts * n;
    for (int i = 0; i < n; i++, a += width, c += width)
        for (int k = 0; k < n; k++)
            for (int j = 0; j < width; j++) {
                c[j] += a[parts * k] * b[k * width + j];
                if (parts == 2) c[j] += (j % 2 ? a[2 * k + 1] : -a[2 * k + 1]) * b[k * width + (j ^ 1)];
            }
}

INLINE void multiply_tiny(int parts, int n, Dual a, Dual b, Dual c) {
    double sum[2 * TINY * TINY];
    fill(sum, parts * n * n, 0);
    add_tiny_product(parts, n, a.value, b.value, sum);
    memcpy(c.value, sum, parts * n * n * sizeof *sum);
    if (!c.slope) return;
    fill(sum, parts * n * n, 0);
    add_tiny_product(parts, n, a.slope, b.value, sum);
    add_tiny_product(parts, n, a.value, b.slope, sum);
    memcpy(c.slope, sum, parts * n * n * sizeof *sum);
}

static void multiply_duals(const Work *w, Dual a, Dual b, Dual c) {
    if (w->n == 2) return w->parts == 1 ? multiply_tiny(1, 2, a, b, c) : multiply_tiny(2, 2, a, b, c);
    if (w->n == 3) return w->parts == 1 ? multiply_tiny(1, 3, a, b, c) : multiply_tiny(2, 3, a, b, c);
    if (w->n == 4) return w->parts == 1 ? multiply_tiny(1, 4, a, b, c) : multiply_tiny(2, 4, a, b, c);
    multiply(w->parts, false, square(w, a.value), square(w, b.value), square(w, c.value));
    if (!c.slope) return;
    multiply(w->parts, false, square(w, a.slope), square(w, b.value), square(w, c.slope));
    multiply(w->parts, false, square(w, a.value), square(w, b.slope), square(w, w->spare));
    add_scaled(c.slope, 1, w->spare, w->area);
}

INLINE void advance(Work *w) {
    const Dual old = w->sum;
    w->sum = w->next, w->next = old;
}

/* sum = exp(A) - I, by Horner's rule in the last power, as Paterson and Stockmeyer do. */
static void sum_series(Work *w) {
    double terms[DEGREE + 1] = {1};
    for (int k = 1; k <= DEGREE; k++) terms[k] = terms[k - 1] / k;
    for (int k = 1; k < POWERS; k++) multiply_duals(w, w->powers[k - 1], w->powers[0], w->powers[k]);
    fill(w->sum.value, w->area, 0);
    if (w->sum.slope) fill(w->sum.slope, w->area, 0);
    for (int first = DEGREE - POWERS; first >= 0; first -= POWERS) {
        for (int k = POWERS; k > 0; k--) {
            add_scaled(w->sum.value, terms[first + k], w->powers[k - 1].value, w->area);
            if (w->sum.slope) add_scaled(w->sum.slope, terms[first + k], w->powers[k - 1].slope, w->area);
        }
        if (first) multiply_duals(w, w->sum, w->powers[POWERS - 1], w->next), advance(w);
    }
}

/* The matrix is `sum`, whose own diagonal is zero, plus `diagonal`. The slope is halved, since the
   direction was not scaled with the matrix. */
INLINE void square_once(int parts, Work *w) {
    const npy_intp n = w->n;
    multiply_duals(w, w->sum, w->sum, w->next);
    const Block old = dense_square(parts, w->sum.value, n), new = dense_square(parts, w->next.value, n);
    const Block old_slope = dense_square(parts, w->sum.slope, n), slope = dense_square(parts, w->next.slope, n);
    for (npy_intp i = 0; i < n; i++)
        for (npy_intp j = 0; j < n; j++) {
            const Number both = w->diagonal[i] + w->diagonal[j];
            if (i != j) set_number(parts, new, i, j, number_in(parts, new, i, j) + product_of(parts, both, number_in(parts, old, i, j)));
            if (slope.data)
                set_number(parts, slope, i, j, 0.5 * (number_in(parts, slope, i, j) + product_of(parts, both, number_in(parts, old_slope, i, j))));
        }
    for (npy_intp i = 0; i < n; i++) {
        const Number x = w->diagonal[i], others = number_in(parts, new, i, i);
        const Number less_one = product_of(parts, w->less_one[i], 1 + x) + others;
        const bool is_near_one = rough_size(parts, less_one) < 0.5;
        w->diagonal[i] = is_near_one ? 1 + less_one : product_of(parts, x, x) + others;
        w->less_one[i] = is_near_one ? less_one : w->diagonal[i] - 1;
        set_number(parts, new, i, i, 0);
    }
    advance(w);
}

/* How often a finite matrix has to be halved. */
INLINE int halvings(int parts, Block a) {
    const double small = 0x1p-40; /* So that no sum overflows. */
    double norm = 0;
    for (npy_intp j = 0; j < a.columns; j++) {
        double sum = 0;
        for (npy_intp i = 0; i < a.rows; i++) sum += rough_size(parts, small * number_in(parts, a, i, j));
        norm = MAX(norm, sum);
    }
    return norm <= small * LARGEST_NORM ? 0 : ilogb(norm / LARGEST_NORM) + 41;
}

/* From the first power to `sum`. */
INLINE void exponentiate(int parts, Work *w) {
    double *const a = w->powers[0].value;
    if (!all_finite(a, w->area)) return fill(w->sum.slope ? w->sum.slope : w->sum.value, w->area, NAN);
    const int count = halvings(parts, dense_square(parts, a, w->n));
    const double scale = ldexp(1, -count);
    for (npy_intp i = 0; i < w->area; i++) a[i] *= scale;
    sum_series(w);
    for (npy_intp i = 0; i < w->n; i++) {
        const Block sum = dense_square(parts, w->sum.value, w->n);
        w->diagonal[i] = 1 + (w->less_one[i] = number_in(parts, sum, i, i));
        set_number(parts, sum, i, i, 0);
    }
    for (int k = 0; k < count; k++) square_once(parts, w);
    for (npy_intp i = 0; i < w->n; i++) set_number(parts, dense_square(parts, w->sum.value, w->n), i, i, w->diagonal[i]);
}

static bool prepare(Work *w, int parts, npy_intp n, bool with_slope) {
    const npy_intp area = n * n * parts, each = (1 + with_slope) * area;
    double *memory = doubles(4 * n + (POWERS + 2) * each + with_slope * area);
    if (!memory) return false;
    *w = (Work){parts, n, area, .diagonal = (Number *)memory, .less_one = (Number *)memory + n};
    memory += 4 * n;
    for (int k = 0; k < POWERS + 2; k++, memory += each)
        *(k < POWERS ? &w->powers[k] : k == POWERS ? &w->sum : &w->next) = (Dual){memory, with_slope ? memory + area : NULL};
    w->spare = memory;
    return true;
}

INLINE bool is_zero(int parts, Block a, bool with_diagonal) {
    for (npy_intp i = 0; i < a.rows; i++)
        for (npy_intp j = 0; j < a.columns; j++)
            if ((with_diagonal || i != j) && number_in(parts, a, i, j) != 0) return false;
    return true;
}

SIZED(matrix_exponential) {
    const npy_intp n = sizes[1];
    Work w;
    if (!n || !prepare(&w, parts, n, false)) return;
    const Block a = dense_square(parts, w.powers[0].value, n);
    for (npy_intp r = 0; r < sizes[0]; r++) {
        copy_numbers(parts, OPERAND(0, n, n, steps[2], steps[3]), a);
        /* An infinite entry of a diagonal matrix, or one that overflows, leaves the others alone. */
        const bool is_diagonal = is_zero(parts, a, false);
        for (npy_intp i = 0; is_diagonal && i < n; i++)
            set_number(parts, a, i, i, parts == 1 ? exp(value_in(a, i, i)) : cexp(number_in(parts, a, i, i)));
        if (!is_diagonal) exponentiate(parts, &w);
        copy_numbers(parts, is_diagonal ? a : dense_square(parts, w.sum.value, n), OPERAND(1, n, n, steps[4], steps[5]));
    }
    feclearexcept(FE_ALL_EXCEPT);
}

SIZED(exponential_slope) {
    const npy_intp n = sizes[1];
    Work w;
    if (!n || !prepare(&w, parts, n, true)) return;
    const Block direction = dense_square(parts, w.powers[0].slope, n);
    for (npy_intp r = 0; r < sizes[0]; r++) {
        copy_numbers(parts, OPERAND(0, n, n, steps[3], steps[4]), dense_square(parts, w.powers[0].value, n));
        copy_numbers(parts, OPERAND(1, n, n, steps[5], steps[6]), direction);
        if (is_zero(parts, direction, true)) fill(w.sum.slope, w.area, 0);
        else exponentiate(parts, &w);
        copy_numbers(parts, dense_square(parts, w.sum.slope, n), OPERAND(2, n, n, steps[7], steps[8]));
    }
    feclearexcept(FE_ALL_EXCEPT);
}

FOR_ALL_FOUR(matrix_exponential, 2, 1, true, 10 * CUBE(sizes[1]))
FOR_ALL_FOUR(exponential_slope, 3, 1, true, 30 * CUBE(sizes[1]))

const Loop exponential_loops[] = {
    ALL_FOUR(matrix_exponential, "(n,n)->(n,n)", 1, "ff", "dd", "FF", "DD"),
    ALL_FOUR(exponential_slope, "(n,n),(n,n)->(n,n)", 2, "fff", "ddd", "FFF", "DDD"),
    {NULL},
};
