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

/* Partial results of 64 terms, then of 64 of those, keep the rounding error of long sums low. */
INLINE T F(reduce_row)(const char *x, npy_intp x_step, npy_intp length, T identity, V (*combine)(V, V)) {
    V result = F(splat)(identity), middle = result;
    for (npy_intp block = 1; length > 0; block++, length -= 64 * LANES, x += 64 * LANES * x_step) {
        V part = F(splat)(identity);
        npy_intp n = MIN(length, 64 * LANES);
        ALONG_ROW(part = combine(part, GET(x, identity)));
        middle = combine(middle, part);
        if (block % 64 == 0) result = combine(result, middle), middle = F(splat)(identity);
    }
    return F(fold)(combine(result, middle), combine);
}

/* When the results lie side by side in the input, add whole rows to them, in memory order. */
INLINE void F(reduce_columns)(char **args, const npy_intp *sizes, const npy_intp *steps, T identity,
                              V (*combine)(V, V)) {
    enum { WIDTH = 32, BLOCK = 16 };
    const npy_intp length = sizes[1], stride = steps[2], x_step = SIZE, y_step = steps[1];
    for (npy_intp first = 0; first < sizes[0]; first += WIDTH * LANES) {
        const npy_intp n = MIN(sizes[0] - first, WIDTH * LANES);
        V result[WIDTH], middle[WIDTH];
        ALONG_ROW((void)left; result[i / LANES] = middle[i / LANES] = F(splat)(identity));
        for (npy_intp start = 0; start < length; start += BLOCK) {
            const char *block = args[0] + first * SIZE + start * stride;
            const npy_intp rows = MIN(BLOCK, length - start);
            const bool spill = (start + BLOCK) % (256 * BLOCK) == 0;
            ALONG_ROW(V part = F(splat)(identity); const char *x = block;
                      for (npy_intp k = 0; k < rows; k++, x += stride) part = combine(part, GET(x, identity));
                      part = combine(part, middle[i / LANES]);
                      if (spill) result[i / LANES] = combine(result[i / LANES], part);
                      middle[i / LANES] = spill ? F(splat)(identity) : part);
        }
        char *y = args[1] + first * y_step;
        ALONG_ROW(PUT(y, combine(result[i / LANES], middle[i / LANES])));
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
    ALONG_ROW(V v = GET(x, -INFINITY); largest = F(choose)(v > largest, v, largest));
    T shift = F(fold)(largest, F(larger));
    return shift == -INFINITY ? 0 : shift;
}

static LOOP(F(softmax)) {
    for (npy_intp r = 0, n = sizes[1]; r < sizes[0]; r++) {
        ROW(x, 0, 2, 0); ROW(y, 1, 2, 1);
        GATHER(x, y);
        T shift = F(shift_of)(x, x_step, n);
        V sum = {0};
        ALONG_ROW(V e = F(exp_of_negative)(GET(x, -INFINITY) - shift); sum += e; PUT(y, e));
        T total = F(total)(sum), scale = total == 0 ? 0 : 1 / total;
        ALONG_ROW(PUT(y, GET(y, 0) * scale));
    }
    F(forget_flags)();
}

static LOOP(F(log_softmax)) {
    for (npy_intp r = 0, n = sizes[1]; r < sizes[0]; r++) {
        ROW(x, 0, 2, 0); ROW(y, 1, 2, 1);
        GATHER(x, y);
        T shift = F(shift_of)(x, x_step, n);
        V sum = {0};
        ALONG_ROW(sum += F(exp_of_negative)(GET(x, -INFINITY) - shift));
        T total = F(total)(sum), log_total = total == 0 ? 0 : log(total);
        ALONG_ROW(PUT(y, GET(x, 0) - shift - log_total));
    }
    F(forget_flags)();
}

static LOOP(F(softmax_grad)) {
    for (npy_intp r = 0, n = sizes[1]; r < sizes[0]; r++) {
        ROW(grad, 0, 3, 0); ROW(y, 1, 3, 1); ROW(out, 2, 3, 2);
        GATHER(grad, out);
        V sum = {0};
        ALONG_ROW(sum += GET(grad, 0) * GET(y, 0));
        T along = F(total)(sum);
        ALONG_ROW(PUT(out, GET(y, 0) * (GET(grad, 0) - along)));
    }
}

INLINE T F(mean_of)(const char *x, npy_intp x_step, npy_intp n) {
    return F(reduce_row)(x, x_step, n, 0, F(plus)) / n;
}

static LOOP(F(normalize)) {
    for (npy_intp r = 0, n = sizes[1]; n && r < sizes[0]; r++) {
        ROW(x, 0, 3, 0); ROW(y, 2, 3, 1);
        GATHER(x, y);
        T mean = F(mean_of)(x, x_step, n), eps = *(T *)(args[1] + r * steps[1]);
        V squares = {0};
        ALONG_ROW(V centred = GET(x, mean) - mean; squares += centred * centred);
        T scale = 1 / sqrt(F(total)(squares) / n + eps);
        ALONG_ROW(PUT(y, (GET(x, mean) - mean) * scale));
    }
}

static LOOP(F(normalize_grad)) {
    for (npy_intp r = 0, n = sizes[1]; n && r < sizes[0]; r++) {
        ROW(grad, 0, 4, 0); ROW(x, 1, 4, 1); ROW(out, 3, 4, 2);
        GATHER(grad, out);
        T mean = F(mean_of)(x, x_step, n), eps = *(T *)(args[2] + r * steps[2]);
        V squares = {0}, grads = {0}, products = {0};
        ALONG_ROW(V centred = GET(x, mean) - mean, g = GET(grad, 0);
                  squares += centred * centred; grads += g; products += g * centred);
        T variance = F(total)(squares) / n + eps, scale = 1 / sqrt(variance);
        T grad_mean = F(total)(grads) / n, along = F(total)(products) / n / variance;
        ALONG_ROW(PUT(out, (GET(grad, 0) - grad_mean - (GET(x, mean) - mean) * along) * scale));
    }
}
