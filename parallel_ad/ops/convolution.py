"""Convolution of (samples, channels, *lengths). It, its transpose and the gradient of its filters
are each linear in two inputs, and their gradients are one another."""

import math
from typing import Any, ClassVar

from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.blocks import Block, Workspace
from parallel_ad.kernels.convolution import Geometry, convolution, filters_grad
from parallel_ad.ops.batching import Batched, all_batched, batch_size
from parallel_ad.ops.fused import Fused
from parallel_ad.ops.reductions import summed


def _merged(x: Value, axis: int) -> Value:
    """The batch's axis as the slower part of a member's `axis`."""
    x = x.swapaxes(0, 1) if axis else x
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def _split(x: Value, axis: int, size: int, length: int) -> Value:
    x = x.reshape(*x.shape[:axis], size, length, *x.shape[axis + 1 :])
    return x.swapaxes(0, 1) if axis else x


class Convolve(Fused):
    """Of `x` with `w`, plus a bias if one is given. In a gradient, `zeros_win`."""

    transposed: ClassVar[bool] = False

    def __init__(self, geometry: Geometry, zeros_win: bool = False) -> None:
        self.geometry, self.zeros_win = geometry, zeros_win

    def compute(self, space: Workspace, *inputs: Block) -> Any:
        x, w, bias = (*inputs, None)[:3]
        return convolution(space, x, w, bias, self.geometry, self.transposed, self.zeros_win)

    def backward(self, grad: Value, x: Value, w: Value, *bias: Value) -> Gradients:
        adjoint = Convolve if self.transposed else ConvolveTransposed
        images = (grad, x) if self.transposed else (x, grad)
        return (
            lambda: adjoint.apply(grad, w, geometry=self.geometry, zeros_win=True),
            lambda: FiltersGrad.apply(*images, geometry=self.geometry),
            *[lambda: _per_channel_total(grad)] * len(bias),
        )

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        size = batch_size(batched, inputs)
        if not any(batched[1:]):
            y = self.again(_merged(inputs[0], 0), *inputs[1:])
            return _split(y, 0, size, inputs[0].shape[1])
        if not size:
            return NotImplemented
        x, *rest = all_batched(batched, inputs)
        geometry = self.geometry._replace(groups=size * self.geometry.groups)
        y = self.again(_merged(x, 1), *(_merged(z, 0) for z in rest), geometry=geometry)
        return _split(y, 1, size, y.shape[1] // size)


class ConvolveTransposed(Convolve):
    transposed = True


class FiltersGrad(Fused):
    """From a convolution's input and the gradient of its result."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry

    def compute(self, space: Workspace, *inputs: Block) -> Any:
        return filters_grad(space, inputs[0], inputs[1], self.geometry)

    def backward(self, w: Value, x: Value, grad: Value) -> Value:
        return (
            lambda: ConvolveTransposed.apply(grad, w, geometry=self.geometry, zeros_win=True),
            lambda: Convolve.apply(x, w, geometry=self.geometry, zeros_win=True),
        )

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        if not (size := batch_size(batched, inputs)):
            return NotImplemented
        x, grad = all_batched(batched, inputs)
        geometry = self.geometry._replace(groups=size * self.geometry.groups)
        w = self.again(_merged(x, 1), _merged(grad, 1), geometry=geometry)
        return _split(w, 0, size, grad.shape[2])


def _per_channel_total(x: Value) -> Value:
    by_sample = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return summed(summed(by_sample, (2,)), (0,))
