"""The library's context variables, which a new thread does not inherit.

Where `sys.flags.thread_inherit_context` is set, as on free-threaded Python, a thread lives in a
copy of the context that started it. An executor's thread that happened to start inside `no_grad`
or `snapshot` would stay inside for ever. Afterwards such a copy cannot be told from a deliberate
one, as by `asyncio.to_thread`, so our variables are left out when the thread starts. Python has
no hook for that, and so `Thread.start` is wrapped. Reading a variable costs nothing extra.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")
_variables: set[object] = set()


def context_variable(name: str, default: T) -> ContextVar[T]:
    """A ContextVar that has its default in a new thread, unless that is given a context."""
    variable = ContextVar(name, default=default)
    _variables.add(variable)
    return variable


def _without_our_variables(start: Callable[[threading.Thread], None]) -> Callable[..., None]:
    @functools.wraps(start)
    def wrapper(self: threading.Thread) -> None:
        others = Context()
        for variable, value in copy_context().items():
            if variable not in _variables:
                others.run(variable.set, value)
        others.run(start, self)

    return wrapper


if getattr(sys.flags, "thread_inherit_context", False):
    threading.Thread.start = _without_our_variables(threading.Thread.start)  # type: ignore[method-assign]
