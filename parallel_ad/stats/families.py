"""What all distributions share: SciPy's arguments, supports, dtypes, and freezing."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from parallel_ad.arrays import DType, Value
from parallel_ad.graph.tensor import Tensor
from parallel_ad.ir.numbers import is_number
from parallel_ad.ops.joining import as_value


def real_inputs(caller: str, given: Sequence[Any], widen: bool) -> tuple[list[Value], DType]:
    """The inputs in one dtype, and that of the result, which numbers and integers do not widen."""
    values = [as_value(x) for x in given]
    if wrong := [x.dtype for x in values if x.dtype.kind not in "biuf"]:
        raise TypeError(f"{caller} needs real numbers, not {wrong[0]}.")
    pairs = zip(values, given, strict=True)
    floats = [x.dtype for x, raw in pairs if x.dtype.kind == "f" and not is_number(raw)]
    dtype = np.result_type(*floats or [float])
    return [x.astype(float if widen else dtype, copy=False) for x in values], dtype


def finished(y: Value, dtype: DType) -> Value:
    y = y.astype(dtype, copy=False)
    return y if isinstance(y, Tensor) else y[()]


class Distribution:
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The distribution with these parameters, whose methods take only the point."""
        return Frozen(self, args, kwargs)


class Frozen:
    def __init__(self, family: Distribution, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._family, self._args, self._kwargs = family, args, kwargs

    def __getattr__(self, name: str) -> Callable[[Value], Value]:
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self._family, name)
        return lambda x: method(x, *self._args, **self._kwargs)


class Univariate(Distribution):
    """A subclass's formulas see only points inside the support, shifted and scaled.

    Of `_logcdf` and `_logsf`, each must be accurate at both ends.
    """

    _logcdf: Callable[..., Value]
    _logsf: Callable[..., Value]
    _defaults: ClassVar[dict[str, int]]
    _support: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    #: What the formulas see in place of a point outside the support.
    _inside: ClassVar[float] = 1.0

    def __init__(self, name: str, *shapes: str) -> None:
        self.name, self._shapes = name, shapes
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        defaults = dict.fromkeys(shapes, empty) | self._defaults
        self._signature = inspect.Signature(
            [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
        )

    def __repr__(self) -> str:
        return f"pad.stats.{self.name}{self._signature}"

    def _valid(self, *shapes: Value) -> Value:
        return functools.reduce(operator.and_, [shape > 0 for shape in shapes])

    def _ends(self, *shapes: Value) -> tuple[Value, Value]:
        return self._support

    def _point_inside(self, *shapes: Value) -> Value:
        return self._inside

    def _evaluate(
        self, formula: Callable[..., Value], x: Value, args: Any, kwargs: Any, widen: bool
    ) -> Value:
        """`formula(z, scale, *shapes)`, and NaN where a parameter is out of its range."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self!r}: {error}") from None
        bound.apply_defaults()
        (x, *values), dtype = real_inputs(self.name, [x, *bound.args], widen)
        shapes, (loc, *scales) = values[: len(self._shapes)], values[len(self._shapes) :]
        with np.errstate(all="ignore"):
            scales = [np.where(scale > 0, scale, math.nan) for scale in scales]
            y = formula(as_value((x - loc) / scales[0] if scales else x - loc), *scales, *shapes)
            return finished(np.where(self._valid(*shapes), y, math.nan) if shapes else y, dtype)

    def _log_tail(self, upper: bool, z: Value, *shapes: Value) -> Value:
        below, above = self._beyond(z, *shapes)
        z = np.where(below | above, self._point_inside(*shapes), z)
        empty, whole = (above, below) if upper else (below, above)
        y = (self._logsf if upper else self._logcdf)(z, *shapes)
        return np.where(empty, -math.inf, np.where(whole, 0.0, y))

    def _beyond(self, z: Value, *shapes: Value) -> tuple[Value, Value]:
        """Where the distribution function is exactly 0, and where it is 1."""
        low, high = self._ends(*shapes)
        return z <= low, z >= high

    def _tail_formula(self, upper: bool) -> Callable[..., Value]:
        raise NotImplementedError

    def logcdf(self, x: Value, *args: Value, **kwargs: Value) -> Value:
        """The logarithm of the probability of a value up to `x`."""
        return self._evaluate(self._tail_formula(False), x, args, kwargs, widen=True)

    def logsf(self, x: Value, *args: Value, **kwargs: Value) -> Value:
        """The logarithm of the probability of a value above `x`."""
        return self._evaluate(self._tail_formula(True), x, args, kwargs, widen=True)

    def cdf(self, x: Value, *args: Value, **kwargs: Value) -> Value:
        return self._evaluate(_exp_of(self._tail_formula(False)), x, args, kwargs, widen=True)

    def sf(self, x: Value, *args: Value, **kwargs: Value) -> Value:
        return self._evaluate(_exp_of(self._tail_formula(True)), x, args, kwargs, widen=True)


def _exp_of(formula: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *values: np.exp(formula(*values))


class Continuous(Univariate):
    _logpdf: Callable[..., Value]
    _defaults: ClassVar[dict[str, int]] = {"loc": 0, "scale": 1}
    #: Whether the density is 0 at the lower end, where its formula is not defined.
    _open: ClassVar[bool] = False

    def _tail_formula(self, upper: bool) -> Callable[..., Value]:
        return lambda z, _, *shapes: self._log_tail(upper, z, *shapes)

    def _log_density(self, z: Value, scale: Value, *shapes: Value) -> Value:
        low, high = self._ends(*shapes)
        if type(low) is float and low == -math.inf:
            return self._logpdf(z, *shapes) - np.log(scale)
        outside = (z <= low if self._open else z < low) | (z > high) | (z == math.inf)
        y = self._logpdf(np.where(outside, self._point_inside(*shapes), z), *shapes)
        return np.where(outside, -math.inf, y - np.log(scale))

    def logpdf(self, x: Value, *args: Value, **kwargs: Value) -> Value:
        """The log density. After `x` come the shape parameters, `loc=0` and `scale=1`."""
        # Shape parameters bring terms that cancel, which single precision cannot afford.
        return self._evaluate(self._log_density, x, args, kwargs, widen=bool(self._shapes))

    def pdf(self, x: Value, *args: Value, **kwargs: Value) -> Value:
        return np.exp(self.logpdf(x, *args, **kwargs))


class Discrete(Univariate):
    _logpmf: Callable[..., Value]
    _defaults: ClassVar[dict[str, int]] = {"loc": 0}
    _support, _inside = (0.0, math.inf), 0.0

    def _beyond(self, z: Value, *shapes: Value) -> tuple[Value, Value]:
        low, high = self._ends(*shapes)
        return z < low, z >= high

    def _tail_formula(self, upper: bool) -> Callable[..., Value]:
        return lambda z, *shapes: self._log_tail(upper, np.floor(z), *shapes)

    def _log_mass(self, z: Value, *shapes: Value) -> Value:
        (low, high), k = self._ends(*shapes), np.floor(z)
        outside = (k < low) | (k > high) | (k < z) | (k == math.inf)
        y = self._logpmf(np.where(outside, self._inside, k), *shapes)
        return np.where(outside, -math.inf, y)

    def logpmf(self, k: Value, *args: Value, **kwargs: Value) -> Value:
        """The log probability. After `k` come the shape parameters and `loc=0`."""
        return self._evaluate(self._log_mass, k, args, kwargs, widen=True)

    def pmf(self, k: Value, *args: Value, **kwargs: Value) -> Value:
        return np.exp(self.logpmf(k, *args, **kwargs))
