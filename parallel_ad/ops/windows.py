"""The sliding windows of convolution and pooling."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from parallel_ad.arrays import Array, Shape, Value
from parallel_ad.graph.operation import Builtin
from parallel_ad.kernels.products import product, task_cost
from parallel_ad.ops.batching import Batched, all_batched
from parallel_ad.ops.indexing import Scatter, along
from parallel_ad.ops.matmul import chain_matmul
from parallel_ad.ops.reductions import summed

ALL = slice(None)


class Window(NamedTuple):
    """How a window moves along one axis, and how much padding lies before and after the data."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def positions(self, padded_length: int) -> int:
        return (padded_length - self.span) // self.stride + 1

    def taps(self, padded_length: int) -> list[slice]:
        """For each element of the window, the slice that it visits."""
        reach = (self.positions(padded_length) - 1) * self.stride + 1
        starts = range(0, self.span, self.dilation)
        return [slice(start, start + reach, self.stride) for start in starts]


def grid_of(lengths: Shape, windows: Sequence[Window]) -> list[int]:
    """The positions along each axis, for data of these lengths before padding."""
    return [w.positions(w.before + n + w.after) for n, w in zip(lengths, windows, strict=True)]


def padded(x: Value, windows: Sequence[Window], first_axis: int, fill: float = 0.0) -> Value:
    if not any(window.before or window.after for window in windows):
        return x
    shape, interior = list(x.shape), [ALL] * x.ndim
    for axis, window in enumerate(windows, first_axis):
        interior[axis] = slice(window.before, window.before + shape[axis])
        shape[axis] += window.before + window.after
    y = Scatter.apply(x, templates=[tuple(interior)], shape=tuple(shape), dtype=x.dtype)
    if not fill:
        return y
    border = np.full((1, *shape[1:]), fill, x.dtype)
    border[tuple(interior)] = 0
    return y + border


def all_taps(x: Value, windows: Sequence[Window], first_axis: int) -> list[Value]:
    """A view of the padded `x` for each element of the window, in row-major order."""
    slices = [window.taps(x.shape[axis]) for axis, window in enumerate(windows, first_axis)]
    return [x[(*[ALL] * first_axis, *tap)] for tap in itertools.product(*slices)]


class Patches(Builtin):
    """From a padded (batch, *lengths, channels), a copy (batch, *positions, *taps, channels)."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self.windows = windows

    def layout(self, shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
        """The shape and strides of the result, as a view of the input."""
        axes = list(zip(self.windows, shape[1:], strides[1:], strict=False))
        positions = [(w.positions(length), step * w.stride) for w, length, step in axes]
        taps = [(w.size, step * w.dilation) for w, _, step in axes]
        batch, channels = (shape[0], strides[0]), (shape[-1], strides[-1])
        lengths, steps = zip(batch, *positions, *taps, channels, strict=True)
        return lengths, steps

    def forward(self, x: Array) -> Array:
        self.input_shape = x.shape
        return as_strided(x, *self.layout(x.shape, x.strides)).copy()

    def backward(self, grad: Value) -> Value:
        # An axis at a time: a 5 by 5 window takes 10 wide slices, not 25 narrow ones.
        first_tap = len(self.windows) + 1
        for axis, window in enumerate(self.windows, 1):
            length = self.input_shape[axis]
            parts = [grad[along(first_tap, tap)] for tap in range(window.size)]
            shape = (*parts[0].shape[:axis], length, *parts[0].shape[axis + 1 :])
            templates = [along(axis, tap) for tap in window.taps(length)]
            grad = Scatter.apply(*parts, templates=templates, shape=shape, dtype=grad.dtype)
        return grad

    def batch(self, batched: Batched, x: Value) -> Value:
        y = self.again(_merged(x))
        return y.reshape(*x.shape[:2], *y.shape[1:])


def _merged(x: Value) -> Value:
    return x.reshape(len(x) * x.shape[1], *x.shape[2:])


def patch_matrix(x: Value, windows: Sequence[Window]) -> Value:
    """From (batch, *lengths, channels), the matrix (batch * positions, taps * channels)."""
    x = padded(x, windows, 1)
    if any(window.size > 1 or window.stride > 1 for window in windows):
        x = Patches.apply(x, windows=windows)
    split = len(windows) + 1
    return x.reshape(math.prod(x.shape[:split]), math.prod(x.shape[split:]))


class Correlate(Builtin):
    """`patches @ w + bias`, where `patches` is the `patch_matrix` of `x`, detached.

    Both gradients come from the patches of the result's gradient. So those of `x` are not kept,
    and nothing is scattered. This needs strides of 1, and padding shorter than the window.
    """

    def __init__(self, windows: Sequence[Window]) -> None:
        self.windows = windows

    def forward(self, x: Array, patches: Array, w: Array, *bias: Array) -> Any:
        self.save(x, w)
        self.cost, self.biases = task_cost(len(w), w.itemsize), len(bias)
        return product(patches, w, *bias)

    def backward(self, grad: Value, x: Value, w: Value) -> Value:
        channels, outputs = x.shape[-1], w.shape[1]
        taps = math.prod(window.size for window in self.windows)
        grid = grid_of(x.shape[1:-1], self.windows)
        mirrored = [
            v._replace(before=v.span - 1 - v.before, after=v.span - 1 - v.after)
            for v in self.windows
        ]
        patches = patch_matrix(grad.reshape(len(x), *grid, outputs), mirrored)

        def in_x() -> Value:
            flipped = w.reshape(taps, channels, outputs)[::-1].mT
            return chain_matmul(patches, flipped.reshape(taps * outputs, channels)).reshape(x.shape)

        def in_w() -> Value:
            flipped = chain_matmul(patches.T, x.reshape(len(patches), channels))
            return flipped.reshape(taps, outputs, channels)[::-1].mT.reshape(w.shape)

        return in_x, None, in_w, *[lambda: summed(grad, (0,))] * self.biases

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        if any(batched[2:]):
            return NotImplemented
        x, patches = all_batched(batched, inputs)[:2]
        y = self.again(_merged(x), _merged(patches), *inputs[2:])
        return y.reshape(*patches.shape[:2], y.shape[1])
