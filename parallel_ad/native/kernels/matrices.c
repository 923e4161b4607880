/* Copies of blocks of matrices. */
#include "matrices.h"

const BlockRoutines *block_routines;

INLINE Block with_size(Block m, npy_intp size) { return m.size = size, m; }

void copy_unshared(Block from, Block to) {
    if (from.size == to.size) return routines_for(to)->copy(from, to);
    if (from.column == from.size && to.column == to.size && to.columns > 1) from = flipped(from), to = flipped(to);
    if (to.size == 8) copy_elements(with_size(from, 4), with_size(to, 8));
    else copy_elements(with_size(from, 8), with_size(to, 4));
}

static void copy_piece(void *argument, Piece piece) {
    const Block *pair = argument;
    const Range own = range_of(piece, pair[1].rows, 8);
    copy_unshared(rows_in(pair[0], own.start, own.stop), rows_in(pair[1], own.start, own.stop));
}

void copy_large_block(const Block *source, const Block *target) {
    Block from = *source, to = *target;
    const int pieces = pieces_for(NS_PER_BYTE_READ * (from.size + to.size) * to.rows * to.columns);
    if (pieces < 2) return copy_unshared(from, to);
    if (to.row == to.size && to.columns > 1) from = flipped(from), to = flipped(to);
    share_pieces(pieces, copy_piece, (Block[]){from, to});
}
