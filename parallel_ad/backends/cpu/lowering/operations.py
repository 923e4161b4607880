"""How built-in operations become instructions. One that is not here becomes a Python call.

A lowering gets the builder, a fresh operation, its inputs (views, or Python scalars), and the Var
of its first result. It returns the results' views, or None to decline.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from parallel_ad.arrays import DType, Shape
from parallel_ad.backends.cpu.instructions.program import Routine
from parallel_ad.backends.cpu.instructions.views import View, fresh
from parallel_ad.backends.cpu.lowering import lookups
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.backends.cpu.lowering.workspace import PlanWorkspace
from parallel_ad.core.operation import Builtin
from parallel_ad.ir.graph import Var
from parallel_ad.kernels import elementwise as kernels
from parallel_ad.kernels import lookup, products, rows, sums
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.ops import (
    activations,
    indexing,
    joining,
    logic,
    matmul,
    reductions,
    searching,
    shapes,
)
from parallel_ad.ops.elementwise import Elementwise
from parallel_ad.ops.fused import Fused
from parallel_ad.ops.lapack import LapackCall
from parallel_ad.ops.normalization import RowWise

Views: TypeAlias = Sequence[View]
Lowered: TypeAlias = View | Views | None
Lowering: TypeAlias = Callable[[Builder, Any, Sequence[Any], Var], Lowered]
L = TypeVar("L", bound=Lowering)
_BOOL, _SINGLE, _DOUBLE = np.dtype(bool), np.dtype(np.float32), np.dtype(np.float64)
_LOWERINGS: dict[type, Lowering] = {}


def lowers(*operations: type) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        _LOWERINGS.update(dict.fromkeys(operations, lowering))
        return lowering

    return register


def lowering_of(operation: type) -> Lowering | None:
    # Only in these families may a subclass use its base's lowering.
    families = Elementwise, RowWise, LapackCall, Fused
    family = next(filter(families.__contains__, operation.__mro__), operation)
    return _LOWERINGS.get(operation) or _LOWERINGS.get(family)


def _as(builder: Builder, x: View | complex, dtype: DType) -> View:
    return builder.cast(x, dtype) if isinstance(x, View) else builder.scalar(x, dtype)


@functools.cache
def _loop_dtypes(ufunc: np.ufunc, kinds: tuple[Any, ...]) -> tuple[DType, ...]:
    return ufunc.resolve_dtypes((*(_BOOL if kind is bool else kind for kind in kinds), None))


def _is_out_of_range(operand: object, dtype: DType) -> bool:
    if type(operand) is not int or dtype.kind not in "iu":
        return False
    return not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max


@lowers(Elementwise)
def _elementwise(builder: Builder, op: Elementwise, inputs: Sequence[Any], y: Var) -> Lowered:
    ufunc = getattr(op, "ufunc", None)
    dtypes: Sequence[DType] = [op.operand_dtype or y.dtype] * len(inputs)
    if isinstance(ufunc, np.ufunc) and (ufunc.nin, ufunc.nout) == (len(inputs), 1):
        kinds: Any = tuple([x.dtype if isinstance(x, View) else type(x) for x in inputs])
        dtypes = _loop_dtypes(ufunc, kinds)
        if any(map(_is_out_of_range, inputs, dtypes)):
            # Only a comparison takes such an int, and gives the same for every element.
            examples = [np.zeros((), x.dtype) if isinstance(x, View) else x for x in inputs]
            return builder.scalar(ufunc(*examples), y.dtype).broadcast(y.shape)
    elif not isinstance(ufunc, Kernel):
        return None
    operands = [_as(builder, x, dtype) for x, dtype in zip(inputs, dtypes, strict=False)]
    return _without_faulty_loops(builder, ufunc, operands, y)


def _without_faulty_loops(builder: Builder, ufunc: Routine, operands: list[View], y: Var) -> View:
    """Some of NumPy 2.4's loops go wrong if their result is strided, as a plan's may be."""
    x = operands[0]

    def call(routine: Routine, *inputs: View | float, dtype: DType = y.dtype) -> View:
        views = [v if isinstance(v, View) else builder.scalar(v, x.dtype) for v in inputs]
        return builder.elementwise(routine, views, y.shape, dtype)

    if ufunc is np.negative and x.dtype.kind != "c":
        return call(np.multiply, x, -1)
    if x.dtype.kind == "f":
        if ufunc is np.isnan:
            return call(np.not_equal, x, x)
        if ufunc in (np.isinf, np.isfinite):
            size = call(np.absolute, x, dtype=x.dtype)
            return call(np.equal if ufunc is np.isinf else np.less, size, math.inf)
        if ufunc is np.signbit:
            return call(np.less, call(np.copysign, 1, x, dtype=x.dtype), 0)
    return call(ufunc, *operands)


@lowers(activations.Rectifier)
def _rectifier(builder: Builder, op: activations.Rectifier, inputs: Sequence[Any], y: Var) -> View:
    x, slope = (_as(builder, operand, y.dtype) for operand in inputs)
    return builder.elementwise(kernels.gate, [x, x, slope], y.shape, y.dtype)


@lowers(logic.Where)
def _where(builder: Builder, op: logic.Where, inputs: Sequence[Any], y: Var) -> View:
    operands = [_as(builder, inputs[0], _BOOL), *(_as(builder, x, y.dtype) for x in inputs[1:])]
    return builder.elementwise(kernels.select, operands, y.shape, y.dtype)


@lowers(shapes.Cast, shapes.Copy)
def _cast(builder: Builder, op: Builtin, inputs: Views, y: Var) -> View:
    return builder.cast(inputs[0], y.dtype)


@lowers(shapes.Reshape)
def _reshape(builder: Builder, op: shapes.Reshape, inputs: Views, y: Var) -> View:
    return builder.reshape(inputs[0], y.shape)


@lowers(shapes.Transpose)
def _transpose(builder: Builder, op: shapes.Transpose, inputs: Views, y: Var) -> View:
    return inputs[0].transposed(op.axes)


@lowers(shapes.BroadcastTo)
def _broadcast(builder: Builder, op: shapes.BroadcastTo, inputs: Views, y: Var) -> View:
    return inputs[0].broadcast(y.shape)


@lowers(indexing.Index)
def _index(builder: Builder, op: indexing.Index, inputs: Views, y: Var) -> Lowered:
    if len(inputs) == 1:
        return inputs[0].indexed(op.template)
    found = lookups.find_rows(builder, inputs[0], op.template, inputs[1:])
    return found and lookups.take(builder, found)


@lowers(indexing.Lookup)
def _lookup(builder: Builder, op: indexing.Lookup, inputs: Views, y: Var) -> Lowered:
    found = lookups.find_rows(builder, inputs[0], (indexing.ARRAY,), inputs[1:], wraps=False)
    return found and lookups.take(builder, found)


@lowers(indexing.Assign)
def _assign(builder: Builder, op: indexing.Assign, inputs: Views, y: Var) -> Lowered:
    target, given, *arrays = inputs
    piece: View | lookups.IndexedRows | None
    if arrays:
        piece = lookups.find_rows(builder, target, op.template, arrays)
    else:
        piece = target.indexed(op.template)
    if piece is None:
        return None
    value = builder.cast(given, target.dtype)
    value = value.indexed((0,) * (len(value.shape) - len(piece.shape))).broadcast(piece.shape)
    if isinstance(piece, lookups.IndexedRows):
        lookups.store(builder, lookup.put_rows, piece, value)
    else:
        # Unlike a copy, this reads the piece, and so is ordered after earlier writes to it.
        always = builder.scalar(True, _BOOL).broadcast(piece.shape)
        builder.emit(kernels.select, [always, value, piece], piece)
    return target


@lowers(indexing.IsLast)
def _is_last(builder: Builder, op: indexing.IsLast, inputs: Views, y: Var) -> Lowered:
    """Write each value's number, and see which stay. Only those places of the table are read."""
    if (found := lookups.find_rows(builder, fresh(op.shape, _BOOL), op.template, inputs)) is None:
        return None
    rows, table = found.rows, fresh((found.table.shape[-2], 1), _DOUBLE)
    places = lookups.IndexedRows(table, rows, rows.shape, 0)
    numbers = builder.constants.array(np.arange(rows.size, dtype=_DOUBLE).reshape(rows.shape))
    builder.copy_into(table.indexed((0,)), builder.scalar(0, _DOUBLE))
    lookups.store(builder, lookup.put_rows, places, numbers)
    last = builder.elementwise(
        np.equal, [lookups.take(builder, places), numbers], rows.shape, _BOOL
    )
    return last.indexed((..., *[None] * (y.ndim - found.before - len(rows.shape)))).broadcast(
        y.shape
    )


@lowers(indexing.Scatter)
def _scatter(builder: Builder, op: indexing.Scatter, inputs: Views, y: Var) -> Lowered:
    out, templates = fresh(y.shape, y.dtype), op.templates
    if len(inputs) == len(templates) and _cover_once(templates, y.shape):
        for template, value in zip(templates, inputs, strict=True):
            builder.copy_into(out.indexed(template), builder.cast(value, y.dtype))
        return out
    builder.copy_into(out, builder.scalar(0, y.dtype))
    return _scatter_add(builder, op, [out, *inputs], y)


@lowers(indexing.ScatterAdd)
def _scatter_add(builder: Builder, op: Any, inputs: Views, y: Var) -> Lowered:
    target, *operands = inputs
    pieces: list[View | lookups.IndexedRows | None] = []
    remaining = iter(operands[len(op.templates) :])
    for template in op.templates:
        arrays = [next(remaining) for item in template if item is indexing.ARRAY]
        found = lookups.find_rows(builder, target, template, arrays) if arrays else None
        pieces.append(found if arrays else target.indexed(template))
        if arrays and not (found and found.may_be_added_to):
            return None
    for piece, given in zip(pieces, operands, strict=False):
        assert piece is not None
        value = builder.cast(given, target.dtype).broadcast(piece.shape)
        if isinstance(piece, lookups.IndexedRows):
            lookups.store(builder, lookup.add_rows, piece, value)
        else:
            builder.emit(np.add, [piece, value], piece)
    return target


def _cover_once(templates: Sequence[indexing.Template], shape: Shape) -> bool:
    covered = np.zeros(shape, bool)
    for template in templates:
        if covered[template].any():
            return False
        covered[template] = True
    return bool(covered.all())


@lowers(joining.Concatenate, joining.Stack)
def _join(builder: Builder, op: joining.Concatenate | joining.Stack, inputs: Views, y: Var) -> View:
    out, start, axis = fresh(y.shape, y.dtype), 0, op.axis % len(y.shape)
    if type(op) is joining.Stack:
        inputs = [part.indexed((*[slice(None)] * axis, None)) for part in inputs]
    for part in inputs:
        stop = start + part.shape[axis]
        builder.copy_into(out.sliced(axis, start, stop), part)
        start = stop
    return out


_REDUCERS: dict[type, Kernel] = {
    reductions.Sum: sums.row_sum,
    reductions.Max: rows.row_max,
    reductions.Min: rows.row_min,
}


@lowers(*_REDUCERS)
def _reduce(builder: Builder, op: reductions.Reduction, inputs: Views, y: Var) -> View | None:
    if y.dtype == np.float16:  # Too narrow to hold partial sums.
        return None
    x = builder.cast(inputs[0], y.dtype)
    return _reduced(builder, _REDUCERS[type(op)], x, op.axes, y.shape)


def _reduced(builder: Builder, kernel: Kernel, x: View, axes: Shape, shape: Shape) -> View:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    x = x.transposed([*kept, *(axis for axis in x.order if axis in axes)])
    # One step for each run of reduced axes that are neighbours in memory, the outermost first.
    while len(x.shape) > len(kept):
        for stop in range(len(x.shape), len(kept), -1):
            head, run, tail = x.shape[: len(kept)], x.shape[len(kept) : stop], x.shape[stop:]
            if merged := x.reshaped((*head, math.prod(run), *tail)):
                break
        assert merged is not None
        others = [axis for axis in range(len(merged.shape)) if axis != len(kept)]
        order = merged.transposed(others).order if len(others) > 1 else None
        along_last = merged.transposed([*others, len(kept)])
        x = builder.compute(kernel, [along_last], head + tail, x.dtype, order)
    return builder.reshape(x, shape)


@lowers(searching.AnyTrue, searching.AllTrue)
def _truth(builder: Builder, op: searching.Truth, inputs: Views, y: Var) -> Lowered:
    if not inputs[0].size:
        return None
    ones = builder.cast(builder.cast(inputs[0], _BOOL), _SINGLE)
    kernel = rows.row_max if type(op) is searching.AnyTrue else rows.row_min
    return builder.cast(_reduced(builder, kernel, ones, op.axes, y.shape), _BOOL)


@lowers(searching.ArgMax, searching.ArgMin)
def _position(builder: Builder, op: searching.Position, inputs: Views, y: Var) -> Lowered:
    """The least position at which there is the extreme, or a NaN."""
    x, axes = inputs[0], op.axes
    if not x.size or x.dtype.char not in "?fd" or not axes:
        return None
    x = builder.cast(x, _SINGLE) if x.dtype == _BOOL else x
    lengths = tuple([n if k in axes else 1 for k, n in enumerate(x.shape)])
    others = tuple([1 if k in axes else n for k, n in enumerate(x.shape)])
    kernel = rows.row_max if type(op) is searching.ArgMax else rows.row_min
    extreme = _reduced(builder, kernel, x, axes, others)
    test = functools.partial(builder.elementwise, shape=x.shape, dtype=_BOOL)
    found = test(np.bitwise_or, [test(np.equal, [x, extreme]), test(np.not_equal, [x, x])])
    places = builder.constants.array(np.arange(math.prod(lengths), dtype=_DOUBLE).reshape(lengths))
    operands = [found, places, builder.scalar(np.inf, _DOUBLE)]
    places = builder.elementwise(kernels.select, operands, x.shape, _DOUBLE)
    return builder.cast(_reduced(builder, rows.row_min, places, axes, y.shape), y.dtype)


@lowers(RowWise)
def _row_wise(builder: Builder, op: RowWise, inputs: Views, y: Var) -> View:
    def operand(x: View) -> View:
        x = builder.cast(x, y.dtype)
        if not x.shape:
            return x.broadcast(y.shape[:-1])
        return x if x.strides[-1] == y.itemsize else builder.recomputed(x) or x

    return builder.compute(op.kernel, [operand(x) for x in inputs], y.shape, y.dtype)


@lowers(matmul.MatMul, matmul.ChainMatMul)
def _matmul(builder: Builder, op: matmul.MatMul, inputs: Views, y: Var) -> View:
    return builder.matmul(inputs[0], inputs[1], y.shape, y.dtype, op.kernel)


@lowers(matmul.MatVec)
def _matvec(builder: Builder, op: matmul.MatVec, inputs: Views, y: Var) -> View:
    column = inputs[1].indexed((slice(None), None))
    return builder.matmul(inputs[0], column, (*y.shape, 1), y.dtype).indexed((slice(None), 0))


@lowers(matmul.Linear)
def _linear(builder: Builder, op: matmul.Linear, inputs: Views, y: Var) -> View:
    x, w, b = (builder.cast(view, y.dtype) for view in inputs)
    return builder.compute(products.matmul_add, [x, w, b.broadcast(y.shape)], y.shape, y.dtype)


@lowers(Fused)
def _fused(builder: Builder, op: Fused, inputs: Views, y: Var) -> Lowered:
    compute = getattr(op, "compute", None)
    return compute and compute(PlanWorkspace(builder), *inputs)
