/* Direct convolution of images whose channels are last. kernels/convolution.py defines it.

   A panel of filters is packed, and the pixels are read where they lie. Some shapes first try a
   quicker way: few_filters.h or winograd.h. The way is chosen for the whole call, whose pixels,
   filters or channels idle workers then share. */

#ifndef CONVOLUTION
#define CONVOLUTION
/* Returns false if the direct kernel must do the call again. */
typedef bool Way(const Convolution *c);
typedef struct {
    const Convolution *whole;
    Way *way;
    bool is_gradient;
    Grid grid;
    atomic_bool failed;
} SharedConvolution;
#endif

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
    c->all_channels = c->channels, c->all_filters = c->filters;
    return make_axis(&c->windows.down, size[3], y_size[1], taps[0], settings, transposed) &&
           make_axis(&c->windows.across, size[4], y_size[2], taps[1], settings + 3, transposed) &&
           require(taps[0] * taps[1] < INT32_MAX, "fewer than 2**31 taps") &&
           require(contiguous || !size[0], "channels last");
}

/* Room for the packed filters and `extra` vectors, and after them a list of taps. */
static V *F(room_for)(const Convolution *c, npy_intp extra, V **after, Tap **list) {
    const npy_intp taps = c->windows.down.taps * c->windows.across.taps;
    const npy_intp row = c->filters ? channels_in_panel(c) * VECTORS : ceiling(c->channels, LANES);
    V *packed = (V *)thread_memory(FOR_KERNEL, (taps * row + extra) * sizeof(V) + taps * sizeof(Tap));
    if (!packed) return report_no_memory(), NULL;
    *after = packed + taps * row, *list = (Tap *)(*after + extra);
    return packed;
}

static bool F(convolve_directly)(const Convolution *c) {
    V *packed, *start;
    Tap *taps;
    if (!(packed = F(room_for)(c, VECTORS, &start, &taps))) return true;
    const npy_intp slice = channels_in_panel(c);
    for (npy_intp g = 0; g < c->groups; g++)
        for (npy_intp j = 0; j < c->filters; j += PANEL)
            for (npy_intp k = 0; !k || k < c->channels; k += slice) {
                const npy_intp width = MIN(PANEL, c->filters - j), channels = MIN(slice, c->channels - k);
                Filters w;
                const Sliding s = F(share_of)(c, g, j, k, &w);
                if (channels) F(pack_filters)(&s, w, width, channels, packed);
                F(pack_bias)(F(bias_of)(c, g, j), c->bias_filter, width, start);
                F(filter_panel)(&s, width, channels, packed, k ? NULL : start, c->zeros_win, taps);
            }
    return true;
}

static bool F(convolve_depthwise)(const Convolution *c) {
    V *packed, *start;
    Tap *taps;
    if (!(packed = F(room_for)(c, ceiling(c->channels, LANES), &start, &taps))) return true;
    F(pack_filters)(&c->windows, c->w, c->channels, 1, packed);
    F(pack_bias)(c->bias, c->bias_group, c->channels, start);
    return F(filter_channels)(&c->windows, c->channels, taps, packed, start, c->zeros_win), true;
}

static bool F(correlate_depthwise)(const Convolution *c) {
    V *packed, *end;
    Tap *taps;
    if (!(packed = F(room_for)(c, 0, &end, &taps))) return true;
    memset(packed, 0, (end - packed) * sizeof(V));
    F(correlate_channels)(&c->windows, c->channels, taps, packed);
    return F(unpack_filters)(&c->windows, c->w, c->channels, 1, packed), true;
}

/* The grid's columns are groups if there are several, and else filters. Its rows are pixels, but
   channels in the filters' gradient, which sums over the pixels. */
static void F(convolution_piece)(void *argument, Piece piece) {
    SharedConvolution *s = argument;
    Convolution c = *s->whole;
    const Piece row = row_in_grid(s->grid, piece), column = column_in_grid(s->grid, piece), whole = {0, 1};
    const Range groups = range_of(c.groups > 1 ? column : whole, c.groups, c.filters ? 1 : LINE);
    const Range filters = range_of(c.groups > 1 ? whole : column, c.filters, PANEL);
    const Range channels = range_of(s->is_gradient ? row : whole, c.channels, 2 * LANES);
    c.windows = F(share_of)(s->whole, groups.start, filters.start, channels.start, &c.w);
    if (!s->is_gradient) c.windows.piece = row, c.bias = F(bias_of)(&c, groups.start, filters.start);
    c.groups = groups.stop - groups.start, c.filters = filters.stop - filters.start;
    c.channels = c.filters ? channels.stop - channels.start : c.groups;
    if (!s->way(&c)) s->failed = true;
}

/* A piece repeats the work on its filters, which is worth so many pixels, and on its pixels. */
static bool F(convolve_by)(Way *way, const Convolution *c, bool is_gradient, npy_intp for_filters, npy_intp for_pixels) {
    const Sliding *s = &c->windows;
    const double pixels = s->down.transposed ? (double)s->samples * s->down.inputs * s->across.inputs : count_pixels(s);
    const double products = c->filters ? (double)c->groups * c->channels * MAX(c->filters, LANES) : 4.0 * c->channels;
    const int pieces = pieces_for(pixels * s->down.taps * s->across.taps * products * SIZE / 4 * NS_PER_MULTIPLY_ADD);
    if (pieces < 2) return way(c);
    const npy_intp rows = !is_gradient ? count_pixels(s) : c->filters ? c->channels : 1;
    /* With a stride, each tap of a transposed window serves only some of the pixels. */
    const Grain row = {is_gradient ? 2 * LANES : 4 * ROWS, (npy_intp)(for_filters * count_pixels(s) / pixels)};
    const Grain column = c->groups == 1 ? (Grain){PANEL, for_pixels} : c->filters ? (Grain){1} : (Grain){LINE, for_pixels};
    SharedConvolution shared = {c, way, is_gradient, grid_for(pieces, rows, c->groups > 1 ? c->groups : c->filters, row, column)};
    share_pieces(shared.grid.down * shared.grid.across, F(convolution_piece), &shared);
    return !shared.failed;
}

static void F(convolution)(const npy_intp *size, const Operand *operand, bool transposed) {
    double settings[7];
    Convolution c;
    if (!read_settings(operand[3], size[8], 7, settings) ||
        !F(start_convolution)(&c, size, operand[0], operand[4], (npy_intp[]){size[5], size[9], size[10]},
                              operand[1], size + 6, settings, transposed))
        return;
    c.bias = operand[2].data, c.bias_group = operand[2].step[0], c.bias_filter = operand[2].step[1];
    c.zeros_win = settings[6];
    if (!c.filters) F(convolve_by)(F(convolve_depthwise), &c, false, 4, 64);
    else if (F(has_few_filters)(&c) && F(convolve_by)(F(convolve_few), &c, false, 4, 0)) return;
    else if (!squares_pay(&c, SIZE) || !F(convolve_by)(F(convolve_squares), &c, false, 96, 16))
        F(convolve_by)(F(convolve_directly), &c, false, 24, 2);
}

BLOCK_LOOP(convolve, 5, 5, 2, 1, 5) { F(convolution)(size, operand, false); }
BLOCK_LOOP(convolve_transposed, 5, 5, 2, 1, 5) { F(convolution)(size, operand, true); }

BLOCK_LOOP(convolve_filters_grad, 5, 5, 1, 6) {
    const Operand out = {operand[3].data, operand[3].step + 1};
    double settings[6];
    Convolution c;
    if (!read_settings(operand[2], size[8], 6, settings) || !require(size[9] == 1, "one part") ||
        !F(start_convolution)(&c, size, operand[0], operand[1], size + 5, out, size + 10, settings, false))
        return;
    if (!c.filters) F(convolve_by)(F(correlate_depthwise), &c, true, 0, 0);
    else if (!squares_pay(&c, SIZE) || !F(convolve_by)(F(correlate_squares), &c, true, 12, 16))
        F(convolve_by)(F(correlate_directly), &c, true, 8, 12);
}
