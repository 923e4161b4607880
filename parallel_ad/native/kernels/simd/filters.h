/* A convolution's operands, and its filters as packed panels: tap by tap and channel by channel,
   with a filter in each lane. */

#ifndef FILTERS
#define FILTERS
/* Taps times channels in a packed panel, which has to stay in the second-level cache. */
#define PACKED_ROWS 1152

typedef struct {
    char *data;
    npy_intp filter, channel, row, column;
} Filters;

typedef struct {
    Sliding windows;
    npy_intp groups, channels, filters;
    npy_intp x_group, y_group, w_group;
    Filters w;
    /* The first filter's bias, and the steps to the next group's and filter's. */
    char *bias;
    npy_intp bias_group, bias_filter;
    bool zeros_win;
    /* Of the whole call, which a piece keeps, since they choose the order of the sums. */
    npy_intp all_channels, all_filters;
} Convolution;

/* Whether the taps along a row of the window read one unbroken run of channels. */
INLINE bool taps_adjoin(const Sliding *s, npy_intp channels) {
    return !s->across.transposed && s->across.dilation * s->x.column == channels * s->x.channel;
}

INLINE npy_intp channels_in_panel(const Convolution *c) {
    const npy_intp most = PACKED_ROWS / (c->windows.down.taps * c->windows.across.taps);
    return piece_of(c->all_channels, most + !most);
}

/* Group g, from filter j and channel k, with as many of each as `block` has. */
#define EACH_BLOCK(c, block, g, j, k)                                \
    for (npy_intp g = 0; g < (c)->groups; g++)                       \
        for (npy_intp j = 0; j < (c)->filters; j += (block).filters) \
            for (npy_intp k = 0; k < (c)->channels; k += (block).channels)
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

static void F(pack_bias)(const char *from, npy_intp from_step, npy_intp n, V *to) {
    ALONG_ROW(*to++ = GET(from, 0));
}

INLINE char *F(bias_of)(const Convolution *c, npy_intp g, npy_intp j) {
    return c->bias + g * c->bias_group + j * c->bias_filter;
}
