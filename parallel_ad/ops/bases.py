"""What the rules of the eigenvalue, singular value and QR decompositions share.

LAPACK chooses some things freely: the phase of a complex vector, the basis for a repeated value,
the columns that complete a rectangular factor. The rules leave those choices out, and warn if the
loss seems to depend on them.
"""

import warnings

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.ops.logic import Checked, detached, without_gradient
from parallel_ad.ops.matrices import adjoint


def gaps_between(values: Value) -> Value:
    """`values[j] - values[i]` at row i and column j."""
    return values[..., None, :] - values[..., :, None]


def divided(numerator: Value, divisor: Value, dropped: Value) -> Value:
    return np.where(dropped, 0.0, numerator / np.where(dropped, 1.0, divisor))


def over_gaps(turns: Value, values: Value, couplings: Value, values_used: bool) -> Value:
    """`turns / gaps_between(values)`, and zero between values that repeat.

    `turns` says how the loss changes as one vector turns towards another. It is a difference of
    terms of the size of `couplings`, which tells it from rounding error.
    """
    dropped = without_gradient(
        _repeats, turns, values, couplings, cores=(2, 1, 2), values_used=values_used
    )
    return divided(turns, gaps_between(values), dropped)


def _repeats(turns: Array, values: Array, couplings: Array, values_used: bool) -> Array:
    eps, count = np.finfo(values.dtype).eps, values.shape[-1]
    gaps, turns, couplings = np.abs(gaps_between(values)), np.abs(turns), couplings + couplings.mT
    close = gaps <= 4 * count * eps * np.abs(values).max(axis=-1, initial=0)[..., None, None]
    dropped = (gaps == 0) | (close & (turns <= eps**0.5 * couplings))
    # A loss such as `v @ f(w) @ v.T` changes as a repeated value splits, in a way that its
    # gradients in `v` and `w` do not reveal.
    lost = np.where(np.eye(count, dtype=bool), turns, couplings) if values_used else turns
    _warn_if_felt(np.where(dropped, lost, 0), couplings)
    return np.asarray(dropped)


def _warn_if_felt(lost: Array, scale: Array) -> None:
    largest = np.abs(scale).max(axis=(-2, -1), keepdims=True, initial=0)
    if (np.abs(lost) > np.finfo(lost.dtype).eps ** 0.5 * largest).any():
        warnings.warn(
            "The loss seems to depend on vectors that the decomposition does not determine: those "
            "of a repeated value, a complex phase, or the extra columns of a full factor. The "
            "gradient leaves that out. Use only the space that such vectors span.",
            RuntimeWarning,
            stacklevel=2,
        )


def leading_columns(basis: Value, grad: Value, count: int) -> tuple[Value, Value]:
    """The first columns of a unitary matrix, and their gradient, with that of the rest folded in.

    The other columns are taken to move only as they must to stay orthogonal.
    """
    if basis.shape[-1] == count:
        return basis, grad
    first, rest = basis[..., :count], basis[..., count:]
    if grad is None:
        return first, None
    in_rest = Checked.apply(grad[..., count:], detached(rest), check=_check_span, name="basis")
    return first, grad[..., :count] - rest @ (adjoint(in_rest) @ first)


def _check_span(grad: Array, basis: Array) -> None:
    if grad.any():
        coupling = np.einsum("...ki,...kj->...ij", basis.conj(), grad)
        _warn_if_felt(coupling - adjoint(coupling), grad)
