/* Solves with large triangles, a block of rows at a time.

   Each piece takes a strip of columns through all the blocks. If there are too few columns for that,
   the workers share the product that follows each block instead. Both ways give the same bits. */
#include "lapack.h"

/* The columns that are solved together. Of a symmetric solution, wider strips would have more to spare. */
enum { STRIP = 192, SYMMETRIC_STRIP = 64 };
enum { BLOCK_OF_A_VECTOR = 96, BLOCK_OF_FEW_COLUMNS = 24 };

typedef struct {
    const System *system;
    npy_intp block, strip, unit;
    char *memory;
} Solver;

/* x = inv(square) @ x, and then rest -= beside @ x. */
typedef struct {
    Triangle square;
    Block x, beside, rest;
    char *packed;
    Grid grid;
} Step;

static void square_piece(void *argument, Piece piece) {
    const Step *s = argument;
    const Range own = range_of(piece, s->x.columns, routines_for(s->x)->panel);
    routines_for(s->x)->substitute(s->square, columns_in(s->x, own.start, own.stop), s->packed + own.start * s->x.rows * s->x.size);
}

static void rest_piece(void *argument, Piece piece) {
    const Step *s = argument;
    const BlockRoutines *routines = routines_for(s->x);
    const Range rows = range_of(row_in_grid(s->grid, piece), s->rest.rows, 4 * routines->patch_rows);
    const Range columns = range_of(column_in_grid(s->grid, piece), s->rest.columns, routines->panel);
    routines->add_product(
        rows_in(s->beside, rows.start, rows.stop), s->packed + columns.start * s->x.rows * s->x.size,
        columns_in(rows_in(s->rest, rows.start, rows.stop), columns.start, columns.stop));
}

/* So few columns take as long as reading the triangle does. */
static double time_for(Block x, double elements) { return time_of(x.size, elements * MAX(x.columns, 6)); }

static void take_step(Step *s) {
    const BlockRoutines *routines = routines_for(s->x);
    const npy_intp panels = rounded_up(s->x.columns, routines->panel) / routines->panel;
    const int for_square = pieces_for(time_for(s->x, 0.5 * s->x.rows * s->x.rows));
    share_pieces((int)MIN(for_square, panels), square_piece, s);
    const int pieces = pieces_for(time_for(s->x, (double)s->x.rows * s->rest.rows));
    s->grid = pieces < 2 ? (Grid){1, 1} : grid_for(pieces, s->rest.rows, s->rest.columns,
                                                   (Grain){4 * routines->patch_rows, 4}, (Grain){routines->panel, 8});
    share_pieces(s->grid.down * s->grid.across, rest_piece, s);
}

static void vector_piece(void *argument, Piece piece) {
    const Block a = ((Block *)argument)[0], x = ((Block *)argument)[1], c = ((Block *)argument)[2];
    /* Whole cache lines of `a`, whichever way it lies. */
    const Range own = range_of(piece, c.rows, a.column == a.size ? 4 : 256 / a.size);
    routines_for(a)->add_times_vector(rows_in(a, own.start, own.stop), x, rows_in(c, own.start, own.stop));
}

static void add_times_vector(Block a, Block negated, Block x, Range rows, Range columns) {
    a = columns_in(rows_in(a, rows.start, rows.stop), columns.start, columns.stop);
    share_pieces(pieces_for(NS_PER_BYTE_READ * a.size * a.rows * a.columns), vector_piece,
                 (Block[]){a, rows_in(negated, columns.start, columns.stop), rows_in(x, rows.start, rows.stop)});
}

/* A single column takes as long as reading the triangle, so that is read in long runs. Along its rows, a
   block first takes in all that is solved. Down its columns, a solved block goes to all the rest. */
static void sweep_vector(Triangle t, Block x, char *packed) {
    const npy_intp n = x.rows, block = BLOCK_OF_A_VECTOR, blocks = rounded_up(n, block) / block;
    const Block negated = by_rows(address_in(x, n, 0), x.size, n, 1); /* The padding of the strip has room for it. */
    const bool along_rows = t.a.column == t.a.size;
    for (npy_intp k = 0; k < blocks; k++) {
        const npy_intp start = (t.upper ? blocks - 1 - k : k) * block, stop = MIN(start + block, n);
        const Range own = {start, stop}, above = {0, start}, below = {stop, n};
        if (along_rows && k) add_times_vector(t.a, negated, x, own, t.upper ? below : above);
        routines_for(x)->substitute((Triangle){square_in(t.a, start, stop), t.upper, t.unit}, rows_in(x, start, stop), packed);
        for (npy_intp i = start; i < stop; i++) set_in(negated, i, 0, -value_in(x, i, 0));
        if (!along_rows) add_times_vector(t.a, negated, x, t.upper ? above : below, own);
    }
}

/* `x` has the columns of the solution from `first` on. */
static void sweep(const Solver *solver, Triangle t, Block x, npy_intp first, char *packed) {
    if (solver->system->x.columns == 1) return sweep_vector(t, x, packed);
    const npy_intp n = x.rows, block = solver->block, blocks = rounded_up(n, block) / block;
    const bool symmetric = solver->system->symmetric;
    for (npy_intp k = 0; k < blocks; k++) {
        const npy_intp start = (t.upper ? blocks - 1 - k : k) * block, stop = MIN(start + block, n);
        /* Above the diagonal, a symmetric solution is zero in the first sweep, and unwanted in the second. */
        if (symmetric && stop <= first) continue;
        const Block active = columns_in(x, 0, symmetric ? MIN(stop - first, x.columns) : x.columns);
        const Range rest = t.upper ? (Range){symmetric ? MIN(first, start) : 0, start} : (Range){stop, n};
        take_step(&(Step){{square_in(t.a, start, stop), t.upper, t.unit}, rows_in(active, start, stop),
                          columns_in(rows_in(t.a, rest.start, rest.stop), start, stop),
                          rows_in(active, rest.start, rest.stop), packed});
    }
}

/* Row `i` of `work` is row `order[i]` of the other. */
static void copy_in_order(Block other, const int *order, Block work, bool to_work) {
    if (!order) return to_work ? copy_block(other, work) : copy_block(work, other);
    for (npy_intp i = 0; i < work.rows; i++) {
        const Block there = rows_in(other, order[i], order[i] + 1), here = rows_in(work, i, i + 1);
        copy_unshared(to_work ? there : here, to_work ? here : there);
    }
}

static void load_identity(const int *order, Block work, npy_intp first) {
    memset(work.data, 0, work.rows * work.row);
    for (npy_intp i = 0; i < work.rows; i++) {
        const npy_intp j = (order ? order[i] : i) - first;
        if (j >= 0 && j < work.columns) set_in(work, i, j, 1);
    }
}

static void store_symmetric(Block work, Block x, npy_intp first) {
    const npy_intp stop = first + work.columns;
    for (npy_intp i = 0; i < work.columns; i++)
        for (npy_intp j = 0; j < i; j++) set_in(work, first + j, i, value_in(work, first + i, j));
    copy_block(rows_in(work, first, x.rows), rows_in(columns_in(x, first, stop), first, x.rows));
    copy_block(rows_in(work, stop, x.rows), rows_in(columns_in(flipped(x), first, stop), stop, x.rows));
}

/* The strip is solved in memory of its own, where it shares no cache line with another. */
static void solve_strip(const Solver *solver, npy_intp first, npy_intp stop, char *packed) {
    const System *s = solver->system;
    const Block a = s->first.a;
    const npy_intp width = stop - first, padded = rounded_up(width, routines_for(a)->lanes);
    const Block all = by_rows(packed + solver->block * padded * a.size, a.size, a.rows, width > 1 ? padded : 1);
    const Block work = columns_in(all, 0, width);
    if (s->b.data) copy_in_order(columns_in(s->b, first, stop), s->order_of_b, work, true);
    else load_identity(s->order_of_b, work, first);
    sweep(solver, s->first, work, first, packed);
    if (s->second.a.data) sweep(solver, s->second, work, first, packed);
    if (s->symmetric) store_symmetric(work, s->x, first);
    else copy_in_order(columns_in(s->x, first, stop), s->order_of_x, work, false);
}

/* A column of a symmetric solution takes time as the square of its distance from the last. */
static npy_intp first_column_of(const Solver *solver, int number, int count) {
    const npy_intp columns = solver->system->x.columns, unit = solver->unit;
    if (number == count) return columns;
    if (!solver->system->symmetric) return range_of((Piece){number, count}, columns, unit).start;
    const npy_intp even = (npy_intp)(columns * (1 - cbrt(1 - (double)number / count)) / unit + 0.5);
    return MIN(MAX(even, number) * unit, columns);
}

static void strips_piece(void *argument, Piece piece) {
    const Solver *solver = argument;
    const Block a = solver->system->first.a;
    const npy_intp start = first_column_of(solver, piece.number, piece.count);
    const npy_intp stop = first_column_of(solver, piece.number + 1, piece.count);
    char *memory = solver->memory + MIN(start, piece.number * solver->strip) * (solver->block + a.rows) * a.size;
    for (npy_intp j = start; j < stop; j += solver->strip) solve_strip(solver, j, MIN(j + solver->strip, stop), memory);
}

void solve_in_blocks(const System *s) {
    const Block a = s->first.a;
    const BlockRoutines *routines = routines_for(a);
    const npy_intp n = a.rows, columns = s->x.columns;
    /* A product with few columns reads the triangle where it lies, and cannot follow many of its columns at once. */
    const npy_intp block = columns == 1 ? BLOCK_OF_A_VECTOR : columns < routines->panel && a.column != a.size ? BLOCK_OF_FEW_COLUMNS : block_for(n);
    Solver solver = {s, block, s->symmetric ? SYMMETRIC_STRIP : STRIP, routines->panel};
    const int sweeps = s->second.a.data ? 2 : 1;
    const double time = time_of(a.size, (double)n * n * columns * sweeps / (s->symmetric ? 6 : 2));
    const int pieces = pieces_for(time);
    if (columns / solver.unit < pieces) solver.unit = MIN(solver.unit, 64 / a.size);
    int strips = (int)MIN(pieces, rounded_up(columns, solver.unit) / solver.unit);
    /* To share one step costs as much as three short pieces. */
    if (time / strips > time / workers_for_pieces() + 3.0 * PIECE_NS * sweeps * n / solver.block) strips = 1;
    const npy_intp width = MIN(rounded_up(columns, routines->lanes), strips * solver.strip);
    if (!(solver.memory = thread_memory(FOR_PIECES, width * (solver.block + n) * a.size))) return report_no_memory();
    share_pieces(strips, strips_piece, &solver);
}
