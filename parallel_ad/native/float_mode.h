/* A thread's rounding direction, and whether it flushes denormal inputs and results to zero. */
#pragma once
#include <fenv.h>
#include <stdbool.h>
#include <stdint.h>

typedef uint64_t FloatMode;

#if defined(__x86_64__)
/* MXCSR without its six status flags, and above it the x87 control word, for long doubles. */
static inline FloatMode float_mode(void) {
    uint16_t x87;
    __asm__ volatile("fnstcw %0" : "=m"(x87));
    return (FloatMode)x87 << 32 | (__builtin_ia32_stmxcsr() & ~0x3fu);
}

static inline void write_float_mode(FloatMode mode) {
    const uint16_t x87 = (uint16_t)(mode >> 32);
    __asm__ volatile("fldcw %0" : : "m"(x87));
    __builtin_ia32_ldmxcsr((uint32_t)mode);
}
#elif defined(__aarch64__)
static inline FloatMode float_mode(void) {
    FloatMode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void write_float_mode(FloatMode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#else
static inline FloatMode float_mode(void) { return (FloatMode)fegetround(); }
static inline void write_float_mode(FloatMode mode) { fesetround((int)mode); }
#endif

/* Read after every product, so it avoids a call to the C library. */
static inline bool invalid_or_overflowed(void) {
#if defined(__x86_64__)
    return __builtin_ia32_stmxcsr() & 0x9;
#elif defined(__aarch64__)
    uint64_t status;
    __asm__ volatile("mrs %0, fpsr" : "=r"(status) : : "memory");
    return status & 0x5;
#else
    return fetestexcept(FE_INVALID | FE_OVERFLOW);
#endif
}

/* By arithmetic, since `feraiseexcept` may set them where the function above does not look. */
static inline void raise_flags(int flags) {
    volatile double zero = 0, huge = 1e300, tiny = 1e-300, result;
    if (flags & FE_DIVBYZERO) result = huge / zero;
    if (flags & FE_OVERFLOW) result = huge * huge;
    if (flags & FE_UNDERFLOW) result = tiny * tiny;
    if (flags & FE_INVALID) result = zero / zero;
    (void)&result;
}

/* Writing stalls the pipeline, and the mode is nearly always right already. */
static inline void set_float_mode(FloatMode mode) {
    if (float_mode() != mode) write_float_mode(mode);
}
