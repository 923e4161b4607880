"""Lowerings of linear algebra, convolutions, sparse products, segments and checks."""

from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Shape
from parallel_ad.backends.cpu.instructions.views import View, fresh
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.backends.cpu.lowering.operations import Lowered, Views, lowers
from parallel_ad.core.operation import Builtin
from parallel_ad.ir.graph import Var
from parallel_ad.kernels import lookup, products
from parallel_ad.kernels import lu as lu_kernels
from parallel_ad.kernels import sparse_products as sparse_kernels
from parallel_ad.kernels.kernel import Kernel, core_dimensions
from parallel_ad.ops import checks, definite, determinants, lu, polynomials, searching, segments
from parallel_ad.ops.lapack import LapackCall
from parallel_ad.ops.sparse_products import EntryDots, SparseProduct
from parallel_ad.transforms.implicit import Solution

_PIVOT, _INDEX = np.dtype(np.int32), np.dtype(np.int64)
#: Views, or constants.
_Given = Sequence[object]


def _operands(builder: Builder, kernel: Kernel, inputs: _Given, loops: Shape) -> list[View]:
    """The inputs, broadcast to the same loop axes."""
    views = [x if type(x) is View else builder.constants.array(np.asarray(x)) for x in inputs]
    pairs = zip(views, core_dimensions(kernel.signature), strict=False)
    return [x.broadcast(loops + x.shape[len(x.shape) - len(core) :]) for x, core in pairs]


def _call(builder: Builder, kernel: Kernel, inputs: _Given, y: Var) -> View:
    loops = y.shape[: y.ndim - len(core_dimensions(kernel.signature)[-1])]
    return builder.compute(kernel, _operands(builder, kernel, inputs, loops), y.shape, y.dtype)


@lowers(LapackCall)
def _lapack(builder: Builder, op: LapackCall, inputs: Views, y: Var) -> Lowered:
    inputs = inputs[op.first_read :]
    if (shapes := op.native_shapes(inputs)) is None:
        return None
    kernel, given = op.kernel, [*inputs, *op.flags]
    if len(shapes) == 1:
        return _call(builder, kernel, given, y)
    results = [fresh(x, op.result_dtype(k, inputs[0].dtype)) for k, x in enumerate(shapes)]
    builder.emit(kernel, _operands(builder, kernel, given, inputs[0].shape[:-2]), *results)
    return results


@lowers(lu.LuFactor)
def _lu_factor(builder: Builder, op: lu.LuFactor, inputs: Views, y: Var) -> Lowered:
    factors, pivots = fresh(y.shape, y.dtype).mT, fresh(y.shape[:-1], _PIVOT)
    builder.emit(lu_kernels.lu_factor, inputs, factors, pivots)
    return factors, pivots, factors


@lowers(lu.LuSolve)
def _lu_solve(builder: Builder, op: lu.LuSolve, inputs: Views, y: Var) -> View:
    return _call(builder, lu_kernels.lu_solve, [*inputs, op.transposed], y)


@lowers(lu.Permute)
def _permute(builder: Builder, op: lu.Permute, inputs: Views, y: Var) -> View:
    return _call(builder, lu_kernels.permuted_rows, [*inputs, op.inverse], y)


@lowers(polynomials.ConvolveSequences)
def _convolve(builder: Builder, op: polynomials.ConvolveSequences, inputs: Views, y: Var) -> View:
    given = [*(builder.cast(x, y.dtype) for x in inputs), op.mode == "full", op.zeros_win]
    return _call(builder, products.convolved_row, given, y)


@lowers(lu.RegularPivots, lu.ValidPivots)
def _pivots(builder: Builder, op: lu.RegularPivots | lu.ValidPivots, inputs: Views, y: Var) -> View:
    return _call(builder, op.kernel, inputs, y)


@lowers(determinants.LuSlogdet)
def _slogdet(builder: Builder, op: determinants.LuSlogdet, inputs: Views, y: Var) -> Lowered:
    results = [fresh(y.shape, dtype) for dtype in (y.dtype, np.finfo(y.dtype).dtype)]
    operands = _operands(builder, lu_kernels.lu_slogdet, inputs, y.shape)
    builder.emit(lu_kernels.lu_slogdet, operands, *results)
    return results


@lowers(definite.DefiniteLogDet, definite.DefiniteSolve, Solution)
def _known(builder: Builder, op: Builtin, inputs: Views, y: Var) -> View:
    """These are given their result as an input, and exist for their gradients."""
    return inputs[0 if type(op) is Solution else -1]


@lowers(checks.UnlessFailed, checks.UnlessUnlikePython, searching.UnlessInvalid)
def _unless_failed(builder: Builder, op: checks.UnlessFailed, inputs: Views, y: Var) -> View:
    return _call(builder, op.kernel, [*inputs, op.letters], y)


def _by_rows(builder: Builder, dense: View) -> View:
    """Add a loop axis before the rows, and make them contiguous, since each is read often."""
    if dense.shape[-1] > 1 and dense.strides[-1] != dense.dtype.itemsize:
        dense = builder.contiguous(dense)
    return dense.indexed((..., None, slice(None), slice(None)))


@lowers(SparseProduct)
def _sparse_product(builder: Builder, op: SparseProduct, inputs: Views, y: Var) -> Lowered:
    places, columns, bounds = op.applied.by_rows
    if y.dtype.char not in "fd" or not y.size or not columns.size:
        return None
    values, dense = inputs[0].indexed((..., None, slice(None))), _by_rows(builder, inputs[1])
    given = [values, places, columns, dense, bounds[:-1], bounds[1:], op.zero_wins]
    return _call(builder, sparse_kernels.sparse_row, given, y)


@lowers(EntryDots)
def _entry_dots(builder: Builder, op: EntryDots, inputs: Views, y: Var) -> Lowered:
    if y.dtype.char not in "fd" or not y.size:
        return None
    pattern = op.pattern
    given = [*(_by_rows(builder, x) for x in inputs), pattern.rows, pattern.columns]
    return _call(builder, sparse_kernels.row_dot, given, y)


@lowers(segments.SegmentSum, segments.SegmentMax)
def _segments(builder: Builder, op: segments.Segments, inputs: Views, y: Var) -> Lowered:
    (rows, ids), total = inputs, fresh(y.shape, y.dtype)
    if not rows.size or not y.size:
        return None
    bounds = [builder.scalar(n, _INDEX) for n in (0, op.count)]
    places = builder.elementwise(lookup.place, [ids, *bounds], ids.shape, _INDEX)
    builder.copy_into(total, builder.scalar(op.empty, y.dtype))
    builder.emit(op.kernel, [rows, places, total], total)
    return total
