/* `ProfileHook` of observation/hook.py. It drops the library's own events without entering Python, passes
   all events on to any profiler that was there before, and stays when a watcher raises. */
#include "references.h"
#include "../scheduler/scheduler.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    PyObject *ignored, *watchers, *previous;
    Py_tracefunc previous_function;
    Py_ssize_t events;
    long long pause, last; /* In nanoseconds. */
} Hook;

static int show(Hook *self, PyFrameObject *frame, PyObject *builtin) {
    OWNED *code = (PyObject *)PyFrame_GetCode(frame), *key = PyLong_FromVoidPtr(code);
    const int ignored = key ? PyDict_Contains(self->ignored, key) : -1;
    if (ignored) return ignored < 0 ? -1 : 0;
    OWNED *watchers = self->watchers ? PySequence_Tuple(self->watchers) : PyTuple_New(0);
    for (Py_ssize_t k = 0; watchers && k < PyTuple_GET_SIZE(watchers); k++) {
        OWNED *result = PyObject_CallMethod(PyTuple_GET_ITEM(watchers, k), "see", "OO", frame, builtin);
        if (!result) return -1;
    }
    return watchers ? 0 : -1;
}

static int raise_again(void *kept) {
    PyObject *error = kept;
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
    return -1;
}

/* Delays an exception that a signal's handler raised inside a watcher. Raised now, it would skip the
   C call that follows, which may release a lock, so it is raised where Python next runs handlers. Only
   an exception marked `stops_a_run`, which a watcher raises on purpose, goes through at once. */
static bool put_off_interrupt(void) {
    if (PyThread_get_thread_ident() != main_thread) return false;
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    if (PyObject_HasAttrString(kind, "stops_a_run") || Py_AddPendingCall(raise_again, error) < 0)
        return PyErr_Restore(kind, error, traceback), false;
    Py_DECREF(kind);
    Py_XDECREF(traceback);
    return true;
}

static int note_pause(Hook *self) {
    const long long before = self->last;
    self->last = now();
    if (self->last - before < self->pause) return 0;
    OWNED *watchers = self->watchers ? PySequence_Tuple(self->watchers) : PyTuple_New(0);
    for (Py_ssize_t k = 0; watchers && k < PyTuple_GET_SIZE(watchers); k++) {
        OWNED *result = PyObject_CallMethod(PyTuple_GET_ITEM(watchers, k), "look_again", NULL);
        if (!result) return -1;
    }
    self->last = now();
    return watchers ? 0 : -1;
}

static int on_event(PyObject *hook, PyFrameObject *frame, int event, PyObject *argument) {
    OWNED *kept = Py_NewRef(hook); /* What it calls may replace it. */
    Hook *self = (Hook *)kept;
    self->events++;
    if (self->pause >= 0 && note_pause(self) < 0 && !put_off_interrupt()) return -1;
    if (event == PyTrace_CALL && show(self, frame, Py_None) < 0) return -1;
    if (event == PyTrace_C_CALL && show(self, frame, argument) < 0 && !put_off_interrupt()) return -1;
    if (!self->previous_function) return 0;
    return self->previous_function(self->previous, frame, event, argument);
}

static PyObject *install(Hook *self, PyObject *unused) {
    PyThreadState *thread = PyThreadState_Get();
    if (thread->c_profileobj != (PyObject *)self) {
        self->previous_function = thread->c_profilefunc;
        Py_XSETREF(self->previous, Py_XNewRef(thread->c_profileobj));
    }
    PyEval_SetProfile(on_event, (PyObject *)self);
    Py_RETURN_NONE;
}

static PyObject *is_installed(Hook *self, PyObject *unused) {
    PyThreadState *thread = PyThreadState_Get();
    return PyBool_FromLong(thread->c_profilefunc == on_event && thread->c_profileobj == (PyObject *)self);
}

/* Leaves alone a hook that the watched code has installed in its place. */
static PyObject *uninstall(Hook *self, PyObject *unused) {
    if (PyThreadState_Get()->c_profileobj == (PyObject *)self)
        PyEval_SetProfile(self->previous_function, self->previous);
    Py_RETURN_NONE;
}

/* For code that has put back with `sys.setprofile` what `sys.getprofile` gave it. */
static PyObject *call(PyObject *self, PyObject *arguments, PyObject *keywords) { Py_RETURN_NONE; }

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *ignored;
    long long pause;
    if (!PyArg_ParseTuple(arguments, "O!L", &PyDict_Type, &ignored, &pause)) return NULL;
    Hook *self = (Hook *)type->tp_alloc(type, 0);
    if (self) self->ignored = Py_NewRef(ignored), self->watchers = PyTuple_New(0), self->pause = pause;
    return (PyObject *)self;
}

static int traverse(Hook *self, visitproc visit, void *arg) {
    Py_VISIT(self->watchers);
    Py_VISIT(self->previous);
    return 0;
}

static void destroy(Hook *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->ignored);
    Py_XDECREF(self->watchers);
    Py_XDECREF(self->previous);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"install", (PyCFunction)install, METH_NOARGS, NULL},
    {"is_installed", (PyCFunction)is_installed, METH_NOARGS, NULL},
    {"remove", (PyCFunction)uninstall, METH_NOARGS, NULL},
    {NULL},
};

static PyMemberDef members[] = {
    {"watchers", T_OBJECT_EX, offsetof(Hook, watchers), 0, NULL},
    {"events", T_PYSSIZET, offsetof(Hook, events), READONLY, NULL},
    {NULL},
};

PyTypeObject ProfileHookType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "parallel_ad.native._extension.ProfileHook",
    .tp_doc = "ProfileHook(ignored, pause), where `ignored` has the ids of code objects as its keys.",
    .tp_basicsize = sizeof(Hook),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_call = call,
    .tp_dealloc = (destructor)destroy,
    .tp_traverse = (traverseproc)traverse,
    .tp_methods = methods,
    .tp_members = members,
};
