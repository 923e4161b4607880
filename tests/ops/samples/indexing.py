"""Lookups, assignments and searches."""

import operator

import numpy as np
from ops.records import bools, call, ints, real, record

import parallel_ad as pad
from parallel_ad.trees import flatten

X, V, CUBE = real(2, 3), real(4), real(2, 3, 4)
s_ = np.s_


def writing(function):
    """What `function` leaves in a copy of its first argument."""

    def run(x, *args, **options):
        any_tensor = any(isinstance(leaf, pad.Tensor) for leaf in flatten((x, args, options))[0])
        x = pad.array(x) if any_tensor else x.copy()
        function(x, *args, **options)
        return x

    return run


def record_write(function, *calls, key=None, **options):
    record(key or function, *calls, run=writing(function), complex=True, **options)


INDICES = [
    (ints(5, low=-2, high=2), s_[:], ints(5, high=4)),
    ints(2, 3, high=2),
    -1,
    (1, 2, 3),
    s_[::-1, None, 1:, ..., ::2],
    s_[5:],
    [0, 0, 1],
    (..., np.array([True, False, True, True])),
    ([], 0),
    True,
    (),
]
record("__getitem__", *(call(CUBE, index) for index in INDICES), run=operator.getitem, complex=True)
record_write(
    operator.setitem,
    call(X, ints(4, high=2), real(4, 3)),
    call(X, 0, real(1, 1, 3)),
    call(X, bools(2, 3), real()),
    call(X, bools(2), 2.0),
    call(V, s_[1:3], [real(), 1.0]),
    *(call(CUBE, index, real()) for index in INDICES),
    key="__setitem__",
)
record_write(np.put, call(X, ints(5, high=6), real(2)), call(V, [7, -1], real(2), "clip"))
record_write(np.put_along_axis, call(X, ints(2, 2, high=3), real(2, 1), 1))
record_write(np.putmask, call(X, bools(2, 3), V))
record_write(np.place, call(X, bools(2, 3), real(2)), jit=False)
record_write(np.fill_diagonal, call(X, real(2)), call(real(5, 2), real(), wrap=True))
record_write(np.copyto, call(X, real(3)), call(X, real(), where=bools(3)))
record_write(np.add.at, call(X, ints(4, high=2), real(3)), key="numpy.add.at")
record_write(np.subtract.at, call(V, [0, 0], 1.0), key="numpy.subtract.at")
record(
    np.bincount,
    call(ints(6, high=3), real(6), minlength=4),
    call(ints(6, high=3), minlength=3),
)


def record_search(function, *calls, **options):
    record(function, *calls, gradient=False, **options)


record_search(np.argsort, call(X), call(X, None, "stable"))
record_search(np.argpartition, call(X, 1))
record_search(np.nanargmax, call(X, 1))
record_search(np.nanargmin, call(X, axis=0, keepdims=True))
record_search(np.searchsorted, call(real(4, then=np.sort), X, side="right"), call([0, 1], V))
record_search(np.digitize, call(X, [-1.0, 0.0, 1.0]))
record_search(np.count_nonzero, call(bools(2, 3), axis=1))
record_search(np.isin, call(ints(5, high=4), [1, 2]))
record_search(np.unravel_index, call(ints(3, high=6), (2, 3)))
for find in (np.nonzero, np.flatnonzero, np.argwhere):
    record_search(find, call(bools(2, 3)), jit=False)
for find in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    record_search(find, call(real(3, 3)))
