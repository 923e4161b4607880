/* Determinants and their first two derivatives, in double precision. kernels/factors.py says what each computes. */
#include "lapack.h"

#include <float.h>

/* Overwrites `a` with its LU factors. The product keeps its exponent apart, against overflow. */
INLINE Number factored_determinant(int parts, Block a, int *pivots) {
    int exponent = 0;
    Number product = 1;
    factor_lu(parts, a, pivots);
    for (npy_intp i = 0; i < a.rows; i++) {
        const Number pivot = number_in(parts, a, i, i);
        if (pivot == 0) return 0;
        product = product_of(parts, product, pivots[i] == i + 1 ? pivot : -pivot);
        const double larger = MAX(fabs(cimag(product)), fabs(creal(product)));
        const int more = isfinite(larger) && larger != 0 ? ilogb(larger) + 1 : 0;
        product = number(ldexp(creal(product), -more), parts == 2 ? ldexp(cimag(product), -more) : 0);
        exponent += more;
    }
    return number(ldexp(creal(product), exponent), parts == 2 ? ldexp(cimag(product), exponent) : 0);
}

SIZED(determinant) {
    const npy_intp n = sizes[1];
    double *memory = is_work(sizes[0], n, n) ? doubles(parts * n * n + n) : NULL;
    const Block a = dense_columns(parts, memory, 8, n, n);
    for (npy_intp r = 0; memory && r < sizes[0]; r++) {
        copy_numbers(parts, OPERAND(0, n, n, steps[2], steps[3]), a);
        set_number(parts, OPERAND(1, 1, 1, 0, 0), 0, 0, factored_determinant(parts, a, (int *)(memory + parts * n * n)));
    }
    feclearexcept(FE_ALL_EXCEPT);
}

/* `left @ A @ right.T` is the diagonal of `a`, and `sign` is the determinant of `left @ right`. */
typedef struct {
    Block a, left, right;
    double sign;
} Diagonalised;

INLINE void subtract_row(int parts, Block m, npy_intp i, Number factor, npy_intp other) {
    for (npy_intp j = 0; j < m.columns; j++)
        set_number(parts, m, i, j, number_in(parts, m, i, j) - product_of(parts, factor, number_in(parts, m, other, j)));
}

/* Elimination with complete pivoting, which leaves all that is ill-conditioned to the diagonal, as an SVD
   would. `memory` has room for three matrices, of which the first holds the finite `A`. */
INLINE Diagonalised diagonalised(int parts, double *memory, npy_intp n) {
    const npy_intp area = parts * n * n;
    const Block a = dense_square(parts, memory, n);
    Diagonalised d = {a, dense_square(parts, memory + area, n), dense_square(parts, memory + 2 * area, n), 1};
    fill(memory + area, 2 * area, 0);
    for (npy_intp k = 0; k < n; k++) set_in(d.left, k, k, 1), set_in(d.right, k, k, 1);
    for (npy_intp k = 0; k < n; k++) {
        npy_intp row = k, column = k;
        double largest = 0;
        for (npy_intp i = k; i < n; i++)
            for (npy_intp j = k; j < n; j++) {
                const double here = rough_size(parts, number_in(parts, a, i, j));
                if (here > largest) largest = here, row = i, column = j;
            }
        if (largest == 0) break;
        if (row != k) exchange_rows(parts, a, k, row), exchange_rows(parts, d.left, k, row), d.sign = -d.sign;
        if (column != k) exchange_rows(parts, flipped(a), k, column), exchange_rows(parts, d.right, k, column), d.sign = -d.sign;
        const Number pivot = number_in(parts, a, k, k);
        for (npy_intp i = k + 1; i < n; i++) {
            const Number below = parts == 1 ? value_in(a, i, k) / creal(pivot) : number_in(parts, a, i, k) / pivot;
            const Number beside = parts == 1 ? value_in(a, k, i) / creal(pivot) : number_in(parts, a, k, i) / pivot;
            subtract_row(parts, columns_in(a, k + 1, n), i, below, k);
            subtract_row(parts, d.left, i, below, k);
            subtract_row(parts, d.right, i, beside, k);
        }
    }
    return d;
}

/* For each `j`, the sign times the product of the diagonal without its entries `j` and `skipped`. */
INLINE void products_of_the_others(int parts, const Diagonalised *d, npy_intp skipped, Block row) {
    Number before = d->sign, after = 1;
    for (npy_intp j = 0; j < row.columns; j++) {
        set_number(parts, row, 0, j, before);
        if (j != skipped) before = product_of(parts, before, number_in(parts, d->a, j, j));
    }
    for (npy_intp j = row.columns; j--;) {
        set_number(parts, row, 0, j, product_of(parts, number_in(parts, row, 0, j), after));
        if (j != skipped) after = product_of(parts, after, number_in(parts, d->a, j, j));
    }
}

SIZED(cofactors) {
    const npy_intp n = sizes[1], area = parts * n * n;
    double *memory = is_work(sizes[0], n, n) ? doubles(4 * area + n) : NULL;
    if (!memory) return;
    double *result = memory + 3 * area;
    int *pivots = (int *)(result + area);
    const Block a = dense_columns(parts, memory, 8, n, n), x = dense_square(parts, result, n);
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Block given = OPERAND(0, n, n, steps[2], steps[3]);
        copy_numbers(parts, given, a);
        const bool finite = all_finite(memory, area);
        const Number value = factored_determinant(parts, a, pivots);
        solve_with_lu(parts, a, pivots, false, (Block){0}, flipped(x), (char *)(memory + area));
        for (npy_intp i = 0; i < n; i++)
            for (npy_intp j = 0; j < n; j++) set_number(parts, x, i, j, product_of(parts, number_in(parts, x, i, j), finite ? value : NAN));
        /* The other way is slower, but divides by nothing small. */
        if (finite && !(rough_size(parts, value) >= DBL_MIN && all_finite(result, area))) {
            copy_numbers(parts, given, flipped(a));
            const Diagonalised d = diagonalised(parts, memory, n);
            products_of_the_others(parts, &d, -1, rows_in(x, 0, 1));
            for (npy_intp i = 0; i < n; i++)
                for (npy_intp j = 0; j < n; j++)
                    set_number(parts, d.right, i, j, product_of(parts, number_in(parts, x, 0, i), number_in(parts, d.right, i, j)));
            multiply(parts, true, flipped(d.left), d.right, x);
        }
        copy_numbers(parts, x, OPERAND(1, n, n, steps[4], steps[5]));
    }
    feclearexcept(FE_ALL_EXCEPT);
}

/* The direction is taken to the basis in which the matrix is diagonal, where the slope is simple. */
SIZED(cofactor_slope) {
    const npy_intp n = sizes[1], area = parts * n * n;
    double *memory = n ? doubles(6 * area) : NULL;
    if (!memory) return;
    const Block minors = dense_square(parts, memory + 3 * area, n);
    const Block x = dense_square(parts, memory + 4 * area, n), y = dense_square(parts, memory + 5 * area, n);
    Diagonalised d = {0};
    bool finite = false;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        if (!r || steps[0]) { /* A Hessian has many directions for one matrix. */
            copy_numbers(parts, OPERAND(0, n, n, steps[3], steps[4]), dense_square(parts, memory, n));
            if ((finite = all_finite(memory, area))) d = diagonalised(parts, memory, n);
            for (npy_intp i = 0; finite && i < n; i++) products_of_the_others(parts, &d, i, rows_in(minors, i, i + 1));
        }
        if (finite) {
            copy_numbers(parts, OPERAND(1, n, n, steps[5], steps[6]), x);
            multiply(parts, false, d.left, x, y);
            multiply(parts, false, y, flipped(d.right), x);
            for (npy_intp i = 0; i < n; i++) {
                Number total = 0;
                for (npy_intp j = 0; j < n; j++) {
                    if (j == i) continue;
                    total += product_of(parts, number_in(parts, minors, i, j), number_in(parts, x, j, j));
                    set_number(parts, y, i, j, -product_of(parts, number_in(parts, minors, i, j), number_in(parts, x, j, i)));
                }
                set_number(parts, y, i, i, total);
            }
            multiply(parts, false, flipped(d.left), y, x);
            multiply(parts, false, x, d.right, y);
        } else fill((double *)y.data, area, NAN);
        copy_numbers(parts, y, OPERAND(2, n, n, steps[7], steps[8]));
    }
    feclearexcept(FE_ALL_EXCEPT);
}

FOR_ALL_FOUR(determinant, 2, 1, true, CUBE(sizes[1]) / 2)
FOR_ALL_FOUR(cofactors, 2, 1, true, 1.5 * CUBE(sizes[1]))
FOR_ALL_FOUR(cofactor_slope, 3, 1, false, 10 * CUBE(sizes[1]))

const Loop determinant_loops[] = {
    ALL_FOUR(determinant, "(n,n)->()", 1, "ff", "dd", "FF", "DD"),
    ALL_FOUR(cofactors, "(n,n)->(n,n)", 1, "ff", "dd", "FF", "DD"),
    ALL_FOUR(cofactor_slope, "(n,n),(n,n)->(n,n)", 2, "fff", "ddd", "FFF", "DDD"),
    {NULL},
};
