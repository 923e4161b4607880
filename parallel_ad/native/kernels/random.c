/* Threefry-2x32, as kernels/random.py defines it. */
#include "loops.h"

/* Each round is taken for so many counters at once, which the compiler makes into vectors. */
enum { LANES = 16 };

#define ROUND(turn) a += b, b = (b << turn | b >> (32 - turn)) ^ a
#define ODD_ROUNDS ROUND(13), ROUND(15), ROUND(26), ROUND(6)
#define EVEN_ROUNDS ROUND(17), ROUND(29), ROUND(16), ROUND(24)

INLINE uint64_t threefry(uint64_t key, uint64_t counter) {
    const uint32_t k0 = key >> 32, k1 = key, k2 = k0 ^ k1 ^ 0x1BD11BDA;
    uint32_t a = (uint32_t)(counter >> 32) + k0, b = (uint32_t)counter + k1;
    ODD_ROUNDS, a += k1, b += k2 + 1;
    EVEN_ROUNDS, a += k2, b += k0 + 2;
    ODD_ROUNDS, a += k0, b += k1 + 3;
    EVEN_ROUNDS, a += k1, b += k2 + 4;
    ODD_ROUNDS, a += k2, b += k0 + 5;
    return (uint64_t)a << 32 | b;
}

INLINE void draw(char **args, npy_intp count, const npy_intp *steps, bool as_fractions) {
    for (npy_intp first = 0; first < count; first += LANES) {
        const int n = MIN(LANES, count - first);
        uint64_t keys[LANES], words[LANES];
        for (int k = 0; k < n; k++) {
            keys[k] = *(uint64_t *)(args[0] + (first + k) * steps[0]);
            words[k] = *(uint64_t *)(args[1] + (first + k) * steps[1]);
        }
        for (int k = 0; k < n; k++) words[k] = threefry(keys[k], words[k]);
        for (int k = 0; k < n; k++) {
            char *to = args[2] + (first + k) * steps[2];
            if (as_fractions) *(double *)to = (int64_t)(words[k] >> 12) * 0x1p-52;
            else *(uint64_t *)to = words[k];
        }
    }
}

static LOOP(random_bits) { draw(args, sizes[0], steps, false); }
static LOOP(random_fraction) { draw(args, sizes[0], steps, true); }

const Loop random_loops[] = {
    {"random_bits", NULL, 2, "qqq", random_bits},
    {"random_fraction", NULL, 2, "qqd", random_fraction},
    {NULL},
};
