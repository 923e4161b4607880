"""The work of one call as a tree: a task computes, and now and then leads a job of other tasks.

All that the calling thread does outside any job is the root's own time, which nobody shares.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.profiling.recorder import Job, Span, Timeline
from parallel_ad.runtime.tasks import WORTH_A_THREAD_NS


@dataclass(eq=False, slots=True)
class Item:
    """A task. It spends its own `times` before, between and after its `jobs`."""

    times: list[float] = field(default_factory=list)
    jobs: list[list["Item"]] = field(default_factory=list)
    #: Within its job: how many tasks it waits for, and the positions of those that wait for it.
    needs: int = 0
    followers: list[int] = field(default_factory=list)
    in_python: bool = False
    #: A stretch of a Python task that is this long is taken to be in NumPy, without the GIL.
    gil_limit: float = WORTH_A_THREAD_NS

    def holds_gil(self, nanoseconds: float) -> bool:
        return self.in_python and nanoseconds < self.gil_limit


class Work:
    """From a timeline on one worker."""

    def __init__(self, timeline: Timeline) -> None:
        #: The root first, and each task before those of its jobs.
        self.items: list[Item] = []
        whole = Span("call", timeline.start, timeline.end)
        # Without C, a function that activates an Engine of its own still has helpers.
        alone = [job for job in timeline.jobs if len({task.thread for task in job.tasks}) == 1]
        self._led_by = _leaders(whole, [job for job in alone if job.overlaps])
        self.root = self._item(whole, whole.start, in_python=False)
        del self._led_by

    def _item(self, span: Span, start: int, in_python: bool) -> Item:
        """From `start` on, which counts the scheduler's own time since the task before."""
        self.items.append(item := Item(in_python=in_python))
        for job in self._led_by.get(span, ()):
            in_order = sorted(job.tasks, key=lambda task: task.start)
            item.times.append(in_order[0].start - start)
            made, start = {}, in_order[0].start
            for task in in_order:
                in_python = job.in_python or bool(task.planned and task.planned.in_python)
                made[task], start = self._item(task, start, in_python), task.end
            for position, task in enumerate(job.tasks):
                for needed in {*task.needs} & made.keys():
                    made[needed].followers.append(position)
                    made[task].needs += 1
            item.jobs.append([made[task] for task in job.tasks])
        item.times.append(span.end - start)
        return item

    def set_gil_limit(self, nanoseconds: float) -> None:
        for item in self.items:
            item.gil_limit = nanoseconds

    @property
    def total(self) -> float:
        return sum(sum(item.times) for item in self.items)

    @property
    def serial(self) -> float:
        """What only one thread can do at a time."""
        held = sum(time for item in self.items for time in item.times if item.holds_gil(time))
        return sum(self.root.times) + held

    def critical_path(self) -> float:
        lengths: dict[Item, float] = {}
        for item in reversed(self.items):
            lengths[item] = sum(item.times)
            for job in item.jobs:
                starts = [0.0] * len(job)
                for position, task in enumerate(job):
                    for k in task.followers:
                        starts[k] = max(starts[k], starts[position] + lengths[task])
                lengths[item] += max(x + lengths[task] for x, task in zip(starts, job, strict=True))
        return lengths[self.root]


def _leaders(whole: Span, jobs: Sequence[Job]) -> dict[Span, list[Job]]:
    """The jobs that each task led. On one worker, those are the ones that ran during it."""
    job_of = {task: job for job in jobs for task in job.tasks}
    led: dict[Span, list[Job]] = {}
    around, seen = [whole], set[Job]()
    for task in sorted(job_of, key=lambda task: (task.start, -task.end)):
        while len(around) > 1 and around[-1].end <= task.start:
            around.pop()
        if (job := job_of[task]) not in seen:
            seen.add(job)
            led.setdefault(around[-1], []).append(job)
        around.append(task)
    return led


def typical(timelines: Iterable[Timeline]) -> list[Work]:
    """One for each. Calls that did the same tasks share the median of each time, so that a task
    which the system happened to interrupt does not pass for a long one."""
    alike: dict[object, tuple[Work, list[Array]]] = {}
    for work in map(Work, timelines):
        shape = tuple([(*map(len, item.jobs), -item.needs) for item in work.items])
        times = np.array([time for item in work.items for time in item.times])
        alike.setdefault(shape, (work, []))[1].append(times)
    for work, rows in alike.values():
        medians = iter(np.median(rows, axis=0).tolist())
        for item in work.items:
            item.times = [next(medians) for _ in item.times]
    return [work for work, rows in alike.values() for _ in rows]
