/* Elementwise kernels. kernels/elementwise.py and ops/activations.py say what each computes. */

/* Runs the statements for each vector, with IN(k) and OUT(k, v) for operand k. The pointers are
   copied so that the compiler knows that no store changes them. The first loop is for the usual
   steps: the operands in the bit set `scalars` are one number each, and the others contiguous. */
#define EACH_VECTOR_WITH(operands, scalars, ...)                                                    \
    char *at[operands];                                                                             \
    npy_intp step[operands], usual[operands], count = sizes[0], i = 0, unusual = 0;                 \
    UNROLLED for (int k = 0; k < operands; k++) {                                                   \
        at[k] = args[k], step[k] = steps[k], usual[k] = (scalars) >> k & 1 ? 0 : SIZE;              \
        unusual |= step[k] ^ usual[k];                                                              \
    }                                                                                               \
    if (!unusual)                                                                                   \
        for (const npy_intp left = LANES, *step = usual; i + LANES <= count; i += LANES) {          \
            __VA_ARGS__;                                                                            \
        }                                                                                           \
    for (npy_intp left; (left = MIN(count - i, LANES)) > 0; i += LANES) {                           \
        __VA_ARGS__;                                                                                \
    }
#define EACH_VECTOR(operands, ...) EACH_VECTOR_WITH(operands, 0, __VA_ARGS__)
#define IN(k) F(load)(at[k] + i * step[k], step[k], left, 1)
#define OUT(k, v) F(store)(at[k] + i * step[k], step[k], left, v)

/* A zero weight wins over an infinite or NaN x. */
INLINE V F(weighted)(V weight, V x) {
    return weight * F(choose)(weight == 0, (V){0}, x);
}

/* A zero on either side wins. */
INLINE V F(mutual)(V a, V b) { return F(weighted)(F(choose)(b == 0, (V){0}, a), b); }

/* sum + a * b, rounded just as that is, but with a zero on either side winning. */
INLINE V F(plus_mutual)(V sum, V a, V b) {
    return sum + F(choose)((b == 0) & (a - a != 0), (V){0}, a) * F(choose)((a == 0) & (b - b != 0), (V){0}, b);
}

static LOOP(F(chain)) { EACH_VECTOR(3, OUT(2, F(weighted)(IN(0), IN(1)))) }
static LOOP(F(mutual_chain)) { EACH_VECTOR(3, OUT(2, F(mutual)(IN(0), IN(1)))) }

static LOOP(F(chain_divide)) {
    EACH_VECTOR(3, V grad = IN(0); OUT(2, grad / F(choose)(grad == 0, F(splat)(1), IN(1))))
}

INLINE V F(gated)(V value, V x, V slope) { return F(choose)(x <= 0, F(weighted)(slope, value), value); }

static LOOP(F(gate)) {
    EACH_VECTOR_WITH(4, 1 << 2, OUT(3, F(gated)(IN(0), IN(1), IN(2))))
    F(forget_flags)();
}

INLINE MASK F(load_flags)(const char *from, npy_intp step, npy_intp count) {
    typedef signed char Flags __attribute__((vector_size(LANES)));
    Flags flags = {0};
    if (step == 1 && count >= LANES) memcpy(&flags, from, LANES);
    else if (step == 0) flags += (signed char)*from;
    else
        for (int lane = 0; lane < count; lane++) flags[lane] = from[lane * step];
#if VECTOR_BYTES == 64
    __m128i bytes = {0};
    memcpy(&bytes, &flags, LANES);
    return (MASK)(SIZE == 4 ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepi8_epi64(bytes)) != 0;
#else
    return __builtin_convertvector(flags, MASK) != 0;
#endif
}

static LOOP(F(select)) {
    EACH_VECTOR(4, OUT(3,
                       F(choose)(F(load_flags)(at[0] + i * step[0], step[0], left), IN(1), IN(2))))
}

static LOOP(F(copy)) {
    if (sizes[0] > 2 && steps[1] == SIZE && (steps[0] == SIZE || steps[0] == 0)) {
        EACH_VECTOR(2, OUT(1, IN(0)))
        return;
    }
    char *from = args[0], *to = args[1];
    for (npy_intp n = sizes[0], a = steps[0], b = steps[1]; n--; from += a, to += b)
        *(T *)to = *(T *)from;
}

/* exp(-|x|) */
INLINE V F(decayed)(V x) { return F(exp_of_negative)((V)((MASK)x | (MASK)F(splat)(-0.0))); }

INLINE V F(logistic)(V x) {
    V small = F(decayed)(x);
    return F(choose)(x > 0, F(splat)(1), small) / (1 + small);
}

INLINE V F(sigmoid_slope)(V x) {
    V small = F(decayed)(x), sum = 1 + small;
    return small / (sum * sum);
}

INLINE V F(tanh_slope)(V x) { return 4 * F(sigmoid_slope)(2 * x); }

/* These activations are short enough to need none of the chunks of activations.h. */
#define UNCHUNKED(name, last, y) static LOOP(F(name)) { EACH_VECTOR(last + 1, OUT(last, y)) F(forget_flags)(); }
UNCHUNKED(sigmoid, 1, F(logistic)(IN(0)))
UNCHUNKED(sigmoid_grad, 2, F(weighted)(IN(0), F(sigmoid_slope)(IN(1))))
UNCHUNKED(tanh_grad, 2, F(weighted)(IN(0), F(tanh_slope)(IN(1))))

static LOOP(F(adam)) {
    EACH_VECTOR_WITH(13, 63 << 4,
                     V weight = IN(0), grad = IN(1), mean = IN(2), square = IN(3);
                     mean += IN(4) * (grad - mean); square += IN(5) * (grad * grad - square);
                     OUT(10, IN(9) * weight - IN(6) * (mean / (F(root)(square) * IN(7) + IN(8))));
                     OUT(11, mean); OUT(12, square))
}
