"""Records the jobs and tasks of one call, on the path that the call takes without the profiler."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.backends.cpu import Task, tasks_by_runner
from parallel_ad.native import extension
from parallel_ad.runtime import observing
from parallel_ad.runtime.context import context_variable
from parallel_ad.runtime.observing import Released, task_observer

T = TypeVar("T")
#: The most native jobs and tasks that are noted in one call. The rest count as one worker's.
MOST_ROWS = 1 << 17
_COLUMNS = 6  # A LogRow of native/scheduler/scheduler.h.


@dataclass(eq=False, slots=True)
class Span:
    """Times are in nanoseconds."""

    name: str
    start: int = 0
    end: int = 0
    thread: int = 0
    #: The tasks of its job that must end before this one can start.
    needs: Sequence["Span"] = ()
    #: For a task of a plan.
    planned: Task | None = None
    bytes_moved: int = 0

    @property
    def duration(self) -> int:
        return self.end - self.start


@dataclass(eq=False, slots=True)
class Job:
    """Tasks that were handed to the scheduler together. Each comes after those that it needs."""

    tasks: list[Span] = field(default_factory=list)
    overlaps: bool = True
    in_python: bool = False
    #: Whether its tasks are the pieces of one kernel, or the steps of a loop in another plan.
    is_inner: bool = False


@dataclass
class Timeline:
    start: int
    end: int
    jobs: list[Job]


_running: ContextVar[Span | None] = context_variable("running_task", default=None)


def timed(span: Span, run: Callable[[], T]) -> T:
    span.thread, span.start = threading.get_ident(), time.monotonic_ns()
    try:
        return run()
    finally:
        span.end = time.monotonic_ns()


class _PythonTasks:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.jobs: list[Job] = []
        self._reports: dict[Hashable, list[Span]] = {}
        #: For a running task, the others that what it releases must wait for.
        self._joined: dict[Span, list[Span]] = {}

    def watched_calls(self, calls: Sequence[Callable[[], T]]) -> Sequence[Callable[[], T]]:
        self.jobs.append(job := Job([Span("tile") for _ in calls], in_python=True))
        return [partial(timed, span, call) for span, call in zip(job.tasks, calls, strict=True)]

    def watched_tasks(self, first: Released) -> Released:
        self.jobs.append(job := Job(in_python=True))
        return [(partial(self._run, job, [], task), cost) for task, cost in first]

    def _run(self, job: Job, needs: list[Span], task: observing.Task) -> Released:
        job.tasks.append(span := Span("task", needs=needs))
        token = _running.set(span)
        try:
            released = timed(span, task)
        finally:
            _running.reset(token)
        needs = [span, *self._joined.pop(span, ())]
        return [(partial(self._run, job, needs, task), cost) for task, cost in released]

    def describe(self, task: Task) -> None:
        if (span := _running.get()) is not None and span.planned is None:
            span.planned = task

    def note_report(self, counter: Hashable, is_last: bool) -> None:
        if (span := _running.get()) is None:
            return
        if is_last:
            self._joined.setdefault(span, []).extend(self._reports.pop(counter, ()))
        else:
            self._reports.setdefault(counter, []).append(span)


class Recorder:
    def __init__(self) -> None:
        self._rows = np.zeros((MOST_ROWS, _COLUMNS), np.int64)

    def record(self, call: Callable[[], object], workers: int, alone: bool = True) -> "Recording":
        """If `alone`, one thread does the work, cut as it would be for so many `workers`."""
        python, subjects, whole = _PythonTasks(workers), list[Any](), Span("call")
        token = task_observer.set(python)
        try:
            work = partial(timed, whole, call)
            used = extension.with_log(work, self._rows, subjects, workers if alone else 0)
        finally:
            task_observer.reset(token)
        rows = self._rows[:used].copy()
        self._rows[:used] = 0
        return Recording(whole, python.jobs, rows, subjects, used > MOST_ROWS)


@dataclass
class Recording:
    """The raw notes. They are read later, so that the next call finds the caches as they were."""

    whole: Span
    python_jobs: list[Job]
    rows: Array
    subjects: list[Any]
    is_cut_short: bool

    def timeline(self) -> Timeline:
        jobs = [job for job in (*self.python_jobs, *self._native_jobs()) if _has_ended(job)]
        return Timeline(self.whole.start, self.whole.end, jobs)

    def _native_jobs(self) -> Iterator[Job]:
        outer = {id(subject): subject for subject in self.subjects}
        plans: dict[int, Sequence[Task]] = {}
        for subject in outer.values():
            plans |= tasks_by_runner(subject) if hasattr(subject, "routines") else {}
        rows, at = self.rows.tolist(), 0
        while at < len(rows) and rows[at][1]:
            address, *_, count, nbytes = rows[at]
            name = subject if isinstance(subject := outer.get(address), str) else "piece"
            own, at = rows[at + 1 : at + 1 + abs(count)], at + 1 + abs(count)
            spans = [Span(name, x[1], x[2], x[3], bytes_moved=nbytes // len(own)) for x in own]
            for span, task in zip(spans, plans.get(address, ()), strict=False):
                span.planned, span.needs = task, [spans[x.number] for x in task.needs]
            yield Job(spans, overlaps=count > 0, is_inner=address not in outer)


def _has_ended(job: Job) -> bool:
    """A job that failed, with an error that the function caught, counts as one worker's."""
    return bool(job.tasks) and all(span.end for span in job.tasks)
