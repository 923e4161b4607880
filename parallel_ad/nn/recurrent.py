"""LSTM and GRU layers. The input's product with its weight is taken once, for all steps."""

from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.arrays import Value
from parallel_ad.nn.functional import dropout
from parallel_ad.nn.layers import fresh_parameter
from parallel_ad.nn.module import Module
from parallel_ad.nn.settings import fraction, whole
from parallel_ad.ops.activations import as_real, sigmoid
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matmul import linear
from parallel_ad.transforms.scan import scan
from parallel_ad.transforms.shards import check_steps_are_whole

# What one step hands to the next: the hidden state, and for an LSTM the cell.
Carry = tuple[Value, ...]


class _Recurrent(Module):
    _gates: ClassVar[int]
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
        width = self._gates * hidden_size
        for layer in range(num_layers):
            inputs = hidden_size * len(self._directions) if layer else input_size
            shapes = {"weight_ih": (inputs, width), "weight_hh": (hidden_size, width)}
            biases = {"bias_ih": (width,), "bias_hh": (width,)} if bias else {}
            for direction in self._directions:
                for kind, shape in (shapes | biases).items():
                    parameter = fresh_parameter(shape, hidden_size, dtype)
                    setattr(self, f"{kind}_l{layer}{direction}", parameter)

    def _run(self, x: Value, initial: Carry) -> tuple[Value, Carry]:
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
        if batched and not self.batch_first:
            check_steps_are_whole(name, x)
        x = x.swapaxes(0, 1) if swapped else x
        shape = (self.num_layers * len(self._directions), *x.shape[1:-1], self.hidden_size)
        states = [np.zeros(shape, x.dtype) if s is None else as_value(s) for s in initial]
        for state in states:
            if state.shape != shape:
                raise ValueError(
                    f"{name}: the initial state must have shape {shape}, with layers times "
                    f"directions first, not {state.shape}."
                )
        finals: list[Carry] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = dropout(x, self.dropout, self.training)
            sweeps = []
            for direction in self._directions:
                carry = tuple(state[len(finals)] for state in states)
                hidden, carry = self._sweep(x, carry, f"l{layer}{direction}", bool(direction))
                sweeps.append(hidden)
                finals.append(carry)
            x = np.concatenate(sweeps, axis=-1) if self.bidirectional else sweeps[0]
        return x.swapaxes(0, 1) if swapped else x, tuple(map(np.stack, zip(*finals, strict=True)))

    def _sweep(self, x: Value, carry: Carry, suffix: str, reverse: bool) -> tuple[Value, Carry]:
        weight_ih, weight_hh, bias_ih, bias_hh = (
            getattr(self, f"{kind}_{suffix}", None)
            for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        bias_ih, bias_hh = self._biases(bias_ih, bias_hh)
        driven = linear(x, weight_ih, bias_ih)

        def step(carry: Carry, from_input: Value) -> tuple[Carry, Value]:
            carry = self._step(from_input, linear(carry[0], weight_hh, bias_hh), carry)
            return carry, carry[0]

        dtype = np.result_type(driven, weight_hh, *carry)
        carry = tuple(state.astype(dtype, copy=False) for state in carry)
        carry, hidden = scan(step, carry, driven, reverse=reverse)
        return hidden, carry

    def _biases(self, of_input: Value, of_hidden: Value) -> tuple[Value, Value]:
        return of_input, of_hidden

    def _step(self, from_input: Value, from_hidden: Value, carry: Carry) -> Carry:
        raise NotImplementedError


class LSTM(_Recurrent):
    """`output, (h, c) = lstm(x, (h, c))`, with gates in the order input, forget, cell, output."""

    _gates = 4

    def forward(self, input: Value, hx: Carry | None = None) -> tuple[Value, Carry]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError("LSTM: the initial state must be a pair (h, c).")
        return self._run(input, hx or (None, None))

    def _biases(self, of_input: Value, of_hidden: Value) -> tuple[Value, Value]:
        # Both go into the same sum, so neither need be added step by step.
        return None if of_input is None else of_input + of_hidden, None

    def _step(self, from_input: Value, from_hidden: Value, carry: Carry) -> Carry:
        total, n = from_input + from_hidden, self.hidden_size
        admit, forget, candidate, emit = (total[..., k * n : (k + 1) * n] for k in range(4))
        cell = sigmoid(forget) * carry[1] + sigmoid(admit) * np.tanh(candidate)
        return sigmoid(emit) * np.tanh(cell), cell


class GRU(_Recurrent):
    """`output, h = gru(x, h)`, with gates in the order reset, update, new."""

    _gates = 3

    def forward(self, input: Value, hx: Value = None) -> tuple[Value, Value]:
        output, (hidden,) = self._run(input, (hx,))
        return output, hidden

    def _step(self, from_input: Value, from_hidden: Value, carry: Carry) -> Carry:
        n = self.hidden_size
        gates = sigmoid(from_input[..., : 2 * n] + from_hidden[..., : 2 * n])
        new = np.tanh(from_input[..., 2 * n :] + gates[..., :n] * from_hidden[..., 2 * n :])
        return (new + gates[..., n:] * (carry[0] - new),)
