"""Convolution of (samples, channels, *lengths). It, its transpose and the gradient of its filters
are each linear in two inputs, and their gradients are one another."""

import math
from typing import ClassVar

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels import convolution as kernels
from parallel_ad.kernels.blocks import Block, Workspace
from parallel_ad.kernels.convolution import Geometry
from parallel_ad.kernels.products import task_cost
from parallel_ad.kernels.windows import as_image, channels_last, grid_of
from parallel_ad.ops.batching import ONE_BY_ONE, Batched, all_batched, batch_size
from parallel_ad.ops.fused import Fused
from parallel_ad.ops.reductions import summed

_CHANNELS_LAST = (0, 3, 4, 1, 2)


def _in_groups(space: Workspace[Block], x: Block, groups: int) -> Block:
    return channels_last(space, x, (groups, x.shape[1] // groups))


def _merged(x: Value, axis: int) -> Value:
    """Merge the batch's axis into the members' `axis`, as its slower part."""
    x = x.swapaxes(0, 1) if axis else x
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def _split(x: Value, axis: int, size: int, length: int) -> Value:
    x = x.reshape(*x.shape[:axis], size, length, *x.shape[axis + 1 :])
    return x.swapaxes(0, 1) if axis else x


class Convolve(Fused):
    """Convolves `x` with `w`, and adds any bias. With `zeros_win`, 0 times inf or NaN is 0."""

    transposed: ClassVar[bool] = False

    def __init__(self, geometry: Geometry, zeros_win: bool = False) -> None:
        self.geometry, self.zeros_win = geometry, zeros_win

    def forward(self, *inputs: Array) -> Array:
        y: Array = super().forward(*inputs)
        self.cost = task_cost(inputs[1].size // max(y.shape[1], 1), y.itemsize)
        return y

    def compute(
        self, space: Workspace[Block], x: Block, w: Block, bias: Block | None = None
    ) -> Block:
        """`w` is that of the convolution, even if `transposed`."""
        geometry, transposed, groups = self.geometry, self.transposed, self.geometry.groups
        w = space.reshaped(w, (groups, w.shape[0] // groups, w.shape[1], *as_image(w.shape[2:])))
        each = groups, w.shape[2 if transposed else 1]
        lengths = geometry.lengths if transposed else grid_of(geometry.lengths, geometry.windows)
        x = _in_groups(space, x, groups)
        y = space.empty((x.shape[0], *each, *as_image(lengths)), x.dtype, _CHANNELS_LAST)
        bias = space.full(each, 0, x.dtype) if bias is None else space.reshaped(bias, each)
        kernel = kernels.convolve_transposed if transposed else kernels.convolve
        tiles = kernels.tiles_for(kernel, x.shape, y.shape, geometry, self.zeros_win)
        space.run(tiles, [x, w, bias], y)
        return space.reshaped(y, (x.shape[0], math.prod(each), *lengths))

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
            return ONE_BY_ONE
        x, *rest = all_batched(batched, inputs)
        geometry = self.geometry._replace(groups=size * self.geometry.groups)
        y = self.again(_merged(x, 1), *(_merged(z, 0) for z in rest), geometry=geometry)
        return _split(y, 1, size, y.shape[1] // size)


class ConvolveTransposed(Convolve):
    transposed = True


class FiltersGrad(Fused):
    """The filters' gradient, from a convolution's input and the gradient of its result."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry

    def compute(self, space: Workspace[Block], x: Block, grad: Block) -> Block:
        outputs, taps = grad.shape[1], tuple([window.size for window in self.geometry.windows])
        x, grad = (_in_groups(space, y, self.geometry.groups) for y in (x, grad))
        tiles = kernels.gradient_tiles(x.shape, grad.shape, self.geometry)
        shape = tiles.parts, *grad.shape[1:3], x.shape[2], *as_image(taps)
        # A single part is made in its final shape, since a pass copies a gradient that is a view.
        parts = space.empty(shape if tiles.parts > 1 else (outputs, x.shape[2], *taps), x.dtype)
        space.run(tiles, [x, grad], space.reshaped(parts, shape))
        if tiles.parts == 1:
            return parts
        return space.reshaped(space.total(parts), (outputs, x.shape[2], *taps))

    def backward(self, w: Value, x: Value, grad: Value) -> Gradients:
        return (
            lambda: ConvolveTransposed.apply(grad, w, geometry=self.geometry, zeros_win=True),
            lambda: Convolve.apply(x, w, geometry=self.geometry, zeros_win=True),
        )

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        if not (size := batch_size(batched, inputs)):
            return ONE_BY_ONE
        x, grad = all_batched(batched, inputs)
        geometry = self.geometry._replace(groups=size * self.geometry.groups)
        w = self.again(_merged(x, 1), _merged(grad, 1), geometry=geometry)
        return _split(w, 0, size, grad.shape[2])


def _per_channel_total(x: Value) -> Value:
    by_sample = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return summed(summed(by_sample, (2,)), (0,))
