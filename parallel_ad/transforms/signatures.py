"""What a user's type checker sees of the functions that transforms take and return."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, overload

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Operand
from parallel_ad.trees import Tree

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Function: TypeAlias = Callable[..., Tree]
Arrays: TypeAlias = Operand | tuple[Any, ...] | list[Any] | dict[Any, Any]
#: A first carry other than a Tensor. Its arrays may become Tensors, so the body decides the type.
Start: TypeAlias = Array | np.generic | complex | Sequence[Any] | Mapping[Any, Any] | None


class Transformed(Protocol[P, R_co]):
    """A function with the parameters `P`, which also takes any arrays as positional arguments.

    A transform converts its arguments, so a function annotated with Tensors is called with ndarrays
    or floats, and the reverse. A call with four or more positional arguments is not checked.
    """

    # fmt: off
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __call__(self: "Transformed[Concatenate[Any, Q], Any]",
                 a: Arrays, /, *args: Q.args, **kwargs: Q.kwargs) -> R_co: ...
    @overload
    def __call__(self: "Transformed[Concatenate[Any, Any, Q], Any]",
                 a: Any, b: Arrays, /, *args: Q.args, **kwargs: Q.kwargs) -> R_co: ...
    @overload
    def __call__(self: "Transformed[Concatenate[Any, Any, Any, Q], Any]",
                 a: Any, b: Any, c: Arrays, /, *args: Q.args, **kwargs: Q.kwargs) -> R_co: ...
    @overload
    def __call__(self, a: Any, b: Any, c: Any, d: Any, /, *args: Any, **kwargs: Any) -> R_co: ...
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R_co]: ...
    # fmt: on


def wraps(function: Callable[P, object]) -> Callable[[Callable[..., R]], Transformed[P, R]]:
    """`functools.wraps`, without copying the attributes of a Module or a compiled function."""
    return functools.wraps(function, updated=())  # type: ignore[return-value]
