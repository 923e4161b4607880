"""LSTM and GRU layers."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.arrays import Array, Shape
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.nn.arguments import fraction, whole
from parallel_ad.nn.functional import dropout
from parallel_ad.nn.layers import fresh_parameter
from parallel_ad.nn.module import Module
from parallel_ad.nn.sweeps import Carry, GruSweep, LstmSweep, Sweep
from parallel_ad.ops.activations import as_real
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import without_gradient


class _Recurrent(Module):
    _sweep: ClassVar[type[Sweep]]
    _matrices = ("weight_ih", "weight_hh")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        name = type(self).__name__
        self.input_size = whole(name, "input_size", input_size)
        self.hidden_size = whole(name, "hidden_size", hidden_size)
        self.num_layers = whole(name, "num_layers", num_layers)
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bidirectional
        self.dropout = fraction(name, "dropout", dropout)
        self._directions = ("", "_reverse") if bidirectional else ("",)
        width = self._sweep.gates * hidden_size
        for layer in range(num_layers):
            inputs = hidden_size * len(self._directions) if layer else input_size
            shapes = {"weight_ih": (inputs, width), "weight_hh": (hidden_size, width)}
            biases = {"bias_ih": (width,), "bias_hh": (width,)} if bias else {}
            for direction in self._directions:
                for kind, shape in (shapes | biases).items():
                    parameter = fresh_parameter(shape, hidden_size, dtype)
                    setattr(self, f"{kind}_l{layer}{direction}", parameter)

    def _run(
        self, x: Value, initial: Sequence[Value | None], lengths: Value | None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The last layer's outputs, and the final states. None in `initial` means zeros."""
        name = type(self).__name__
        x = as_real(x, name)
        batched = x.ndim == 3
        swapped = batched and self.batch_first
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or not x.shape[int(swapped)]:
            layout = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"{name} needs an input of shape ({layout}, {self.input_size}) or "
                f"(steps, {self.input_size}), with at least one step, not {x.shape}."
            )
        x = x.swapaxes(0, 1) if swapped else x
        shape = (self.num_layers * len(self._directions), *x.shape[1:-1], self.hidden_size)
        states = [np.zeros(shape, x.dtype) if s is None else as_value(s) for s in initial]
        for state in states:
            if state.shape != shape:
                raise ValueError(
                    f"{name}: the initial state must have shape {shape}, with layers times "
                    f"directions first, not {state.shape}."
                )
        idle = None if lengths is None else _padding(name, as_value(lengths), x.shape)
        if not batched:
            x, states = x[:, None], [state[:, None] for state in states]
        x, finals = self._layers(x, states, idle)
        if not batched:
            x, finals = x[:, 0], tuple(state[:, 0] for state in finals)
        return x.swapaxes(0, 1) if swapped else x, finals  # type: ignore[return-value]

    def _layers(self, x: Value, states: list[Value], idle: Value | None) -> tuple[Value, Carry]:
        x = x if idle is None else np.where(idle, 0, x)  # Padding may hold anything, even NaN.
        mask = np.False_ if idle is None else idle
        finals: list[Carry] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = dropout(x, self.dropout, self.training)
            outputs = []
            for direction in self._directions:
                carry = [state[len(finals)] for state in states]
                weights = self._weights(f"l{layer}{direction}")
                hidden, *carry = self._sweep.call(
                    mask, x, *carry, *weights, reverse=bool(direction), padded=idle is not None
                )
                outputs.append(hidden)
                finals.append(tuple(carry))
            x = np.concatenate(outputs, axis=-1) if self.bidirectional else outputs[0]
        x = x if idle is None else np.where(idle, 0, x)
        return x, tuple(map(np.stack, zip(*finals, strict=True)))

    def _weights(self, suffix: str) -> list[Value]:
        kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if self.bias else 2]
        return [getattr(self, f"{kind}_{suffix}") for kind in kinds]


def _padding(owner: str, lengths: Value, shape: Shape) -> Value:
    """(steps, batch, 1), and True past the end of each sequence."""
    if lengths.dtype.kind not in "iu" or lengths.shape != shape[1:-1]:
        raise ValueError(
            f"{owner}: lengths must be integers of shape {shape[1:-1]}, one for each sequence, not "
            f"{lengths.dtype} of shape {lengths.shape}."
        )
    return without_gradient(_past_the_end, lengths.reshape(-1), cores=(1,), steps=shape[0])


def _past_the_end(lengths: Array, steps: int) -> Array:
    if (outside := (lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"lengths must be from 0 to the {steps} steps, not {lengths[outside][0]}.")
    return np.asarray(np.arange(steps)[:, None, None] >= lengths[..., None, :, None])


class LSTM(_Recurrent):
    """`output, (h, c) = lstm(x, (h, c))`, with gates in the order input, forget, cell, output.

    With `lengths`, each sequence of a padded batch is treated as if it were alone, and its output
    is zero past its end.
    """

    _sweep = LstmSweep

    def forward(
        self, input: Value, hx: Carry | None = None, *, lengths: Value | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError("LSTM: the initial state must be a pair (h, c).")
        output, (hidden, cell) = self._run(input, hx or (None, None), lengths)
        return output, (hidden, cell)

    def _weights(self, suffix: str) -> list[Value]:
        weights = super()._weights(suffix)
        return [*weights[:2], weights[2] + weights[3]] if self.bias else weights


class GRU(_Recurrent):
    """`output, h = gru(x, h)`, with gates in the order reset, update, new. See `LSTM`."""

    _sweep = GruSweep

    def forward(
        self, input: Value, hx: Value | None = None, *, lengths: Value | None = None
    ) -> tuple[Tensor, Tensor]:
        output, (hidden,) = self._run(input, (hx,), lengths)
        return output, hidden
