/* The native side of testing/interleaving.py: a scenario's thread reports to its Actor. */
#include "explorer.h"

#include <stdarg.h>

atomic_int explored_threads;
static _Thread_local PyObject *actor;

bool is_explored_thread(void) { return actor; }

/* With or without the GIL. Keeps an exception that is on its way. */
static void tell_actor(const char *method, const char *format, ...) {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *function = arguments ? PyObject_GetAttrString(actor, method) : NULL,
             *result = function ? PyObject_CallObject(function, arguments) : NULL;
    if (!result) PyErr_WriteUnraisable(actor);
    Py_XDECREF(arguments);
    Py_XDECREF(function);
    Py_XDECREF(result);
    PyErr_Restore(error[0], error[1], error[2]);
    PyGILState_Release(state);
}

void reach_point(const char *place) { tell_actor("reach", "(s)", place); }

/* A bell's lowest bit says that its thread is in the system's sleep. Only then does ringing cost a system call. */
enum { ASLEEP = 1, RING = 2 };

bool doze(atomic_uint *bell, unsigned seen, int64_t ns, bool idle, const char *place) {
    unsigned found = seen;
    if (exploring()) {
        if (reach_point(place), *bell == seen) tell_actor("doze", "(sni)", place, (Py_ssize_t)bell, idle);
    } else if (atomic_compare_exchange_strong(bell, &found, seen | ASLEEP)) {
        sleep_while(bell, seen | ASLEEP, ns);
        *bell &= ~ASLEEP;
    }
    return *bell != seen;
}

void ring(atomic_uint *bell) {
    if (atomic_fetch_add(bell, RING) & ASLEEP) wake_sleepers(bell, false);
    if (exploring()) tell_actor("ring", "(n)", (Py_ssize_t)bell);
}

static PyObject *report_to(PyObject *module, PyObject *given) {
    explored_threads += (given != Py_None) - (actor != NULL);
    Py_XSETREF(actor, given == Py_None ? NULL : Py_NewRef(given));
    Py_RETURN_NONE;
}

PyMethodDef explorer_functions[] = {
    {"report_to", report_to, METH_O, "Make this thread stop at native switch points, or cease to."},
    {NULL},
};
