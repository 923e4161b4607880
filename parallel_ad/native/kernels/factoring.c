/* Cholesky and LU factorisations of large matrices. LAPACK does each square on the diagonal, or each
   panel. While one piece factorises the next of those, the others update the rest. */
#include "lapack.h"

typedef struct {
    Block a;
    /* This step eliminates the rows and columns from `top` to `next`. */
    npy_intp block, top, next;
    char *packed;
    int info;
} Cholesky;

static void clear_right_of_diagonal(Block a, Range rows, npy_intp reach) {
    for (npy_intp i = rows.start; i < rows.stop; i++)
        memset(address_in(a, i, i + 1), 0, MIN(reach, a.columns - i - 1) * a.size);
}

static void copy_lower_piece(void *argument, Piece piece) {
    const Block from = ((Block *)argument)[0], to = ((Block *)argument)[1];
    const Range own = range_of(piece, to.rows, 8);
    for (npy_intp i = own.start, stop; i < own.stop; i = stop) {
        stop = MIN(i + 16, own.stop);
        copy_block(columns_in(rows_in(from, i, stop), 0, stop), columns_in(rows_in(to, i, stop), 0, stop));
        clear_right_of_diagonal(to, (Range){i, stop}, to.columns);
    }
}

static void solve_column_piece(void *argument, Piece piece) {
    const Cholesky *c = argument;
    const BlockRoutines *routines = routines_for(c->a);
    const Block column = columns_in(rows_in(c->a, c->next, c->a.rows), c->top, c->next);
    const Range own = range_of(piece, column.rows, routines->panel);
    routines->substitute((Triangle){square_in(c->a, c->top, c->next)}, flipped(rows_in(column, own.start, own.stop)),
                         c->packed + own.start * column.columns * column.size);
}

/* Rows of what is left of the matrix, from column `left` to the diagonal, and up to two patches and a panel beyond. */
static void update_lower(const Cholesky *c, npy_intp start, npy_intp stop, npy_intp left) {
    const BlockRoutines *routines = routines_for(c->a);
    const npy_intp panel = routines->panel, patch = routines->patch_rows;
    const Block rows = rows_in(c->a, c->next + start, c->next + stop);
    const bool is_thin = rows.rows <= 2 * patch;
    const npy_intp right = is_thin ? MIN(rounded_up(stop, panel), c->a.rows - c->next) : start / panel * panel;
    routines->add_product(columns_in(rows, c->top, c->next), c->packed + left * c->block * rows.size,
                          columns_in(rows, c->next + left, c->next + right));
    if (is_thin) return;
    const npy_intp middle = start + rounded_up(rows.rows / 2, patch);
    update_lower(c, start, middle, right);
    update_lower(c, middle, stop, right);
}

static void factor_next_square(Cholesky *c) {
    const BlockRoutines *routines = routines_for(c->a);
    const npy_intp stop = MIN(c->next + c->block, c->a.rows);
    c->info = cholesky_by_lapack(1, square_in(c->a, c->next, stop));
    clear_right_of_diagonal(c->a, (Range){c->next, stop}, routines->panel + 2 * routines->patch_rows);
}

/* Pieces have equal areas of the triangle. The first has the next square, which counts three times. */
static npy_intp first_row_of(const Cholesky *c, int number, int count) {
    const npy_intp rest = c->a.rows - c->next, patch = routines_for(c->a)->patch_rows;
    if (number == 0 || number == count) return number ? rest : 0;
    const double square = (double)c->block * c->block, area = ((double)rest * rest + 2 * square) * number / count;
    return MIN((npy_intp)(sqrt(MAX(area - 2 * square, square)) / patch + 0.5) * patch, rest);
}

static void update_piece(void *argument, Piece piece) {
    Cholesky *c = argument;
    const npy_intp start = first_row_of(c, piece.number, piece.count), stop = first_row_of(c, piece.number + 1, piece.count);
    if (start < stop) update_lower(c, start, stop, 0);
    if (!piece.number) factor_next_square(c);
}

int cholesky_in_blocks(Block given, Block a) {
    const npy_intp n = a.rows;
    Cholesky c = {a, block_for(n)};
    if (!(c.packed = thread_memory(FOR_PIECES, c.block * rounded_up(n, routines_for(a)->lanes) * a.size)))
        return report_no_memory(), 0;
    share_pieces(pieces_for(NS_PER_BYTE_READ * 1.5 * a.size * n * n), copy_lower_piece, (Block[]){given, a});
    factor_next_square(&c);
    for (; !c.info && (c.next += c.block) < n; c.top = c.next) {
        const double area = (double)(n - c.next) * c.block;
        share_pieces(pieces_for(time_of(a.size, area * (c.block + 32) / 2)), solve_column_piece, &c);
        share_pieces(pieces_for(time_of(a.size, area * (n - c.next + 3 * c.block) / 2)), update_piece, &c);
    }
    return c.info;
}

typedef struct {
    Block a;
    int *pivots;
    npy_intp block, top, next;
    /* The part of L below this step's square, and below the next step's. */
    char *packed, *packed_next;
    bool is_singular;
} Lu;

/* Whole patches and, on most CPUs, whole panels. A piece takes a few at a time, while they are in its cache. */
enum { COLUMN_UNIT = 24, COLUMNS_AT_ONCE = 4 * COLUMN_UNIT };

static void factor_next_panel(Lu *lu) {
    const npy_intp n = lu->a.rows, stop = MIN(lu->next + lu->block, n);
    const Block panel = columns_in(lu->a, lu->next, stop);
    lu->is_singular |= lu_by_lapack(1, rows_in(panel, lu->next, n), lu->pivots + lu->next);
    for (npy_intp i = lu->next; i < stop; i++) lu->pivots[i] += (int)lu->next;
    routines_for(panel)->pack_negated(flipped(rows_in(panel, stop, n)), lu->packed_next);
}

INLINE void swap_in_column(npy_intp size, char *column, const int *pivots, Range rows) {
    for (npy_intp i = rows.start; i < rows.stop; i++) {
        char kept[8], *here = column + i * size, *there = column + (pivots[i] - 1) * size;
        memcpy(kept, there, size), memmove(there, here, size), memcpy(here, kept, size);
    }
}

static void swap_rows(Block a, const int *pivots, Range rows) {
    for (npy_intp j = 0; j < a.columns; j++)
        if (a.size == 8) swap_in_column(8, address_in(a, 0, j), pivots, rows);
        else swap_in_column(4, address_in(a, 0, j), pivots, rows);
}

static void eliminate(const Lu *lu, npy_intp start, npy_intp stop) {
    const BlockRoutines *routines = routines_for(lu->a);
    for (npy_intp j = start; j < stop; j += COLUMNS_AT_ONCE) {
        const Block own = columns_in(lu->a, j, MIN(j + COLUMNS_AT_ONCE, stop)), upper = rows_in(own, lu->top, lu->next);
        char *unused = thread_memory(FOR_KERNEL, upper.rows * COLUMNS_AT_ONCE * own.size);
        if (!unused) return report_no_memory();
        swap_rows(own, lu->pivots, (Range){lu->top, lu->next});
        routines->substitute((Triangle){square_in(lu->a, lu->top, lu->next), .unit = true}, upper, unused);
        routines->add_product(flipped(upper), lu->packed, flipped(rows_in(own, lu->next, own.rows)));
    }
}

/* The first piece has the next panel, which counts three times. */
static void eliminate_piece(void *argument, Piece piece) {
    Lu *lu = argument;
    const npy_intp n = lu->a.rows, after = MIN(lu->next + lu->block, n), panel = 3 * lu->block;
    const Range own = range_of(piece, panel + n - after, COLUMN_UNIT);
    if (!piece.number) eliminate(lu, lu->next, after), factor_next_panel(lu);
    eliminate(lu, after + MAX(own.start - panel, 0), after + own.stop - panel);
}

/* A panel's rows are swapped by the later panels only at the end, since until then others read it. */
static void late_swaps_piece(void *argument, Piece piece) {
    const Lu *lu = argument;
    const npy_intp n = lu->a.rows;
    for (npy_intp j = piece.number; j < n; j += piece.count)
        swap_rows(columns_in(lu->a, j, j + 1), lu->pivots, (Range){(j / lu->block + 1) * lu->block, n});
}

bool lu_in_blocks(Block a, int *pivots) {
    const npy_intp n = a.rows;
    /* The panels are factorised one after another, so they are narrow. */
    Lu lu = {a, pivots, n < 2400 ? 48 : 96};
    const npy_intp bytes = lu.block * rounded_up(n, routines_for(a)->lanes) * a.size;
    /* They must be valid even if the memory runs out. */
    for (npy_intp i = 0; i < n; i++) pivots[i] = (int)i + 1;
    if (!(lu.packed = thread_memory(FOR_PIECES, 2 * bytes))) return report_no_memory(), false;
    lu.packed_next = lu.packed + bytes;
    factor_next_panel(&lu);
    for (; (lu.next += lu.block) < n; lu.top = lu.next) {
        char *const spare = lu.packed;
        lu.packed = lu.packed_next, lu.packed_next = spare;
        const npy_intp rest = n - lu.next;
        const int pieces = pieces_for(time_of(a.size, (double)rest * (rest + lu.block) * lu.block));
        share_pieces((int)MIN(pieces, 1 + rest / COLUMN_UNIT), eliminate_piece, &lu);
    }
    share_pieces(pieces_for(0.5 * n * n), late_swaps_piece, &lu);
    return lu.is_singular;
}
