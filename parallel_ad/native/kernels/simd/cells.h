/* One step of a recurrent layer, without its matrix products. ops/cells.py says what each computes. */

#define GATE(row, k) F(load)(row + k * row##_apart + i * row##_step, row##_step, left, 0)
#define PUT_GATE(row, k, v) F(store)(row + k * row##_apart + i * row##_step, row##_step, left, v)
/* ROW, for an operand with an axis of gates before the row's. */
#define GATES(name, k, operands, core) \
    ROW(name, k, operands, core + 1);  \
    const npy_intp name##_apart = steps[operands + core]

INLINE V F(tanh)(V x) {
    const V small = F(decayed)(2 * x), s = x * x;
    /* Near zero, where 1 - small cancels, Lambert's continued fraction. */
    const MASK near = s < (T)0.25;
    const V above = F(choose)(x > 0, 1 - small, small - 1);
    return F(choose)(near, x * (((s + 378) * s + 17325) * s + 135135), above) /
           F(choose)(near, ((28 * s + 3150) * s + 62370) * s + 135135, 1 + small);
}

static LOOP(F(lstm_cell)) {
    for (npy_intp r = 0, n = sizes[2]; r < sizes[0]; r++) {
        GATES(z, 0, 4, 0); ROW(before, 1, 4, 2); ROW(hidden, 2, 4, 3); ROW(cell, 3, 4, 4);
        ALONG_ROW(V c = F(logistic)(GATE(z, 1)) * GET(before, 0) +
                        F(logistic)(GATE(z, 0)) * F(tanh)(GATE(z, 2));
                  PUT(cell, c); PUT(hidden, F(logistic)(GATE(z, 3)) * F(tanh)(c)));
    }
    F(forget_flags)();
}

static LOOP(F(lstm_cell_grad)) {
    for (npy_intp r = 0, n = sizes[2]; r < sizes[0]; r++) {
        GATES(z, 0, 7, 0); ROW(before, 1, 7, 2); ROW(cell, 2, 7, 3);
        ROW(in_hidden, 3, 7, 4); ROW(in_cell, 4, 7, 5); GATES(in_z, 5, 7, 6); ROW(in_before, 6, 7, 8);
        ALONG_ROW(
            V admit = GATE(z, 0), forget = GATE(z, 1), candidate = GATE(z, 2), emit = GATE(z, 3);
            V c = GET(cell, 0), dh = GET(in_hidden, 0);
            V dc = GET(in_cell, 0) + F(weighted)(dh, F(logistic)(emit) * F(tanh_slope)(c));
            PUT_GATE(in_z, 0, F(weighted)(dc, F(tanh)(candidate) * F(sigmoid_slope)(admit)));
            PUT_GATE(in_z, 1, F(weighted)(dc, GET(before, 0) * F(sigmoid_slope)(forget)));
            PUT_GATE(in_z, 2, F(weighted)(dc, F(logistic)(admit) * F(tanh_slope)(candidate)));
            PUT_GATE(in_z, 3, F(weighted)(dh, F(tanh)(c) * F(sigmoid_slope)(emit)));
            PUT(in_before, F(weighted)(dc, F(logistic)(forget))));
    }
    F(forget_flags)();
}

static LOOP(F(gru_cell)) {
    for (npy_intp r = 0, n = sizes[2]; r < sizes[0]; r++) {
        GATES(u, 0, 4, 0); GATES(v, 1, 4, 2); ROW(before, 2, 4, 4); ROW(hidden, 3, 4, 5);
        ALONG_ROW(V new = F(tanh)(GATE(u, 2) + F(logistic)(GATE(u, 0) + GATE(v, 0)) * GATE(v, 2));
                  PUT(hidden, new + F(logistic)(GATE(u, 1) + GATE(v, 1)) * (GET(before, 0) - new)));
    }
    F(forget_flags)();
}

static LOOP(F(gru_cell_grad)) {
    for (npy_intp r = 0, n = sizes[2]; r < sizes[0]; r++) {
        GATES(u, 0, 7, 0); GATES(v, 1, 7, 2); ROW(before, 2, 7, 4); ROW(in_hidden, 3, 7, 5);
        GATES(in_u, 4, 7, 6); GATES(in_v, 5, 7, 8); ROW(in_before, 6, 7, 10);
        ALONG_ROW(
            V reset = GATE(u, 0) + GATE(v, 0), update = GATE(u, 1) + GATE(v, 1);
            V kept = F(logistic)(reset), total = GATE(u, 2) + kept * GATE(v, 2);
            V dh = GET(in_hidden, 0), gap = GET(before, 0) - F(tanh)(total);
            V in_total = F(weighted)(dh, F(logistic)(-update) * F(tanh_slope)(total));
            V in_reset = F(weighted)(in_total, GATE(v, 2) * F(sigmoid_slope)(reset));
            V in_update = F(weighted)(dh, gap * F(sigmoid_slope)(update));
            PUT_GATE(in_u, 0, in_reset); PUT_GATE(in_u, 1, in_update); PUT_GATE(in_u, 2, in_total);
            PUT_GATE(in_v, 0, in_reset); PUT_GATE(in_v, 1, in_update);
            PUT_GATE(in_v, 2, F(weighted)(in_total, kept));
            PUT(in_before, F(weighted)(dh, F(logistic)(update))));
    }
    F(forget_flags)();
}
