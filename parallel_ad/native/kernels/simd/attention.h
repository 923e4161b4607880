/* Attention, a block of queries and a block of keys at a time. kernels/attention.py defines it.

   Scores are held transposed, with a query in each lane. A softmax then needs no sum across
   lanes, and keys and values are read where they lie. */

#ifndef QUERIES
#define QUERIES 64
#define KEYS 64
/* Vectors in a row of a block. */
#define ACROSS (QUERIES / LANES)
#define BLOCK_OF(vectors) (Matrix){(char *)(vectors), QUERIES * SIZE, SIZE}
#define EACH_LANE_GROUP(rows, used) \
    for (npy_intp v = 0; v < (used); v++) for (npy_intp at = v; at < (rows) * ACROSS; at += ACROSS)

/* The queries' gradient is a sum over at most so many spans of keys, which workers can so share. */
#define MOST_SPANS 16
#define SHORTEST_SPAN (4 * KEYS)
#define MOST_TERM_BYTES (32 << 20)

typedef struct {
    npy_intp queries, keys, depth, width;
    Matrix q, k, v, allowed, bias;
    /* Query i sees the keys up to i + horizon. */
    npy_intp horizon;
    double scale;
} Head;

INLINE Matrix matrix_of(Operand x, npy_intp b, npy_intp h) {
    return (Matrix){x.data + b * x.step[0] + h * x.step[1], x.step[2], x.step[3]};
}

INLINE char *row_in(Operand x, npy_intp b, npy_intp h, npy_intp i) {
    return x.data + b * x.step[0] + h * x.step[1] + i * x.step[2];
}

/* `size` is (batch, heads, queries, depth, keys, width). */
INLINE Head head_of(const npy_intp *size, const Operand *operand, const double *settings,
                    npy_intp b, npy_intp h) {
    Matrix x[5];
    for (int k = 0; k < 5; k++) x[k] = matrix_of(operand[k], b, h);
    return (Head){size[2], size[4], size[3], size[5], x[0], x[1], x[2], x[3], x[4],
                  settings[1], settings[0]};
}

INLINE npy_intp span_for(npy_intp keys) { return MAX(ceiling(keys, MOST_SPANS * KEYS) * KEYS, SHORTEST_SPAN); }

INLINE double head_time(const npy_intp *size, npy_intp itemsize) {
    return 0.3 * NS_PER_MULTIPLY_ADD * itemsize * size[2] * size[4] * (size[3] + size[5] + 16);
}

typedef struct {
    const npy_intp *size;
    const Operand *operand;
    double settings[2];
    /* The pieces of one head. */
    int parts;
    /* Where those of the gradient leave each span's term for the queries. */
    void *terms;
    npy_intp head;
} Attention;
#endif

/* c (+)= a @ b, where the rows of b are `pitch` whole vectors apart. */
static void F(block_product)(npy_intp m, npy_intp k, npy_intp n, Matrix a, const V *b,
                             npy_intp pitch, Matrix c, bool adds, bool zeros_win) {
    for (npy_intp j = 0; j < n; j += PANEL)
        F(strip)(&(Strip){m, MIN(PANEL, n - j), k, a, from(c, 0, j), b + j / LANES, NULL, pitch,
                          adds, zeros_win, .taps = &only_tap, .tap_count = 1});
}

/* Some rows of `x` as the columns of a block, with zeros in the unused lanes. */
static void F(into_lanes)(npy_intp rows, npy_intp columns, Matrix x, V *block) {
    for (npy_intp j = 0; rows % LANES && j < columns; j++) block[j * ACROSS + rows / LANES] = (V){0};
    F(copy_matrix)(rows, columns, x, transposed(BLOCK_OF(block)));
}

/* What the masks add to `count` scores: -inf hides one, whatever it is. */
INLINE V F(mask_of)(Matrix allowed, Matrix bias, npy_intp count) {
    return F(choose)(F(load_flags)(allowed.data, allowed.column, MIN(count, LANES)),
                     F(load)(bias.data, bias.column, count, 0), F(splat)(-INFINITY));
}

/* The scores of `rows` queries from i, which `queries` holds scaled, for `keys` keys from j.
   False if all are masked. `spare` has room for two blocks. */
static bool F(scores)(const Head *head, npy_intp i, npy_intp rows, npy_intp j, npy_intp keys,
                      const V *queries, V *scores, V *spare) {
    const Matrix allowed = from(head->allowed, i, j), bias = from(head->bias, i, j);
    const npy_intp used = ceiling(rows, LANES);
    const bool by_key = rows == 1 || (!allowed.row && !bias.row);
    T *masks = (T *)(spare + KEYS * ACROSS);
    MASK seen = {0}, changed = {0};
    for (npy_intp r = 0; r < (by_key ? 1 : rows); r++)
        for (npy_intp at = 0; at < keys; at += LANES) {
            const V mask = F(mask_of)(from(allowed, r, at), from(bias, r, at), keys - at);
            const MASK real = F(lane_numbers)() < (BITS)(keys - at);
            seen |= real & (mask != -INFINITY), changed |= real & (mask != 0);
            *(V *)(masks + r * KEYS + at) = mask;
        }
    if (!F(any)(seen)) return false;
    F(block_product)(keys, head->depth, used * LANES, from(head->k, j, 0), queries, ACROSS,
                     BLOCK_OF(scores), false, false);
    if (F(any)(changed)) {
        if (!by_key) F(into_lanes)(rows, keys, DENSE(masks, KEYS), spare);
        EACH_LANE_GROUP(keys, used) {
            const V mask = by_key ? F(splat)(masks[at / ACROSS]) : spare[at];
            scores[at] = F(choose)(mask == -INFINITY, mask, scores[at] + mask);
        }
    }
    for (npy_intp key = clamped(i + head->horizon + 1 - j, keys); key < keys; key++)
        for (npy_intp v = 0; v < used; v++) {
            const MASK early = F(lane_numbers)() < (BITS)(j + key - head->horizon - i - v * LANES);
            scores[key * ACROSS + v] = F(choose)(early, F(splat)(-INFINITY), scores[key * ACROSS + v]);
        }
    return true;
}

/* Rows that lie far apart, as those of one head among many do, crowd a few sets of the cache. */
static Matrix F(drawn_together)(npy_intp rows, npy_intp columns, Matrix x, V *room) {
    if (x.column == SIZE && x.row == columns * SIZE) return x;
    F(copy_matrix)(rows, columns, x, DENSE(room, columns));
    return DENSE(room, columns);
}

/* The largest of `least` and of a vector in each row of a block. It passes over NaN. */
INLINE V F(column_above)(const V *column, npy_intp rows, V least) {
    V tops[4] = {least, least, least, least};
    for (; rows >= 4; rows -= 4, column += 4 * ACROSS)
        UNROLLED for (int k = 0; k < 4; k++) tops[k] = F(above)(column[k * ACROSS], tops[k]);
    for (; rows--; column += ACROSS) tops[0] = F(above)(*column, tops[0]);
    return F(above)(F(above)(tops[0], tops[1]), F(above)(tops[2], tops[3]));
}

/* A part takes every so many blocks of queries, since later ones may see more keys. */
static void F(attend_head)(Head head, Piece part, V *memory, Matrix out, Matrix shifts, Matrix scales) {
    const npy_intp depth = head.depth, width = head.width;
    V *scores = memory, *spare = scores + KEYS * ACROSS, *queries = spare + 2 * KEYS * ACROSS;
    V *mixed = queries + depth * ACROSS, *room = mixed + width * ACROSS;
    head.k = F(drawn_together)(head.keys, depth, head.k, room);
    head.v = F(drawn_together)(head.keys, width, head.v, room + head.keys * ceiling(depth, LANES));
    for (npy_intp i = part.number * QUERIES; i < head.queries; i += part.count * QUERIES) {
        const npy_intp rows = MIN(QUERIES, head.queries - i), used = ceiling(rows, LANES);
        const npy_intp visible = clamped(i + rows + head.horizon, head.keys);
        V largest[ACROSS], shift[ACROSS] = {0}, total[ACROSS] = {0};
        for (npy_intp v = 0; v < used; v++) largest[v] = F(splat)(-INFINITY);
        F(into_lanes)(rows, depth, from(head.q, i, 0), queries);
        EACH_LANE_GROUP(depth, used) queries[at] *= (T)head.scale;
        memset(mixed, 0, width * ACROSS * sizeof(V));
        for (npy_intp j = 0; j < visible; j += KEYS) {
            const npy_intp keys = MIN(KEYS, visible - j), end = keys * ACROSS;
            if (!F(scores)(&head, i, rows, j, keys, queries, scores, spare)) continue;
            for (npy_intp v = 0; v < used; v++) {
                const V top = F(column_above)(scores + v, keys, largest[v]);
                const V by = shift[v] = F(choose)(top == -INFINITY, (V){0}, top);
                if (j && F(any)(top != largest[v])) {
                    const V fade = F(exp_of_negative)(largest[v] - by);
                    for (npy_intp at = v; at < width * ACROSS; at += ACROSS)
                        mixed[at] = F(weighted)(fade, mixed[at]);
                    total[v] *= fade;
                }
                V sum = {0};
                for (npy_intp at = v; at < end; at += ACROSS)
                    sum += scores[at] = F(exp_of_negative)(scores[at] - by);
                total[v] += sum, largest[v] = top;
            }
            F(block_product)(width, keys, used * LANES, transposed(from(head.v, j, 0)), scores,
                             ACROSS, BLOCK_OF(mixed), true, true);
        }
        for (npy_intp v = 0; v < used; v++) {
            total[v] = F(choose)(total[v] == 0, (V){0}, 1 / total[v]);
            F(store)(from(shifts, i + v * LANES, 0).data, shifts.row, rows - v * LANES, shift[v]);
            F(store)(from(scales, i + v * LANES, 0).data, scales.row, rows - v * LANES, total[v]);
        }
        EACH_LANE_GROUP(width, used) mixed[at] *= total[v];
        F(copy_matrix)(width, rows, BLOCK_OF(mixed), transposed(from(out, i, 0)));
    }
}

#define COLUMN_OF(k) (Matrix){row_in(operand[k], b, h, 0), operand[k].step[2], 0}

static void F(attend_piece)(void *argument, Piece piece) {
    const Attention *call = argument;
    const npy_intp *size = call->size, depth = size[3], keys = size[4], width = size[5];
    const Operand *operand = call->operand;
    const npy_intp vectors = (3 * KEYS + depth + width) * ACROSS +
                             keys * (ceiling(depth, LANES) + ceiling(width, LANES));
    V *memory = (V *)thread_memory(FOR_KERNEL, vectors * sizeof(V));
    if (!memory) return report_no_memory();
    const Grid grid = {call->parts, piece.count / call->parts};
    const Piece later_first = {call->parts - 1 - row_in_grid(grid, piece).number, call->parts};
    EACH_RUN(column_in_grid(grid, piece), size[0], size[1], b, first, stop)
        for (npy_intp h = first; h < stop; h++)
            F(attend_head)(head_of(size, operand, call->settings, b, h), later_first, memory,
                           matrix_of(operand[6], b, h), COLUMN_OF(7), COLUMN_OF(8));
}

BLOCK_LOOP(attend, 4, 4, 4, 4, 4, 1, 4, 3, 3) {
    Attention call = {size, operand};
    const npy_intp heads = size[0] * size[1];
    if (!read_settings(operand[5], size[6], 2, call.settings) || !heads) return;
    const int pieces = pieces_for(heads * head_time(size, SIZE));
    call.parts = (int)MAX(MIN(pieces / heads, size[2] / QUERIES), 1);
    share_pieces(call.parts * (int)MIN(pieces, heads), F(attend_piece), &call);
}

/* Rows of `x`, each times its factor, padded with zeros to whole vectors. */
static void F(scaled_rows)(npy_intp rows, npy_intp n, Matrix x, Matrix factors, V *to) {
    for (npy_intp r = 0; r < rows; r++) {
        const char *row = from(x, r, 0).data;
        const npy_intp row_step = x.column;
        const V factor = F(splat)(ELEMENT(factors, r, 0));
        ALONG_ROW(*to++ = F(weighted)(GET(row, 0), factor));
    }
}

static void F(store_queries)(const Head *head, npy_intp rows, V *sums, Matrix in_q) {
    EACH_LANE_GROUP(head->depth, ceiling(rows, LANES)) sums[at] *= (T)head->scale;
    F(copy_matrix)(head->depth, rows, BLOCK_OF(sums), transposed(in_q));
}

/* For the keys in `own`, which are whole spans. If there are `terms`, each span's for the queries goes
   there, as a block of lanes for each block of queries. Else their sum goes to `in_q`.

   The weights are found again from the shifts. Their scales go into the gradient instead. */
static void F(attend_head_grad)(Head head, Range own, V *terms, V *memory, Matrix grad, Matrix out,
                                Matrix shifts, Matrix scales, Matrix in_q, Matrix in_k, Matrix in_v) {
    const npy_intp span = span_for(head.keys);
    if (terms) terms += own.start / span * ceiling(head.queries, QUERIES) * head.depth * ACROSS;
    head.keys = own.stop - own.start, head.horizon -= own.start;
    head.k = from(head.k, own.start, 0), head.v = from(head.v, own.start, 0);
    head.allowed = from(head.allowed, 0, own.start), head.bias = from(head.bias, 0, own.start);
    const npy_intp depth = head.depth, width = head.width;
    const npy_intp deep = ceiling(depth, LANES), wide = ceiling(width, LANES);
    V *weights = memory, *slopes = weights + KEYS * ACROSS, *queries = slopes + 2 * KEYS * ACROSS;
    V *q_sums = queries + depth * ACROSS, *q_term = q_sums + depth * ACROSS, *grads = q_term + depth * ACROSS;
    V *query_rows = grads + width * ACROSS, *grad_rows = query_rows + QUERIES * deep;
    V *k_sums = grad_rows + QUERIES * wide, *v_sums = k_sums + head.keys * deep;
    V *room = v_sums + head.keys * wide;
    const Matrix k_total = DENSE(k_sums, deep * LANES), v_total = DENSE(v_sums, wide * LANES);
    const T scale = head.scale;
    head.k = F(drawn_together)(head.keys, depth, head.k, room);
    head.v = F(drawn_together)(head.keys, width, head.v, room + head.keys * deep);
    memset(k_sums, 0, head.keys * (deep + wide) * sizeof(V));
    for (npy_intp i = 0; i < head.queries; i += QUERIES) {
        const npy_intp rows = MIN(QUERIES, head.queries - i), used = ceiling(rows, LANES);
        const npy_intp visible = clamped(i + rows + head.horizon, head.keys);
        V shift[ACROSS], factor[ACROSS], mean[ACROSS] = {0};
        if (terms && !visible) continue;
        for (npy_intp v = 0, at = i; v < used; v++, at += LANES) {
            shift[v] = F(load)(from(shifts, at, 0).data, shifts.row, i + rows - at, 0);
            factor[v] = F(load)(from(scales, at, 0).data, scales.row, i + rows - at, 0);
        }
        F(into_lanes)(rows, depth, from(head.q, i, 0), queries);
        F(into_lanes)(rows, width, from(grad, i, 0), grads);
        F(into_lanes)(rows, width, from(out, i, 0), grad_rows);
        EACH_LANE_GROUP(depth, used) queries[at] *= scale;
        EACH_LANE_GROUP(width, used) {
            grads[at] = F(weighted)(grads[at], factor[v]);
            mean[v] += F(mutual)(grads[at], grad_rows[at]);
        }
        F(scaled_rows)(rows, depth, from(head.q, i, 0), (Matrix){(char *)&scale}, query_rows);
        F(scaled_rows)(rows, width, from(grad, i, 0), from(scales, i, 0), grad_rows);
        memset(q_sums, 0, depth * ACROSS * sizeof(V));
        for (npy_intp first = 0; first < visible; first += span) {
            const npy_intp block = first / span * ceiling(head.queries, QUERIES) + i / QUERIES;
            V *const term = terms ? terms + block * depth * ACROSS : first ? q_term : q_sums;
            if (term != q_sums) memset(term, 0, depth * ACROSS * sizeof(V));
            for (npy_intp j = first; j < MIN(first + span, visible); j += KEYS) {
                const npy_intp keys = MIN(KEYS, visible - j);
                if (!F(scores)(&head, i, rows, j, keys, queries, weights, slopes)) continue;
                F(block_product)(keys, width, used * LANES, from(head.v, j, 0), grads, ACROSS,
                                 BLOCK_OF(slopes), false, true);
                EACH_LANE_GROUP(keys, used) {
                    weights[at] = F(exp_of_negative)(weights[at] - shift[v]);
                    slopes[at] = F(mutual)(weights[at], slopes[at] - mean[v]);
                }
                F(block_product)(keys, rows, wide * LANES, BLOCK_OF(weights), grad_rows, wide,
                                 from(v_total, j, 0), true, true);
                F(block_product)(keys, rows, deep * LANES, BLOCK_OF(slopes), query_rows, deep,
                                 from(k_total, j, 0), true, true);
                F(block_product)(depth, keys, used * LANES, transposed(from(head.k, j, 0)), slopes,
                                 ACROSS, BLOCK_OF(term), true, true);
            }
            if (term == q_term) EACH_LANE_GROUP(depth, used) q_sums[at] += term[at];
        }
        if (!terms) F(store_queries)(&head, rows, q_sums, from(in_q, i, 0));
    }
    F(copy_matrix)(head.keys, depth, k_total, from(in_k, own.start, 0));
    F(copy_matrix)(head.keys, width, v_total, from(in_v, own.start, 0));
}

/* A share of all heads, or with `terms` a share of the keys of one. */
static void F(attend_grad_piece)(void *argument, Piece piece) {
    const Attention *call = argument;
    const npy_intp *size = call->size, depth = size[3], keys = size[4], width = size[5];
    const Operand *operand = call->operand;
    const npy_intp vectors = (3 * KEYS + 3 * depth + width) * ACROSS +
                             (QUERIES + 2 * keys) * (ceiling(depth, LANES) + ceiling(width, LANES));
    V *memory = (V *)thread_memory(FOR_KERNEL, vectors * sizeof(V));
    if (!memory) return report_no_memory();
    const Range heads = call->terms ? (Range){call->head, call->head + 1} : range_of(piece, size[0] * size[1], 1);
    const Range own = call->terms ? range_of(piece, keys, span_for(keys)) : (Range){0, keys};
    for (npy_intp head = heads.start; head < heads.stop; head++) {
        const npy_intp b = head / size[1], h = head % size[1];
        F(attend_head_grad)(head_of(size, operand, call->settings, b, h), own, call->terms, memory,
                            matrix_of(operand[5], b, h), matrix_of(operand[6], b, h), COLUMN_OF(7), COLUMN_OF(8),
                            matrix_of(operand[10], b, h), matrix_of(operand[11], b, h), matrix_of(operand[12], b, h));
    }
}

/* Adds the spans' terms in order, for a share of one head's queries. */
static void F(add_spans)(void *argument, Piece piece) {
    const Attention *call = argument;
    const npy_intp b = call->head / call->size[1], h = call->head % call->size[1];
    const Head head = head_of(call->size, call->operand, call->settings, b, h);
    const npy_intp span = span_for(head.keys), block = head.depth * ACROSS, apart = ceiling(head.queries, QUERIES) * block;
    const Range own = range_of(piece, head.queries, QUERIES);
    for (npy_intp i = own.start; i < own.stop; i += QUERIES) {
        const npy_intp rows = MIN(QUERIES, head.queries - i), visible = clamped(i + rows + head.horizon, head.keys);
        V *const sums = (V *)call->terms + i / QUERIES * block;
        if (!visible) memset(sums, 0, block * sizeof(V));
        for (npy_intp k = 1; k * span < visible; k++)
            EACH_LANE_GROUP(head.depth, ceiling(rows, LANES)) sums[at] += sums[k * apart + at];
        F(store_queries)(&head, rows, sums, from(matrix_of(call->operand[10], b, h), i, 0));
    }
}

BLOCK_LOOP(attend_grad, 4, 4, 4, 4, 4, 4, 4, 3, 3, 1, 4, 4, 4) {
    Attention call = {size, operand};
    if (!read_settings(operand[9], size[6], 2, call.settings)) return;
    const npy_intp heads = size[0] * size[1], spans = ceiling(size[4], span_for(size[4]));
    const double each = 2.5 * head_time(size, SIZE);
    const int by_heads = pieces_up_to(heads * each, heads), by_keys = pieces_up_to(each, spans);
    const size_t bytes = spans * ceiling(size[2], QUERIES) * size[3] * QUERIES * SIZE;
    if (by_keys <= MAX(by_heads, 1) || bytes > MOST_TERM_BYTES || !(call.terms = thread_memory(FOR_PIECES, bytes)))
        return share_pieces(by_heads, F(attend_grad_piece), &call);
    for (; call.head < heads; call.head++) {
        share_pieces(by_keys, F(attend_grad_piece), &call);
        share_pieces(pieces_up_to(NS_PER_BYTE_READ * bytes, size[2] / QUERIES), F(add_spans), &call);
    }
}
