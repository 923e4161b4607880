/* The gradient of a convolution's filters, by direct sums. y is the results' gradient.

   A strip of pixels is copied from x and from y, so that both are compact, and its products are
   added to several packed panels. */

#ifndef STRIP_PIXELS
#define STRIP_PIXELS 96
/* All taps visit a band while it is in the cache. */
#define BAND_PIXELS 576
#define SUMS_BYTES (640 * 1024)
/* With fewer rows than this, a strip would not repay its copy of y, so it takes several taps. */
#define FEWEST_ROWS 48

/* The next run of outputs and its taps: all that they share, or else one, with all its outputs. */
static bool next_taps(const Axis *axis, bool together, Run *run) {
    if (together) return next_run(axis, run);
    const npy_intp tap = run->tap + run->taps;
    return tap < axis->taps && (*run = run_of_tap(axis, tap), true);
}
#endif

/* A tile's working memory. */
typedef struct {
    npy_intp channels, filters;
    V *sums, *grads;
    char *seen;
    Tap *taps;
    /* For each row of a strip, where it lies in `seen`, and in a panel. */
    npy_intp *sources, *places;
} F(Sums);

/* Rows that lie an odd count of lines apart use all the cache's sets. */
INLINE npy_intp F(pitch_of)(npy_intp length) { return (ceiling(length * SIZE + VECTOR_BYTES, 64) | 1) * 64; }

INLINE void F(copy_strip)(const Sliding *s, const Pixels *pixels, const F(Sums) *work, npy_intp runs,
                          npy_intp length, npy_intp stride, npy_intp pitch) {
    for (npy_intp k = 0; k < pixels->count; k++) {
        for (npy_intp r = 0, n = length; r < runs; r++) {
            const char *x = s->x.data + pixels->in[k] + work->taps[r * stride].offset;
            char *to = work->seen + k * pitch + r * length * SIZE;
            const npy_intp x_step = s->x.channel;
            ALONG_ROW(F(store)(to + i * SIZE, SIZE, LANES, GET(x, 0)));
        }
        for (npy_intp j = 0; j < work->filters; j += PANEL) {
            const char *y = s->y.data + pixels->out[k] + j * SIZE;
            const npy_intp n = MIN(PANEL, work->filters - j);
            V *to = work->grads + (j / PANEL * STRIP_PIXELS + k) * VECTORS;
            if (n == PANEL) memcpy(to, y, PANEL * SIZE);
            else ALONG_ROW(*to++ = F(load)(y + i * SIZE, SIZE, left, 0));
        }
    }
}

static void F(correlate_region)(const Sliding *s, Run down, Run across, const F(Sums) *work) {
    const npy_intp channels = work->channels, taps = list_taps(s, &down, &across, work->taps);
    const npy_intp rows = taps * channels, pitch = F(pitch_of)(rows);
    const npy_intp joined = taps_adjoin(s, channels) ? across.taps : 1;
    const npy_intp limit = piece_of(s->samples * down.count * across.count, STRIP_PIXELS);
    if (!rows) return;
    Pixels pixels;
    npy_intp listed = 0;
    EACH_PIXELS(s, down, across, limit, pixels) {
        F(copy_strip)(s, &pixels, work, taps / joined, joined * channels, joined, pitch);
        for (npy_intp j = 0; j < work->filters; j += PANEL) {
            const npy_intp vectors = ceiling(MIN(PANEL, work->filters - j), LANES);
            V *panel = work->sums + j / LANES * s->down.taps * s->across.taps * channels;
            for (npy_intp t = 0; listed != vectors && t < taps; t++)
                for (npy_intp c = 0; c < channels; c++)
                    work->places[t * channels + c] = (work->taps[t].number * channels + c) * vectors * sizeof(V);
            listed = vectors;
            F(strip)(&(Strip){rows, vectors * LANES, pixels.count, {work->seen, SIZE, pitch}, {(char *)panel},
                              work->grads + j / LANES * STRIP_PIXELS, NULL, VECTORS, true, true,
                              work->sources, work->places, .taps = &only_tap, .tap_count = 1});
        }
    }
}

static void F(correlate_band)(const Sliding *s, const F(Sums) *work) {
    const bool by_rows = work->channels < FEWEST_ROWS;
    const bool by_windows = work->channels * s->across.taps < FEWEST_ROWS;
    for (Run down = {0}; next_taps(&s->down, by_windows, &down);)
        for (Run across = {0}; next_taps(&s->across, by_rows, &across);)
            F(correlate_region)(s, down, across, work);
}

static void F(correlate_block)(const Sliding *s, const F(Sums) *work) {
    const npy_intp columns = piece_of(s->across.outputs, BAND_PIXELS);
    const npy_intp rows = piece_of(s->down.outputs, BAND_PIXELS / columns);
    const npy_intp samples = piece_of(s->samples, BAND_PIXELS / (rows * columns));
    for (npy_intp b = 0; b < s->samples; b += samples)
        for (npy_intp i = 0; i < s->down.outputs; i += rows)
            for (npy_intp j = 0; j < s->across.outputs; j += columns) {
                Sliding band = {MIN(samples, s->samples - b), part_of(s->down, i, rows),
                                part_of(s->across, j, columns), s->x, s->y};
                band.x.data += b * s->x.sample;
                band.y.data += b * s->y.sample + i * s->y.row + j * s->y.column;
                F(correlate_band)(&band, work);
            }
}

static void F(correlate_directly)(const Convolution *c) {
    const npy_intp taps = c->windows.down.taps * c->windows.across.taps;
    const npy_intp channels = channels_in_panel(c), rows = taps * channels;
    const npy_intp most_panels = MIN(SUMS_BYTES / (rows * PANEL * SIZE), 256 / PANEL);
    const npy_intp panels = piece_of(ceiling(c->filters, PANEL), most_panels + !most_panels);
    const size_t vectors = (rows + STRIP_PIXELS) * panels * VECTORS, seen = STRIP_PIXELS * F(pitch_of)(rows);
    F(Sums) most = {channels, panels * PANEL};
    most.sums = (V *)thread_memory(FOR_KERNEL, vectors * sizeof(V) + seen + taps * sizeof(Tap) + 2 * rows * sizeof(npy_intp));
    if (!most.sums) return report_no_memory();
    most.grads = most.sums + rows * panels * VECTORS;
    most.seen = (char *)(most.sums + vectors);
    most.taps = (Tap *)(most.seen + seen);
    most.sources = (npy_intp *)(most.taps + taps), most.places = most.sources + rows;
    for (npy_intp row = 0; row < rows; row++) most.sources[row] = row * SIZE;
    EACH_BLOCK(c, most, g, first, k) {
        F(Sums) work = most;
        work.filters = MIN(most.filters, c->filters - first), work.channels = MIN(channels, c->channels - k);
        Filters w;
        const Sliding s = F(share_of)(c, g, first, k, &w);
        memset(work.sums, 0, taps * work.channels * ceiling(work.filters, LANES) * sizeof(V));
        F(correlate_block)(&s, &work);
        for (npy_intp j = 0; j < work.filters; j += PANEL, w.data += PANEL * w.filter)
            F(unpack_filters)(&s, w, MIN(PANEL, work.filters - j), work.channels,
                              work.sums + j / LANES * taps * work.channels);
    }
}
