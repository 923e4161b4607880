"""What all distributions share: SciPy's arguments, supports, dtypes, and freezing."""

import functools
import inspect
import math
import operator
import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import DType
from parallel_ad.core.tensor import Tensor, Value, known
from parallel_ad.ir.numbers import is_number
from parallel_ad.ops.densities import Density, nowhere
from parallel_ad.ops.elementwise import mutual_chain
from parallel_ad.ops.joining import as_value

Formula = Callable[..., Value]


def real_inputs(caller: str, given: Sequence[ArrayLike], widen: bool) -> tuple[list[Value], DType]:
    """The inputs in one dtype, and the result's dtype. Python numbers and integers do not count."""
    values = [as_value(x) for x in given]
    if wrong := [x.dtype for x in values if x.dtype.kind not in "biuf"]:
        raise TypeError(f"{caller} needs real numbers, not {wrong[0]}.")
    pairs = zip(values, given, strict=True)
    floats = [x.dtype for x, raw in pairs if x.dtype.kind == "f" and not is_number(raw)]
    dtype = np.result_type(*floats) if floats else np.dtype(float)
    return [x.astype(float if widen else dtype, copy=False) for x in values], dtype


def precision_of(*given: ArrayLike, at_most: DType) -> DType:
    """The float dtype in which NumPy would combine these as arrays, but no wider than `at_most`."""
    dtype = np.result_type(*(as_value(x).dtype for x in given))
    return dtype if dtype.kind == "f" and dtype.itemsize < at_most.itemsize else at_most


def finished(y: Value, dtype: DType) -> Value:
    y = y.astype(dtype, copy=False)
    return y if isinstance(y, Tensor) else y[()]


class Distribution:
    #: Its name in `pad.stats`.
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"parallel_ad.stats:{self.name}",)

    def __call__(self, *args: ArrayLike, **kwargs: ArrayLike) -> "Frozen":
        """The distribution with these parameters, whose methods take only the point."""
        return Frozen(self, args, kwargs)


class Frozen:
    def __init__(self, family: Distribution, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._family, self._args, self._kwargs = family, args, kwargs

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (partial(self._family, *self._args, **self._kwargs),)

    def __getattr__(self, name: str) -> Callable[[ArrayLike], Value]:
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self._family, name)
        return lambda x: method(x, *self._args, **self._kwargs)


class Univariate(Distribution):
    """A subclass's formulas see only points inside the support, shifted and scaled.

    `_log_tail(upper, z, *shapes)` is the log probability of a value above `z` if `upper`, or else
    up to `z`. It must be accurate at both ends, with the right derivative where it is 0. `_logpdf`
    or `_logpmf` returns a logarithm, or a `Density` if it has powers that can vanish.
    """

    _log_tail: Formula
    _defaults: ClassVar[dict[str, int]]
    _support: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    #: What the formulas see in place of a point outside the support.
    _inside: ClassVar[float] = 1.0

    def __init__(self, name: str, *shapes: str) -> None:
        self.name, self._shapes = name, shapes

    @property
    def _signature(self) -> inspect.Signature:
        """A property, since `jit` would observe a stored Signature as it does the user's code."""
        return _signature_of(self._shapes, tuple(self._defaults.items()))

    def __repr__(self) -> str:
        return f"pad.stats.{self.name}{self._signature}"

    def _valid(self, *shapes: Value) -> Value:
        return functools.reduce(operator.and_, [shape > 0 for shape in shapes])

    def _ends(self, *shapes: Value) -> tuple[Value | float, Value | float]:
        return self._support

    def _point_inside(self, *shapes: Value) -> Value | float:
        return self._inside

    def _evaluate(
        self, formula: Formula, x: ArrayLike, args: Any, kwargs: Any, widen: bool = True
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
            # Use the operands' precision, like SciPy, so that a point on a bound stays on it.
            own = precision_of(given[0], *given[1 + len(shapes) :], at_most=x.dtype)
            if own == x.dtype:
                z = self._scaled(as_value(x - loc), *scales)
            else:
                point, start, *units = (y.astype(own) for y in (x, loc, *scales))
                z = self._scaled(as_value(point - start), *units).astype(x.dtype)
            y = formula(z, scales[0] if scales else None, *shapes)
            return finished(np.where(self._valid(*shapes), y, math.nan) if shapes else y, dtype)

    def _scaled(self, offset: Value, scale: Value | None = None) -> Value:
        if scale is None:
            return offset
        z = as_value(offset / scale)
        has_powers = self._shapes and self._support[0] == 0
        if not has_powers or ((x := known(offset)) is not None and x.all()):
            return z
        # A power of z can be infinitely steep at 0, but there z does not depend on the scale.
        return np.where(offset == 0, mutual_chain(offset, 1 / scale), z)

    def _log_tail_anywhere(self, upper: bool, z: Value, _: Value | None, *shapes: Value) -> Value:
        below, above = self._beyond(z, *shapes)
        empty, whole = (above, below) if upper else (below, above)
        whole = whole & ~self._on_edge(z, *shapes)
        z = np.where(empty | whole, self._point_inside(*shapes), z)
        y = self._log_tail(upper, z, *shapes)
        return np.where(empty, -math.inf, np.where(whole, 0.0, y))

    def _on_edge(self, z: Value, *shapes: Value) -> Value | np.bool:
        """Where `z` is on a bound at which the density is still the derivative of `cdf`."""
        return np.False_

    def _tail(self, upper: bool, *values: Value) -> Value:
        logarithm = self._log_tail_anywhere(upper, *values)
        if nowhere(empty := logarithm == -math.inf):
            return np.exp(logarithm)
        # log(0) has no finite derivative, so there use one minus the other tail.
        complement = 0.0 - np.expm1(self._log_tail_anywhere(not upper, *values))
        return np.where(empty, complement, np.exp(logarithm))

    def _beyond(self, z: Value, *shapes: Value) -> tuple[Value, Value]:
        """Where the distribution function is exactly 0, and where it is 1."""
        low, high = self._ends(*shapes)
        return z <= low, z >= high

    def logcdf(self, x: ArrayLike, *args: ArrayLike, **kwargs: ArrayLike) -> Value:
        """The logarithm of the probability of a value up to `x`."""
        return self._evaluate(partial(self._log_tail_anywhere, False), x, args, kwargs)

    def logsf(self, x: ArrayLike, *args: ArrayLike, **kwargs: ArrayLike) -> Value:
        """The logarithm of the probability of a value above `x`."""
        return self._evaluate(partial(self._log_tail_anywhere, True), x, args, kwargs)

    def cdf(self, x: ArrayLike, *args: ArrayLike, **kwargs: ArrayLike) -> Value:
        return self._evaluate(partial(self._tail, False), x, args, kwargs)

    def sf(self, x: ArrayLike, *args: ArrayLike, **kwargs: ArrayLike) -> Value:
        return self._evaluate(partial(self._tail, True), x, args, kwargs)


def _density(formula: Value | Density, shift: Value | float, logarithm: bool) -> Value:
    """The density, or its logarithm, from the result of `_logpdf`, divided by `exp(shift)`."""
    if not isinstance(formula, Density):
        return formula - shift if logarithm else np.exp(formula - shift)
    density = Density(formula.rest - shift, *formula.factors)
    return density.logarithm() if logarithm else density.value()


class Continuous(Univariate):
    _logpdf: Callable[..., Value | Density]
    _defaults: ClassVar[dict[str, int]] = {"loc": 0, "scale": 1}
    #: Whether the density is 0 at the lower end, where its formula is not defined.
    _open: ClassVar[bool] = False

    def _on_edge(self, z: Value, *shapes: Value) -> Value | np.bool:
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
        y = _density(y, np.log(scale), logarithm)
        return np.where(outside, -math.inf if logarithm else 0.0, y)

    def logpdf(self, x: ArrayLike, *args: ArrayLike, **kwargs: ArrayLike) -> Value:
        """The log density. After `x` come the shape parameters, `loc=0` and `scale=1`."""
        # Shape parameters bring terms that cancel, so with them compute in double precision.
        return self._evaluate(partial(self._at, True), x, args, kwargs, bool(self._shapes))

    def pdf(self, x: ArrayLike, *args: ArrayLike, **kwargs: ArrayLike) -> Value:
        return self._evaluate(partial(self._at, False), x, args, kwargs, bool(self._shapes))


class Discrete(Univariate):
    _logpmf: Callable[..., Value | Density]
    _defaults: ClassVar[dict[str, int]] = {"loc": 0}
    _support, _inside = (0.0, math.inf), 0.0

    def _beyond(self, z: Value, *shapes: Value) -> tuple[Value, Value]:
        low, high = self._ends(*shapes)
        return z < low, z >= high

    def _log_tail_anywhere(self, upper: bool, z: Value, _: Value | None, *shapes: Value) -> Value:
        return super()._log_tail_anywhere(upper, np.floor(z), None, *shapes)

    def _at(self, logarithm: bool, z: Value, _: None, *shapes: Value) -> Value:
        (low, high), k = self._ends(*shapes), np.floor(z)
        outside = (k < low) | (k > high) | (k < z) | (k == math.inf)
        y = self._logpmf(np.where(outside, self._inside, k), *shapes)
        return np.where(outside, -math.inf if logarithm else 0.0, _density(y, 0.0, logarithm))

    def logpmf(self, k: ArrayLike, *args: ArrayLike, **kwargs: ArrayLike) -> Value:
        """The log probability. After `k` come the shape parameters and `loc=0`."""
        return self._evaluate(partial(self._at, True), k, args, kwargs)

    def pmf(self, k: ArrayLike, *args: ArrayLike, **kwargs: ArrayLike) -> Value:
        return self._evaluate(partial(self._at, False), k, args, kwargs)


@functools.cache
def _signature_of(shapes: Sequence[str], defaults: Sequence[tuple[str, int]]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    required = [inspect.Parameter(name, kind) for name in shapes]
    optional = [inspect.Parameter(name, kind, default=value) for name, value in defaults]
    return inspect.Signature(required + optional)
