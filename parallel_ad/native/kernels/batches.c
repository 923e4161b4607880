/* Shares the outer loop of a kernel among idle workers. */
#include "batches.h"

enum { MOST_OPERANDS = 8, MOST_DIMENSIONS = 8 };

static void batch_piece(void *argument, Piece piece) {
    const Batch *batch = argument;
    const Range own = range_of(piece, batch->sizes[0], 1);
    char *args[MOST_OPERANDS];
    npy_intp sizes[1 + MOST_DIMENSIONS] = {own.stop - own.start};
    for (int k = 0; k < batch->operands; k++) args[k] = batch->args[k] + own.start * batch->steps[k];
    memcpy(sizes + 1, batch->sizes + 1, batch->dimensions * sizeof *sizes);
    batch->loop(args, sizes, batch->steps, NULL);
}

void share_large_batch(Batch batch, double each, double in_pieces) {
    const npy_intp count = batch.sizes[0];
    const int wanted = pieces_for(count * each), pieces = (int)MIN(wanted, count);
    /* A few large members are better shared one after another. */
    if (pieces < 2 || pieces_for(in_pieces) > 4 * pieces) batch.loop(batch.args, batch.sizes, batch.steps, NULL);
    else share_pieces(pieces, batch_piece, &batch);
}
