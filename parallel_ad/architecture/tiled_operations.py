"""PRAD's operations on plane vectors that cut their matrices into a grid of 8 by 8 sections."""

import math

import numpy as np

from parallel_ad.architecture.faults import Fault
from parallel_ad.architecture.operations import side_by_side
from parallel_ad.architecture.registry import replaceable
from parallel_ad.architecture.vector_operations import (
    WEIGHTED,
    a_weight_for_each,
    multiply_upper_rows,
    total,
    weighted_sums,
    weights_for_upper_rows,
)
from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.tensor import Value
from parallel_ad.ops.matmul import matmul
from parallel_ad.ops.numpy_types import moveaxis

_GRID = 8
_GLYPH_SECTION = 64, 48


def _tiles(x: Value, parts: int) -> Value:
    """(..., 8, 8, rows, columns). Each tile has its share of the `parts` that make up a row."""
    *batch, rows, _ = x.shape
    cut = x.reshape(*batch, _GRID, rows // _GRID, parts, _GRID, -1)
    return moveaxis(cut, -2, -4).reshape(*batch, _GRID, _GRID, rows // _GRID, -1)


def _joined(tiles: Value, parts: int) -> Value:
    *batch, _, _, rows, _ = tiles.shape
    cut = tiles.reshape(*batch, _GRID, _GRID, rows, parts, -1)
    return moveaxis(cut, -4, -2).reshape(*batch, _GRID * rows, -1)


@replaceable("NewTiledGpuMatrixMultiply", "(8*m,16*h),(16*h,16*n)->(8*m,16*n)")
def multiply_tiles(a: Value, b: Value) -> Value:
    return _joined(matmul(_tiles(a, 2), _tiles(b, 2)), 2)


def _weights_for_each_tile(*shapes: Shape) -> None:
    try:
        weights_for_upper_rows(*((rows // _GRID, columns // _GRID) for rows, columns in shapes))
    except Fault as fault:
        raise Fault(f"in each tile {fault}") from None


@replaceable(
    "ElementwiseVectorConstituentTiledMultiply",
    "(8*m,16*h),(8*k,16*n),(8*p,8*q)->(8*m,16*n)",
    condition=_weights_for_each_tile,
)
def multiply_tiled_vectors(u: Value, v: Value, weights: Value) -> Value:
    return _joined(multiply_upper_rows(_tiles(u, 2), _tiles(v, 2), _tiles(weights, 1)), 2)


@replaceable(
    "ElementwiseVectorCartesianTiledSummation",
    "(8*m,16*h),(8*m,16*h),(8*p,8*q)->(8,16)",
    condition=a_weight_for_each,
)
def tile_totals(u: Value, v: Value, weights: Value) -> Value:
    return _joined(total(_tiles(u, 2), _tiles(v, 2), _tiles(weights, 1)), 1)


@replaceable("ElementwiseVectorCartesianGlyph", f"{WEIGHTED}->(64,2)", condition=a_weight_for_each)
def glyph(u: Value, v: Value, weights: Value) -> Value:
    x, y = weighted_sums(u, v, weights)
    rows, columns = map(_members, x.shape[-2:], _GLYPH_SECTION, [x.dtype] * 2)
    totals = (matmul(matmul(rows, part), columns.T) for part in (x, y))
    return side_by_side(*(part.reshape(*x.shape[:-2], -1, 1) for part in totals))


def _members(length: int, size: int, dtype: DType) -> Array:
    """A row of zeros and ones for each section. The last section takes the remainder."""
    section = np.minimum(np.arange(length) // size, _GRID - 1)
    return np.asarray(section == np.arange(_GRID)[:, None], dtype)


def _a_label_for_each(points: Shape, labels: Shape, *_: Shape) -> None:
    if points[0] != math.prod(labels):
        raise Fault(f"{points[0]} points need as many labels, not {math.prod(labels)}")


@replaceable(
    "ElementwiseVectorCartesianTargetedSum", "(k,2),(p,q),()->(1,2)", condition=_a_label_for_each
)
def labelled_total(points: Value, labels: Value, wanted: Value | int) -> Value:
    chosen = labels == wanted
    kept: Value = np.where(chosen.reshape(*chosen.shape[:-2], -1, 1), points, 0)
    return kept.sum(axis=-2, keepdims=True)


@replaceable(
    "ElementwiseVectorCartesianRotationAndSum", "(k,2),(p,q)->(1,2)", condition=_a_label_for_each
)
def turned_total(points: Value, labels: Value) -> Value:
    point = labelled_total(points, labels, 0)
    return side_by_side(point[..., 1:], -point[..., :1])
