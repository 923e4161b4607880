/* For kernels that follow indices.

   A plan's addresses are checked when it is built, but indices come with each call. So `place`
   refuses bad ones, and the others also skip any that would lead outside the table. */
#pragma once

#include "../extension.h"

/* Read once, since another thread could change an index after it has been checked. */
INLINE int64_t index_at(const char *address) { return *(const volatile int64_t *)address; }

#define COPY_ROW(T, n, from, from_step, to, to_step)                      \
    if (from_step == sizeof(T) && to_step == sizeof(T) && n >= 8)         \
        memmove(to, from, n * sizeof(T));                                 \
    else                                                                  \
        for (npy_intp j = 0; j < n; j++)                                  \
            *(T *)(to + j * to_step) = *(const T *)(from + j * from_step);
