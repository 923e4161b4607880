/* 3 by 3 filters with stride 1, by Winograd's F(2 x 2, 3 x 3): a square of 2 by 2 results takes 16
   products for each channel and filter, instead of 36. Along each axis, for inputs d and taps g:

       m = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) * (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
       y = (m0 + m1 + m2, m1 - m2 - m3)

   A result is still made of its own window alone, and equal pixels give equal results, so maxima
   still tie. Larger squares would lose both, and some accuracy. */

#ifndef TERMS
#define TERMS 16
/* A block is so many squares by so many channels. It has a plane for each term. */
#define BLOCK_SQUARES 48
#define BLOCK_CHANNELS 128
#define SUMMED_SQUARES 64
#define FILTER_BLOCK_BYTES (1024 * 1024)

/* Where a square's first result is. */
typedef struct {
    npy_intp sample, row, column;
} Square;

INLINE npy_intp count_squares(const Sliding *s) {
    return s->samples * ceiling(s->down.outputs, 2) * ceiling(s->across.outputs, 2);
}

INLINE Square square_at(const Sliding *s, npy_intp number) {
    const npy_intp down = ceiling(s->down.outputs, 2), across = ceiling(s->across.outputs, 2);
    return (Square){number / across / down, number / across % down * 2, number % across * 2};
}

INLINE void next_square(const Sliding *s, Square *at) {
    if ((at->column += 2) < s->across.outputs) return;
    if (at->column = 0, (at->row += 2) >= s->down.outputs) at->row = 0, at->sample++;
}

INLINE npy_intp taps_inside(const Axis *axis) {
    npy_intp count = 0;
    for (Run run = {0}; next_run(axis, &run);) count += run.count * run.taps;
    return count;
}

INLINE bool has_three_close_taps(const Axis *axis) {
    return axis->taps == 3 && axis->stride == 1 && axis->dilation == 1;
}

/* The sums before and after the products cost as much as a few more channels, filters or squares. */
static bool squares_pay(const Convolution *c, npy_intp size) {
    const Sliding *s = &c->windows;
    if (!has_three_close_taps(&s->down) || !has_three_close_taps(&s->across) || s->x.channel != size)
        return false;
    const double squares = count_squares(s), channels = c->channels, filters = c->filters;
    const double products = TERMS * (squares * channels * filters + 10 * squares * (channels + filters) +
                                     8 * channels * filters);
    return products < (double)s->samples * taps_inside(&s->down) * taps_inside(&s->across) * channels * filters;
}

/* Transposed windows are ordinary ones, with the taps in reverse. */
INLINE npy_intp first_input(const Axis *axis, npy_intp out) {
    return out - (axis->transposed ? 2 - axis->before : axis->before);
}
#endif

/* Planes of whole vectors. One line between them spreads them over the cache's sets. */
typedef struct {
    V *data;
    npy_intp pitch, apart;
} F(Planes);

INLINE F(Planes) F(planes)(npy_intp rows, npy_intp pitch) {
    return (F(Planes)){NULL, pitch, (rows * pitch | (128 / VECTOR_BYTES - 1)) + 1 + 64 / VECTOR_BYTES};
}

/* These take one line of a 4 by 4 array, in place. `gather` is the transpose of `spread`. */
INLINE void F(spread_inputs)(V *d, int step) {
    const V d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
    d[0] = d0 - d2, d[step] = d1 + d2, d[2 * step] = d2 - d1, d[3 * step] = d1 - d3;
}

INLINE void F(spread_taps)(V *g, int step) {
    const V outer = g[0] + g[2 * step], middle = g[step];
    g[3 * step] = g[2 * step], g[step] = (outer + middle) * (T)0.5, g[2 * step] = (outer - middle) * (T)0.5;
}

INLINE void F(gather_taps)(V *u, int step) {
    const V sum = (u[step] + u[2 * step]) * (T)0.5, difference = (u[step] - u[2 * step]) * (T)0.5;
    u[0] += sum, u[step] = difference, u[2 * step] = sum + u[3 * step];
}

INLINE void F(gather_results)(V *m, int step) {
    m[0] += m[step] + m[2 * step], m[step] = m[step] - m[2 * step] - m[3 * step];
}

INLINE void F(spread_results)(V *y, int step) {
    const V y0 = y[0], y1 = y[step];
    y[step] = y0 + y1, y[2 * step] = y0 - y1, y[3 * step] = -y1;
}

/* Along the first `rows` rows, and then down the first `columns` columns. */
INLINE void F(both_ways)(void (*along)(V *, int), const int rows, const int columns, V terms[TERMS]) {
    UNROLLED for (int r = 0; r < rows; r++) along(terms + 4 * r, 1);
    UNROLLED for (int q = 0; q < columns; q++) along(terms + q, 4);
}

/* A row of each plane for each square. `zeros` stands for the pixels of the padding. */
OUTLINED void F(terms_of_inputs)(const Sliding *s, Square at, npy_intp count, npy_intp n,
                                 const V *zeros, F(Planes) to) {
    for (; count--; next_square(s, &at), to.data += to.pitch) {
        const npy_intp top = first_input(&s->down, at.row), side = first_input(&s->across, at.column);
        const char *pixel[TERMS];
        UNROLLED for (int k = 0; k < TERMS; k++) {
            const npy_intp row = top + k / 4, column = side + k % 4;
            const bool inside = (size_t)row < (size_t)s->down.inputs &&
                                (size_t)column < (size_t)s->across.inputs;
            pixel[k] = inside ? s->x.data + at.sample * s->x.sample + row * s->x.row + column * s->x.column
                              : (const char *)zeros;
        }
        ALONG_ROW(V d[TERMS]; V *place = to.data + i / LANES;
                  UNROLLED for (int k = 0; k < TERMS; k++) d[k] = F(load)(pixel[k] + i * SIZE, SIZE, left, 0);
                  F(both_ways)(F(spread_inputs), 4, 4, d);
                  UNROLLED for (int k = 0; k < TERMS; k++, place += to.apart) *place = d[k]);
    }
}

/* The pixel of y for each of a square's results, or NULL past the edge. */
INLINE void F(results_of)(const Sliding *s, Square at, char *pixel[4]) {
    UNROLLED for (int k = 0; k < 4; k++) {
        const npy_intp row = at.row + k / 2, column = at.column + k % 2;
        pixel[k] = row < s->down.outputs && column < s->across.outputs
                       ? s->y.data + at.sample * s->y.sample + row * s->y.row + column * s->y.column
                       : NULL;
    }
}

/* Adds the results to `bias`, or with none to what y holds. Returns whether all are finite. */
OUTLINED bool F(results_of_terms)(const Sliding *s, Square at, npy_intp count, npy_intp n,
                                  const V *bias, F(Planes) terms) {
    V probe = {0};
    for (; count--; next_square(s, &at), terms.data += terms.pitch) {
        char *pixel[4];
        F(results_of)(s, at, pixel);
        ALONG_ROW(V m[TERMS]; const V *place = terms.data + i / LANES;
                  UNROLLED for (int k = 0; k < TERMS; k++, place += terms.apart) m[k] = *place;
                  F(both_ways)(F(gather_results), 4, 2, m);
                  UNROLLED for (int k = 0; k < 4; k++) if (pixel[k]) {
                      const V y = m[k / 2 * 4 + k % 2];
                      char *to = pixel[k] + i * SIZE;
                      probe += y * 0;
                      F(store)(to, SIZE, left, y + (bias ? bias[i / LANES] : F(load)(to, SIZE, left, 0)));
                  });
    }
    return !F(has_non_finite)(probe);
}

OUTLINED void F(terms_of_gradients)(const Sliding *s, Square at, npy_intp count, npy_intp n, F(Planes) to) {
    for (; count--; next_square(s, &at), to.data += to.pitch) {
        char *pixel[4];
        F(results_of)(s, at, pixel);
        ALONG_ROW(V y[TERMS] = {0}; V *place = to.data + i / LANES;
                  UNROLLED for (int k = 0; k < 4; k++) if (pixel[k])
                      y[k / 2 * 4 + k % 2] = F(load)(pixel[k] + i * SIZE, SIZE, left, 0);
                  F(both_ways)(F(spread_results), 2, 4, y);
                  UNROLLED for (int k = 0; k < TERMS; k++, place += to.apart) *place = y[k]);
    }
}

/* Transforms filters from a packed panel. Returns false if a tap is zero: it may be a mask, and
   the terms cancel only to rounding, so that a little of what it hides would show. */
OUTLINED bool F(terms_of_filters)(const V *packed, npy_intp width, npy_intp channels, bool reversed,
                                  F(Planes) to) {
    const npy_intp vectors = ceiling(width, LANES), apart = channels * vectors;
    const npy_intp first = reversed ? 8 * apart : 0, step = reversed ? -apart : apart;
    MASK masked = {0};
    for (npy_intp c = 0; c < channels; c++)
        for (npy_intp v = 0; v < vectors; v++, packed++) {
            V g[TERMS] = {0}, *place = to.data + c * to.pitch + v;
            MASK zero = {0};
            UNROLLED for (int t = 0; t < 9; t++) zero |= (g[t / 3 * 4 + t % 3] = packed[first + t * step]) == 0;
            masked |= zero & (F(lane_numbers)() < (BITS)(width - v * LANES));
            F(both_ways)(F(spread_taps), 3, 4, g);
            UNROLLED for (int k = 0; k < TERMS; k++, place += to.apart) *place = g[k];
        }
    return !F(any)(masked);
}

/* Transforms sums back into a packed panel. Returns whether all is finite. */
OUTLINED bool F(filters_of_terms)(F(Planes) terms, npy_intp width, npy_intp channels, V *packed) {
    const npy_intp vectors = ceiling(width, LANES);
    V probe = {0};
    for (npy_intp c = 0; c < channels; c++)
        for (npy_intp v = 0; v < vectors; v++, packed++) {
            V u[TERMS];
            const V *place = terms.data + c * terms.pitch + v;
            UNROLLED for (int k = 0; k < TERMS; k++, place += terms.apart) u[k] = *place;
            F(both_ways)(F(gather_taps), 4, 3, u);
            UNROLLED for (int t = 0; t < 9; t++) probe += 0 * (packed[t * channels * vectors] = u[t / 3 * 4 + t % 3]);
        }
    return !F(has_non_finite)(probe);
}

/* A tile's working memory. The filters have planes for each of several panels. */
typedef struct {
    npy_intp channels, filters, squares;
    F(Planes) of_inputs, of_filters, of_results;
    V *packed, *zeros;
} F(Terms);

static bool F(start_terms)(F(Terms) *t, const Convolution *c, npy_intp squares, npy_intp most_squares) {
    t->channels = ceiling(piece_of(c->channels, BLOCK_CHANNELS), LANES) * LANES;
    t->squares = ceiling(piece_of(squares, most_squares), ROWS) * ROWS;
    const npy_intp most_panels = FILTER_BLOCK_BYTES / (TERMS * t->channels * PANEL * SIZE);
    const npy_intp panels = piece_of(ceiling(c->filters, PANEL), most_panels + !most_panels);
    t->filters = panels * PANEL;
    t->of_inputs = F(planes)(t->squares, t->channels / LANES + 64 / VECTOR_BYTES);
    t->of_filters = F(planes)(t->channels, VECTORS);
    t->of_results = F(planes)(t->squares, VECTORS);
    const npy_intp planes = t->of_inputs.apart + panels * t->of_filters.apart + t->of_results.apart;
    const npy_intp packed = 9 * t->channels * VECTORS;
    V *memory = (V *)thread_memory(FOR_KERNEL, (TERMS * planes + packed) * sizeof(V) + t->channels * SIZE);
    if (!memory) return false;
    t->of_inputs.data = memory;
    t->of_results.data = memory += TERMS * t->of_inputs.apart;
    t->of_filters.data = memory += TERMS * t->of_results.apart;
    t->packed = memory += TERMS * panels * t->of_filters.apart;
    t->zeros = memset(memory + packed, 0, t->channels * SIZE);
    return true;
}

/* Of the panel that begins at the block's filter `j`. */
INLINE F(Planes) F(panel_of)(const F(Terms) *t, npy_intp j) {
    F(Planes) panel = t->of_filters;
    panel.data += j / PANEL * TERMS * panel.apart;
    return panel;
}

INLINE Matrix F(plane)(F(Planes) planes, int term) {
    return (Matrix){(char *)(planes.data + term * planes.apart), planes.pitch * sizeof(V), SIZE};
}

/* c = a @ panel, plus c if it `adds`. Meanwhile it fetches what lies `ahead`. */
static void F(multiply_planes)(npy_intp m, npy_intp depth, npy_intp width, Matrix a, Matrix panel,
                               Matrix c, bool adds, Coming ahead) {
    width = ceiling(width, LANES) * LANES;
    for (npy_intp i = 0, rows; i < m; i += rows) {
        const Matrix left = from(a, i, 0), out = from(c, i, 0), in = adds ? out : (Matrix){0};
        rows = height_of_patch(m - i);
        if (rows < ROWS || width < PANEL) F(any_patch)(rows, width, depth, &left, &panel, &in, &out, NULL);
        else if (a.column == SIZE) F(patch_of_rows)(depth, &left, panel.data, &in, &out, &ahead);
        else F(patch_of_columns)(depth, &left, panel.data, &in, &out, &ahead);
    }
}

INLINE Coming F(plane_after)(F(Planes) planes, int term) {
    const char *next = F(plane)(planes, term + 1).data;
    return (Coming){next, next + planes.apart * sizeof(V), .runs = 1};
}

/* Returns false if a tap is zero or a result not finite. Then the direct kernel runs, which handles those. */
static bool F(convolve_squares)(const Convolution *c) {
    const Range own = range_of(c->windows.piece, count_squares(&c->windows), ROWS);
    F(Terms) t;
    if (own.start == own.stop) return true;
    if (!F(start_terms)(&t, c, own.stop - own.start, BLOCK_SQUARES)) return report_no_memory(), true;
    EACH_BLOCK(c, t, g, first, k) {
        const npy_intp filters = MIN(t.filters, c->filters - first);
        const npy_intp channels = MIN(t.channels, c->channels - k);
        Filters w;
        for (npy_intp j = 0; j < filters; j += PANEL) {
            const Sliding s = F(share_of)(c, g, first + j, k, &w);
            const npy_intp width = MIN(PANEL, filters - j);
            F(pack_filters)(&s, w, width, channels, t.packed);
            if (!F(terms_of_filters)(t.packed, width, channels, s.down.transposed, F(panel_of)(&t, j)))
                return false;
        }
        for (npy_intp done = own.start, count; done < own.stop; done += count) {
            const Square at = square_at(&c->windows, done);
            count = MIN(t.squares, own.stop - done);
            for (npy_intp j = 0; j < filters; j += PANEL) {
                const Sliding s = F(share_of)(c, g, first + j, k, &w);
                const npy_intp width = MIN(PANEL, filters - j);
                const F(Planes) panel = F(panel_of)(&t, j);
                V start[VECTORS];
                if (!j) F(terms_of_inputs)(&s, at, count, channels, t.zeros, t.of_inputs);
                for (int term = 0; term < TERMS; term++)
                    F(multiply_planes)(count, channels, width, F(plane)(t.of_inputs, term),
                                       F(plane)(panel, term), F(plane)(t.of_results, term), false,
                                       F(plane_after)(panel, term));
                F(pack_bias)(F(bias_of)(c, g, first + j), c->bias_filter, width, start);
                if (!F(results_of_terms)(&s, at, count, width, k ? NULL : start, t.of_results)) return false;
            }
        }
    }
    return true;
}

/* The filters' gradient, by the transposes of the same steps. y is the results' gradient. */
static bool F(correlate_squares)(const Convolution *c) {
    F(Terms) t;
    if (!F(start_terms)(&t, c, count_squares(&c->windows), SUMMED_SQUARES)) return report_no_memory(), true;
    EACH_BLOCK(c, t, g, first, k) {
        const npy_intp filters = MIN(t.filters, c->filters - first);
        const npy_intp channels = MIN(t.channels, c->channels - k);
        const npy_intp squares = count_squares(&c->windows);
        Filters w;
        for (npy_intp done = 0, count; done < squares; done += count) {
            const Square at = square_at(&c->windows, done);
            count = MIN(t.squares, squares - done);
            for (npy_intp j = 0; j < filters; j += PANEL) {
                const Sliding s = F(share_of)(c, g, first + j, k, &w);
                const npy_intp width = MIN(PANEL, filters - j);
                const F(Planes) panel = F(panel_of)(&t, j);
                if (!j) F(terms_of_inputs)(&s, at, count, channels, t.zeros, t.of_inputs);
                F(terms_of_gradients)(&s, at, count, width, t.of_results);
                for (int term = 0; term < TERMS; term++)
                    F(multiply_planes)(channels, count, width, transposed(F(plane)(t.of_inputs, term)),
                                       F(plane)(t.of_results, term), F(plane)(panel, term), done,
                                       F(plane_after)(t.of_inputs, term));
                if (done + count < squares) continue;
                if (!F(filters_of_terms)(panel, width, channels, t.packed)) return false;
                F(unpack_filters)(&s, w, width, channels, t.packed);
            }
        }
    }
    return true;
}
