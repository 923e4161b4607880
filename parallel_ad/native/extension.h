/* What the C files share. */
#pragma once

#include "kernels/loops.h"

extern const Loop baseline_loops[], avx2_loops[], avx512_loops[], scalar_loops[], lookup_loops[],
    scatter_loops[], lapack_loops[], decomposition_loops[], determinant_loops[], exponential_loops[],
    product_loops[], sequence_loops[], dropout_loops[], random_loops[];

extern PyMethodDef explorer_functions[], log_functions[], runtime_functions[], tile_functions[];
extern PyObject *recycling_allocator;
enum { TROUBLES = FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID };
/* Warns of these flags or raises, as `np.errstate` says. False on an exception. */
bool report_troubles(const char *name, int raised);
int start_memory(PyObject *module);
int start_sequences(void);
int start_lookups(void);
int start_products(const Loop *simd_loops);
int start_eager(PyObject *module);
int start_following(PyObject *module);
int start_access(PyObject *module);
PyObject *set_allocator(PyObject *module, PyObject *handler);
PyObject *checksum(PyObject *module, PyObject *arguments);
PyObject *use_lapack(PyObject *module, PyObject *args);
extern PyTypeObject GuardsType, PlanType, ProfileHookType, SchedulerType;
