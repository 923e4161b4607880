"""Attention: in blocks, or with the whole matrix of weights where it is needed."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from parallel_ad.arrays import Shape
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.attention import attend, attend_grad, tiles_for
from parallel_ad.kernels.blocks import Block, Workspace, order_of
from parallel_ad.ops.batching import Batched, all_batched
from parallel_ad.ops.elementwise import mutual_chain
from parallel_ad.ops.fused import Fused
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matmul import chain_matmul, matmul
from parallel_ad.ops.normalization import SoftmaxGrad, softmax
from parallel_ad.ops.reductions import summed
from parallel_ad.ops.shapes import zeros_if_none

# The kernel gives each query a lane. For fewer, as in decoding, plain products are quicker.
_FEWEST_QUERIES = 3


def _scale(q: Value) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1))


def _as_mask(mask: Value) -> Value:
    if (mask := as_value(mask)).dtype.kind not in "bf":
        raise TypeError(f"attention: mask must be boolean or floating-point, not {mask.dtype}.")
    return mask


def attention_weights(q: Value, k: Value, masks: Sequence[Value], causal: bool) -> Value:
    scale, keys = _scale(q), k.shape[-2]
    # A masked key may be infinite, and what comes of that is thrown away.
    with np.errstate(invalid="ignore") if masks or causal else nullcontext():
        scores = matmul(q * scale, k.mT) if q.shape[-1] < keys else matmul(q, k.mT) * scale
        for mask in map(_as_mask, masks):
            if mask.dtype.kind == "f":
                mask = mask.astype(scores.dtype, copy=False)
                scores, mask = scores + mask, mask != -math.inf
            scores = np.where(mask, scores, -math.inf)
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool), scores, -math.inf)
    return softmax(scores)


def _with_masks(space: Workspace[Block], inputs: Sequence[Block]) -> list[Block]:
    q, k, v, *masks = inputs
    shape = (*q.shape[:3], k.shape[2])
    return [q, k, v, *(space.broadcast(mask, shape) for mask in masks)]


class _OverHeads(Fused):
    """The inputs are (batch, heads, ...). They begin with q, k, v, a boolean mask and an additive
    one, and only the masks may broadcast."""

    def __init__(self, causal: bool) -> None:
        self.causal = causal

    def batch(self, batched: Batched, *inputs: Value) -> tuple[Value, ...]:
        members = all_batched(batched, inputs)
        front = members[0].shape[:2]
        joined = [
            x if not flag and len(x) == 1 < front[1] else _joined(stack, (*front, stack.shape[2]))
            for x, flag, stack in zip(inputs, batched, members, strict=True)
        ]
        return tuple(y.reshape(*front, *y.shape[1:]) for y in self.again(*joined))


class Attention(_OverHeads):
    """After the result come the softmax's shifts and scales, which only AttentionGrad reads."""

    saves_outputs = True

    def compute(self, space: Workspace[Block], *inputs: Block) -> tuple[Block, ...]:
        q, k, v = inputs[:3]
        # Laid out as q is, heads that were split off by a view can be joined again by one.
        out = space.empty((*q.shape[:3], v.shape[3]), q.dtype, order_of(q))
        shifts, scales = space.empty(q.shape[:3], q.dtype), space.empty(q.shape[:3], q.dtype)
        tiles = tiles_for(attend, q.shape, k.shape[2], self.causal)
        space.run(tiles, _with_masks(space, inputs), out, shifts, scales)
        return out, shifts, scales

    def backward(self, grads: tuple[Value, ...], *saved: Value) -> Gradients:
        grad, (q, k, v, *masks) = grads[0], saved[:5]
        if grad is None:
            return (None,) * 5

        def in_bias() -> Value:
            weights = attention_weights(q, k, masks, self.causal)
            return SoftmaxGrad.apply(chain_matmul(grad, v.mT), weights)

        return *AttentionGrad.apply(*saved[:5], grad, *saved[5:], causal=self.causal), None, in_bias


class AttentionGrad(_OverHeads):
    """The gradients of q, k and v. After Attention's inputs come the gradient, and its results."""

    def compute(self, space: Workspace[Block], *inputs: Block) -> tuple[Block, ...]:
        q, k, v = inputs[:3]
        tiles = tiles_for(attend_grad, q.shape, k.shape[2], self.causal)
        in_q, in_k, in_v = (space.empty(x.shape, x.dtype, order_of(x)) for x in (q, k, v))
        space.run(tiles, [*_with_masks(space, inputs[:5]), *inputs[5:]], in_q, in_k, in_v)
        return in_q, in_k, in_v

    def backward(self, grads: tuple[Value, ...], *saved: Value) -> Gradients:
        q, k, v, *masks, grad = saved[:6]
        for_q, for_k, for_v = map(zeros_if_none, grads, (q, k, v))
        weights, scale = attention_weights(q, k, masks, self.causal), _scale(q)

        def centred(x: Value) -> tuple[Value, Value]:
            mean = summed(mutual_chain(x, weights), (3,), keepdims=True)
            return x - mean, mean

        # The first gradient goes from the result to the weights, to the scores, and to q and k.
        pull = chain_matmul(grad, v.mT)
        slopes = SoftmaxGrad.apply(pull, weights)
        for_slopes = (chain_matmul(for_q, k.mT) + chain_matmul(q, for_k.mT)) * scale
        for_pull = SoftmaxGrad.apply(for_slopes, weights)
        for_weights = mutual_chain(for_slopes, centred(pull)[0]) + chain_matmul(grad, for_v.mT)
        for_weights = for_weights - mutual_chain(pull, centred(for_slopes)[1])
        for_scores = SoftmaxGrad.apply(for_weights, weights)
        return (
            lambda: (chain_matmul(for_scores, k) + chain_matmul(slopes, for_k)) * scale,
            lambda: (chain_matmul(for_scores.mT, q) + chain_matmul(slopes.mT, for_q)) * scale,
            lambda: chain_matmul(for_pull.mT, grad),
            None,
            for_scores,
            lambda: chain_matmul(for_pull, v) + chain_matmul(weights, for_v),
            *(None,) * 3,
        )


def _joined(x: Value, front: Shape) -> Value:
    """`x` broadcast to these first axes, with all but the last of them as one."""
    rest = x.shape[len(front) :]
    if x.shape[: len(front)] != front:
        x = np.broadcast_to(x, front + rest)
    return x if len(front) == 2 else x.reshape(math.prod(front[:-1]), front[-1], *rest)


def attended(q: Value, k: Value, v: Value, masks: Sequence[Value], causal: bool) -> Value:
    """`attention_weights(q, k, masks, causal) @ v`."""
    masks, dtype = [_as_mask(mask) for mask in masks], np.result_type(q.dtype, k.dtype, v.dtype)
    square = q.shape[-2], k.shape[-2]
    shape = np.broadcast_shapes(*(x.shape[:-2] + square for x in (q, k, v)), *map(np.shape, masks))
    if square[0] < _FEWEST_QUERIES or dtype.char not in "fd" or shape[-2:] != square or 0 in shape:
        return chain_matmul(attention_weights(q, k, masks, causal), v)
    front = (1, 1, *shape[:-2])[-max(len(shape) - 2, 2) :]

    def with_heads(x: Value, broadcasts: bool) -> Value:
        x = x if x.dtype in (dtype, bool if broadcasts else dtype) else x.astype(dtype)
        if (missing := len(front) + 2 - x.ndim) > 0:
            x = x.reshape(*[1] * missing, *x.shape)
        if not broadcasts:
            return _joined(x, front)
        shared = len(front) == 2 or math.prod(x.shape[:-3]) == 1
        return _joined(x, x.shape[:-2] if shared else (*front[:-1], x.shape[-3]))

    def combined(kind: str, neutral: Value, combine: Callable[..., Value]) -> Value:
        alike = [mask for mask in masks if mask.dtype.kind == kind] or [neutral]
        return with_heads(functools.reduce(combine, alike), broadcasts=True)

    allowed = combined("b", np.ones((), bool), np.logical_and)
    bias = combined("f", np.zeros((), dtype), np.add)
    heads = [with_heads(x, broadcasts=False) for x in (q, k, v)]
    y = Attention.apply(*heads, allowed, bias, causal=causal)[0]
    return y if len(shape) == 4 else y.reshape(*shape[:-1], v.shape[-1])
