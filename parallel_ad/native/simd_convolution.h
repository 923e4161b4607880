/* Direct convolution of images whose channels are last. kernels/convolution.py defines it.

   A panel of filters is packed, tap by tap and channel by channel, with a filter in each lane.
   The pixels are read where they lie. */

#ifndef PACKED_ROWS
/* Taps times channels in a packed panel, which has to stay in the second-level cache. */
#define PACKED_ROWS 1152
/* The filters' gradient takes this many pixels in a strip, and visits all taps for a band. */
#define STRIP_PIXELS 96
#define BAND_PIXELS 576

typedef struct {
    char *data;
    npy_intp filter, channel, row, column;
} Filters;

typedef struct {
    Sliding windows;
    npy_intp groups, channels, filters;
    npy_intp x_group, y_group, w_group;
    Filters w;
} Convolution;

/* Whether the taps along a row of the window read one unbroken run of channels. */
INLINE bool taps_adjoin(const Sliding *s, npy_intp channels) {
    return !s->across.transposed && s->across.dilation * s->x.column == channels * s->x.channel;
}

INLINE npy_intp channels_in_panel(const Convolution *c) {
    const npy_intp most = PACKED_ROWS / (c->windows.down.taps * c->windows.across.taps);
    return piece_of(c->channels, most + !most);
}
#endif

/* Packs `width` filters of `channels` channels, or if `back`, unpacks them. */
INLINE void F(move_filters)(const bool back, const Sliding *s, Filters w, npy_intp width,
                            npy_intp channels, V *packed) {
    const npy_intp rows = s->down.taps, columns = s->across.taps, taps = rows * columns;
    const npy_intp vectors = ceiling(width, LANES);
    if (w.filter == SIZE || (columns > 1 && w.column != SIZE) || (rows > 1 && w.row != columns * SIZE)) {
        for (npy_intp t = 0; t < taps; t++) {
            char *tap = w.data + t / columns * w.row + t % columns * w.column;
            for (npy_intp c = 0; c < channels; c++, tap += w.channel)
                for (npy_intp j = 0; j < width; j += LANES, packed++)
                    if (back) F(store)(tap + j * w.filter, w.filter, width - j, *packed);
                    else *packed = F(load)(tap + j * w.filter, w.filter, width - j, 0);
        }
        return;
    }
    /* A filter's taps are contiguous, and perhaps its channels after them: transpose squares. */
    const npy_intp together = w.channel == taps * SIZE ? channels : 1, run = together * taps;
    for (npy_intp j = 0, outer = together > 1 ? LANES : width; j < width; j += outer)
        for (npy_intp first = 0; first < channels; first += together)
            for (npy_intp f = j; f < MIN(j + outer, width); f += LANES)
                for (npy_intp at = 0, c = first, t = 0; at < run; at += LANES) {
                    char *const corner = w.data + f * w.filter + first * w.channel + at * SIZE;
                    V square[LANES] = {0};
#define EACH_PACKED(statement)                                                  \
    UNROLLED for (int k = 0; k < LANES; k++) if (at + k < run) {                \
        V *place = packed + (t * channels + c) * vectors + f / LANES;           \
        statement;                                                              \
        if (++t == taps) t = 0, c++;                                            \
    }
#define EACH_FILTER(statement) \
    UNROLLED for (int k = 0; k < LANES; k++) if (f + k < width) { statement; }
                    if (back) { EACH_PACKED(square[k] = *place) }
                    else EACH_FILTER(
                        PREFETCH(corner + k * w.filter + (together > 1 ? 256 : 4 * w.channel));
                        square[k] = F(load)(corner + k * w.filter, SIZE, run - at, 0))
                    F(transpose_square)(square);
                    if (back) { EACH_FILTER(F(store)(corner + k * w.filter, SIZE, run - at, square[k])) }
                    else EACH_PACKED(*place = square[k])
                }
}

OUTLINED void F(pack_filters)(const Sliding *s, Filters w, npy_intp width, npy_intp channels, V *packed) {
    F(move_filters)(false, s, w, width, channels, packed);
}

OUTLINED void F(unpack_filters)(const Sliding *s, Filters w, npy_intp width, npy_intp channels, V *packed) {
    F(move_filters)(true, s, w, width, channels, packed);
}

/* The windows and filters of a group, from filter j and channel k. */
INLINE Sliding F(share_of)(const Convolution *c, npy_intp g, npy_intp j, npy_intp k, Filters *w) {
    Sliding s = c->windows;
    s.x.data += g * c->x_group + k * s.x.channel;
    s.y.data += g * c->y_group + j * s.y.channel;
    *w = c->w;
    w->data += g * c->w_group + j * w->filter + k * w->channel;
    return s;
}

static void F(filter_panel)(const Sliding *s, npy_intp width, npy_intp channels, const V *packed,
                            const V *bias, bool zeros_win, Tap *taps) {
    Pixels pixels;
    Strip strip = {0, width, channels, {s->x.data, 0, s->x.channel}, {s->y.data}, packed, bias,
                   ceiling(width, LANES), !bias, zeros_win, pixels.in, pixels.out,
                   .taps = taps, .tap_rows = channels};
    EACH_REGION(s, down, across) {
        Run listed = across;
        if (across.taps && taps_adjoin(s, channels)) listed.taps = 1;
        strip.depth = listed.taps == across.taps ? channels : channels * across.taps;
        strip.tap_count = list_taps(s, &down, &listed, taps);
        EACH_PIXELS(s, down, across, MAX_PIXELS, pixels) {
            strip.rows = pixels.count;
            F(strip)(&strip);
        }
    }
}

/* Adds a band's share to the packed gradient of a panel of filters. y is the results' gradient. */
static void F(correlate_band)(const Sliding *s, npy_intp n, npy_intp channels, V *packed, V *grads) {
    const npy_intp vectors = ceiling(n, LANES);
    /* Few channels would make short strips, so a row of taps is taken at once. */
    const bool by_rows = channels < 32 && taps_adjoin(s, channels);
    Pixels pixels;
    Strip strip = {0, vectors * LANES, 0, {s->x.data, s->x.channel}, {0, vectors * sizeof(V)}, grads,
                   NULL, vectors, true, true, .a_columns = pixels.in, .taps = &only_tap, .tap_count = 1};
    for (npy_intp p = 0; p < s->down.taps; p++) {
        const Run down = run_of_tap(&s->down, p);
        Run across = {0};
        for (npy_intp q = 0; by_rows ? next_run(&s->across, &across) : q < s->across.taps; q++) {
            if (!by_rows) across = run_of_tap(&s->across, q);
            if (!(strip.rows = across.taps * channels)) continue;
            strip.c.data = (char *)(packed + (p * s->across.taps + across.tap) * channels * vectors);
            const npy_intp limit = piece_of(s->samples * down.count * across.count, STRIP_PIXELS);
            EACH_PIXELS(s, down, across, limit, pixels) {
                V *to = grads;
                for (npy_intp k = 0; k < pixels.count; k++)
                    ALONG_ROW(*to++ = F(load)(s->y.data + pixels.out[k] + i * SIZE, SIZE, left, 0));
                strip.depth = pixels.count;
                F(strip)(&strip);
            }
        }
    }
}

static void F(correlate_panel)(const Sliding *s, npy_intp width, npy_intp channels, V *packed, V *grads) {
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
                F(correlate_band)(&band, width, channels, packed, grads);
            }
}

/* x and y are (samples, groups, channels, rows, columns), and w (groups, filters, channels, rows,
   columns). `size` begins with the shape of x. With one channel and one filter in each group, the
   groups become the channels, and the count of filters is set to 0. */
static bool F(start_convolution)(Convolution *c, const npy_intp *size, Operand x, Operand y,
                                 const npy_intp y_size[3], Operand w, const npy_intp taps[2],
                                 const double *settings, bool transposed) {
    *c = (Convolution){{size[0], .x = {x.data, x.step[0], x.step[3], x.step[4], x.step[2]},
                        .y = {y.data, y.step[0], y.step[3], y.step[4], y.step[2]}},
                       size[1], size[2], y_size[0], x.step[1], y.step[1], w.step[0],
                       {w.data, w.step[1 + transposed], w.step[2 - transposed], w.step[3], w.step[4]}};
    if (!c->groups || !c->filters) return false;
    bool contiguous = c->filters == 1 || y.step[2] == SIZE;
    if (c->channels == 1) c->windows.x.channel = c->windows.x.column;
    if (c->channels == 1 && c->filters == 1 && c->groups > 1) {
        contiguous = x.step[1] == SIZE && y.step[1] == SIZE;
        c->channels = c->groups, c->filters = 0, c->w.filter = c->w_group;
    }
    return make_axis(&c->windows.down, size[3], y_size[1], taps[0], settings, transposed) &&
           make_axis(&c->windows.across, size[4], y_size[2], taps[1], settings + 3, transposed) &&
           require(contiguous || !size[0], "channels last");
}

/* Room for the packed filters and `extra` vectors, and after them a list of taps. */
static V *F(room_for)(const Convolution *c, npy_intp extra, V **after, Tap **list) {
    const npy_intp taps = c->windows.down.taps * c->windows.across.taps;
    const npy_intp row = c->filters ? channels_in_panel(c) * VECTORS : ceiling(c->channels, LANES);
    if (!require(taps < INT32_MAX, "fewer than 2**31 taps")) return NULL;
    V *packed = (V *)thread_memory(FOR_KERNEL, (taps * row + extra) * sizeof(V) + taps * sizeof(Tap));
    if (!packed) return report_no_memory(), NULL;
    *after = packed + taps * row, *list = (Tap *)(*after + extra);
    return packed;
}

static void F(pack_bias)(const char *from, npy_intp from_step, npy_intp n, V *to) {
    ALONG_ROW(*to++ = GET(from, 0));
}

static void F(convolution)(const npy_intp *size, const Operand *operand, bool transposed) {
    const Operand bias = operand[2];
    double settings[7];
    Convolution c;
    V *packed, *start;
    Tap *taps;
    if (!read_settings(operand[3], size[8], 7, settings) ||
        !F(start_convolution)(&c, size, operand[0], operand[4], (npy_intp[]){size[5], size[9], size[10]},
                              operand[1], size + 6, settings, transposed) ||
        !(packed = F(room_for)(&c, VECTORS + c.groups / LANES, &start, &taps)))
        return;
    const bool zeros_win = settings[6];
    if (!c.filters) {
        F(pack_filters)(&c.windows, c.w, c.channels, 1, packed);
        F(pack_bias)(bias.data, bias.step[0], c.channels, start);
        return F(filter_channels)(&c.windows, c.channels, taps, packed, start, zeros_win);
    }
    const npy_intp slice = channels_in_panel(&c);
    for (npy_intp g = 0; g < c.groups; g++)
        for (npy_intp j = 0; j < c.filters; j += PANEL)
            for (npy_intp k = 0; !k || k < c.channels; k += slice) {
                const npy_intp width = MIN(PANEL, c.filters - j), channels = MIN(slice, c.channels - k);
                Filters w;
                const Sliding s = F(share_of)(&c, g, j, k, &w);
                if (channels) F(pack_filters)(&s, w, width, channels, packed);
                F(pack_bias)(bias.data + g * bias.step[0] + j * bias.step[1], bias.step[1], width, start);
                F(filter_panel)(&s, width, channels, packed, k ? NULL : start, zeros_win, taps);
            }
}

BLOCK_LOOP(convolve, 5, 5, 2, 1, 5) { F(convolution)(size, operand, false); }
BLOCK_LOOP(convolve_transposed, 5, 5, 2, 1, 5) { F(convolution)(size, operand, true); }

BLOCK_LOOP(convolve_filters_grad, 5, 5, 1, 6) {
    const Operand out = {operand[3].data, operand[3].step + 1};
    const npy_intp tap_count = size[10] * size[11];
    double settings[6];
    Convolution c;
    V *packed, *grads;
    Tap *taps;
    if (!read_settings(operand[2], size[8], 6, settings) || !require(size[9] == 1, "one part") ||
        !F(start_convolution)(&c, size, operand[0], operand[1], size + 5, out, size + 10, settings, false) ||
        !(packed = F(room_for)(&c, STRIP_PIXELS * VECTORS, &grads, &taps)))
        return;
    if (!c.filters) {
        memset(packed, 0, tap_count * ceiling(c.channels, LANES) * sizeof(V));
        F(correlate_channels)(&c.windows, c.channels, taps, packed);
        return F(unpack_filters)(&c.windows, c.w, c.channels, 1, packed);
    }
    const npy_intp slice = channels_in_panel(&c);
    for (npy_intp g = 0; g < c.groups; g++)
        for (npy_intp j = 0; j < c.filters; j += PANEL)
            for (npy_intp k = 0; k < c.channels; k += slice) {
                const npy_intp width = MIN(PANEL, c.filters - j), channels = MIN(slice, c.channels - k);
                Filters w;
                const Sliding s = F(share_of)(&c, g, j, k, &w);
                memset(packed, 0, tap_count * channels * ceiling(width, LANES) * sizeof(V));
                F(correlate_panel)(&s, width, channels, packed, grads);
                F(unpack_filters)(&s, w, width, channels, packed);
            }
}
