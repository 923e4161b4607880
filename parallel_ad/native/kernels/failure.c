/* How a kernel raises an exception. */
#include "../extension.h"

#include <stdarg.h>

_Thread_local bool in_runner;
_Thread_local Failure failure;
_Thread_local int withheld_flags;

void report(PyObject *type, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(failure.message, sizeof failure.message, format, values);
    va_end(values);
    failure.type = type;
    if (in_runner) return;
    PyGILState_STATE state = PyGILState_Ensure();
    PyErr_SetString(type, failure.message);
    PyGILState_Release(state);
}

void report_no_memory(void) { report(PyExc_MemoryError, "A kernel found no working memory."); }

bool report_troubles(const char *name, int raised) {
    const int errors = (raised & FE_DIVBYZERO ? NPY_FPE_DIVIDEBYZERO : 0) | (raised & FE_OVERFLOW ? NPY_FPE_OVERFLOW : 0) |
                       (raised & FE_UNDERFLOW ? NPY_FPE_UNDERFLOW : 0) | (raised & FE_INVALID ? NPY_FPE_INVALID : 0);
    return !errors || PyUFunc_GiveFloatingpointErrors(name, errors) == 0;
}
