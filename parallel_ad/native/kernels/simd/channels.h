/* Kernels over (samples, channels, places), with a number or two for each sample and channel.
   kernels/channels.py says what each computes. Lanes run along channels if those are last. */

#ifndef CHANNELS
#define CHANNELS
typedef enum { VALUES, SQUARES, GRADIENTS } Summing;
enum { OPERANDS = 7 };

/* One sample. The numbers for its channels have the same value in every column. */
INLINE Matrix sample_of(Operand x, npy_intp b) {
    return (Matrix){x.data + b * x.step[0], x.step[1], x.step[2]};
}
INLINE Matrix numbers_of(Operand x, npy_intp b) {
    return (Matrix){x.data + b * x.step[0], x.step[1], 0};
}
/* For a kernel that makes so many passes over arrays of `size`. */
#define TIME_OF_PASSES(passes) (NS_PER_BYTE_READ * (passes) * SIZE * size[0] * size[1] * size[2])
#define PIECES_FOR_PASSES(passes) pieces_for(TIME_OF_PASSES(passes))
#define SUMMING_PIECES(passes) pieces_up_to(TIME_OF_PASSES(passes), size[0] * ceiling(size[1], LINE))

#define CHANNELS_ARE_LAST(x, channels, places) ((channels) > 1 && ((x).step[1] == SIZE || (places) == 1))
#endif

INLINE void F(add_terms)(const Summing what, V x, V centre, V grad, V *parts) {
    if (what == VALUES) parts[0] += x;
    if (what == SQUARES) parts[0] += (x - centre) * (x - centre);
    if (what == GRADIENTS) parts[0] += grad, parts[1] += F(weighted)(grad, x - centre);
}

/* For each row of x, pairwise sums along it, times `factor`. */
INLINE void F(channel_sums)(const Summing what, bool last, npy_intp channels, npy_intp places,
                            Matrix x, Matrix centres, Matrix grads, T factor, const Matrix *out) {
    enum { WIDTH = 32 };
    const int count = what == GRADIENTS ? 2 : 1;
    if (!last) {
        for (npy_intp c = 0, n = places; c < channels; c++) {
            const char *row = from(x, c, 0).data, *grad = from(grads, c, 0).data;
            const npy_intp row_step = x.column, grad_step = grads.column;
            const T centre = what == VALUES ? 0 : ELEMENT(centres, c, 0);
            SUM_ROW(2, F(add_terms)(what, GET(row, centre), F(splat)(centre), GET(grad, 0), parts));
            EACH_PART(count) ELEMENT(out[p], c, 0) = totals[p] * factor;
        }
        return;
    }
    V levels[2][(64 - __builtin_clzll(places / BLOCK + 1)) * WIDTH], centre[WIDTH];
    for (npy_intp first = 0; first < channels; first += WIDTH * LANES) {
        const npy_intp n = MIN(channels - first, WIDTH * LANES);
        if (what != VALUES) F(pack_bias)(from(centres, first, 0).data, centres.row, n, centre);
        for (npy_intp blocks = 0, at = 0; !at || at < places; blocks++, at += BLOCK)
            ALONG_ROW(
                V parts[2] = {0};
                if (what == GRADIENTS) { /* The next block, in the order of memory. */
                    fetch_bytes(from(x, first, at + BLOCK).data + BLOCK * i * SIZE, BLOCK * sizeof(V));
                    fetch_bytes(from(grads, first, at + BLOCK).data + BLOCK * i * SIZE, BLOCK * sizeof(V));
                }
                for (npy_intp k = at; k < MIN(at + BLOCK, places); k++)
                    F(add_terms)(what, F(load)(from(x, first + i, k).data, x.row, left, 0),
                                 what == VALUES ? (V){0} : centre[i / LANES],
                                 F(load)(from(grads, first + i, k).data, grads.row, left, 0), parts);
                EACH_PART(count) {
                    V *level = levels[p] + i / LANES;
                    if (at + BLOCK < places) F(carry)(level, WIDTH, blocks, parts[p], F(plus));
                    else F(store)(from(out[p], first + i, 0).data, out[p].row, left,
                                  F(settle)(level, WIDTH, blocks, parts[p], F(plus)) * factor);
                });
    }
}

SHARED_BLOCK_LOOP(channel_moments, SUMMING_PIECES(2), 3, 2, 2) {
    const npy_intp places = size[2], lines = ceiling(size[1], LINE);
    const bool last = CHANNELS_ARE_LAST(operand[0], size[1], places);
    EACH_RUN(piece, size[0], lines, b, first, stop) {
        const npy_intp c = first * LINE, channels = MIN(stop * LINE, size[1]) - c;
        const Matrix x = from(sample_of(operand[0], b), c, 0);
        const Matrix mean = from(numbers_of(operand[1], b), c, 0), variance = from(numbers_of(operand[2], b), c, 0);
        F(channel_sums)(VALUES, last, channels, places, x, x, x, (T)1 / places, &mean);
        F(channel_sums)(SQUARES, last, channels, places, x, mean, x, (T)1 / places, &variance);
    }
}

SHARED_BLOCK_LOOP(channel_correlations, SUMMING_PIECES(2), 3, 3, 2, 2, 2) {
    const npy_intp lines = ceiling(size[1], LINE);
    const bool last = CHANNELS_ARE_LAST(operand[1], size[1], size[2]);
    EACH_RUN(piece, size[0], lines, b, first, stop) {
        const npy_intp c = first * LINE;
        Matrix m[5];
        for (int k = 0; k < 5; k++) m[k] = from((k < 2 ? sample_of : numbers_of)(operand[k], b), c, 0);
        F(channel_sums)(GRADIENTS, last, MIN(stop * LINE, size[1]) - c, size[2], m[1], m[2], m[0], 1, m + 3);
    }
}

/* Runs the statements for each row of `n`, with `count` inputs and the output `target`. The first
   `full` inputs have a value for each place, and the others one for each channel. */
#define EACH_ROW(count, full, target, ...)                                                        \
    const bool last = CHANNELS_ARE_LAST(operand[target], size[1], size[2]);                       \
    const npy_intp rows = size[1 + last], n = size[2 - last];                                     \
    EACH_RUN(piece, size[0], rows, b, first, stop) {                                              \
        Matrix m[OPERANDS];                                                                       \
        bool dense = true;                                                                        \
        UNROLLED for (int k = 0; k <= count; k++) {                                               \
            const bool whole = k < full || k == count;                                            \
            m[k] = (whole ? sample_of : numbers_of)(operand[k < count ? k : target], b);          \
            if (last) m[k] = transposed(m[k]);                                                    \
            dense &= m[k].column == (whole || last ? SIZE : 0);                                   \
        }                                                                                         \
        if (dense && last) WITH_STEPS(count, SIZE, __VA_ARGS__)                                   \
        else if (dense) WITH_STEPS(count, k < full || k == count ? SIZE : 0, __VA_ARGS__)         \
        else WITH_STEPS(count, m[k].column, __VA_ARGS__)                                          \
    }
#define WITH_STEPS(count, each_step, ...)                                                         \
    for (npy_intp r = first; r < stop; r++) {                                                     \
        char *at[OPERANDS];                                                                       \
        npy_intp step[OPERANDS];                                                                  \
        UNROLLED for (int k = 0; k <= count; k++) at[k] = from(m[k], r, 0).data, step[k] = each_step; \
        __VA_ARGS__;                                                                              \
    }
#define AFFINE(k) ((IN(k) - IN(k + 1)) * IN(k + 2) + IN(k + 3))

SHARED_BLOCK_LOOP(channel_affine, PIECES_FOR_PASSES(2), 3, 2, 2, 2, 3) { EACH_ROW(4, 1, 4, ALONG_ROW(OUT(4, AFFINE(0)))) }

/* An activation of `channel_affine`. Going `backward`, a gradient comes before the inputs. */
INLINE void F(rectify_channels)(const int backward, const npy_intp *size, const Operand *operand, Piece piece) {
    const int count = 4 + backward;
    double setting;
    if (!read_settings(operand[count], size[3], 1, &setting)) return;
    const V slope = F(splat)(setting);
    EACH_ROW(count, 1 + backward, count + 1,
             ALONG_ROW(const V z = AFFINE(backward); OUT(count, F(gated)(backward ? IN(0) : z, z, slope))))
}

SHARED_BLOCK_LOOP(channel_rectifier, PIECES_FOR_PASSES(2), 3, 2, 2, 2, 1, 3) {
    F(rectify_channels)(0, size, operand, piece);
}

SHARED_BLOCK_LOOP(channel_rectifier_grad, PIECES_FOR_PASSES(3), 3, 3, 2, 2, 2, 1, 3) {
    F(rectify_channels)(1, size, operand, piece);
}

INLINE void F(activate_row)(const int backward, F(Activation) *activate, npy_intp length, char **at,
                            const npy_intp *step) {
    const int out = 4 + backward;
    EACH_CHUNK(length,
               ALONG_ROW(chunk[i / LANES] = AFFINE(backward);
                         FETCH_LATER(at[backward] + i * SIZE); FETCH_LATER(at[out] + i * SIZE));
               activate(backward, ceiling(n, LANES), chunk);
               ALONG_ROW(OUT(out, backward ? F(weighted)(IN(0), chunk[i / LANES]) : chunk[i / LANES]));
               UNROLLED for (int k = 0; k <= out; k++) at[k] += n * step[k])
}

OUTLINED void F(activate_channels)(F(Activation) *activate, const npy_intp *size, const Operand *operand, Piece piece) {
    EACH_ROW(4, 1, 4, F(activate_row)(0, activate, n, at, step))
}

OUTLINED void F(activate_channels_grad)(F(Activation) *activate, const npy_intp *size, const Operand *operand, Piece piece) {
    EACH_ROW(5, 2, 5, F(activate_row)(1, activate, n, at, step))
}

#define CHANNEL_LOOPS(name)                                                             \
    SHARED_BLOCK_LOOP(channel_##name, PIECES_FOR_PASSES(4), 3, 2, 2, 2, 3) {            \
        F(activate_channels)(F(name##_chunk), size, operand, piece);                    \
    }                                                                                   \
    SHARED_BLOCK_LOOP(channel_##name##_grad, PIECES_FOR_PASSES(5), 3, 3, 2, 2, 2, 3) {  \
        F(activate_channels_grad)(F(name##_chunk), size, operand, piece);               \
    }
ACTIVATIONS(CHANNEL_LOOPS)

SHARED_BLOCK_LOOP(channel_blend, PIECES_FOR_PASSES(3), 3, 3, 2, 2, 2, 2, 3) {
    EACH_ROW(6, 2, 6,
             ALONG_ROW(OUT(6, F(weighted)(IN(0), IN(2)) + (F(weighted)(IN(4), IN(1) - IN(3)) + IN(5)))))
}

/* A piece has some of the places, or of the channels if there are more of those. */
SHARED_BLOCK_LOOP(relay, PIECES_FOR_PASSES(size[1] < LANES ? 8 : 2), 3, 3) {
    const bool by_places = size[2] >= size[1];
    const npy_intp length = size[1 + by_places], lines = ceiling(length, LINE);
    EACH_RUN(piece, size[0], lines, b, first, stop) {
        const npy_intp at = first * LINE, count = MIN(stop * LINE, length) - at;
        const npy_intp channels = by_places ? size[1] : count, places = by_places ? count : size[2];
        const Matrix x = from(sample_of(operand[0], b), at * !by_places, at * by_places);
        const Matrix y = from(sample_of(operand[1], b), at * !by_places, at * by_places);
        if (y.row == SIZE) F(copy_matrix)(places, channels, transposed(x), transposed(y));
        else F(copy_matrix)(channels, places, x, y);
    }
}
