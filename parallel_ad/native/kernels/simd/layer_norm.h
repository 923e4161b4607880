/* Layer normalisation with its weight and bias. kernels/layer_norm.py says what each computes. */

/* Names a contiguous row of operand k: the r-th along its axis `axis`. */
#define DENSE_ROW(name, k, r, axis)                                   \
    char *const name = operand[k].data + (r) * operand[k].step[axis]; \
    const npy_intp name##_step = SIZE

/* `steps` has each operand's along its rows. */
static bool F(start_layer_norm)(npy_intp n, const npy_intp steps[5], Operand settings,
                                npy_intp given, double *eps) {
    bool dense = n > 0;
    for (int k = 0; k < 5; k++) dense &= steps[k] == SIZE;
    return require(dense, "contiguous rows") && read_settings(settings, given, 1, eps);
}

BLOCK_LOOP(layer_norm, 2, 1, 1, 1, 2) {
    const npy_intp n = size[1];
    const npy_intp steps[] = {operand[0].step[1], operand[1].step[0], operand[2].step[0],
                              operand[4].step[1], SIZE};
    double eps;
    if (!F(start_layer_norm)(n, steps, operand[3], size[2], &eps)) return;
    DENSE_ROW(weight, 1, 0, 0); DENSE_ROW(bias, 2, 0, 0);
    for (npy_intp r = 0; r < size[0]; r++) {
        DENSE_ROW(x, 0, r, 0); DENSE_ROW(y, 4, r, 0);
        F(normalize_row)(x, x_step, y, y_step, n, eps);
        ALONG_ROW(PUT(y, GET(y, 0) * GET(weight, 0) + GET(bias, 0)));
    }
}

BLOCK_LOOP(layer_norm_grad, 2, 2, 1, 1, 2, 3) {
    enum { ROWS_IN_SUM = 32 }; /* Adding these up apart keeps long sums accurate. */
    const npy_intp n = size[1], vectors = ceiling(n, LANES);
    const npy_intp steps[] = {operand[0].step[1], operand[1].step[1], operand[2].step[0],
                              operand[4].step[1], operand[5].step[2]};
    double eps;
    if (!F(start_layer_norm)(n, steps, operand[3], size[2], &eps) || !require(size[3] == 1, "one part")) return;
    V *const sums = (V *)thread_memory(FOR_KERNEL, 2 * vectors * sizeof(V));
    if (!sums) return report_no_memory();
    DENSE_ROW(weight, 2, 0, 0); DENSE_ROW(in_weight, 5, 0, 1); DENSE_ROW(in_bias, 5, 1, 1);
    memset(in_weight, 0, n * SIZE), memset(in_bias, 0, n * SIZE);
    for (npy_intp first = 0; first < size[0]; first += ROWS_IN_SUM) {
        memset(sums, 0, 2 * vectors * sizeof(V));
        for (npy_intp r = first; r < MIN(first + ROWS_IN_SUM, size[0]); r++) {
            DENSE_ROW(grad, 0, r, 0); DENSE_ROW(x, 1, r, 0); DENSE_ROW(out, 4, r, 0);
            F(normalize_row)(x, x_step, out, out_step, n, eps);
            ALONG_ROW(const V g = GET(grad, 0);
                      sums[i / LANES] += F(weighted)(g, GET(out, 0)), sums[vectors + i / LANES] += g;
                      PUT(out, F(weighted)(g, GET(weight, 0))));
            F(normalize_grad_row)(out, out_step, x, x_step, out, out_step, n, eps);
        }
        ALONG_ROW(PUT(in_weight, GET(in_weight, 0) + sums[i / LANES]);
                  PUT(in_bias, GET(in_bias, 0) + sums[vectors + i / LANES]));
    }
}
