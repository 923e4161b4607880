/* Direct access to the `__slots__` of Python classes, several times faster than by name.

   With `#define SLOTS(X) X(Node, edges) ...`, DECLARE_SLOTS makes a table that SLOTS(FIND_SLOT)
   fills from the variables that hold those classes. The caller checks each object's class. */
#pragma once
#include "references.h"

#include <structmember.h>

#define DECLARE_SLOT(kind, field) *kind##_##field,
#define DECLARE_SLOTS static struct { PyMemberDef SLOTS(DECLARE_SLOT) *end; } slot
/* One factor of a condition: `if (SLOTS(FIND_SLOT) true)`. */
#define FIND_SLOT(kind, field) find_slot(&slot.kind##_##field, kind, #field) &&
#define GET(kind, object, field) get_slot(object, slot.kind##_##field)
#define SET(kind, object, field, value) set_slot(object, slot.kind##_##field, value)
/* For an object that no other thread has seen, or a slot that only this thread writes. */
#define OWN(kind, object, field) (*(PyObject **)((char *)(object) + slot.kind##_##field->offset))

static inline PyObject *get_slot(PyObject *object, PyMemberDef *member) {
#ifndef Py_GIL_DISABLED
    PyObject *value = *(PyObject **)((char *)object + member->offset);
    if (value) return Py_NewRef(value);
#endif
    return PyMember_GetOne((char *)object, member);
}

static inline bool set_slot(PyObject *object, PyMemberDef *member, PyObject *value) {
#ifdef Py_GIL_DISABLED
    return PyMember_SetOne((char *)object, member, value) == 0;
#else
    Py_XSETREF(*(PyObject **)((char *)object + member->offset), Py_NewRef(value));
    return true;
#endif
}

static inline bool find_slot(PyMemberDef **found, PyTypeObject *kind, const char *field) {
    OWNED *descriptor = PyObject_GetAttrString((PyObject *)kind, field);
    if (descriptor && !Py_IS_TYPE(descriptor, &PyMemberDescr_Type))
        PyErr_Format(PyExc_TypeError, "%s.%s must be a slot", kind->tp_name, field);
    return !PyErr_Occurred() && (*found = ((PyMemberDescrObject *)descriptor)->d_member);
}
