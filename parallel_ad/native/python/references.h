/* For C that handles Python's objects. */
#pragma once
#include "../extension.h"

/* Holds a reference until the end of the block. */
#define OWNED __attribute__((cleanup(let_go))) PyObject
static inline void let_go(PyObject **object) { Py_XDECREF(*object); }
#define ARRAY(object) ((PyArrayObject *)(object))

/* With `#define NAMES(X) X(a) X(b)`, these make `name.a` and `name.b` interned strings. */
#define DECLARE_NAME(text) *text,
#define DECLARE_NAMES static struct { PyObject NAMES(DECLARE_NAME) *end; } name
#define INTERN_NAME(text) if (!(name.text = PyUnicode_InternFromString(#text))) return -1;

static inline int truth_of(PyObject *owner, PyObject *attribute) {
    OWNED *value = PyObject_GetAttr(owner, attribute);
    return value ? PyObject_IsTrue(value) : -1;
}
