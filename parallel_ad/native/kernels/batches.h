/* For kernels that can share a batch of independent problems, or the work of one. */
#pragma once

#include "loops.h"

/* About how many workers a call that makes pieces can count on. Each gets four pieces of long work. */
INLINE int workers_for_pieces(void) {
    const int most = pieces_for(INFINITY);
    return MAX(most / 4, 2);
}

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
