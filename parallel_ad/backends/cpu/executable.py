"""A Graph, compiled for the CPU: a function from arrays to new arrays."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Array, DType, Shape, packed
from parallel_ad.backends.cpu.instructions.costs import is_mostly_shared
from parallel_ad.backends.cpu.instructions.views import BYTE, Buffer, View, external
from parallel_ad.backends.cpu.plan import Plan, Values
from parallel_ad.backends.cpu.stages import Stage, compile_stages, key_of
from parallel_ad.core.tensor import Tensor
from parallel_ad.ir.graph import Graph, leading_to, split
from parallel_ad.kernels.memory import recycling
from parallel_ad.runtime.engine import current_scheduler
from parallel_ad.state.frozen import StayPacked, is_kept_for_plans


class NativeStage(NamedTuple):
    """How native/python/replay.c runs an Executable, on the numbered arrays of a whole call."""

    #: The arrays to allocate first, and their numbers.
    layouts: tuple[tuple[Shape, DType], ...] = ()
    made: Sequence[int] = ()
    operands: Sequence[int] = ()
    #: A native Plan, or a function of the operands.
    runner: object = None
    width: int = 1
    cost: float = 0.0


class Executable:
    """`frozen` has the inputs, by position, that are frozen Parameters."""

    def __init__(self, graph: Graph, frozen: Mapping[int, Tensor]) -> None:
        views = [external(var.shape, var.dtype) for var in graph.inputs]
        matrices, kept = {views[k]: w for k, w in frozen.items()}, []

        def keep(matrix: View) -> bool:
            if matrix not in matrices or not is_kept_for_plans(matrices[matrix]):
                return False
            kept.append(matrices[matrix])
            return True

        given = dict(zip(graph.inputs, views, strict=True))
        (self._stage,), self._fixed = compile_stages([(graph, ())], given, keep if frozen else None)
        self._inputs = list(map(key_of, views))
        # A plan lists a buffer for each Python object among its operands, though it never reads it.
        objects = [x for x in (*self._inputs, *self._stage.leaving) if type(x) is View]
        self._fixed |= {x.buffer: np.empty(x.buffer.nbytes, np.uint8) for x in objects}
        self.calls_python = bool(self._stage.plan and self._stage.plan.calls_python)
        #: If it reads the packed copies of frozen matrices: whether those are still valid.
        self.stays_packed = StayPacked(kept) if kept else None

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return _run(self._stage, dict(self._fixed), self._inputs, arrays)

    def listing(self) -> Iterable[str]:
        """Its tasks and their instructions, as lines of text."""
        return list_plan(self._stage.plan, "segment") if self._stage.plan else ()

    @staticmethod
    def mostly_run_eager_kernels(executables: Iterable["Executable"], operations: int) -> bool:
        """Whether their time goes to the kernels that so many eager operations would call too."""
        tasks = [task for x in executables if x._stage.plan for task in x._stage.plan.tasks]
        return is_mostly_shared([x for task in tasks for x in task.instructions], operations)

    def native_stage(
        self, inputs: Sequence[int], outputs: Sequence[int], add: Callable[[Array | None], int]
    ) -> NativeStage:
        """Given the numbers of its arrays. `add` numbers a constant, or for None a temporary."""
        stage = self._stage
        numbers = dict(zip(self._inputs, inputs, strict=True))
        numbers.update(zip(stage.leaving, outputs, strict=False))

        def number_of(key: Buffer | None) -> int:
            if key is None:
                return add(np.empty(0, np.uint8))
            if key not in numbers:
                numbers[key] = add(self._fixed.get(key))
            return numbers[key]

        written, plan = list(stage.written), stage.plan
        arena = Buffer(plan.memory.arena_bytes) if plan and plan.memory.arena_bytes else None
        written += [(arena, (arena.nbytes,), BYTE)] if arena else []
        layouts = tuple([(tuple(shape), dtype) for _, shape, dtype in written])
        made = [number_of(key) for key, *_ in written]
        if plan is None:
            return NativeStage(layouts, made)
        operands = list(map(number_of, [arena, *plan.externals]))
        runner = plan.runner if plan.needs_no_python else plan.run_on
        return NativeStage(layouts, made, operands, runner, plan.width, plan.cost)


class SplitExecutable:
    """A Graph that is run in two calls, as a forward pass and its backward pass are.

    `start` takes the first `inputs` of its inputs, and gives the first `outputs` of its outputs.
    """

    def __init__(self, graph: Graph, inputs: int, outputs: int) -> None:
        early, late = split(graph.outputs, outputs)
        always = [y for step in graph.steps if step.runs_unused for y in step.outputs]
        first = leading_to([*early, *always], graph.steps)
        made = Graph((), first, ()).makers()
        second = [step for step in graph.steps if made.keys().isdisjoint(step.outputs)]
        read = Graph((), second, late).read()
        kept = [var for var in made if var in read]
        parts = [
            (Graph(graph.inputs[:inputs], first, [*early, *kept]), kept),
            (Graph([*graph.inputs, *kept], second, late), []),
        ]
        views = {var: external(var.shape, var.dtype) for var in graph.inputs}
        self._inputs = list(map(key_of, views.values()))
        self._early_inputs = self._inputs[:inputs]
        self._stages, self._fixed = compile_stages(parts, views)
        plan = self._stages[1].plan
        needed_late = {*(plan.externals if plan else ()), *self._stages[1].leaving}
        #: The positions of the inputs whose values `finish` does not read.
        self.unread_late = [k for k, key in enumerate(self._early_inputs) if key not in needed_late]

    def start(self, arrays: Sequence[Array]) -> tuple[list[Array], Values]:
        """Also returns what `finish` needs, apart from the inputs."""
        values = dict(self._fixed)
        results = _run(self._stages[0], values, self._early_inputs, arrays)
        for key in self._early_inputs:
            del values[key]
        return results, values

    def finish(self, kept: Values, arrays: Sequence[Array]) -> list[Array]:
        """Takes all the inputs, and gives the remaining outputs."""
        return _run(self._stages[1], dict(kept), self._inputs, arrays)


def _run(
    stage: Stage, values: Values, keys: Sequence[Buffer | View], arrays: Sequence[Array]
) -> list[Array]:
    values.update(zip(keys, map(packed, arrays), strict=True))
    with recycling():
        return current_scheduler().with_permit(lambda: stage.run(values))


def list_plan(plan: Plan, title: str) -> Iterator[str]:
    urgency = max([task.urgency for task in plan.tasks], default=0.0)
    yield (
        f"{title}: {sum(len(task.instructions) for task in plan.tasks)} instructions in "
        f"{len(plan.tasks)} tasks, {'in parallel' if plan.parallel else 'on one thread'}; "
        f"estimated work {sum(task.cost for task in plan.tasks) / 1000:.0f} us, critical path "
        f"{urgency / 1000:.0f} us; arena {plan.memory.arena_bytes / 1024:.0f} KiB, "
        f"scratch {plan.memory.scratch_bytes / 1024:.0f} KiB a thread"
    )
    for task in plan.tasks:
        after = ", ".join(map(str, sorted(needed.number for needed in task.needs)))
        yield (
            f"  task {task.number}: {task.cost / 1000:.1f} us"
            + (", in Python" if task.in_python else "")
            + (f", after {after}" if after else "")
        )
        yield from (f"    {step}" for step in task.instructions)
        if (control := task.control) is not None:
            titles = ("if true", "if false") if control.branches else ("body",)
            for part, name in zip(control.parts, titles, strict=False):
                yield textwrap.indent("\n".join(list_plan(part, name)), "      ")
