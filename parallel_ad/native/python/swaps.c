/* `holding` and `assign_all` of runtime/sync.py. */
#include "calls.h"

#define NAMES(X) X(acquire) X(release)
DECLARE_NAMES;
enum { RETRY_NS = 200 * 1000 };

/* Retries for a while before it blocks, to avoid a convoy: a thread that blocks wakes as the lock's
   owner and then waits for the GIL, so the GIL's holder soon blocks on the lock in turn. */
static bool acquire(PyObject *lock) {
    for (int64_t since = 0; !exploring() && (!since || now() - since < RETRY_NS);) {
        OWNED *taken = PyObject_CallMethodOneArg(lock, name.acquire, Py_False);
        if (taken != Py_False) return taken;
        if (!since) since = now();
        Py_BEGIN_ALLOW_THREADS
        for (unsigned turn = 0; turn < 128; turn++) relax(turn);
        Py_END_ALLOW_THREADS
    }
    OWNED *taken = PyObject_CallMethodNoArgs(lock, name.acquire);
    return taken;
}

static PyObject *holding(PyObject *module, PyObject *arguments) {
    PyObject *given, *work;
    OWNED *tuple = PyArg_ParseTuple(arguments, "OO", &given, &work) ? PySequence_Tuple(given) : NULL;
    if (!tuple) return NULL;
    PyObject **locks = PySequence_Fast_ITEMS(tuple);
    const Py_ssize_t count = PyTuple_GET_SIZE(tuple);
    Py_ssize_t held = 0;
    while (held < count && acquire(locks[held])) held++;
    PyObject *result = held == count ? PyObject_CallNoArgs(work) : NULL, *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    while (held--) {
        OWNED *released = PyObject_CallMethodNoArgs(locks[held], name.release);
        if (!released) PyErr_Clear(); /* `work` forked, and the child found it unlocked. */
    }
    PyErr_Restore(error[0], error[1], error[2]);
    return result;
}

/* A sequence lock, with which a compiled call reads its Parameters without waiting for a step. */
static struct {
    OWN_LINE _Atomic uint64_t begun, ended;
} swaps;

uint64_t begin_reading(void) { return swaps.ended; }
bool end_reading(uint64_t token) { return swaps.begun == token; }

/* A fork waits for stores, since a child could neither finish nor undo them. */
static atomic_int storing, forking;
static _Thread_local int own_storing;

static void wait_while(atomic_int *count, int above) {
    Py_BEGIN_ALLOW_THREADS
    while (*count > above) yield_core();
    Py_END_ALLOW_THREADS
}

static PyObject *before_fork(PyObject *module, PyObject *unused) {
    forking++;
    wait_while(&storing, own_storing);
    Py_RETURN_NONE;
}

static PyObject *after_fork(PyObject *module, PyObject *in_child) {
    if (in_child == Py_True) storing = own_storing;
    forking -= in_child == Py_True ? forking : 1;
    Py_RETURN_NONE;
}

static void begin_storing(void) {
    for (storing++; forking && !own_storing; storing++) {
        storing--;
        wait_while(&forking, 0);
    }
    own_storing++;
}

static bool set_all(PyObject *assignments) {
    bool done = true;
    swaps.begun++;
    for (Py_ssize_t k = 0; done && k < PyTuple_GET_SIZE(assignments); k++) {
        PyObject **parts = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(assignments, k));
        done = PyObject_SetAttr(parts[0], parts[1], parts[2]) == 0;
        switch_point("has swapped one attribute");
    }
    swaps.ended++;
    return done;
}

static PyObject *assign_all(PyObject *module, PyObject *arguments) {
    PyObject *given, *given_stores = NULL;
    if (!PyArg_ParseTuple(arguments, "O|O", &given, &given_stores)) return NULL;
    OWNED *assignments = PySequence_Tuple(given);
    OWNED *stores = !assignments ? NULL : given_stores ? PySequence_Tuple(given_stores) : PyTuple_New(0);
    if (!stores) return NULL;
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(assignments); k++) {
        PyObject *assignment = PyTuple_GET_ITEM(assignments, k);
        if (!PyTuple_Check(assignment) || PyTuple_GET_SIZE(assignment) != 3)
            return PyErr_Format(PyExc_TypeError, "An assignment is an owner, a name and a value.");
    }
    const Py_ssize_t count = PyTuple_GET_SIZE(stores);
    bool done = true;
    if (count) begin_storing();
    for (Py_ssize_t k = 0; done && k < count; k++) {
        OWNED *result = PyObject_CallNoArgs(PyTuple_GET_ITEM(stores, k));
        done = result;
    }
    done = done && set_all(assignments);
    if (count) own_storing--, storing--;
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"holding", holding, METH_VARARGS, "holding(locks, work)"},
    {"assign_all", assign_all, METH_VARARGS, "assign_all(assignments, stores=())"},
    {"before_fork", before_fork, METH_NOARGS, "Wait for the stores of `assign_all`, and allow no more."},
    {"after_fork", after_fork, METH_O, "after_fork(in_child): allow them again."},
    {NULL},
};

int start_swaps(PyObject *module) {
    NAMES(INTERN_NAME)
    return PyModule_AddFunctions(module, functions);
}
