/* The geometry of sliding windows. Padding is never made: outputs are sorted into regions whose
   windows have the same taps inside the input, and the other taps are left out. */
#pragma once

/* Output o reads input `o * stride + tap * dilation - before`. If `transposed`, it is the other
   way round: that is the output which input o adds to. */
typedef struct {
    npy_intp inputs, outputs, taps, stride, dilation, before;
    bool transposed;
} Axis;

/* Equally spaced outputs that use the same taps. The first reads input `in` with its first tap. */
typedef struct {
    npy_intp out, count, out_step, in, in_step, tap, taps, tap_step, reach;
} Run;

/* `settings` has the stride, the dilation and the padding before. */
static bool make_axis(Axis *axis, npy_intp inputs, npy_intp outputs, npy_intp taps,
                      const double *settings, bool transposed) {
    *axis = (Axis){inputs, outputs, taps, settings[0], settings[1], settings[2], transposed};
    return require(axis->stride > 0 && axis->dilation > 0 && taps > 0 && taps < INT32_MAX &&
                       inputs < INT32_MAX && outputs < INT32_MAX,
                   "positive strides, dilations and windows, and lengths below 2**31");
}

INLINE Axis part_of(Axis axis, npy_intp start, npy_intp limit) {
    axis.outputs = MIN(limit, axis.outputs - start);
    axis.before -= start * axis.stride;
    return axis;
}

/* The longest run that starts at output `out`. */
static Run run_from(const Axis *axis, npy_intp out) {
    Run run = {out, axis->outputs - out, 1, out * axis->stride - axis->before, axis->stride,
               0, axis->taps, 1, axis->dilation};
    if (axis->transposed) { /* From the last tap that lands on `out`, so that inputs ascend. */
        const npy_intp stride = axis->stride, at = out + axis->before;
        npy_intp period = 1, last = axis->taps - 1;
        while (period < axis->taps && period * axis->dilation % stride) period++;
        while (last >= 0 && (at - last * axis->dilation) % stride) last--;
        run = (Run){out, ceiling(axis->outputs - out, stride), stride,
                    (at - last * axis->dilation) / stride, 1,
                    last, last < 0 ? 0 : last / period + 1, -period,
                    ceiling(period * axis->dilation, stride)};
    }
    const npy_intp low = clamped(ceiling(-run.in, run.reach), run.taps);
    const npy_intp high = clamped(ceiling(axis->inputs - run.in, run.reach), run.taps);
    if (low) run.count = MIN(run.count, ceiling(-run.in - (low - 1) * run.reach, run.in_step));
    if (high)
        run.count =
            MIN(run.count, ceiling(axis->inputs - run.in - (high - 1) * run.reach, run.in_step));
    run.in += low * run.reach, run.tap += low * run.tap_step, run.taps = high - low;
    return run;
}

/* Goes through runs that cover every output once. Start with a run of zeros. */
static bool next_run(const Axis *axis, Run *run) {
    npy_intp out = run->out + run->count * run->out_step;
    if (out >= axis->outputs && run->count) {
        out = run->out % run->out_step + 1;
        if (out == run->out_step) return false;
    }
    if (out >= axis->outputs) return false;
    *run = run_from(axis, out);
    return true;
}

/* All the outputs for which one tap lies inside the input. */
static Run run_of_tap(const Axis *axis, npy_intp tap) {
    const npy_intp shift = tap * axis->dilation - axis->before;
    const npy_intp low = clamped(ceiling(-shift, axis->stride), axis->outputs);
    const npy_intp high = clamped(ceiling(axis->inputs - shift, axis->stride), axis->outputs);
    return (Run){low, high - low, 1, low * axis->stride + shift, axis->stride, tap, 1, 1, 0};
}

/* Pixels with their channels. Steps are in bytes. */
typedef struct {
    char *data;
    npy_intp sample, row, column, channel;
} Images;

/* Windows slide over `x`, and each has a pixel of `y`. */
typedef struct {
    npy_intp samples;
    Axis down, across;
    Images x, y;
    Piece piece; /* The share of each region's pixels that EACH_PIXELS visits. */
} Sliding;

INLINE npy_intp count_pixels(const Sliding *s) { return s->samples * s->down.outputs * s->across.outputs; }

#define EACH_REGION(s, down, across)                 \
    for (Run down = {0}; next_run(&(s)->down, &down);) \
        for (Run across = {0}; next_run(&(s)->across, &across);)

/* One tap of a window: how far its input is from that of the first, and its number. */
typedef struct {
    npy_intp offset, number;
} Tap;

static npy_intp list_taps(const Sliding *s, const Run *down, const Run *across, Tap *taps) {
    npy_intp count = 0;
    for (npy_intp p = 0; p < down->taps; p++)
        for (npy_intp q = 0; q < across->taps; q++)
            taps[count++] = (Tap){p * down->reach * s->x.row + q * across->reach * s->x.column,
                                  (down->tap + p * down->tap_step) * s->across.taps + across->tap +
                                      q * across->tap_step};
    return count;
}

/* Some pixels of a region: the offsets of their first taps in x, and their own in y. */
enum { MAX_PIXELS = 192 };
typedef struct {
    npy_intp count, left, sample, row, column, in[MAX_PIXELS], out[MAX_PIXELS];
} Pixels;

static void start_pixels(const Sliding *s, const Run *down, const Run *across, Pixels *pixels) {
    const Range own = range_of(s->piece, s->samples * down->count * across->count, 6);
    pixels->left = own.stop - own.start, pixels->sample = pixels->row = pixels->column = 0;
    if (!own.start) return;
    const npy_intp rows = own.start / across->count;
    pixels->sample = rows / down->count, pixels->row = rows % down->count, pixels->column = own.start % across->count;
}

static bool next_pixels(const Sliding *s, const Run *down, const Run *across, npy_intp limit,
                        Pixels *pixels) {
    const npy_intp in_step = across->in_step * s->x.column, out_step = across->out_step * s->y.column;
    npy_intp count = 0, sample = pixels->sample, row = pixels->row, column = pixels->column;
    pixels->left -= limit = MIN(limit, pixels->left);
    while (count < limit) {
        npy_intp in = sample * s->x.sample + (down->in + row * down->in_step) * s->x.row +
                      across->in * s->x.column + column * in_step;
        npy_intp out = sample * s->y.sample + (down->out + row * down->out_step) * s->y.row +
                       across->out * s->y.column + column * out_step;
        for (; count < limit && column < across->count; count++, column++)
            pixels->in[count] = in, pixels->out[count] = out, in += in_step, out += out_step;
        if (column == across->count && (column = 0, ++row == down->count)) row = 0, sample++;
    }
    pixels->sample = sample, pixels->row = row, pixels->column = column;
    return (pixels->count = count);
}

#define EACH_PIXELS(s, down, across, limit, pixels) \
    for (start_pixels(s, &down, &across, &pixels); next_pixels(s, &down, &across, limit, &pixels);)
