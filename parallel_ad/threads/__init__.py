"""Locks, the BLAS limit, and other things that belong to threads. Nothing here knows of arrays."""
