"""Lowerings of running totals, sorting, Fourier transforms and dropout."""

import importlib
import math
from collections.abc import Callable

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.backends.cpu.instructions.views import View, fresh
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.backends.cpu.lowering.operations import Lowered, Views, lowers
from parallel_ad.core.operation import Builtin
from parallel_ad.ir.graph import Var
from parallel_ad.kernels import sequences
from parallel_ad.kernels.labels import factors_of, label_factors
from parallel_ad.ops import arithmetic, complex_parts, fourier, logic, scans, sorting

_BOOL, _WORD, _DOUBLE = np.dtype(bool), np.dtype(np.int32), np.dtype(np.float64)
_INDEX = np.dtype(np.int64)
_DROPOUT_ROW = 4096


def _to_last(view: View, axis: int) -> tuple[View, list[int]]:
    """The view with `axis` swapped to the end, and the transposition that undoes that."""
    axes = list(range(len(view.shape)))
    axes[axis], axes[-1] = axes[-1], axes[axis]
    return view.transposed(axes), axes


@lowers(scans.Cumsum)
def _cumsum(builder: Builder, op: scans.Cumsum, inputs: Views, y: Var) -> View:
    x, back = _to_last(builder.cast(inputs[0], y.dtype), op.axis)
    return builder.compute(sequences.running_sum, [x], x.shape, y.dtype, back).transposed(back)


@lowers(scans.Cumprod, scans.Prod)
def _product(builder: Builder, op: Builtin, inputs: Views, y: Var) -> View:
    routine = sequences.row_product if type(op) is scans.Prod else sequences.running_product
    return builder.compute(routine, [builder.cast(inputs[0], y.dtype)], y.shape, y.dtype)


@lowers(scans.RunningExtreme)
def _running_extreme(builder: Builder, op: scans.RunningExtreme, inputs: Views, y: Var) -> View:
    routine = sequences.running_max if op.extreme is np.maximum else sequences.running_min
    return builder.compute(routine, inputs, y.shape, y.dtype)


@lowers(arithmetic.Frexp)
def _frexp(builder: Builder, op: Builtin, inputs: Views, y: Var) -> Lowered:
    results = fresh(y.shape, y.dtype), fresh(y.shape, np.dtype(np.intc))
    builder.emit(np.frexp, [builder.cast(inputs[0], y.dtype)], *results)
    return results


@lowers(sorting.Rearrange)
def _sort(builder: Builder, op: sorting.Rearrange, inputs: Views, y: Var) -> Lowered:
    if op.function is not np.sort:
        return None
    return builder.compute(sequences.sorted_row, inputs, y.shape, y.dtype)


@lowers(sorting.MatchByValue)
def _match(builder: Builder, op: sorting.MatchByValue, inputs: Views, y: Var) -> View:
    return builder.compute(sequences.match_by_value, inputs, y.shape, y.dtype)


def _argsort(builder: Builder, inputs: Views, y: Var, **options: object) -> View | None:
    kind, stable = options.pop("kind"), options.pop("stable", False)
    if any(options.values()) or kind not in (None, "stable", "mergesort", "quicksort"):
        return None
    flag = builder.scalar(stable or kind in ("stable", "mergesort"), _BOOL).broadcast(y.shape[:-1])
    return builder.compute(sequences.row_order, [inputs[0], flag], y.shape, y.dtype)


def _searchsorted(builder: Builder, inputs: Views, y: Var, side: str = "left") -> View | None:
    if not y.size:
        return None
    dtype = np.result_type(*(x.dtype for x in inputs))
    ordered, x = (builder.cast(view, dtype) for view in inputs)
    right = builder.scalar(side == "right", _BOOL).broadcast(y.shape)
    operands = [ordered.broadcast((*y.shape, *ordered.shape)), x, right]
    return builder.compute(sequences.sorted_place, operands, y.shape, y.dtype)


def _dropout(builder: Builder, inputs: Views, y: Var, start: int = 0, **_: object) -> View | None:
    if not y.size:
        return None
    # Rows, so that tiles can share them out.
    width = max([*y.shape[-1:], math.gcd(y.size, _DROPOUT_ROW)])
    rows, (key, p) = y.size // width, inputs
    operands = [
        key._replace(dtype=_WORD).broadcast((rows, *key.shape)),
        builder.cast(p, _DOUBLE).broadcast((rows,)),
        builder.constants.array(start + np.arange(rows, dtype=np.int64) * width),
        builder.scalar(0, y.dtype).broadcast((rows, width)),
    ]
    scale = builder.compute(sequences.dropout_row, operands, (rows, width), y.dtype)
    return builder.reshape(scale, y.shape)


def _label_factors(builder: Builder, inputs: Views, y: Var) -> View | None:
    if len(y.shape) != 2:
        return None
    dtypes = _INDEX, _DOUBLE, _DOUBLE, _INDEX, _BOOL, y.dtype
    operands = list(map(builder.cast, inputs, dtypes))
    return builder.compute(label_factors, operands, y.shape, y.dtype)


_WITHOUT_GRADIENT: dict[object, Callable[..., View | None]] = {
    factors_of: _label_factors,
    np.argsort: _argsort,
    np.searchsorted: _searchsorted,
    sequences.dropout_scale: _dropout,
}


@lowers(logic.WithoutGradient)
def _constant(builder: Builder, op: logic.WithoutGradient, inputs: Views, y: Var) -> Lowered:
    lowering = _WITHOUT_GRADIENT.get(op.function)
    if lowering is None or not all(type(x) is View for x in inputs):
        return None
    return lowering(builder, inputs, y, **op.options)


@lowers(fourier.Fourier)
def _fourier(builder: Builder, op: fourier.Fourier, inputs: Views, y: Var) -> Lowered:
    # These are the ufuncs that `np.fft` calls. They pad or crop to the length of their output.
    ufuncs = importlib.import_module("numpy.fft._pocketfft_umath")
    name, axis = op.function.__name__, op.axis
    real: DType = np.finfo(y.dtype).dtype
    n = y.shape[axis] if name != "rfft" else op.n or inputs[0].shape[axis]
    if not inputs[0].size or real.char not in "fd":
        return None
    scaled = "backward" if name.startswith("i") else "forward"
    scale = {"ortho": n**-0.5, scaled: 1 / n}.get(op.norm or "backward", 1)
    x = builder.cast(inputs[0], real if name == "rfft" else np.result_type(real, 1j))
    x, back = _to_last(x, axis)
    ufunc = getattr(ufuncs, name + ("_n_odd" if n % 2 else "_n_even") * (name == "rfft"))
    operands = [x, builder.scalar(scale, real).broadcast(x.shape[:-1])]
    shape = (*x.shape[:-1], y.shape[axis])
    return builder.compute(ufunc, operands, shape, y.dtype, back).transposed(back)


@lowers(complex_parts.Real, complex_parts.Imag)
def _part(builder: Builder, op: Builtin, inputs: Views, y: Var) -> View:
    (z,), imaginary = inputs, type(op) is complex_parts.Imag
    if imaginary and z.dtype.kind != "c":
        return builder.scalar(0, y.dtype).broadcast(y.shape)
    return z._replace(offset=z.offset + imaginary * y.itemsize, dtype=y.dtype)
