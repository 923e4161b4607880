"""Predicts a call's time on any number of workers, by playing the scheduler's part on its Work.

It knows dependencies, durations, the GIL, and what it costs to hand a task over. It does not know
that cores share caches and memory bandwidth.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field

from parallel_ad.backends.cpu import HANDOVER_NS
from parallel_ad.profiling.model import Item, Work
from parallel_ad.runtime.tasks import WORTH_A_THREAD_NS

# Workers wake each other as a tree, of which each level takes this long if they are spinning, or
# asleep. benchmarks/scheduling.py times both. They spin as native/scheduler/scheduler.c says.
_RING_NS, _WAKE_NS, _SPIN_NS = 500.0, 20_000.0, 400_000.0
#: A worker's life. It yields the time at which it goes on, or None to wait until it is woken.
_Life = Generator[float | None, None, None]


@dataclass(eq=False)
class _Worker:
    life: _Life = field(init=False)
    #: At first, the call before has just ended.
    idle_since: float = 0.0
    #: A task that it was given while it waited.
    given: "tuple[_Job, int] | None" = None


@dataclass(eq=False)
class _Job:
    tasks: list[Item]
    leader: _Worker
    outer: "_Job | None"
    waiting: list[int]
    left: int
    #: A heap of the ready tasks, each with the worker that released it.
    ready: list[tuple[int, _Worker]] = field(default_factory=list)
    is_awaited: bool = False

    def is_within(self, other: "_Job | None") -> bool:
        return other in (None, self) or (self.outer is not None and self.outer.is_within(other))


def time_on(work: Work, workers: int) -> float:
    return _Simulation(work, workers).run()


class _Simulation:
    def __init__(self, work: Work, workers: int) -> None:
        self._now = self._gil_free = 0.0
        self._events: list[tuple[float, int, _Worker]] = []
        self._numbers = itertools.count()
        self._jobs: list[_Job] = []
        self._idle = deque(_Worker() for _ in range(min(workers, len(work.items)) - 1))
        for helper in self._idle:
            helper.life = self._work(helper, None)
        caller = _Worker()
        caller.life = self._perform(caller, work.root, None)
        self._resume(caller, 0.0)

    def run(self) -> float:
        while self._events:
            self._now, _, worker = heapq.heappop(self._events)
            if (moment := next(worker.life, None)) is not None:
                self._resume(worker, moment)
        return self._now

    def _resume(self, worker: _Worker, moment: float) -> None:
        heapq.heappush(self._events, (moment, next(self._numbers), worker))

    def _perform(self, worker: _Worker, item: Item, outer: _Job | None) -> _Life:
        for time, tasks in itertools.zip_longest(item.times, item.jobs):
            if item.holds_gil(time):
                self._gil_free = max(self._gil_free, self._now) + time
                yield self._gil_free
            else:
                yield self._now + time
            if tasks:
                job = _Job(tasks, worker, outer, [task.needs for task in tasks], len(tasks))
                self._jobs.append(job)
                self._release(worker, job, [k for k, task in enumerate(tasks) if not task.needs])
                yield from self._work(worker, job)
                self._jobs.remove(job)

    def _work(self, worker: _Worker, within: _Job | None) -> _Life:
        """Until that job has ended. A helper, who has none, goes on for ever."""
        while within is None or within.left:
            if worker.given is None and (delay := self._steal(worker, within)):
                yield self._now + delay
            if worker.given is None:
                worker.idle_since = self._now
                if within is None:
                    self._idle.appendleft(worker)
                else:
                    within.is_awaited = True
                yield None
                continue
            (job, position), worker.given = worker.given, None
            yield from self._perform(worker, task := job.tasks[position], job)
            for k in task.followers:
                job.waiting[k] -= 1
            self._release(worker, job, [k for k in task.followers if not job.waiting[k]])
            job.left -= 1
            if not job.left and job.is_awaited:
                job.is_awaited = False
                self._resume(job.leader, self._now + self._time_to_wake(job.leader))

    def _steal(self, worker: _Worker, within: _Job | None) -> float:
        """Gives it the most urgent task of the newest job. Returns what taking that costs."""
        for job in reversed(self._jobs):
            if job.ready and job.is_within(within):
                position, releaser = heapq.heappop(job.ready)
                worker.given = job, position
                return 0.0 if releaser is worker else _handover(job.tasks[position])
        return 0.0

    def _release(self, worker: _Worker, job: _Job, positions: list[int]) -> None:
        """The worker keeps the first, and others are woken for the rest."""
        worker.given = (job, positions[0]) if positions else None
        woken = 0
        for position in positions[1:]:
            if (other := self._someone_for(job)) is None:
                heapq.heappush(job.ready, (position, worker))
                continue
            other.given, woken = (job, position), woken + 1
            levels = (woken + 1).bit_length() - 1
            delay = levels * self._time_to_wake(other) + _handover(job.tasks[position])
            self._resume(other, self._now + delay)

    def _someone_for(self, job: _Job | None) -> _Worker | None:
        while job is not None and not job.is_awaited:
            job = job.outer
        if job is None:
            return self._idle.popleft() if self._idle else None
        job.is_awaited = False
        return job.leader

    def _time_to_wake(self, worker: _Worker) -> float:
        return _WAKE_NS if self._now - worker.idle_since > _SPIN_NS else _RING_NS


def _handover(task: Item) -> float:
    return WORTH_A_THREAD_NS / 2 if task.in_python else HANDOVER_NS
