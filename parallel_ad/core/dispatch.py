"""The registry that turns NumPy calls on Tensors into operations.

`out` is handled here for every function, so an implementation leaves it out of its signature and
takes whatever follows it by keyword.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Keyed by NumPy function or ufunc. A string key serves a Tensor method that NumPy has no
# function for, and whose code lies in a higher layer.
IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}
#: Called when a function is missing, to register those of libraries that were imported after us.
LATE_REGISTRATIONS: list[Callable[[], None]] = []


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


def unsupported(name: str) -> TypeError:
    return TypeError(
        f"{name} is not supported on Tensors. Write it as a pad.Operation, "
        "or call it on `tensor.data` if no gradient should flow through it."
    )


def implementation_of(function: object) -> Callable[..., Any]:
    try:
        return IMPLEMENTATIONS[function]
    except KeyError:
        for register in LATE_REGISTRATIONS:
            register()
    if function not in IMPLEMENTATIONS:
        raise unsupported(name_of(function))
    return IMPLEMENTATIONS[function]


@functools.cache
def _from_out_on(function: Any) -> tuple[int, list[str]]:
    """The position of a function's `out`, and the names of its parameters from there on."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Before NumPy 2.4, functions written in C have no signature.
        return 0, []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (names.index("out"), names[names.index("out") :]) if "out" in names else (0, [])


def call_function(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if len(args) > 2:
        position, names = _from_out_on(function)
        if names and len(args) > position:
            options = dict(zip(names, args[position:], strict=False), **options)
            args = args[:position]
    if "out" not in options:
        return implementation_of(function)(*args, **options)
    options = dict(options)
    out = options.pop("out")
    result = implementation_of(function)(*args, **options)
    return result if out is None else IMPLEMENTATIONS["out"](name_of(function), out, result)
