"""Joining arrays."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_ad.arrays import Array, Value
from parallel_ad.graph.dispatch import implements
from parallel_ad.graph.operation import Builtin


def _part(grad: Value, axis: int, position: int | slice) -> Value:
    return grad[(*[slice(None)] * axis, position)]


class Concatenate(Builtin):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, *arrays: Array) -> Array:
        joined = np.concatenate(arrays, self.axis)
        self.axis = normalize_axis_index(self.axis, joined.ndim)
        self.bounds = [0, *itertools.accumulate(array.shape[self.axis] for array in arrays)]
        return joined

    def backward(self, grad: Value) -> Value:
        ranges = itertools.pairwise(self.bounds)
        return [partial(_part, grad, self.axis, slice(*bounds)) for bounds in ranges]


class Stack(Builtin):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, *arrays: Array) -> Array:
        joined = np.stack(arrays, self.axis)
        self.axis = normalize_axis_index(self.axis, joined.ndim)
        return joined

    def backward(self, grad: Value) -> Value:
        return [partial(_part, grad, self.axis, k) for k in range(grad.shape[self.axis])]


@implements(np.concatenate)
def concatenate(arrays: Sequence[Value], /, axis: int | None = 0) -> Value:
    if axis is None:
        return Concatenate.apply(*map(np.ravel, arrays), axis=0)
    return Concatenate.apply(*arrays, axis=axis)


@implements(np.stack)
def stack(arrays: Sequence[Value], axis: int = 0) -> Value:
    return Stack.apply(*arrays, axis=axis)
