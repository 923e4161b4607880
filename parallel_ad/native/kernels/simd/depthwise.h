/* Windows over each channel apart, with a channel in each lane: depthwise filters, and maxima. */

#ifndef DEPTHWISE
#define DEPTHWISE
typedef enum { PRODUCTS, CAREFUL_PRODUCTS, MAXIMA } Combining;
#endif

INLINE V F(combined)(const Combining how, V so_far, V x, const V *weight) {
    if (how == MAXIMA) return F(larger)(so_far, x);
    return how == PRODUCTS ? so_far + x * *weight : F(plus_mutual)(so_far, x, *weight);
}

/* Some vectors of the channels from `i` on, of which `left` exist, for ROWS pixels. Returns the sum
   of the results. `filters` has a row of `pitch` vectors for each tap, and `start` one such row. */
INLINE V F(slide_channels)(const Combining how, const int vectors, npy_intp i, npy_intp left,
                           const char *const *x, char *const *y, const Tap *taps, npy_intp tap_count,
                           const V *filters, npy_intp pitch, const V *start) {
    V sums[2][ROWS], probe = {0};
#define EACH_SUM UNROLLED for (int v = 0; v < vectors; v++) UNROLLED for (int p = 0; p < ROWS; p++)
    EACH_SUM sums[v][p] = how == MAXIMA ? F(splat)(-INFINITY) : start[i / LANES + v];
    for (const Tap *tap = taps; tap < taps + tap_count; tap++) {
        const V *weight = filters + tap->number * pitch + i / LANES;
        npy_intp offset = tap->offset + i * SIZE;
        __asm__("" : "+r"(offset)); /* Without this, the compiler keeps a pointer for each sum. */
        EACH_SUM sums[v][p] = F(combined)(
            how, sums[v][p], F(load)(x[p] + offset + v * sizeof(V), SIZE, left, 0), weight + v);
    }
    EACH_SUM F(store)(y[p] + i * SIZE + v * sizeof(V), SIZE, left, sums[v][p]);
    UNROLLED for (int v = 0; v < vectors; v++)
        probe += (sums[v][0] + sums[v][1]) + (sums[v][2] + sums[v][3]) + (sums[v][4] + sums[v][5]);
    return probe;
}

/* ROWS pixels from `first`, the last repeated if need be. False if any result is not finite. */
INLINE bool F(slide_pixels)(const Combining how, const Sliding *s, npy_intp n, const Pixels *pixels,
                            npy_intp first, const Tap *taps, npy_intp tap_count, const V *filters,
                            const V *start) {
    const char *x[ROWS];
    char *y[ROWS];
    const npy_intp pitch = ceiling(n, LANES);
    V probe = {0};
    UNROLLED for (int p = 0; p < ROWS; p++) {
        const npy_intp at = MIN(first + p, pixels->count - 1);
        x[p] = s->x.data + pixels->in[at], y[p] = s->y.data + pixels->out[at];
    }
    npy_intp i = 0;
    /* The next pixels are fetched in the order of memory, which the sums do not follow. */
    const char *next_x = x[ROWS - 1] + (tap_count ? taps[tap_count - 1].offset : 0) + n * SIZE;
    const char *next_y = y[ROWS - 1] + n * SIZE;
    for (; how == PRODUCTS && i + 2 * LANES <= n; i += 2 * LANES) {
        fetch_bytes(next_x + ROWS * i * SIZE, 2 * ROWS * sizeof(V));
        fetch_bytes(next_y + ROWS * i * SIZE, 2 * ROWS * sizeof(V));
        probe += F(slide_channels)(how, 2, i, LANES, x, y, taps, tap_count, filters, pitch, start);
    }
    for (; i + LANES <= n; i += LANES)
        probe += F(slide_channels)(how, 1, i, LANES, x, y, taps, tap_count, filters, pitch, start);
    if (i < n) probe += F(slide_channels)(how, 1, i, n - i, x, y, taps, tap_count, filters, pitch, start);
    return !F(has_non_finite)(probe);
}

INLINE void F(slide)(const Combining how, const Sliding *s, npy_intp channels, Tap *taps,
                     const V *filters, const V *start, bool zeros_win) {
    Pixels pixels;
    EACH_REGION(s, down, across) {
        const npy_intp count = list_taps(s, &down, &across, taps);
        EACH_PIXELS(s, down, across, MAX_PIXELS, pixels)
            for (npy_intp p = 0; p < pixels.count; p += ROWS)
                if (!F(slide_pixels)(how, s, channels, &pixels, p, taps, count, filters, start) &&
                    zeros_win)
                    F(slide_pixels)(CAREFUL_PRODUCTS, s, channels, &pixels, p, taps, count, filters,
                                    start);
    }
}

OUTLINED void F(filter_channels)(const Sliding *s, npy_intp channels, Tap *taps, const V *filters,
                                 const V *start, bool zeros_win) {
    F(slide)(PRODUCTS, s, channels, taps, filters, start, zeros_win);
}

/* Adds to the sums of `group` taps, the last repeated if there are only `count`. */
INLINE void F(correlate_taps)(const int group, const Sliding *s, npy_intp n, const Pixels *pixels,
                              const Tap *taps, npy_intp count, V *totals) {
    const char *x[9];
    UNROLLED for (int t = 0; t < group; t++) x[t] = s->x.data + taps[MIN(t, count - 1)].offset;
    /* As in slide_pixels, the next pixels are fetched meanwhile, and all taps share one offset. */
    const char *next_x = x[group - 1] + pixels->in[pixels->count - 1] + n * SIZE;
    const char *next_y = s->y.data + pixels->out[pixels->count - 1] + n * SIZE;
    npy_intp ahead = 0;
#define CORRELATE(how)                                                                           \
    UNROLLED for (int t = 0; t < group; t++) sums[t] = (V){0};                                   \
    for (npy_intp p = 0; p < pixels->count; p++) {                                               \
        const V grad = F(load)(s->y.data + pixels->out[p] + i * SIZE, SIZE, left, 0);            \
        npy_intp offset = pixels->in[p] + i * SIZE;                                              \
        __asm__("" : "+r"(offset));                                                              \
        PREFETCH(next_x + ahead), PREFETCH(next_y + ahead), ahead += sizeof(V);                  \
        UNROLLED for (int t = 0; t < group; t++)                                                 \
            sums[t] = F(combined)(how, sums[t], F(load)(x[t] + offset, SIZE, left, 0), &grad);   \
    }
    ALONG_ROW(
        V sums[9], probe = {0};
        CORRELATE(PRODUCTS)
        UNROLLED for (int t = 0; t < group; t++) probe += sums[t];
        if (F(has_non_finite)(probe)) { CORRELATE(CAREFUL_PRODUCTS) }
        UNROLLED for (int t = 0; t < group; t++)
            if (t < count) totals[taps[t].number * ceiling(n, LANES) + i / LANES] += sums[t]);
}

OUTLINED void F(correlate_channels)(const Sliding *s, npy_intp channels, Tap *taps, V *totals) {
    Pixels pixels;
    EACH_REGION(s, down, across) {
        const npy_intp count = list_taps(s, &down, &across, taps);
        EACH_PIXELS(s, down, across, 24, pixels)
            for (npy_intp t = 0; t < count;)
                if (count - t > 6)
                    F(correlate_taps)(9, s, channels, &pixels, taps + t, count - t, totals), t += 9;
                else F(correlate_taps)(3, s, channels, &pixels, taps + t, count - t, totals), t += 3;
    }
}

/* Reads what the two pooling kernels share: x, y, and settings that begin with the window. */
static Tap *F(start_pooling)(Sliding *s, const npy_intp *size, Operand x, Operand y,
                             npy_intp height, npy_intp width, Operand numbers, npy_intp given) {
    double settings[8];
    *s = (Sliding){size[0], .x = {x.data, x.step[0], x.step[2], x.step[3], x.step[1]},
                   .y = {y.data, y.step[0], y.step[2], y.step[3], y.step[1]}};
    if (!size[0] || !size[1] || !read_settings(numbers, given, 8, settings) ||
        !make_axis(&s->down, size[2], height, settings[0], settings + 2, false) ||
        !make_axis(&s->across, size[3], width, settings[1], settings + 5, false) ||
        !require(size[1] < 2 || (x.step[1] == SIZE && y.step[1] == SIZE), "channels last"))
        return NULL;
    const npy_intp inside = MIN(s->down.taps, size[2]) * MIN(s->across.taps, size[3]);
    Tap *taps = (Tap *)thread_memory(FOR_KERNEL, inside * sizeof(Tap));
    if (!taps) report_no_memory();
    return taps;
}

/* `size` begins with (samples, channels, rows, columns). */
INLINE double F(pooling_time)(const npy_intp *size) { return 4 * NS_PER_BYTE_READ * SIZE * size[0] * size[1] * size[2] * size[3]; }

SHARED_BLOCK_LOOP(window_max, pieces_for(F(pooling_time)(size)), 4, 1, 4) {
    Sliding s;
    Tap *taps = F(start_pooling)(&s, size, operand[0], operand[2], size[5], size[6], operand[1], size[4]);
    s.piece = piece;
    if (taps) F(slide)(MAXIMA, &s, size[1], taps, NULL, NULL, false);
}

static void F(spread_to_maxima)(const npy_intp *size, const Operand *operand) {
    const Operand x = operand[0], y = operand[1], grad = operand[2], out = operand[4];
    const npy_intp n = size[1];
    Sliding s;
    Pixels pixels, twins;
    Tap *taps = F(start_pooling)(&s, size, x, y, size[4], size[5], operand[3], size[6]);
    if (!taps || !require(n < 2 || (grad.step[1] == SIZE && out.step[1] == SIZE), "channels last"))
        return;
    /* The same windows, over the two gradients. */
    Sliding twin = s;
    twin.x = (Images){out.data, out.step[0], out.step[2], out.step[3]};
    twin.y = (Images){grad.data, grad.step[0], grad.step[2], grad.step[3]};
    for (npy_intp b = 0; b < size[0]; b++)
        for (npy_intp h = 0; h < size[2]; h++)
            for (npy_intp w = 0; w < size[3]; w++) {
                char *pixel = out.data + b * twin.x.sample + h * twin.x.row + w * twin.x.column;
                ALONG_ROW(F(store)(pixel + i * SIZE, SIZE, left, (V){0}));
            }
    EACH_REGION(&s, down, across) {
        const npy_intp count = list_taps(&s, &down, &across, taps);
        for (npy_intp t = 0; t < count; t++) /* In place of its number, its offset in `out`. */
            taps[t].number = t / across.taps * down.reach * twin.x.row +
                             t % across.taps * across.reach * twin.x.column;
        start_pixels(&twin, &down, &across, &twins);
        EACH_PIXELS(&s, down, across, MAX_PIXELS, pixels) {
            next_pixels(&twin, &down, &across, MAX_PIXELS, &twins);
            for (npy_intp p = 0; p < pixels.count; p++) {
#define IS_CHOSEN(t)                                                                              \
    ({ V value = F(load)(x.data + pixels.in[p] + taps[t].offset + i * SIZE, SIZE, left, 0);       \
       (value == largest) | (value != value); })
                ALONG_ROW(
                    const V largest = F(load)(y.data + pixels.out[p] + i * SIZE, SIZE, left, 0);
                    V ties = {0}, share = F(load)(grad.data + twins.out[p] + i * SIZE, SIZE, left, 0);
                    for (npy_intp t = 0; t < count; t++) ties = F(choose)(IS_CHOSEN(t), ties + 1, ties);
                    share /= ties;
                    for (npy_intp t = 0; t < count; t++) {
                        char *to = out.data + twins.in[p] + taps[t].number + i * SIZE;
                        const V sum = F(load)(to, SIZE, left, 0);
                        F(store)(to, SIZE, left, F(choose)(IS_CHOSEN(t), sum + share, sum));
                    });
            }
        }
    }
}

/* Windows overlap, so a piece has whole images, of some channels. */
SHARED_BLOCK_LOOP(window_max_grad, pieces_up_to(4 * F(pooling_time)(size), size[0] * ceiling(size[1], LINE)), 4, 4, 4, 1, 4) {
    const npy_intp lines = ceiling(size[1], LINE);
    EACH_RUN(piece, size[0], lines, b, first, stop) {
        const npy_intp c = first * LINE, channels = MIN(stop * LINE, size[1]) - c;
        Operand part[5];
        for (int k = 0; k < 5; k++) {
            part[k] = operand[k];
            if (k != 3) part[k].data += b * part[k].step[0] + c * part[k].step[1];
        }
        F(spread_to_maxima)((npy_intp[]){1, channels, size[2], size[3], size[4], size[5], size[6]}, part);
    }
}
