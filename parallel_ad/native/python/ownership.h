/* The twin of core/ownership.py: the one place where a step reads reference counts. */
#pragma once
#include "references.h"

/* Whether there are only `known` references to it. They can become fewer meanwhile, never more.
   Without the GIL a count is the sum of two, so it is read twice in case a reference moved over. */
static inline bool is_unshared(PyObject *object, Py_ssize_t known) {
    const bool few = Py_REFCNT(object) == known;
    atomic_thread_fence(memory_order_acquire);
    return few && Py_REFCNT(object) == known;
}

/* Whether it is an array that may be overwritten, because nobody else could see it. */
static inline bool is_donatable(PyObject *array, Py_ssize_t known) {
    return array && PyArray_CheckExact(array) && !PyArray_BASE(ARRAY(array)) &&
           PyArray_CHKFLAGS(ARRAY(array), NPY_ARRAY_OWNDATA | NPY_ARRAY_CARRAY) && is_unshared(array, known);
}
