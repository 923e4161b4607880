/* The sum of the squares of many gradients, as one job. optim/clipping.py defines it. */
#include "calls.h"

enum { TILE = 1 << 15, CHUNK = 1 << 10, LANES = 16 };

typedef struct {
    const char *data;
    npy_intp size;
    bool is_double;
    double squares;
} Tile;

typedef struct {
    Job job;
    Tile *tiles;
} Squares;

/* Only short sums are made in the elements' own precision. */
#define SQUARES_OF(T)                                                            \
    static double squares_of_##T(const T *x, npy_intp size) {                    \
        double total = 0;                                                        \
        npy_intp at = 0;                                                         \
        while (at + LANES <= size) {                                             \
            T sums[LANES] = {0};                                                 \
            for (const npy_intp end = MIN(at + CHUNK, size); at + LANES <= end; at += LANES) \
                for (int k = 0; k < LANES; k++) sums[k] += x[at + k] * x[at + k]; \
            for (int k = 0; k < LANES; k++) total += sums[k];                    \
        }                                                                        \
        for (; at < size; at++) total += (double)x[at] * x[at];                  \
        return total;                                                            \
    }
SQUARES_OF(float)
SQUARES_OF(double)

static void add_squares(Worker *worker, Job *job, int number) {
    Tile *tile = &((Squares *)job)->tiles[number];
    drop_gil(worker);
    tile->squares = tile->is_double ? squares_of_double((const double *)tile->data, tile->size)
                                    : squares_of_float((const float *)tile->data, tile->size);
}

static PyObject *sum_of_squares(PyObject *module, PyObject *arrays) {
    if (!PyTuple_CheckExact(arrays)) Py_RETURN_NONE;
    Call call = {0};
    Squares squares = {{add_squares, &call, .name = "sum_of_squares"}};
    Job *job = &squares.job;
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(arrays); k++) {
        PyArrayObject *array = ARRAY(PyTuple_GET_ITEM(arrays, k));
        if (!is_real_block((PyObject *)array)) Py_RETURN_NONE;
        job->count += (int)((PyArray_SIZE(array) + TILE - 1) / TILE), job->bytes += PyArray_NBYTES(array);
    }
    Tile *tile = squares.tiles = malloc((job->count + 1) * sizeof(Tile));
    if (!tile) return PyErr_NoMemory();
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(arrays); k++) {
        PyArrayObject *array = ARRAY(PyTuple_GET_ITEM(arrays, k));
        for (npy_intp at = 0; at < PyArray_SIZE(array); at += TILE)
            *tile++ = (Tile){PyArray_BYTES(array) + at * PyArray_ITEMSIZE(array), MIN(TILE, PyArray_SIZE(array) - at),
                             PyArray_TYPE(array) == NPY_DOUBLE};
    }
    job->cost = job->bytes * 2 * NS_PER_BYTE_READ;
    const bool done = run_flat_job(job);
    double total = 0;
    for (int k = 0; k < job->count; k++) total += squares.tiles[k].squares;
    free(squares.tiles);
    return done ? PyFloat_FromDouble(total) : NULL;
}

PyMethodDef norm_functions[] = {
    {"sum_of_squares", sum_of_squares, METH_O, "Over a tuple of arrays, or None unless all are blocks of float32 or float64."},
    {NULL},
};
