"""Convolution of sequences, and polynomials given by their coefficients, highest power first."""

import operator
from functools import partial

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.products import convolution
from parallel_ad.ops.batching import Broadcasting
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matrices import conj


class ConvolveSequences(Broadcasting):
    """In mode "valid", `a` is the longer input. With `zeros_win`, 0 * inf is 0, as in `chain`."""

    _uses_blas = True
    cores = (1, 1)

    def __init__(self, mode: str, zeros_win: bool = False) -> None:
        self.mode, self.zeros_win = mode, zeros_win

    def forward(self, a: Array, v: Array) -> Array:
        self.save(a, v)
        self.cost = 5 + 0.5 * min(a.shape[-1], v.shape[-1])
        return convolution(a, v, self.mode == "full", self.zeros_win)

    def backward(self, grad: Value, a: Value, v: Value) -> Gradients:
        slide = partial(ConvolveSequences.apply, mode="valid", zeros_win=True)
        a, v = a[..., ::-1], v[..., ::-1]
        if self.mode == "full":
            return lambda: slide(grad, v), lambda: slide(grad, a)
        return lambda: slide(grad, v, mode="full"), lambda: slide(a, grad)


def _sequence(x: Value, caller: str) -> Value:
    if (x := as_value(x)).ndim > 1 or not x.size:
        raise ValueError(f"{caller} needs vectors that are not empty, not shape {x.shape}.")
    return x if x.ndim else x[None]


def _convolved(a: Value, v: Value, mode: str, round_up: bool, caller: str) -> Value:
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"{caller}: mode must be 'full', 'same' or 'valid', not {mode!r}.")
    longer, shorter = (a, v) if len(a) >= len(v) else (v, a)
    if mode != "same":
        return ConvolveSequences.apply(longer, shorter, mode=mode)
    start = (len(shorter) - 1 + round_up) // 2
    return ConvolveSequences.apply(longer, shorter, mode="full")[start : start + len(longer)]


@implements(np.convolve)
def convolve(a: Value, v: Value, mode: str = "full") -> Value:
    return _convolved(_sequence(a, "convolve"), _sequence(v, "convolve"), mode, False, "convolve")


@implements(np.correlate)
def correlate(a: Value, v: Value, mode: str = "valid") -> Value:
    a, v = _sequence(a, "correlate"), _sequence(v, "correlate")
    return _convolved(a, conj(v)[::-1], mode, len(a) < len(v), "correlate")


@implements(np.polyval)
def polyval(p: Value, x: Value) -> Value:
    x = as_value(x)
    y: Value = np.zeros(x.shape, x.dtype)
    for position, coefficient in enumerate(p):
        y = (y * x if position else y) + as_value(coefficient)
    return y


@implements(np.polyadd)
def polyadd(a1: Value, a2: Value) -> Value:
    shorter, longer = sorted((_sequence(a, "polyadd") for a in (a1, a2)), key=len)
    return longer + np.concatenate([np.zeros(len(longer) - len(shorter), shorter.dtype), shorter])


@implements(np.polysub)
def polysub(a1: Value, a2: Value) -> Value:
    a1, a2 = _sequence(a1, "polysub"), _sequence(a2, "polysub")
    return polyadd(a1, -a2.astype(np.result_type(a1.dtype, a2.dtype), copy=False))


@implements(np.polyder)
def polyder(p: Value, m: int = 1) -> Value:
    if m < 0:
        raise ValueError(f"polyder: the order must not be negative, but is {m}.")
    for _ in range(m):
        powers = np.arange(len(p) - 1, 0, -1)
        p = p[:-1] * (powers.astype(p.dtype) if p.dtype.kind in "fc" else powers)
    return p


@implements(np.vander)
def vander(x: Value, N: int | None = None, increasing: bool = False) -> Value:
    if x.ndim != 1:
        raise ValueError(f"vander needs a vector, not shape {x.shape}.")
    powers = np.arange(len(x) if N is None else operator.index(N))
    dtype = x.dtype if x.dtype.kind in "fc" else powers.dtype
    return x[:, None] ** (powers if increasing else powers[::-1]).astype(dtype)
