/* What access.c and tables.c offer to a compiled call. */
#pragma once
#include "../extension.h"

/* As `queue_access` of the module, given its arguments. */
PyObject *queue_access(PyObject *module, PyObject *arguments);
/* `accesses` is a tuple. `complete_accesses` is the part of finishing that needs no GIL. */
void complete_accesses(void *accesses);
PyObject *finish_accesses(PyObject *module, PyObject *accesses);
/* Roughly how many nanoseconds finishing them takes. It is infinite if they may have to wait. */
double cost_of_accesses(PyObject *accesses);

/* Whether it is a Table of this shape and dtype. */
bool is_table_like(PyObject *tensor, PyObject *shape, PyObject *dtype);
/* `Table._begin_read` of the live rows into `values`. It returns the access, or else NULL with no
   exception if the case is left to Python. */
PyObject *begin_read(PyObject *table, PyObject *indices, PyObject *values);
int start_tables(PyObject *module);
