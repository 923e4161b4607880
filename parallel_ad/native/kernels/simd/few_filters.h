/* Convolution with so few filters that most lanes of a panel would be idle, as where the result is
   a colour image. The lanes run along the channels instead, and are added up at the end. */

#define FEW_FILTERS MIN(4, LANES / 2)

/* Returns NaN if a result is not finite. `packed` has a row of channels for each tap and filter. */
INLINE T F(dot_pixels)(const int filters, const Sliding *s, npy_intp n, const Pixels *pixels,
                       const Tap *taps, npy_intp tap_count, const V *packed, const T *bias) {
    const int rows = MIN(12 / filters, ROWS);
    const npy_intp vectors = ceiling(n, LANES);
    T probe = 0;
    for (npy_intp first = 0; first < pixels->count; first += rows) {
        const char *x[ROWS];
        V sums[ROWS][4] = {0};
        UNROLLED for (int p = 0; p < rows; p++)
            x[p] = s->x.data + pixels->in[MIN(first + p, pixels->count - 1)];
        for (const Tap *tap = taps; tap < taps + tap_count; tap++) {
            const V *weights = packed + tap->number * filters * vectors;
            ALONG_ROW(UNROLLED for (int p = 0; p < rows; p++) {
                const V part = F(load)(x[p] + tap->offset + i * SIZE, SIZE, left, 0);
                UNROLLED for (int f = 0; f < filters; f++) sums[p][f] += part * weights[f * vectors];
            } weights++);
        }
        UNROLLED for (int p = 0; p < rows; p++) {
            T *y = (T *)(s->y.data + pixels->out[MIN(first + p, pixels->count - 1)]), both = 0;
            UNROLLED for (int f = 0; f < filters; f++) both += 0 * (y[f] = F(total)(sums[p][f]) + bias[f]);
            probe += both;
        }
    }
    return probe;
}

INLINE bool F(has_few_filters)(const Convolution *c) {
    return c->filters <= FEW_FILTERS && c->channels >= 2 * LANES && c->windows.x.channel == SIZE;
}

/* Returns false if a result is not finite. Then the usual kernel runs, which handles that. */
static bool F(convolve_few)(const Convolution *c) {
    const npy_intp tap_count = c->windows.down.taps * c->windows.across.taps;
    const npy_intp vectors = tap_count * c->filters * ceiling(c->channels, LANES);
    V *packed = (V *)thread_memory(FOR_KERNEL, vectors * sizeof(V) + tap_count * sizeof(Tap));
    if (!packed) return false;
    Tap *taps = (Tap *)(packed + vectors);
    Pixels pixels;
    T start[4] = {0}, probe = 0;
    for (npy_intp g = 0; g < c->groups; g++) {
        Filters w;
        const Sliding s = F(share_of)(c, g, 0, 0, &w);
        const Filters across_channels = {w.data, w.channel, w.filter, w.row, w.column};
        F(pack_filters)(&s, across_channels, c->channels, c->filters, packed);
        for (npy_intp f = 0; f < c->filters; f++)
            start[f] = *(T *)F(bias_of)(c, g, f);
        EACH_REGION(&s, down, across) {
            const npy_intp count = list_taps(&s, &down, &across, taps);
#define DOTS(filters) F(dot_pixels)(filters, &s, c->channels, &pixels, taps, count, packed, start)
            EACH_PIXELS(&s, down, across, MAX_PIXELS, pixels)
                probe += c->filters == 1 ? DOTS(1) : c->filters == 2 ? DOTS(2)
                       : c->filters == 3 ? DOTS(3) : DOTS(4);
        }
    }
    return isfinite(probe);
}
