"""Stand-ins for Python's numbers, which unlike arrays take on the dtype of what they meet."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from parallel_ad.arrays import Array, DType, Value
from parallel_ad.graph.dispatch import IMPLEMENTATIONS
from parallel_ad.graph.operation import PYTHON_SCALARS, Operation
from parallel_ad.graph.tensor import Tensor, wrap
from parallel_ad.ir.integers import ANY, Bounds, checked_literal, exact, fitting

#: A function of Python's numbers.
Arithmetic: TypeAlias = Callable[..., Value]
#: Where a Number stands among the Formulas.
Formula: TypeAlias = tuple["Formulas", int]
_PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}


class Formulas:
    """How each Number follows from a call's arguments, and which the function looked at.

    A trace serves only the calls in which those come out the same.
    """

    def __init__(self) -> None:
        # A function, and the places of its operands. With None for those, it takes the arguments.
        self._program: list[tuple[Arithmetic, Sequence[int] | None]] = []
        self._assumed: dict[int, str] = {}

    def argument(self, position: int) -> int:
        return self.add(operator.itemgetter(position), None)

    def add(self, function: Arithmetic, operands: Sequence[int] | None) -> int:
        self._program.append((function, operands))
        return len(self._program) - 1

    def assume(self, place: int, value: object) -> None:
        self._assumed[place] = repr(value)

    def assume_same(self, position: int, argument: object) -> None:
        """The caller keeps `argument` alive, so that no other takes its id."""
        self.assume(self.add(id, [self.argument(position)]), id(argument))

    @property
    def matter(self) -> bool:
        return bool(self._assumed)

    def hold_for(self, arguments: Sequence[object]) -> bool:
        values: list[object] = []
        for place, assumed in self._assumed.items():
            for function, operands in self._program[len(values) : place + 1]:
                given = [arguments] if operands is None else [values[k] for k in operands]
                try:
                    values.append(function(*given))
                except (ArithmeticError, ValueError):
                    return False
            if repr(values[place]) != assumed:
                return False
        return True


def is_number(value: Value) -> bool:
    return type(value) in PYTHON_SCALARS or type(value) is Number


def number(tensor: Tensor, formula: Formula | None = None, bounds: Bounds = ANY) -> "Number":
    made = object.__new__(Number)
    made._data, made._node, made._slot = tensor._data, None, tensor._slot
    made.formula, made.bounds = formula, bounds
    return made


def bounds_of(x: Value) -> Bounds:
    return x.bounds if type(x) is Number else checked_literal(x) if type(x) is int else ANY


def _operator(name: str, ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Value]:
    python = getattr(operator, name)
    keeps_bools = ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)

    def method(*given: Value) -> Value:
        operands = (given[1], given[0], *given[2:]) if reflected else given
        if len(operands) == 3:  # `pow` with a modulus, which NumPy does not have.
            return pow(*[x._value() if type(x) is Number else x for x in operands])
        if not all(map(is_number, operands)):
            return IMPLEMENTATIONS[ufunc](*operands)
        formula = _formula(python, operands)
        widened = operands if keeps_bools else list(map(_bool_as_int, operands))
        if ufunc is np.divide or _gives_bools(ufunc) or not all(map(_is_int, widened)):
            return number(IMPLEMENTATIONS[ufunc](*widened), formula)
        bounds = list(map(bounds_of, widened))
        if ufunc is np.power and _is_negative(widened[1], bounds[1]):
            return number(IMPLEMENTATIONS[ufunc](widened[0] * 1.0, widened[1]), formula)
        result, within = exact(ufunc, list(map(_as_array, widened)), bounds)
        return number(result, formula, within)

    return method


def _is_negative(exponent: Value, bounds: Bounds) -> bool:
    """Whether a power of ints is a float. Where the sign can be looked at, it decides."""
    if bounds.low >= 0:
        return False
    return bool(exponent < 0) if getattr(exponent, "formula", None) else bounds.high <= 0


def _is_int(x: Value) -> bool:
    return type(x) is int or (type(x) is Number and x.dtype.kind == "i")


def _as_array(x: Value) -> Value:
    return wrap(x._data, None, x._slot) if type(x) is Number else x


def _bool_as_int(x: Value) -> Value:
    if type(x) is Number:
        return number(x.astype(np.int64), bounds=Bounds(0, 1)) if x.dtype.kind == "b" else x
    return int(x) if type(x) is bool else x


def _formula(function: Arithmetic, operands: Sequence[Value]) -> Formula | None:
    found = {id(x): x.formula for x in operands if type(x) is Number}
    known = {key: formula for key, formula in found.items() if formula is not None}
    if len(known) < len(found):
        return None
    formulas = next(iter(known.values()))[0]

    def place(x: Value) -> int:
        return known[id(x)][1] if id(x) in known else formulas.add(lambda: x, ())

    return formulas, formulas.add(function, [place(x) for x in operands])


def _looked_at(function: Arithmetic) -> Arithmetic:
    def method(self: "Number", *options: object) -> Value:
        if self.formula is None:
            return function(super(Number, self)._read("Using a Python number").item(), *options)
        formulas, place = self.formula
        value = function(self._data.item(), *options)
        formulas.assume(formulas.add(lambda x: function(x, *options), [place]), value)
        return value

    return method


class Number(Tensor):
    """A traced Python number. One with a `formula` can be branched on; a loop's counter cannot."""

    __slots__ = ("bounds", "formula")
    formula: Formula | None
    #: For an int, what is known of its value at every replay.
    bounds: Bounds

    def astype(self, dtype: Value, *args: Value, **options: Value) -> Value:
        x = fitting(_as_array(self), self.bounds, np.dtype(dtype)) if _is_int(self) else self
        return Tensor.astype(x, dtype, *args, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, float)` and `np.isscalar(x)` hold."""
        return _PYTHON_TYPES[self.dtype.kind]

    def _read(self, how: str) -> Array:
        return super()._read(how) if self.formula is None else np.asarray(self._value())

    def __format__(self, specification: str) -> str:
        if self.formula is None:
            return super().__format__(specification)
        return format(self._value(), specification)

    def __str__(self) -> str:
        return format(self)

    _value = _looked_at(lambda x: x)
    __bool__, __int__, __hash__ = _looked_at(bool), _looked_at(int), _looked_at(hash)
    __round__, __trunc__ = _looked_at(round), _looked_at(math.trunc)
    __floor__, __ceil__ = _looked_at(math.floor), _looked_at(math.ceil)
    is_integer = _looked_at(lambda x: x == int(x) if math.isfinite(x) else False)


for _name, _ufunc in {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}.items():
    setattr(Number, f"__{_name}__", _operator(f"__{_name}__", _ufunc))
    setattr(Number, f"__i{_name}__", _operator(f"__{_name}__", _ufunc))
    setattr(Number, f"__r{_name}__", _operator(f"__{_name}__", _ufunc, reflected=True))
for _name, _plain in {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
}.items():
    setattr(Number, f"__{_name}__", _operator(f"__{_name}__", _plain))


def settled(operands: list[Value], operation: Operation) -> list[Value]:
    """Give Numbers the dtype that NumPy would give Python's, so that float32 stays float32."""
    kinds = [
        x._data.item() if type(x) is Number else getattr(x, "dtype", x)
        for x in operands
        if x is not None
    ]
    if all(type(kind) in PYTHON_SCALARS for kind in kinds):
        return operands
    ufunc = getattr(operation, "ufunc", None)
    dtypes = loop_dtypes(ufunc, kinds) or [np.result_type(*kinds)] * len(operands)

    def cast(x: Value, dtype: DType) -> Value:
        # A truth value widens nothing, and NumPy compares integers with any Python int.
        compared = dtype.kind in "iu" and _gives_bools(ufunc)
        stays = type(x) is not Number or x.dtype.kind == "b" or (compared and _is_int(x))
        return x if stays else x.astype(dtype, copy=False)

    return list(map(cast, operands, dtypes))


def loop_dtypes(ufunc: object, kinds: Sequence[Value]) -> Sequence[DType]:
    if not isinstance(ufunc, np.ufunc) or ufunc.nin != len(kinds):
        return ()
    weak = [type(x) if type(x) in (int, float, complex) else np.result_type(x) for x in kinds]
    try:
        return ufunc.resolve_dtypes((*weak, *[None] * ufunc.nout))
    except TypeError:  # The Operation raises it again, and names itself.
        return ()


def _gives_bools(ufunc: object) -> bool:
    return isinstance(ufunc, np.ufunc) and all(x.endswith("?") or "O" in x for x in ufunc.types)
