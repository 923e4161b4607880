/* c = a @ b + addend, for any strides.

   A block of b is packed into panels that stay in the second-level cache. A patch of c, ROWS high
   and a panel wide, is summed in registers, with a's elements broadcast from where they lie. */

#ifndef ROWS
#define ROWS 6
#define VECTORS VECTORS_IN_PANEL(VECTOR_BYTES)
#define PANEL (VECTORS * LANES)
#define DEPTH (VECTOR_BYTES == 64 ? 384 : 256)
#define BLOCK_BYTES (VECTOR_BYTES == 64 ? 384 * 1024 : 192 * 1024)
#define BAND (8 * ROWS)
/* The hardware does not foresee reads that jump from page to page. */
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define AHEAD 8
/* The next block of b is fetched during this many rows. Any sooner, it would crowd the cache. */
#define LAST_ROWS 48
/* So few rows do not repay packing b. It is read where it lies, this many rows at a time. */
#define FEW_ROWS 36
#define SHALLOW 32

/* Steps are in bytes. An absent addend has no data. */
typedef struct {
    char *data;
    npy_intp row, column;
} Matrix;

INLINE Matrix transposed(Matrix x) { return (Matrix){x.data, x.column, x.row}; }
INLINE Matrix from(Matrix x, npy_intp i, npy_intp j) {
    return (Matrix){x.data ? x.data + i * x.row + j * x.column : NULL, x.row, x.column};
}

typedef struct {
    npy_intp m, k, n;
    Matrix a, b, addend, c;
    /* If not NULL, a wider b of so many vectors, packed slice after slice, in which this one begins there. */
    void *packed;
    npy_intp packed_pitch, first_column;
} Product;

INLINE void fetch_bytes(const char *start, int count) {
    UNROLLED for (int line = 0; line < count; line += 64) PREFETCH(start + line);
}

/* Two patches of four keep the multipliers busier than one of six and one of two. */
INLINE npy_intp height_of_patch(npy_intp left) { return MIN(left, left == 7 || left == 8 ? 4 : ROWS); }

/* Memory that will be read next, in runs of bytes. Patches fetch it while they multiply. */
typedef struct {
    const char *next, *end;
    npy_intp bytes, pitch, runs;
} Coming;

#define FETCHED_BYTES (VECTOR_BYTES == 64 ? 128 : 64)

INLINE Coming coming(Matrix x, npy_intp rows, npy_intp columns, npy_intp size) {
    if (x.column != size) {
        const npy_intp height = columns;
        columns = rows, rows = height, x = transposed(x);
    }
    if (x.column != size || !rows || !columns) return (Coming){0};
    return (Coming){x.data, x.data + columns * size, columns * size, x.row, rows};
}

INLINE void fetch_some(Coming *c) {
    if (!c->runs) return;
    fetch_bytes(c->next, FETCHED_BYTES);
    if (__builtin_expect((c->next += FETCHED_BYTES) >= c->end, 0))
        c->next = (c->end += c->pitch) - c->bytes, c->runs--;
}
#endif

OUTLINED void F(store_ragged)(npy_intp rows, npy_intp width, const V *sums, const Matrix *addend,
                              const Matrix *c) {
    for (npy_intp i = 0; i < rows; i++)
        for (npy_intp j = 0; j < width; j += LANES) {
            V sum = *sums++;
            if (addend->data) sum += F(load)(from(*addend, i, j).data, addend->column, width - j, 0);
            F(store)(from(*c, i, j).data, c->column, width - j, sum);
        }
}

/* One more column of a, and row of the panel. */
INLINE void F(add_products)(const bool unrolled, const int rows, const int vectors, V sums[][VECTORS],
                            const char *column, npy_intp down, const char *panel) {
    V parts[VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) memcpy(&parts[v], panel + v * sizeof(V), sizeof(V));
    UNROLLED for (int i = 0; i < rows; i++) {
        V element = F(splat)(*(const T *)(column + i * down));
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[i][v] = F(plus_product)(unrolled, sums[i][v], element, parts[v]);
    }
}

INLINE void F(usual_step)(V sums[][VECTORS], const char *column, npy_intp down, const char *panel) {
    if (VECTOR_BYTES == 64) /* The panel comes from the second-level cache, at half its speed. */
        for (int v = 0; v < VECTORS; v++) __builtin_prefetch(panel + 1024 + v * sizeof(V));
    F(add_products)(true, ROWS, VECTORS, sums, column, down, panel);
}

/* Only the usual patches have memory `ahead` to fetch. The sums go on from `start`, if there is one. */
INLINE void F(patch)(const int rows, const int vectors, npy_intp width, npy_intp depth,
                     const Matrix *a, const Matrix *b, const Matrix *addend, const Matrix *c,
                     Coming *ahead, const V *start) {
    V sums[ROWS][VECTORS] = {0};
    if (start)
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = start[i * vectors + v];
    const char *column = a->data, *panel = b->data;
    const npy_intp down = a->row, across = a->column, pitch = b->row;
    if (depth > SHALLOW)
        for (int i = 0; i < rows; i++) fetch_bytes(c->data + i * c->row, vectors * VECTOR_BYTES);
    const char *const end = panel + depth * pitch;
    if (ahead) { /* Every instruction counts where two threads share a core, so go by fours. */
        Coming next = *ahead;
        for (const char *const whole = end - (depth & 3) * pitch; panel != whole;) {
            fetch_some(&next);
            F(usual_step)(sums, column, down, panel);
            F(usual_step)(sums, column + across, down, panel + pitch);
            F(usual_step)(sums, column + 2 * across, down, panel + 2 * pitch);
            F(usual_step)(sums, column + 3 * across, down, panel + 3 * pitch);
            column += 4 * across, panel += 4 * pitch;
        }
        *ahead = next;
    }
    for (; panel != end; column += across, panel += pitch)
        F(add_products)(false, rows, vectors, sums, column, down, panel);
    const Matrix out = *c, in = *addend;
    if (width == vectors * LANES && out.column == SIZE && (!in.data || in.column == SIZE)) {
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) {
                V sum = sums[i][v];
                if (in.data) sum += F(load)(in.data + i * in.row + v * sizeof(V), SIZE, LANES, 0);
                F(store)(out.data + i * out.row + v * sizeof(V), SIZE, LANES, sum);
            }
        return;
    }
    V spilled[ROWS * VECTORS]; /* Indexing `sums` by a variable would keep it out of registers. */
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int v = 0; v < vectors; v++) spilled[i * vectors + v] = sums[i][v];
    F(store_ragged)(rows, width, spilled, addend, c);
}

/* The usual patches, whose steps are known: of rows of `a` where they lie, of a band, and of a
   compact transposed `a`. */
OUTLINED void F(patch_of_rows)(npy_intp depth, const Matrix *a, char *panel, const Matrix *addend,
                               const Matrix *c, Coming *ahead) {
    F(patch)(ROWS, VECTORS, PANEL, depth, &(Matrix){a->data, a->row, SIZE},
             &(Matrix){panel, PANEL * SIZE}, addend, c, ahead, NULL);
}

OUTLINED void F(patch_of_band)(npy_intp depth, const Matrix *a, char *panel, const Matrix *addend,
                               const Matrix *c, Coming *ahead) {
    F(patch)(ROWS, VECTORS, PANEL, depth, &(Matrix){a->data, SIZE, ROWS * SIZE},
             &(Matrix){panel, PANEL * SIZE}, addend, c, ahead, NULL);
}

OUTLINED void F(patch_of_columns)(npy_intp depth, const Matrix *a, char *panel, const Matrix *addend,
                                  const Matrix *c, Coming *ahead) {
    F(patch)(ROWS, VECTORS, PANEL, depth, &(Matrix){a->data, SIZE, a->column},
             &(Matrix){panel, PANEL * SIZE}, addend, c, ahead, NULL);
}

OUTLINED void F(any_patch)(npy_intp rows, npy_intp width, npy_intp depth, const Matrix *a,
                           const Matrix *b, const Matrix *addend, const Matrix *c,
                           const V *start) {
#define PATCH(r, v)                                                          \
    case r * 8 + v:                                                          \
        if (v <= VECTORS) F(patch)(r, v, width, depth, a, b, addend, c, NULL, start); \
        break;
#define PATCHES(r) \
    PATCH(r, 1)    \
    PATCH(r, 2)    \
    PATCH(r, 3)    \
    PATCH(r, 4)
    switch (rows * 8 + (width + LANES - 1) / LANES) {
        PATCHES(1)
        PATCHES(2)
        PATCHES(3)
        PATCHES(4)
        PATCHES(5)
        PATCHES(6)
    }
}

/* In each `span` of lanes, one half of a's, alternating with b's in runs of `unit`. */
INLINE V F(zip)(V a, V b, int half, const int unit, const int span) {
    const MASK lanes = F(lane_numbers)(), runs = lanes % span / unit;
    const MASK picks = lanes / span * span + half * span / 2 + runs / 2 * unit + lanes % unit + runs % 2 * (BITS)LANES;
#ifdef __clang__
    V result;
    for (int lane = 0; lane < LANES; lane++) result[lane] = (runs[lane] % 2 ? b : a)[picks[lane] % LANES];
    return result;
#else
    return __builtin_shuffle(a, b, picks);
#endif
}

/* Transposes each block of `span` rows by `span` lanes, taking `unit` by `unit` as one element. */
INLINE void F(transpose_blocks)(V *square, const int unit, const int span) {
#pragma GCC unroll 4
    for (int round = unit; round < span; round *= 2) {
        V zipped[LANES];
        UNROLLED for (int k = 0; k < LANES; k++) {
            const int run = k % span / unit, first = k / span * span + run / 2 * unit + k % unit;
            zipped[k] = F(zip)(square[first], square[first + span / 2], run % 2, unit, span);
        }
        UNROLLED for (int k = 0; k < LANES; k++) square[k] = zipped[k];
    }
}

/* A shuffle is one instruction only if it keeps within 16 bytes, or moves 16 at a time. */
INLINE void F(transpose_square)(V *square) {
    F(transpose_blocks)(square, 1, 16 / SIZE);
    F(transpose_blocks)(square, 16 / SIZE, LANES);
}

/* Panel after panel, each row after row, padded with zeros to whole vectors. */
static void F(pack)(Matrix b, npy_intp depth, npy_intp width, V *packed) {
    npy_intp done = 0, whole = width / PANEL * PANEL;
    if (b.column == SIZE) {
        for (npy_intp k = 0; k < depth; k++)
            for (npy_intp j = 0; j < whole; j += PANEL) {
                fetch_bytes(from(b, k + AHEAD, j).data, PANEL * SIZE);
                memcpy(packed + j / LANES * depth + k * VECTORS, from(b, k, j).data, PANEL * SIZE);
            }
        done = whole;
    }
    for (npy_intp j = done; j < width; j += LANES) {
        npy_intp start = j / PANEL * PANEL,
                 vectors = MIN(VECTORS, (width - start + LANES - 1) / LANES);
        V *strip = packed + start / LANES * depth + (j - start) / LANES;
        npy_intp k = 0;
        for (; b.row == SIZE && b.column != SIZE && k + LANES <= depth; k += LANES) {
            V square[LANES];
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++)
                square[i] =
                    j + i < width ? F(load)(from(b, k, j + i).data, SIZE, LANES, 0) : (V){0};
            for (int i = 0; i < LANES; i++) PREFETCH(from(b, k, j + LANES + i).data);
            F(transpose_square)(square);
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) strip[(k + i) * vectors] = square[i];
        }
        for (; k < depth; k++)
            strip[k * vectors] = F(load)(from(b, k, j).data, b.column, width - j, 0);
    }
}

/* A patch would touch a cache line of a transposed `a` for every k, all in a few cache sets. Packed,
   its elements are contiguous, and those of the next patch lie `pitch` further. */
static void F(pack_band)(Matrix a, npy_intp rows, npy_intp depth, T *band, npy_intp pitch,
                         bool fetched) {
    for (npy_intp k = 0; k < depth; k++, band += ROWS) {
        const char *column = from(a, 0, k).data;
        if (!fetched) fetch_bytes(column + 2 * AHEAD * a.column, BAND * SIZE + 63);
        if (rows >= BAND)
            UNROLLED for (int p = 0; p < BAND / ROWS; p++)
                memcpy(band + p * pitch, column + p * ROWS * SIZE, ROWS * SIZE);
        else {
            npy_intp i = 0;
            T *to = band;
            for (; i + ROWS <= rows; i += ROWS, to += pitch) memcpy(to, column + i * SIZE, ROWS * SIZE);
            UNROLLED for (int r = 0; r < ROWS - 1; r++)
                if (i + r < rows) to[r] = ((const T *)column)[i + r];
        }
    }
}

/* At most ROWS rows of `a` times a packed block. It fetches what is needed `soon`, then `later`. */
INLINE void F(row_of_patches)(npy_intp rows, npy_intp depth, npy_intp width, const Matrix *a,
                              V *packed, Matrix addend, Matrix c, Coming *soon, Coming *later) {
    for (npy_intp j = 0; j < width; j += PANEL) {
        Coming *const ahead = soon->runs ? soon : later;
        const npy_intp columns = MIN(PANEL, width - j);
        const Matrix panel = {(char *)(packed + j / LANES * depth), ceiling(columns, LANES) * sizeof(V)};
        const Matrix in = from(addend, 0, j), out = from(c, 0, j);
        if (rows == ROWS && columns == PANEL && a->column == SIZE)
            F(patch_of_rows)(depth, a, panel.data, &in, &out, ahead);
        else if (rows == ROWS && columns == PANEL && a->row == SIZE && a->column == ROWS * SIZE)
            F(patch_of_band)(depth, a, panel.data, &in, &out, ahead);
        else {
            for (npy_intp k = 0; k < depth && ahead->runs; k += 4) fetch_some(ahead);
            F(any_patch)(rows, columns, depth, a, &panel, &in, &out, NULL);
        }
    }
}

/* The sum is made of slices, each of which is summed from zero and then added to the result. */
INLINE npy_intp F(slice_of)(npy_intp k) { return (k / ceiling(k, DEPTH) + LANES) / LANES * LANES; }

INLINE V *F(packed_at)(const Product *p, npy_intp k0, npy_intp depth, npy_intp j) {
    return (V *)p->packed + k0 * p->packed_pitch + (p->first_column + j) / LANES * depth;
}

static void F(blocked)(const Product *p) {
    const npy_intp m = p->m, k = p->k, n = p->n;
    const Matrix a = p->a, b = p->b, addend = p->addend, c = p->c;
    const npy_intp slice = F(slice_of)(k);
    const npy_intp block = BLOCK_BYTES / (slice * SIZE * PANEL) * PANEL + PANEL;
    const size_t packed_bytes = slice * (MIN(block, n) + LANES) * SIZE;
    const npy_intp pitch = ROWS * slice + 64 / SIZE; /* Spreads the patches over the cache's sets. */
    V *packed = (V *)thread_memory(FOR_KERNEL, packed_bytes + BAND / ROWS * pitch * SIZE);
    if (!packed) return report_no_memory();
    T *band = (T *)((char *)packed + packed_bytes);
    const bool pack_a = a.row == SIZE && a.column != SIZE && n >= PANEL && k > SHALLOW;
    const bool is_packed = n == PANEL && b.row == PANEL * SIZE && b.column == SIZE;
    const npy_intp stretch = a.column == SIZE ? ROWS : BAND;
    for (npy_intp j0 = 0; j0 < n; j0 += block)
        for (npy_intp k0 = 0; k0 < k; k0 += slice) {
            const npy_intp width = MIN(block, n - j0), depth = MIN(slice, k - k0);
            const npy_intp k1 = k0 + slice < k ? k0 + slice : 0;
            const npy_intp j1 = k1 ? j0 : j0 + block, next_depth = j1 < n ? MIN(slice, k - k1) : 0;
            Coming ahead = {0}, next_block = {0};
            bool waits = !is_packed && !p->packed && next_depth;
            if (is_packed) packed = (V *)from(b, k0, 0).data;
            else if (p->packed) packed = F(packed_at)(p, k0, depth, j0);
            else F(pack)(from(b, k0, j0), depth, width, packed);
            for (npy_intp i = 0, after = 0, rows; i < m; i += rows) {
                Matrix left = from(a, i, k0);
                rows = pack_a ? MIN(ROWS, m - i) : height_of_patch(m - i);
                if (waits && m - i <= LAST_ROWS)
                    next_block = coming(from(b, k1, j1), next_depth, MIN(block, n - j1), SIZE), waits = false;
                if (i == after) {
                    if (pack_a) F(pack_band)(left, m - i, depth, band, pitch, i || k0 || j0);
                    ahead = (after += stretch) < m
                               ? coming(from(a, after, k0), MIN(stretch, m - after), depth, SIZE)
                               : coming(from(a, 0, k1), MIN(stretch, m), next_depth, SIZE);
                }
                if (pack_a) left = (Matrix){(char *)(band + i % BAND / ROWS * pitch), SIZE, ROWS * SIZE};
                F(row_of_patches)(rows, depth, width, &left, packed,
                                  from(k0 ? c : addend, i, j0), from(c, i, j0), &ahead, &next_block);
            }
        }
}

/* For whole panels of a `b` with contiguous rows. It gives the bits of `blocked`, so that nobody
   can tell whether `b` was kept packed. The sums of a slice wait in `running`. */
static void F(unpacked)(const Product *p) {
    const npy_intp m = p->m, k = p->k, n = p->n;
    const Matrix a = p->a, b = p->b, addend = p->addend, c = p->c;
    const npy_intp step = m <= 2 * ROWS ? SHALLOW / 2 : SHALLOW, patches = ceiling(m, ROWS);
    const npy_intp height = ceiling(m, patches), share = ceiling(step, patches), slice = F(slice_of)(k);
    V *const running = (V *)thread_memory(FOR_KERNEL, m * n * SIZE);
    if (!running) return report_no_memory();
    for (npy_intp first = 0; first < k; first += slice)
        for (npy_intp k0 = first, end = MIN(first + slice, k), depth; k0 < end; k0 += depth) {
            depth = MIN(step, end - k0);
            for (npy_intp j = 0; j < n; j += PANEL) {
                const Matrix panel = from(b, k0, j);
                Matrix next = j + PANEL < n ? from(b, k0, j + PANEL) : from(b, k0 + depth, 0);
                for (npy_intp i = 0; i < m; i += height) {
                    V *const sums = running + j / LANES * m + i * VECTORS;
                    const Matrix left = from(a, i, k0);
                    Matrix in = {0}, out = {(char *)sums, PANEL * SIZE, SIZE};
                    if (k0 + depth == end) in = from(first ? c : addend, i, j), out = from(c, i, j);
                    for (npy_intp row = 0; row < share; row++, next.data += next.row)
                        fetch_bytes(next.data, PANEL * SIZE);
                    F(any_patch)(MIN(height, m - i), PANEL, depth, &left, &panel, &in, &out,
                                 k0 > first ? sums : NULL);
                }
            }
        }
}

/* A matrix with contiguous rows times a vector: several dot products at a time. */
INLINE void F(dot_rows)(const int rows, npy_intp n, Matrix a, Matrix b, Matrix addend, Matrix c) {
    const char *x = b.data;
    const npy_intp x_step = b.row;
    V sums[4] = {0};
    ALONG_ROW(V part = GET(x, 0); _Pragma("GCC unroll 4") for (int r = 0; r < rows; r++)
                                           sums[r] +=
                                       part * F(load)(a.data + r * a.row + i * SIZE, SIZE, left, 0));
#pragma GCC unroll 4
    for (int r = 0; r < rows; r++)
        *(T *)from(c, r, 0).data =
            F(total)(sums[r]) + (addend.data ? *(T *)from(addend, r, 0).data : 0);
}

/* Any other matrix times a vector: add several of its columns to the result at a time. */
INLINE void F(add_columns)(const int columns, npy_intp n, Matrix a, Matrix b, Matrix addend,
                        Matrix c) {
    char *y = c.data, *before = addend.data;
    const npy_intp y_step = c.row, before_step = addend.row;
    V weights[8];
    for (int j = 0; j < columns; j++) weights[j] = F(splat)(*(T *)from(b, j, 0).data);
    ALONG_ROW(V sum = {0}; _Pragma("GCC unroll 8") for (int j = 0; j < columns; j++) sum +=
                                weights[j] * F(load)(from(a, i, j).data, a.row, left, 0);
              PUT(y, before ? sum + GET(before, 0) : sum));
}

static void F(times_vector)(const Product *p) {
    const npy_intp m = p->m, k = p->k;
    const Matrix a = p->a, b = p->b, addend = p->addend, c = p->c;
    npy_intp at = 0;
    if (a.column == SIZE && k > 1) {
        for (; at + 4 <= m; at += 4)
            F(dot_rows)(4, k, from(a, at, 0), b, from(addend, at, 0), from(c, at, 0));
        for (; at < m; at++)
            F(dot_rows)(1, k, from(a, at, 0), b, from(addend, at, 0), from(c, at, 0));
        return;
    }
    for (; at + 8 <= k; at += 8)
        F(add_columns)(8, m, from(a, 0, at), from(b, at, 0), at ? c : addend, c);
    for (; at < k; at++) F(add_columns)(1, m, from(a, 0, at), from(b, at, 0), at ? c : addend, c);
}
