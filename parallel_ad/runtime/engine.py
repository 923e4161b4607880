"""The public Engine, and which one a thread is using."""

import operator
import threading
import weakref
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple, Self

from parallel_ad.native import extension
from parallel_ad.runtime import sync
from parallel_ad.runtime.context import context_variable
from parallel_ad.runtime.cores import available_cores, default_workers
from parallel_ad.runtime.scheduler import Scheduler
from parallel_ad.runtime.worker_pool import WorkerPool

MAX_WORKERS = 1024


class _Active(NamedTuple):
    engine: "Engine"
    outer: "_Active | None"


_active: ContextVar[_Active | None] = context_variable("active_engine", default=None)


class _Activation:
    """Its state is in the context, so threads can share one and enter it again."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def __enter__(self) -> None:
        if self._engine._closed:
            raise RuntimeError(
                "This Engine is closed. `with Engine(...)` closes it on exit; "
                "to use one engine many times, write `with engine.activate()`."
            )
        _active.set(_Active(self._engine, _active.get()))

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
        self._workers, self._closed = count, False
        self._start()
        _engines.add(self)

    def _start(self) -> None:
        self._pool = WorkerPool(max(self._workers - 1, 1))
        self._scheduler = Scheduler(self._workers, available_cores(), self._pool)
        if self._closed:
            self.close()

    @property
    def workers(self) -> int:
        return self._workers

    def activate(self) -> AbstractContextManager[None]:
        """Use this engine on the calling thread, inside a `with` block."""
        return _Activation(self)

    def close(self) -> None:
        """Stop the helpers. Work in flight finishes on the threads that called it."""
        self._closed = True
        # Join only if idle, or it would wait for other threads' passes, or for this very thread.
        self._pool.close(wait=self._scheduler.close())

    def __enter__(self) -> Self:
        self.activate().__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.activate().__exit__(None, None, None)
        self.close()

    def __repr__(self) -> str:
        return f"Engine(workers={self.workers})"


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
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
    return current_engine()._workers


def current_engine() -> Engine:
    global _default
    if active := _active.get():
        return active.engine
    if (engine := _default) is None:
        with _default_lock:
            engine = _default = _default or Engine()
    return engine


def current_scheduler() -> Scheduler:
    active = _active.get()  # As in `current_engine`, but this is on the path of every call.
    return (active.engine if active else _default or current_engine())._scheduler


def _restart_in_child() -> None:
    for engine in _engines:
        engine._start()
    # The thread that forked is the child's main one.
    extension.use_runtime(current_scheduler, threading.main_thread().ident)


def _dismiss_helpers() -> None:
    for engine in list(_engines):
        engine._scheduler.close()


extension.use_runtime(current_scheduler, threading.main_thread().ident)
sync.after_fork(_restart_in_child)
# An exit waits for the pool's threads, which a daemon thread could keep busy for ever. Only this
# hook runs before that wait, since `concurrent.futures` has registered its own there already.
threading._register_atexit(_dismiss_helpers)  # type: ignore[attr-defined]
