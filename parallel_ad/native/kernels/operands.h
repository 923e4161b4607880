/* How the kernels that work on whole blocks (kernels/blocks.py) receive their operands. */
#pragma once

/* Steps are in bytes, one for each core dimension. */
typedef struct {
    char *data;
    const npy_intp *step;
} Operand;

/* Defines the loop `name`, given each operand's rank. The body that follows sees `size`, the core
   dimensions in the order in which the signature first names them, and the `operand`s. */
#define BLOCK_LOOP(name, ...)                                                  \
    static void F(name##_block)(const npy_intp *size, const Operand *operand); \
    static LOOP(F(name)) {                                                     \
        static const int ranks[] = {__VA_ARGS__};                              \
        enum { COUNT = sizeof ranks / sizeof *ranks };                         \
        for (npy_intp r = 0; r < sizes[0]; r++) {                              \
            Operand operands[COUNT];                                           \
            for (int k = 0, at = COUNT; k < COUNT; at += ranks[k++])           \
                operands[k] = (Operand){args[k] + r * steps[k], steps + at};   \
            F(name##_block)(sizes + 1, operands);                              \
        }                                                                      \
        F(forget_flags)();                                                     \
    }                                                                          \
    static void F(name##_block)(const npy_intp *size, const Operand *operand)

/* The same, for a body that does only its `piece` of the work. `pieces`, which sees `size`, is their count. */
typedef struct {
    const npy_intp *size;
    const Operand *operand;
} BlockCall;
#define SHARED_BLOCK_LOOP(name, pieces, ...)                                                    \
    static void F(name##_piece)(const npy_intp *size, const Operand *operand, Piece piece);     \
    static void F(name##_of)(void *call, Piece piece) {                                         \
        F(name##_piece)(((BlockCall *)call)->size, ((BlockCall *)call)->operand, piece);        \
    }                                                                                           \
    BLOCK_LOOP(name, __VA_ARGS__) { share_pieces(pieces, F(name##_of), &(BlockCall){size, operand}); } \
    static void F(name##_piece)(const npy_intp *size, const Operand *operand, Piece piece)

/* For work of that length, but no more than `most`. */
INLINE int pieces_up_to(double nanoseconds, npy_intp most) {
    const int pieces = pieces_for(nanoseconds);
    return (int)MIN(pieces, most);
}

/* A piece's share of `count` units of each sample, as runs within one sample. */
#define EACH_RUN(piece, samples, count, b, first, stop)                                                         \
    for (Range own = range_of(piece, (samples) * (count), 1); own.start < own.stop; own.start += (count) - own.start % (count)) \
        for (npy_intp b = own.start / (count), first = own.start % (count), stop = MIN(own.stop - b * (count), count); \
             stop; stop = 0)

#define UNROLLED _Pragma("GCC unroll 16")
#define OUTLINED static __attribute__((noinline))

INLINE bool require(bool condition, const char *what) {
    if (!condition) report(PyExc_ValueError, "the kernel needs %s", what);
    return condition;
}

/* Copies `count` settings, all small enough that no index made of them overflows. */
static bool read_settings(Operand from, npy_intp given, int count, double *settings) {
    bool valid = given == count;
    for (int k = 0; valid && k < count; k++) {
        settings[k] = *(double *)(from.data + k * from.step[0]);
        valid = settings[k] > -0x1p31 && settings[k] < 0x1p31;
    }
    return require(valid, "all of its settings, each below 2**31");
}

/* Rounds up, for a positive divisor. */
INLINE npy_intp ceiling(npy_intp a, npy_intp b) { return a > 0 ? (a + b - 1) / b : a / b; }
INLINE npy_intp clamped(npy_intp x, npy_intp high) { return x < 0 ? 0 : MIN(x, high); }

/* The length of the fewest equal pieces of at most `limit` that cover `length`. */
INLINE npy_intp piece_of(npy_intp length, npy_intp limit) {
    return length <= limit ? length + !length : ceiling(length, ceiling(length, limit));
}
