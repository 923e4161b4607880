/* The product that attention and convolution are made of: any rows of `a`, read where they lie,
   times one panel of whole vectors. */

#ifndef STRIP
#define STRIP
typedef struct {
    /* The result is `rows` by `width`, which is at most a PANEL. Its rows are contiguous. */
    npy_intp rows, width, depth;
    Matrix a, c;
    const void *panel, *bias;
    npy_intp pitch; /* Vectors from one row of the panel to the next. */
    bool adds, zeros_win;
    /* Offsets, where there are any, to use instead of the matrices' steps. */
    const npy_intp *a_rows, *c_rows;
    /* The sum runs over `depth` columns for each tap, which has `tap_rows` rows of the panel. */
    const Tap *taps;
    npy_intp tap_count, tap_rows;
} Strip;

static const Tap only_tap;

INLINE char *row_of(Matrix x, const npy_intp *offsets, npy_intp i) {
    return x.data + (offsets ? offsets[i] : i * x.row);
}
#endif

INLINE bool F(has_non_finite)(V v) { return F(any)(v - v != 0); }

INLINE void F(finish)(const Strip *s, char *row, int v, npy_intp left, V sum) {
    if (s->bias) sum += ((const V *)s->bias)[v];
    if (s->adds) sum += F(load)(row + v * sizeof(V), SIZE, left, 0);
    F(store)(row + v * sizeof(V), SIZE, left, sum);
}

OUTLINED void F(careful_rows)(const Strip *s, npy_intp first, npy_intp count) {
    for (npy_intp i = first; i < first + count; i++)
        for (int v = 0; v * LANES < s->width; v++) {
            V sum = {0};
            for (const Tap *tap = s->taps; tap < s->taps + s->tap_count; tap++) {
                const char *a = row_of(s->a, s->a_rows, i) + tap->offset;
                const V *panel = (const V *)s->panel + tap->number * s->tap_rows * s->pitch + v;
                for (npy_intp k = 0; k < s->depth; k++) {
                    const T element = *(T *)(a + k * s->a.column);
                    sum += F(mutual)(F(splat)(element), panel[k * s->pitch]);
                }
            }
            F(finish)(s, row_of(s->c, s->c_rows, i), v, s->width - v * LANES, sum);
        }
}

/* If `count` is less than `rows`, the last row is summed more than once. */
INLINE void F(strip_rows)(const int rows, const int vectors, const Strip *s, npy_intp first,
                          npy_intp count) {
    const char *a[ROWS];
    V sums[ROWS][VECTORS] = {0};
    UNROLLED for (int i = 0; i < rows; i++) {
        a[i] = row_of(s->a, s->a_rows, first + MIN(i, count - 1));
        __asm__("" : "+r"(a[i])); /* Or the compiler keeps both terms, and runs out of registers. */
    }
    const npy_intp pitch = s->pitch, step = s->a.column;
    for (const Tap *tap = s->taps, *end = tap + s->tap_count; tap < end; tap++) {
        const V *panel = (const V *)s->panel + tap->number * s->tap_rows * pitch;
        const V *const stop = panel + s->depth * pitch;
        for (npy_intp offset = tap->offset; panel != stop; panel += pitch, offset += step) {
            __asm__("" : "+r"(offset)); /* Or the compiler advances a pointer for each row. */
            UNROLLED for (int i = 0; i < rows; i++) {
                const V element = F(splat)(*(const T *)(a[i] + offset));
                UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += element * panel[v];
            }
        }
    }
    if (s->zeros_win) { /* What is not finite spoils a whole row or column. */
        V probe = sums[0][0];
        UNROLLED for (int i = 1; i < rows; i++) probe += sums[i][0];
        UNROLLED for (int v = 1; v < vectors; v++) probe += sums[0][v];
        if (F(has_non_finite)(probe)) return F(careful_rows)(s, first, count);
    }
    const V *bias = s->bias;
    const bool adds = s->adds;
    const npy_intp last = s->width - (vectors - 1) * LANES;
    if (bias)
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += bias[v];
    UNROLLED for (int i = 0; i < rows; i++) {
        if (i == count) break;
        char *c = row_of(s->c, s->c_rows, first + i);
        if (adds)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[i][v] += F(load)(c + v * sizeof(V), SIZE, v < vectors - 1 ? LANES : last, 0);
        UNROLLED for (int v = 0; v < vectors; v++)
            F(store)(c + v * sizeof(V), SIZE, v < vectors - 1 ? LANES : last, sums[i][v]);
    }
}

INLINE void F(strip_of)(const int vectors, const Strip *s) {
    for (npy_intp i = 0, left; (left = s->rows - i) > 0;) {
        const npy_intp count = height_of_patch(left);
        if (count > 4) F(strip_rows)(6, vectors, s, i, count);
        else F(strip_rows)(4, vectors, s, i, count);
        i += count;
    }
}

OUTLINED void F(strip_1)(const Strip *s) { F(strip_of)(1, s); }
OUTLINED void F(strip_2)(const Strip *s) { F(strip_of)(2, s); }
#if VECTORS > 2
OUTLINED void F(strip_3)(const Strip *s) { F(strip_of)(3, s); }
OUTLINED void F(strip_4)(const Strip *s) { F(strip_of)(4, s); }
#endif

INLINE void F(strip)(const Strip *s) {
    static void (*const by_vectors[])(const Strip *) = {
        F(strip_1), F(strip_2),
#if VECTORS > 2
        F(strip_3), F(strip_4),
#endif
    };
    by_vectors[(s->width - 1) / LANES](s);
}

/* Moves a block of at most LANES by LANES, whose rows are contiguous, into columns that are. */
INLINE void F(transpose_block)(npy_intp rows, npy_intp columns, Matrix source, Matrix target) {
    V square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++)
        square[i] = i < rows ? F(load)(source.data + i * source.row, SIZE, columns, 0) : (V){0};
    F(transpose_square)(square);
    UNROLLED for (int j = 0; j < LANES; j++)
        if (j < columns) F(store)(target.data + j * target.column, SIZE, rows, square[j]);
}

OUTLINED void F(copy_matrix)(npy_intp m, npy_intp n, Matrix source, Matrix target) {
    if (m > 1 && source.row == SIZE && (n == 1 || source.column != SIZE))
        if (target.row == SIZE || target.column == SIZE) {
            const npy_intp rows = n;
            n = m, m = rows, source = transposed(source), target = transposed(target);
        }
    if (source.column == SIZE && target.row == SIZE && target.column != SIZE) {
        for (npy_intp i = 0; i < m; i += LANES)
            for (npy_intp j = 0; j < n; j += LANES)
                if (i + LANES <= m && j + LANES <= n)
                    F(transpose_block)(LANES, LANES, from(source, i, j), from(target, i, j));
                else F(transpose_block)(m - i, n - j, from(source, i, j), from(target, i, j));
        return;
    }
    for (npy_intp r = 0; r < m; r++) {
        char *x = from(source, r, 0).data, *y = from(target, r, 0).data;
        const npy_intp x_step = source.column, y_step = target.column;
        ALONG_ROW(PUT(y, GET(x, 0)));
    }
}
