/* Matrices whose elements have one or two `parts`: real or complex ones.

   A Block describes the real parts, and each imaginary part follows its real part in memory. */
#pragma once

#include "../extension.h"
#include "matrices.h"

#include <complex.h>
#include <math.h>

typedef double complex Number;

/* Unlike `x + y * I`, this keeps an infinite `y` from spoiling `x`. */
INLINE Number number(double x, double y) {
    Number z;
    __real__ z = x, __imag__ z = y;
    return z;
}

INLINE Number product_of(int parts, Number a, Number b) {
    if (parts == 1) return creal(a) * creal(b);
    return number(creal(a) * creal(b) - cimag(a) * cimag(b), creal(a) * cimag(b) + cimag(a) * creal(b));
}

/* Within a factor of 1.5 of the absolute value, and much cheaper. */
INLINE double rough_size(int parts, Number z) { return parts == 1 ? fabs(creal(z)) : fabs(creal(z)) + fabs(cimag(z)); }

INLINE Block imaginary(Block m) { return m.data += m.size, m; }
INLINE Number number_in(int parts, Block m, npy_intp i, npy_intp j) {
    return number(value_in(m, i, j), parts == 2 ? value_in(imaginary(m), i, j) : 0);
}
INLINE void set_number(int parts, Block m, npy_intp i, npy_intp j, Number z) {
    set_in(m, i, j, creal(z));
    if (parts == 2) set_in(imaginary(m), i, j, cimag(z));
}

INLINE Block dense_columns(int parts, void *data, npy_intp size, npy_intp rows, npy_intp columns) {
    return (Block){data, size, rows, columns, parts * size, rows * parts * size};
}
/* Of doubles, by rows. */
INLINE Block dense_square(int parts, double *data, npy_intp n) { return flipped(dense_columns(parts, data, 8, n, n)); }

INLINE void copy_numbers(int parts, Block from, Block to) {
    copy_block(from, to);
    if (parts == 2) copy_block(imaginary(from), imaginary(to));
}

INLINE void exchange_rows(int parts, Block m, npy_intp i, npy_intp other) {
    for (npy_intp j = 0; j < m.columns; j++) {
        const Number kept = number_in(parts, m, i, j);
        set_number(parts, m, i, j, number_in(parts, m, other, j)), set_number(parts, m, other, j, kept);
    }
}

INLINE bool is_singular_triangle(int parts, Block a) {
    for (npy_intp i = 0; i < a.rows; i++)
        if (number_in(parts, a, i, i) == 0) return true;
    return false;
}

INLINE void fill(double *x, npy_intp count, double value) {
    for (npy_intp i = 0; i < count; i++) x[i] = value;
}

INLINE bool all_finite(const double *x, npy_intp count) {
    bool finite = true;
    for (npy_intp i = 0; i < count; i++) finite &= isfinite(x[i]) != 0;
    return finite;
}

/* The calling thread's memory FOR_MATRICES. If there is none, that is reported. */
INLINE double *doubles(npy_intp count) {
    double *memory = (double *)thread_memory(FOR_MATRICES, (count + 1) * sizeof(double));
    if (!memory) report_no_memory();
    return memory;
}

/* c = a @ b, in one dtype. With `zeros_win`, the terms that have a zero factor are left out. */
void multiply(int parts, bool zeros_win, Block a, Block b, Block c);

/* Matrix `r` of an operand. */
#define OPERAND(k, rows, columns, row, column) \
    (Block) { args[k] + r * steps[k], size, rows, columns, row, column }

/* A kernel for each dtype, whose `size` and `parts` are constants. */
#define SIZED(name) \
    INLINE void name(npy_intp size, int parts, char **args, const npy_intp *sizes, const npy_intp *steps)

#define ALL_FOUR(name, signature, inputs, f, d, F, D) \
    BOTH(name, signature, inputs, f, d), {#name, signature, inputs, F, name##_F}, {#name, signature, inputs, D, name##_D}
