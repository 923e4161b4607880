"""The steps of batch, group and instance normalisation that touch every element.

They take (samples, channels, places), and numbers that broadcast to (samples, channels). How the
statistics of samples and channels are pooled is ordinary arithmetic on those few numbers.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

import numpy as np

from parallel_ad.core.deferred import Deferred
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels import channels as kernels
from parallel_ad.kernels.blocks import Block, BlockKernel, Workspace
from parallel_ad.ops import reductions
from parallel_ad.ops.activations import Activation, ActivationGrad, Gate, Rectifier
from parallel_ad.ops.batching import Batched, all_batched, with_rank
from parallel_ad.ops.elementwise import chain, mutual_chain
from parallel_ad.ops.fused import Expression, Match, PerSample, in_one_dtype


class _OverChannels(PerSample):
    kernel: BlockKernel
    #: How many of the inputs are full-sized. The last of those decides the layout.
    arrays: ClassVar[int] = 1
    kernel_settings: tuple[float, ...] = ()

    def compute(self, space: Workspace[Block], *inputs: Block) -> Block | tuple[Block, ...]:
        arrays, kernel = list(inputs[: self.arrays]), self.kernel
        last = kernels.has_channels_last(x := arrays[-1])
        arrays = [y if 0 in y.strides[1:] else kernels.laid_out(space, y, last) for y in arrays]
        numbers = [space.broadcast(y, x.shape[:2]) for y in inputs[self.arrays :]]
        if kernel in kernels.REDUCING:
            outputs = [space.empty(x.shape[:2], x.dtype) for _ in range(2)]
        else:
            outputs = [space.empty(x.shape, x.dtype, kernels.CHANNELS_LAST if last else None)]
        tiles = kernels.tiles_for(kernel, x.shape, x.dtype.itemsize, last, self.kernel_settings)
        space.run(tiles, arrays + numbers, *outputs)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def batch(self, batched: Batched, *inputs: Value) -> Value | tuple[Value, ...]:
        members, count = all_batched(batched, inputs), self.arrays
        numbers = [np.broadcast_to(with_rank(x, 2), members[0].shape[:3]) for x in members[count:]]
        return super().batch([True] * len(inputs), *members[:count], *numbers)


class Moments(_OverChannels):
    """The mean and the variance over the places."""

    kernel, saves_outputs = kernels.channel_moments, True

    def backward(self, grads: tuple[Value, ...], x: Value, mean: Value, _: Value) -> Gradients:
        shift, slope = (np.zeros((), x.dtype) if g is None else g / x.shape[2] for g in grads)
        return _HalfBlend(x, (mean, slope + slope, shift))


class Affine(_OverChannels):
    """`(x - centre) * scale + shift`."""

    kernel = kernels.channel_affine

    def backward(self, grad: Value, x: Value, centre: Value, scale: Value, _: Value) -> Gradients:
        sums = functools.cache(lambda: Correlations.apply(grad, x, centre))
        return (
            _HalfBlend(grad, (scale,)),
            lambda: -chain(sums()[0], scale),
            lambda: sums()[1],
            lambda: sums()[0],
        )


class Activated(_OverChannels):
    """An activation of an Affine, in one pass over memory and with nothing stored between.

    z = Affine(x, *numbers)             y = Activated(x, *numbers)
    y = Silu(z)                 =>      h = ActivatedGrad(g, x, *numbers)
    h = SiluGrad(g, z)
    """

    pattern_start = Affine
    pattern_ends: ClassVar[tuple[type, ...]] = Activation, Rectifier

    def __init__(self, kernel: BlockKernel, slope: tuple[float, ...]) -> None:
        self.kernel, self.kernel_settings = kernel, slope

    @classmethod
    def match(cls, y: Expression) -> Match | None:
        kernel = getattr(y.kind, "channel_kernel", None)
        if kernel is None or not issubclass(y.kind, cls.pattern_ends):
            return None
        arrays, slope = y.inputs[: cls.arrays], tuple([x.constant for x in y.inputs[cls.arrays :]])
        *grad, z = arrays
        if y.kind is Gate and z.kind is Rectifier and _is_slope(z.inputs[1].constant, lowest=0):
            # The rectifier's result, which is kept anyway, has the signs of the Affine's. To
            # compute those again saves a read only if the Affine's input is read here in any case.
            z = z.inputs[0]
            if z.kind is Affine and (Correlations, 1) not in z.inputs[0].uses:
                return None
        if z.kind is not Affine or any((x.shape, x.dtype) != (y.shape, z.dtype) for x in arrays):
            return None
        if not all(map(_is_slope, slope)):
            return None
        shape = z.inputs[0].shape
        inputs = [*(x._replace(shape=shape) for x in grad), *z.inputs]
        return Match(inputs, {"kernel": kernel, "slope": slope}, shape)


class ActivatedGrad(Activated):
    """A gradient through that activation, given the Affine's inputs instead of its result."""

    pattern_ends, arrays = (ActivationGrad, Gate), 2


def _is_slope(value: object, lowest: float = -1) -> bool:
    """Whether it is a number that a kernel's settings can hold."""
    return type(value) is float and lowest <= value <= 1


class Correlations(_OverChannels):
    """The sums over the places of `grad`, and of `grad * (x - centre)`."""

    kernel, arrays = kernels.channel_correlations, 2

    def backward(self, grads: tuple[Value, ...], grad: Value, x: Value, centre: Value) -> Gradients:
        plain, along = (np.zeros((1, 1, 1), x.dtype) if g is None else g[..., None] for g in grads)
        in_x = mutual_chain(along, grad)
        return chain(along, x - centre[..., None]) + plain, in_x, lambda: -in_x.sum(axis=2)


class Blend(_OverChannels):
    """`grad * scale + (x - centre) * slope + shift`."""

    kernel, arrays = kernels.channel_blend, 2

    def backward(self, outer: Value, grad: Value, x: Value, *numbers: Value) -> Gradients:
        scale, centre, slope, _ = numbers
        plain, along = Correlations.apply(outer, x, centre)
        return (
            _HalfBlend(outer, (scale,)),
            _HalfBlend(outer, (slope,)),
            lambda: mutual_chain(outer, grad).sum(axis=2),
            lambda: -mutual_chain(plain, slope),
            along,
            plain,
        )


class _HalfBlend(Deferred):
    """One half of a Blend: a gradient with its scale, or `x` with its centre, slope and shift.

    A normalised array gets one of each, through the result and through the statistics. Together
    they take one pass over memory.
    """

    __slots__ = ("array", "numbers", "size")

    def __init__(self, array: Value, numbers: tuple[Value, ...]) -> None:
        self.array, self.numbers, self.size = array, numbers, array.size

    @classmethod
    def total(cls, parts: Sequence[Self], node: Node) -> Value:
        zero = np.zeros((), node.dtype)
        nothing = np.broadcast_to(zero, node.shape)
        scaled, centred = ([p for p in parts if len(p.numbers) == n] for n in (1, 3))
        blends = []
        for first, second in itertools.zip_longest(scaled, centred):
            grad, scale = (first.array, *first.numbers) if first else (nothing, zero)
            x, *numbers = (second.array, *second.numbers) if second else (grad, zero, zero, zero)
            blends.append(Blend.apply(grad, x, scale, *numbers))
        return sum(blends[1:], blends[0])


def pooled(moments: Iterable[Value], axis: int) -> tuple[Value, Value]:
    """The mean and the variance of the union of the equally large sets along `axis`."""
    mean, variance = moments
    if mean.shape[axis] == 1:
        return mean.squeeze(axis), variance.squeeze(axis)
    overall = reductions.mean(mean, axis, keepdims=True)
    return overall.squeeze(axis), reductions.mean(variance + np.square(mean - overall), axis)


def standardized(
    x: Value, mean: Value, variance: Value, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`. The weight and the bias may be None."""
    scale = (1.0 if weight is None else weight) / np.sqrt(variance + eps)
    inputs = [x, mean, scale, np.zeros((), x.dtype) if bias is None else bias]
    return Affine.apply(*in_one_dtype(inputs))
