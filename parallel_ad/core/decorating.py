"""Decorates a function, generator or coroutine so that only its own code runs in a `with` block."""

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import AbstractContextManager
from types import GeneratorType
from typing import Any, TypeAlias, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
#: A context manager that can be entered many times, and keeps its state in a context variable.
Block: TypeAlias = AbstractContextManager[None]


def decorated(function: F, block: Block) -> F:
    """The wrapper is the same kind of function, since frameworks choose how to call it by that."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with block:
            result = function(*args, **kwargs)
        return _resumed(result, block) if type(result) is GeneratorType else result

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from _resumed(function(*args, **kwargs), block))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _awaited(function(*args, **kwargs), block)

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        resumed = inner.asend(None)
        while True:
            try:
                item = await _awaited(resumed, block)
            except StopAsyncIteration:
                return
            try:
                resumed = inner.asend((yield item))
            except BaseException as thrown:
                resumed = inner.athrow(thrown)

    kinds: list[tuple[Callable[[Any], bool], Any]] = [
        (inspect.isgeneratorfunction, generator),
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isasyncgenfunction, async_generator),
    ]
    wrapper = next((wrapper for is_kind, wrapper in kinds if is_kind(function)), plain)
    return cast(F, functools.wraps(function)(wrapper))


def _resumed(inner: Generator[Any, Any, Any], block: Block) -> Generator[Any, Any, Any]:
    resume: Callable[[Any], Any] = inner.send
    given = None
    while True:
        try:
            with block:
                item = resume(given)
        except StopIteration as stop:
            return stop.value
        try:
            resume, given = inner.send, (yield item)
        except BaseException as thrown:  # GeneratorExit too, which closes it.
            resume, given = inner.throw, thrown


async def _awaited(awaitable: Awaitable[Any], block: Block) -> Any:
    with block:  # Each task has a context of its own, so the others are not in the block.
        return await awaitable
