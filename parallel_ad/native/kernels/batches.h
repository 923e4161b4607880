/* For kernels whose outer loop runs over a batch of independent problems. */
#pragma once

#include "loops.h"

typedef struct {
    PyUFuncGenericFunction loop;
    int operands, dimensions;
    char **args;
    const npy_intp *sizes, *steps;
} Batch;

void share_large_batch(Batch batch, double each, double in_pieces);

/* Runs the loop. A member takes `each` nanoseconds, of which the loop itself can share `in_pieces`. */
INLINE void share_batch(Batch batch, double each, double in_pieces) {
    if (batch.sizes[0] < 2) batch.loop(batch.args, batch.sizes, batch.steps, NULL);
    else share_large_batch(batch, each, in_pieces);
}
