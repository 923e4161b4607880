/* The common path of a compiled call, from its arguments to the optimizer's step.

   shortcut.c   finds the Program that fits a call
   replay.c     runs its stages
   swaps.c      Parameters' locks, and swaps that others see all at once
   updates.c    a pass's commit, and a dense step
   norms.c      the norm of gradients, for clipping
   tables.c     lookups in sparse tables, and their step */
#pragma once
#include "references.h"
#include "../scheduler/scheduler.h"

/* Whether `array` is an ndarray of the shape in this tuple, and of this dtype. */
static inline bool has_layout(PyObject *array, PyObject *shape, PyObject *dtype) {
    if (!PyArray_CheckExact(array) || !PyTuple_Check(shape) || !PyArray_DescrCheck(dtype) ||
        PyArray_NDIM(ARRAY(array)) != PyTuple_GET_SIZE(shape))
        return false;
    for (int axis = 0; axis < PyArray_NDIM(ARRAY(array)); axis++)
        if (PyArray_DIM(ARRAY(array), axis) != PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis)))
            return false;
    PyArray_Descr *own = PyArray_DESCR(ARRAY(array));
    return own == (PyArray_Descr *)dtype || PyArray_EquivTypes(own, (PyArray_Descr *)dtype);
}

static inline bool is_real_block(PyObject *object) {
    return PyArray_CheckExact(object) && PyArray_ISCARRAY_RO(ARRAY(object)) &&
           (PyArray_TYPE(ARRAY(object)) == NPY_FLOAT || PyArray_TYPE(ARRAY(object)) == NPY_DOUBLE);
}

/* A new reference to it as one aligned block in C order. As `packed` in arrays.py. */
static inline PyObject *packed(PyObject *value) {
    if (PyArray_CheckExact(value) && PyArray_ISCARRAY_RO(ARRAY(value))) return Py_NewRef(value);
    const int flags = NPY_ARRAY_CARRAY_RO | NPY_ARRAY_NOTSWAPPED | NPY_ARRAY_ENSUREARRAY;
    return PyArray_CheckFromAny(value, NULL, 0, 0, flags, NULL);
}

/* Whether `_data` is a plain attribute of it, as it is not of a Table. */
bool is_plain_tensor(PyObject *tensor);
/* Reads between these two saw no `assign_all` half made, if the second returns true. */
uint64_t begin_reading(void);
bool end_reading(uint64_t token);
bool guards_hold(PyObject *guards);
/* `arguments` is the flat list. With `pinned`, the caller is in a snapshot. */
PyObject *replay(PyObject *self, PyObject *arguments, bool pinned);

extern PyTypeObject ReplayType;
int start_calls(PyObject *module);
int start_replay(PyObject *module);
int start_swaps(PyObject *module);
int start_updates(PyObject *module);
