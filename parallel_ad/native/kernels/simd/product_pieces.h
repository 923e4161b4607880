/* Chooses one of matmul.h's ways for a product, and shares its rows and columns among idle workers.
   Each way gives an element the same bits in any piece. */

#ifndef PRODUCT_PIECES
#define PRODUCT_PIECES
/* Pieces that would each pack a strip of b of this size are quicker with one more round, which packs it once. */
#define WORTH_PACKING_ONCE (48 * 1024)
#define MOST_PACKED_ONCE (8 * 1024 * 1024)

typedef struct {
    Product whole;
    void (*way)(const Product *);
    Grid grid;
    npy_intp row_unit;
} SharedProduct;

INLINE Product product_transposed(Product p) {
    return (Product){p.n, p.k, p.m, transposed(p.b), transposed(p.a), transposed(p.addend), transposed(p.c)};
}

INLINE Product part_of_product(Product p, Range rows, Range columns) {
    p.m = rows.stop - rows.start, p.n = columns.stop - columns.start, p.first_column = columns.start;
    p.a = from(p.a, rows.start, 0), p.b = from(p.b, 0, columns.start);
    p.addend = from(p.addend, rows.start, columns.start), p.c = from(p.c, rows.start, columns.start);
    return p;
}
#endif

INLINE double F(product_time)(npy_intp m, npy_intp k, npy_intp n) {
    return SIZE * MAX(0.25 * NS_PER_MULTIPLY_ADD * m * k * n, NS_PER_BYTE_READ * ((double)(m + n) * k + (double)m * n));
}

static void F(product_piece)(void *argument, Piece piece) {
    const SharedProduct *s = argument;
    const Product part = part_of_product(s->whole, range_of(row_in_grid(s->grid, piece), s->whole.m, s->row_unit),
                                         range_of(column_in_grid(s->grid, piece), s->whole.n, PANEL));
    if (part.m && part.n) s->way(&part);
}

/* Its share of the panels of all slices. */
static void F(packing_piece)(void *argument, Piece piece) {
    const Product *p = argument;
    const npy_intp slice = F(slice_of)(p->k), panels = ceiling(p->n, PANEL);
    const Range own = range_of(piece, ceiling(p->k, slice) * panels, 1);
    for (npy_intp at = own.start, count; at < own.stop; at += count) {
        const npy_intp k0 = at / panels * slice, depth = MIN(slice, p->k - k0), j = at % panels * PANEL;
        count = MIN(own.stop - at, panels - at % panels);
        F(pack)(from(p->b, k0, j), depth, MIN(count * PANEL, p->n - j), F(packed_at)(p, k0, depth, j));
    }
}

static void F(pack_once)(Product *p, int pieces) {
    p->packed_pitch = ceiling(p->n, LANES), p->first_column = 0;
    if (!(p->packed = thread_memory(FOR_PIECES, p->k * p->packed_pitch * sizeof(V)))) return;
    const npy_intp panels = ceiling(p->k, F(slice_of)(p->k)) * ceiling(p->n, PANEL);
    share_pieces(pieces_up_to(3 * NS_PER_BYTE_READ * p->k * p->n * SIZE, MIN(pieces, panels)), F(packing_piece), p);
}

OUTLINED void F(share_product)(void (*way)(const Product *), const Product *p, int pieces) {
    SharedProduct s = {*p, way, {1, (int)MIN(pieces, ceiling(p->n, PANEL))}, ROWS};
    if (way == F(times_vector)) {
        /* Whole cache lines of a, whichever way it lies. */
        s.row_unit = p->a.column == SIZE ? 4 : 256 / SIZE;
        s.grid = (Grid){(int)MIN(pieces, ceiling(p->m, s.row_unit)), 1};
    } else if (way == F(blocked)) {
        const npy_intp bytes = p->k * p->n * SIZE, band = p->a.column == SIZE ? 4 : 12;
        s.grid = grid_for(pieces, p->m, p->n, (Grain){ROWS, 8}, (Grain){PANEL, band});
        const bool is_packed = p->n == PANEL && p->b.row == PANEL * SIZE;
        if (s.grid.down > 2 && bytes / s.grid.across >= WORTH_PACKING_ONCE && bytes <= MOST_PACKED_ONCE && !is_packed)
            F(pack_once)(&s.whole, pieces);
    }
    share_pieces(s.grid.down * s.grid.across, F(product_piece), &s);
}

INLINE void F(product_by)(void (*way)(const Product *), Product p) {
    const int pieces = pieces_for(F(product_time)(p.m, p.k, p.n));
    if (pieces < 2) way(&p);
    else F(share_product)(way, &p, pieces);
}

static void F(product)(npy_intp m, npy_intp k, npy_intp n, Matrix a, Matrix b, Matrix addend, Matrix c) {
    Product p = {m, k, n, a, b, addend, c};
    if (!m || !n) return;
    if (!k) {
        for (npy_intp i = 0; i < m; i++)
            for (npy_intp j = 0; j < n; j++)
                *(T *)from(c, i, j).data = addend.data ? *(T *)from(addend, i, j).data : 0;
        return;
    }
    if (n == 1 || m == 1) return F(product_by)(F(times_vector), n == 1 ? p : product_transposed(p));
    if (c.row == SIZE && c.column != SIZE) p = product_transposed(p);
    /* A large `b` that meets few rows is never packed: if it is transposed, they are instead. */
    const bool large = p.m <= FEW_ROWS && p.n >= 2 * FEW_ROWS && k >= 4 * SHALLOW;
    if (large && p.b.row == SIZE && p.b.column != SIZE && k >= 12 * SHALLOW && 4 * p.m >= LANES)
        return F(product_by)(F(blocked), product_transposed(p));
    const bool in_place = large && p.b.column == SIZE && p.c.column == SIZE && p.m <= 9 * VECTORS;
    const npy_intp done = in_place ? p.n / PANEL * PANEL : 0;
    if (done) F(product_by)(F(unpacked), part_of_product(p, (Range){0, p.m}, (Range){0, done}));
    if (done < p.n) F(product_by)(F(blocked), part_of_product(p, (Range){0, p.m}, (Range){done, p.n}));
}
