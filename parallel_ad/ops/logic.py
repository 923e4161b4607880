"""Comparisons, `where`, and other functions whose results are not floating-point."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.tensor import Operand, Tensor, Value, constant, known, outline
from parallel_ad.kernels.elementwise import select
from parallel_ad.ops.batching import ONE_BY_ONE, Batched, Broadcasting, aligned
from parallel_ad.ops.elementwise import Elementwise

T = TypeVar("T")
Cores = Sequence[int | None]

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
            choices = np.asarray(chosen, dtype), np.asarray(otherwise, dtype)
            return np.asarray(select(condition, *choices))
        return np.where(condition, chosen, otherwise)

    def backward(self, grad: Value, condition: Value) -> Gradients:
        return (
            None,
            lambda: Where.apply(condition, grad, 0.0),
            lambda: Where.apply(condition, 0.0, grad),
        )


@implements(np.where)
def where(condition: Value, /, *choices: Operand) -> Value | tuple[Value, ...]:
    if len(choices) == 2:
        return Where.apply(condition, *choices)
    if choices:
        raise ValueError("where: give both of the values to choose from, or neither.")
    return np.nonzero(condition)


class WithoutGradient(Builtin):
    """Any function of arrays whose result has no gradient. `jit` calls it at every replay.

    With `cores`, the function broadcasts over all but that many last axes of each array, so `vmap`
    can pass it a whole batch. None marks an array that cannot be batched.
    """

    def __init__(
        self, function: Callable[..., Any], options: dict[str, Any], cores: Cores = ()
    ) -> None:
        self.function, self.options, self.cores = function, options, cores
        self._name = function.__name__

    def forward(self, *arrays: Array) -> object:
        return self.function(*arrays, **self.options)

    def batch(self, batched: Batched, *arrays: Value) -> Value:
        cores = self.cores or [None] * len(arrays)
        if any(flag and core is None for flag, core in zip(batched, cores, strict=True)):
            return ONE_BY_ONE
        kept = [np.ndim(x) if core is None else core for x, core in zip(arrays, cores, strict=True)]
        return self.again(*aligned(batched, arrays, kept))


def without_gradient(
    function: Callable[..., Any], *arrays: Operand, cores: Cores = (), **options: object
) -> Value:
    """`function(*arrays, **options)`, outside the graph."""
    given = [
        x.detach() if isinstance(x, Tensor) and (x._node or not x._is_pending) else x
        for x in arrays
    ]
    return WithoutGradient.apply(*given, function=function, options=options, cores=cores)


def decided(flag: Value) -> bool | None:
    """Read a flag that a shape or a dtype depends on. None in a traced body, where it may vary."""
    if isinstance(flag, Tensor) and flag._is_pending:
        return bool(np.flatnonzero(flag).size)  # Turn it into a shape, which every replay checks.
    return None if (value := known(flag)) is None else bool(value)


def detached(x: T) -> T | Tensor:
    return x.detach() if isinstance(x, Tensor) else x


@implements(np.isclose)
def isclose(
    a: Value, b: Value, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Value:
    return without_gradient(np.isclose, a, b, rtol, atol, cores=(0,) * 4, equal_nan=equal_nan)


@implements(np.allclose)
def allclose(*args: Any, **options: Any) -> Operand:
    return np.all(isclose(*args, **options))


@implements(np.array_equal)
def array_equal(a1: Value, a2: Value, equal_nan: bool = False) -> Operand:
    if np.shape(a1) != np.shape(a2):
        return constant(np.array(False), a1)
    same = np.equal(a1, a2)
    return np.all(same | (np.isnan(a1) & np.isnan(a2)) if equal_nan else same)


@implements(np.array_equiv)
def array_equiv(a1: Value, a2: Value) -> Operand:
    try:
        np.broadcast_shapes(np.shape(a1), np.shape(a2))
    except ValueError:
        return constant(np.array(False), a1)
    return np.all(np.equal(a1, a2))


def _of_shape_and_dtype(function: Callable[..., Any]) -> None:
    @implements(function)
    def query(*args: Value, **options: Value) -> object:
        named = {name: outline(x) for name, x in options.items()} if options else options
        return function(*map(outline, args), **named)


for _test in (np.isposinf, np.isneginf, np.isreal, np.iscomplex):
    # These take only one operand: a second positional argument would be `out`.
    implements(_test)(lambda x, *, test=_test: without_gradient(test, x, cores=(0,)))
for _query in (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj):
    _of_shape_and_dtype(_query)
