"""What a function's Python does with its float arguments, written down to be done again.

Python and NumPy themselves evaluate the formulas at each replay, so the bits are the function's.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.core.error_state import error_state
from parallel_ad.core.tensor import Tensor
from parallel_ad.runtime.signals import raise_if_signalled
from parallel_ad.stand_ins.arrays import TracedFloat
from parallel_ad.stand_ins.work_arrays import WorkArray

_NUMBERS = (bool, int, float, complex, np.number, np.bool)


class Abandoned(Exception):
    """The function uses a float in a way that no formula describes."""


class Formula(NamedTuple):
    """`values[place] = function(*operands(values))`."""

    function: Callable[..., Any]
    operands: Callable[[list[Any]], Sequence[Any]]
    place: int
    #: The type that it must have, and anything else that must hold of it.
    kind: type
    fits: Callable[[Any], object] | None


class Derivation(NamedTuple):
    """From a call's arguments to the values that a Program takes after them."""

    #: The constants, with None at the place of each formula.
    constants: Sequence[Any]
    formulas: Sequence[Formula]
    #: After those come the values at these places, as arrays of these dtypes.
    casts: tuple[tuple[int, DType], ...]

    def evaluate(self, values: list[Any]) -> bool:
        """Append all but the casts. False if the function would go another way, or raise."""
        values += self.constants
        try:
            for function, operands, place, kind, fits in self.formulas:
                values[place] = y = function(*operands(values))
                if type(y) is not kind or (fits and not fits(y)):
                    return False
        except Exception as error:
            raise_if_signalled(error)
            return False
        return True

    def extended(self, arguments: Sequence[Any]) -> list[Any] | None:
        """native/python/shortcut.c does the same."""
        if not self.evaluate(values := list(arguments)):
            return None
        try:
            return values + [np.asarray(values[place], dtype) for place, dtype in self.casts]
        except (ArithmeticError, Warning):
            return None


class Formulas:
    """The formulas of one rehearsal. Values are numbered, from the call's arguments on."""

    def __init__(self, arguments: Sequence[Any], may_be_summed: bool) -> None:
        self.values = list(arguments)
        self._arguments, self._may_be_summed = len(arguments), may_be_summed
        self._formulas: list[Formula] = []
        self._error_state = error_state.get()
        #: Why the rehearsal failed. It is kept because the function may catch Abandoned.
        self.obstacle: str | None = None
        #: How many stand-ins are alive.
        self.alive = 0

    def abandon(self, why: str) -> NoReturn:
        self.obstacle = self.obstacle or why
        raise Abandoned(why)

    def place_of(self, x: Any) -> int:
        if type(x) is FloatStandIn:
            return x._place
        x = x._data if type(x) is WorkArray else x
        if type(x) is np.ndarray and x.dtype.kind in "biufc":
            (x := x.copy("K")).flags.writeable = False
        elif not (x is None or issubclass(type(x), _NUMBERS)):
            self.abandon(f"combines a float that varies with a {type(x).__name__}")
        self.values.append(x)
        return len(self.values) - 1

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        return self.at(function, list(map(self.place_of, operands)))

    def at(self, function: Callable[..., Any], places: Sequence[int]) -> Any:
        """A stand-in for a result of floats. Any other result becomes a condition of the replay."""
        pick: Any = operator.itemgetter(*places)
        if len(places) == 1:
            pick = operator.itemgetter(slice(places[0], places[0] + 1))
        operands = pick(self.values)
        y, fits = function(*operands), None
        is_array = type(y) is np.ndarray
        if error_state.get() is not self._error_state and hasattr(y, "dtype"):
            self.abandon("computes with a float that varies under `np.errstate`")
        if is_float := isinstance(y, float | complex | np.inexact) or (
            is_array and y.dtype.kind in "fc" and y.base is None
        ):
            if is_array:
                y.flags.writeable, fits = False, partial(_has_layout, y.shape, y.dtype)
        elif isinstance(y, int | np.integer | np.bool | np.dtype) or (type(y) is tuple and not y):
            fits = partial(operator.eq, y)
        else:
            self.abandon(f"makes a {type(y).__name__} of a float that varies")
        # Python's `sum` may correct the rounding of floats, which it cannot do for stand-ins.
        if self._may_be_summed and function is _added_to and type(y) is float:
            self.abandon("may take the `sum` of floats that vary")
        self._formulas.append(Formula(function, pick, len(self.values), type(y), fits))
        self.values.append(y)
        return FloatStandIn(self, len(self.values) - 1) if is_float else y

    def require_same(self, place: int, other: int) -> None:
        self.at(_same, (place, other))

    def pin(self, place: int) -> None:
        """Replay only the calls in which this value is the same."""
        self.require_same(place, self.place_of(self.values[place]))

    def derivation(self, casts: Sequence[tuple[int, DType]]) -> Derivation:
        constants = self.values[self._arguments :]
        for formula in self._formulas:
            constants[formula.place - self._arguments] = None
        return Derivation(constants, self._formulas, tuple(casts))


def _has_layout(shape: tuple[int, ...], dtype: DType, array: Any) -> bool:
    return bool(array.shape == shape and array.dtype == dtype)


def _same(a: Any, b: Any) -> bool:
    """Unlike the value, the text tells -0.0 from 0.0."""
    return bool(a == b) and ((isinstance(a, float) and a != 0) or repr(a) == repr(b))


def _added_to(x: Any, other: Any) -> Any:
    return other + x


class FloatStandIn(TracedFloat):
    """It is no subclass of float, since code in C would then read it without notice."""

    __slots__ = ("_formulas", "_place")

    def __init__(self, formulas: Formulas, place: int) -> None:
        self._formulas, self._place = formulas, place
        formulas.alive += 1

    def __del__(self) -> None:
        self._formulas.alive -= 1

    @property
    def _value(self) -> Any:
        return self._formulas.values[self._place]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._value)

    def _outline(self) -> Any:
        return self._value

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._value, name)
        if name not in ("dtype", "shape", "ndim", "size"):
            self._formulas.abandon(f"takes `.{name}` of a float that varies")
        return value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(issubclass(type(x), Tensor) for x in inputs):
            return NotImplemented
        # This is also how `array ** x` arrives, which rounds otherwise than the ufunc.
        is_unsure = ufunc is np.power and isinstance(inputs[0], np.ndarray | np.generic)
        if options or method != "__call__" or is_unsure:
            self._formulas.abandon(f"gives a float that varies to `np.{ufunc.__name__}`")
        return self._formulas.apply(ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if any(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        if options:
            self._formulas.abandon(f"gives a float that varies to `np.{function.__name__}`")
        return self._formulas.apply(function, *args)


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *options: self._formulas.apply(function, self, *options)


def _binary(function: Callable[..., Any], is_in_place: bool = False) -> Callable[..., Any]:
    def method(self: FloatStandIn, other: Any) -> Any:
        if is_in_place and type(self._value) is np.ndarray:
            self._formulas.abandon("changes an array that it made of a float that varies")
        if issubclass(type(other), Tensor):
            return NotImplemented
        return self._formulas.apply(function, self, other)

    return method


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return _added_to if function is operator.add else lambda x, other: function(other, x)


def _refusal(how: str) -> Callable[..., NoReturn]:
    return lambda self, *_, **__: self._formulas.abandon(f"turns a float that varies into {how}")


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]:
    setattr(FloatStandIn, f"__{_name}__", _binary(_function := getattr(operator, _name)))
    setattr(FloatStandIn, f"__i{_name}__", _binary(_function, is_in_place=True))
    setattr(FloatStandIn, f"__r{_name}__", _binary(_reflected(_function)))
for _name in ["lt", "le", "gt", "ge", "eq", "ne"]:
    setattr(FloatStandIn, f"__{_name}__", _binary(getattr(operator, _name)))
for _name in ["neg", "pos", "abs", "trunc", "floor", "ceil"]:
    setattr(FloatStandIn, f"__{_name}__", _unary(operator.methodcaller(f"__{_name}__")))
for _function in bool, int, round:
    setattr(FloatStandIn, f"__{_function.__name__}__", _unary(_function))
for _names, _how in {
    "float complex": "a plain number",
    "array": "an array",
    "repr str format": "text",
    "hash reduce_ex": "a key or a copy",
}.items():
    for _name in _names.split():
        setattr(FloatStandIn, f"__{_name}__", _refusal(_how))
