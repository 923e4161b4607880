/* Blocks of matrices, and the SIMD routines that large factorisations and solves are made of. */
#pragma once

#include "loops.h"

/* `size` is that of an element. It and the two steps are in bytes. */
typedef struct {
    char *data;
    npy_intp size, rows, columns, row, column;
} Block;

INLINE Block by_rows(void *data, npy_intp size, npy_intp rows, npy_intp columns) {
    return (Block){data, size, rows, columns, columns * size, size};
}
INLINE Block by_columns(void *data, npy_intp size, npy_intp rows, npy_intp columns) {
    return (Block){data, size, rows, columns, size, rows * size};
}
INLINE Block flipped(Block m) { return (Block){m.data, m.size, m.columns, m.rows, m.column, m.row}; }
INLINE char *address_in(Block m, npy_intp i, npy_intp j) { return m.data + i * m.row + j * m.column; }
INLINE Block rows_in(Block m, npy_intp start, npy_intp stop) {
    return (Block){address_in(m, start, 0), m.size, stop - start, m.columns, m.row, m.column};
}
INLINE Block columns_in(Block m, npy_intp start, npy_intp stop) { return flipped(rows_in(flipped(m), start, stop)); }
INLINE Block square_in(Block m, npy_intp start, npy_intp stop) { return columns_in(rows_in(m, start, stop), start, stop); }

INLINE double value_in(Block m, npy_intp i, npy_intp j) {
    return m.size == 8 ? *(const double *)address_in(m, i, j) : *(const float *)address_in(m, i, j);
}
INLINE void set_in(Block m, npy_intp i, npy_intp j, double value) {
    if (m.size == 8) *(double *)address_in(m, i, j) = value;
    else *(float *)address_in(m, i, j) = (float)value;
}

/* One triangle of a square block. The diagonal of a `unit` one is taken for ones. */
typedef struct {
    Block a;
    bool upper, unit;
} Triangle;

enum { LARGEST_BLOCK = 192 };

/* Each gives an element the same bits, whichever other rows and columns are in the call.

   A packed block has at most LARGEST_BLOCK rows. It is aligned as a vector, and its columns are padded
   to a multiple of `lanes`. From any multiple of `panel` on, they are a packed block too. */
typedef struct {
    npy_intp lanes, panel, patch_rows;
    void (*copy)(Block from, Block to);
    void (*pack_negated)(Block x, char *packed);
    /* x = inv(t) @ x, which is also left negated in `packed`. */
    void (*substitute)(Triangle t, Block x, char *packed);
    /* c += a @ packed, for whole panels or to the end of `packed`. It uses the memory FOR_KERNEL. */
    void (*add_product)(Block a, char *packed, Block c);
    /* c += a @ x, for a single column. */
    void (*add_times_vector)(Block a, Block x, Block c);
} BlockRoutines;

/* Each for float, and for double. The last are those of this CPU. */
extern const BlockRoutines baseline_blocks[2], avx2_blocks[2], avx512_blocks[2], *block_routines;
INLINE const BlockRoutines *routines_for(Block m) { return &block_routines[m.size == 8]; }

INLINE npy_intp rounded_up(npy_intp x, npy_intp unit) { return (x + unit - 1) / unit * unit; }
INLINE double time_of(npy_intp size, double multiply_adds) { return 0.25 * NS_PER_MULTIPLY_ADD * size * multiply_adds; }

/* A transposition goes in strips of 8 rows, and so uses whole cache lines on both sides. */
INLINE void copy_elements(Block from, Block to) {
    const npy_intp strip = from.row == from.size && to.row == to.size ? to.rows : 8;
    for (npy_intp top = 0; top < to.rows; top += strip)
        for (npy_intp j = 0; j < to.columns; j++)
            for (npy_intp i = top, end = MIN(top + strip, to.rows); i < end; i++)
                if (from.size != to.size) set_in(to, i, j, value_in(from, i, j));
                else if (to.size == 8) memcpy(address_in(to, i, j), address_in(from, i, j), 8);
                else memcpy(address_in(to, i, j), address_in(from, i, j), 4);
}

/* These convert between float and double. Idle workers share a large copy, and a tiny one is not worth a call. */
void copy_unshared(Block from, Block to);
void copy_large_block(const Block *from, const Block *to);
INLINE void copy_block(Block from, Block to) {
    if (to.rows * to.columns < 256) return copy_elements(from, to);
    const Block source = from, target = to;
    copy_large_block(&source, &target);
}
