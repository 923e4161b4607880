"""Runs a growing set of tasks on the calling thread and on whatever helpers are free.

A task is a function that returns the tasks it released. A thread runs the cheap ones itself,
keeps one costly successor if it has nothing else to do, and shares the rest. Only shared tasks
wake helpers. A thread that waits helps its own job and no other.
"""

import contextvars
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from parallel_ad.threads import blas, sync
from parallel_ad.threads.observing import spread_observer
from parallel_ad.threads.pool import current_crew
from parallel_ad.threads.settings import ThreadSettings

T = TypeVar("T")
Task: TypeAlias = Callable[[], "Released"]
Released: TypeAlias = Iterable[tuple[Task, float]]  # Each with its cost in nanoseconds.


def gil_enabled() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


# Waking a helper takes about this long, and with the GIL, handing it back and forth adds more.
WORTH_A_THREAD_NS = 150_000.0 if gil_enabled() else 40_000.0

_enclosing_job: "contextvars.ContextVar[Job | None]" = contextvars.ContextVar("job", default=None)


def in_parallel_pass() -> bool:
    return _enclosing_job.get() is not None


class Job:
    def __init__(self) -> None:
        self.crew = current_crew()
        self._context = contextvars.copy_context()
        self._context.run(_enclosing_job.set, self)
        self._settings = ThreadSettings()
        self._caller_mailbox = sync.make_mailbox()
        # Guards the five fields below.
        self._lock = sync.make_lock()
        self._shared: list[Task] = []
        self._busy_helpers = 0
        self._caller_idle = False
        self._error: BaseException | None = None
        self._stopped = False

    def run(self, tasks: Released) -> None:
        """Return once every task is done, or raise the first error once none is running."""
        lead = partial(self._context.copy().run, self._lead, tasks)
        try:
            sync.with_cleanup(lead, self._stop)
            if self._error is not None:
                raise self._error
        finally:
            self._error = None  # Its traceback holds this job, which would make a cycle.

    def share(self, tasks: Sequence[Task]) -> None:
        with self._lock:
            if self._stopped:
                return
            self._shared += tasks
            wake_caller, self._caller_idle = self._caller_idle, False
        if wake_caller:
            self._caller_mailbox.put(None)
        if len(tasks) > wake_caller:
            self.crew.request(self._help, len(tasks) - wake_caller)

    def _lead(self, tasks: Released) -> None:
        self._work(lambda: tasks)
        while True:
            with self._lock:
                if self._stopped or not (self._shared or self._busy_helpers):
                    return
                task = self._shared.pop() if self._shared else None
                self._caller_idle = task is None
            if task is None:
                self._caller_mailbox.get()
            else:
                self._work(task)

    def _work(self, first: Task) -> None:
        own = [first]
        while own and not self._stopped:
            costly = []
            for task, cost in own.pop()():
                if cost >= WORTH_A_THREAD_NS:
                    costly.append(task)
                else:
                    own.append(task)
            if costly and not own:
                own.append(costly.pop(0))
            if costly:
                self.share(costly)

    def _help(self) -> None:
        while True:
            with self._lock:
                if self._stopped or not self._shared:
                    return
                task = self._shared.pop(0)
                self._busy_helpers += 1
                context = self._context.copy()
            try:
                context.run(self._settings.run, partial(self._work, task))
            except BaseException as error:
                with self._lock:
                    if self._error is None:
                        self._error = error
                    self._stopped = True
            with self._lock:
                self._busy_helpers -= 1
                if not self._busy_helpers:
                    self._caller_mailbox.put(None)

    def _stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._shared.clear()
            self._context = contextvars.Context()  # It refers to this job.
        self.crew.withdraw(self._help)
        while True:
            with self._lock:
                if not self._busy_helpers:
                    return
            self._caller_mailbox.get()


class _Batch(Generic[T]):
    """Independent calls, which threads claim one at a time."""

    def __init__(self, calls: Sequence[Callable[[], T]]) -> None:
        self._context = contextvars.copy_context()
        self._settings = ThreadSettings()
        self._owner_mailbox = sync.make_mailbox()
        # Guards the four fields below.
        self._lock = sync.make_lock()
        self._unclaimed = list(enumerate(calls))[::-1]
        self._helpers: set[int] = set()
        self.results: dict[int, T] = {}
        self.errors: dict[int, BaseException] = {}

    def work(self) -> None:
        while True:
            with self._lock:
                if not self._unclaimed:
                    return
                index, call = self._unclaimed.pop()
            try:
                result = self._context.copy().run(call)
            except BaseException as error:
                with self._lock:
                    self.errors[index] = error
                    self._unclaimed.clear()
            else:
                with self._lock:
                    self.results[index] = result

    def help(self) -> Released:
        # The caller of an enclosing job helps too, and an interrupt can reach that thread.
        sync.with_cleanup(self._join, self._leave)
        return ()

    def _join(self) -> None:
        with self._lock:
            if not self._unclaimed:
                return
            self._helpers.add(threading.get_ident())
        self._context.copy().run(self._settings.run, self.work)

    def _leave(self) -> None:
        with self._lock:
            self._helpers.discard(threading.get_ident())
            self._owner_mailbox.put(None)

    def finish(self) -> None:
        while True:
            with self._lock:
                self._unclaimed.clear()
                if not self._helpers:
                    return
            self._owner_mailbox.get()


def spread(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Make independent calls over the pool, and return their results in order.

    Each runs in a copy of the caller's context, under its `ThreadSettings`. Never waits for a
    permit, so it is safe under a parameter's lock.
    """
    if observer := spread_observer.get():
        calls = observer(calls)
    crew, job, batch = current_crew(), _enclosing_job.get(), _Batch(calls)
    helpers = min(len(calls), crew.workers) - 1

    def lead() -> None:
        if helpers > 0 and job is not None and job.crew is crew:
            job.share([batch.help] * helpers)  # The job's idle threads already hold the permits.
        elif helpers > 0:
            crew.request(batch.help, helpers)
        batch.work()

    def finish() -> None:
        crew.withdraw(batch.help)
        batch.finish()

    crew.run(partial(blas.single_threaded, partial(sync.with_cleanup, lead, finish)), wait=False)
    if batch.errors:
        errors, batch.errors = batch.errors, {}
        interrupts = (index for index in errors if not isinstance(errors[index], Exception))
        raise errors.pop(next(interrupts, min(errors)))
    return [batch.results[index] for index in range(len(calls))]
