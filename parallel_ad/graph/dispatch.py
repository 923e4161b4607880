"""The registry that turns NumPy calls on Tensors into operations."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Keyed by NumPy function or ufunc. A string key serves a Tensor method that NumPy has no
# function for, and whose code lies in a higher layer.
IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}


def implements(*functions: object) -> Callable[[F], F]:
    """Register a function, or an Operation's `apply`, as what these NumPy functions do."""

    def register(implementation: F) -> F:
        for function in functions:
            IMPLEMENTATIONS[function] = getattr(implementation, "apply", implementation)
        return implementation

    return register


def name_of(function: Any) -> str:
    module = getattr(function, "__module__", None)
    return f"{module}.{function.__name__}" if module else str(function.__name__)


def implementation_of(function: object) -> Callable[..., Any]:
    try:
        return IMPLEMENTATIONS[function]
    except KeyError:
        raise TypeError(
            f"{name_of(function)} is not supported on Tensors. Write it as a pad.Operation, "
            "or call it on `tensor.data` if no gradient should flow through it."
        ) from None


def call_ufunc(ufunc: Any, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if method != "__call__":
        raise TypeError(f"{name_of(ufunc)}.{method} is not supported on Tensors.")
    if "out" in options:
        raise TypeError(
            f"{name_of(ufunc)} cannot write a Tensor's result into `out`, which would drop its "
            "graph. Instead of `array += tensor`, write `array = array + tensor`."
        )
    if options:
        raise TypeError(f"{name_of(ufunc)} on Tensors does not take {', '.join(options)}.")
    return implementation_of(ufunc)(*inputs)
