"""Reshaping, joining, splitting, rearranging, padding and making arrays."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from ops.records import bools, call, ints, over_axes, positive, real
from ops.records import record as record_any


def record(key, *calls, **options):
    record_any(key, *calls, **{"complex": True, **options})


X, V, CUBE = real(2, 3), real(4), real(2, 3, 4)

record(np.reshape, call(X, (3, -1)), call(CUBE, (4, 6), order="F"), call(real(0, 2), (2, 0)))
record(np.ravel, call(X), call(X, "F"), call(real()))
record(np.squeeze, call(real(1, 3, 1)), call(real(1, 3, 1), -1))
record(np.expand_dims, call(X, 1), call(X, (0, -1)))
record(np.transpose, call(CUBE), call(CUBE, (1, -1, 0)))
record(np.swapaxes, call(CUBE, 0, -1))
record(np.matrix_transpose, call(CUBE), aliases=[np.linalg.matrix_transpose])
record(np.moveaxis, call(CUBE, 0, -1), call(CUBE, (0, 1), (2, 0)))
record(np.rollaxis, call(CUBE, 2), call(CUBE, 0, 3), call(CUBE, -1, -2))
record(np.broadcast_to, call(real(3, 1), (2, 3, 4)), call(real(), (0, 2)))
record(np.broadcast_arrays, call(real(3, 1), V, 2.0))
record(np.astype, call(X, np.complex128), call(X, np.complex128, copy=False))
record(np.copy, call(X), call(X, "F"))
for at_least in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    record(at_least, call(real()), call(V, X, CUBE, [1.0]))

record(
    np.concatenate,
    call([X, real(1, 3), real(0, 3)]),
    call((X, np.ones((2, 2), np.float32)), -1),
    call([X, V], axis=None),
    call([V, V], dtype=np.complex128),
)
record(np.stack, call([X, X]), call([X, X], -1, None), call([real(), 2.0]))
record(np.vstack, call([X, real(3)]), call([real(), real()]))
record(np.hstack, call([X, real(2, 1)]), call([V, real(), 1.0]))
record(np.dstack, call([X, X]), call([V, V]))
record(np.column_stack, call([real(2), X]), call([real(), real()]))
record(np.block, call([[X, real(2, 1)], [V]]), call([V, 1.0]), call([[[real()]]]), call(V))
record(np.append, call(X, V), call(X, real(1, 3), axis=0), call(V, 1.0))
record(np.split, call(V, 2), call(X, [1, 5], axis=-1), call(V, [3, 1]))
record(np.array_split, call(V, 3), call(X, 4, 1))
record(np.hsplit, call(X, 3), call(V, [1]))
record(np.vsplit, call(X, 2))
record(np.dsplit, call(CUBE, [1, 3]))

record(np.flip, call(X), call(CUBE, (0, -1)), varied=over_axes(keepdims=False, min_side=0))
record(np.flipud, call(X))
record(np.fliplr, call(X))
record(np.rot90, *(call(CUBE, k, (2, 0)) for k in range(-1, 3)), call(X))
record(np.roll, call(X, 2), call(X, (1, -4), (0, 1)), call(V, (1, 2), 0), call(V, 0, 0))
record(np.tile, call(X, 2), call(X, (2, 1, 3)), call(V, 1), call(V, 0), call(real(), 2))
record(np.repeat, call(X, 2), call(X, [0, 2, 3], 1), call(X, 1, -2), call(real(), 3))
record(np.resize, call(X, (4, 4)), call(V, 3))
record(np.delete, call(X, 1), call(X, [0, 2], 1), call(V, slice(1, 3)))
record(np.insert, call(V, 1, real()), call(X, [0, 2], real(2, 2), 1), call(X, 1, real(2), axis=1))
record(np.trim_zeros, call(V), jit=False)
record(sliding_window_view, call(V, 2), call(X, (2, 2)), call(X, 2, -1))
record(
    np.pad,
    call(X, 1),
    call(X, ((1, 0), (0, 2)), constant_values=((1, 2), (3, 4))),
    call(X, (2, 1), "linear_ramp", end_values=(1, -2)),
    *(call(X, (5, 2), mode) for mode in ("edge", "reflect", "symmetric", "wrap")),
    *(call(X, (7, 4), mode, reflect_type="odd") for mode in ("reflect", "symmetric")),
    call(real(1), 2, "reflect", reflect_type="odd"),
    call(X, (1, 2), "mean", stat_length=2),
    *(call(real(5, stays_real=True), 1, mode) for mode in ("maximum", "minimum", "median")),
    call(real(0), 1, constant_values=3),
    call(V, 0, "edge"),
)

record(np.take, call(X, ints(2, 2, high=6)), call(X, -1, 1), call(X, [5, -7], 1, None, "wrap"))
record(np.take_along_axis, call(X, ints(2, 4, high=3), 1), call(X, ints(3, high=6), None))
record(np.compress, call([True, False, True], X, 1), call(bools(4), V), jit=False)
record(np.extract, call(bools(2, 3), X), jit=False)
record(np.choose, call(ints(2, 3, high=2), [X, real(3)]), call([0, 5], real(2, 2), mode="clip"))
record(np.select, call([bools(4), bools(4)], [V, real()], 1.5), call([bools(4)], [V]))
record(np.piecewise, call(V, [bools(4)], [np.exp, 2.0]), jit=False)
record(np.diagonal, call(X), call(CUBE, 1, 2, 0), call(X, -1), call(X, 5), call(X, -5))
record(np.diag, call(V), call(V, -2), call(X, 1))
record(np.diagflat, call(X, 1))
record(np.tril, call(X), call(CUBE, -1), call(V))
record(np.triu, call(X), call(CUBE, 2))
record(np.apply_along_axis, call(np.cumsum, 0, X), call(np.sum, 1, X), call(np.diag, -2, CUBE))
record(np.apply_over_axes, call(np.sum, CUBE, [0, -1]))

for like in (np.zeros_like, np.ones_like):
    record(like, call(X), call(X, int, shape=(4,)), gradient=False)
record(np.empty_like, call(X), gradient=False, then=lambda x: np.zeros_like(x))
record(
    np.full_like,
    call(X),
    call(V, shape=(2,)),
    run=lambda x, **options: np.full_like(x, x[0], **options),
)
for maker in (np.zeros, np.ones, np.empty, np.eye, np.identity, np.arange):
    record(
        maker,
        call(V),
        run=lambda x, make=maker: make(3, like=x),
        then=np.zeros_like if maker is np.empty else None,
        gradient=False,
    )
record(np.array, call(V), run=lambda x: np.array([x, 2 * x], like=x), aliases=[np.asarray])
record(np.full, call(V), run=lambda x: np.full((2, 4), x, like=x))
record(
    np.linspace,
    call(real(), real(), 5),
    call(V, 1.0, 3, False, True, axis=-1),
    call(real(), 2, 1),
)
record(np.logspace, call(real(), V, 3, base=2.0), call(0.0, real(), 3, False))
record(np.geomspace, call(positive(), positive(2), 4), call(real(high=-1), -3.0, 3), complex=False)
record(np.meshgrid, call(V, real(3)), call(V, real(3), real(2), indexing="ij", sparse=True))
if hasattr(np, "unstack"):
    record(np.unstack, call(X), call(X, axis=-1))
