/* Dropout's masks. The numbers are those of `np.random.default_rng(key).random(n, np.float32)`,
   whose stream NumPy keeps fixed: a PCG64, seeded by a SeedSequence. A test compares the two. */
#include "loops.h"

typedef unsigned __int128 Wide;
typedef struct {
    Wide state, increment;
} Stream;
#define MULTIPLIER ((Wide)0x2360ED051FC65DA4 << 64 | 0x4385DF649FCCF645)

static uint32_t hashed(uint32_t word, uint32_t *salt, uint32_t factor) {
    word ^= *salt;
    word *= *salt *= factor;
    return word ^ word >> 16;
}

static Stream seeded(const char *key, npy_intp step) {
    uint32_t pool[4], salt = 0x43b0d7e5;
    for (int k = 0; k < 4; k++) pool[k] = hashed(*(uint32_t *)(key + k * step), &salt, 0x931e8875);
    for (int from = 0; from < 4; from++)
        for (int to = 0; to < 4; to++) {
            if (to == from) continue;
            pool[to] = 0xca01f9dd * pool[to] - 0x4973f715 * hashed(pool[from], &salt, 0x931e8875);
            pool[to] ^= pool[to] >> 16;
        }
    Wide seeds[2] = {0, 0};
    salt = 0x8b51f9dd;
    for (int k = 0; k < 8; k++)
        seeds[k / 4] |= (Wide)hashed(pool[k % 4], &salt, 0x58f38ded) << 32 * (k % 4 ^ 2);
    const Wide increment = seeds[1] << 1 | 1;
    return (Stream){(increment + seeds[0]) * MULTIPLIER + increment, increment};
}

/* Skips ahead by squaring the step, so that a tile can begin anywhere. */
static void skip(Stream *stream, uint64_t count) {
    for (Wide factor = MULTIPLIER, addend = stream->increment; count; count >>= 1) {
        if (count & 1) stream->state = stream->state * factor + addend;
        addend *= factor + 1, factor *= factor;
    }
}

INLINE uint64_t next(Stream *stream) {
    const Wide state = stream->state = stream->state * MULTIPLIER + stream->increment;
    const uint64_t folded = (uint64_t)(state >> 64) ^ (uint64_t)state;
    const unsigned turn = state >> 122;
    return folded >> turn | folded << (-turn & 63);
}

#define DROPOUT(name, T)                                                                          \
    static LOOP(name) {                                                                           \
        const npy_intp n = sizes[2], step = steps[7];                                             \
        Stream stream = {0};                                                                      \
        uint64_t pair = 0, at = 0;                                                                \
        if (sizes[1] != 4) return report(PyExc_ValueError, "A key has four words.");              \
        for (npy_intp r = 0; r < sizes[0]; r++) {                                                 \
            const double p = *(double *)(args[1] + r * steps[1]);                                 \
            const uint64_t start = *(uint64_t *)(args[2] + r * steps[2]);                         \
            if (!(p >= 0 && p <= 1))                                                              \
                return report(PyExc_ValueError, "dropout: p must be from 0 to 1, not %g.", p);    \
            if (!r || steps[0] || start != at) {                                                  \
                stream = seeded(args[0] + r * steps[0], steps[5]);                                \
                skip(&stream, (at = start) / 2);                                                  \
                if (at & 1) pair = next(&stream);                                                 \
            }                                                                                     \
            const T scales[2] = {0, p < 1 ? 1 / (1 - p) : 0};                                     \
            const float least = (float)p * 0x1p24f;                                               \
            char *to = args[4] + r * steps[4];                                                    \
            for (npy_intp j = 0; j < n; j++, at++) {                                              \
                pair = at & 1 ? pair >> 32 : next(&stream);                                       \
                *(T *)(to + j * step) = scales[(float)(int)((uint32_t)pair >> 8) >= least];       \
            }                                                                                     \
        }                                                                                         \
    }
DROPOUT(dropout_row_f, float)
DROPOUT(dropout_row_d, double)

const Loop dropout_loops[] = {
    BOTH(dropout_row, "(k),(),(),(n)->(n)", 4, "idqff", "idqdd"),
    {NULL},
};
