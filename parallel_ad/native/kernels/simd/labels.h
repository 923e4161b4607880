/* The log-probability of each row's label. kernels/labels.py says what each kernel computes. */

#define LABELLED_ROW(r)                                                               \
    const npy_intp n = size[1], x_step = operand[0].step[1];                          \
    const char *x = operand[0].data + r * operand[0].step[0];                         \
    const npy_intp label = clamped(*(int64_t *)(operand[1].data + r * operand[1].step[0]), n - 1)

BLOCK_LOOP(label_log_probability, 2, 1, 1) {
    for (npy_intp r = 0; r < size[0] && require(size[1], "a class"); r++) {
        LABELLED_ROW(r);
        const T shift = F(shift_of)(x, x_step, n);
        *(T *)(operand[2].data + r * operand[2].step[0]) =
            *(const T *)(x + label * x_step) - shift - F(log_total)(x, x_step, n, shift);
    }
}

BLOCK_LOOP(label_log_probability_grad, 2, 1, 1, 2) {
    for (npy_intp r = 0; r < size[0] && require(size[1], "a class"); r++) {
        LABELLED_ROW(r);
        char *out = operand[3].data + r * operand[3].step[0];
        const npy_intp out_step = operand[3].step[1];
        const T grad = *(T *)(operand[2].data + r * operand[2].step[0]);
        if (grad == 0) {
            ALONG_ROW(PUT(out, (V){0}));
            continue;
        }
        const T shift = F(shift_of)(x, x_step, n);
        ALONG_ROW(PUT(out, F(exp_of_negative)(GET(x, -INFINITY) - shift)));
        /* One less the label's probability would cancel, so the others are added up alone. */
        T *const own = (T *)(out + label * out_step), kept = *own;
        *own = 0;
        const T others = F(reduce_row)(out, out_step, n, 0, F(plus)), total = others + kept;
        const V scale = F(splat)(total == 0 ? 0 : -grad / total);
        ALONG_ROW(PUT(out, GET(out, 0) * scale));
        *own = total == 0 ? grad : grad * (others / total);
    }
}
