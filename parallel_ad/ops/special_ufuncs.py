"""The rules of SciPy's special ufuncs. They are registered on first use, to put off the import."""

import functools
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import LATE_REGISTRATIONS, implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value, known
from parallel_ad.ops.batching import Broadcasting
from parallel_ad.ops.densities import Density, Factor
from parallel_ad.ops.elementwise import SavesBoth, chain, chain_divide
from parallel_ad.ops.piecewise import CapAbove, CapBelow, PiecewiseConstant
from parallel_ad.ops.scipy_special import sp
from parallel_ad.ops.special_slopes import (
    ERF_SCALE,
    betaln_slope,
    dawsn_slope,
    erfcx_slope,
    scaled_bessel_slope,
    wofz_slope,
)
from parallel_ad.ops.tail_integrals import betainc_slope, gammainc_slope, stdtr_slope

# The derivative in one input, from the inputs and the output. None if it has no closed form.
Slope = Callable[..., Value] | None

_ROOT_TAU = math.sqrt(math.tau)
_ASYMPTOTIC_FROM = 20
_MOST_SHIFTS = 10_000


class Special(SavesBoth):
    slopes: ClassVar[tuple[Slope, ...]]
    cost = 30.0

    def backward(self, grad: Value, *saved: Value) -> Gradients:
        return tuple(partial(self.in_argument, k, grad, *saved) for k in range(len(self.slopes)))

    def in_argument(self, position: int, grad: Value, *saved: Value) -> Value:
        if (slope := self.slopes[position]) is None:
            raise TypeError(
                f"scipy.special.{self.ufunc.__name__} has no derivative in argument "
                f"{position}. Pass a plain number or array there, or `.detach()` it."
            )
        return chain(grad, slope(*saved))


class Polygamma(Broadcasting):
    cost = 100.0

    def forward(self, order: Array, x: Array) -> Array:
        from scipy import special

        self.save(order, x)
        y = _complex_polygamma(order, x) if x.dtype.kind == "c" else special.polygamma(order, x)
        return np.asarray(y, np.result_type(x, 1.0))

    def backward(self, grad: Value, order: Value, x: Value) -> Gradients:
        return None, chain(grad, Polygamma.apply(order + 1, x))


def _complex_polygamma(order: Array, z: Array) -> Array:
    """SciPy has only order 0. The rest use the Hurwitz zeta, by Euler-Maclaurin summation."""
    from scipy import special

    shifts = math.ceil(_ASYMPTOTIC_FROM - z.real.min(initial=0, where=np.isfinite(z)))
    if shifts > _MOST_SHIFTS:
        raise ValueError(f"complex arguments need a real part above {-_MOST_SHIFTS}.")
    z, s = z.astype(np.complex128), np.maximum(order, 1) + 1.0
    far = z + shifts
    zeta = sum((z + k) ** -s for k in range(shifts)) + far**-s * (far / (s - 1) + 0.5)
    for k, bernoulli in list(enumerate(special.bernoulli(16)))[2::2]:
        zeta += bernoulli / math.factorial(k) * special.poch(s, k - 1) * far ** (1 - s - k)
    return np.where(order == 0, special.psi(z), (-1) ** s * special.gamma(s) * zeta)


def _around(bessel: Callable[..., Value], order: Value, x: Value) -> Value:
    """The mean of the two neighbouring orders, as in the recurrence for a Bessel derivative."""
    return (bessel(order - 1, x) + bessel(order + 1, x)) / 2


def _slopes() -> dict[Callable[..., Value], tuple[Slope, ...]]:
    def gamma_density(a: Value, x: Value) -> Value:
        return Density(-x - sp.gammaln(a), Factor(a - 1, x)).value()

    def beta_density(a: Value, b: Value, x: Value) -> Value:
        return Density(-sp.betaln(a, b), Factor(a - 1, x), Factor(b - 1, x, True)).value()

    def student_density(df: Value, t: Value, _: Value) -> Value:
        height: Value = np.exp(-sp.xlog1py((df + 1) / 2, t * t / df) - sp.betaln(0.5, df / 2))
        return height / df**0.5

    def incomplete_gamma(sign: int) -> tuple[Slope, ...]:
        return (
            lambda a, x, _: sign * gammainc_slope(a, x),
            lambda a, x, _: sign * gamma_density(a, x),
        )

    def incomplete_beta(sign: int) -> tuple[Slope, ...]:
        return (
            lambda a, b, x, _: sign * betainc_slope(a, b, x, in_a=True),
            lambda a, b, x, _: sign * betainc_slope(a, b, x, in_a=False),
            lambda a, b, x, _: sign * beta_density(a, b, x),
        )

    def rgamma_slope(x: Value, y: Value) -> Value:
        # Euler's reflection formula on the left: at gamma's poles, `y * psi(x)` is 0 * inf.
        left = x.real < 0.5
        mirrored, turn = np.where(left, 1 - x, x), math.pi * x
        psi, gamma = sp.psi(mirrored), sp.gamma(np.where(left, mirrored, 1))
        return np.where(left, gamma * (np.cos(turn) - psi * np.sin(turn) / math.pi), -y * psi)

    def bessel(f: Callable[..., Value], below: float, above: float) -> tuple[Slope, ...]:
        return None, lambda v, x, _: below * f(v - 1, x) + above * f(v + 1, x)

    def scaled(order: int, sign: int, formula: Callable[[Value], Value]) -> tuple[Slope, ...]:
        return (lambda x, y: scaled_bessel_slope(order, x, y, sign, formula),)

    def kve_slope(v: Value, x: Value, y: Value) -> Value:
        return scaled_bessel_slope(v, x, y, 1, lambda x: sp.kve(v, x) - _around(sp.kve, v, x))

    return {
        sp.erf: (lambda x, _: ERF_SCALE * np.exp(-x * x),),
        sp.erfc: (lambda x, _: -ERF_SCALE * np.exp(-x * x),),
        sp.erfi: (lambda x, _: ERF_SCALE * np.exp(x * x),),
        sp.erfcx: (lambda x, _: erfcx_slope(x),),
        sp.erfinv: (lambda _, y: np.exp(y * y) / ERF_SCALE,),
        sp.erfcinv: (lambda _, y: -np.exp(y * y) / ERF_SCALE,),
        sp.dawsn: (lambda x, _: dawsn_slope(x),),
        sp.wofz: (lambda x, _: wofz_slope(x),),
        sp.ndtr: (lambda x, _: np.exp(-0.5 * x * x) / _ROOT_TAU,),
        sp.ndtri: (lambda _, y: np.exp(0.5 * y * y) * _ROOT_TAU,),
        sp.log_ndtr: (lambda x, _: 2 / _ROOT_TAU / sp.erfcx(-math.sqrt(0.5) * x),),
        sp.expit: (lambda x, y: y * sp.expit(-x),),
        sp.log_expit: (lambda x, _: sp.expit(-x),),
        sp.logit: (lambda x, _: chain_divide(1.0, x * (1 - x)),),
        sp.gamma: (lambda x, y: y * sp.psi(x),),
        sp.gammaln: (lambda x, _: sp.psi(x),),
        sp.loggamma: (lambda x, _: sp.psi(x),),
        sp.rgamma: (rgamma_slope,),
        sp.psi: (lambda x, _: Polygamma.apply(1, x),),
        sp.beta: (lambda a, b, y: y * betaln_slope(a, b), lambda a, b, y: y * betaln_slope(b, a)),
        sp.betaln: (lambda a, b, _: betaln_slope(a, b), lambda a, b, _: betaln_slope(b, a)),
        sp.gammainc: incomplete_gamma(1),
        sp.gammaincc: incomplete_gamma(-1),
        sp.betainc: incomplete_beta(1),
        sp.betaincc: incomplete_beta(-1),
        sp.chdtr: (
            lambda df, x, _: gammainc_slope(df / 2, x / 2) / 2,
            lambda df, x, _: gamma_density(df / 2, x / 2) / 2,
        ),
        sp.pdtr: (None, lambda k, mean, _: -gamma_density(k // 1 + 1, mean)),
        sp.stdtr: (lambda df, t, _: stdtr_slope(df, t), student_density),
        sp.xlogy: (lambda _, b, __: np.log(b), lambda a, b, _: chain_divide(a, b)),
        sp.xlog1py: (lambda _, b, __: np.log1p(b), lambda a, b, _: chain_divide(a, 1 + b)),
        sp.entr: (lambda x, _: -1 - np.log(x),),
        sp.rel_entr: (lambda p, q, _: np.log(p / q) + 1, lambda p, q, _: -chain_divide(p, q)),
        sp.kl_div: (lambda p, q, _: np.log(p / q), lambda p, q, _: 1 - chain_divide(p, q)),
        sp.huber: (
            lambda delta, r, _: np.maximum(abs(r) - delta, 0.0),
            lambda delta, r, _: np.clip(r, -delta, delta),
        ),
        sp.expm1: (lambda x, _: np.exp(x),),
        sp.log1p: (lambda x, _: chain_divide(1.0, 1 + x),),
        sp.exp10: (lambda _, y: math.log(10) * y,),
        sp.expi: (lambda x, _: np.exp(x) / x,),
        sp.exp1: (lambda x, _: -np.exp(-x) / x,),
        sp.hyp1f1: (None, None, lambda a, b, x, _: a / b * sp.hyp1f1(a + 1, b + 1, x)),
        sp.j0: (lambda x, _: -sp.j1(x),),
        sp.j1: (lambda x, _: (sp.j0(x) - sp.jv(2.0, x)) / 2,),
        sp.y0: (lambda x, _: -sp.y1(x),),
        sp.y1: (lambda x, y: sp.y0(x) - y / x,),
        sp.i0: (lambda x, _: sp.i1(x),),
        sp.i1: (lambda x, _: (sp.i0(x) + sp.iv(2.0, x)) / 2,),
        sp.i0e: scaled(0, -1, lambda x: sp.i1e(x) - np.sign(x) * sp.i0e(x)),
        sp.i1e: scaled(1, -1, lambda x: (sp.i0e(x) + sp.ive(2.0, x)) / 2 - np.sign(x) * sp.i1e(x)),
        sp.k0: (lambda x, _: -sp.k1(x),),
        sp.k1: (lambda x, y: -sp.k0(x) - y / x,),
        sp.k0e: scaled(0, 1, lambda x: sp.k0e(x) - sp.k1e(x)),
        sp.k1e: scaled(1, 1, lambda x: sp.k1e(x) * (1 - 1 / x) - sp.k0e(x)),
        sp.jv: bessel(sp.jv, 0.5, -0.5),
        sp.yv: bessel(sp.yv, 0.5, -0.5),
        sp.yn: bessel(sp.yn, 0.5, -0.5),
        sp.iv: bessel(sp.iv, 0.5, 0.5),
        sp.kv: bessel(sp.kv, -0.5, -0.5),
        sp.kve: (None, kve_slope),
    }


class Ive(Special):
    """`iv(v, x) * exp(-abs(x.real))`, whose scale is not holomorphic. The slope leaves it out."""

    slopes = (None, lambda v, x, _: _around(sp.ive, v, x))

    def in_argument(self, position: int, grad: Value, *saved: Value) -> Value:
        v, x, y = saved
        if position == 1 and y.dtype.kind != "c":
            return chain(grad, scaled_bessel_slope(v, x, y, -1, partial(_ive_slope, v)))
        unscaled = super().in_argument(position, grad, *saved)
        return unscaled - chain(chain(grad, y).real, np.sign(x.real))


def _ive_slope(v: Value, x: Value) -> Value:
    return _around(sp.ive, v, x) - np.sign(x) * sp.ive(v, x)


@functools.cache
def register_special() -> None:
    for ufunc, slopes in _slopes().items():
        type(ufunc.__name__, (Special,), {"slopes": slopes}, ufunc=ufunc)
    type("ive", (Ive,), {}, ufunc=sp.ive)
    type("gammasgn", (PiecewiseConstant,), {}, ufunc=sp.gammasgn)


LATE_REGISTRATIONS.append(lambda: register_special() if "scipy.special" in sys.modules else None)


@implements(np.i0)
def i0(x: Value) -> Value:
    """SciPy's `i0` is NaN at infinity, and overflows from 710 although the result fits until 714.

    Between those, this uses Hankel's asymptotic expansion.
    """
    if x.dtype.kind == "c":
        raise TypeError("i0 takes no complex numbers. Use scipy.special.iv(0, x).")
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    if (values := known(x)) is not None and not (abs(values) > 709).any():
        return sp.i0(x).astype(x.dtype, copy=False)
    far = (np.abs(x) > 709) & (np.abs(x) < 714) & (x.dtype == np.float64)
    size = np.where(far, np.abs(x), 1.0)
    near = CapBelow.apply(CapAbove.apply(np.where(far, 0.0, x), 714.0), -714.0)
    series = 1 + (1 / 8 + (9 / 128 + (75 / 1024 + 3675 / 32768 / size) / size) / size) / size
    y = np.where(far, series * np.exp(size - np.log(math.tau * size) / 2), sp.i0(near))
    return y.astype(x.dtype, copy=False)
