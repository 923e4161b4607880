"""Names the work of a call: its eager operations, and the routines of its plans."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from parallel_ad.backends.cpu import Task, cost_of
from parallel_ad.core.operation import Operation, name_of
from parallel_ad.core.tensor import Value
from parallel_ad.profiling.recorder import Span, Timeline, timed
from parallel_ad.runtime.context import context_variable

T = TypeVar("T")
_is_inside: ContextVar[bool] = context_variable("is_inside_an_operation", default=False)


class OperationWatcher:
    """It slows eager code, so the calls that it watches are used for nothing but names."""

    allows_plans = True

    def __init__(self) -> None:
        self.spans: list[Span] = []

    def forward(self, operation: Operation, inputs: Sequence[Value], run: Callable[[], T]) -> T:
        return self._outermost(name_of(operation), inputs, run)

    def backward(self, operation: Operation, grad: Value | None, run: Callable[[], T]) -> T:
        read = () if grad is None else (grad, *operation._saved)
        return self._outermost(f"{name_of(operation)}.backward", read, run)

    def _outermost(self, name: str, read: Sequence[object], run: Callable[[], T]) -> T:
        """Operations inside a rule count as part of it."""
        if _is_inside.get():
            return run()
        self.spans.append(span := Span(name))
        token = _is_inside.set(True)
        try:
            result = timed(span, run)
        finally:
            _is_inside.reset(token)
        span.bytes_moved = _bytes_in([read, result])
        return result


def _bytes_in(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    return int(value.size * value.dtype.itemsize) if hasattr(value, "dtype") else 0


def shares_of(task: Task) -> dict[str, float]:
    """The task's routines, each with its estimated share of the time, the largest first."""
    costs: Counter[str] = Counter()
    for step in task.instructions:
        costs[step.routine.__name__] += cost_of(step)  # type: ignore[assignment]
    total = sum(costs.values()) or 1
    return {name: cost / total for name, cost in costs.most_common()}


def title_of(span: Span) -> str:
    return ", ".join([*shares_of(span.planned)][:3]) if span.planned else span.name


def _accounted(timeline: Timeline, operations: Sequence[Span]) -> Iterator[Span]:
    """The spans that, without overlapping on any thread, account for the named work."""
    tasks = [x for job in timeline.jobs if not job.is_inner for x in job.tasks]
    named = [x for x in tasks if x.planned or x.bytes_moved]
    ends: dict[int, int] = {}
    for span in sorted([*operations, *named], key=lambda span: (span.start, -span.end)):
        if span.start >= ends.get(span.thread, 0):
            ends[span.thread] = span.end
            yield span


def time_by_name(timeline: Timeline, operations: Sequence[Span]) -> Counter[str]:
    spent: Counter[str] = Counter()
    for span in _accounted(timeline, operations):
        for name, share in (shares_of(span.planned) if span.planned else {span.name: 1}).items():
            spent[name] += round(share * span.duration)
    return spent


def bytes_moved(timeline: Timeline, operations: Iterable[Span]) -> int:
    tasks = [x for job in timeline.jobs if not job.is_inner for x in job.tasks]
    planned = sum(x.planned.bytes_moved if x.planned else x.bytes_moved for x in tasks)
    return planned + sum(span.bytes_moved for span in operations)
