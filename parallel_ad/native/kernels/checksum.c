/* A checksum of all of an array's elements, at the speed of reading them (core/exposure.py). */
#include "../extension.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { WORTH_THE_GIL = 1 << 18 };
typedef uint64_t Words __attribute__((vector_size(32)));

/* `sum` finds any change of one word. Each word's key depends on its place, so `mixed` finds
   changes that cancel in the sum, such as a shuffle. */
typedef struct {
    Words sum, mixed, key;
} State;

#define DEFINE_ABSORB(name, product_of_low_halves)                          \
    static void name(State *shared, const char *bytes, npy_intp count) {    \
        State state = *shared;                                              \
        char tail[sizeof(Words)] = {0};                                     \
        for (Words words; count > 0; count -= sizeof tail, bytes += sizeof tail) { \
            if (count < (npy_intp)sizeof tail) bytes = memcpy(tail, bytes, count); \
            __builtin_prefetch(bytes + 2048);                               \
            memcpy(&words, bytes, sizeof words);                            \
            state.sum += words;                                             \
            words ^= state.key += 0x9e3779b97f4a7c15;                       \
            state.mixed += product_of_low_halves(words, words >> 32);       \
        }                                                                   \
        *shared = state;                                                    \
    }

#define PLAIN_PRODUCT(a, b) (((a) & UINT32_MAX) * (b))
DEFINE_ABSORB(absorb_plain, PLAIN_PRODUCT)
#ifdef __x86_64__
#define AVX2_PRODUCT(a, b) (Words) _mm256_mul_epu32((__m256i)(a), (__m256i)(b))
__attribute__((target("avx2"))) DEFINE_ABSORB(absorb_avx2, AVX2_PRODUCT)
#define absorb_all (__builtin_cpu_supports("avx2") ? absorb_avx2 : absorb_plain)
#else
#define absorb_all absorb_plain
#endif

static bool absorb_scattered(State *state, PyArrayObject *array) {
    NpyIter *iterator = NpyIter_New(array,
                                    NPY_ITER_READONLY | NPY_ITER_CONTIG | NPY_ITER_EXTERNAL_LOOP |
                                        NPY_ITER_BUFFERED | NPY_ITER_REFS_OK,
                                    NPY_KEEPORDER, NPY_NO_CASTING, NULL);
    NpyIter_IterNextFunc *next = iterator ? NpyIter_GetIterNext(iterator, NULL) : NULL;
    if (next) do
            absorb_all(state, *NpyIter_GetDataPtrArray(iterator),
                       *NpyIter_GetInnerLoopSizePtr(iterator) * PyArray_ITEMSIZE(array));
        while (next(iterator));
    if (iterator) NpyIter_Deallocate(iterator);
    return !PyErr_Occurred();
}

static PyObject *checksum_of(PyArrayObject *array) {
    State state = {.key = {0xbf58476d1ce4e5b9, 0x94d049bb133111eb, 0xd6e8feb86659fd93,
                           0xa0761d6478bd642f}};
    if (PyArray_ISONESEGMENT(array)) {
        PyThreadState *thread = PyArray_NBYTES(array) > WORTH_THE_GIL ? PyEval_SaveThread() : NULL;
        absorb_all(&state, PyArray_BYTES(array), PyArray_NBYTES(array));
        if (thread) PyEval_RestoreThread(thread);
    } else if (!absorb_scattered(&state, array)) {
        return NULL;
    }
    return PyBytes_FromStringAndSize((char *)&state, sizeof state.sum + sizeof state.mixed);
}

/* Views are made anew at each use, so an array is known by where its elements lie. */
static PyObject *place_of(PyArrayObject *array) {
    npy_intp place[2 + 2 * NPY_MAXDIMS], *end = place;
    *end++ = (npy_intp)PyArray_BYTES(array);
    *end++ = PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        *end++ = PyArray_DIM(array, axis);
        *end++ = PyArray_STRIDE(array, axis);
    }
    return PyBytes_FromStringAndSize((char *)place, (end - place) * sizeof *place);
}

PyObject *checksum(PyObject *module, PyObject *arguments) {
    PyArrayObject *array;
    PyObject *known = Py_None;
    if (!PyArg_ParseTuple(arguments, "O!|O", &PyArray_Type, &array, &known)) return NULL;
    if (!PyDict_Check(known)) return checksum_of(array);
    /* No entry is ever replaced, so a borrowed one stays alive without the GIL too. */
    PyObject *place = place_of(array), *sum = place ? PyDict_GetItemWithError(known, place) : NULL;
    if (!sum && !PyErr_Occurred()) {
        PyObject *new = checksum_of(array);
        sum = new ? PyDict_SetDefault(known, place, new) : NULL;
        Py_XDECREF(new);
    }
    Py_XDECREF(place);
    return Py_XNewRef(sum);
}
