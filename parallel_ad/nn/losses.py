"""Loss functions, and the same as layers. `reduction` is "mean", "sum" or "none"."""

import functools

import numpy as np

from parallel_ad.arrays import Array, read_only
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value, typed_as_tensor
from parallel_ad.kernels.labels import factors_of
from parallel_ad.nn.arguments import fraction, one_of
from parallel_ad.nn.module import Module
from parallel_ad.nn.state import Buffer
from parallel_ad.ops.activations import as_real
from parallel_ad.ops.batching import Broadcasting
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.labels import LabelLogProbability
from parallel_ad.ops.logic import without_gradient
from parallel_ad.ops.matmul import broadcasts
from parallel_ad.ops.normalization import log_softmax

_REDUCTIONS = ("mean", "sum", "none")
# PyTorch's bounds, which keep a confident mistake's loss and gradient finite.
_LEAST_LOG, _LEAST_VARIANCE = -100.0, 1e-12
# With fewer classes, multiplying whole rows is quicker than looking the labels up.
_WORTH_PICKING = 128


@typed_as_tensor
def mse_loss(input: Value, target: Value, *, reduction: str = "mean") -> Value:
    """`(input - target)**2`, for two arrays of one shape."""
    x, target = _paired("mse_loss", input, target)
    return _reduced("mse_loss", np.square(x - target), None, reduction)


@functools.lru_cache(maxsize=16)
def _ones(count: int) -> Array:
    return read_only(np.ones(count))


@typed_as_tensor
def cross_entropy(
    input: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    """The negative log-likelihood of logits (batch, classes, ...) or (classes,).

    `target` holds integer labels of shape (batch, ...), or probabilities of the logits' shape.
    `weight` has one factor for each class. If every label is ignored, the mean is 0.
    """
    name = "cross_entropy"
    logits, target = as_real(input, name), as_value(target)
    axis, labelled = int(logits.ndim > 1), target.dtype.kind in "iu"
    label_shape = logits.shape[:axis] + logits.shape[axis + 1 :]
    if not logits.ndim or target.shape != (label_shape if labelled else logits.shape):
        raise ValueError(
            f"{name}: logits of shape {logits.shape} need integer labels of shape {label_shape} "
            f"or floating-point probabilities of their own shape, not {target.dtype} of shape "
            f"{target.shape}. Classes are axis 1; for sequences, reshape to (-1, classes)."
        )
    classes = logits.shape[axis]
    if weight is not None and np.shape(weight) != (classes,):
        raise ValueError(f"{name}: weight must have shape ({classes},), not {np.shape(weight)}.")
    one_of(name, "reduction", reduction, _REDUCTIONS)
    logits = _classes_last(logits)
    if labelled:
        smooths = type(label_smoothing) not in (int, float) or label_smoothing != 0
        if classes >= _WORTH_PICKING and not smooths:
            rows = logits.reshape(-1, classes).astype(logits.dtype.newbyteorder("="), copy=False)
            labels = target.reshape(-1).astype(np.int64, copy=False)
            log_p = LabelLogProbability.apply(rows, labels).reshape(*label_shape, 1)
        else:
            log_p = log_softmax(logits)
        row = np.zeros(log_p.shape[-1], log_p.dtype)
        if type(label_smoothing) is float:
            label_smoothing = np.float64(label_smoothing)
        settings = label_smoothing, np.int64(ignore_index), np.bool(reduction == "mean"), row
        factors = without_gradient(
            factors_of,
            target if target.ndim == 1 else target.reshape(-1),
            _ones(classes) if weight is None else weight,
            *settings,
            cores=(1, *[None] * 5),
        )
        factors = factors if target.ndim == 1 else factors.reshape(log_p.shape)
        return chain(factors, log_p).sum(axis=-1 if reduction == "none" else None)
    if isinstance(label_smoothing, int | float):
        fraction(name, "label_smoothing", label_smoothing)
    wanted = _classes_last(_like(target, logits))
    wanted = wanted * (1 - label_smoothing) + label_smoothing / classes
    wanted = wanted if weight is None else wanted * _like(weight, logits)
    return _reduced(name, -chain(wanted, log_softmax(logits)).sum(axis=-1), None, reduction)


def _classes_last(x: Value) -> Value:
    return x if x.ndim < 3 else x.transpose(0, *range(2, x.ndim), 1)


class LogLoss(Broadcasting):
    cost = 3.0

    def forward(self, p: Array, target: Array) -> Value:
        if (outside := (p < 0) | (p > 1)).any():
            raise ValueError(
                f"binary_cross_entropy needs probabilities from 0 to 1, not {p[outside][0]}. "
                "For logits, use binary_cross_entropy_with_logits."
            )
        self.save(p, target)
        log_p, log_not_p = _bounded_logs(p)
        return -(log_p * target + log_not_p * (1 - target))

    def backward(self, grad: Value, p: Value, target: Value) -> Gradients:
        def in_target() -> Value:
            log_p, log_not_p = _bounded_logs(p)
            return chain(grad, log_not_p - log_p)

        def in_p() -> Value:
            variance = p * (1 - p)
            # Only a mistake's slope needs the bound. That of a confident hit is near 1 or -1.
            hit = (np.rint(p) == target) & (variance > 0)
            divisor = np.where(hit, variance, np.maximum(variance, _LEAST_VARIANCE))
            return chain(grad, (p - target) / divisor)

        return in_p, in_target


def _bounded_logs(p: Value) -> tuple[Value, Value]:
    never, always = p == 0, p == 1
    log_p = np.where(never, _LEAST_LOG, np.log(np.where(never, 1.0, p)))
    log_not_p = np.where(always, _LEAST_LOG, np.log1p(np.where(always, 0.0, -p)))
    return np.maximum(log_p, _LEAST_LOG), log_not_p


@typed_as_tensor
def binary_cross_entropy(
    input: Value, target: Value, weight: Value | None = None, *, reduction: str = "mean"
) -> Value:
    """`-target * log(input) - (1 - target) * log(1 - input)`, with each log at least -100."""
    name = "binary_cross_entropy"
    return _reduced(name, LogLoss.apply(*_paired(name, input, target)), weight, reduction)


@typed_as_tensor
def binary_cross_entropy_with_logits(
    input: Value,
    target: Value,
    weight: Value | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Value | None = None,
) -> Value:
    """`binary_cross_entropy(sigmoid(input), target)`, exact for logits of any size."""
    name = "binary_cross_entropy_with_logits"
    x, target = _paired(name, input, target)
    positive = target if pos_weight is None else target * _factor(name, pos_weight, x)
    # The two sides share their curved part. All terms take one side at 0, as in `softplus`.
    above, negative = x > 0, 1 - target
    low = np.where(above, -x, x)
    curved: Value = np.log1p(np.exp(low))
    curved = curved if pos_weight is None else chain(positive + negative, curved)
    losses = curved - chain(np.where(above, negative, positive), low)
    return _reduced(name, losses, weight, reduction)


def _like(value: Value, x: Value) -> Value:
    """In `x`'s dtype, so that float64 or integer targets leave a float32 model float32."""
    return as_real(value, "A loss").astype(x.dtype, copy=False)


def _paired(owner: str, x: Value, target: Value) -> tuple[Value, Value]:
    x = as_real(x, owner)
    if (target := _like(target, x)).shape != x.shape:
        raise ValueError(
            f"{owner}: input {x.shape} and target {target.shape} must have the same shape, since "
            "broadcasting would compare the wrong pairs. Reshape one of them."
        )
    return x, target


def _factor(owner: str, weight: Value, x: Value) -> Value:
    if not broadcasts((weight := _like(weight, x)).shape, x.shape):
        raise ValueError(f"{owner}: a weight of shape {weight.shape} does not fit {x.shape}.")
    return weight


def _reduced(owner: str, losses: Value, weight: Value | None, reduction: str) -> Value:
    losses = losses if weight is None else chain(_factor(owner, weight, losses), losses)
    if one_of(owner, "reduction", reduction, _REDUCTIONS) == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = one_of(type(self).__name__, "reduction", reduction, _REDUCTIONS)


class _WeightedLoss(_Loss):
    def __init__(self, weight: Value | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.weight = None if weight is None else Buffer(weight)


class MSELoss(_Loss):
    """`mse_loss` as a layer."""

    def forward(self, input: Value, target: Value) -> Value:
        return mse_loss(input, target, reduction=self.reduction)


class CrossEntropyLoss(_WeightedLoss):
    """`cross_entropy` as a layer."""

    def __init__(
        self,
        weight: Value | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: Value, target: Value) -> Value:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class BCELoss(_WeightedLoss):
    """`binary_cross_entropy` as a layer."""

    def forward(self, input: Value, target: Value) -> Value:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """`binary_cross_entropy_with_logits` as a layer."""

    def __init__(
        self,
        weight: Value | None = None,
        *,
        reduction: str = "mean",
        pos_weight: Value | None = None,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.pos_weight = None if pos_weight is None else Buffer(pos_weight)

    def forward(self, input: Value, target: Value) -> Value:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )
