/* Kernels without SIMD: rarer dtypes, and conversions. */
#include "../extension.h"

#include <complex.h>

#define AT(type, k) (*(type *)(args[k] + i * steps[k]))

#define CHAIN(name, type)                                                   \
    static LOOP(name) {                                                     \
        for (npy_intp i = 0; i < sizes[0]; i++)                             \
            AT(type, 2) = AT(type, 0) == 0 ? 0 : AT(type, 0) * AT(type, 1); \
    }
CHAIN(chain_g, npy_longdouble)
CHAIN(chain_F, float complex)
CHAIN(chain_D, double complex)
#if NPY_SIZEOF_LONGDOUBLE == NPY_SIZEOF_DOUBLE /* As on Windows, whatever this compiler's is. */
CHAIN(chain_G, double complex)
#else
CHAIN(chain_G, long double complex)
#endif

#define COMPLEX_CHAINS(letter, type)                                                              \
    static LOOP(mutual_chain_##letter) {                                                          \
        for (npy_intp i = 0; i < sizes[0]; i++)                                                   \
            AT(type, 2) = AT(type, 0) == 0 || AT(type, 1) == 0 ? 0 : AT(type, 0) * AT(type, 1);   \
    }                                                                                             \
    static LOOP(chain_divide_##letter) {                                                          \
        for (npy_intp i = 0; i < sizes[0]; i++)                                                   \
            AT(type, 2) = AT(type, 0) == 0 ? 0 : AT(type, 0) / AT(type, 1);                       \
    }
COMPLEX_CHAINS(F, float complex)
COMPLEX_CHAINS(D, double complex)

/* `read` is applied to each element. */
#define CONVERT_WITH(read, name, source, target)                                    \
    static LOOP(name) {                                                             \
        const npy_intp n = sizes[0];                                                \
        if (steps[0] == sizeof(source) && steps[1] == sizeof(target)) {             \
            const source *from = (const source *)args[0];                           \
            target *to = (target *)args[1];                                         \
            for (npy_intp i = 0; i < n; i++) to[i] = (target)read from[i];          \
        } else                                                                      \
            for (npy_intp i = 0; i < n; i++) AT(target, 1) = (target)read AT(source, 0); \
    }
#define CONVERT(name, source, target) CONVERT_WITH(, name, source, target)
CONVERT(float_to_double, float, double)
CONVERT(double_to_float, double, float)
/* Any nonzero byte is true. */
CONVERT_WITH(!!, bool_to_float, npy_bool, float)
CONVERT_WITH(!!, bool_to_double, npy_bool, double)
CONVERT(long_to_float, int64_t, float)
CONVERT(long_to_double, int64_t, double)
CONVERT(int_to_long, int, int64_t)
CONVERT(long_to_int, int64_t, int)
CONVERT(int_to_float, int, float)
CONVERT(int_to_double, int, double)
CONVERT(float_to_long, float, int64_t)
CONVERT(double_to_long, double, int64_t)
CONVERT_WITH(!!, bool_to_long, npy_bool, int64_t)
CONVERT(copy_bool, npy_bool, npy_bool)
CONVERT(copy_int, int, int)
CONVERT(copy_long, int64_t, int64_t)
CONVERT(float_to_complex, float, float complex)
CONVERT(double_to_complex, double, double complex)
CONVERT(float_to_wide_complex, float, double complex)
CONVERT(long_to_complex, int64_t, double complex)
CONVERT_WITH(!!, bool_to_complex, npy_bool, float complex)
CONVERT_WITH(!!, bool_to_wide_complex, npy_bool, double complex)
CONVERT(double_to_narrow_complex, double, float complex)
CONVERT(widen_complex, float complex, double complex)
CONVERT(narrow_complex, double complex, float complex)
CONVERT(byte_to_float, npy_ubyte, float)
CONVERT(byte_to_double, npy_ubyte, double)
CONVERT(byte_to_long, npy_ubyte, int64_t)
CONVERT(copy_F, float complex, float complex)
CONVERT(copy_D, double complex, double complex)

#define SELECT(name, type)                                                                  \
    static LOOP(name) {                                                                     \
        for (npy_intp i = 0; i < sizes[0]; i++)                                             \
            AT(type, 3) = AT(npy_bool, 0) ? AT(type, 1) : AT(type, 2);                      \
    }
SELECT(select_bool, npy_bool)
SELECT(select_int, int)
SELECT(select_long, int64_t)
SELECT(select_F, float complex)
SELECT(select_D, double complex)

const Loop scalar_loops[] = {
    {"chain", NULL, 2, "ggg", chain_g},
    {"chain", NULL, 2, "FFF", chain_F},
    {"chain", NULL, 2, "DDD", chain_D},
    {"chain", NULL, 2, "GGG", chain_G},
    {"mutual_chain", NULL, 2, "FFF", mutual_chain_F},
    {"mutual_chain", NULL, 2, "DDD", mutual_chain_D},
    {"chain_divide", NULL, 2, "FFF", chain_divide_F},
    {"chain_divide", NULL, 2, "DDD", chain_divide_D},
    {"copy", NULL, 1, "fd", float_to_double},
    {"copy", NULL, 1, "df", double_to_float},
    {"copy", NULL, 1, "?f", bool_to_float},
    {"copy", NULL, 1, "?d", bool_to_double},
    {"copy", NULL, 1, "qf", long_to_float},
    {"copy", NULL, 1, "qd", long_to_double},
    {"copy", NULL, 1, "iq", int_to_long},
    {"copy", NULL, 1, "qi", long_to_int},
    {"copy", NULL, 1, "if", int_to_float},
    {"copy", NULL, 1, "id", int_to_double},
    {"copy", NULL, 1, "fq", float_to_long},
    {"copy", NULL, 1, "dq", double_to_long},
    {"copy", NULL, 1, "?q", bool_to_long},
    {"copy", NULL, 1, "??", copy_bool},
    {"copy", NULL, 1, "ii", copy_int},
    {"copy", NULL, 1, "qq", copy_long},
    {"copy", NULL, 1, "fF", float_to_complex},
    {"copy", NULL, 1, "dD", double_to_complex},
    {"copy", NULL, 1, "fD", float_to_wide_complex},
    {"copy", NULL, 1, "qD", long_to_complex},
    {"copy", NULL, 1, "?F", bool_to_complex},
    {"copy", NULL, 1, "?D", bool_to_wide_complex},
    {"copy", NULL, 1, "dF", double_to_narrow_complex},
    {"copy", NULL, 1, "FD", widen_complex},
    {"copy", NULL, 1, "DF", narrow_complex},
    {"copy", NULL, 1, "Bf", byte_to_float},
    {"copy", NULL, 1, "Bd", byte_to_double},
    {"copy", NULL, 1, "Bq", byte_to_long},
    {"copy", NULL, 1, "FF", copy_F},
    {"copy", NULL, 1, "DD", copy_D},
    {"select", NULL, 3, "????", select_bool},
    {"select", NULL, 3, "?iii", select_int},
    {"select", NULL, 3, "?qqq", select_long},
    {"select", NULL, 3, "?FFF", select_F},
    {"select", NULL, 3, "?DDD", select_D},
    {NULL},
};
