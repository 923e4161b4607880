"""The elementwise routines that the generator knows itself. Operations give the others' forms."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.backends.cpu.codegen import complex_forms, maths
from parallel_ad.backends.cpu.codegen.code import RARELY, Code
from parallel_ad.backends.cpu.codegen.complex_values import placeholder
from parallel_ad.backends.cpu.codegen.values import BOOL, FUNCTIONS, Scalar, forked, where
from parallel_ad.kernels import elementwise as kernels
from parallel_ad.kernels import lookup
from parallel_ad.ops import activations
from parallel_ad.ops.elementwise import WITH_SCALAR_FORM, zero_wins

#: From operands to the result, or to a list of results, which are cast as they are stored.
Form: TypeAlias = Callable[..., Any]


def same(x: Scalar) -> Scalar:
    return x


def _divided(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Python's `divmod`, but zeros for a zero divisor, as NumPy gives."""
    flips = b == -1 if b.dtype.kind == "i" else b < 0
    safe = where((b == 0) | flips, 1, b)
    quotient = a / safe
    rest = a - quotient * safe
    too_high = (rest != 0) & ((rest < 0) ^ (b < 0))
    quotient = where(flips, -a, quotient - too_high.astype(a.dtype))
    return where(b == 0, 0, quotient), where(too_high, rest + b, rest)


def _shift(shift: Callable[[Scalar, Scalar | int], Scalar], a: Scalar, by: Scalar) -> Scalar:
    most = 8 * a.dtype.itemsize - 1
    return where((by < 0) | (by > most), shift(shift(a, most), 1), shift(a, by & most))


def _place(index: Scalar, lowest: Scalar, length: Scalar) -> Scalar:
    unsigned = np.dtype(f"u{index.dtype.itemsize}")
    wrong = (index - lowest).view(unsigned) >= (length - lowest).view(unsigned)
    # Valid lanes are replaced by `lowest`, so that folding the lanes finds an invalid one.
    marked = where(wrong, index, lowest) if index.lanes > 1 else index
    culprit = marked.folded(lambda a, b: where(a == lowest, b, a), marked.lanes)
    numbers = (x.line for x in (culprit, lowest, length - 1))
    message = "index %lld is not from %lld to %lld."
    index.code.fail_if(wrong.any().line, IndexError, message, *numbers)
    return forked(index < 0, index + length, index)


def _zero_wins(result: Scalar, has_zero: Scalar) -> Scalar:
    """A single number is mended in a rare branch, for which the work after it need not wait."""
    if result.lanes > 1 or result.dtype.kind != "f" or has_zero.known is not None:
        return where(has_zero, 0, result)
    kind, name = result.type, result.line
    text = (
        f"br label %$.ask\n$.ask:\n%$.nan = fcmp uno {kind} {name}, {name}\n"
        f"br i1 %$.nan, label %$.mend, label %$.done{RARELY}\n$.mend:\n"
        f"%$.x = select {has_zero.typed}, {kind} 0.0, {kind} {name}\nbr label %$.done\n"
        f"$.done:\n%$ = phi {kind} [{name}, %$.ask], [%$.x, %$.mend]"
    )
    return Scalar(result.code, result.code.pure(text, name, has_zero.line), result.dtype, 1)


def _on_truth(combine: Callable[..., Scalar]) -> Form:
    return lambda *operands: combine(*(x.astype(BOOL) for x in operands))


def _intrinsic(name: str) -> Form:
    return lambda x, *others: x.intrinsic(name, *others)


_OF_ANY: dict[object, Form] = {
    kernels.copy: same,
    kernels.select: where,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.absolute: abs,
    np.isnan: lambda x: x != x,
    np.logical_and: _on_truth(operator.and_),
    np.logical_or: _on_truth(operator.or_),
    np.logical_xor: _on_truth(operator.xor),
    np.logical_not: _on_truth(operator.invert),
}
_OF_REALS: dict[object, Form] = _OF_ANY | {
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
_OF_BITS: dict[object, Form] = {
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
}
_OF_BOOLS: dict[object, Form] = {np.add: operator.or_, np.multiply: operator.and_}
_OF_NUMBERS: dict[object, Form] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
}
_OF_INTEGERS: dict[object, Form] = {
    np.floor_divide: lambda a, b: _divided(a, b)[0],
    np.remainder: lambda a, b: _divided(a, b)[1],
    np.left_shift: functools.partial(_shift, operator.lshift),
    np.right_shift: functools.partial(_shift, operator.rshift),
    lookup.place: _place,
}
_OF_FLOATS: dict[object, Form] = {
    np.divide: operator.truediv,
    **{ufunc: _intrinsic(ufunc.__name__) for ufunc in (np.sqrt, np.copysign, np.rint)},
    **{ufunc: _intrinsic(ufunc.__name__) for ufunc in (np.floor, np.ceil, np.trunc)},
    np.exp: maths.exp,
    np.expm1: maths.expm1,
    np.log: maths.log,
    np.log1p: maths.log1p,
    np.tanh: maths.tanh,
    np.sin: maths.sin,
    np.cos: maths.cos,
}
FUNCTIONS.update({**_OF_FLOATS, np.where: where})
zero_wins.register(Scalar, _zero_wins)  # type: ignore[arg-type]
activations.log1p_of_fraction.register(Scalar, maths.log1p_of_fraction)  # type: ignore[arg-type]
activations.decay.register(Scalar, maths.decay)  # type: ignore[arg-type]
activations.normal_cdf.register(Scalar, maths.normal_cdf)  # type: ignore[arg-type]
_OWN = {
    "b": _OF_REALS | _OF_BITS | _OF_BOOLS,
    **dict.fromkeys("iu", _OF_REALS | _OF_BITS | _OF_NUMBERS | _OF_INTEGERS),
    **dict.fromkeys("fd", _OF_REALS | _OF_NUMBERS | _OF_FLOATS),
    "c": _OF_ANY | _OF_NUMBERS | complex_forms.FORMS,
}
# A form of fewer instructions than this counts as one.
_COSTLY = 12


def forms_for(dtype: DType) -> dict[object, Form]:
    letter = dtype.char if dtype.kind == "f" else dtype.kind
    declared = {key: x.scalar for key, x in WITH_SCALAR_FORM.items() if letter in x.scalar_dtypes}
    return _OWN[letter] | declared


@functools.cache
def form_of(routine: object, inputs: tuple[DType, ...]) -> tuple[Form, int] | None:
    """The form, and roughly how many instructions it takes."""
    if len(set(inputs[routine is kernels.select :])) > 1:  # As when int64 meets uint64.
        return None
    if (form := forms_for(inputs[0]).get(routine)) is None:
        return None
    code = Code()
    form(*[placeholder(code, f"%{k}", dtype) for k, dtype in enumerate(inputs)])
    work = len(code.blocks[0].items)
    return form, work if work >= _COSTLY and routine is not lookup.place else 1
