import numpy as np
from ops.records import call, real, record


def with_double_weights(*args, weights, **options):
    """What NumPy gives where narrower weights overflow depends on the kind of bins."""
    return np.histogram(*args, weights=weights.astype(float), **options)


record(
    np.histogram,
    call(real(2, 4), 3, weights=real(2, 4)),
    call(real(8), [-1.5, 0.0, 0.5, 1.0], density=True, weights=real(8, low=1)),
    run=with_double_weights,
    keeps_dtype=False,
)
record(np.histogram_bin_edges, call(real(5), 3))
record(np.histogram2d, call(real(6), real(6), (2, 3), weights=real(6)), keeps_dtype=False)
record(np.histogramdd, call(real(6, 2), 2, density=True), keeps_dtype=False)
