"""Magnitudes, signs, and the parts of a complex number.

These are not holomorphic. A rule must return the `r` with `Re(r * dx) == Re(grad * dy)`.
"""

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.core.views import ViewKind, as_view
from parallel_ad.ops.batching import Broadcasting
from parallel_ad.ops.elementwise import Elementwise, SavesBoth, SavesInputs, chain, chain_divide
from parallel_ad.ops.kinks import Kinked
from parallel_ad.ops.logic import without_gradient
from parallel_ad.ops.matrices import conj


class Absolute(SavesInputs, Kinked, ufunc=np.absolute):
    def backward(self, grad: Value, x: Value) -> Gradients:
        # Zero at the kink even for an infinite gradient, as in `sqrt(abs(x))`.
        in_x = chain(np.where(at := x == 0, 0.0, grad), conj(np.sign(x)))
        if self.reach is None:
            return in_x
        return self.marked(in_x, at if x.dtype.kind == "c" else self.hides_curvature(at, grad), x)


class Fabs(Absolute, ufunc=np.fabs):
    scalar = abs


class Sign(SavesBoth, ufunc=np.sign):
    scalar_dtypes = "iufd"

    def backward(self, grad: Value, x: Value, y: Value) -> Gradients:
        if x.dtype.kind != "c":
            return None
        return chain_divide(1j * chain(grad, y).imag, np.where(x == 0, 1, x))

    @staticmethod
    def scalar(x: Array) -> Array:
        return np.where(x > 0, 1, np.where(x < 0, -1, np.where(x == 0, 0, x)))


class Conjugate(Elementwise, ufunc=np.conjugate):
    scalar_dtypes = "iufd"

    def backward(self, grad: Value) -> Gradients:
        return np.conjugate(grad)

    @staticmethod
    def scalar(x: Array) -> Array:
        return x


class Real(Broadcasting):
    def forward(self, x: Array) -> Array:
        return x.real

    def backward(self, grad: Value) -> Gradients:
        return grad


class Imag(Broadcasting):
    def forward(self, x: Array) -> Array:
        return x.imag

    def backward(self, grad: Value) -> Gradients:
        return -1j * grad


_REAL = ViewKind(lambda z, _: Real.apply(z), lambda z, _, new: new + 1j * Imag.apply(z))
_IMAG = ViewKind(lambda z, _: Imag.apply(z), lambda z, _, new: Real.apply(z) + 1j * new)
_NO_IMAG = ViewKind(_IMAG.take, None)


@implements(np.real)
def real(val: Value) -> Value:
    return as_view(Real.apply(val), val, _REAL) if val.dtype.kind == "c" else val


@implements(np.imag)
def imag(val: Value) -> Value:
    return as_view(Imag.apply(val), val, _IMAG if val.dtype.kind == "c" else _NO_IMAG)


@implements(np.angle)
def angle(z: Value, deg: bool = False) -> Value:
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return np.degrees(radians) if deg else radians


@implements(np.real_if_close)
def real_if_close(a: Value, tol: float = 100) -> Value:
    def is_close(values: Array, tolerance: Array) -> bool:
        return np.isrealobj(np.real_if_close(values, float(tolerance)))

    return a.real if a.dtype.kind == "c" and without_gradient(is_close, a, tol) else a
