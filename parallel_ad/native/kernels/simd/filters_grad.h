/* The gradient of a convolution's filters, by direct sums. y is the results' gradient.

   A strip of pixels is made compact, and its products are added to several packed panels. */

#ifndef STRIP_PIXELS
#define STRIP_PIXELS 96
/* All taps visit a band while it is in the cache. */
#define BAND_PIXELS 576
#define SUMS_BYTES (640 * 1024)
/* With fewer rows than this, a strip would not repay its copy of y, so it takes several taps. */
#define FEWEST_ROWS 48
#define SHORTEST_ROW 8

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
    /* How many channels the whole call's blocks have, and how far apart pixels may be to be read in place. */
    npy_intp usual_channels, nearby;
    V *sums, *grads;
    char *seen;
    Tap *taps;
    /* For each row of a strip, where it lies in x or in `seen`, and in a panel. */
    npy_intp *sources, *places;
} F(Sums);

/* Rows that lie an odd count of lines apart use all the cache's sets. */
INLINE npy_intp F(pitch_of)(npy_intp length) { return (ceiling(length * SIZE + VECTOR_BYTES, 64) | 1) * 64; }

/* Each tap's channels, or those of `joined` taps at once. */
INLINE void F(copy_inputs)(const Sliding *s, const Pixels *pixels, const F(Sums) *work, npy_intp taps,
                           npy_intp joined, npy_intp pitch) {
    const npy_intp n = joined * work->channels, x_step = s->x.channel;
    for (npy_intp t = 0; t < taps; t += joined) {
        const char *const start = s->x.data + work->taps[t].offset;
        char *to = work->seen + t * work->channels * SIZE;
        for (npy_intp k = 0, count = pixels->count; k < count; k++, to += pitch) {
            const char *x = start + pixels->in[k];
            ALONG_ROW(F(store)(to + i * SIZE, SIZE, LANES, GET(x, 0)));
        }
    }
}

INLINE void F(copy_gradients)(const Sliding *s, const Pixels *pixels, npy_intp filters, V *grads) {
    const char *const start = s->y.data;
    for (npy_intp k = 0, count = pixels->count; k < count; k++) {
        const char *y = start + pixels->out[k];
        V *to = grads + k * VECTORS;
        npy_intp n = filters;
        for (; n >= PANEL; n -= PANEL, y += PANEL * SIZE, to += STRIP_PIXELS * VECTORS)
            UNROLLED for (int v = 0; v < VECTORS; v++) to[v] = F(load)(y + v * sizeof(V), SIZE, LANES, 0);
        ALONG_ROW(*to++ = F(load)(y + i * SIZE, SIZE, left, 0));
    }
}

static void F(correlate_region)(const Sliding *s, Run down, Run across, const F(Sums) *work) {
    const npy_intp channels = work->channels, taps = list_taps(s, &down, &across, work->taps);
    const npy_intp rows = taps * channels, pitch = F(pitch_of)(rows), apart = across.in_step * s->x.column;
    if (!rows || !across.count) return;
    /* Pixels that lie close together are read in place, with each of their rows as a strip's tap. */
    const bool in_place = across.count >= SHORTEST_ROW && llabs(apart) <= work->nearby;
    const npy_intp run = in_place ? across.count : 1;
    const npy_intp limit = piece_of(s->samples * down.count * across.count / run, STRIP_PIXELS / run) * run;
    for (npy_intp t = 0, row = 0; t < taps; t++)
        for (npy_intp c = 0; c < channels; c++, row++)
            work->sources[row] = in_place ? work->taps[t].offset + c * s->x.channel : row * SIZE;
    Tap runs[STRIP_PIXELS / SHORTEST_ROW] = {0};
    Strip strip = {rows, 0, run, {s->x.data, 0, apart}, .pitch = VECTORS, .adds = true, .zeros_win = true,
                   .a_rows = work->sources, .c_rows = work->places,
                   .taps = runs, .tap_count = 1, .tap_rows = run};
    Pixels pixels;
    EACH_PIXELS(s, down, across, limit, pixels) {
        if (in_place) {
            strip.tap_count = pixels.count / run;
            for (npy_intp r = 0; r < strip.tap_count; r++) runs[r] = (Tap){pixels.in[r * run], r};
        } else {
            F(copy_inputs)(s, &pixels, work, taps, taps_adjoin(s, channels) ? across.taps : 1, pitch);
            strip.a = (Matrix){work->seen, 0, pitch}, strip.depth = pixels.count;
        }
        F(copy_gradients)(s, &pixels, work->filters, work->grads);
        for (npy_intp j = 0; j < work->filters; j += PANEL) {
            const npy_intp width = ceiling(MIN(PANEL, work->filters - j), LANES) * LANES;
            for (npy_intp t = 0; width != strip.width && t < taps; t++)
                for (npy_intp c = 0; c < channels; c++)
                    work->places[t * channels + c] = (work->taps[t].number * channels + c) * width * SIZE;
            strip.width = width, strip.panel = work->grads + j / LANES * STRIP_PIXELS;
            strip.c.data = (char *)(work->sums + j / LANES * s->down.taps * s->across.taps * channels);
            F(strip)(&strip);
        }
    }
}

static void F(correlate_band)(const Sliding *s, const F(Sums) *work) {
    const bool by_rows = work->usual_channels < FEWEST_ROWS;
    const bool by_windows = work->usual_channels * s->across.taps < FEWEST_ROWS;
    for (Run down = {0}; next_taps(&s->down, by_windows, &down);)
        for (Run across = {0}; next_taps(&s->across, by_rows, &across);)
            F(correlate_region)(s, down, across, work);
}

static void F(correlate_block)(const Sliding *s, const F(Sums) *work) {
    const npy_intp columns = piece_of(s->across.outputs, STRIP_PIXELS);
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

static bool F(correlate_directly)(const Convolution *c) {
    const npy_intp taps = c->windows.down.taps * c->windows.across.taps;
    const npy_intp usual = channels_in_panel(c), channels = piece_of(c->channels, usual), rows = taps * channels;
    const npy_intp most_panels = MIN(SUMS_BYTES / (rows * PANEL * SIZE), 256 / PANEL);
    const npy_intp panels = piece_of(ceiling(c->filters, PANEL), most_panels + !most_panels);
    const size_t vectors = (rows + STRIP_PIXELS) * panels * VECTORS, seen = STRIP_PIXELS * F(pitch_of)(rows);
    F(Sums) most = {channels, panels * PANEL, usual, c->all_filters > 32 ? 128 : 256};
    const size_t tables = taps * sizeof(Tap) + 2 * rows * sizeof(npy_intp);
    most.sums = (V *)thread_memory(FOR_KERNEL, vectors * sizeof(V) + seen + tables);
    if (!most.sums) return report_no_memory(), true;
    most.grads = most.sums + rows * panels * VECTORS;
    most.seen = (char *)(most.sums + vectors);
    most.taps = (Tap *)(most.seen + seen);
    most.sources = (npy_intp *)(most.taps + taps), most.places = most.sources + rows;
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
    return true;
}
