"""Lets the profiler see the calls that `spread` makes."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from parallel_ad.runtime.context import context_variable

Calls = Sequence[Callable[[], Any]]
#: Gets the calls, and returns those to make instead.
spread_observer: ContextVar[Callable[[Calls], Calls] | None]
spread_observer = context_variable("spread_observer", default=None)
