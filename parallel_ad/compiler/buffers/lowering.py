"""How built-in operations become instructions. One that is not here becomes a Python call.

A lowering gets the builder, the operation after its forward has run, its inputs (views, or Python
scalars), and the example of its first result. It returns the results' views, or None to decline.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.compiler.buffers import lookups
from parallel_ad.compiler.buffers.builder import Builder
from parallel_ad.compiler.buffers.program import PythonCall
from parallel_ad.compiler.buffers.views import View, fresh
from parallel_ad.kernels import elementwise as kernels
from parallel_ad.kernels import lu as lu_kernels
from parallel_ad.kernels import products, rows, sums
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.ops import activations, indexing, joining, logic, lu, matmul, reductions, shapes
from parallel_ad.ops.elementwise import Elementwise
from parallel_ad.ops.normalization import RowWise
from parallel_ad.ops.windows import Correlate, Patches

Lowering = Callable[[Builder, Any, Sequence[Any], Array], View | tuple[View, ...] | None]
L = TypeVar("L", bound=Lowering)
_BOOL, _PIVOT = np.dtype(bool), np.dtype(np.int32)
_LOWERINGS: dict[type, Lowering] = {}


def _lowers(*operations: type) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        _LOWERINGS.update(dict.fromkeys(operations, lowering))
        return lowering

    return register


@functools.cache
def lowering_of(operation: type) -> Lowering | None:
    # Only these two families promise that every subclass computes what its base says.
    family = next((base for base in (Elementwise, RowWise) if issubclass(operation, base)), None)
    return _LOWERINGS.get(operation) or (family and _LOWERINGS[family])


def _as(builder: Builder, operand: Any, dtype: DType) -> View:
    if isinstance(operand, View):
        return builder.cast(operand, dtype)
    return builder.scalar(operand, dtype)


@functools.cache
def _loop_dtypes(ufunc: np.ufunc, kinds: tuple[Any, ...]) -> tuple[DType, ...]:
    return ufunc.resolve_dtypes((*(_BOOL if kind is bool else kind for kind in kinds), None))


@_lowers(Elementwise)
def _elementwise(builder: Builder, operation: Any, inputs: Sequence[Any], y: Array) -> View | None:
    ufunc = getattr(operation, "ufunc", None)
    dtypes: Sequence[DType] = [y.dtype] * len(inputs)
    if isinstance(ufunc, np.ufunc) and (ufunc.nin, ufunc.nout) == (len(inputs), 1):
        kinds: Any = tuple([x.dtype if isinstance(x, View) else type(x) for x in inputs])
        dtypes = _loop_dtypes(ufunc, kinds)
        if int in kinds and dtypes[0].kind in "iu" and dtypes[0].itemsize < 8:
            return None  # NumPy compares with a Python int that the dtype cannot hold.
    elif not isinstance(ufunc, Kernel):
        return None
    operands = [_as(builder, x, dtype) for x, dtype in zip(inputs, dtypes, strict=False)]
    return builder.elementwise(ufunc, operands, y.shape, y.dtype)


@_lowers(activations.Rectifier)
def _rectifier(builder: Builder, operation: Any, inputs: Sequence[Any], y: Array) -> View:
    x, slope = (_as(builder, operand, y.dtype) for operand in inputs)
    return builder.elementwise(kernels.gate, [x, x, slope], y.shape, y.dtype)


@_lowers(logic.Where)
def _where(builder: Builder, operation: Any, inputs: Sequence[Any], y: Array) -> View:
    operands = [_as(builder, inputs[0], _BOOL), *(_as(builder, x, y.dtype) for x in inputs[1:])]
    return builder.elementwise(kernels.select, operands, y.shape, y.dtype)


@_lowers(shapes.Cast, shapes.Copy)
def _cast(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    return builder.cast(inputs[0], y.dtype)


@_lowers(shapes.Reshape)
def _reshape(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    return builder.reshape(inputs[0], y.shape)


@_lowers(shapes.Transpose)
def _transpose(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    return inputs[0].transposed(operation.axes)


@_lowers(shapes.BroadcastTo)
def _broadcast(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    return inputs[0].broadcast(y.shape)


@_lowers(indexing.Index)
def _index(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View | None:
    if len(inputs) == 1:
        return inputs[0].indexed(operation.template)
    found = lookups.find_rows(builder, inputs[0], operation.template, inputs[1:])
    return found and lookups.take(builder, found)


@_lowers(indexing.Lookup)
def _lookup(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View | None:
    found = lookups.find_rows(builder, inputs[0], (indexing.ARRAY,), inputs[1:], wraps=False)
    return found and lookups.take(builder, found)


@_lowers(indexing.Assign)
def _assign(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View | None:
    if len(inputs) != 2:
        return None
    piece = (out := fresh(y.shape, y.dtype)).indexed(operation.template)
    value = builder.cast(inputs[1], y.dtype)
    value = value.indexed((0,) * (len(value.shape) - len(piece.shape))).broadcast(piece.shape)
    builder.copy_into(out, inputs[0])
    # Unlike a copy, this reads the piece, and so is ordered after the write above.
    always = builder.scalar(True, _BOOL).broadcast(piece.shape)
    builder.emit(kernels.select, [always, value, piece], piece)
    return out


@_lowers(indexing.Scatter)
def _scatter(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View | None:
    out, templates = fresh(y.shape, y.dtype), operation.templates
    remaining = iter(inputs[len(templates) :])
    pieces: list[View | lookups.Rows] = []
    for template in templates:
        if not (arrays := [next(remaining) for item in template if item is indexing.ARRAY]):
            pieces.append(out.indexed(template))
        elif found := lookups.find_rows(builder, out, template, arrays):
            pieces.append(found)
        else:
            return None
    if not (exact := len(inputs) == len(templates) and _cover_once(templates, y.shape)):
        builder.copy_into(out, builder.scalar(0, y.dtype))
    for piece, given in zip(pieces, inputs, strict=False):
        value = builder.cast(given, y.dtype).broadcast(piece.shape)
        if isinstance(piece, lookups.Rows):
            lookups.add_to(builder, piece, value)
        elif exact:
            builder.copy_into(piece, value)
        else:
            builder.emit(np.add, [piece, value], piece)
    return out


def _cover_once(templates: Sequence[indexing.Template], shape: Shape) -> bool:
    covered = np.zeros(shape, bool)
    for template in templates:
        if covered[template].any():
            return False
        covered[template] = True
    return bool(covered.all())


@_lowers(joining.Concatenate)
def _concatenate(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    out, start = fresh(y.shape, y.dtype), 0
    for part in inputs:
        stop = start + part.shape[operation.axis]
        builder.copy_into(out.sliced(operation.axis, start, stop), part)
        start = stop
    return out


@_lowers(joining.Stack)
def _stack(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    new_axis = (*[slice(None)] * operation.axis, None)
    return _concatenate(builder, operation, [part.indexed(new_axis) for part in inputs], y)


_REDUCERS = {
    reductions.Sum: sums.row_sum,
    reductions.Max: rows.row_max,
    reductions.Min: rows.row_min,
}


@_lowers(*_REDUCERS)
def _reduce(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View | None:
    x = inputs[0]
    if x.dtype != y.dtype or x.dtype == np.float16:  # Too narrow to hold partial sums.
        return None
    kept = [axis for axis in range(len(x.shape)) if axis not in operation.axes]
    x = x.transposed([*kept, *(axis for axis in x.order if axis in operation.axes)])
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
        x = builder.compute(_REDUCERS[type(operation)], [along_last], head + tail, y.dtype, order)
    return builder.reshape(x, y.shape)


@_lowers(RowWise)
def _row_wise(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    def operand(x: View) -> View:
        x = builder.cast(x, y.dtype)
        if not x.shape:
            return x.broadcast(y.shape[:-1])
        return x if x.strides[-1] == y.itemsize else builder.recomputed(x) or x

    return builder.compute(operation.kernel, [operand(x) for x in inputs], y.shape, y.dtype)


@_lowers(matmul.MatMul, matmul.ChainMatMul)
def _matmul(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    return builder.matmul(inputs[0], inputs[1], y.shape, y.dtype, operation.kernel)


@_lowers(matmul.MatVec)
def _matvec(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    column = inputs[1].indexed((slice(None), None))
    return builder.matmul(inputs[0], column, (*y.shape, 1), y.dtype).indexed((slice(None), 0))


@_lowers(matmul.Linear)
def _linear(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    x, w, b = (builder.cast(view, y.dtype) for view in inputs)
    return builder.compute(products.matmul_add, [x, w, b.broadcast(y.shape)], y.shape, y.dtype)


@_lowers(Patches)
def _patches(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    (x,) = inputs
    overlapping = x.with_layout(*operation.layout(x.shape, x.strides))
    return builder.compute(kernels.copy, [overlapping], y.shape, y.dtype)


@_lowers(Correlate)
def _correlate(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    if operation.biases:
        return _linear(builder, operation, inputs[1:], y)
    return builder.matmul(inputs[1], inputs[2], y.shape, y.dtype)


@_lowers(lu.LuFactor)
def _lu_factor(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> Any:
    factors, pivots = fresh(y.shape, y.dtype).mT, fresh(y.shape[:-1], _PIVOT)
    builder.emit(lu_kernels.lu_factor, inputs, factors, pivots)
    builder.valid_pivots.add(pivots)
    return factors, pivots


@_lowers(lu.LuSolve)
def _lu_solve(builder: Builder, operation: Any, inputs: Sequence[View], y: Array) -> View:
    (factors, pivots, b), batch = inputs, y.shape[:-2]
    if pivots not in builder.valid_pivots:
        check = PythonCall(lambda given: (lu.checked_pivots(given),), "checked_pivots", 20_000)
        pivots = builder.compute(check, [pivots], pivots.shape, _PIVOT)
    operands = [
        factors.broadcast(batch + factors.shape[-2:]),
        pivots.broadcast(batch + pivots.shape[-1:]),
        b.broadcast(y.shape),
        builder.scalar(operation.transposed, _BOOL).broadcast(batch),
    ]
    return builder.compute(lu_kernels.lu_solve, operands, y.shape, y.dtype)
