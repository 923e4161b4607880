/* Every SIMD kernel: first the templates, for one element type T, and then their loops. */
#ifdef T
#include "vector.h"
#include "elementwise.h"
#include "rows.h"
#include "layer_norm.h"
#include "labels.h"
#include "activations.h"
#include "matmul.h"
#include "product_pieces.h"
#include "products.h"
#include "sparse.h"
#include "strip.h"
#include "triangles.h"
#include "attention.h"
#include "depthwise.h"
#include "filters.h"
#include "winograd.h"
#include "few_filters.h"
#include "filters_grad.h"
#include "convolution.h"
#include "channels.h"
#include "cells.h"
#else

const BlockRoutines BLOCKS[2] = {ROUTINES_ON_BLOCKS(f, VECTOR_BYTES / 4), ROUTINES_ON_BLOCKS(d, VECTOR_BYTES / 8)};

#define HEADS "(b,h,m,d),(b,h,n,d),(b,h,n,e),(b,h,m,n),(b,h,m,n),"
#define ACTIVATION_ROWS(name)                                                              \
    BOTH(name, NULL, 1, "ff", "dd"), BOTH(name##_grad, NULL, 2, "fff", "ddd"),             \
    BOTH(channel_##name, "(n,c,p),(n,c),(n,c),(n,c)->(n,c,p)", 4, "fffff", "ddddd"),       \
    BOTH(channel_##name##_grad, "(n,c,p),(n,c,p),(n,c),(n,c),(n,c)->(n,c,p)", 5, "ffffff", "dddddd"),

const Loop TABLE[] = {
    BOTH(chain, NULL, 2, "fff", "ddd"),
    BOTH(mutual_chain, NULL, 2, "fff", "ddd"),
    BOTH(chain_divide, NULL, 2, "fff", "ddd"),
    BOTH(gate, NULL, 3, "ffff", "dddd"),
    BOTH(select, NULL, 3, "?fff", "?ddd"),
    BOTH(copy, NULL, 1, "ff", "dd"),
    BOTH(sigmoid, NULL, 1, "ff", "dd"),
    BOTH(sigmoid_grad, NULL, 2, "fff", "ddd"),
    BOTH(tanh_grad, NULL, 2, "fff", "ddd"),
    ACTIVATIONS(ACTIVATION_ROWS)
    BOTH(adam, NULL, 10, "fffffffffffff", "ddddddddddddd"),
    BOTH(row_sum, "(n)->()", 1, "ff", "dd"),
    BOTH(row_max, "(n)->()", 1, "ff", "dd"),
    BOTH(row_min, "(n)->()", 1, "ff", "dd"),
    BOTH(softmax, "(n)->(n)", 1, "ff", "dd"),
    BOTH(log_softmax, "(n)->(n)", 1, "ff", "dd"),
    BOTH(softmax_grad, "(n),(n)->(n)", 2, "fff", "ddd"),
    BOTH(log_softmax_grad, "(n),(n)->(n)", 2, "fff", "ddd"),
    BOTH(normalize, "(n),()->(n)", 2, "fff", "ddd"),
    BOTH(normalize_grad, "(n),(n),()->(n)", 3, "ffff", "dddd"),
    BOTH(layer_norm, "(r,n),(n),(n),(s)->(r,n)", 4, "fffdf", "ddddd"),
    BOTH(layer_norm_grad, "(r,n),(r,n),(n),(s)->(r,n),(t,2,n)", 4, "fffdff", "dddddd"),
    BOTH(label_log_probability, "(r,n),(r)->(r)", 2, "fqf", "dqd"),
    BOTH(label_log_probability_grad, "(r,n),(r),(r)->(r,n)", 3, "fqff", "dqdd"),
    BOTH(sparse_row, "(v),(p),(k),(m,n),(),(),()->(n)", 7, "fiifii?f", "diidii?d"),
    BOTH(row_dot, "(m,n),(p,n),(),()->()", 4, "ffiif", "ddiid"),
    BOTH(attend, HEADS "(s)->(b,h,m,e),(b,h,m),(b,h,m)", 6, "fff?fdfff", "ddd?ddddd"),
    BOTH(attend_grad,
         HEADS "(b,h,m,e),(b,h,m,e),(b,h,m),(b,h,m),(s)->(b,h,m,d),(b,h,n,d),(b,h,n,e)", 10,
         "fff?fffffdfff", "ddd?ddddddddd"),
    BOTH(convolve, "(n,g,c,h,w),(g,o,c,p,q),(g,o),(s)->(n,g,o,i,j)", 4, "fffdf", "ddddd"),
    BOTH(convolve_transposed, "(n,g,c,h,w),(g,c,o,p,q),(g,o),(s)->(n,g,o,i,j)", 4, "fffdf", "ddddd"),
    BOTH(convolve_filters_grad, "(n,g,c,h,w),(n,g,o,i,j),(s)->(t,g,o,c,p,q)", 3, "ffdf", "dddd"),
    BOTH(window_max, "(n,c,h,w),(s)->(n,c,i,j)", 2, "fdf", "ddd"),
    BOTH(window_max_grad, "(n,c,h,w),(n,c,i,j),(n,c,i,j),(s)->(n,c,h,w)", 4, "fffdf", "ddddd"),
    BOTH(channel_moments, "(n,c,p)->(n,c),(n,c)", 1, "fff", "ddd"),
    BOTH(channel_correlations, "(n,c,p),(n,c,p),(n,c)->(n,c),(n,c)", 3, "fffff", "ddddd"),
    BOTH(channel_affine, "(n,c,p),(n,c),(n,c),(n,c)->(n,c,p)", 4, "fffff", "ddddd"),
    BOTH(channel_rectifier, "(n,c,p),(n,c),(n,c),(n,c),(s)->(n,c,p)", 5, "ffffdf", "dddddd"),
    BOTH(channel_rectifier_grad, "(n,c,p),(n,c,p),(n,c),(n,c),(n,c),(s)->(n,c,p)", 6, "fffffdf", "ddddddd"),
    BOTH(channel_blend, "(n,c,p),(n,c,p),(n,c),(n,c),(n,c),(n,c)->(n,c,p)", 6, "fffffff", "ddddddd"),
    BOTH(lstm_cell, "(4,n),(n)->(n),(n)", 2, "ffff", "dddd"),
    BOTH(lstm_cell_grad, "(4,n),(n),(n),(n),(n)->(4,n),(n)", 5, "fffffff", "ddddddd"),
    BOTH(gru_cell, "(3,n),(3,n),(n)->(n)", 3, "ffff", "dddd"),
    BOTH(gru_cell_grad, "(3,n),(3,n),(n),(n)->(3,n),(3,n),(n)", 4, "fffffff", "ddddddd"),
    BOTH(relay, "(n,c,p)->(n,c,p)", 1, "ff", "dd"),
    BOTH(matmul, "(m,k),(k,n)->(m,n)", 2, "fff", "ddd"),
    BOTH(matmul_add, "(m,k),(k,n),(m,n)->(m,n)", 3, "ffff", "dddd"),
    BOTH(chain_matmul, "(m,k),(k,n)->(m,n)", 2, "fff", "ddd"),
    BOTH(chain_matmul_add, "(m,k),(k,n),(m,n)->(m,n)", 3, "ffff", "dddd"),
    {NULL},
};
#endif
