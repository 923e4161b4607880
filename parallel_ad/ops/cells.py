"""Kernels for one step of a recurrent layer, without its matrix products.

The gates are along the second-last axis.
"""

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.elementwise import chain
from parallel_ad.kernels.kernel import kernel
from parallel_ad.ops.activations import Sigmoid, Tanh

sigmoid = Sigmoid.ufunc
sigmoid_grad, tanh_grad = Sigmoid.gradient.ufunc, Tanh.gradient.ufunc


@kernel("(4,n),(n)->(n),(n)")
def lstm_cell(totals: Array, before: Array) -> tuple[Array, Array]:
    """The hidden state and the cell, from the gates' totals and the cell before."""
    admit, forget, candidate, emit = np.moveaxis(totals, -2, 0)
    cell = sigmoid(forget) * before + sigmoid(admit) * np.tanh(candidate)
    return sigmoid(emit) * np.tanh(cell), cell


@kernel("(4,n),(n),(n),(n),(n)->(4,n),(n)")
def lstm_cell_grad(
    totals: Array, before: Array, cell: Array, in_hidden: Array, in_cell: Array
) -> tuple[Array, Array]:
    admit, forget, candidate, emit = np.moveaxis(totals, -2, 0)
    in_cell = in_cell + tanh_grad(chain(in_hidden, sigmoid(emit)), cell)
    in_totals = [
        sigmoid_grad(chain(in_cell, np.tanh(candidate)), admit),
        sigmoid_grad(chain(in_cell, before), forget),
        tanh_grad(chain(in_cell, sigmoid(admit)), candidate),
        sigmoid_grad(chain(in_hidden, np.tanh(cell)), emit),
    ]
    return np.stack(in_totals, -2), chain(in_cell, sigmoid(forget))


def _gru_totals(from_input: Array, from_hidden: Array) -> tuple[Array, Array, Array]:
    u, v = np.moveaxis(from_input, -2, 0), np.moveaxis(from_hidden, -2, 0)
    return (reset := u[0] + v[0]), u[1] + v[1], u[2] + sigmoid(reset) * v[2]


@kernel("(3,n),(3,n),(n)->(n)")
def gru_cell(from_input: Array, from_hidden: Array, before: Array) -> Array:
    _, update, total = _gru_totals(from_input, from_hidden)
    return np.asarray((new := np.tanh(total)) + sigmoid(update) * (before - new))


@kernel("(3,n),(3,n),(n),(n)->(3,n),(3,n),(n)")
def gru_cell_grad(
    from_input: Array, from_hidden: Array, before: Array, in_hidden: Array
) -> tuple[Array, Array, Array]:
    reset, update, total = _gru_totals(from_input, from_hidden)
    in_total = tanh_grad(chain(in_hidden, sigmoid(-update)), total)
    in_reset = sigmoid_grad(chain(in_total, from_hidden[..., 2, :]), reset)
    in_update = sigmoid_grad(chain(in_hidden, before - np.tanh(total)), update)
    return (
        np.stack([in_reset, in_update, in_total], -2),
        np.stack([in_reset, in_update, chain(in_total, sigmoid(reset))], -2),
        chain(in_hidden, sigmoid(update)),
    )
