/* Vectors of T. A short tail goes through the same arithmetic as a whole vector, so an element's
   bits depend neither on its position nor on alignment. */

typedef T V __attribute__((vector_size(VECTOR_BYTES)));
typedef BITS MASK __attribute__((vector_size(VECTOR_BYTES)));
typedef UNSIGNED F(Bits) __attribute__((vector_size(VECTOR_BYTES)));

INLINE V F(splat)(T x) { return x - (V){0}; }

INLINE V F(choose)(MASK mask, V chosen, V otherwise) {
    return (V)((mask & (MASK)chosen) | (~mask & (MASK)otherwise));
}

INLINE bool F(any)(MASK mask) {
#if VECTOR_BYTES == 64
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif VECTOR_BYTES == 32
    return _mm256_movemask_epi8((__m256i)mask);
#else
    uint64_t halves[2];
    memcpy(halves, &mask, sizeof mask);
    return halves[0] | halves[1];
#endif
}

INLINE MASK F(lane_numbers)(void) {
    MASK numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

/* Rare enough to be called: inlined everywhere, these two would double the time of a build. */
static __attribute__((noinline)) V F(gathered)(const char *from, npy_intp step, npy_intp count, V v) {
    if (count >= LANES)
        for (int lane = 0; lane < LANES; lane++) v[lane] = *(const T *)(from + lane * step);
    else
        for (int lane = 0; lane < count; lane++)
            v = F(choose)(F(lane_numbers)() == lane, F(splat)(*(const T *)(from + lane * step)), v);
    return v;
}

static __attribute__((noinline)) void F(scatter)(char *to, npy_intp step, npy_intp count, V v) {
    for (int lane = 0; lane < MIN(count, LANES); lane++) *(T *)(to + lane * step) = v[lane];
}

/* `count` elements, `step` bytes apart, and `fill` in the other lanes. */
INLINE V F(load)(const char *from, npy_intp step, npy_intp count, T fill) {
    V v = F(splat)(fill);
    if (__builtin_expect(step == SIZE && count >= LANES, 1)) return memcpy(&v, from, sizeof v), v;
#if VECTOR_BYTES == 64
    if (step == SIZE) return INTRINSIC(_mm512_mask_loadu)(v, (1u << count) - 1, from);
#elif VECTOR_BYTES == 32
    MASK wanted = F(lane_numbers)() < (BITS)MIN(count, LANES);
    if (step == SIZE)
        return F(choose)(wanted, INTRINSIC(_mm256_maskload)((const T *)from, (__m256i)wanted), v);
#endif
    if (step == 0) {
        V same = F(splat)(*(const T *)from);
        return count >= LANES ? same : F(choose)(F(lane_numbers)() < (BITS)count, same, v);
    }
    return F(gathered)(from, step, count, v);
}

INLINE void F(store)(char *to, npy_intp step, npy_intp count, V v) {
    if (__builtin_expect(step == SIZE && count >= LANES, 1)) {
        memcpy(to, &v, sizeof v);
#if VECTOR_BYTES == 64
    } else if (step == SIZE) {
        INTRINSIC(_mm512_mask_storeu)(to, (1u << count) - 1, v);
#elif VECTOR_BYTES == 32
    } else if (step == SIZE) {
        INTRINSIC(_mm256_maskstore)((T *)to, (__m256i)(F(lane_numbers)() < (BITS)count), v);
#endif
    } else {
        F(scatter)(to, step, count, v);
    }
}

#if VECTOR_BYTES == 64
#define FUSED INTRINSIC(_mm512_fmadd)
#else
#define FUSED INTRINSIC(_mm256_fmadd)
#endif

/* In an unrolled loop, GCC would mix this instruction's forms, and copy sums between registers. */
INLINE V F(plus_product)(const bool unrolled, V sum, V a, V b) {
#if VECTOR_BYTES >= 32 && !defined(__clang__)
    if (!unrolled) return FUSED(a, b, sum);
    if (SIZE == 4) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else __asm__ volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

INLINE V F(plus)(V a, V b) { return a + b; }
/* The larger, and `b` if either is NaN. */
INLINE V F(above)(V a, V b) {
#if VECTOR_BYTES == 64
    return INTRINSIC(_mm512_max)(a, b);
#elif VECTOR_BYTES == 32
    return INTRINSIC(_mm256_max)(a, b);
#else
    return F(choose)(a > b, a, b);
#endif
}

INLINE V F(larger)(V a, V b) { return F(choose)((a > b) | (a != a), a, b); }
INLINE V F(smaller)(V a, V b) { return F(choose)((a < b) | (a != a), a, b); }

/* The lanes of `v`, each swapped with the one `distance` away. */
INLINE V F(swapped)(V v, int distance) {
#ifdef __clang__
    V result;
    for (int lane = 0; lane < LANES; lane++) result[lane] = v[lane ^ distance];
    return result;
#else
    return __builtin_shuffle(v, F(lane_numbers)() ^ distance);
#endif
}

INLINE T F(fold)(V v, V (*combine)(V, V)) {
#pragma GCC unroll 4
    for (int distance = LANES / 2; distance; distance /= 2) v = combine(v, F(swapped)(v, distance));
    return v[0];
}

INLINE T F(total)(V v) { return F(fold)(v, F(plus)); }

INLINE V F(root)(V v) {
    for (int lane = 0; lane < LANES; lane++)
        v[lane] = SIZE == 4 ? __builtin_sqrtf(v[lane]) : __builtin_sqrt(v[lane]);
    return v;
}

/* exp(x) for x <= 0, as 2^n * exp(x - n ln 2). Results too small to be normal numbers are 0. */
INLINE V F(exp_of_negative)(V x) {
    /* Terms of (exp(r) - 1 - r) / r^2: for float a minimax fit, within 3e-9, and for double Taylor's. */
    static const double fit[] = {0.499999934, 0.166665203, 0.0416683918, 0.00836875603, 0.00138145177};
    static const double taylor[] = {1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                                    1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
    const double *const terms = SIZE == 4 ? fit : taylor;
    const int last = SIZE == 4 ? 4 : 10, mantissa = SIZE == 4 ? 23 : 52;
    const T rounder = 1.5 * (1LL << mantissa) + (SIZE == 4 ? 127 : 1023);
    const T ln2_high = SIZE == 4 ? 0.693359375 : 0.6931471803691238;
    const T ln2_low = SIZE == 4 ? -2.1219444005469057e-4 : 1.9082149292705877e-10;
    MASK vanishes = x < (T)(SIZE == 4 ? -87.3 : -708.3);
    V biased = x * (T)1.4426950408889634 + rounder, n = biased - rounder;
    /* Terms go in pairs, since it is the length of the chain that takes the time. */
    V rest = x - n * ln2_high - n * ln2_low, square = rest * rest;
    V series = SIZE == 4 ? F(splat)(fit[4]) : rest * (T)taylor[11] + (T)taylor[10];
#pragma GCC unroll 16
    for (int k = last - 2; k >= 0; k -= 2) series = series * square + (rest * (T)terms[k + 1] + (T)terms[k]);
    const V power = (V)((F(Bits))biased << mantissa);
    return F(choose)(vanishes, (V){0}, (series * square + rest) * power + power);
}

/* NumPy would warn of the flags that unused lanes and discarded branches raise. */
INLINE void F(forget_flags)(void) {
#ifdef __x86_64__
    unsigned status = __builtin_ia32_stmxcsr();
    if (status & 0x1d) __builtin_ia32_ldmxcsr(status & ~0x1du);
#else
    feclearexcept(FE_ALL_EXCEPT);
#endif
}
