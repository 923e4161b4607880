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
    /* Offsets, for both or for neither, to use instead of the matrices' steps. */
    const npy_intp *a_rows, *c_rows;
    /* The sum runs over `depth` columns for each tap, which has `tap_rows` rows of the panel. */
    const Tap *taps;
    npy_intp tap_count, tap_rows;
} Strip;

static const Tap only_tap;

/* What is known of a patch. A whole one is EVEN, with one tap and no offsets, or else LISTED. */
typedef enum { RAGGED, EVEN, LISTED } Form;

INLINE char *row_of(const Form form, Matrix x, const npy_intp *offsets, npy_intp i) {
    return x.data + (form == LISTED || (form == RAGGED && offsets) ? offsets[i] : i * x.row);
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
                const char *a = row_of(RAGGED, s->a, s->a_rows, i) + tap->offset;
                const V *panel = (const V *)s->panel + tap->number * s->tap_rows * s->pitch + v;
                for (npy_intp k = 0; k < s->depth; k++) {
                    const T element = *(T *)(a + k * s->a.column);
                    sum = F(plus_mutual)(sum, F(splat)(element), panel[k * s->pitch]);
                }
            }
            F(finish)(s, row_of(RAGGED, s->c, s->c_rows, i), v, s->width - v * LANES, sum);
        }
}

/* If `count` is less than `rows`, the last row is summed more than once. */
INLINE void F(strip_rows)(const Form form, const int rows, const int vectors, const Strip *s,
                          npy_intp first, npy_intp count) {
    const char *a[ROWS];
    V sums[ROWS][VECTORS] = {0};
    UNROLLED for (int i = 0; i < rows; i++) {
        a[i] = row_of(form, s->a, s->a_rows, first + MIN(i, count - 1));
        __asm__("" : "+r"(a[i])); /* Without this, the compiler keeps both terms, and runs out of registers. */
    }
    const npy_intp pitch = s->pitch, step = s->a.column;
    const Tap *const taps = form == EVEN ? &only_tap : s->taps;
    for (const Tap *tap = taps, *end = tap + (form == EVEN ? 1 : s->tap_count); tap < end; tap++) {
        const V *panel = (const V *)s->panel + tap->number * s->tap_rows * pitch;
        const V *const stop = panel + s->depth * pitch;
        for (npy_intp offset = tap->offset; panel != stop; panel += pitch, offset += step) {
            __asm__("" : "+r"(offset)); /* Without this, the compiler advances a pointer for each row. */
            UNROLLED for (int i = 0; i < rows; i++) {
                const V element = F(splat)(*(const T *)(a[i] + offset));
                UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += element * panel[v];
            }
        }
    }
    if (s->zeros_win) { /* What is not finite spoils a whole row or column. */
        V probes[2] = {sums[0][0], sums[1][1 % vectors]};
        UNROLLED for (int i = 2; i < rows; i++) probes[i % 2] += sums[i][i % vectors];
        if (__builtin_expect(F(has_non_finite)(probes[0] + probes[1]), 0))
            return F(careful_rows)(s, first, count);
    }
    const V *bias = s->bias;
    const npy_intp last = form == RAGGED ? s->width - (vectors - 1) * LANES : LANES;
    char *c[ROWS];
    UNROLLED for (int i = 0; i < rows; i++) c[i] = row_of(form, s->c, s->c_rows, first + MIN(i, count - 1));
#define EACH_RESULT UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int v = 0; v < vectors; v++)
    if (bias) EACH_RESULT sums[i][v] += bias[v];
    if (s->adds)
        EACH_RESULT sums[i][v] += F(load)(c[i] + v * sizeof(V), SIZE, v < vectors - 1 ? LANES : last, 0);
    EACH_RESULT F(store)(c[i] + v * sizeof(V), SIZE, v < vectors - 1 ? LANES : last, sums[i][v]);
}

/* A short sum takes hardly longer than finding its rows, so whole patches have code of their own.
   Returns how many rows they cover. */
INLINE npy_intp F(whole_patches)(const Form form, const Strip *s) {
    npy_intp i = 0;
    for (const npy_intp rows = s->rows; height_of_patch(rows - i) == ROWS; i += ROWS)
        F(strip_rows)(form, ROWS, VECTORS, s, i, ROWS);
    for (; s->rows - i >= 4 && s->rows - i != 5; i += 4) F(strip_rows)(form, 4, VECTORS, s, i, 4);
    return i;
}

OUTLINED npy_intp F(even_patches)(const Strip *s) { return F(whole_patches)(EVEN, s); }
OUTLINED npy_intp F(listed_patches)(const Strip *s) { return F(whole_patches)(LISTED, s); }

INLINE void F(strip_of)(const int vectors, const Strip *s, npy_intp i) {
    for (npy_intp count; i < s->rows; i += count)
        if ((count = height_of_patch(s->rows - i)) > 4) F(strip_rows)(RAGGED, 6, vectors, s, i, count);
        else F(strip_rows)(RAGGED, 4, vectors, s, i, count);
}

OUTLINED void F(ragged_patches)(const Strip *s, npy_intp first) {
    if (s->width <= LANES) F(strip_of)(1, s, first);
    else if (VECTORS == 2 || s->width <= 2 * LANES) F(strip_of)(2, s, first);
    else if (s->width <= 3 * LANES) F(strip_of)(VECTORS - 1, s, first);
    else F(strip_of)(VECTORS, s, first);
}

INLINE void F(strip)(const Strip *s) {
    const npy_intp done = s->width < PANEL ? 0 : s->a_rows ? F(listed_patches)(s) : F(even_patches)(s);
    if (done < s->rows) F(ragged_patches)(s, done);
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
#define COPY_ROWS(from_step, to_step)                                          \
    for (npy_intp r = 0; r < m; r++) {                                         \
        char *x = from(source, r, 0).data, *y = from(target, r, 0).data;       \
        const npy_intp x_step = from_step, y_step = to_step;                   \
        fetch_bytes(x + AHEAD * source.row, 128);                              \
        ALONG_ROW(PUT(y, GET(x, 0)));                                          \
    }
    if (source.column == SIZE && target.column == SIZE) COPY_ROWS(SIZE, SIZE)
    else COPY_ROWS(source.column, target.column)
}
