"""What each elementwise ufunc and Kernel does to single elements."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.compiler.codegen import maths
from parallel_ad.compiler.codegen.values import BOOL, Scalar, where
from parallel_ad.kernels import elementwise as kernels
from parallel_ad.kernels import lookup

#: From operands to the result, or to a list of results, which are cast as they are stored.
Form: TypeAlias = Callable[..., Any]


def _same(x: Scalar) -> Scalar:
    return x


def _is_nan(x: Scalar) -> Scalar:
    return x.differs(x)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    if b.known is not None and not math.isnan(b.known):
        return where(a < b, b, a)
    return where((a > b) | _is_nan(a), a, b)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    if b.known is not None and not math.isnan(b.known):
        return where(a > b, b, a)
    return where((a < b) | _is_nan(a), a, b)


def _sign(x: Scalar) -> Scalar:
    return where(x > 0, 1, where(x < 0, -1, where(x.equals(0), 0, x)))


def _is_factor(x: Scalar) -> bool:
    """Whether it is known to be a number that no zero has to win over, and that wins over none."""
    return x.known is not None and 0 < abs(x.known) < math.inf


def chain(grad: Scalar, slope: Scalar) -> Scalar:
    if _is_factor(grad) or (_is_factor(slope) and slope.known > 0):
        return grad * slope
    return grad * where(grad.equals(0), 0, slope)


def mutual_chain(a: Scalar, b: Scalar) -> Scalar:
    return chain(where(b.equals(0), 0, a), b)


def _divide(a: Scalar, b: Scalar) -> Scalar:
    exact = _is_factor(b) and abs(math.frexp(b.known)[0]) == 0.5 and 1e-30 < abs(b.known) < 1e30
    return a * (1 / b.known) if exact else a / b


def _chain_divide(grad: Scalar, divisor: Scalar) -> Scalar:
    if _is_factor(divisor) and divisor.known > 0:
        return _divide(grad, divisor)
    return grad / where(grad.equals(0), 1, divisor)


def _gate(value: Scalar, x: Scalar, slope: Scalar) -> Scalar:
    return where(x <= 0, slope if slope.known == 0 else chain(slope, value), value)


def _gelu_slope(x: Scalar) -> Scalar:
    return maths.normal_cdf(x) + chain(maths.bell(x) * (2 * math.pi) ** -0.5, x)


def _divided(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Python's `divmod`, but zeros for a zero divisor, as NumPy gives."""
    flips = b.equals(-1) if b.dtype.kind == "i" else b < 0
    safe = where(b.equals(0) | flips, 1, b)
    quotient = a / safe
    rest = a - quotient * safe
    too_high = rest.differs(0) & ((rest < 0) ^ (b < 0))
    quotient = where(flips, -a, quotient - too_high.astype(a.dtype))
    return where(b.equals(0), 0, quotient), where(too_high, rest + b, rest)


def _shift(shift: Callable[[Scalar, Any], Scalar], a: Scalar, by: Scalar) -> Scalar:
    most = 8 * a.dtype.itemsize - 1
    return where((by < 0) | (by > most), shift(shift(a, most), 1), shift(a, by & most))


def _place(index: Scalar, lowest: Scalar, length: Scalar) -> Scalar:
    wrong = (index < lowest) | (index >= length)
    # The right ones stand back as `lowest`, so that folding finds a wrong one.
    culprit = where(wrong, index, lowest).folded(lambda a, b: where(a.equals(lowest), b, a))
    numbers = (x.line for x in (culprit, lowest, length - 1))
    message = "index %lld is not from %lld to %lld."
    index.code.fail_if(wrong.any().line, IndexError, message, *numbers)
    return where(index < 0, index + length, index)


def _on_truth(combine: Callable[..., Scalar]) -> Form:
    return lambda *operands: combine(*(x.astype(BOOL) for x in operands))


def _intrinsic(name: str) -> Form:
    return lambda x, *others: x.intrinsic(name, *others)


_OF_ANY: dict[object, Form] = {
    kernels.copy: _same,
    kernels.select: where,
    np.equal: Scalar.equals,
    np.not_equal: Scalar.differs,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.maximum: maximum,
    np.minimum: minimum,
    np.absolute: abs,
    np.isnan: _is_nan,
    np.logical_and: _on_truth(operator.and_),
    np.logical_or: _on_truth(operator.or_),
    np.logical_xor: _on_truth(operator.xor),
    np.logical_not: _on_truth(operator.invert),
}
_OF_BITS: dict[object, Form] = {
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
}
_OF_NUMBERS: dict[object, Form] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.positive: _same,
    np.conjugate: _same,
    np.square: lambda x: x * x,
    np.sign: _sign,
}
_OF_INTEGERS: dict[object, Form] = {
    np.floor_divide: lambda a, b: _divided(a, b)[0],
    np.remainder: lambda a, b: _divided(a, b)[1],
    np.left_shift: functools.partial(_shift, operator.lshift),
    np.right_shift: functools.partial(_shift, operator.rshift),
    lookup.place: _place,
}
_OF_FLOATS: dict[object, Form] = {
    np.divide: _divide,
    np.reciprocal: lambda x: 1 / x,
    np.fabs: abs,
    np.fmax: lambda a, b: where((a >= b) | _is_nan(b), a, b),
    np.fmin: lambda a, b: where((a <= b) | _is_nan(b), a, b),
    np.isinf: lambda x: abs(x).equals(math.inf),
    np.isfinite: lambda x: abs(x) < math.inf,
    np.signbit: lambda x: x.like(1).intrinsic("copysign", x) < 0,
    np.sqrt: _intrinsic("sqrt"),
    np.floor: _intrinsic("floor"),
    np.ceil: _intrinsic("ceil"),
    np.trunc: _intrinsic("trunc"),
    np.rint: _intrinsic("rint"),
    np.copysign: _intrinsic("copysign"),
    kernels.chain: chain,
    kernels.mutual_chain: mutual_chain,
    kernels.chain_divide: _chain_divide,
    kernels.gate: _gate,
}
#: These take some twenty instructions.
DEAR: dict[object, Form] = {
    np.exp: maths.exp,
    np.expm1: maths.expm1,
    np.log: maths.log,
    np.log1p: maths.log1p,
    np.logaddexp: maths.logaddexp,
    np.tanh: maths.tanh,
    np.sin: maths.sin,
    np.cos: maths.cos,
    kernels.sigmoid: maths.sigmoid,
    kernels.sigmoid_grad: lambda grad, x: chain(grad, maths.sigmoid_slope(x, 1)),
    kernels.tanh_grad: lambda grad, x: chain(grad, 4 * maths.sigmoid_slope(x, 2)),
}
_DEAR_OF_FLOAT32: dict[object, Form] = {
    kernels.gelu: lambda x: chain(maths.normal_cdf(x), x),
    kernels.gelu_slope: _gelu_slope,
}
_OF_BOOLS: dict[object, Form] = {np.add: operator.or_, np.multiply: operator.and_}
_OF_WHOLE = _OF_ANY | _OF_BITS | _OF_NUMBERS | _OF_INTEGERS
_OF_FLOAT64 = _OF_ANY | _OF_NUMBERS | _OF_FLOATS | DEAR
#: By the first operand's kind of dtype, or for floats its character.
FORMS: dict[str, dict[object, Form]] = {
    "b": _OF_ANY | _OF_BITS | _OF_BOOLS,
    "i": _OF_WHOLE,
    "u": _OF_WHOLE,
    "d": _OF_FLOAT64,
    "f": _OF_FLOAT64 | _DEAR_OF_FLOAT32,
}
_DEAR_FORMS = {*DEAR.values(), *_DEAR_OF_FLOAT32.values()}


def form_of(routine: object, inputs: Sequence[DType]) -> Form | None:
    if len(set(inputs[routine is kernels.select :])) > 1:  # As when int64 meets uint64.
        return None
    return FORMS[inputs[0].char if inputs[0].kind == "f" else inputs[0].kind].get(routine)


def is_dear(form: Form) -> bool:
    return form in _DEAR_FORMS
