/* Products with a sparse matrix. kernels/sparse_products.py says what each computes.

   Indices are data, which the runner's proof does not cover. Each is read once, and one that
   would lead outside its array is skipped. */

#define INDEX_AT(address) ((npy_intp) * (const volatile uint32_t *)(address))

typedef struct {
    const char *values, *places, *columns;
    npy_intp value_step, place_step, column_step, row_step;
    npy_intp value_count, rows, start, stop;
    bool placed;
} F(Entries);

/* `count` elements of one row of the result, which fill at most `vectors` vectors. With `careful`
   a zero wins. Returns whether any is NaN. */
INLINE bool F(sparse_block)(const F(Entries) * e, const char *dense, npy_intp step, char *out,
                            npy_intp out_step, int vectors, npy_intp count, bool careful) {
    V sums[4] = {{0}};
    for (npy_intp j = e->start; j < e->stop; j++) {
        const npy_intp row = INDEX_AT(e->columns + j * e->column_step);
        const npy_intp place = e->placed ? INDEX_AT(e->places + j * e->place_step) : j;
        if (row >= e->rows || place >= e->value_count) continue;
        const V value = F(splat)(*(const T *)(e->values + place * e->value_step));
        const char *from = dense + row * e->row_step;
#pragma GCC unroll 4
        for (int k = 0; k < vectors; k++) {
            const V x = F(load)(from + k * LANES * step, step, count - k * LANES, 0);
            const V sum = sums[k] + value * x;
            sums[k] = careful ? F(choose)((value == 0) | (x == 0), sums[k], sum) : sum;
        }
    }
    MASK invalid = {0};
#pragma GCC unroll 4
    for (int k = 0; k < vectors; k++) {
        F(store)(out + k * LANES * out_step, out_step, count - k * LANES, sums[k]);
        invalid |= sums[k] != sums[k];
    }
    return F(any)(invalid);
}

INLINE bool F(sparse_scalar)(const F(Entries) * e, const char *dense, char *out) {
    T sum = 0;
    for (npy_intp j = e->start; j < e->stop; j++) {
        const npy_intp row = INDEX_AT(e->columns + j * e->column_step);
        const npy_intp place = e->placed ? INDEX_AT(e->places + j * e->place_step) : j;
        if (row >= e->rows || place >= e->value_count) continue;
        sum += *(const T *)(e->values + place * e->value_step) *
               *(const T *)(dense + row * e->row_step);
    }
    *(T *)out = sum;
    return sum != sum;
}

static LOOP(F(sparse_row)) {
    const npy_intp entries = sizes[3], n = sizes[5], step = steps[12], out_step = steps[13];
    F(Entries) e = {.value_step = steps[8], .place_step = steps[9], .column_step = steps[10],
                    .row_step = steps[11], .value_count = sizes[1], .rows = sizes[4],
                    .placed = sizes[2] >= entries};
    for (npy_intp i = 0; i < sizes[0]; i++) {
        const char *dense = args[3] + i * steps[3];
        char *out = args[7] + i * steps[7];
        const npy_intp stop = INDEX_AT(args[5] + i * steps[5]);
        e.values = args[0] + i * steps[0];
        e.places = args[1] + i * steps[1];
        e.columns = args[2] + i * steps[2];
        e.start = INDEX_AT(args[4] + i * steps[4]);
        e.stop = MIN(stop, entries);
        bool invalid = n == 1 && F(sparse_scalar)(&e, dense, out);
        for (npy_intp c = 0, width; n > 1 && c < n; c += width) {
            const char *from = dense + c * step;
            char *to = out + c * out_step;
            if (step == SIZE && n - c >= (width = 4 * LANES))
                invalid |= F(sparse_block)(&e, from, SIZE, to, out_step, 4, width, false);
            else if (step == SIZE && n - c >= (width = 2 * LANES))
                invalid |= F(sparse_block)(&e, from, SIZE, to, out_step, 2, width, false);
            else
                invalid |= F(sparse_block)(&e, from, step, to, out_step, 1,
                                           width = MIN(LANES, n - c), false);
        }
        for (npy_intp c = 0; invalid && args[6][i * steps[6]] && c < n; c += LANES)
            F(sparse_block)(&e, dense + c * step, step, out + c * out_step, out_step, 1, n - c,
                            true);
    }
    F(forget_flags)();
}

INLINE T F(dot_of_rows)(const char *a, npy_intp a_step, const char *b, npy_intp b_step, npy_intp n,
                        bool careful) {
    V sum = {0};
    for (npy_intp c = 0; c < n; c += LANES) {
        const V x = F(load)(a + c * a_step, a_step, n - c, 0);
        const V y = F(load)(b + c * b_step, b_step, n - c, 0);
        const V more = sum + x * y;
        sum = careful ? F(choose)((x == 0) | (y == 0), sum, more) : more;
    }
    return F(total)(sum);
}

static LOOP(F(row_dot)) {
    const npy_intp n = sizes[2], a_step = steps[6], b_step = steps[8];
    for (npy_intp i = 0; i < sizes[0]; i++) {
        const npy_intp row = INDEX_AT(args[2] + i * steps[2]);
        const npy_intp column = INDEX_AT(args[3] + i * steps[3]);
        T sum = 0;
        if (row < sizes[1] && column < sizes[3]) {
            const char *a = args[0] + i * steps[0] + row * steps[5];
            const char *b = args[1] + i * steps[1] + column * steps[7];
            sum = n == 1 ? *(const T *)a * *(const T *)b
                         : F(dot_of_rows)(a, a_step, b, b_step, n, false);
            if (sum != sum) sum = F(dot_of_rows)(a, a_step, b, b_step, n, true);
        }
        *(T *)(args[4] + i * steps[4]) = sum;
    }
    F(forget_flags)();
}

#undef INDEX_AT
