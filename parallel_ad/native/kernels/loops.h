/* All that a kernel needs. The SIMD kernels are slow to compile, so they see nothing else. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL parallel_ad_array_api
#define PY_UFUNC_UNIQUE_SYMBOL parallel_ad_ufunc_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#define NO_IMPORT_UFUNC
#endif
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#include <fenv.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* A product takes its right operand a panel at a time: 4 vectors wide with 32 registers, else 2. */
#ifdef __aarch64__
#define VECTORS_IN_PANEL(vector_bytes) 4
#else
#define VECTORS_IN_PANEL(vector_bytes) ((vector_bytes) == 64 ? 4 : 2)
#endif

/* Every kernel is the inner loop of a ufunc. */
#define LOOP(name) void name(char **args, const npy_intp *sizes, const npy_intp *steps, void *data)

/* One loop of a ufunc. `types` has a dtype character for each operand. Tables end with zeros. */
typedef struct {
    const char *name, *signature;
    int inputs;
    const char *types;
    PyUFuncGenericFunction function;
} Loop;

#define BOTH(name, signature, inputs, floats, doubles) \
    {#name, signature, inputs, floats, name##_f}, {#name, signature, inputs, doubles, name##_d}

/* Memory of the calling thread, aligned to a cache line and valid until the next request for the
   same purpose. NULL if there is none to be had. */
enum { FOR_KERNEL, FOR_PIECES, FOR_MATRICES, FOR_TASK, PURPOSES };
char *thread_memory(int purpose, size_t bytes);

/* Where there are more workers than tasks, a kernel may cut its call into pieces for them. Their count
   depends on the machine, so no cut may reorder a sum, or change the choice of a method.

   `pieces_for` says how many pieces work of some length is worth now, which within a piece is 1.
   `share_pieces` takes at most that count, calls the function for each, and returns when all are
   done. A piece may `report`, and may use its thread's memory FOR_KERNEL. So what the pieces have in
   common goes in the caller's memory FOR_PIECES. */
enum { PIECE_NS = 5000 };
#define NS_PER_MULTIPLY_ADD 0.025 /* In float32. As in kernels/products.py. */
#define NS_PER_BYTE_READ 0.03
typedef struct {
    int number, count;
} Piece;
typedef void PieceFunction(void *argument, Piece piece);
int pieces_at_hand(double nanoseconds);
void share_pieces(int count, PieceFunction *function, void *argument);
INLINE int pieces_for(double nanoseconds) { return nanoseconds < 2 * PIECE_NS ? 1 : pieces_at_hand(nanoseconds); }

/* A piece's even share of `length`, which begins at a multiple of `unit`. It may be empty. */
typedef struct {
    npy_intp start, stop;
} Range;
INLINE Range range_of(Piece piece, npy_intp length, npy_intp unit) {
    if (piece.count < 2) return (Range){0, length};
    const npy_intp units = (length + unit - 1) / unit;
    return (Range){units * piece.number / piece.count * unit, MIN(units * (piece.number + 1) / piece.count * unit, length)};
}

/* A rectangle of work in at most the `pieces` that `pieces_for` gave, which were at least 2.
   Along each side they are whole units, and what
   each piece must do again, such as packing, costs as much as `overhead` more of that side. */
typedef struct {
    npy_intp unit, overhead;
} Grain;
typedef struct {
    int down, across;
} Grid;
Grid grid_for(int pieces, npy_intp rows, npy_intp columns, Grain row, Grain column);
INLINE Piece row_in_grid(Grid grid, Piece piece) { return (Piece){piece.number / grid.across, grid.down}; }
INLINE Piece column_in_grid(Grid grid, Piece piece) { return (Piece){piece.number % grid.across, grid.across}; }

/* Raises from a loop, which may not hold the GIL. In the runner, that is left to the task's end. */
void report(PyObject *type, const char *format, ...) __attribute__((format(printf, 2, 3)));
void report_no_memory(void);
typedef struct {
    PyObject *type;
    char message[256];
} Failure;
extern _Thread_local bool in_runner;
extern _Thread_local Failure failure;
/* Floating-point flags that a loop has cleared in the runner, though its results confirm them. */
extern _Thread_local int withheld_flags;
