"""One layer's pass over a sequence, in one direction.

Its plain form is a `scan`. In eager mode it is one Operation, in which each step is a matrix
product and a kernel, and each weight gets its gradient in one product for all steps.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.kernels.memory import recycling
from parallel_ad.kernels.panels import times_matrix
from parallel_ad.kernels.products import chain_matmul, product
from parallel_ad.ops import cells
from parallel_ad.ops.activations import sigmoid
from parallel_ad.ops.fused import Fused
from parallel_ad.ops.matmul import linear
from parallel_ad.ops.reductions import summed
from parallel_ad.state.effects import is_eager
from parallel_ad.transforms.fallback import trusted
from parallel_ad.transforms.reverse import vjp
from parallel_ad.transforms.scan import scan

#: What one step hands to the next: the hidden state, and for an LSTM the cell.
Carry = tuple[Value, ...]
T = TypeVar("T")
#: `recur(hidden, addend)` is `hidden @ weight_hh + addend`.
_Times = Callable[..., Array]


def _rows(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2])


class Sweep(Fused):
    """Inputs: `idle`, x of shape (steps, batch, inputs), the carry, two weights, any biases.

    Where `idle`, of shape (steps, batch, 1), is set, the carry passes unchanged. Outputs: the
    hidden state after each step, and then the last carry.
    """

    gates: ClassVar[int]
    carries: ClassVar[int]
    keeps_intermediates = True
    cost = 0.0  # The products share their tiles out themselves.

    def __init__(self, reverse: bool, padded: bool) -> None:
        self.reverse, self.padded = reverse, padded

    def accepts(self, *inputs: Value) -> bool:
        return len({x.dtype for x in inputs[1:]}) == 1

    def parts(self, rest: Sequence[T]) -> tuple[tuple[T, ...], T, T, T | None, T | None]:
        """The carry, and the weights and the biases for the input and for the hidden state."""
        n, biases = self.carries, (*rest[self.carries + 2 :], None, None)
        return tuple(rest[:n]), rest[n], rest[n + 1], biases[0], biases[1]

    def plain(self, idle: Value, x: Value, *rest: Value) -> tuple[Value, ...]:
        carry, weight_ih, weight_hh, bias_ih, bias_hh = self.parts(rest)
        driven = linear(x, weight_ih, bias_ih)

        def step(old: Carry, row: Carry) -> tuple[Carry, Value]:
            new = self.step(row[0], linear(old[0], weight_hh, bias_hh), old)
            if self.padded:
                new = tuple(np.where(row[1], a, b) for a, b in zip(old, new, strict=True))
            return new, new[0]

        dtype = np.result_type(driven, weight_hh, *carry)
        carry = tuple(state.astype(dtype, copy=False) for state in carry)
        with trusted():
            rows = (driven, idle)[: 1 + self.padded]
            carry, hidden = scan(step, carry, rows, reverse=self.reverse)
        return hidden, *carry

    def step(self, from_input: Value, from_hidden: Value, carry: Carry) -> Carry:
        raise NotImplementedError

    def step_forward(
        self, driven: Array, recur: _Times, bias: Array | None, old: Array, new: Array
    ) -> Sequence[Array]:
        """`step` by a kernel, from `old` into `new`. Returns what `step_backward` needs."""
        raise NotImplementedError

    def step_backward(
        self, kept: Sequence[Array], old: Array, new: Array, grads: Array, *in_gates: Array
    ) -> None:
        """Fill in the two products' gradients, and leave in `grads` the part that bypasses them."""
        raise NotImplementedError

    def split(self, totals: Array) -> Array:
        return totals.reshape(len(totals), self.gates, totals.shape[1] // self.gates)

    def order(self, steps: int) -> list[tuple[int, int, int]]:
        """Each step, and where in the history its old and its new carry are."""
        if self.reverse:
            return [(t, t + 1, t) for t in reversed(range(steps))]
        return [(t, t, t + 1) for t in range(steps)]

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        idle, x, *rest = inputs
        carry, weight_ih, weight_hh, bias_ih, bias_hh = self.parts(rest)
        self.save(*inputs)
        steps, batch = x.shape[:2]
        with recycling():
            driven = product(_rows(x), weight_ih, bias_ih).reshape(steps, batch, weight_ih.shape[1])
            self.history = history = np.empty((self.carries, steps + 1, *carry[0].shape), x.dtype)
            history[:, steps * self.reverse], self.kept = carry, {}
            recur = times_matrix(weight_hh, batch, steps)
            for t, before, after in self.order(steps):
                old, new = history[:, before], history[:, after]
                self.kept[t] = self.step_forward(driven[t], recur, bias_hh, old, new)
                if self.padded:
                    np.copyto(new, old, where=idle[t])
            # Copies, since the caller is free to change what it gets.
            hidden = history[0, :-1] if self.reverse else history[0, 1:]
            return hidden.copy(), *(state.copy() for state in history[:, after])

    def backward(self, grads: Sequence[Value | None], idle: Any, x: Any, *rest: Any) -> Gradients:
        if is_eager() and Tensor not in map(type, (*grads, x, *rest)):
            return None, *self.gradients(grads, idle, x, *self.parts(rest)[1:])
        outputs, pullback = vjp(functools.partial(self.plain, idle), x, *rest)
        pairs = zip(grads, outputs, strict=True)
        return None, *pullback(
            tuple(np.zeros(y.shape, y.dtype) if g is None else g for g, y in pairs)
        )

    def gradients(
        self, seeds: Sequence[Any], idle: Array, x: Array, w_ih: Array, w_hh: Array, *biases: Any
    ) -> list[Any]:
        (in_hidden, *in_carry), history = seeds, self.history
        back = times_matrix(w_hh.T, x.shape[1], len(x), chain_matmul)
        grads = np.zeros_like(history[:, 0], order="C")
        for grad, seed in zip(grads, in_carry, strict=True):
            grad += 0 if seed is None else seed
        in_input = np.empty((*x.shape[:2], w_hh.shape[1]), x.dtype)
        in_recurrent = np.empty_like(in_input) if self.gates == 3 else in_input
        for t, before, after in reversed(self.order(len(x))):
            if in_hidden is not None:
                grads[0] += in_hidden[t]
            if self.padded:
                passing, grads = np.where(idle[t], grads, 0), np.where(idle[t], 0, grads)
            in_gates = self.split(in_input[t]), self.split(in_recurrent[t])
            self.step_backward(
                self.kept[t], history[:, before], history[:, after], grads, *in_gates
            )
            grads[0] += back(in_recurrent[t])
            if self.padded:
                grads += passing
        previous = history[0, 1:] if self.reverse else history[0, :-1]
        totals = map(_rows, (in_input, in_recurrent))
        return [
            lambda: product(_rows(in_input), w_ih.T, kind=chain_matmul).reshape(x.shape),
            *grads,
            lambda: product(_rows(x).T, _rows(in_input), kind=chain_matmul),
            lambda: product(_rows(previous).T, _rows(in_recurrent), kind=chain_matmul),
            *(summed(g, (0,)) for g, bias in zip(totals, biases, strict=True) if bias is not None),
        ]


class LstmSweep(Sweep):
    """It takes one bias, since both go into the same sum."""

    gates, carries = 4, 2

    def step(self, from_input: Value, from_hidden: Value, carry: Carry) -> Carry:
        total, n = from_input + from_hidden, carry[0].shape[-1]
        admit, forget, candidate, emit = (total[..., k * n : (k + 1) * n] for k in range(4))
        cell = sigmoid(forget) * carry[1] + sigmoid(admit) * np.tanh(candidate)
        return sigmoid(emit) * np.tanh(cell), cell

    def step_forward(
        self, driven: Array, recur: _Times, bias: Array | None, old: Array, new: Array
    ) -> Sequence[Array]:
        totals = self.split(recur(old[0], driven))
        cells.lstm_cell(totals, old[1], out=(new[0], new[1]))
        return (totals,)

    def step_backward(
        self, kept: Sequence[Array], old: Array, new: Array, grads: Array, *in_gates: Array
    ) -> None:
        cells.lstm_cell_grad(kept[0], old[1], new[1], *grads, out=(in_gates[0], grads[1]))
        grads[0] = 0


class GruSweep(Sweep):
    gates, carries = 3, 1

    def step(self, from_input: Value, from_hidden: Value, carry: Carry) -> Carry:
        n = carry[0].shape[-1]
        gates = sigmoid(from_input[..., : 2 * n] + from_hidden[..., : 2 * n])
        new = np.tanh(from_input[..., 2 * n :] + gates[..., :n] * from_hidden[..., 2 * n :])
        return (new + gates[..., n:] * (carry[0] - new),)

    def step_forward(
        self, driven: Array, recur: _Times, bias: Array | None, old: Array, new: Array
    ) -> Sequence[Array]:
        totals = self.split(driven), self.split(recur(old[0], bias))
        cells.gru_cell(*totals, old[0], out=(new[0],))
        return totals

    def step_backward(
        self, kept: Sequence[Array], old: Array, new: Array, grads: Array, *in_gates: Array
    ) -> None:
        cells.gru_cell_grad(*kept, old[0], grads[0], out=(*in_gates, grads[0]))
