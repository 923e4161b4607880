"""Comparisons, `where`, and other functions whose results are not floating-point."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.graph.dispatch import implements
from parallel_ad.graph.operation import Builtin
from parallel_ad.graph.tensor import Tensor, unwrap
from parallel_ad.kernels.elementwise import select
from parallel_ad.ops.batching import Broadcasting
from parallel_ad.ops.elementwise import Elementwise

for _ufunc in (
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert),
    *(np.left_shift, np.right_shift, np.bitwise_count, np.gcd, np.lcm),
    *(np.isnan, np.isinf, np.isfinite, np.signbit),
):
    type(_ufunc.__name__, (Elementwise,), {}, ufunc=_ufunc)


class Where(Broadcasting):
    _takes_scalars = True

    def forward(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        self.save(condition)
        dtype = np.result_type(chosen, otherwise)
        if dtype.char in "fd" and np.result_type(condition) == np.bool:
            return np.asarray(
                select(condition, np.asarray(chosen, dtype), np.asarray(otherwise, dtype))
            )
        return np.where(condition, chosen, otherwise)

    def backward(self, grad: Value, condition: Value) -> Value:
        return (
            None,
            lambda: Where.apply(condition, grad, 0.0),
            lambda: Where.apply(condition, 0.0, grad),
        )


@implements(np.where)
def where(condition: Value, /, *choices: Value) -> Value:
    if len(choices) == 2:
        return Where.apply(condition, *choices)
    if choices:
        raise ValueError("where: give both of the values to choose from, or neither.")
    return np.nonzero(condition)


class Constant(Builtin):
    """Any function of arrays whose result has no gradient. `jit` calls it at every replay."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.function, self.options = function, options
        self._name = function.__name__

    def forward(self, *arrays: Array) -> Any:
        return self.function(*arrays, **self.options)


def without_gradient(function: Callable[..., Any], *arrays: Value, **options: Any) -> Value:
    """`function(*arrays, **options)`, outside the graph."""
    return Constant.apply(*map(detached, arrays), function=function, options=options)


def detached(x: Value) -> Value:
    return x.detach() if isinstance(x, Tensor) else x


class Checked(Builtin):
    """The first input, once `check` has seen all the inputs and had its chance to raise or warn.

    Being on the way to a result, the check also runs in every replay of `jit`.
    """

    def __init__(self, check: Callable[..., None], name: str) -> None:
        self.check, self._name = check, name

    def forward(self, *arrays: Array) -> Array:
        self.check(*arrays)
        self.others = len(arrays) - 1
        return arrays[0].view()

    def backward(self, grad: Value) -> Value:
        return grad, *[None] * self.others


def _closeness(function: Callable[..., Any]) -> None:
    @implements(function)
    def compare(
        a: Value, b: Value, rtol: Value = 1e-5, atol: Value = 1e-8, equal_nan: bool = False
    ) -> Value:
        return without_gradient(function, a, b, rtol, atol, equal_nan=equal_nan)


def _reduction_without_gradient(function: Callable[..., Any]) -> None:
    @implements(function)
    def reduce(x: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        return without_gradient(function, x, axis=axis, keepdims=keepdims)


def _of_shape_and_dtype(function: Callable[..., Any]) -> None:
    implements(function)(lambda *args, **options: function(*map(unwrap, args), **options))


for _reduction in (np.argmax, np.argmin, np.any, np.all):
    _reduction_without_gradient(_reduction)
for _comparison in (np.isclose, np.allclose):
    _closeness(_comparison)
for _test in (np.array_equal, np.array_equiv, np.isposinf, np.isneginf, np.isreal, np.iscomplex):
    implements(_test)(partial(without_gradient, _test))
for _query in (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj):
    _of_shape_and_dtype(_query)
