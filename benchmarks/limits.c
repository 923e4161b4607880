/* Workloads of programs.py and simulations.py as plain loops, with gradients derived by hand. They
   show how much is left to gain on one core. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct {
    double prey, predators;
} Pair;

static Pair slope(const double *r, Pair y) {
    const double meetings = y.prey * y.predators;
    return (Pair){r[0] * y.prey - r[1] * meetings, r[2] * meetings - r[3] * y.predators};
}

static Pair moved(Pair y, double by, Pair k) {
    return (Pair){y.prey + by * k.prey, y.predators + by * k.predators};
}

/* From the gradient in the slope at y, to that in y. It adds to the gradient in the rates. */
static Pair pulled(const double *r, Pair y, Pair g, double *in_rates) {
    const double meetings = y.prey * y.predators, in_meetings = r[2] * g.predators - r[1] * g.prey;
    in_rates[0] += g.prey * y.prey, in_rates[1] -= g.prey * meetings;
    in_rates[2] += g.predators * meetings, in_rates[3] -= g.predators * y.predators;
    return (Pair){r[0] * g.prey + in_meetings * y.predators, in_meetings * y.prey - r[3] * g.predators};
}

/* `p` and `grad` hold four rates, and then the start. */
void long_ode(const double *restrict p, const Pair *observed, long steps, double *restrict grad) {
    const double h = 0.002;
    Pair(*stages)[4] = malloc((steps + 1) * sizeof *stages), y = {p[4], p[5]}, g = {0, 0};
    for (long t = 0; t < steps; t++) {
        Pair *at = stages[t];
        const Pair k1 = slope(p, at[0] = y), k2 = slope(p, at[1] = moved(y, h / 2, k1));
        const Pair k3 = slope(p, at[2] = moved(y, h / 2, k2)), k4 = slope(p, at[3] = moved(y, h, k3));
        stages[t + 1][0] = y = moved(y, h / 6, moved(moved(k1, 1, k4), 2, moved(k2, 1, k3)));
    }
    for (long t = steps - 1; t >= 0; t--) {
        const Pair *at = stages[t];
        g = moved(g, 1.0 / steps, moved(stages[t + 1][0], -1, observed[t]));
        const Pair sixth = moved((Pair){0, 0}, h / 6, g), third = moved(sixth, 1, sixth);
        const Pair g4 = pulled(p, at[3], sixth, grad), g3 = pulled(p, at[2], moved(third, h, g4), grad);
        const Pair g2 = pulled(p, at[1], moved(third, h / 2, g3), grad);
        const Pair g1 = pulled(p, at[0], moved(sixth, h / 2, g2), grad);
        g = moved(moved(g, 1, g1), 1, moved(g2, 1, moved(g3, 1, g4)));
    }
    grad[4] = g.prey, grad[5] = g.predators;
    free(stages);
}

/* `p` and `grad` hold the spot, the rate, the volatility and the years. */
void greeks(const double *restrict p, const double *noise, long paths, double *restrict grad) {
    const double spot = p[0], rate = p[1], vol = p[2], years = p[3], root = sqrt(years);
    const double drift = (rate - vol * vol / 2) * years, scale = exp(-rate * years) / paths;
    double payoffs = 0, in_log = 0, in_spread = 0;
    for (long k = 0; k < paths; k++) {
        const double end = spot * exp(drift + vol * root * noise[k]), gain = fmax(end - 105, 0);
        const double alive = 1 / (1 + exp((end - 160) / 2));
        const double pull = end * alive * ((end > 105 ? 1.0 : 0.0) - gain * (1 - alive) / 2);
        payoffs += gain * alive, in_log += pull, in_spread += pull * noise[k];
    }
    grad[0] = scale * in_log / spot;
    grad[1] = scale * years * (in_log - payoffs);
    grad[2] = scale * (in_spread * root - in_log * vol * years);
    grad[3] = scale * (in_log * drift / years + in_spread * vol / (2 * root) - rate * payoffs);
}

void sweep(double *restrict u, const double *f, long n) {
    for (long i = 1; i < n - 1; i++) u[i] = (u[i - 1] + u[i + 1] + f[i]) / 2;
}

/* From -1 to 1, by the top bits of a linear congruential generator: about the cheapest there is. */
static double signed_fraction(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (double)(*state >> 11) * 0x1p-52 - 1;
}

/* The mean square distance. Normal numbers come in pairs from the polar method, as in Numba. */
double langevin(long steps) {
    uint64_t state = 1;
    double x = 0, y = 0, total = 0;
    for (long k = 0; k < steps; k++) {
        double a, b, square;
        do {
            a = signed_fraction(&state), b = signed_fraction(&state), square = a * a + b * b;
        } while (square >= 1 || square == 0);
        const double scale = 0.1 * sqrt(-2 * log(square) / square);
        total += x * x + y * y;
        x += scale * a - 0.01 * (x * x * x - x), y += scale * b - 0.01 * (y * y * y - y);
    }
    return total / steps;
}
