"""Python's ints in a recording. They have no limit, while the int64 that stands for one wraps.

So each has bounds, such as the range of a loop's counter. Where the bounds cannot prove that a
result equals Python's, the Graph checks it at run time.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.core.tensor import Operand, Tensor, Value
from parallel_ad.errors import NumberError
from parallel_ad.ir.graph import Graph, Literal, Var
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.ops.arithmetic import Add, Subtract
from parallel_ad.ops.checks import UnlessUnlikePython


class Bounds(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    def within(self, dtype: DType) -> bool:
        return bool(np.iinfo(dtype).min <= self.low and self.high <= np.iinfo(dtype).max)


INT64 = np.dtype(np.int64)
ANY = Bounds(-(2**63), 2**63 - 1)
# A counter within these limits takes 2**54 steps to overflow 64 bits.
_LARGEST_START, _LARGEST_STEP = 2**62, 256
_WHAT = "A Python int in a traced function, such as a loop's counter or carry,"
_TOO_LARGE = f"{_WHAT} has passed 64 bits. Make it a float, as by starting from 1.0."
_BY_ZERO = "A Python number in a traced function, such as a loop's counter, was divided by zero."
_NEGATIVE = f"{_WHAT} is a negative exponent or shift of an int. For a power, write 2.0 ** n."
# The same operations on floats, which do not wrap.
_ESTIMATES: dict[np.ufunc, Callable[..., Value]] = {
    **{x: x for x in (np.add, np.subtract, np.multiply, np.negative, np.absolute, np.power)},
    np.floor_divide: np.divide,
    np.left_shift: lambda a, b: a * 2.0**b,
}
_MONOTONIC: dict[np.ufunc, Callable[..., int]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.invert: operator.invert,
}


def checked_literal(value: int) -> Bounds:
    if not (bounds := Bounds(value, value)).within(INT64):
        raise NumberError(_TOO_LARGE)
    return bounds


def exact(ufunc: np.ufunc, args: Sequence[Any], bounds: Sequence[Bounds]) -> tuple[Tensor, Bounds]:
    """What Python's operator gives, and its bounds. `args` are int64 Tensors and ints."""
    *others, last = args
    if ufunc in (np.floor_divide, np.remainder) and bounds[1].low <= 0 <= bounds[1].high:
        last = nonzero(last)
    if ufunc in (np.power, np.left_shift, np.right_shift) and bounds[1].low < 0:
        last = _unless(last < 0, last, _NEGATIVE)
    result, found = ufunc(*others, last), _bounds_of(ufunc, *bounds)
    if found is not None and found.within(INT64):
        return result, found
    if ufunc not in _ESTIMATES:
        return result, ANY
    # A result that has wrapped is off by 2**64 or more, and the estimate's rounding is far less.
    with np.errstate(all="ignore"):
        error = _ESTIMATES[ufunc](*[x * 1.0 for x in (*others, last)]) - result
    return _unless(abs(error) > 2.0**62, result, _TOO_LARGE), ANY


def nonzero(divisor: Operand) -> Tensor:
    return _unless(divisor == 0, divisor, _BY_ZERO)


def with_real_power(base: Tensor | float, exponent: Tensor | float) -> Tensor:
    failed = ((base < 0) & (exponent % 1 != 0)) | ((base == 0) & (exponent < 0))
    return _unless(failed, base, "A power of Python numbers in a traced function is not real.")


def fitting(x: Tensor, bounds: Bounds, dtype: DType) -> Tensor:
    """`x`, checked to fit `dtype`, as NumPy checks a Python int that meets an array."""
    if dtype.kind not in "iu" or bounds.within(dtype):
        return x
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    message = f"{_WHAT} does not fit the {dtype} of the array that it meets."
    return _unless((x < low) | (x > high), x, message)


def _unless(failed: Operand, x: Operand, message: str) -> Tensor:
    return cast(Tensor, UnlessUnlikePython.apply(x, failed, message=message))


def _bounds_of(ufunc: np.ufunc, a: Bounds, b: Bounds = ANY) -> Bounds | None:
    largest = max(-a.low, a.high)
    if ufunc in _MONOTONIC:
        return _at_corners(_MONOTONIC[ufunc], [a, b][: ufunc.nin])
    if ufunc is np.absolute:
        return Bounds(0, largest)
    if ufunc is np.floor_divide:
        by_one_sign = b.low > 0 or b.high < 0
        return _at_corners(operator.floordiv, [a, b]) if by_one_sign else Bounds(-largest, largest)
    if ufunc is np.remainder:
        return Bounds(min(b.low + 1, 0), max(b.high - 1, 0))
    if ufunc in (np.power, np.left_shift) and 0 <= b.high < 64:
        most = max(largest, 1) ** b.high if ufunc is np.power else largest << b.high
        return Bounds(-most if a.low < 0 else 0, most)
    return None


def _at_corners(function: Callable[..., int], bounds: Sequence[Bounds]) -> Bounds:
    values = list(itertools.starmap(function, itertools.product(*bounds)))
    return Bounds(min(values), max(values))


def without_checks_of_counts(body: Graph, carries: Iterable[tuple[Operand, Var, Var]]) -> Graph:
    """Drop the overflow check of each carry that only counts: no loop runs long enough to fail it.

    Each carry is given as its first value, and its Vars before and after a step. With a check the
    body could raise, and `vmap` would then have to mask every member that has finished.
    """
    makers, unchecked = body.makers(), dict[Var, Var]()
    for first, old, new in carries:
        if type(first) is not int or abs(first) > _LARGEST_START or new not in makers:
            continue
        if makers[new].kind is not UnlessUnlikePython:
            continue
        step = makers.get(total := makers[new].inputs[0])
        if step is None or step.kind not in (Add, Subtract):
            continue
        start, change = step.inputs[:: -1 if step.kind is Add and step.inputs[1] is old else 1]
        if start is old and isinstance(change, Literal) and abs(change.value) <= _LARGEST_STEP:
            unchecked[new] = total
    if not unchecked:
        return body
    steps, outputs = [x.reading(unchecked) for x in body.steps], body.outputs
    return drop_dead_work(Graph(body.inputs, steps, [unchecked.get(y, y) for y in outputs]))
