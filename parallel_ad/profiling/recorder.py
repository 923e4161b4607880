"""Records one call of a function as spans of work."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeVar

from parallel_ad.arrays import Array
from parallel_ad.backends.cpu import Task, cost_of
from parallel_ad.core.mode import changed_mode
from parallel_ad.core.operation import Operation, name_of
from parallel_ad.core.outputs import Output
from parallel_ad.core.tensor import Value
from parallel_ad.runtime.context import context_variable
from parallel_ad.runtime.observing import Calls, spread_observer

T = TypeVar("T")
Kind = Literal["forward", "backward", "tile", "task", "python task"]


@dataclass(eq=False)
class Span:
    """Times are in nanoseconds."""

    name: str
    kind: Kind
    start: int = 0
    end: int = 0
    thread: int = 0
    #: The spans that must end before this one can start.
    needs: list["Span"] = field(default_factory=list)
    #: The tiles that it spread over the pool, one list for each time that it did.
    tiles: list[list["Span"]] = field(default_factory=list)
    #: For a compiled task: its routines, and each one's estimated share of the time.
    shares: dict[str, float] = field(default_factory=dict)

    @property
    def duration(self) -> int:
        return self.end - self.start


@dataclass
class Timeline:
    start: int
    end: int
    spans: list[Span]


@dataclass(eq=False)
class _OperationSpans:
    """Of one eager operation: who uses its result, and the spans of its backward so far."""

    consumers: list["_OperationSpans"] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)


_enclosing: ContextVar[Span | None] = context_variable("enclosing_span", default=None)


def _spans_of(operation: Operation) -> _OperationSpans:
    own: _OperationSpans = vars(operation).setdefault("_profiled", _OperationSpans())
    return own


class _SpanRecorder:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.replays: list[tuple[Sequence[Task], Array, bool]] = []

    def _time(self, span: Span, run: Callable[[], T]) -> T:
        token = _enclosing.set(span)
        span.thread, span.start = threading.get_ident(), time.monotonic_ns()
        try:
            return run()
        finally:
            span.end = time.monotonic_ns()
            _enclosing.reset(token)

    def _outermost(self, span: Span, run: Callable[[], T]) -> T:
        """Operations inside a rule or a tile count as part of it."""
        if _enclosing.get() is not None:
            return run()
        self.spans.append(span)
        return self._time(span, run)

    def forward(self, operation: Operation, inputs: Sequence[Value], run: Callable[[], T]) -> T:
        for value in inputs:
            node = getattr(value, "_node", None)
            if node is not None and isinstance(node.operation, Output):
                node = node.edges[0]
            if node is not None and node.operation is not None:
                _spans_of(node.operation).consumers.append(_spans_of(operation))
        return self._outermost(Span(name_of(operation), "forward"), run)

    def backward(self, operation: Operation, grad: Value | None, run: Callable[[], T]) -> T:
        own, span = _spans_of(operation), Span(f"{name_of(operation)}.backward", "backward")
        if grad is None:  # One of the functions that the rule returned.
            span.needs = own.spans[:1]
        else:
            span.needs = [other for consumer in own.consumers for other in consumer.spans]
            own.spans = []
        own.spans.append(span)
        return self._outermost(span, run)

    def spread(self, calls: Calls) -> Calls:
        parent = _enclosing.get()
        if parent is not None and parent.kind == "tile":
            return calls
        tiles = [Span(f"{parent.name} tile" if parent else "tile", "tile") for _ in calls]
        if parent is None:
            self.spans += tiles
        else:
            parent.tiles.append(tiles)
        return [partial(self._time, tile, call) for tile, call in zip(tiles, calls, strict=True)]

    def replayed(self, tasks: Sequence[Task], timeline: Array, parallel: bool) -> None:
        if _enclosing.get() is None:
            self.replays.append((tasks, timeline, parallel))


def _spans_of_replay(tasks: Sequence[Task], timeline: Array, parallel: bool) -> list[Span]:
    spans = []
    for task, (start, end, thread) in zip(tasks, timeline.tolist(), strict=True):
        shares: dict[str, float] = {}
        for step in task.instructions:
            name = step.routine.__name__
            shares[name] = shares.get(name, 0) + cost_of(step) / task.cost
        name = ", ".join(sorted(shares, key=lambda name: -shares[name])[:3])
        kind: Kind = "python task" if task.in_python else "task"
        spans.append(Span(name, kind, start, end, thread, shares=shares))
        spans[-1].needs = [spans[needed.number] for needed in task.needs]
    if not parallel:
        spans.sort(key=lambda span: span.start)
        for earlier, later in itertools.pairwise(spans):
            later.needs = [earlier]
    return spans


def record(call: Callable[[], object]) -> Timeline:
    recorder = _SpanRecorder()
    token = spread_observer.set(recorder.spread)
    try:
        with changed_mode(watcher=recorder):
            start = time.monotonic_ns()
            call()
            end = time.monotonic_ns()
    finally:
        spread_observer.reset(token)
    # Converted only now, so that the time this takes is not counted as the function's.
    spans = recorder.spans + [s for replay in recorder.replays for s in _spans_of_replay(*replay)]
    return Timeline(start, end, sorted((s for s in spans if s.end), key=lambda span: span.start))
