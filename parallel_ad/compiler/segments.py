"""A traced function is a list of pure segments, with an effect between each and the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.compiler.buffers.plan import Plan, Values
from parallel_ad.compiler.buffers.program import Program
from parallel_ad.compiler.buffers.views import Buffer, View
from parallel_ad.compiler.sources import packed
from parallel_ad.errors import TraceError
from parallel_ad.graph.effects import read_together
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.tensor import Tensor
from parallel_ad.threads.crew import Crew

#: A closed-over Tensor, or the position of one among the call's arguments.
Source = Tensor | int


class Effect(NamedTuple):
    """`action(*sources' Tensors, *operands)`, where a View among the operands means its array."""

    action: Callable[..., object]
    operands: Sequence[Any]
    sources: Sequence[Source] = ()


@dataclass(eq=False)
class Segment:
    #: The closed-over Tensors that it reads, and the view that each one's data must match.
    tensors: list[Tensor] = field(default_factory=list)
    tensor_views: list[View] = field(default_factory=list)
    reads: list[tuple[Callable[[], Array], View]] = field(default_factory=list)
    program: Program = field(default_factory=list)
    effect: Effect | None = None
    #: The external buffers that it writes, as the arrays to make for them.
    results: list[tuple[Buffer, Shape, DType]] = field(default_factory=list)
    plan: Plan | None = None

    def prepare(self, exported: dict[Buffer, View]) -> None:
        written = {view.buffer: None for step in self.program for view in step.outputs}
        for buffer in written:
            if view := exported.get(buffer):
                self.results.append((buffer, view.shape, view.dtype))
            elif buffer.external and buffer.nbytes:
                self.results.append((buffer, (buffer.nbytes,), np.dtype(np.uint8)))
        plan = Plan(self.program) if self.program else None
        self.plan, self.program = plan if plan and plan.tasks else None, []

    def compute(self, values: Values, crew: Crew) -> None:
        if self.tensors:
            for view, array in zip(self.tensor_views, read_together(self.tensors), strict=True):
                if array.shape != view.shape or array.dtype != view.dtype:
                    raise TraceError("A Parameter changed shape or dtype during a call under jit.")
                values[view.buffer] = packed(array)
        for source, view in self.reads:
            if view.buffer not in values:
                values[view.buffer] = packed(np.asarray(source(), view.dtype).reshape(view.shape))
        empty = np.empty
        for buffer, shape, dtype in self.results:
            values[buffer] = empty(shape, dtype)
        if self.plan is None:
            return
        if (replayed := getattr(current_mode().watcher, "replayed", None)) is None:
            self.plan.run(values, crew)
        else:
            timeline = np.zeros((len(self.plan.tasks), 3), np.int64)
            self.plan.run(values, crew, timeline)
            replayed(self.plan.tasks, timeline, self.plan.schedule.parallel)

    def take_effect(self, values: Values, arguments: Sequence[Any]) -> None:
        if (effect := self.effect) is not None:
            effect.action(
                *resolve(effect.sources, arguments),
                *[values[x.buffer] if type(x) is View else x for x in effect.operands],
            )


def resolve(sources: Sequence[Source], arguments: Sequence[Any]) -> list[Tensor]:
    return [arguments[source] if isinstance(source, int) else source for source in sources]
