"""What all distributions share: SciPy's arguments, supports, dtypes, and freezing."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.core.tensor import Tensor, Value, known
from parallel_ad.ir.numbers import is_number
from parallel_ad.ops.densities import Density, nowhere
from parallel_ad.ops.elementwise import mutual_chain
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.special_ufuncs import registered_special as special


def real_inputs(caller: str, given: Sequence[Any], widen: bool) -> tuple[list[Value], DType]:
    """The inputs in one dtype, and that of the result, which numbers and integers do not widen."""
    values = [as_value(x) for x in given]
    if wrong := [x.dtype for x in values if x.dtype.kind not in "biuf"]:
        raise TypeError(f"{caller} needs real numbers, not {wrong[0]}.")
    pairs = zip(values, given, strict=True)
    floats = [x.dtype for x, raw in pairs if x.dtype.kind == "f" and not is_number(raw)]
    dtype = np.result_type(*floats or [float])
    return [x.astype(float if widen else dtype, copy=False) for x in values], dtype


def precision_of(*given: Any, at_most: DType) -> DType:
    """The dtype in which NumPy combines these, once each is an array."""
    dtype = np.result_type(*(as_value(x).dtype for x in given))
    return dtype if dtype.kind == "f" and dtype.itemsize < at_most.itemsize else at_most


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

    Of `_logcdf` and `_logsf`, each must be accurate at both ends, and keep its slope where it is 0.
    The formula of a density gives its logarithm, or a `Density` if it has powers that can vanish.
    """

    _logcdf: Callable[..., Value]
    _logsf: Callable[..., Value]
    _defaults: ClassVar[dict[str, int]]
    _support: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    #: What the formulas see in place of a point outside the support.
    _inside: ClassVar[float] = 1.0

    def __init__(self, name: str, *shapes: str) -> None:
        self.name, self._shapes = name, shapes

    @property
    def _signature(self) -> inspect.Signature:
        """Not an attribute, or `jit` would watch its code as if that were the user's."""
        return _signature_of(self._shapes, tuple(self._defaults.items()))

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
        given = [x, *bound.args]
        (x, *values), dtype = real_inputs(self.name, given, widen)
        shapes, (loc, *scales) = values[: len(self._shapes)], values[len(self._shapes) :]
        with np.errstate(all="ignore"):
            scales = [np.where(scale > 0, scale, math.nan) for scale in scales]
            # In its operands' own precision, as SciPy's. Widened, a point on a bound would miss it.
            own = precision_of(given[0], *given[1 + len(shapes) :], at_most=x.dtype)
            if own == x.dtype:
                z = self._scaled(as_value(x - loc), *scales)
            else:
                point, start, *units = (y.astype(own) for y in (x, loc, *scales))
                z = self._scaled(as_value(point - start), *units).astype(x.dtype)
            y = formula(z, *scales, *shapes)
            return finished(np.where(self._valid(*shapes), y, math.nan) if shapes else y, dtype)

    def _scaled(self, offset: Value, scale: Value | None = None) -> Value:
        if scale is None:
            return offset
        z = as_value(offset / scale)
        if (
            not self._shapes
            or self._support[0] != 0
            or ((x := known(offset)) is not None and x.all())
        ):
            return z
        # A power of z can be infinitely steep at 0, which no scale moves.
        return np.where(offset == 0, mutual_chain(offset, 1 / scale), z)

    def _log_tail(self, upper: bool, z: Value, *shapes: Value) -> Value:
        below, above = self._beyond(z, *shapes)
        empty, whole = (above, below) if upper else (below, above)
        whole = whole & ~self._on_edge(z, *shapes)
        z = np.where(empty | whole, self._point_inside(*shapes), z)
        y = (self._logsf if upper else self._logcdf)(z, *shapes)
        return np.where(empty, -math.inf, np.where(whole, 0.0, y))

    def _on_edge(self, z: Value, *shapes: Value) -> Value:
        """Where `z` is on a bound at which the tails have the slope of the density."""
        return np.False_

    def _tail(self, upper: bool, *values: Value) -> Value:
        logarithm = self._tail_formula(upper)(*values)
        if nowhere(empty := logarithm == -math.inf):
            return np.exp(logarithm)
        # The logarithm of 0 has lost its slope, but the other tail has it.
        return np.where(
            empty, 0.0 - np.expm1(self._tail_formula(not upper)(*values)), np.exp(logarithm)
        )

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
        return self._evaluate(functools.partial(self._tail, False), x, args, kwargs, widen=True)

    def sf(self, x: Value, *args: Value, **kwargs: Value) -> Value:
        return self._evaluate(functools.partial(self._tail, True), x, args, kwargs, widen=True)


def _density(formula: Value | Density, shift: Value, logarithm: bool) -> Value:
    """What a density's formula gave, divided by `exp(shift)`."""
    if not isinstance(formula, Density):
        return formula - shift if logarithm else np.exp(formula - shift)
    density = Density(formula.rest - shift, *formula.factors)
    return density.logarithm(special()) if logarithm else density.value(special())


class Continuous(Univariate):
    _logpdf: Callable[..., Value]
    _defaults: ClassVar[dict[str, int]] = {"loc": 0, "scale": 1}
    #: Whether the density is 0 at the lower end, where its formula is not defined.
    _open: ClassVar[bool] = False

    def _tail_formula(self, upper: bool) -> Callable[..., Value]:
        return lambda z, _, *shapes: self._log_tail(upper, z, *shapes)

    def _on_edge(self, z: Value, *shapes: Value) -> Value:
        low, high = self._ends(*shapes)
        if self._open or (type(low) is float and low == -math.inf):
            return np.False_
        return ((z == low) | (z == high)) & np.isfinite(z)

    def _at(self, logarithm: bool, z: Value, scale: Value, *shapes: Value) -> Value:
        low, high = self._ends(*shapes)
        if type(low) is float and low == -math.inf:
            return _density(self._logpdf(z, *shapes), np.log(scale), logarithm)
        outside = (z <= low if self._open else z < low) | (z > high) | (z == math.inf)
        y = self._logpdf(np.where(outside, self._point_inside(*shapes), z), *shapes)
        return np.where(
            outside, -math.inf if logarithm else 0.0, _density(y, np.log(scale), logarithm)
        )

    def logpdf(self, x: Value, *args: Value, **kwargs: Value) -> Value:
        """The log density. After `x` come the shape parameters, `loc=0` and `scale=1`."""
        # Shape parameters bring terms that cancel, which single precision cannot afford.
        return self._evaluate(
            functools.partial(self._at, True), x, args, kwargs, widen=bool(self._shapes)
        )

    def pdf(self, x: Value, *args: Value, **kwargs: Value) -> Value:
        return self._evaluate(
            functools.partial(self._at, False), x, args, kwargs, widen=bool(self._shapes)
        )


class Discrete(Univariate):
    _logpmf: Callable[..., Value]
    _defaults: ClassVar[dict[str, int]] = {"loc": 0}
    _support, _inside = (0.0, math.inf), 0.0

    def _beyond(self, z: Value, *shapes: Value) -> tuple[Value, Value]:
        low, high = self._ends(*shapes)
        return z < low, z >= high

    def _tail_formula(self, upper: bool) -> Callable[..., Value]:
        return lambda z, *shapes: self._log_tail(upper, np.floor(z), *shapes)

    def _at(self, logarithm: bool, z: Value, *shapes: Value) -> Value:
        (low, high), k = self._ends(*shapes), np.floor(z)
        outside = (k < low) | (k > high) | (k < z) | (k == math.inf)
        y = self._logpmf(np.where(outside, self._inside, k), *shapes)
        return np.where(outside, -math.inf if logarithm else 0.0, _density(y, 0.0, logarithm))

    def logpmf(self, k: Value, *args: Value, **kwargs: Value) -> Value:
        """The log probability. After `k` come the shape parameters and `loc=0`."""
        return self._evaluate(functools.partial(self._at, True), k, args, kwargs, widen=True)

    def pmf(self, k: Value, *args: Value, **kwargs: Value) -> Value:
        return self._evaluate(functools.partial(self._at, False), k, args, kwargs, widen=True)


@functools.cache
def _signature_of(shapes: Sequence[str], defaults: Sequence[tuple[str, int]]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    required = [inspect.Parameter(name, kind) for name in shapes]
    return inspect.Signature(
        required + [inspect.Parameter(x, kind, default=y) for x, y in defaults]
    )
