/* Folds values into rows of a table. kernels/lookup.py says what each kernel computes.

   Each piece owns a part of the table, and folds in that part's values in their order, so that no count
   of pieces changes a bit. To spare it a search, a first round sorts the picks by owner, a chunk at a time.
   A table of few rows has too few owners. It is folded from partial tables, whose count follows from shapes. */
#include "batches.h"
#include "indices.h"
#include "matrices.h"

/* The first two limits are as in kernels/lookup.py. */
enum { MANY_VALUES = 1024, SPARSEST = 16, CROWDED = 64 };
enum { CHUNK = 2048, AHEAD = 8, SHORTEST_STRIP_BYTES = 1024, NARROW_ROW_BYTES = 64 };
enum { FEWEST_PARTS = 8, MOST_PARTS = 64, PART_NS = 10 * 1000, VALUES_FOR_A_PARTIAL_ROW = 64 };
#define NS_PER_PICK 1.0
#define NS_TO_SORT_A_PICK 4.0

/* Values that follow `first`: directly, or at these offsets. */
typedef struct {
    npy_intp first, count;
    const uint16_t *offsets;
} Run;

typedef struct {
    Block values;
    const char *picks;
    npy_intp pick_step;
} Source;

/* Folds into `table`, which holds only the rows from `top` on. */
typedef void Fold(const Source *source, Run run, Block table, npy_intp top);

typedef struct {
    npy_intp size;
    void (*copy)(Block from, Block to);
    Fold *put, *fold;
    /* For real sums and maxima: the fold into a partial table, the size of its elements and their value
       at first, and the fold of `parts` such tables, `pitch` elements apart. Partial sums are doubles. */
    Fold *fold_partial;
    npy_intp partial_size;
    double empty;
    void (*merge)(const void *partial, npy_intp pitch, npy_intp parts, Block table);
} Kind;

#define EACH_PICK(source, run, top, rows, ...)                                                        \
    {                                                                                                 \
        if (run.offsets) EACH_PICK_AT(run.offsets[at], source, run, top, rows, __VA_ARGS__)           \
        else EACH_PICK_AT(at, source, run, top, rows, __VA_ARGS__)                                    \
    }
#define EACH_PICK_AT(offset, source, run, top, rows, ...)                                             \
    for (npy_intp at = 0; at < run.count; at++) {                                                     \
        const npy_intp k = run.first + offset;                                                        \
        const uint64_t row = (uint64_t)index_at(source.picks + k * source.pick_step) - top;           \
        if (row < (uint64_t)rows) __VA_ARGS__                                                         \
    }

/* The values are no part of the table, which the compiler would otherwise check for each row.
   And a loop that it has unrolled, it no longer turns into vectors. */
#ifdef __clang__
#define INDEPENDENT
#else
#define INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 3")
#endif

#define FOLD_ROW(Total, to, to_step, T, from, from_step, n, fold)                               \
    for (npy_intp j = 0; j < (n); j++) fold(*(Total *)((to) + j * (to_step)), (Total) * (const T *)((from) + j * (from_step)));

/* The hardware does not foresee which rows of the values are a piece's own. */
INLINE void fetch_later_row(Block values, Run run, npy_intp at, npy_intp bytes) {
    if (!run.offsets || bytes < 32 || at + AHEAD >= run.count) return;
    const char *row = address_in(values, run.first + run.offsets[at + AHEAD], 0);
    for (npy_intp line = 0; line < MIN(bytes, 512); line += 64) __builtin_prefetch(row + line);
}

#define FOLD_RUN(Total, to_step, T, from_step, n, fold)                                          \
    EACH_PICK(s, run, top, table.rows, {                                                         \
        char *const to = address_in(table, row, 0), *const from = address_in(s.values, k, 0);    \
        fetch_later_row(s.values, run, at, (n) * (from_step));                                   \
        INDEPENDENT FOLD_ROW(Total, to, to_step, T, from, from_step, n, fold)                    \
    })

/* A short row takes less time than a loop of unknown length takes to start. */
#define FOLD(name, Total, T, fold)                                                               \
    static void name(const Source *source, Run run, Block table, npy_intp top) {                 \
        const Source s = *source;                                                                \
        const npy_intp n = table.columns, size = sizeof(T), wide = sizeof(Total);                \
        if (n == 1) FOLD_RUN(Total, 0, T, 0, 1, fold##_FEW)                                      \
        else if (table.column != wide || s.values.column != size) FOLD_RUN(Total, table.column, T, s.values.column, n, fold) \
        else if (n == 2) FOLD_RUN(Total, wide, T, size, 2, fold##_FEW)                           \
        else if (n == 3) FOLD_RUN(Total, wide, T, size, 3, fold##_FEW)                           \
        else if (n == 4) FOLD_RUN(Total, wide, T, size, 4, fold##_FEW)                           \
        else if (n == 8) FOLD_RUN(Total, wide, T, size, 8, fold)                                 \
        else FOLD_RUN(Total, wide, T, size, n, fold)                                             \
    }

#define MERGE(name, Partial, T, fold)                                                              \
    static void name(const void *partial, npy_intp pitch, npy_intp parts, Block table) {           \
        const Partial *first = partial;                                                            \
        for (npy_intp i = 0; i < table.rows; i++)                                                  \
            for (npy_intp j = 0; j < table.columns; j++, first++) {                                \
                Partial total = *(T *)address_in(table, i, j);                                     \
                for (npy_intp part = 0; part < parts; part++) fold(total, first[part * pitch]);    \
                *(T *)address_in(table, i, j) = (T)total;                                          \
            }                                                                                      \
    }

/* A new table is given as one value with steps of 0. */
#define COPY(name, T)                                                                              \
    static void name(Block from, Block to) {                                                       \
        if (!from.row && !from.column && to.row == to.columns * to.size && (to.column == to.size || to.columns == 1)) { \
            const T value = *(const T *)from.data;                                                 \
            for (npy_intp k = 0; k < to.rows * to.columns; k++) ((T *)to.data)[k] = value;         \
            return;                                                                                \
        }                                                                                          \
        for (npy_intp i = 0; i < to.rows; i++) {                                                   \
            COPY_ROW(T, to.columns, address_in(from, i, 0), from.column, address_in(to, i, 0), to.column) \
        }                                                                                          \
    }

#define PUT(total, value) total = value
#define ADD(total, value) total += value
#define RAISE(total, value) total = isgreater(value, total) || isnan(value) ? value : total
/* For short rows. A maximum is one instruction, with no branch to foresee, but a NaN would raise its flag. */
#define PUT_FEW PUT
#define ADD_FEW ADD
#define RAISE_FEW(total, value)                                                               \
    do {                                                                                      \
        if (__builtin_expect(isunordered(value, total), 0)) RAISE(total, value);              \
        else total = value > total ? value : total;                                           \
    } while (0)

typedef struct {
    const Kind *kind;
    Source source;
    Block given, table;
    Grid grid;
    /* A row's owner is `row * scale >> 32`. */
    uint64_t scale;
    /* For each chunk: where each owner's picks begin and the last end, and whether they came in that order. */
    uint16_t *starts;
    /* If not, these are in that order. Narrow rows are copied, or each owner would read most cache lines. */
    uint16_t *offsets;
    Source copied;
    npy_intp chunks;
    char *partial;
    npy_intp parts;
} Scatter;

INLINE uint16_t *starts_of(const Scatter *s, npy_intp chunk) { return s->starts + chunk * (s->grid.down + 2); }

/* `starts` has the end of each owner's picks, and gets their start. */
static void copy_by_owner(const Scatter *s, npy_intp first, int count, const uint16_t *owner, uint16_t *starts) {
    const Source given = s->source;
    int64_t places[CHUNK], *picks = (int64_t *)s->copied.picks + first;
    const Block values = rows_in(s->copied.values, first, first + count);
    /* Scattered writes would wait for each cache line in turn. */
    memset(picks, 0, count * sizeof *picks), memset(values.data, 0, count * values.row);
    for (int k = count; k--;) picks[places[k] = --starts[owner[k]]] = index_at(given.picks + (first + k) * given.pick_step);
    const Source chunk = {rows_in(given.values, first, first + count), (const char *)places, sizeof *places};
    s->kind->put(&chunk, (Run){0, count}, values, 0);
}

static void sorting_piece(void *argument, Piece piece) {
    const Scatter s = *(const Scatter *)argument;
    const Range own = range_of(piece, s.chunks, 1);
    const int owners = s.grid.down;
    for (npy_intp chunk = own.start; chunk < own.stop; chunk++) {
        const int count = (int)MIN(CHUNK, s.source.values.rows - chunk * CHUNK);
        const char *picks = s.source.picks + chunk * CHUNK * s.source.pick_step;
        uint16_t owner[CHUNK], *starts = starts_of(&s, chunk);
        for (int k = 0; k < count; k++) {
            const uint64_t row = index_at(picks + k * s.source.pick_step);
            owner[k] = row < (uint64_t)s.table.rows ? row * s.scale >> 32 : 0;
        }
        int descents = 0;
        for (int k = 1; k < count; k++) descents += owner[k] < owner[k - 1];
        if (!descents) {
            for (int k = 0, next = 0; next <= owners; starts[next++] = k)
                while (k < count && owner[k] < next) k += k + 16 < count && owner[k + 16] < next ? 16 : 1;
        } else {
            memset(starts, 0, (owners + 1) * sizeof *starts);
            for (int k = 0; k < count; k++) starts[owner[k]]++;
            for (int next = 1; next <= owners; next++) starts[next] += starts[next - 1];
            if (!s.offsets) copy_by_owner(argument, chunk * CHUNK, count, owner, starts);
            else
                for (int k = count; k--;) s.offsets[chunk * CHUNK + --starts[owner[k]]] = k;
        }
        starts[owners + 1] = !descents;
    }
}

INLINE Run run_of(const Scatter *s, npy_intp chunk, int owner) {
    if (!s->starts) return (Run){0, s->source.values.rows};
    const uint16_t *starts = starts_of(s, chunk);
    const npy_intp first = chunk * CHUNK + starts[owner], count = starts[owner + 1] - starts[owner];
    return starts[s->grid.down + 1] || !s->offsets ? (Run){first, count} : (Run){chunk * CHUNK, count, s->offsets + first};
}

/* What one piece owns. */
typedef struct {
    const Scatter *whole;
    int owner;
    Source source;
    Block table;
    npy_intp top;
} Share;

INLINE const Source *source_of(const Share *share, npy_intp chunk) {
    const Scatter *s = share->whole;
    return s->copied.picks && !starts_of(s, chunk)[s->grid.down + 1] ? &s->copied : &share->source;
}

static void fold_share(const Share *share, Fold *fold, Block table) {
    for (npy_intp chunk = 0; chunk < share->whole->chunks; chunk++)
        fold(source_of(share, chunk), run_of(share->whole, chunk, share->owner), table, share->top);
}

static Block empty_table(const Kind *kind, void *memory, npy_intp rows, npy_intp columns) {
    const Block all = by_rows(memory, kind->partial_size, 1, rows * columns);
    const double empty = kind->empty;
    for (npy_intp k = 0; k < all.columns; k++) set_in(all, 0, k, empty);
    return by_rows(memory, all.size, rows, columns);
}

/* For rows of one float, this is quicker than to count their values. */
static void add_all_in_double(const Share *share) {
    const Kind *kind = share->whole->kind;
    double *wide = (double *)thread_memory(FOR_KERNEL, share->table.rows * sizeof *wide);
    if (!wide) return report_no_memory();
    fold_share(share, kind->fold_partial, empty_table(kind, wide, share->table.rows, 1));
    kind->merge(wide, 0, 1, share->table);
}

static void add_crowded_in_double(const Share *share) {
    const Scatter *whole = share->whole;
    const Block table = share->table;
    const npy_intp n = table.columns, top = share->top, most = MIN(table.rows, share->source.values.rows / CROWDED);
    double *sums = (double *)thread_memory(FOR_KERNEL, most * n * sizeof *sums + table.rows * sizeof(npy_intp));
    if (!sums) return report_no_memory();
    npy_intp *slots = memset(sums + most * n, 0, table.rows * sizeof *slots), crowded = 0;
    for (npy_intp chunk = 0; chunk < whole->chunks; chunk++) {
        const Run run = run_of(whole, chunk, share->owner);
        const Source s = *source_of(share, chunk);
        EACH_PICK(s, run, top, table.rows, { slots[row]++; })
    }
    for (npy_intp row = 0; row < table.rows; row++) slots[row] = slots[row] > CROWDED ? crowded++ : -1;
    if (!crowded) return fold_share(share, whole->kind->fold, table);
    empty_table(whole->kind, sums, crowded, n);
    for (npy_intp chunk = 0; chunk < whole->chunks; chunk++) {
        const Run run = run_of(whole, chunk, share->owner);
        const Source s = *source_of(share, chunk);
        const bool is_contiguous = table.column == 4 && s.values.column == 4;
        EACH_PICK(s, run, top, table.rows, {
            const char *from = address_in(s.values, k, 0);
            char *to = slots[row] < 0 ? address_in(table, row, 0) : (char *)(sums + slots[row] * n);
            fetch_later_row(s.values, run, at, n * s.values.column);
            if (!is_contiguous && slots[row] < 0) FOLD_ROW(float, to, table.column, float, from, s.values.column, n, ADD)
            else if (!is_contiguous) FOLD_ROW(double, to, 8, float, from, s.values.column, n, ADD)
            else if (slots[row] < 0) INDEPENDENT FOLD_ROW(float, to, 4, float, from, 4, n, ADD)
            else INDEPENDENT FOLD_ROW(double, to, 8, float, from, 4, n, ADD)
        })
    }
    for (npy_intp row = 0; row < table.rows; row++)
        if (slots[row] >= 0) whole->kind->merge(sums + slots[row] * n, 0, 1, rows_in(table, row, row + 1));
}

static npy_intp first_row_of(const Scatter *s, int owner) {
    if (!owner || owner == s->grid.down) return owner ? s->table.rows : 0;
    return MIN((npy_intp)((((uint64_t)owner << 32) + s->scale - 1) / s->scale), s->table.rows);
}

static void owner_piece(void *argument, Piece piece) {
    const Scatter *s = argument;
    const int owner = row_in_grid(s->grid, piece).number;
    const npy_intp top = first_row_of(s, owner), bottom = first_row_of(s, owner + 1), count = s->source.values.rows;
    const Range strip = range_of(column_in_grid(s->grid, piece), s->table.columns, 16);
    Share share = {s, owner, s->source, columns_in(rows_in(s->table, top, bottom), strip.start, strip.stop), top};
    share.source.values = columns_in(s->source.values, strip.start, strip.stop);
    if (s->given.data != s->table.data)
        s->kind->copy(columns_in(rows_in(s->given, top, bottom), strip.start, strip.stop), share.table);
    /* In a sum of floats, rounding builds up where many values meet. */
    if (s->kind->partial_size <= s->kind->size || count < MANY_VALUES || s->table.rows > SPARSEST * count)
        fold_share(&share, s->kind->fold, share.table);
    else if (s->table.columns == 1) add_all_in_double(&share);
    else add_crowded_in_double(&share);
}

INLINE double time_for(npy_intp picks, npy_intp row_bytes) { return picks * (NS_PER_PICK + 1.5 * NS_PER_BYTE_READ * row_bytes); }

/* Judged from a sample, since a mistake costs only time. */
static bool looks_sorted(Source s) {
    const npy_intp stride = s.values.rows / 32 + 1;
    for (npy_intp k = stride; k < s.values.rows; k += stride)
        if (index_at(s.picks + k * s.pick_step) < index_at(s.picks + (k - stride) * s.pick_step)) return false;
    return true;
}

/* Owners of rows are more work in all, which a few workers may not repay. */
static bool owners_pay(const Scatter *s, double time, npy_intp row_bytes) {
    const npy_intp count = s->source.values.rows;
    const double folding = time_for(count, row_bytes) * (row_bytes < NARROW_ROW_BYTES ? 1 : 0.6);
    const double more = looks_sorted(s->source) ? count * NS_PER_PICK : count * NS_TO_SORT_A_PICK + folding;
    return (uint64_t)s->table.rows >> 32 == 0 && time + more < 0.8 * time * workers_for_pieces();
}

static bool sort_by_owner(Scatter *s, npy_intp row_bytes) {
    const npy_intp count = s->source.values.rows;
    const bool copies = row_bytes < NARROW_ROW_BYTES;
    s->chunks = rounded_up(count, CHUNK) / CHUNK, s->scale = ((uint64_t)s->grid.down << 32) / s->table.rows;
    const npy_intp room = s->chunks * CHUNK, sorted_bytes = room * (copies ? sizeof(int64_t) + row_bytes : sizeof(uint16_t));
    char *memory = thread_memory(FOR_PIECES, sorted_bytes + s->chunks * (s->grid.down + 2) * sizeof(uint16_t));
    if (!memory) return false;
    s->starts = (uint16_t *)(memory + sorted_bytes);
    if (!copies) s->offsets = (uint16_t *)memory;
    else s->copied = (Source){by_rows(memory + room * sizeof(int64_t), s->table.size, count, s->table.columns), memory, sizeof(int64_t)};
    const int pieces = pieces_for(count * NS_TO_SORT_A_PICK / 2);
    share_pieces((int)MIN(pieces, s->chunks), sorting_piece, s);
    return true;
}

static void fold_by_owners(Scatter *s, double time) {
    const npy_intp row_bytes = s->table.columns * s->table.size;
    const int pieces = pieces_for(time);
    /* Strips of columns need no sorting, and are even whatever the picks. */
    const int across = (int)MAX(MIN(pieces, row_bytes / SHORTEST_STRIP_BYTES), 1);
    const int down = pieces > 1 && owners_pay(s, time, row_bytes) ? (int)MIN(pieces / across, s->table.rows) : 1;
    s->grid = (Grid){down, across}, s->chunks = 1;
    if (down > 1 && !sort_by_owner(s, row_bytes)) return report_no_memory();
    share_pieces(down * across, owner_piece, s);
}

/* Partial tables share no cache line. */
INLINE npy_intp pitch_of_parts(const Scatter *s) { return rounded_up(s->table.rows * s->table.columns, 16); }

static void partial_piece(void *argument, Piece piece) {
    const Scatter *s = argument;
    const Range own = range_of(piece, s->parts, 1);
    for (npy_intp part = own.start; part < own.stop; part++) {
        const Range picks = range_of((Piece){(int)part, (int)s->parts}, s->source.values.rows, 1);
        char *memory = s->partial + part * pitch_of_parts(s) * s->kind->partial_size;
        const Block partial = empty_table(s->kind, memory, s->table.rows, s->table.columns);
        s->kind->fold_partial(&s->source, (Run){picks.start, picks.stop - picks.start}, partial, 0);
    }
}

static void merging_piece(void *argument, Piece piece) {
    const Scatter *s = argument;
    const Range own = range_of(piece, s->table.rows, 1);
    const Block table = rows_in(s->table, own.start, own.stop);
    if (s->given.data != s->table.data) s->kind->copy(rows_in(s->given, own.start, own.stop), table);
    s->kind->merge(s->partial + own.start * table.columns * s->kind->partial_size, pitch_of_parts(s), s->parts, table);
}

static void fold_in_parts(Scatter *s, double time) {
    const npy_intp elements = s->parts * pitch_of_parts(s);
    if (!(s->partial = thread_memory(FOR_PIECES, elements * s->kind->partial_size))) return report_no_memory();
    const int folders = pieces_for(time), mergers = pieces_for((double)elements);
    share_pieces((int)MIN(folders, s->parts), partial_piece, s);
    share_pieces((int)MIN(mergers, s->table.rows), merging_piece, s);
}

INLINE double time_of_call(const Kind *kind, char **args, const npy_intp *sizes) {
    const npy_intp row_bytes = sizes[2] * kind->size;
    return time_for(sizes[1], row_bytes) + (args[2] == args[3] ? 0 : NS_PER_BYTE_READ * sizes[3] * row_bytes);
}

INLINE void scatter(const Kind *kind, char **args, const npy_intp *sizes, const npy_intp *steps) {
    const npy_intp count = sizes[1], n = sizes[2], rows = sizes[3], size = kind->size;
    if (!n || !rows) return;
    const double time = time_of_call(kind, args, sizes);
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Source source = {{args[0] + r * steps[0], size, count, n, steps[4], steps[5]}, args[1] + r * steps[1], steps[6]};
        const Block given = {args[2] + r * steps[2], size, rows, n, steps[7], steps[8]};
        const Block table = {args[3] + r * steps[3], size, rows, n, steps[9], steps[10]};
        if (count < MANY_VALUES && time < 2 * PIECE_NS) {
            if (given.data != table.data) kind->copy(given, table);
            kind->fold(&source, (Run){0, count}, table, 0);
            continue;
        }
        /* Not from `time`: whether a table is folded in place must not change a bit. */
        const npy_intp parts = MIN(count / rows / VALUES_FOR_A_PARTIAL_ROW, (npy_intp)(time_for(count, n * size) / PART_NS));
        Scatter s = {kind, source, given, table, .parts = MIN(parts, MOST_PARTS)};
        (kind->fold_partial && parts >= FEWEST_PARTS ? fold_in_parts : fold_by_owners)(&s, time);
    }
}

#define KERNEL(name, ...)                                                                  \
    static const Kind name##_kind = {__VA_ARGS__};                                         \
    static LOOP(name##_in_turn) { scatter(&name##_kind, args, sizes, steps); }             \
    static LOOP(name) {                                                                    \
        const double each = time_of_call(&name##_kind, args, sizes);                       \
        share_batch((Batch){name##_in_turn, 4, 3, args, sizes, steps}, each, each);        \
    }

#define PUT_ROWS(letter, T)        \
    COPY(copy_##letter, T)         \
    FOLD(put_##letter, T, T, PUT)  \
    KERNEL(put_rows_##letter, sizeof(T), copy_##letter, put_##letter, put_##letter)
#define ROW_KERNELS(letter, T)     \
    PUT_ROWS(letter, T)            \
    FOLD(add_##letter, T, T, ADD)  \
    KERNEL(add_rows_##letter, sizeof(T), copy_##letter, put_##letter, add_##letter)
#define REAL_KERNEL(name, letter, T, fold, fold_partial, Partial, empty)                       \
    FOLD(name##_##letter, T, T, fold)                                                          \
    MERGE(name##_merge_##letter, Partial, T, fold)                                             \
    KERNEL(name##_rows_##letter, sizeof(T), copy_##letter, put_##letter, name##_##letter, fold_partial, sizeof(Partial), empty, \
           name##_merge_##letter)

ROW_KERNELS(b, npy_bool)
ROW_KERNELS(i, int)
ROW_KERNELS(q, int64_t)
ROW_KERNELS(F, float _Complex)
ROW_KERNELS(D, double _Complex)
PUT_ROWS(f, float)
PUT_ROWS(d, double)
FOLD(add_widened, double, float, ADD)
REAL_KERNEL(add, f, float, ADD, add_widened, double, -0.0)
REAL_KERNEL(add, d, double, ADD, add_d, double, -0.0)
REAL_KERNEL(max, f, float, RAISE, max_f, float, -INFINITY)
REAL_KERNEL(max, d, double, RAISE, max_d, double, -INFINITY)

#define SIGNATURE "(k,n),(k),(m,n)->(m,n)"
#define ROW_LOOPS(letter, type)                                         \
    {"put_rows", SIGNATURE, 3, type "q" type type, put_rows_##letter},  \
    {"add_rows", SIGNATURE, 3, type "q" type type, add_rows_##letter}

const Loop scatter_loops[] = {
    ROW_LOOPS(b, "?"), ROW_LOOPS(i, "i"), ROW_LOOPS(q, "q"), ROW_LOOPS(f, "f"),
    ROW_LOOPS(d, "d"), ROW_LOOPS(F, "F"), ROW_LOOPS(D, "D"),
    BOTH(max_rows, SIGNATURE, 3, "fqff", "dqdd"),
    {NULL},
};
