"""Lets the profiler see the tasks that run in Python. native/scheduler/log.c notes the others."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias, TypeVar

from parallel_ad.runtime.context import context_variable

T = TypeVar("T")
Task: TypeAlias = Callable[[], "Released"]
Released: TypeAlias = Iterable[tuple[Task, float]]  # Each with its cost in nanoseconds.


class TaskObserver(Protocol):
    #: The count of workers for which work is to be shared out, whatever the engine has.
    workers: int

    def watched_calls(self, calls: Sequence[Callable[[], T]]) -> Sequence[Callable[[], T]]:
        """Gets the calls of a `spread`, and returns those to make instead."""

    def watched_tasks(self, first: Released) -> Released:
        """The same for `run_tasks`."""

    def describe(self, task: Any) -> None:
        """The running task performs this one of a plan."""

    def note_report(self, counter: Hashable, is_last: bool) -> None: ...


task_observer: ContextVar[TaskObserver | None] = context_variable("task_observer", default=None)


def note_report(counter: Hashable, is_last: bool) -> None:
    """The running task has counted down a dependency counter. What the last releases needs all."""
    if observer := task_observer.get():
        observer.note_report(counter, is_last)
