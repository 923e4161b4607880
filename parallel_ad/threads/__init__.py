"""Workers, permits, the task scheduler and the BLAS limit. Nothing here knows of arrays."""
