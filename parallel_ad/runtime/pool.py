"""The public Engine, and which one a thread is using."""

import operator
import threading
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple, Self

from parallel_ad.native import extension
from parallel_ad.runtime.crew import Crew
from parallel_ad.threads import sync
from parallel_ad.threads.context import context_variable
from parallel_ad.threads.cores import default_workers

MAX_WORKERS = 1024


class _Active(NamedTuple):
    crew: Crew
    outer: "_Active | None"


_active: ContextVar[_Active | None] = context_variable("active_engine", default=None)


class _Activation:
    """Keeps no state of its own, so threads can share one and enter it again."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def __enter__(self) -> None:
        if self._crew.closed:
            raise RuntimeError(
                "This Engine is closed. `with Engine(...)` closes it on exit; "
                "to use one engine many times, write `with engine.activate()`."
            )
        _active.set(_Active(self._crew, _active.get()))

    def __exit__(self, *_: object) -> None:
        active = _active.get()
        _active.set(active and active.outer)


class Engine:
    """A pool of `workers` threads, counting the caller, that passes and compiled calls share.

    `with Engine(workers=2):` activates the engine and closes it on exit.
    """

    def __init__(self, workers: int | None = None) -> None:
        if isinstance(workers, bool) or not (workers is None or hasattr(workers, "__index__")):
            raise TypeError(f"Engine: workers must be a whole number, not {workers!r}.")
        count = default_workers() if workers is None else operator.index(workers)
        if not 1 <= count <= MAX_WORKERS:
            raise ValueError(
                f"Engine: workers must be at least 1 and at most {MAX_WORKERS}, not {count}."
            )
        self._crew = Crew(count)
        self._activation = _Activation(self._crew)

    @property
    def workers(self) -> int:
        return self._crew.workers

    def activate(self) -> AbstractContextManager[None]:
        """Use this engine on the calling thread, inside a `with` block."""
        return self._activation

    def close(self) -> None:
        """Stop the helpers. Work in flight finishes on the threads that called it."""
        self._crew.close()

    def __enter__(self) -> Self:
        self._activation.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._activation.__exit__()
        self.close()

    def __repr__(self) -> str:
        return f"Engine(workers={self.workers})"


# Guards the replacement of _default.
_default_lock = sync.make_lock()
_default: Engine | None = None


def set_workers(workers: int) -> None:
    """Resize the default engine, which serves every thread that has activated no other."""
    global _default
    engine = Engine(workers)
    with _default_lock:
        previous, _default = _default, engine
    if previous is not None:
        previous.close()


def get_workers() -> int:
    """The number of workers of the engine that the calling thread uses."""
    return current_crew().workers


def current_crew() -> Crew:
    global _default
    if active := _active.get():
        return active.crew
    if (engine := _default) is None:
        with _default_lock:
            engine = _default = _default or Engine()
    return engine._crew


def _introduce() -> None:
    extension.use_runtime(lambda: current_crew().team, threading.main_thread().ident)


if extension:
    _introduce()
    sync.after_fork(_introduce)  # The thread that forked is the child's main one.
