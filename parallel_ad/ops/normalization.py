"""Softmax and layer normalisation. The operations work along the last axis."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from parallel_ad.arrays import Array, packed
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.tensor import Tensor, Value, typed_as_tensor
from parallel_ad.kernels import layer_norm as whole_layer
from parallel_ad.kernels import rows
from parallel_ad.kernels.blocks import EAGER
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.products import IN_C
from parallel_ad.kernels.tiling import by_rows
from parallel_ad.ops.activations import as_real
from parallel_ad.ops.batching import ONE_BY_ONE, Batched, all_batched
from parallel_ad.ops.elementwise import chain, mutual_chain
from parallel_ad.ops.fused import Fused
from parallel_ad.ops.numpy_types import Axes
from parallel_ad.ops.reductions import as_rows, axes_of, summed


def _row_sum(x: Value) -> Value:
    return summed(x, (x.ndim - 1,), keepdims=True)


def _row_mean(x: Value) -> Value:
    return _row_sum(x) / max(x.shape[-1], 1)


def _packed_rows(x: Array) -> Array:
    return packed(x).reshape(-1, x.shape[-1])


class RowWise(Builtin):
    """`forward` is `kernel` on the inputs, and the result has the first input's shape."""

    kernel: ClassVar[Kernel]
    cost = 0.2 if rows.softmax.ufunc else 2.0  # The C kernels share their rows out themselves.
    saves_output: ClassVar[bool] = False

    def forward(self, *inputs: Array) -> Any:
        y = by_rows(self.kernel, *inputs)
        self.save(*((y,) if self.saves_output else inputs))
        return y

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        # A scalar, such as `eps`, serves all rows.
        scalars = [np.ndim(x) == flag for x, flag in zip(inputs, batched, strict=True)]
        if any(map(all, zip(scalars, batched, strict=True))):
            return ONE_BY_ONE
        each = zip(inputs, all_batched(batched, inputs), scalars, strict=True)
        return self.again(*(x if scalar else stack for x, stack, scalar in each))


class Softmax(RowWise):
    kernel, saves_output = rows.softmax, True

    def backward(self, grad: Value, y: Value) -> Gradients:
        return SoftmaxGrad.apply(grad, y)


class SoftmaxGrad(RowWise):
    kernel = rows.softmax_grad

    def backward(self, grad: Value, g: Value, y: Value) -> Gradients:
        def in_y() -> Value:
            along, across = _row_sum(mutual_chain(g, y)), _row_sum(mutual_chain(grad, y))
            return mutual_chain(grad, g - along) - mutual_chain(g, across)

        return lambda: SoftmaxGrad.apply(grad, y), in_y


class LogSoftmax(RowWise):
    kernel, saves_output = rows.log_softmax, True

    def backward(self, grad: Value, y: Value) -> Gradients:
        return LogSoftmaxGrad.apply(grad, y)


class LogSoftmaxGrad(RowWise):
    kernel = rows.log_softmax_grad

    def backward(self, grad: Value, g: Value, y: Value) -> Gradients:
        weighted = chain(grad, np.exp(y))
        return lambda: grad - _row_sum(weighted), lambda: -mutual_chain(_row_sum(g), weighted)


class Normalize(RowWise):
    kernel = rows.normalize

    def backward(self, grad: Value, x: Value, eps: Value) -> Gradients:
        return NormalizeGrad.apply(grad, x, eps), None


class NormalizeGrad(RowWise):
    kernel = rows.normalize_grad

    def backward(self, grad: Value, g: Value, x: Value, eps: Value) -> Gradients:
        def in_x() -> Value:
            y, centred = Normalize.apply(x, eps), x - _row_mean(x)
            u, v = grad - _row_mean(grad), g - _row_mean(g)
            u_along, v_along = _row_mean(u * y), _row_mean(v * y)
            bend = y * (_row_mean(u * v) - 3 * u_along * v_along) + u * v_along + v * u_along
            slopes = -bend / (_row_mean(centred * centred) + eps)
            unused = (_row_sum(np.abs(grad)) == 0) | (_row_sum(np.abs(g)) == 0)
            return np.where(unused & ~np.isfinite(slopes), 0.0, slopes)

        return lambda: NormalizeGrad.apply(grad, x, eps), in_x, None


class LayerNorm(Fused):
    """One kernel in eager mode. A plan has the plain form, which fuses with its neighbours."""

    cost = RowWise.cost

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def accepts(self, *inputs: Any) -> bool:
        x, weight, bias = inputs
        shape, dtype, eps = x.shape, x.dtype, self.eps
        try:
            alike = weight.shape == bias.shape == shape[-1:] and weight.dtype == bias.dtype == dtype
        except AttributeError:  # None, or a Python number.
            return False
        has_rows = shape[-1] > 1 and 0 not in shape
        return alike and has_rows and dtype in IN_C and type(eps) is float and 0 <= eps < 1

    def forward(self, *inputs: Array) -> Array:
        x, weight, bias = inputs
        self.save(x, weight)
        y, flat = EAGER.empty(x.shape, x.dtype), _packed_rows(x)
        tiles = whole_layer.tiles_for(whole_layer.layer_norm, flat.shape, x.itemsize, self.eps)
        EAGER.run(tiles, [flat, packed(weight), packed(bias)], y.reshape(flat.shape))
        return y

    def plain(self, x: Value, weight: Value | None, bias: Value | None) -> Value:
        eps: Tensor | float = self.eps
        own = eps.astype(x.dtype) if isinstance(eps, Tensor) else x.dtype.type(eps)
        if getattr(own, "_node", None) is None:
            y = Normalize.apply(x, own)
        else:  # Normalize has no gradient for `eps`.
            y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + own)
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    def backward(self, grad: Value, x: Value, weight: Value) -> Gradients:
        if type(grad) is type(x) is type(weight) is np.ndarray:
            shape = (flat := _packed_rows(x)).shape
            tiles = whole_layer.tiles_for(whole_layer.layer_norm_grad, shape, x.itemsize, self.eps)
            in_x = EAGER.empty(x.shape, x.dtype)
            sums = np.empty((tiles.parts, 2, shape[1]), x.dtype)
            EAGER.run(tiles, [_packed_rows(grad), flat, packed(weight)], in_x.reshape(shape), sums)
            totals = sums[0] if tiles.parts == 1 else sums.sum(axis=0)
            return in_x, totals[0], totals[1]
        eps = x.dtype.type(self.eps)
        return (
            lambda: NormalizeGrad.apply(chain(grad, weight), x, eps),
            lambda: chain(grad, Normalize.apply(x, eps)),
            grad,
        )


def _over_axes(along_last: Callable[[Value], Value], x: Value, axis: Axes) -> Value:
    if x.ndim and axis in (-1, x.ndim - 1):
        return along_last(x)
    axes = axes_of(x, axis if x.ndim else None)
    order = [*(k for k in range(x.ndim) if k not in axes), *axes]
    y = along_last(as_rows(x, axes)).reshape([x.shape[k] for k in order])
    return y.transpose(sorted(range(x.ndim), key=order.__getitem__))


@typed_as_tensor
def softmax(x: Value, axis: Axes = -1) -> Value:
    """`exp(x)`, scaled to sum to 1 over `axis`. A slice that is all -inf gives zeros."""
    return _over_axes(Softmax.apply, as_real(x, "softmax"), axis)


@typed_as_tensor
def log_softmax(x: Value, axis: Axes = -1) -> Value:
    """`log(softmax(x))`, without underflow."""
    return _over_axes(LogSoftmax.apply, as_real(x, "log_softmax"), axis)


@typed_as_tensor
def layer_norm(
    x: Value, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    """Give the last axis mean 0 and variance 1, then multiply by `weight` and add `bias`."""
    x = as_real(x, "layer_norm")
    if not x.ndim:
        raise ValueError("layer_norm needs an array with at least one axis.")
    y: Value = LayerNorm.call(x, weight, bias, eps=eps)
    return y
