"""The layers of the original transformer, and stacks of them."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.core.tensor import Value
from parallel_ad.nn.activations import gelu
from parallel_ad.nn.arguments import one_of, whole
from parallel_ad.nn.containers import ModuleList
from parallel_ad.nn.layers import Dropout, Linear
from parallel_ad.nn.module import Module
from parallel_ad.nn.multihead import MultiheadAttention
from parallel_ad.nn.normalization import LayerNorm
from parallel_ad.ops.activations import relu

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {"relu": relu, "gelu": gelu}


class _TransformerLayer(Module):
    _attends_to_memory: ClassVar[bool] = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Value], Value] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        def attention() -> MultiheadAttention:
            return MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype
            )

        def norm() -> LayerNorm:
            return LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)

        self.self_attn = attention()
        if self._attends_to_memory:
            self.multihead_attn = attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm_first = norm_first
        self.norm1, self.dropout1 = norm(), Dropout(dropout)
        self.norm2, self.dropout2 = norm(), Dropout(dropout)
        if self._attends_to_memory:
            self.norm3, self.dropout3 = norm(), Dropout(dropout)
        if not callable(activation):
            name = one_of(type(self).__name__, "activation", activation, _ACTIVATIONS)
            activation = _ACTIVATIONS[name]
        self.activation = activation

    def _residual(
        self, x: Value, branch: Callable[[Value], Value], norm: LayerNorm, dropout: Dropout
    ) -> Value:
        return x + dropout(branch(norm(x))) if self.norm_first else norm(x + dropout(branch(x)))

    def _feed_forward(self, x: Value) -> Value:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attending(
    layer: Module, memory: Value | None, mask: Value | None, padding: Value | None, causal: bool
) -> Callable[[Value], Value]:
    """Attention to `memory`, or without one to the queries themselves."""

    def branch(x: Value) -> Value:
        source = x if memory is None else memory
        options = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": bool(causal)}
        output: Value = layer(x, source, source, need_weights=False, **options)[0]
        return output

    return branch


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and a feed-forward network. Masks are those of `MultiheadAttention`."""

    def forward(
        self,
        src: Value,
        src_mask: Value | None = None,
        src_key_padding_mask: Value | None = None,
        is_causal: bool = False,
    ) -> Value:
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._residual(src, attend, self.norm1, self.dropout1)
        return self._residual(x, self._feed_forward, self.norm2, self.dropout2)


class TransformerDecoderLayer(_TransformerLayer):
    """Self-attention, attention to an encoder's `memory`, and a feed-forward network."""

    _attends_to_memory = True

    def forward(
        self,
        tgt: Value,
        memory: Value,
        tgt_mask: Value | None = None,
        memory_mask: Value | None = None,
        tgt_key_padding_mask: Value | None = None,
        memory_key_padding_mask: Value | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Value:
        if memory is None:
            raise TypeError(
                "TransformerDecoderLayer needs the encoder's output as `memory`. For a decoder "
                "alone, use TransformerEncoderLayer with is_causal=True."
            )
        attend = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        recall = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = self._residual(tgt, attend, self.norm1, self.dropout1)
        x = self._residual(x, recall, self.norm2, self.dropout2)
        return self._residual(x, self._feed_forward, self.norm3, self.dropout3)


class _LayerStack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.num_layers = whole(type(self).__name__, "num_layers", num_layers)
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.norm = norm

    def _through(self, x: Value, *args: Any, **options: Any) -> Value:
        for layer in self.layers:
            x = layer(x, *args, **options)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_LayerStack):
    """`num_layers` copies of a layer, which all begin with its weights, and then `norm`."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Value,
        mask: Value | None = None,
        src_key_padding_mask: Value | None = None,
        is_causal: bool = False,
    ) -> Value:
        return self._through(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_LayerStack):
    """`num_layers` copies of a decoder layer, and then `norm`. It is called as the layer is."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self, tgt: Value, memory: Value, *masks: Value | bool | None, **options: Any
    ) -> Value:
        return self._through(tgt, memory, *masks, **options)
