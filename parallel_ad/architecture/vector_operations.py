"""PRAD's operations on plane vectors. A row is their magnitudes, followed by their angles."""

import math

import numpy as np

from parallel_ad.architecture.operations import (
    PI_IN_FLOAT32,
    corner,
    halves,
    in_one_batch,
    side_by_side,
)
from parallel_ad.architecture.registry import builtin, replaceable
from parallel_ad.architecture.signatures import require_corner
from parallel_ad.arrays import Array, Shape
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ops.logic import without_gradient
from parallel_ad.ops.matmul import matmul

_PAIR = "(m,2*h),(m,2*h)->(m,2*h)"
WEIGHTED = "(m,2*h),(m,2*h),(p,q)"
_WEIGHTED_PAIR = f"{WEIGHTED}->(m,2*h)"
_WIDEST_TURN = float(np.float32(1.5 * PI_IN_FLOAT32))


def a_weight_for_each(vectors: Shape, *others: Shape) -> None:
    require_corner("weights", others[-1], (vectors[0], vectors[1] // 2))


def _cartesian(vectors: Value) -> tuple[Value, Value]:
    magnitude, angle = halves(vectors)
    return magnitude * np.cos(angle), magnitude * np.sin(angle)


def _polar(x: Value, y: Value) -> Value:
    return side_by_side(np.hypot(x, y), np.arctan2(y, x))


def _sums(u: Value, v: Value) -> tuple[Value, Value]:
    (ux, uy), (vx, vy) = _cartesian(u), _cartesian(v)
    return ux + vx, uy + vy


@builtin("VectorAttention", _PAIR)
def vector_attention(vectors: Value, probabilities: Value) -> Value:
    magnitude, angle = halves(vectors)
    p, _ = halves(probabilities)
    turned = np.fmod(angle + _WIDEST_TURN * (1 - p), 2 * PI_IN_FLOAT32)
    return side_by_side(magnitude * (1.5 - p), turned)


@builtin("ElementwiseVectorAdd", _PAIR)
def vector_add(u: Value, v: Value) -> Value:
    return _polar(*_sums(u, v))


@replaceable("ElementwiseVectorWeightedAdd", _WEIGHTED_PAIR, condition=a_weight_for_each)
def weighted_add(u: Value, v: Value, weights: Value) -> Value:
    return scale(vector_add(u, v), weights)


@replaceable("ElementwiseVectorScaling", "(m,2*h),(p,q)->(m,2*h)", condition=a_weight_for_each)
def scale(vectors: Value, weights: Value) -> Value:
    magnitude, angle = halves(vectors)
    return side_by_side(magnitude * corner(weights, magnitude), angle)


@replaceable("ElementwiseVectorAveraging", _PAIR)
def average(u: Value, v: Value) -> Value:
    return (u + v) / 2


@replaceable("ElementwiseVectorPolarFft", _WEIGHTED_PAIR, condition=a_weight_for_each)
def complex_product(u: Value, v: Value, weights: Value) -> Value:
    (r, a), (s, b) = halves(u), halves(v)
    return side_by_side(r * s * corner(weights, r), a + b)


@replaceable("ElementwiseVectorDotProduct", "(m,2),(m,2)->(m,1)")
def dot_product(points: Value, vectors: Value) -> Value:
    return (points * side_by_side(*_cartesian(vectors))).sum(axis=-1, keepdims=True)


@replaceable("ElementwiseVectorComposition", "(m,20*h),(p,q)->(m,2*h)", condition=a_weight_for_each)
def compose(vectors: Value, weights: Value) -> Value:
    parts = _cartesian(scale(vectors, weights))
    return _polar(*(part.reshape(*part.shape[:-1], -1, 10).sum(axis=-1) for part in parts))


_INTO_TEN = "(m,2*h),(m,10*h),(p,q)->(m,20*h)"
_INTO_SIX = "(m,2*h),(m,6*h),(p,q)->(m,12*h)"


@replaceable("ElementwiseVectorDecomposition", _INTO_TEN, condition=a_weight_for_each)
@replaceable("ElementwiseVectorMiniDecomposition", _INTO_SIX, condition=a_weight_for_each)
def decompose(vectors: Value, groups: Value, weights: Value) -> Value:
    """Each vector, then its group (a pivot and some offsets), then a new vector for each offset."""
    vectors, groups, weights = in_one_batch([vectors, groups, weights])
    r, a = halves(vectors)
    divisor = corner(weights, r)[..., None] + 1e-9
    r, a, s, b = (part.reshape(*r.shape, -1) for part in (r, a, *halves(groups)))
    signs = np.resize(np.array([1, -1], r.dtype), s.shape[-1] - 1)
    x, y = (
        signs * ((own + group[..., :1]) / divisor) - group[..., 1:]
        for own, group in ((r * np.cos(a), s * np.cos(b)), (r * np.sin(a), s * np.sin(b)))
    )
    rows = (*vectors.shape[:-1], -1)
    magnitudes = np.concatenate([r, s, np.hypot(x, y)], axis=-1).reshape(rows)
    angles = np.concatenate([a, b, np.arctan2(y, x)], axis=-1).reshape(rows)
    return side_by_side(magnitudes, angles)


@replaceable("ElementwiseVectorDecompositionOperation2", _INTO_TEN, condition=a_weight_for_each)
def decompose_with_bounded_weights(vectors: Value, groups: Value, weights: Value) -> Value:
    bounded = np.where(weights < 0, np.minimum(weights, -0.01), np.maximum(weights, 0.01))
    return decompose(vectors, groups, bounded)


def _constituents(u: Value, v: Value, weights: Value, terms: int) -> Value:
    """Vector (i, j) is the sum over the first `terms` k of |weights[k, j]| (v[k, j] - u[i, k])."""
    strengths = np.abs(weights[..., :terms, : v.shape[-1] // 2])
    x, y = (
        (strengths * to).sum(axis=-2, keepdims=True) - matmul(start[..., :terms], strengths)
        for start, to in zip(_cartesian(u), _cartesian(v[..., :terms, :]), strict=True)
    )
    return _polar(x, y)


def _weights_for_all_rows(u: Shape, v: Shape, weights: Shape) -> None:
    require_corner("weights", weights, (min(v[0], u[1] // 2), v[1] // 2))


def weights_for_upper_rows(u: Shape, v: Shape, weights: Shape) -> None:
    require_corner("first input", u, (u[0], v[0] // 2 * 2))
    require_corner("weights", weights, (v[0] // 2, v[1] // 2))


def _transposed_weights(_: Shape, v: Shape, weights: Shape) -> None:
    require_corner("weights", weights, (v[1] // 2, v[0]))


_PRODUCT = "(m,2*h),(k,2*n),(p,q)->(m,2*n)"


@replaceable("ElementwiseVectorConstituentMultiply", _PRODUCT, condition=_weights_for_all_rows)
def multiply(u: Value, v: Value, weights: Value) -> Value:
    return _constituents(u, v, weights, min(v.shape[-2], u.shape[-1] // 2))


@replaceable("ElementwiseVectorConstituentMonoMultiply", _PRODUCT, condition=weights_for_upper_rows)
@replaceable(
    "ElementwiseVectorConstituentMultiplyOperation2", _PRODUCT, condition=weights_for_upper_rows
)
def multiply_upper_rows(u: Value, v: Value, weights: Value) -> Value:
    return _constituents(u, v, weights, v.shape[-2] // 2)


@replaceable("VectorProjection", "(1,2),(2*n,2*n),(p,q)->(1,2*n)", condition=_transposed_weights)
def project(u: Value, v: Value, weights: Value) -> Value:
    terms = v.shape[-2]
    return _constituents(np.repeat(u, terms, axis=-1), v, weights.mT, terms)


def weighted_sums(u: Value, v: Value, weights: Value) -> tuple[Value, Value]:
    x, y = _sums(u, v)
    weights = corner(weights, x)
    return weights * x, weights * y


@replaceable(
    "ElementwiseVectorCartesianRowSummation", f"{WEIGHTED}->(m,2)", condition=a_weight_for_each
)
def row_totals(u: Value, v: Value, weights: Value) -> Value:
    return np.stack([part.sum(axis=-1) for part in weighted_sums(u, v, weights)], axis=-1)


_TOTAL = f"{WEIGHTED}->(1,2)"


@replaceable("ElementwiseVectorCartesianSummationOperation2", _TOTAL, condition=a_weight_for_each)
@replaceable("ElementwiseVectorCartesianSummation", _TOTAL, condition=a_weight_for_each)
def total(u: Value, v: Value, weights: Value) -> Value:
    return row_totals(u, v, weights).sum(axis=-2, keepdims=True)


@builtin("Vectorize", "(m,n),(m,n)->(m,2*n)")
def vectorize(magnitudes: Value, angles: Value) -> Value:
    magnitudes, angles = in_one_batch([magnitudes, angles])
    flat = (angles if isinstance(angles, Tensor) else Tensor(angles)).reshape(-1)
    return side_by_side(magnitudes, flat[without_gradient(_first_alike, magnitudes)])


def _first_alike(x: Array) -> Array:
    """Each entry's first match in its matrix, by value and neighbours, as a flat position."""
    edge = np.full((*x.shape[:-1], 1), math.inf)
    padded = np.concatenate([edge, x, edge], axis=-1)
    matrix = np.arange(x.size).reshape(x.shape) // math.prod(x.shape[-2:])
    keys = np.stack([matrix, padded[..., :-2], x, padded[..., 2:]], axis=-1).reshape(-1, 4)
    _, first, group = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return first[group].reshape(x.shape)
