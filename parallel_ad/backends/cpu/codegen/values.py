"""A number in generated code, or a vector of them, with NumPy's arithmetic as its operators."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.backends.cpu.codegen.code import RARELY, Code, Line

BOOL, INT32, INDEX = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
Operand: TypeAlias = "Scalar | float"
#: What NumPy's functions do to Scalars. elementwise.py fills it.
FUNCTIONS: dict[object, Callable[..., "Scalar"]] = {}


def is_supported(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype.char in "fdFD"


def type_of(dtype: DType, lanes: int = 1) -> str:
    kind = {"?": "i1", "f": "float", "d": "double"}.get(dtype.char) or f"i{8 * dtype.itemsize}"
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def mangled(dtype: DType, lanes: int) -> str:
    """How a type appears in the name of an intrinsic."""
    kind = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_of(dtype)
    return kind if lanes == 1 else f"v{lanes}{kind}"


def constant(code: Code, value: float, dtype: DType, lanes: int = 1) -> "Scalar":
    if dtype.kind == "f":
        value = float(dtype.type(value))
        text = "0x" + struct.pack(">d", value).hex()
    else:
        value = bool(value) if dtype.kind == "b" else int(value)
        text = str(value).lower()
    text = text if lanes == 1 else f"splat ({type_of(dtype)} {text})"
    return Scalar(code, code.literal(text), dtype, lanes, value)


def _has_exact_inverse(x: "Scalar") -> bool:
    known = x.known if type(x.known) is float else 0
    return 1e-30 < abs(known) < 1e30 and abs(math.frexp(known)[0]) == 0.5


def _operator(
    floats: str,
    signed: str,
    unsigned: str = "",
    swap: bool = False,
    folded: Callable[..., bool] | None = None,
) -> Any:
    def apply(self: "Scalar", other: Operand) -> "Scalar":
        a, b = aligned(self, other)[:: -1 if swap else 1]
        kind = self.dtype.kind
        if folded is not None and a.known is not None and b.known is not None:
            return constant(a.code, folded(a.known, b.known), BOOL)
        if kind == "b" and signed == "or" and False in (a.known, b.known):
            return b if a.known is False else a
        if floats == "fdiv" and _has_exact_inverse(b):
            return a * float(1 / b.known)
        name = floats if kind == "f" else signed if kind == "i" else unsigned or signed
        return a.derived(f"{name} {a.typed}, {b.line}", b, dtype=BOOL if "cmp" in name else None)

    return apply


_Binary: TypeAlias = Callable[["Scalar", Operand], "Scalar"]


class Scalar:
    """A value in generated code. `known` is set if it is a constant. Operands share one dtype.

    Within a loop over vectors, one lane stands for a value that all the loop's lanes share.
    """

    __slots__ = ("code", "dtype", "known", "lanes", "line")

    def __init__(self, code: Code, line: Line, dtype: DType, lanes: int, known: Any = None) -> None:
        self.code, self.line, self.dtype, self.lanes, self.known = code, line, dtype, lanes, known

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.line.name}"

    def derived(
        self, text: str, *others: "Scalar", dtype: DType | None = None, lanes: int = 0
    ) -> "Scalar":
        """The result of one instruction on this and `others`."""
        line = self.code.pure(f"%$ = {text}", self.line, *[x.line for x in others])
        return Scalar(self.code, line, self.dtype if dtype is None else dtype, lanes or self.lanes)

    def like(self, value: float) -> "Scalar":
        return constant(self.code, value, self.dtype)

    def spread(self, lanes: int) -> "Scalar":
        if lanes == self.lanes:
            return self
        if self.known is not None:
            return constant(self.code, self.known, self.dtype, lanes)
        vector = type_of(self.dtype, lanes)
        first = self.derived(f"insertelement {vector} poison, {self.typed}, i32 0", lanes=lanes)
        zeros = f"<{lanes} x i32> zeroinitializer"
        return first.derived(f"shufflevector {first.typed}, {vector} poison, {zeros}")

    def part(self, start: int, stop: int) -> "Scalar":
        """Some of the lanes, but not all."""
        if self.known is not None:
            return self.like(self.known).spread(stop - start)
        if stop - start == 1:
            return self.derived(f"extractelement {self.typed}, i32 {start}", lanes=1)
        return self.shuffled(self, range(start, stop))

    def shuffled(self, other: "Scalar", picks: Sequence[int]) -> "Scalar":
        """Lanes of this vector and, counting on, of `other`."""
        numbers = f"<{len(picks)} x i32> <{', '.join(f'i32 {k}' for k in picks)}>"
        text = f"shufflevector {self.typed}, {other.typed}, {numbers}"
        return self.derived(text, other, lanes=len(picks))

    def folded(self, combine: Callable[["Scalar", "Scalar"], "Scalar"], lanes: int) -> "Scalar":
        """Combine that many lanes pairwise. A value with one lane counts as the same in all."""
        if (half := lanes // 2) == 0:
            return self
        vector = self.spread(lanes)
        total = combine(vector.part(0, half), vector.part(half, 2 * half)).folded(combine, half)
        return combine(total, vector.part(2 * half, lanes)) if lanes % 2 else total

    def chosen(self, flag: "Scalar", otherwise: "Scalar") -> "Scalar":
        """`where`, for operands with the same lanes."""
        text = f"select {flag.typed}, {self.typed}, {otherwise.typed}"
        return self.derived(text, flag, otherwise)

    def any(self) -> "Scalar":
        if self.lanes == 1:
            return self
        name = f"llvm.vector.reduce.or.{mangled(BOOL, self.lanes)}"
        self.code.declare("i1", name, [self.type])
        return self.derived(f"call i1 @{name}({self.typed})", lanes=1)

    def intrinsic(self, name: str, *others: Operand) -> "Scalar":
        first, *rest = operands = aligned(self, *others)
        name = f"llvm.{name}.{mangled(first.dtype, first.lanes)}"
        self.code.declare(first.type, name, [first.type] * len(operands))
        arguments = ", ".join([x.typed for x in operands])
        return first.derived(f"call {first.type} @{name}({arguments})", *rest)

    def times_plus(self, factor: Operand, addend: Operand) -> "Scalar":
        """With one rounding, where the CPU has such an instruction."""
        if self.dtype.kind != "f":
            return self * factor + addend
        return self.intrinsic("fmuladd", factor, addend)

    def polynomial(self, coefficients: Sequence[float]) -> "Scalar":
        """From the constant term up. Even and odd terms are summed apart, so both run at once."""
        if len(coefficients) >= 7:
            even, odd = ((self * self).polynomial(coefficients[k::2]) for k in (0, 1))
            return self.times_plus(odd, even)
        return self._horner(coefficients)

    def _horner(self, coefficients: Sequence[float]) -> "Scalar":
        total = self.like(coefficients[-1])
        for term in coefficients[-2::-1]:
            total = self.times_plus(total, term)
        return total

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Operand) -> "Scalar":
        return FUNCTIONS[ufunc](*[x if isinstance(x, Scalar) else self.like(x) for x in operands])

    def __array_function__(
        self, function: object, types: object, args: Sequence[Operand], kwargs: object
    ) -> "Scalar":
        return FUNCTIONS[function](*args)

    def astype(self, dtype: DType) -> "Scalar":
        if dtype == self.dtype:
            return self
        if dtype.kind == "b":
            nonzero: Scalar = self != 0
            return nonzero
        if self.known is not None and self.dtype.kind in "b" + dtype.kind and dtype.kind == "f":
            with np.errstate(over="ignore"):
                return constant(self.code, self.known, dtype, self.lanes)
        kinds, wider = self.dtype.kind + dtype.kind, dtype.itemsize > self.dtype.itemsize
        if kinds == "ff":
            name = "fpext" if wider else "fptrunc"
        elif dtype.kind == "f":
            name = "sitofp" if kinds == "if" else "uitofp"
        elif self.dtype.kind == "f":
            # As in C, a number out of range gives any integer. `freeze` keeps it from being poison.
            wide = dtype if dtype.itemsize == 8 else INDEX
            whole = self._converted("fptoui" if wide.kind == "u" else "fptosi", wide)
            return whole.derived(f"freeze {whole.typed}").astype(dtype)
        elif wider or self.dtype.kind == "b":
            name = "sext" if self.dtype.kind == "i" else "zext"
        else:
            name = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        return self._converted(name, dtype)

    def view(self, dtype: DType) -> "Scalar":
        return self._converted("bitcast", dtype)

    def _converted(self, name: str, dtype: DType) -> "Scalar":
        return self.derived(f"{name} {self.typed} to {type_of(dtype, self.lanes)}", dtype=dtype)

    def __neg__(self) -> "Scalar":
        return self.derived(f"fneg {self.typed}") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> "Scalar":
        if self.dtype.kind in "bu":
            return self
        return self.intrinsic("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __invert__(self) -> "Scalar":
        return self ^ -1

    __add__: ClassVar[_Binary] = _operator("fadd", "add")
    __radd__: ClassVar[_Binary] = __add__
    __sub__: ClassVar[_Binary] = _operator("fsub", "sub")
    __rsub__: ClassVar[_Binary] = _operator("fsub", "sub", swap=True)
    __mul__: ClassVar[_Binary] = _operator("fmul", "mul")
    __rmul__: ClassVar[_Binary] = __mul__
    #: On integers these round towards zero, and the divisor must not be 0 or -1.
    __truediv__: ClassVar[_Binary] = _operator("fdiv", "sdiv", "udiv")
    __rtruediv__: ClassVar[_Binary] = _operator("fdiv", "sdiv", "udiv", swap=True)
    __and__: ClassVar[_Binary] = _operator("", "and")
    __or__: ClassVar[_Binary] = _operator("", "or")
    __xor__: ClassVar[_Binary] = _operator("", "xor")
    __lshift__: ClassVar[_Binary] = _operator("", "shl")
    __rshift__: ClassVar[_Binary] = _operator("", "ashr", "lshr")
    __lt__: ClassVar[_Binary] = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__: ClassVar[_Binary] = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__: ClassVar[_Binary] = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__: ClassVar[_Binary] = _operator("fcmp oge", "icmp sge", "icmp uge")
    __eq__: ClassVar[Any] = _operator("fcmp oeq", "icmp eq", folded=operator.eq)
    __ne__: ClassVar[Any] = _operator("fcmp une", "icmp ne", folded=operator.ne)


def aligned(first: Scalar, *others: Operand) -> list[Scalar]:
    """All with the same lanes. A Python number takes the first one's dtype."""
    values = [first, *[x if isinstance(x, Scalar) else first.like(x) for x in others]]
    lanes = max([x.lanes for x in values])
    return [x.spread(lanes) for x in values]


def where(condition: Scalar, chosen: Operand, otherwise: Operand) -> Scalar:
    model = chosen if isinstance(chosen, Scalar) else otherwise
    assert isinstance(model, Scalar)
    _, a, b = aligned(model, chosen, otherwise)
    if condition.known is not None:
        return a if condition.known else b
    flag, a, b = aligned(condition, a, b)
    return a.chosen(flag, b)


def forked(condition: Scalar, chosen: Operand, otherwise: Scalar) -> Scalar:
    """`where`, for a condition that seldom changes, and is mostly false.

    For a single number it is a branch, so the work after it waits only for the side that it needs.
    """

    if condition.lanes > 1 or condition.known is not None:
        return where(condition, chosen, otherwise)
    b, a = aligned(otherwise, chosen)
    return a.derived(f"select {condition.typed}, {a.typed}, {b.typed}{RARELY}", condition, b)


def lane_numbers(code: Code, lanes: int, dtype: DType = INDEX, step: int = 1) -> Scalar:
    text = ", ".join(f"{type_of(dtype)} {k * step}" for k in range(lanes))
    return Scalar(code, code.literal(f"<{text}>"), dtype, lanes)
