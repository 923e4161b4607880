import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from ops.records import call, ints, real, record

import parallel_ad as pad

# Out of order, with a repeated entry and an empty row.
ROWS, COLUMNS = np.array([2, 0, 3, 0, 2, 3]), np.array([1, 2, 0, 0, 1, 2])
INDICES, BOUNDS = np.array([2, 0, 1, 1, 0, 2]), np.array([0, 2, 2, 4, 6])


def products(make, *pattern, shape):
    def run(values, right, left):
        matrix = make((values, *pattern), shape=shape)
        return matrix @ right, left @ matrix, (matrix.T * 2.0) @ left.T, matrix.sum(axis=1)

    return run


for name, pattern, (m, n) in [
    ("coo_array", [(ROWS, COLUMNS)], (4, 3)),
    ("csr_array", [INDICES, BOUNDS], (4, 3)),
    ("csc_array", [INDICES, BOUNDS], (3, 4)),
]:
    record(
        getattr(pad.sparse, name),
        call(real(6), real(n, 2), real(3, m)),
        call(real(6), real(n), real(m)),
        run=products(getattr(pad.sparse, name), *pattern, shape=(m, n)),
        reference=products(getattr(scipy.sparse, name), *pattern, shape=(m, n)),
        complex=True,
    )


def solved(sparse, spsolve):
    places = np.array([0, 1, 2, 0, 2]), np.array([1, 2, 0, 0, 1])
    return lambda values, b: spsolve(sparse.csc_array((values, places), shape=(3, 3)), b)


DOMINANT = real(5, then=lambda x: x + np.array([6, 6, 6, 0, 0]))
record(
    pad.sparse.spsolve,
    call(DOMINANT, real(3)),
    call(DOMINANT, real(3, 2)),
    run=solved(pad.sparse, pad.sparse.spsolve),
    reference=solved(scipy.sparse, scipy.sparse.linalg.spsolve),
    complex=True,
)


def by_segments(reduce):
    return lambda x, ids, count: np.stack([reduce(x[ids == k], axis=0) for k in range(count)])


def softmax_by_segments(x, ids, count):
    return np.exp(x) / by_segments(np.sum)(np.exp(x), ids, count)[ids]


EVERY_ID = np.array([2, 0, 2, 1, 0])
for function, reference in {
    pad.sparse.segment_mean: by_segments(np.mean),
    pad.sparse.segment_max: by_segments(np.max),
    pad.sparse.segment_min: by_segments(np.min),
    pad.sparse.segment_softmax: softmax_by_segments,
}.items():
    record(function, call(real(5, 2), EVERY_ID, 3), call(real(5), EVERY_ID, 3), reference=reference)
record(
    pad.sparse.segment_sum,
    call(real(5, 2, 2), ints(5, high=3), 4),
    call(real(0, 2), ints(0, high=3), 2),
    reference=by_segments(np.sum),
    complex=True,
)
