/* Reads and updates of some rows of a table, which take effect in the order they were queued.

   A queue is a tuple of the table's unfinished accesses. An access first does the rows that no
   earlier one names, then waits for those accesses and does the rest. A thread that needs an access
   performs it if it has not begun, so none waits for an interrupted thread. state/row_store.py keeps
   the queues. */
#include "access.h"
#include "../platform.h"

#include <math.h>

enum { READ, SGD, ADAGRAD, ADAM };
enum { QUEUED, RUNNING, AWAITED, DONE };
/* An entry repeats an earlier entry's row, or is done before or after the earlier accesses. */
enum { REPEAT, EARLY, LATE };
enum { MAX_ARRAYS = 3, SCALARS = 5, LOOK_AHEAD = 8, LINE = 64, PREFETCHED_BYTES = 512 };
static const int64_t SPIN_NS = 100 * 1000, NAP_NS = 1000 * 1000 * 1000;
static const double NS_PER_ROW = 20, NS_PER_BYTE = 0.1, WORTH_THE_GIL_NS = 20 * 1000;

typedef struct {
    PyObject_HEAD
    atomic_uint state;
    int kind, array_count;
    bool is_double, has_earlier;
    double cost;
    double scalars[SCALARS];
    char *arrays[MAX_ARRAYS];
    npy_intp row_bytes, count;
    /* For each entry: its row, its values, the next entry with that row or -1, and its turn. */
    int64_t *rows;
    char **values;
    npy_intp *next;
    char *turns;
    /* An open hash table of the first entry with each row, or -1. */
    npy_intp *buckets;
    int bucket_bits;
    double *sum;
    /* For each earlier access, whether it shares a row with this one. */
    char *overlaps;
    /* What keeps the memory alive, and the queue that this joined. Dropped once it is done. */
    _Atomic(PyObject *) operands, earlier;
} Access;

static PyTypeObject AccessType;

INLINE npy_intp *bucket_of(const Access *a, int64_t row) {
    const uint64_t mask = ((uint64_t)1 << a->bucket_bits) - 1;
    uint64_t at = (uint64_t)row * 0x9E3779B97F4A7C15u >> (64 - a->bucket_bits);
    while (a->buckets[at] >= 0 && a->rows[a->buckets[at]] != row) at = (at + 1) & mask;
    return &a->buckets[at];
}

static void group_entries(Access *a) {
    memset(a->buckets, -1, sizeof(npy_intp) << a->bucket_bits);
    for (npy_intp k = a->count; k--;) {
        npy_intp *first = bucket_of(a, a->rows[k]);
        if ((a->next[k] = *first) >= 0) a->turns[*first] = REPEAT;
        a->turns[*first = k] = EARLY;
    }
}

static bool put_off_shared_rows(Access *a, const Access *other) {
    bool any = false;
    for (npy_intp k = 0; k < other->count; k++) {
        const npy_intp first = *bucket_of(a, other->rows[k]);
        if (first >= 0) a->turns[first] = LATE, any = true;
    }
    return any;
}

/* Rows lie anywhere in a large table, so each would otherwise wait for memory in turn. */
INLINE void prefetch(const Access *a, npy_intp k) {
    if (k >= a->count) return;
    for (int which = 0; which < a->array_count; which++)
        for (npy_intp at = 0; at < MIN(a->row_bytes, PREFETCHED_BYTES) + LINE - 1; at += LINE)
            __builtin_prefetch(a->arrays[which] + a->rows[k] * a->row_bytes + at, 0, 2);
}

/* optim/algorithms.py defines the rules. The last scalar multiplies the gradient. */
#define UPDATE_ROW(name, T, root)                                                     \
    static void name(const Access *a, npy_intp k) {                                   \
        const npy_intp n = a->row_bytes / sizeof(T), at = a->rows[k] * n;             \
        const T step = a->scalars[0], eps = a->scalars[1], mean_rate = a->scalars[2], \
                square_rate = a->scalars[3], factor = a->scalars[4];                  \
        const T *grad = (const T *)a->values[k];                                      \
        if (a->next[k] >= 0) {                                                        \
            double *restrict sum = a->sum; /* A common row may have thousands. */     \
            T *restrict rounded = (T *)(a->sum + n);                                  \
            for (npy_intp j = 0; j < n; j++) sum[j] = grad[j];                        \
            while ((k = a->next[k]) >= 0)                                             \
                for (npy_intp j = 0; j < n; j++) sum[j] += ((T *)a->values[k])[j];    \
            for (npy_intp j = 0; j < n; j++) rounded[j] = sum[j];                     \
            grad = rounded;                                                           \
        }                                                                             \
        T *restrict weight = (T *)a->arrays[0] + at;                                  \
        if (a->kind == SGD) {                                                         \
            for (npy_intp j = 0; j < n; j++) weight[j] -= step * (grad[j] * factor);  \
        } else if (a->kind == ADAGRAD) {                                              \
            T *restrict squares = (T *)a->arrays[1] + at;                             \
            for (npy_intp j = 0; j < n; j++) {                                        \
                const T g = grad[j] * factor;                                         \
                squares[j] += g * g;                                                  \
                weight[j] -= step * (g / (root(squares[j]) + eps));                   \
            }                                                                         \
        } else {                                                                      \
            T *restrict mean = (T *)a->arrays[1] + at;                                \
            T *restrict square = (T *)a->arrays[2] + at;                              \
            for (npy_intp j = 0; j < n; j++) {                                        \
                const T g = grad[j] * factor;                                         \
                mean[j] += mean_rate * (g - mean[j]);                                 \
                square[j] += square_rate * (g * g - square[j]);                       \
                weight[j] -= step * (mean[j] / (root(square[j]) + eps));              \
            }                                                                         \
        }                                                                             \
    }
UPDATE_ROW(update_floats, float, sqrtf)
UPDATE_ROW(update_doubles, double, sqrt)

static void do_rows(const Access *a, char turn) {
    for (npy_intp k = 0; k < a->count; k++) {
        if (turn == EARLY) prefetch(a, k + LOOK_AHEAD);
        if (a->turns[k] != turn) continue;
        if (a->kind == READ)
            for (npy_intp each = k; each >= 0; each = a->next[each])
                memcpy(a->values[each], a->arrays[0] + a->rows[k] * a->row_bytes, a->row_bytes);
        else
            (a->is_double ? update_doubles : update_floats)(a, k);
    }
}

static void complete(Access *a);

static void perform(Access *a) {
    PyObject *earlier = atomic_load(&a->earlier);
    bool grouped = a->kind != READ, any_late = false;
    if (grouped) group_entries(a);
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(earlier); k++) {
        Access *other = (Access *)PyTuple_GET_ITEM(earlier, k);
        a->overlaps[k] = false;
        if ((a->kind == READ && other->kind == READ) || atomic_load(&other->state) == DONE) continue;
        if (!grouped) group_entries(a), grouped = true;
        any_late |= a->overlaps[k] = put_off_shared_rows(a, other);
    }
    if (!grouped) {
        memset(a->turns, EARLY, a->count);
        memset(a->next, -1, a->count * sizeof(npy_intp));
    }
    do_rows(a, EARLY);
    if (!any_late) return;
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(earlier); k++)
        if (a->overlaps[k]) complete((Access *)PyTuple_GET_ITEM(earlier, k));
    do_rows(a, LATE);
}

/* An access waits only for earlier ones, so waits form no cycle. */
static void complete(Access *a) {
    unsigned state = QUEUED;
    if (atomic_compare_exchange_strong(&a->state, &state, RUNNING)) {
        perform(a);
        if (atomic_exchange(&a->state, DONE) == AWAITED) wake_sleepers(&a->state, true);
        return;
    }
    for (const int64_t start = now(); (state = atomic_load(&a->state)) != DONE;) {
        if (now() - start < SPIN_NS)
            yield_core();
        else if (atomic_compare_exchange_strong(&a->state, &state, AWAITED))
            sleep_while(&a->state, AWAITED, NAP_NS);
    }
}

/* A fork waits until no access is half done, since the child could not finish it. */
static Mutex gate = UNLOCKED;
static atomic_int threads_inside;

static void close_gate(void) {
    lock_mutex(&gate);
    while (atomic_load(&threads_inside)) yield_core();
}
static void open_gate(void) { unlock_mutex(&gate); }

static void drop_operands(Access *a) {
    Py_XDECREF(atomic_exchange(&a->operands, NULL));
    Py_XDECREF(atomic_exchange(&a->earlier, NULL));
}

static bool are_accesses(PyObject *queue) {
    bool all = PyTuple_CheckExact(queue);
    for (Py_ssize_t k = 0; all && k < PyTuple_GET_SIZE(queue); k++)
        all = Py_IS_TYPE(PyTuple_GET_ITEM(queue, k), &AccessType);
    if (!all) PyErr_SetString(PyExc_TypeError, "a queue is a tuple of accesses");
    return all;
}

#define EACH_ACCESS(a, accesses) \
    Access *a;                   \
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(accesses) && (a = (Access *)PyTuple_GET_ITEM(accesses, k)); k++)

void complete_accesses(void *accesses) {
    lock_mutex(&gate), atomic_fetch_add(&threads_inside, 1), unlock_mutex(&gate);
    EACH_ACCESS(a, (PyObject *)accesses) complete(a);
    atomic_fetch_sub(&threads_inside, 1);
}

double cost_of_accesses(PyObject *accesses) {
    double cost = 0;
    EACH_ACCESS(a, accesses) {
        const unsigned state = atomic_load(&a->state);
        if (state != DONE) cost += state == QUEUED && !a->has_earlier ? a->cost : INFINITY;
    }
    return cost;
}

PyObject *finish_accesses(PyObject *module, PyObject *accesses) {
    if (!are_accesses(accesses)) return NULL;
    const double cost = cost_of_accesses(accesses);
    PyThreadState *thread = cost > WORTH_THE_GIL_NS ? PyEval_SaveThread() : NULL;
    if (cost > 0) complete_accesses(accesses);
    if (thread) PyEval_RestoreThread(thread);
    EACH_ACCESS(a, accesses) drop_operands(a);
    Py_RETURN_NONE;
}

static void destroy(Access *a) {
    drop_operands(a);
    PyMem_RawFree(a->rows);
    Py_TYPE(a)->tp_free(a);
}

static PyObject *unfinished(PyObject *queue) {
    PyObject *list = PyList_New(0);
    for (Py_ssize_t k = 0; list && k < PyTuple_GET_SIZE(queue); k++) {
        Access *a = (Access *)PyTuple_GET_ITEM(queue, k);
        if (atomic_load(&a->state) != DONE && PyList_Append(list, (PyObject *)a) < 0) Py_CLEAR(list);
    }
    PyObject *tuple = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return tuple;
}

/* All its memory is taken here, so that an access cannot fail once it is queued. */
static bool allocate_entries(Access *a, Py_ssize_t earlier) {
    for (a->bucket_bits = 4; (npy_intp)1 << a->bucket_bits < 4 * a->count;) a->bucket_bits++;
    const size_t words = 2 * a->count + ((size_t)1 << a->bucket_bits);
    const size_t sum_bytes = a->kind == READ ? 0 : 3 * a->row_bytes;
    a->rows = PyMem_RawMalloc(a->count * sizeof(int64_t) + words * sizeof(npy_intp) + sum_bytes +
                              a->count + earlier);
    if (!a->rows) return PyErr_NoMemory(), false;
    a->values = (char **)(a->rows + a->count);
    a->next = (npy_intp *)(a->values + a->count);
    a->buckets = a->next + a->count;
    a->sum = (double *)(a->buckets + ((size_t)1 << a->bucket_bits));
    a->turns = (char *)a->sum + sum_bytes;
    a->overlaps = a->turns + a->count;
    return true;
}

static bool is_block(PyObject *object, int type, bool written) {
    PyArrayObject *array = (PyArrayObject *)object;
    return PyArray_Check(object) && PyArray_EquivTypenums(PyArray_TYPE(array), type) &&
           (written ? PyArray_ISCARRAY(array) : PyArray_ISCARRAY_RO(array));
}
#define ITEM(tuple, k) ((PyArrayObject *)PyTuple_GET_ITEM(tuple, k))

/* Proves that no entry can lead outside its arrays, and counts the entries. */
static bool fit_together(Access *a, PyObject *arrays, PyObject *parts) {
    static const int needed[] = {[READ] = 1, [SGD] = 1, [ADAGRAD] = 2, [ADAM] = 3};
    if (a->kind < READ || a->kind > ADAM || PyTuple_GET_SIZE(arrays) != needed[a->kind]) return false;
    PyArrayObject *table = ITEM(arrays, 0);
    if (!PyArray_Check(table) || PyArray_NDIM(table) != 2) return false;
    const int type = PyArray_TYPE(table);
    if (a->kind == READ ? !PyTypeNum_ISNUMBER(type) : type != NPY_FLOAT && type != NPY_DOUBLE)
        return false;
    a->is_double = type == NPY_DOUBLE;
    a->row_bytes = PyArray_DIM(table, 1) * PyArray_ITEMSIZE(table);
    for (; a->array_count < needed[a->kind]; a->array_count++) {
        PyArrayObject *array = ITEM(arrays, a->array_count);
        if (!is_block((PyObject *)array, type, a->kind != READ) || !PyArray_SAMESHAPE(array, table))
            return false;
        a->arrays[a->array_count] = PyArray_BYTES(array);
    }
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(parts); k++) {
        PyObject *part = PyTuple_GET_ITEM(parts, k);
        if (!PyTuple_Check(part) || PyTuple_GET_SIZE(part) != 2 ||
            !is_block(PyTuple_GET_ITEM(part, 0), NPY_INT64, false) ||
            !is_block(PyTuple_GET_ITEM(part, 1), type, a->kind == READ) ||
            PyArray_NBYTES(ITEM(part, 1)) != PyArray_SIZE(ITEM(part, 0)) * a->row_bytes)
            return false;
        a->count += PyArray_SIZE(ITEM(part, 0));
    }
    return true;
}

static bool list_entries(Access *a, PyObject *parts, npy_intp length) {
    for (Py_ssize_t k = 0, entry = 0; k < PyTuple_GET_SIZE(parts); k++) {
        PyObject *part = PyTuple_GET_ITEM(parts, k);
        const npy_intp count = PyArray_SIZE(ITEM(part, 0));
        char *values = PyArray_BYTES(ITEM(part, 1));
        memcpy(a->rows + entry, PyArray_DATA(ITEM(part, 0)), count * sizeof(int64_t));
        for (npy_intp j = 0; j < count; j++, entry++) {
            if ((uint64_t)a->rows[entry] >= (uint64_t)length) {
                PyErr_Format(PyExc_IndexError, "index %lld is not from 0 to %zd.",
                             (long long)a->rows[entry], (Py_ssize_t)length - 1);
                return false;
            }
            a->values[entry] = values + j * a->row_bytes;
        }
    }
    return true;
}

PyObject *queue_access(PyObject *module, PyObject *arguments) {
    Access *a = (Access *)AccessType.tp_alloc(&AccessType, 0);
    if (!a) return NULL;
    PyObject *queue, *arrays, *parts, *earlier = NULL, *alone = NULL, *longer = NULL;
    double *s = a->scalars;
    if (PyArg_ParseTuple(arguments, "OO!O!|i(dddd)d", &queue, &PyTuple_Type, &arrays, &PyTuple_Type,
                         &parts, &a->kind, s, s + 1, s + 2, s + 3, s + 4) &&
        are_accesses(queue)) {
        if (!fit_together(a, arrays, parts))
            PyErr_SetString(PyExc_ValueError, "the arrays of an access do not fit together");
        else if ((a->earlier = earlier = unfinished(queue)) &&
                 (a->operands = PyTuple_Pack(2, arrays, parts)) &&
                 allocate_entries(a, PyTuple_GET_SIZE(earlier)) &&
                 list_entries(a, parts, PyArray_DIM(ITEM(arrays, 0), 0)) &&
                 (alone = PyTuple_Pack(1, a)))
            longer = PySequence_Concat(earlier, alone);
    }
    a->has_earlier = earlier && PyTuple_GET_SIZE(earlier);
    a->cost = (1 + a->count) * (NS_PER_ROW + NS_PER_BYTE * a->row_bytes * a->array_count);
    Py_XDECREF(alone);
    Py_DECREF(a);
    return longer;
}

static PyTypeObject AccessType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native.Access",
    .tp_basicsize = sizeof(Access),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)destroy,
};

static PyMethodDef functions[] = {
    {"queue_access", queue_access, METH_VARARGS,
     "queue_access(queue, arrays, pairs of rows and values, rule=READ, scalars, factor): a new "
     "queue, whose last access is this one"},
    {"finish_accesses", finish_accesses, METH_O, "Return once these accesses are done."},
    {NULL},
};

int start_access(PyObject *module) {
    around_fork(close_gate, open_gate);
    return PyType_Ready(&AccessType) < 0 || start_tables(module) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
