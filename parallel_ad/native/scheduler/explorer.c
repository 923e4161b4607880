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

bool doze(atomic_uint *bell, unsigned seen, int64_t ns, bool idle, const char *place) {
    if (!exploring()) sleep_while(bell, seen, ns);
    else if (reach_point(place), *bell == seen)
        tell_actor("doze", "(sni)", place, (Py_ssize_t)bell, idle);
    return *bell != seen;
}

void ring(atomic_uint *bell) {
    ++*bell;
    wake_sleepers(bell, false);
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
