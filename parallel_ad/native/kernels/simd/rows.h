/* Kernels along one axis. kernels/rows.py says what each computes. */

/* Runs the statements for each vector of a row of `n`, with GET and PUT for that part of a row. */
#define ALONG_ROW(...)                                                                   \
    do {                                                                                 \
        npy_intp i = 0;                                                                  \
        for (const npy_intp left = LANES; i + LANES <= n; i += LANES) { __VA_ARGS__; }   \
        if (i < n) { const npy_intp left = n - i; __VA_ARGS__; }                         \
    } while (0)
#define GET(row, fill) F(load)(row + i * row##_step, row##_step, left, fill)
#define PUT(row, v) F(store)(row + i * row##_step, row##_step, left, v)
/* Names operand k of `operands` in row r; it is the `core`-th of those that have the axis. */
#define ROW(name, k, operands, core) \
    char *name = args[k] + r * steps[k]; \
    npy_intp name##_step = steps[operands + core]
/* Gathering a strided row is slow, so do it once, into the output. */
#define GATHER(row, into)                                   \
    if (row##_step != SIZE && into##_step == SIZE) {        \
        for (npy_intp i = 0; i < n; i++) ((T *)into)[i] = *(T *)(row + i * row##_step); \
        row = into, row##_step = SIZE;                      \
    }

/* Long reductions are pairwise. The results of blocks of BLOCK terms are carried as the digits of
   a binary counter are: after `blocks` of them, level k holds 2^k if that bit is set. */
#define BLOCK 16
#define LEVELS 48

INLINE void F(carry)(V *levels, npy_intp apart, npy_intp blocks, V part, V (*combine)(V, V)) {
    for (; blocks & 1; blocks >>= 1, levels += apart) part = combine(*levels, part);
    *levels = part;
}

INLINE V F(settle)(const V *levels, npy_intp apart, npy_intp blocks, V part, V (*combine)(V, V)) {
    for (; blocks; blocks >>= 1, levels += apart)
        if (blocks & 1) part = combine(*levels, part);
    return part;
}

/* ALONG_ROW for statements that combine terms into `parts`. The results are then in `totals`. */
#define REDUCE_ROW(count, identity, combine, ...)                                               \
    T totals[count];                                                                            \
    do {                                                                                        \
        V parts[count], levels[count][LEVELS];                                                  \
        npy_intp i = 0, blocks = 0;                                                             \
        for (;; blocks++) {                                                                     \
            const npy_intp stop = MIN(n, i + BLOCK * LANES), left = LANES;                      \
            EACH_PART(count) parts[p] = F(splat)(identity);                                     \
            for (; i + LANES <= stop; i += LANES) { __VA_ARGS__; }                              \
            if (stop == n) break;                                                               \
            EACH_PART(count) F(carry)(levels[p], 1, blocks, parts[p], combine);                 \
        }                                                                                       \
        if (i < n) { const npy_intp left = n - i; __VA_ARGS__; }                                \
        EACH_PART(count)                                                                        \
            totals[p] = F(fold)(F(settle)(levels[p], 1, blocks, parts[p], combine), combine);   \
    } while (0)
#define EACH_PART(count) _Pragma("GCC unroll 4") for (int p = 0; p < count; p++)
#define SUM_ROW(count, ...) REDUCE_ROW(count, 0, F(plus), __VA_ARGS__)

INLINE T F(reduce_row)(const char *x, npy_intp x_step, npy_intp n, T identity, V (*combine)(V, V)) {
    REDUCE_ROW(1, identity, combine, parts[0] = combine(parts[0], GET(x, identity)));
    return totals[0];
}

/* When the results lie side by side in the input, add whole rows to them, in memory order. */
INLINE void F(reduce_columns)(char **args, const npy_intp *sizes, const npy_intp *steps, T identity,
                              V (*combine)(V, V)) {
    enum { WIDTH = 32 };
    const npy_intp length = sizes[1], stride = steps[2], x_step = SIZE, y_step = steps[1];
    V levels[(64 - __builtin_clzll(length / BLOCK + 1)) * WIDTH];
    for (npy_intp first = 0; first < sizes[0]; first += WIDTH * LANES) {
        const npy_intp n = MIN(sizes[0] - first, WIDTH * LANES);
        char *y = args[1] + first * y_step;
        for (npy_intp blocks = 0, rest = length; !blocks || rest > 0; blocks++, rest -= BLOCK) {
            const char *block = args[0] + first * SIZE + blocks * BLOCK * stride;
            const npy_intp rows = MIN(BLOCK, rest);
            ALONG_ROW(V part = F(splat)(identity); const char *x = block;
                      for (npy_intp k = 0; k < rows; k++, x += stride) part = combine(part, GET(x, identity));
                      if (rest > BLOCK) F(carry)(levels + i / LANES, WIDTH, blocks, part, combine);
                      else PUT(y, F(settle)(levels + i / LANES, WIDTH, blocks, part, combine)));
        }
    }
}

INLINE void F(reduce)(char **args, const npy_intp *sizes, const npy_intp *steps, T identity,
                      V (*combine)(V, V)) {
    if (steps[0] == SIZE && sizes[0] > 1 && steps[2] != SIZE)
        F(reduce_columns)(args, sizes, steps, identity, combine);
    else
        for (npy_intp r = 0; r < sizes[0]; r++)
            *(T *)(args[1] + r * steps[1]) =
                F(reduce_row)(args[0] + r * steps[0], steps[2], sizes[1], identity, combine);
}

static LOOP(F(row_sum)) { F(reduce)(args, sizes, steps, 0, F(plus)); }
static LOOP(F(row_max)) { F(reduce)(args, sizes, steps, -INFINITY, F(larger)); F(forget_flags)(); }
static LOOP(F(row_min)) { F(reduce)(args, sizes, steps, INFINITY, F(smaller)); F(forget_flags)(); }

/* What to subtract from a row so that no exponential overflows. A NaN shows in the sum later. */
INLINE T F(shift_of)(const char *x, npy_intp x_step, npy_intp n) {
    V largest = F(splat)(-INFINITY);
    ALONG_ROW(largest = F(above)(GET(x, -INFINITY), largest));
    T shift = F(fold)(largest, F(larger));
    return shift == -INFINITY ? 0 : shift;
}

static LOOP(F(softmax)) {
    for (npy_intp r = 0, n = sizes[1]; r < sizes[0]; r++) {
        ROW(x, 0, 2, 0); ROW(y, 1, 2, 1);
        GATHER(x, y);
        T shift = F(shift_of)(x, x_step, n);
        SUM_ROW(1, V e = F(exp_of_negative)(GET(x, -INFINITY) - shift); parts[0] += e; PUT(y, e));
        T scale = totals[0] == 0 ? 0 : 1 / totals[0];
        ALONG_ROW(PUT(y, GET(y, 0) * scale));
    }
    F(forget_flags)();
}

/* The log of the sum of a row's exponentials. The largest, which are 1, are counted apart, so
   as not to swallow the others. */
INLINE T F(log_total)(const char *x, npy_intp x_step, npy_intp n, T shift) {
    SUM_ROW(2, V below = GET(x, -INFINITY) - shift; MASK largest = below == 0;
            parts[0] += F(choose)(largest, (V){0}, F(exp_of_negative)(below));
            parts[1] += F(choose)(largest, F(splat)(1), (V){0}));
    const double others = totals[0] + (totals[1] ? totals[1] - 1 : 0);
    return others < 1 ? log1p(others) : log(1 + others);
}

static LOOP(F(log_softmax)) {
    for (npy_intp r = 0, n = sizes[1]; r < sizes[0]; r++) {
        ROW(x, 0, 2, 0); ROW(y, 1, 2, 1);
        GATHER(x, y);
        T shift = F(shift_of)(x, x_step, n);
        T log_total = F(log_total)(x, x_step, n, shift);
        ALONG_ROW(PUT(y, GET(x, 0) - shift - log_total));
    }
    F(forget_flags)();
}

/* The row's gradient less that of a probability near 1, which then has nothing to cancel with. */
static void F(careful_softmax_grad)(const char *grad, npy_intp grad_step, const char *y,
                                    npy_intp y_step, char *out, npy_intp out_step, npy_intp n) {
    V pivots = {0};
    ALONG_ROW(pivots += F(choose)(GET(y, 0) > (T)0.75, GET(grad, 0), (V){0}));
    const T pivot = F(total)(pivots);
    SUM_ROW(1, parts[0] += F(mutual)(GET(grad, 0) - pivot, GET(y, 0)));
    ALONG_ROW(PUT(out, F(mutual)(GET(y, 0), GET(grad, 0) - pivot - totals[0])));
}

static LOOP(F(softmax_grad)) {
    for (npy_intp r = 0, n = sizes[1]; r < sizes[0]; r++) {
        ROW(grad, 0, 3, 0); ROW(y, 1, 3, 1); ROW(out, 2, 3, 2);
        GATHER(grad, out);
        MASK confident = {0};
        SUM_ROW(1, V p = GET(y, 0); parts[0] += GET(grad, 0) * p; confident |= p > (T)0.75);
        if (F(any)(confident) || !isfinite(totals[0]))
            F(careful_softmax_grad)(grad, grad_step, y, y_step, out, out_step, n);
        else ALONG_ROW(PUT(out, GET(y, 0) * (GET(grad, 0) - totals[0])));
    }
    F(forget_flags)();
}

static LOOP(F(log_softmax_grad)) {
    for (npy_intp r = 0, n = sizes[1]; r < sizes[0]; r++) {
        ROW(grad, 0, 3, 0); ROW(y, 1, 3, 1); ROW(out, 2, 3, 2);
        GATHER(grad, out);
        /* At most one probability is above exp(-0.25). It gets the form that does not cancel. */
        SUM_ROW(3, V g = GET(grad, 0), log_p = GET(y, -1); MASK confident = log_p > (T)-0.25;
                parts[0] += F(choose)(confident, (V){0}, g);
                parts[1] += F(choose)(confident, g, (V){0});
                parts[2] += F(choose)(confident, log_p, (V){0}));
        const T others = totals[0], own = totals[1], lack = totals[2] ? -expm1(totals[2]) : 0;
        const V total = F(splat)(others + own), at_peak = F(splat)(own * lack - others * (1 - lack));
        ALONG_ROW(V log_p = GET(y, -1);
                  PUT(out, F(choose)(log_p > (T)-0.25, at_peak,
                                     GET(grad, 0) - F(weighted)(total, F(exp_of_negative)(log_p)))));
    }
    F(forget_flags)();
}

INLINE T F(mean_of)(const char *x, npy_intp x_step, npy_intp n) {
    return F(reduce_row)(x, x_step, n, 0, F(plus)) / n;
}

INLINE void F(normalize_row)(const char *x, npy_intp x_step, char *y, npy_intp y_step, npy_intp n, T eps) {
    GATHER(x, y);
    const T mean = F(mean_of)(x, x_step, n);
    SUM_ROW(1, V centred = GET(x, mean) - mean; parts[0] += centred * centred);
    const T scale = 1 / sqrt(totals[0] / n + eps);
    ALONG_ROW(PUT(y, (GET(x, mean) - mean) * scale));
}

static LOOP(F(normalize)) {
    for (npy_intp r = 0, n = sizes[1]; n && r < sizes[0]; r++) {
        ROW(x, 0, 3, 0); ROW(y, 2, 3, 1);
        F(normalize_row)(x, x_step, y, y_step, n, *(T *)(args[1] + r * steps[1]));
    }
}

INLINE bool F(all_zero)(const char *x, npy_intp x_step, npy_intp n) {
    MASK nonzero = {0};
    ALONG_ROW(nonzero |= GET(x, 0) != 0);
    return !F(any)(nonzero);
}

/* `out` may be `grad`. */
INLINE void F(normalize_grad_row)(const char *grad, npy_intp grad_step, const char *x, npy_intp x_step,
                                  char *out, npy_intp out_step, npy_intp n, T eps) {
    GATHER(grad, out);
    const T mean = F(mean_of)(x, x_step, n);
    SUM_ROW(3, V centred = GET(x, mean) - mean, g = GET(grad, 0);
            parts[0] += centred * centred; parts[1] += g; parts[2] += g * centred);
    const T variance = totals[0] / n + eps, scale = 1 / sqrt(variance);
    const T grad_mean = totals[1] / n, along = totals[2] / n / variance;
    if (!isfinite(along) && F(all_zero)(grad, grad_step, n)) ALONG_ROW(PUT(out, (V){0}));
    else ALONG_ROW(PUT(out, (GET(grad, 0) - grad_mean - (GET(x, mean) - mean) * along) * scale));
}

static LOOP(F(normalize_grad)) {
    for (npy_intp r = 0, n = sizes[1]; n && r < sizes[0]; r++) {
        ROW(grad, 0, 4, 0); ROW(x, 1, 4, 1); ROW(out, 3, 4, 2);
        F(normalize_grad_row)(grad, grad_step, x, x_step, out, out_step, n, *(T *)(args[2] + r * steps[2]));
    }
    F(forget_flags)();
}
