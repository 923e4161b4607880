/* How a kernel raises an exception. */
#include "extension.h"

#include <stdarg.h>

_Thread_local bool in_runner;
_Thread_local Failure failure;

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
