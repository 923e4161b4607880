/* Notes when each job and task ran, on the very path that a call takes without the profiler. */
#include "../python/references.h"
#include "scheduler.h"

_Thread_local Log *own_log;

void log_job(Log *log, Job *job, const void *subject, bool overlaps) {
    const int64_t first = atomic_fetch_add(&log->used, 1 + job->count);
    job->rows = first + job->count < log->capacity ? log->rows + first : NULL;
    if (!job->rows) return;
    *job->rows = (LogRow){(intptr_t)subject, now(), 0, (int64_t)PyThread_get_thread_ident(),
                          overlaps ? job->count : -job->count, job->bytes};
}

bool log_outermost_job(Log *log, Job *job, bool overlaps) {
    if (!job->edges && !job->name) return true;
    OWNED *subject = job->edges ? Py_NewRef((PyObject *)job->edges) : PyUnicode_FromString(job->name);
    if (!subject || PyList_Append(log->subjects, subject) < 0) return false;
    return log_job(log, job, subject, overlaps), true;
}

static PyObject *with_log(PyObject *module, PyObject *arguments) {
    Log log = {0}, *const outer = own_log;
    PyObject *work;
    Py_buffer rows;
    if (!PyArg_ParseTuple(arguments, "Ow*O!i", &work, &rows, &PyList_Type, &log.subjects, &log.cut_for)) return NULL;
    log.rows = rows.buf, log.capacity = (uintptr_t)rows.buf % sizeof(int64_t) ? 0 : rows.len / sizeof(LogRow);
    own_log = &log;
    PyObject *result = PyObject_CallNoArgs(work);
    own_log = outer;
    PyBuffer_Release(&rows);
    Py_XDECREF(result);
    return result ? PyLong_FromLongLong(log.used) : NULL;
}

PyMethodDef log_functions[] = {
    {"with_log", with_log, METH_VARARGS, "with_log(work, rows, subjects, cut_for): call it, and return the rows that it needed."},
    {NULL},
};
