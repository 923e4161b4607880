"""Layer, RMS, batch and instance normalisation."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.arrays import Array, Shape
from parallel_ad.core.node import with_leaves_locked
from parallel_ad.core.tensor import Parameter, Value, typed_as_tensor
from parallel_ad.nn.arguments import Sizes, as_signal, fraction, in_float32_if_half, whole
from parallel_ad.nn.module import Module
from parallel_ad.nn.state import Buffer, guards_of, read_state
from parallel_ad.ops import reductions
from parallel_ad.ops.activations import as_real
from parallel_ad.ops.channels import Moments, pooled, standardized
from parallel_ad.ops.normalization import layer_norm
from parallel_ad.runtime import sync
from parallel_ad.state.effects import note_use, read, update

_FEWEST_PLACES = 64


@typed_as_tensor
def rms_norm(x: Value, weight: Value | None = None, eps: float | None = None) -> Value:
    """Divide the last axis by its root mean square.

    `eps` defaults to the dtype's epsilon, and for float16 to float32's, as in PyTorch.
    """
    if not (x := as_real(x, "rms_norm")).ndim:
        raise ValueError("rms_norm needs an array with at least one axis.")
    y = in_float32_if_half(partial(_over_rms, eps=eps), x)
    return y if weight is None else y * weight


def _over_rms(x: Value, eps: float | None) -> Value:
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return x / np.sqrt(reductions.mean(np.square(x), -1, keepdims=True) + eps)


class _TrailingNorm(Module):
    """Normalises over the last axes, which have the shape `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        name = type(self).__name__
        self.normalized_shape: Shape = tuple(whole(name, "normalized_shape", n) for n in sizes)
        self.weight = Parameter(np.ones(normalized_shape, dtype)) if elementwise_affine else None
        self.eps = eps

    def forward(self, x: Value) -> Value:
        trailing = self.normalized_shape
        if getattr(x, "shape", ())[-1:] == trailing:
            return self._normalized(x)
        x = as_real(x, name := type(self).__name__)
        if x.shape[-len(trailing) :] != trailing:
            raise ValueError(
                f"{name} needs an input whose shape ends in {trailing}, not {x.shape}."
            )
        rows = x.reshape(*x.shape[: -len(trailing)], math.prod(trailing))
        return self._normalized(rows).reshape(x.shape)

    def _as_row(self, y: Value | None) -> Value | None:
        if y is None or len(shape := self.normalized_shape) == 1:
            return y
        return np.broadcast_to(y, shape).reshape(math.prod(shape))

    def _normalized(self, rows: Value) -> Value:
        raise NotImplementedError


class LayerNorm(_TrailingNorm):
    """`layer_norm` over the last axes, with its own weight and bias."""

    eps: float

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, dtype=dtype)
        shifted = elementwise_affine and bias
        self.bias = Parameter(np.zeros(normalized_shape, dtype)) if shifted else None

    def _normalized(self, rows: Value) -> Value:
        if len(self.normalized_shape) == 1:
            return layer_norm(rows, self.weight, self.bias, self.eps)
        return layer_norm(rows, self._as_row(self.weight), self._as_row(self.bias), self.eps)


class RMSNorm(_TrailingNorm):
    """`rms_norm` over the last axes, with its own weight."""

    def _normalized(self, rows: Value) -> Value:
        return rms_norm(rows, self._as_row(self.weight), self.eps)


class _BatchNorm(Module):
    _layouts: ClassVar[dict[int, str]]
    _optional = ("num_batches_tracked",)  # Many published weights are older than this counter.

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        name = type(self).__name__
        self.num_features = whole(name, "num_features", num_features)
        self.eps = eps
        self.momentum = None if momentum is None else fraction(name, "momentum", momentum)
        self.track_running_stats = track_running_stats
        self.weight = Parameter(np.ones(num_features, dtype)) if affine else None
        self.bias = Parameter(np.zeros(num_features, dtype)) if affine else None
        if track_running_stats:
            self.running_mean = Buffer(np.zeros(num_features, dtype))
            self.running_var = Buffer(np.ones(num_features, dtype))
            self.num_batches_tracked = Buffer(np.int64(0))

    def forward(self, x: Value) -> Value:
        x = as_real(x, type(self).__name__)
        if self.track_running_stats:
            note_use([self.running_mean, self.running_var])
        return in_float32_if_half(self._normalized, x, self.weight, self.bias)

    def _normalized(self, x: Value, weight: Value | None, bias: Value | None) -> Value:
        name = type(self).__name__
        if x.ndim not in self._layouts or x.shape[1] != self.num_features:
            layouts = " or ".join(self._layouts.values()).format(self.num_features)
            raise ValueError(f"{name} needs an input of shape {layouts}, not {x.shape}.")
        places = math.prod(x.shape[2:])
        count = len(x) * places
        # Statistics are taken for each sample and then pooled, unless samples are small.
        joined = places < _FEWEST_PLACES
        samples = x.swapaxes(0, 1) if joined else x
        blocks = samples.reshape((1, x.shape[1], count) if joined else (*x.shape[:2], places))
        if self.track_running_stats and not self.training:
            mean, variance = self._running_statistics()
        elif count < 2:
            raise ValueError(
                f"{name} needs more than one value for each channel to take a variance, not "
                f"the shape {x.shape}. Call `eval()` to predict on single samples."
            )
        else:
            mean, variance = pooled(Moments.apply(blocks), axis=0)
            if self.track_running_stats:
                self._observe(mean, variance * (count / (count - 1)))
        y = standardized(blocks, mean, variance, weight, bias, self.eps)
        return y.reshape(samples.shape).swapaxes(0, 1) if joined else y.reshape(x.shape)

    def _running_statistics(self) -> Value:
        """The mean and variance of one instant, read under `jit` after any earlier update."""

        def statistics() -> Array:
            both = np.stack(read_state([self.running_mean, self.running_var]))
            if both.dtype != np.float16:
                return both
            if np.isinf(both).any():
                raise OverflowError(
                    f"The running statistics of {type(self).__name__} have overflowed float16. "
                    "Keep this layer in float32, or scale its input down."
                )
            return both.astype(np.float32)

        return read(statistics)

    def _observe(self, mean: Value, variance: Value) -> None:
        state = self.running_mean, self.running_var, self.num_batches_tracked
        update(state, partial(_track, state, self.momentum), mean, variance)


def _track(state: Sequence[Buffer], momentum: float | None, mean: Array, variance: Array) -> None:
    *averages, batches = state

    def locked() -> None:
        seen = np.asarray(batches._data + 1)
        rate = 1 / int(seen) if momentum is None else momentum
        changes = batches._updating(seen)
        for average, latest in zip(averages, (mean, variance), strict=True):
            old = average._data.astype(np.result_type(average.dtype, latest), copy=False)
            blended = (1 - rate) * old + rate * latest
            changes += average._updating(blended.astype(average.dtype, copy=False))
        sync.assign_all(changes)

    with_leaves_locked(guards_of(state), locked)


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of (batch, channels) or (batch, channels, length).

    Training uses the batch's statistics and updates the running ones, which `eval()` uses.
    """

    _layouts: ClassVar = {2: "(batch, {0})", 3: "(batch, {0}, length)"}


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for (batch, channels, height, width)."""

    _layouts: ClassVar = {4: "(batch, {0}, height, width)"}


class _InstanceNorm(_BatchNorm):
    _axes: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        # As in PyTorch, no momentum means that the running statistics stay as they are.
        super().__init__(num_features, eps, momentum or 0, affine, track_running_stats, dtype=dtype)

    def _normalized(self, x: Value, weight: Value | None, bias: Value | None) -> Value:
        name = type(self).__name__
        x = as_signal(name, x, self._axes)
        channels, places = x.shape[-self._axes - 1], math.prod(x.shape[-self._axes :])
        if channels != self.num_features:
            raise ValueError(f"{name} needs {self.num_features} channels, not the shape {x.shape}.")
        blocks = x.reshape(-1, channels, places)
        if self.track_running_stats and not self.training:
            mean, variance = self._running_statistics()
        elif places < 2:
            raise ValueError(f"{name} needs more than one place for a variance, not {x.shape}.")
        else:
            mean, variance = Moments.apply(blocks)
            if self.track_running_stats:
                self._observe(mean.mean(0), variance.mean(0) * (places / (places - 1)))
        y = standardized(blocks, mean, variance, weight, bias, self.eps)
        return y.reshape(x.shape)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of (batch, channels, length)."""

    _axes = 1


class InstanceNorm2d(_InstanceNorm):
    """`InstanceNorm1d` for (batch, channels, height, width)."""

    _axes = 2
