/* SiLU and GELU. kernels/elementwise.py says what each computes.

   Each is a long chain of dependent instructions, of which a CPU can overlap only a few. So they
   take a chunk of vectors through several short loops, whose turns overlap better. */

#ifndef CHUNK
#define CHUNK 16
/* As Activation in kernels/channels.py. */
enum { RECTIFIER, SILU, GELU };
/* While a chunk is worked on, nothing else would ask for memory. */
#define FETCH_LATER(address) __builtin_prefetch((address) + 3 * CHUNK * VECTOR_BYTES)
#define EACH_IN_CHUNK(...) for (npy_intp v = 0; v < count; v++) { __VA_ARGS__; }
/* Runs the statements for each chunk of `length` elements. It has `n`, from the element `first`. */
#define EACH_CHUNK(length, ...)                                                         \
    for (npy_intp first = 0, n; (n = MIN((length) - first, CHUNK * LANES)) > 0; first += n) { \
        V chunk[CHUNK];                                                                 \
        __VA_ARGS__;                                                                    \
    }
#endif

/* Gives `bell` exp(-x^2 / 2), and `cdf` the normal distribution function. */
INLINE void F(normal)(npy_intp count, const V *x, V *bell, V *cdf) {
    EACH_IN_CHUNK(bell[v] = F(exp_of_negative)((T)-0.5 * x[v] * x[v]))
    if (SIZE == 8) {
        EACH_IN_CHUNK(for (int lane = 0; lane < LANES; lane++)
                          cdf[v][lane] = 0.5 * erfc(x[v][lane] * -0.7071067811865476))
        return;
    }
    /* A least-squares fit of tail(x) * exp(x^2 / 2) / t, with t = 1 / (1 + 0.28 |x|). */
    static const T fit[] = {0.0233482661, -0.0860348855, 0.0752066711, 0.0147489794, 0.0573815608,
                            0.0903652038, 0.101356843,   0.111936829,  0.111690562};
    EACH_IN_CHUNK(cdf[v] = 1 / (1 + (T)0.28 * (V)((MASK)x[v] & ~(MASK)F(splat)(-0.0))))
    EACH_IN_CHUNK(const V t = cdf[v], square = t * t; V series = F(splat)(fit[0]);
                  UNROLLED for (int k = 1; k < 9; k += 2) series = series * square + (t * fit[k] + fit[k + 1]);
                  const V tail = series * (t * bell[v]);
                  cdf[v] = F(choose)(x[v] > 0, 1 - tail, tail))
}

/* Replaces each x by the activation there, or by its `slope`. */
OUTLINED void F(activate)(int kind, bool slope, npy_intp count, V *x) {
    V small[CHUNK], share[CHUNK];
    if (kind == GELU) F(normal)(count, x, small, share);
    else EACH_IN_CHUNK(small[v] = F(decayed)(x[v]))
    if (kind == GELU && slope)
        EACH_IN_CHUNK(x[v] = share[v] + F(weighted)(small[v] * (T)0.3989422804014327, x[v]))
    else if (kind == GELU) EACH_IN_CHUNK(x[v] = F(weighted)(share[v], x[v]))
    else if (slope)
        EACH_IN_CHUNK(const V large = 1 / (1 + small[v]), top = F(choose)(x[v] > 0, F(splat)(1), small[v]);
                      x[v] = (top + F(weighted)(small[v], x[v]) * large) * large)
    else EACH_IN_CHUNK(x[v] = F(weighted)(F(choose)(x[v] > 0, F(splat)(1), small[v]), x[v]) / (1 + small[v]))
}

/* With a `slope`, the first operand is the gradient. */
INLINE void F(activation_loop)(int kind, const bool slope, char **args, npy_intp length,
                               const npy_intp *steps) {
    const npy_intp grad_step = steps[0], x_step = steps[slope], y_step = steps[slope + 1];
    EACH_CHUNK(length, const char *grad = args[0] + first * grad_step, *x = args[slope] + first * x_step;
               char *y = args[slope + 1] + first * y_step;
               ALONG_ROW(chunk[i / LANES] = GET(x, 1); FETCH_LATER(x + i * SIZE); FETCH_LATER(y + i * SIZE);
                         if (slope) FETCH_LATER(grad + i * SIZE));
               F(activate)(kind, slope, ceiling(n, LANES), chunk);
               ALONG_ROW(PUT(y, slope ? F(weighted)(GET(grad, 1), chunk[i / LANES]) : chunk[i / LANES])))
    F(forget_flags)();
}

static LOOP(F(silu)) { F(activation_loop)(SILU, false, args, sizes[0], steps); }
static LOOP(F(silu_grad)) { F(activation_loop)(SILU, true, args, sizes[0], steps); }
static LOOP(F(gelu)) { F(activation_loop)(GELU, false, args, sizes[0], steps); }
static LOOP(F(gelu_grad)) { F(activation_loop)(GELU, true, args, sizes[0], steps); }
