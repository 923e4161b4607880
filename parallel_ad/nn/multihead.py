"""Multi-head attention."""

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.arrays import Shape
from parallel_ad.core.tensor import Parameter, Value
from parallel_ad.nn import init
from parallel_ad.nn.arguments import fraction, in_float32_if_half, whole
from parallel_ad.nn.functional import dropout
from parallel_ad.nn.layers import Linear
from parallel_ad.nn.module import Module
from parallel_ad.ops.attention import attended, attention_weights
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matmul import chain_matmul, linear

_NAME = "MultiheadAttention"


class MultiheadAttention(Module):
    """`output, weights = layer(query, key, value)`, on (steps, batch, features) by default.

    As in PyTorch, a boolean mask is True where attention is *not* allowed, the opposite of
    `pad.nn.attention`. A floating-point mask is added to the scores.
    """

    _matrices = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.embed_dim = whole(_NAME, "embed_dim", embed_dim)
        self.num_heads = whole(_NAME, "num_heads", num_heads)
        if embed_dim % num_heads:
            raise ValueError(
                f"{_NAME}: num_heads ({num_heads}) must divide embed_dim ({embed_dim})."
            )
        self.kdim = embed_dim if kdim is None else whole(_NAME, "kdim", kdim)
        self.vdim = embed_dim if vdim is None else whole(_NAME, "vdim", vdim)
        self.dropout, self.batch_first = fraction(_NAME, "dropout", dropout), batch_first

        def projection(inputs: int, outputs: int = embed_dim) -> Parameter:
            return init.xavier_uniform_(Parameter(np.zeros((inputs, outputs), dtype)))

        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = projection(embed_dim, 3 * embed_dim) if packed else None
        if not packed:
            self.q_proj_weight = projection(embed_dim)
            self.k_proj_weight = projection(self.kdim)
            self.v_proj_weight = projection(self.vdim)
        self.in_proj_bias = Parameter(np.zeros(3 * embed_dim, dtype)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Value,
        key: Value,
        value: Value,
        key_padding_mask: Value | None = None,
        need_weights: bool = True,
        attn_mask: Value | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Value, Value | None]:
        """`is_causal` needs no `attn_mask`. A query that sees no key has zero weights."""
        inputs = [as_value(x) for x in (query, key, value)]
        swapped = inputs[0].ndim == 3 and not self.batch_first
        self._check_shapes([x.shape for x in inputs], batch_axis=int(swapped))
        projected = self._project(inputs, shared=query is key is value)
        q, k, v = (self._split_heads(x.swapaxes(0, 1) if swapped else x) for x in projected)

        batch, queries, keys = q.shape[:-3], q.shape[-2], k.shape[-2]
        masks = []
        if key_padding_mask is not None:
            mask = _allowing("key_padding_mask", key_padding_mask, (*batch, keys))
            masks.append(mask.reshape(*batch, 1, 1, keys))
        if attn_mask is not None:
            each_head = (self.num_heads * (batch[0] if batch else 1), queries, keys)
            mask = _allowing("attn_mask", attn_mask, (queries, keys), each_head)
            masks.append(mask if mask.ndim == 2 else mask.reshape(*q.shape[:-1], keys))
        if need_weights or (self.dropout and self.training):
            weights = in_float32_if_half(
                lambda q, k: attention_weights(q, k, masks, is_causal), q, k
            )
            if self.dropout:
                weights = dropout(weights, self.dropout, self.training)
            mixed = chain_matmul(weights, v)
        else:
            mixed = in_float32_if_half(lambda q, k, v: attended(q, k, v, masks, is_causal), q, k, v)

        mixed = mixed.swapaxes(-3, -2)
        mixed = mixed.swapaxes(0, 1) if swapped else mixed
        output = self.out_proj(mixed.reshape(inputs[0].shape))
        if not need_weights:
            return output, None
        return output, weights.mean(axis=-3) if average_attn_weights else weights

    def _check_shapes(self, shapes: list[Shape], batch_axis: int) -> None:
        query, key, value = shapes
        if not (
            len(query) == len(key) == len(value) in (2, 3)
            and (query[-1], key[-1], value[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and key[:-1] == value[:-1]
            and (len(query) == 2 or query[batch_axis] == key[batch_axis])
        ):
            layout = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"{_NAME}: query {query}, key {key} and value {value} must be ({layout}, features) "
                f"or (steps, features), with {self.embed_dim}, {self.kdim} and {self.vdim} "
                "features, one batch size, and as many keys as values."
            )

    def _project(self, inputs: list[Value], shared: bool) -> list[Value]:
        packed, bias, n = self.in_proj_weight, self.in_proj_bias, self.embed_dim

        def thirds(x: Value) -> list[Value]:
            return [x[..., k * n : (k + 1) * n] for k in range(3)]

        if packed is None:
            weights: list[Value] = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif shared:
            return thirds(linear(inputs[0], packed, bias))
        else:
            weights = thirds(packed)
        return list(map(linear, inputs, weights, [None] * 3 if bias is None else thirds(bias)))

    def _split_heads(self, x: Value) -> Value:
        depth = self.embed_dim // self.num_heads
        return x.reshape(*x.shape[:-1], self.num_heads, depth).swapaxes(-3, -2)


def _allowing(name: str, mask: Value, *shapes: Shape) -> Value:
    """The mask in the sense of `attention`, where True allows."""
    if (mask := as_value(mask)).shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{_NAME}: {name} must have shape {expected}, not {mask.shape}.")
    return ~mask if mask.dtype.kind == "b" else mask
