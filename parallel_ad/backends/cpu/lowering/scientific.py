"""Lowerings of linear algebra, sparse products, segments and checks. See lowering.py."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import DType, Shape
from parallel_ad.backends.cpu.instructions.views import View, fresh
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.backends.cpu.lowering.operations import lowers
from parallel_ad.ir.graph import Var
from parallel_ad.kernels import lookup
from parallel_ad.kernels import lu as lu_kernels
from parallel_ad.kernels import sparse_products as sparse_kernels
from parallel_ad.kernels.kernel import Kernel, core_dimensions
from parallel_ad.ops import definite, determinants, failures, lu, segments, sparse_products
from parallel_ad.ops.lapack import LapackCall
from parallel_ad.transforms.implicit import Solution

_PIVOT, _INDEX = np.dtype(np.int32), np.dtype(np.int64)


def _operands(builder: Builder, kernel: Kernel, inputs: Sequence[Any], loops: Shape) -> list[View]:
    """The inputs, which are views or constants, broadcast to the same loop axes."""
    views = [x if type(x) is View else builder.constants.array(np.asarray(x)) for x in inputs]
    pairs = zip(views, core_dimensions(kernel.signature), strict=False)
    return [x.broadcast(loops + x.shape[len(x.shape) - len(core) :]) for x, core in pairs]


def _call(
    builder: Builder, kernel: Kernel, inputs: Sequence[Any], shape: Shape, dtype: DType
) -> View:
    loops = shape[: len(shape) - len(core_dimensions(kernel.signature)[-1])]
    return builder.compute(kernel, _operands(builder, kernel, inputs, loops), shape, dtype)


@lowers(LapackCall)
def _lapack(builder: Builder, operation: LapackCall, inputs: Sequence[View], y: Var) -> Any:
    inputs = inputs[operation.first_read :]
    if (shapes := operation.native_shapes(inputs)) is None:
        return None
    kernel, given = operation.kernel, [*inputs, *operation.flags]
    if len(shapes) == 1:
        return _call(builder, kernel, given, y.shape, y.dtype)
    results = [fresh(shape, y.dtype) for shape in shapes]
    builder.emit(kernel, _operands(builder, kernel, given, inputs[0].shape[:-2]), *results)
    return results


@lowers(lu.LuFactor)
def _lu_factor(builder: Builder, operation: lu.LuFactor, inputs: Sequence[View], y: Var) -> Any:
    factors, pivots = fresh(y.shape, y.dtype).mT, fresh(y.shape[:-1], _PIVOT)
    builder.emit(lu_kernels.lu_factor, inputs, factors, pivots)
    return factors, pivots, factors


@lowers(lu.LuSolve)
def _lu_solve(builder: Builder, operation: lu.LuSolve, inputs: Sequence[View], y: Var) -> View:
    return _call(builder, lu_kernels.lu_solve, [*inputs, operation.transposed], y.shape, y.dtype)


@lowers(lu.RegularPivots, lu.ValidPivots)
def _pivots(
    builder: Builder, operation: lu.RegularPivots | lu.ValidPivots, inputs: Sequence[View], y: Var
) -> View:
    return _call(builder, operation.kernel, inputs, y.shape, y.dtype)


@lowers(determinants.LuSlogdet)
def _slogdet(
    builder: Builder, operation: determinants.LuSlogdet, inputs: Sequence[View], y: Var
) -> Any:
    if y.dtype.kind == "c":
        return None
    results = [fresh(y.shape, y.dtype) for _ in range(2)]
    operands = _operands(builder, lu_kernels.lu_slogdet, inputs, y.shape)
    builder.emit(lu_kernels.lu_slogdet, operands, *results)
    return results


@lowers(definite.DefiniteLogDet, definite.DefiniteSolve)
def _given(
    builder: Builder,
    operation: definite.DefiniteLogDet | definite.DefiniteSolve,
    inputs: Sequence[View],
    y: Var,
) -> View:
    return inputs[-1]


@lowers(Solution)
def _solution(builder: Builder, operation: Solution, inputs: Sequence[View], y: Var) -> View:
    return inputs[0]


@lowers(failures.UnlessFailed, failures.UnlessUnlikePython)
def _unless_failed(
    builder: Builder, operation: failures.UnlessFailed, inputs: Sequence[View], y: Var
) -> View:
    return _call(builder, operation.kernel, [*inputs, operation.letters], y.shape, y.dtype)


def _by_rows(builder: Builder, dense: View) -> View:
    """With a loop axis before its rows, each of which is in one piece, being read many times."""
    if dense.shape[-1] > 1 and dense.strides[-1] != dense.dtype.itemsize:
        dense = builder.contiguous(dense)
    return dense.indexed((..., None, slice(None), slice(None)))


@lowers(sparse_products.SparseProduct)
def _sparse_product(
    builder: Builder, operation: sparse_products.SparseProduct, inputs: Sequence[View], y: Var
) -> Any:
    places, columns, bounds = operation.applied.by_rows
    if y.dtype.char not in "fd" or not y.size or not columns.size:
        return None
    values, dense = inputs[0].indexed((..., None, slice(None))), _by_rows(builder, inputs[1])
    given = [values, places, columns, dense, bounds[:-1], bounds[1:], operation.zero_wins]
    return _call(builder, sparse_kernels.sparse_row, given, y.shape, y.dtype)


@lowers(sparse_products.EntryDots)
def _entry_dots(
    builder: Builder, operation: sparse_products.EntryDots, inputs: Sequence[View], y: Var
) -> View | None:
    if y.dtype.char not in "fd" or not y.size:
        return None
    pattern = operation.pattern
    given = [*(_by_rows(builder, x) for x in inputs), pattern.rows, pattern.columns]
    return _call(builder, sparse_kernels.row_dot, given, y.shape, y.dtype)


@lowers(segments.SegmentSum, segments.SegmentMax)
def _segments(
    builder: Builder,
    operation: segments.SegmentSum | segments.SegmentMax,
    inputs: Sequence[View],
    y: Var,
) -> View | None:
    (rows, ids), total = inputs, fresh(y.shape, y.dtype)
    if not rows.size or not y.size:
        return None
    bounds = [builder.scalar(n, _INDEX) for n in (0, operation.count)]
    places = builder.elementwise(lookup.place, [ids, *bounds], ids.shape, _INDEX)
    builder.copy_into(total, builder.scalar(operation.empty, y.dtype))
    builder.emit(operation.kernel, [rows, places, total], total)
    return total
