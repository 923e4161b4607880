"""Engines, the scheduler and its pool, locks, tiles and the BLAS limit. It knows no arrays."""
