/* Complex products, and kernels that are made of products. kernels/products.py says what each computes. */
#include "numbers.h"

/* Each for single and double precision. Ours also come in the form in which zeros win. */
static PyUFuncGenericFunction ours[2][2], numpys[2];

/* Up to so many multiplications, plain loops are done before BLAS has started. */
enum { TINY_PRODUCT = 64 };

int start_products(const Loop *simd_loops) {
    for (const Loop *loop = simd_loops; loop->name; loop++)
        for (int zeros_win = 0; zeros_win < 2; zeros_win++)
            if (!strcmp(loop->name, zeros_win ? "chain_matmul" : "matmul"))
                ours[zeros_win][loop->types[0] == 'd'] = loop->function;
    PyObject *numpy = PyImport_ImportModule("numpy");
    PyObject *found = numpy ? PyObject_GetAttrString(numpy, "matmul") : NULL;
    Py_XDECREF(numpy);
    if (!found) return -1;
    const PyUFuncObject *matmul = (PyUFuncObject *)found;
    for (int k = 0; PyObject_TypeCheck(found, &PyUFunc_Type) && k < matmul->ntypes; k++)
        if (matmul->types[3 * k] == NPY_CFLOAT || matmul->types[3 * k] == NPY_CDOUBLE)
            numpys[matmul->types[3 * k] == NPY_CDOUBLE] = matmul->functions[k];
    Py_DECREF(found);
    return 0;
}

static void run_loop(PyUFuncGenericFunction loop, Block a, Block b, Block c) {
    loop((char *[]){a.data, b.data, c.data}, (npy_intp[]){1, c.rows, a.columns, c.columns},
         (npy_intp[]){0, 0, 0, a.row, a.column, b.row, b.column, c.row, c.column}, NULL);
}

INLINE Number complex_element(bool zeros_win, Block a, Block b, npy_intp i, npy_intp j) {
    Number sum = 0;
    for (npy_intp k = 0; k < a.columns; k++) {
        const Number x = number_in(2, a, i, k), y = number_in(2, b, k, j);
        if (zeros_win && (x == 0 || y == 0)) continue;
        sum += product_of(2, x, y);
        if (zeros_win && isnan(creal(sum)) && isnan(cimag(sum))) break;
    }
    return sum;
}

INLINE void multiply_complex(npy_intp size, bool zeros_win, Block a, Block b, Block c) {
    a.size = b.size = c.size = size;
    /* NumPy's loop is missing only if something had replaced `np.matmul` when this module was imported. */
    const bool plainly = c.rows * a.columns * c.columns <= TINY_PRODUCT || !numpys[size == 8];
    if (!plainly) run_loop(numpys[size == 8], a, b, c);
    for (npy_intp i = 0; (plainly || zeros_win) && i < c.rows; i++)
        for (npy_intp j = 0; j < c.columns; j++) {
            const Number sum = plainly ? complex_element(false, a, b, i, j) : number_in(2, c, i, j);
            if (zeros_win && !(isfinite(creal(sum)) && isfinite(cimag(sum))))
                set_number(2, c, i, j, complex_element(true, a, b, i, j));
            else if (plainly) set_number(2, c, i, j, sum);
        }
}

void multiply(int parts, bool zeros_win, Block a, Block b, Block c) {
    if (parts == 1) run_loop(ours[zeros_win][c.size == 8], a, b, c);
    else if (c.size == 8) multiply_complex(8, zeros_win, a, b, c);
    else multiply_complex(4, zeros_win, a, b, c);
}

INLINE void complex_products(npy_intp size, int operands, bool zeros_win, char **args, const npy_intp *sizes,
                             const npy_intp *steps) {
    const npy_intp m = sizes[1], k = sizes[2], n = sizes[3], *core = steps + operands, last = operands - 1;
    /* The addend may be the result itself, so the product is made apart from it. */
    char *apart = operands == 4 ? (char *)doubles(2 * m * n) : NULL;
    if (operands == 4 && !apart) return;
    for (npy_intp r = 0; r < sizes[0]; r++) {
        const Block out = OPERAND(last, m, n, core[2 * last], core[2 * last + 1]);
        const Block c = apart ? flipped(dense_columns(2, apart, size, n, m)) : out;
        multiply(2, zeros_win, OPERAND(0, m, k, core[0], core[1]), OPERAND(1, k, n, core[2], core[3]), c);
        for (npy_intp i = 0; apart && i < m; i++)
            for (npy_intp j = 0; j < n; j++)
                set_number(2, out, i, j, number_in(2, c, i, j) + number_in(2, OPERAND(2, m, n, core[4], core[5]), i, j));
    }
}

#define COMPLEX_PRODUCT(name, operands, zeros_win)                                          \
    static LOOP(name##_F) { complex_products(4, operands, zeros_win, args, sizes, steps); } \
    static LOOP(name##_D) { complex_products(8, operands, zeros_win, args, sizes, steps); }
COMPLEX_PRODUCT(matmul, 3, false)
COMPLEX_PRODUCT(matmul_add, 4, false)
COMPLEX_PRODUCT(chain_matmul, 3, true)
COMPLEX_PRODUCT(chain_matmul_add, 4, true)

/* The result is the middle of the full convolution. Its length gives the mode, so that flag is not read. */
static void convolved_row(npy_intp size, int parts, char **args, const npy_intp *sizes, const npy_intp *steps) {
    const int longer = sizes[2] > sizes[1], shorter = !longer;
    const npy_intp n = sizes[1 + longer], taps = sizes[1 + shorter], m = sizes[3], start = (n + taps - 1 - m) / 2;
    if (!taps || m > n + taps - 1) return report(PyExc_ValueError, "convolve got a result of a wrong length.");
    char *memory = (char *)doubles(parts * (n + taps));
    if (!memory) return;
    const Block a = dense_columns(parts, memory, size, n, 1), v = dense_columns(parts, address_in(a, n, 0), size, taps, 1);
    const Block reversed = {address_in(v, taps - 1, 0), size, taps, 1, -v.row, v.column};
    for (npy_intp r = 0; r < sizes[0]; r++) {
        copy_numbers(parts, OPERAND(longer, n, 1, steps[5 + longer], size), a);
        copy_numbers(parts, OPERAND(shorter, taps, 1, steps[5 + shorter], size), reversed);
        const Block out = OPERAND(4, m, 1, steps[7], parts * size);
        for (npy_intp j = 0, count; j < m; j += count) {
            const npy_intp first = start + j - (taps - 1), low = MAX(-first, 0), high = MIN(taps, n - first);
            /* Whole windows are the rows of one matrix. They overlap, so NumPy would copy it. */
            count = parts == 1 && high - low == taps ? MIN(n - taps + 1 - first, m - j) : 1;
            const Block windows = {address_in(a, first + low, 0), size, count, high - low, a.row, a.row};
            multiply(parts, args[3][r * steps[3]], windows, rows_in(v, low, high), rows_in(out, j, j + count));
        }
    }
}
static LOOP(convolved_row_f) { convolved_row(4, 1, args, sizes, steps); }
static LOOP(convolved_row_d) { convolved_row(8, 1, args, sizes, steps); }
static LOOP(convolved_row_F) { convolved_row(4, 2, args, sizes, steps); }
static LOOP(convolved_row_D) { convolved_row(8, 2, args, sizes, steps); }

#define COMPLEX(name, signature, inputs, F, D) {#name, signature, inputs, F, name##_F}, {#name, signature, inputs, D, name##_D}

const Loop product_loops[] = {
    COMPLEX(matmul, "(m,k),(k,n)->(m,n)", 2, "FFF", "DDD"),
    COMPLEX(matmul_add, "(m,k),(k,n),(m,n)->(m,n)", 3, "FFFF", "DDDD"),
    COMPLEX(chain_matmul, "(m,k),(k,n)->(m,n)", 2, "FFF", "DDD"),
    COMPLEX(chain_matmul_add, "(m,k),(k,n),(m,n)->(m,n)", 3, "FFFF", "DDDD"),
    ALL_FOUR(convolved_row, "(n),(k),(),()->(m)", 4, "ff??f", "dd??d", "FF??F", "DD??D"),
    {NULL},
};
