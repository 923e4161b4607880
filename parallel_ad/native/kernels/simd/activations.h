/* Activations. ops/activations.py says what each computes. To add one, write its `NAME_chunk` and
   add NAME to this list. Its loops follow: here, and after a normalisation in channels.h. */
#define ACTIVATIONS(X) X(silu) X(gelu)

/* Replaces each x by the activation there, or by its `slope`. An activation is a long chain of
   dependent instructions, of which a CPU can overlap only a few. So it takes a chunk of vectors
   through several short loops, whose iterations overlap better. */
typedef void F(Activation)(bool slope, npy_intp count, V *x);

#ifndef CHUNK
#define CHUNK 16
/* Prefetch, since the memory system would be idle while a chunk is computed. */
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
    static const T numbers[] = {
#include "normal_tail.h"
    }, *const fit = numbers + 1;
    EACH_IN_CHUNK(cdf[v] = 1 / (1 + numbers[0] * (V)((MASK)x[v] & ~(MASK)F(splat)(-0.0))))
    EACH_IN_CHUNK(const V t = cdf[v], square = t * t; V series = F(splat)(fit[0]);
                  UNROLLED for (int k = 1; k < 9; k += 2) series = series * square + (t * fit[k] + fit[k + 1]);
                  const V tail = series * (t * bell[v]);
                  cdf[v] = F(choose)(x[v] > 0, 1 - tail, tail))
}

OUTLINED void F(gelu_chunk)(bool slope, npy_intp count, V *x) {
    V bell[CHUNK], cdf[CHUNK];
    F(normal)(count, x, bell, cdf);
    if (slope) EACH_IN_CHUNK(x[v] = cdf[v] + F(weighted)(bell[v] * (T)0.3989422804014327, x[v]))
    else EACH_IN_CHUNK(x[v] = F(weighted)(cdf[v], x[v]))
}

OUTLINED void F(silu_chunk)(bool slope, npy_intp count, V *x) {
    V small[CHUNK];
    EACH_IN_CHUNK(small[v] = F(decayed)(x[v]))
    if (slope)
        EACH_IN_CHUNK(const V large = 1 / (1 + small[v]), top = F(choose)(x[v] > 0, F(splat)(1), small[v]);
                      x[v] = (top + F(weighted)(small[v], x[v]) * large) * large)
    else EACH_IN_CHUNK(x[v] = F(weighted)(F(choose)(x[v] > 0, F(splat)(1), small[v]), x[v]) / (1 + small[v]))
}

/* With a `slope`, the first operand is the gradient. */
INLINE void F(activation_loop)(F(Activation) *activate, const bool slope, char **args,
                               npy_intp length, const npy_intp *steps) {
    const npy_intp grad_step = steps[0], x_step = steps[slope], y_step = steps[slope + 1];
    EACH_CHUNK(length, const char *grad = args[0] + first * grad_step, *x = args[slope] + first * x_step;
               char *y = args[slope + 1] + first * y_step;
               ALONG_ROW(chunk[i / LANES] = GET(x, 1); FETCH_LATER(x + i * SIZE); FETCH_LATER(y + i * SIZE);
                         if (slope) FETCH_LATER(grad + i * SIZE));
               activate(slope, ceiling(n, LANES), chunk);
               ALONG_ROW(PUT(y, slope ? F(weighted)(GET(grad, 1), chunk[i / LANES]) : chunk[i / LANES])))
    F(forget_flags)();
}

/* All activations share these two, so that one more adds little to the time of a build. */
OUTLINED LOOP(F(activation)) { F(activation_loop)(data, false, args, sizes[0], steps); }
OUTLINED LOOP(F(activation_grad)) { F(activation_loop)(data, true, args, sizes[0], steps); }

#define ELEMENTWISE_LOOPS(name)                                                    \
    static LOOP(F(name)) { F(activation)(args, sizes, steps, F(name##_chunk)); }   \
    static LOOP(F(name##_grad)) { F(activation_grad)(args, sizes, steps, F(name##_chunk)); }
ACTIVATIONS(ELEMENTWISE_LOOPS)
