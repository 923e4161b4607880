/* Elementwise kernels. kernels/elementwise.py says what each computes. */

/* Runs the statements for each vector, with IN(k) and OUT(k, v) for operand k. The pointers are
   copied so that the compiler knows that no store changes them. */
#define EACH_VECTOR(operands, ...)                                          \
    char *at[operands];                                                     \
    npy_intp step[operands], count = sizes[0];                              \
    for (int k = 0; k < operands; k++) at[k] = args[k], step[k] = steps[k]; \
    npy_intp i = 0;                                                         \
    for (const npy_intp left = LANES; i + LANES <= count; i += LANES) {     \
        __VA_ARGS__;                                                        \
    }                                                                       \
    if (i < count) {                                                        \
        const npy_intp left = count - i;                                    \
        __VA_ARGS__;                                                        \
    }
#define IN(k) F(load)(at[k] + i * step[k], step[k], left, 1)
#define OUT(k, v) F(store)(at[k] + i * step[k], step[k], left, v)

/* A zero weight wins over an infinite or NaN x. */
INLINE V F(weighted)(V weight, V x) {
    return weight * F(choose)(weight == 0, (V){0}, x);
}

/* A zero on either side wins. */
INLINE V F(mutual)(V a, V b) { return F(weighted)(F(choose)(b == 0, (V){0}, a), b); }

static LOOP(F(chain)) { EACH_VECTOR(3, OUT(2, F(weighted)(IN(0), IN(1)))) }
static LOOP(F(mutual_chain)) { EACH_VECTOR(3, OUT(2, F(mutual)(IN(0), IN(1)))) }

static LOOP(F(chain_divide)) {
    EACH_VECTOR(3, V grad = IN(0); OUT(2, grad / F(choose)(grad == 0, F(splat)(1), IN(1))))
}

static LOOP(F(gate)) {
    EACH_VECTOR(4, V value = IN(0); OUT(3, F(choose)(IN(1) <= 0, F(weighted)(IN(2), value), value)))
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

static LOOP(F(sigmoid)) {
    EACH_VECTOR(2, OUT(1, F(logistic)(IN(0))))
    F(forget_flags)();
}

static LOOP(F(silu)) {
    EACH_VECTOR(2, V x = IN(0); OUT(1, F(weighted)(F(logistic)(x), x)))
    F(forget_flags)();
}

static LOOP(F(silu_grad)) {
    EACH_VECTOR(3, V x = IN(1), small = F(decayed)(x), large = 1 / (1 + small);
                V slope = F(choose)(x > 0, F(splat)(1), small) + F(weighted)(small * large, x);
                OUT(2, F(weighted)(IN(0), slope * large)))
    F(forget_flags)();
}

INLINE V F(sigmoid_slope)(V x) {
    V small = F(decayed)(x), sum = 1 + small;
    return small / (sum * sum);
}

static LOOP(F(sigmoid_grad)) {
    EACH_VECTOR(3, OUT(2, F(weighted)(IN(0), F(sigmoid_slope)(IN(1)))))
    F(forget_flags)();
}

static LOOP(F(tanh_grad)) {
    EACH_VECTOR(3, OUT(2, F(weighted)(IN(0), 4 * F(sigmoid_slope)(2 * IN(1)))))
    F(forget_flags)();
}

INLINE V F(bell)(V x) { return F(exp_of_negative)((T)-0.5 * x * x); }

INLINE V F(normal_cdf)(V x, V bell) {
    if (SIZE == 8) {
        for (int lane = 0; lane < LANES; lane++)
            x[lane] = 0.5 * erfc(x[lane] * -0.7071067811865476);
        return x;
    }
    /* A least-squares fit of tail(x) * exp(x^2 / 2) / t, with t = 1 / (1 + 0.28 |x|). */
    static const T fit[] = {0.0233482661, -0.0860348855, 0.0752066711,
                                 0.0147489794, 0.0573815608,  0.0903652038,
                                 0.101356843,  0.111936829,   0.111690562};
    V t = 1 / (1 + (T)0.28 * F(choose)(x > 0, x, -x)), series = F(splat)(fit[0]);
#pragma GCC unroll 16
    for (size_t k = 1; k < sizeof fit / sizeof *fit; k++) series = series * t + fit[k];
    V tail = series * t * bell;
    return F(choose)(x > 0, 1 - tail, tail);
}

static LOOP(F(gelu)) {
    EACH_VECTOR(2, V x = IN(0); OUT(1, F(weighted)(F(normal_cdf)(x, F(bell)(x)), x)))
    F(forget_flags)();
}

static LOOP(F(gelu_slope)) {
    EACH_VECTOR(2, V x = IN(0), bell = F(bell)(x);
                OUT(1, F(normal_cdf)(x, bell) + F(weighted)(bell * (T)0.3989422804014327, x)))
    F(forget_flags)();
}

static LOOP(F(adam)) {
    EACH_VECTOR(13, V weight = IN(0), grad = IN(1), mean = IN(2), square = IN(3);
                mean += IN(4) * (grad - mean); square += IN(5) * (grad * grad - square);
                OUT(10, IN(9) * weight - IN(6) * (mean / (F(root)(square) * IN(7) + IN(8))));
                OUT(11, mean); OUT(12, square))
}
