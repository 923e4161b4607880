/* The routines on blocks that ../matrices.h declares, made of matmul.h's parts. */

#ifndef TRIANGLES
#define TRIANGLES
#include "../matrices.h"

_Static_assert(LARGEST_BLOCK <= DEPTH, "A packed block is one slice of a product.");

INLINE Matrix steps_of(Block x) { return (Matrix){x.data, x.row, x.column}; }

#define ROUTINES_ON_BLOCKS(letter, lanes)                                                           \
    {lanes, VECTORS * (lanes), ROWS, copy_block_##letter, pack_negated_##letter, substitute_##letter, \
     add_product_##letter, add_times_vector_##letter}
#endif

static void F(copy_block)(Block source, Block target) {
    F(copy_matrix)(target.rows, target.columns, steps_of(source), steps_of(target));
}

INLINE void F(negate)(V *x, npy_intp count) {
    for (npy_intp k = 0; k < count; k++) x[k] = -x[k];
}

static void F(pack_negated)(Block x, char *packed) {
    F(pack)(steps_of(x), x.rows, x.columns, (V *)packed);
    F(negate)((V *)packed, x.rows * ceiling(x.columns, LANES));
}

/* Rows of `x` from `i` on become the negated solution, as those before them already are. */
INLINE void F(solve_patch)(const int rows, const int vectors, Matrix a, bool unit, npy_intp i, V *x, npy_intp pitch) {
    V sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = x[(i + r) * pitch + v];
    a = from(a, i, 0);
    for (npy_intp k = 0; k < i; k++, a.data += a.column, x += pitch)
        F(add_products)(false, rows, vectors, sums, a.data, a.row, (const char *)x);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            const V solved = x[r * pitch + v] = -(unit ? sums[r][v] : sums[r][v] / ELEMENT(a, r, r));
            UNROLLED for (int below = r + 1; below < rows; below++)
                sums[below][v] = F(plus_product)(false, sums[below][v], F(splat)(ELEMENT(a, below, r)), solved);
        }
}

INLINE void F(solve_vectors)(const int vectors, Triangle t, V *x, npy_intp pitch) {
    const npy_intp n = t.a.rows;
    Matrix a = steps_of(t.a);
    /* Read from its end, an upper triangle is a lower one. */
    if (t.upper) a = (Matrix){from(a, n - 1, n - 1).data, -a.row, -a.column}, x += (n - 1) * pitch, pitch = -pitch;
    npy_intp i = 0;
    for (; i < n % ROWS; i++) F(solve_patch)(1, vectors, a, t.unit, i, x, pitch);
    for (; i < n; i += ROWS) F(solve_patch)(ROWS, vectors, a, t.unit, i, x, pitch);
}

static void F(substitute)(Triangle t, Block x, char *packed) {
    for (npy_intp j = 0; j < x.columns; j += PANEL) {
        const npy_intp width = MIN(PANEL, x.columns - j), vectors = ceiling(width, LANES);
        const Matrix own = from(steps_of(x), 0, j);
        V *panel = (V *)packed + j / LANES * x.rows;
        F(pack)(own, x.rows, width, panel);
        if (vectors == VECTORS) F(solve_vectors)(VECTORS, t, panel, VECTORS);
        else
            for (npy_intp v = 0; v < vectors; v++) F(solve_vectors)(1, t, panel + v, vectors);
        F(negate)(panel, x.rows * vectors);
        F(copy_matrix)(x.rows, width, DENSE(panel, vectors * LANES), own);
        F(negate)(panel, x.rows * vectors);
    }
}

static void F(add_product)(Block a, char *packed, Block c) {
    if (!c.rows || !c.columns) return;
    F(blocked)(&(Product){c.rows, a.columns, c.columns, steps_of(a), {0}, steps_of(c), steps_of(c), packed});
}

static void F(add_times_vector)(Block a, Block x, Block c) {
    F(times_vector)(&(Product){c.rows, a.columns, 1, steps_of(a), steps_of(x), steps_of(c), steps_of(c)});
}
