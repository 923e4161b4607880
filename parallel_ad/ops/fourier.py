"""Discrete Fourier transforms. Those over several axes go one axis at a time, as NumPy's do."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_ad.arrays import Array, Shape
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.ops.batching import AlongAxis
from parallel_ad.ops.indexing import along
from parallel_ad.ops.matrices import conj
from parallel_ad.ops.numpy_types import Axes

Norm = Literal["backward", "ortho", "forward"] | None
Transform = Callable[..., Value]


def _opposite(norm: Norm) -> Norm:
    """The setting that gives the inverse transform the scale that `norm` gives the forward one."""
    return "forward" if norm in (None, "backward") else "backward" if norm == "forward" else norm


class Fourier(AlongAxis):
    cost = 10.0

    def __init__(self, function: Transform, n: int | None, axis: int, norm: Norm) -> None:
        self.function, self.n, self.axis, self.norm = function, n, axis, norm
        self._name = function.__name__

    def forward(self, x: Array) -> Value:
        self.axis = normalize_axis_index(self.axis, x.ndim)
        self.length = x.shape[self.axis]
        return self.function(x, self.n, self.axis, self.norm)

    def backward(self, grad: Value) -> Gradients:
        axis, opposite = self.axis, _opposite(self.norm)
        if self.function is np.fft.rfft:
            n = self.n or self.length
            grad = np.fft.irfft(conj(grad) / self._copies(n, grad), n, axis, opposite)
        elif self.function is np.fft.irfft:
            spectrum = np.fft.rfft(grad, None, axis, opposite)
            grad = conj(spectrum) * self._copies(grad.shape[axis], grad)
        else:  # The DFT matrix is symmetric, so the transform is its own transpose.
            grad = self.function(grad, None, axis, self.norm)
        return self._at_input_length(grad)

    def _copies(self, n: int, like: Value) -> Array:
        """How often each term of a half spectrum occurs in the whole, by Hermitian symmetry."""
        frequencies = np.arange(n // 2 + 1).reshape(-1, *[1] * (like.ndim - self.axis - 1))
        return np.where(2 * frequencies % n == 0, 1, 2).astype(np.finfo(like.dtype).dtype)

    def _at_input_length(self, grad: Value) -> Value:
        """Undo the padding or cropping to `n`."""
        shape = list(grad.shape)
        shape[self.axis] = self.length - shape[self.axis]
        if shape[self.axis] > 0:
            return np.concatenate([grad, np.zeros(shape, grad.dtype)], self.axis)
        return grad[along(self.axis, slice(self.length))]


def _along_one_axis(function: Transform) -> None:
    @implements(function)
    def transform(a: Value, n: int | None = None, axis: int = -1, norm: Norm = None) -> Value:
        n = None if n is None else operator.index(n)
        return Fourier.apply(a, function=function, n=n, axis=axis, norm=norm)


def _along_axes(
    function: Transform, last: Transform, rest: Transform, default: Shape | None
) -> None:
    @implements(function)
    def transform(
        a: Value, s: Shape | None = None, axes: Sequence[int] | None = default, norm: Norm = None
    ) -> Value:
        if axes is None:
            axes = range(-(a.ndim if s is None else len(s)), 0)
        lengths = [None] * len(axes) if s is None else s
        if len(lengths) != len(axes):
            raise ValueError(f"{function.__name__}: s and axes must have the same length.")
        steps = [
            (last if k == len(axes) - 1 else rest, a.shape[axis] if n == -1 else n, axis)
            for k, (n, axis) in enumerate(zip(lengths, axes, strict=True))
        ]
        for step, n, axis in steps if last is np.fft.irfft else reversed(steps):
            a = step(a, n, axis, norm)
        return a


for _function in (np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft):
    _along_one_axis(_function)
for _two, _any, _last, _rest in (
    (np.fft.fft2, np.fft.fftn, np.fft.fft, np.fft.fft),
    (np.fft.ifft2, np.fft.ifftn, np.fft.ifft, np.fft.ifft),
    (np.fft.rfft2, np.fft.rfftn, np.fft.rfft, np.fft.fft),
    (np.fft.irfft2, np.fft.irfftn, np.fft.irfft, np.fft.ifft),
):
    _along_axes(_two, _last, _rest, (-2, -1))
    _along_axes(_any, _last, _rest, None)


@implements(np.fft.hfft)
def hfft(a: Value, n: int | None = None, axis: int = -1, norm: Norm = None) -> Value:
    return np.fft.irfft(conj(a), n, axis, _opposite(norm))


@implements(np.fft.ihfft)
def ihfft(a: Value, n: int | None = None, axis: int = -1, norm: Norm = None) -> Value:
    return conj(np.fft.rfft(a, n, axis, _opposite(norm)))


def _rolled_by_half(direction: int, x: Value, axes: Axes = None) -> Value:
    for axis in range(x.ndim) if axes is None else np.atleast_1d(axes).tolist():
        x = np.roll(x, direction * (x.shape[axis] // 2), axis)
    return x


implements(np.fft.fftshift)(partial(_rolled_by_half, 1))
implements(np.fft.ifftshift)(partial(_rolled_by_half, -1))
