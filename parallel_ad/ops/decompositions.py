"""What the rules of the eigenvalue, singular value and QR decompositions share.

LAPACK chooses some things freely: the phase of a complex vector, the basis for a repeated value,
and the columns that complete a rectangular factor. A loss that is invariant under those choices
gets its gradient. Any other gets NaN.

The functions that make masks get arrays in eager mode, and are traced for plans (plain_forms.py).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Operand, Value, known
from parallel_ad.ops.densities import nowhere
from parallel_ad.ops.kinks import UnknownSlope
from parallel_ad.ops.logic import detached, without_gradient
from parallel_ad.ops.matrices import adjoint
from parallel_ad.ops.numpy_types import Axes, Mask
from parallel_ad.ops.reach import Singular

# A gap counts as closed unless dividing by it keeps this fraction of the significant digits.
_DIGITS = 0.2


class Spectrum(NamedTuple):
    """The eigenvalues or singular values, and how the loss uses each. Every field is a row."""

    values: Value
    #: The size of the gradient in each value's vectors, which sets the level of rounding error.
    sizes: Operand
    #: Whether the loss reads the value, and whether it reads its vectors.
    reads_value: Value
    reads_vector: Value
    #: Whether the value is zero by construction, so that to first order no perturbation moves it.
    fixed: Value


class Decomposition(Singular):
    #: If the matrix is a sum of products, their factors. Set with `reach` (engine/factors.py).
    factors: Sequence[Value] = ()

    def spectrum(
        self, values: Value, vectors: list[Value], grads: list[Value], reach: tuple[Mask, Mask]
    ) -> Spectrum:
        """`reach` has masks for the values and the columns, or False where they do not matter."""
        sizes = sum(np.abs(detached(grad)).sum(axis=-2, keepdims=True) for grad in grads)
        value, vector = (
            np.full((1, 1), x) if isinstance(x, bool) else x[..., None, :] for x in reach
        )
        row = values[..., None, :]
        fixed: Value = np.zeros((1, 1), bool)
        if self.factors and not any(x is False for x in reach):
            arrays = row, *vectors, *self.factors
            fixed = without_gradient(in_null_spaces, *arrays, cores=(2,) * len(arrays))
        return Spectrum(row, sizes, value, vector, fixed)


def in_null_spaces(values: Value, left: Value, right: Value, *factors: Value) -> Value:
    """Which vectors lie in every factor's null space. Between those, `da @ b + a @ db` is zero."""
    null: Value = np.full(values.shape, may_repeat(values[..., 0, :], or_vanish=True))
    for k, factor in enumerate(factors if null.any() else ()):
        images = factor @ right if k % 2 else adjoint(factor) @ left
        limit = np.finfo(values.dtype).eps ** 0.5 * _largest(factor)
        null = null & (_largest(images, -2) < limit)
    return null


def columns_of(reach: Mask) -> Mask:
    return reach if isinstance(reach, bool) else np.any(reach, axis=-2)


def may_repeat(values: Value, or_vanish: bool = False) -> bool:
    if (array := known(values)) is None:
        return True
    if or_vanish:
        array = np.concatenate([array, np.zeros((*array.shape[:-1], 1), array.dtype)], axis=-1)
    return bool(repeats(array).any())


def repeats(values: Array) -> Array:
    """Which pairs of values are equal, to within rounding."""
    row = values[..., None, :]
    limit = np.finfo(row.dtype).eps ** (1 - _DIGITS) * _largest(row)
    return np.asarray((np.abs(row - row.mT) <= limit) & ~np.eye(row.shape[-1], dtype=bool))


def unknown_where(lost: Value, grad: Value) -> Value:
    """NaN where `lost`. It multiplies, so that forward mode, which transposes it, gets NaN too."""
    return grad * np.where(lost, np.nan, np.ones((), np.finfo(grad.dtype).dtype))


def divided(numerator: Value, divisor: Value, dropped: Value) -> Value:
    return np.where(dropped, 0.0, numerator / np.where(dropped, 1.0, divisor))


def over_gaps(turns: Value, gaps: Value, spectrum: Spectrum | None, in_pairs: bool = True) -> Value:
    """`turns / gaps`, and where a gap closes, its limit: zero, or NaN if it cannot be known.

    This is the term `(V^H dV) / (w_j - w_i)` of first-order perturbation theory. `turns` is the
    slope of the loss as the vector of a column rotates towards that of a row or, without
    `in_pairs`, out of the span of all the vectors. Without a `spectrum`, only the diagonal closes.
    """
    if spectrum is None:
        return divided(turns, gaps, gaps == 0)
    closed, lost, spared = without_gradient(
        closed_gaps, turns, gaps, *spectrum, cores=(2,) * 7, in_pairs=in_pairs
    )
    ratios = unknown_where(lost, divided(turns, np.where(lost, 1.0, gaps), closed & ~lost))
    if current_mode().recording and not nowhere(spared):
        return UnknownSlope.apply(spared, spectrum.values, ratios)
    return ratios


def closed_gaps(turns: Value, gaps: Value, *spectrum: Value, in_pairs: bool) -> tuple[Value, ...]:
    """Masks of the closed gaps, the unknown limits, and matrices with one at second order only."""
    values, sizes, reads_value, reads_vector, fixed = spectrum
    eps = np.finfo(values.dtype).eps
    turns, gaps, values = np.abs(turns), np.abs(gaps), np.abs(values)
    near = gaps <= eps ** (1 - _DIGITS) * _largest(values, None)
    itself = np.eye(gaps.shape[-1], dtype=bool) & (turns == 0) if in_pairs else False
    if _is_surely_false(any_near := (near & np.logical_not(itself)).any()):
        shape = np.broadcast(turns, gaps, sizes, reads_value, reads_vector, fixed).shape
        none = np.zeros(shape, bool)
        return near | none, none, np.zeros((*shape[:-2], 1, 1), bool)
    # For a loss such as `v @ f(w) @ v.T`, the limit of 0 / 0 is f'(w) by the Daleckii-Krein
    # formula. That cannot be recovered from the gradients.
    mixed, nearby = reads_value & reads_vector, values
    if in_pairs:
        mixed = (reads_value | reads_value.mT) & (reads_vector | reads_vector.mT)
        mixed = mixed & ~np.eye(values.shape[-1], dtype=bool)
        sizes, nearby = sizes + sizes.mT, np.maximum(values, values.mT)
    matters = turns > eps**0.5 * sizes
    with np.errstate(all="ignore"):
        # Relative to the result, so that small values which are well separated stay distinct.
        quotients = np.where(matters & (gaps > 0), turns / gaps, 0)
        result = np.maximum(_largest(quotients), _largest(sizes) / _largest(values))
        closed = (gaps == 0) | (eps ** (1 - _DIGITS) * sizes > result * gaps)
    tied = gaps <= eps ** (1 - _DIGITS) * nearby
    lost = np.where(mixed, closed, matters & (closed | tied)) & any_near
    spared = lost & ~matters & (fixed & fixed.mT if in_pairs else False)
    closed = np.where(any_near, closed | spared, near)
    return closed, lost & ~spared, spared.any(axis=(-2, -1), keepdims=True)


def _is_surely_false(flag: Operand) -> bool:
    return (value := known(flag)) is not None and not value


def _largest(x: Value, axis: Axes = (-2, -1)) -> Value:
    reduce: Any = np.max if x.size else np.sum  # Of nothing, it is zero.
    largest: Value = reduce(np.abs(x), axis=axis, keepdims=True)
    return largest


def leading_columns(basis: Value, grad: Value, count: int) -> tuple[Value, Value]:
    """The first columns of a unitary matrix, and their gradient, with that of the rest folded in.

    The other columns are taken to move only as they must to stay orthogonal.
    """
    if basis.shape[-1] == count:
        return basis, grad
    first, rest = basis[..., :count], basis[..., count:]
    if grad is None:
        return first, grad
    in_rest = grad[..., count:]
    lost = without_gradient(depends_on_basis, in_rest, rest, cores=(2, 2))
    in_rest = unknown_where(lost, in_rest)
    return first, grad[..., :count] - rest @ (adjoint(in_rest) @ first)


def depends_on_basis(grad: Value, basis: Value) -> Value:
    """For each matrix, whether the loss depends on more than the span of the columns."""
    size = _largest(grad)
    if _is_surely_false(size.any()):
        return np.zeros(np.broadcast_shapes(size.shape, (*basis.shape[:-2], 1, 1)), bool)
    coupling = np.einsum("...ki,...kj->...ij", basis.conj(), grad)
    turns = _largest(coupling - adjoint(coupling))
    depends: Value = turns > np.finfo(grad.dtype).eps ** 0.5 * size
    return depends
