"""The flat program that passes rewrite: a list of instructions, each after all that it reads.

Most buffers have one writer. Some are written in pieces, and an instruction that also reads its
output adds to the piece that earlier ones wrote. All writers come before any other reader,
unless the buffer is *overwritten*: it then holds one version of an array after another, and every
instruction must keep its place between the writers.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.backends.cpu.instructions.views import Buffer, View
from parallel_ad.kernels.kernel import Kernel, core_dimensions

_STEP_NS, _GUESSED_STEPS = 20.0, 32


class _Routine:
    """Has the two attributes of a ufunc that every routine is asked for."""

    name: str
    signature = None

    @property
    def __name__(self) -> str:
        return self.name


@dataclass(eq=False)
class PythonCall(_Routine):
    """Work with no native form. `function` maps the input arrays to a tuple of results."""

    function: Callable[..., tuple[Array, ...]]
    name: str
    cost: float
    #: A user's code may count or log its calls, so it runs even if its result is unused.
    always: bool = False


class BodySlot(NamedTuple):
    """Where a nested plan's array lies: `start` bytes into an operand, `step` further each time.

    A carry has two slots, which swap after each step. Any other slot is its own partner.
    """

    operand: int
    start: int
    nbytes: int
    step: int
    partner: int
    dtype: DType


class Body(NamedTuple):
    """What a nested plan is made from. `externals` has the buffer of each slot but the first."""

    program: "Program"
    externals: list[Buffer]
    cost: float


@dataclass(eq=False)
class Control(_Routine):
    """Runs other plans. If it `branches`, the slot `flag` says whether the first or the second.

    A loop runs its one body: `limit` times, or while the flag is set, up to `limit` (-1: none).
    """

    name: str
    bodies: list[Body]
    #: The first is the plans' arena (the last output), the second the constants (the first input).
    slots: list[BodySlot]
    limit: int
    flag: int = -1
    #: The slot that gets the number of steps.
    counter: int = -1
    branches: bool = False
    #: The carries, if it is a scan that only adds to them.
    totals: list[View] | None = None
    #: How many instructions have these bodies.
    copies: int = 1
    #: The bodies' Plans (plan.py). They are made last, since generated code may take their place.
    parts: list[Any] = field(default_factory=list)

    @property
    def is_unbounded(self) -> bool:
        """Whether its time depends on values, and so has no limit that shapes could tell."""
        return (
            (self.flag >= 0 and not self.branches)
            or any(part.cost == math.inf for part in self.parts)
            or any(is_unbounded(body.program) for body in self.bodies)
        )

    @property
    def expected_steps(self) -> int:
        return self.limit if self.flag < 0 or self.branches else _GUESSED_STEPS

    @property
    def cost(self) -> float:
        planned = [sum(task.cost for task in part.tasks) for part in self.parts]
        costs = [cost + _STEP_NS for cost in planned or [body.cost for body in self.bodies]]
        return max(costs) * (1 if self.branches else self.expected_steps)


@dataclass(eq=False)
class MachineCode:
    """A function in memory. Whatever may call `address` must hold this, which keeps it there."""

    address: int


@dataclass(eq=False)
class Generated(_Routine):
    """Machine code that does the work of several instructions, or of one tile of them.

    It takes `count` turns of its outermost loop, from `start`, and stays within its operands.
    """

    name: str
    code: MachineCode
    count: int
    start: int
    cost: float
    #: How many of the first inputs it does not get. They repeat outputs that others wrote before.
    awaited: int
    is_unbounded: bool
    #: Workers may share its turns by multiples of this. What is left over goes with the last.
    unit: int
    #: For each operand that it gets, the bytes from one unit's part to the next.
    steps: Shape
    #: Whether each unit leaves its own partial results of a reduction.
    has_totals: bool
    #: The size of its last output, if that is only working memory.
    workspace: int


@dataclass(frozen=True)
class PaddedCopy(_Routine):
    """`window(source, otherwise)`: `source` in the box from `corner` on, else `otherwise`.

    It exists only on the way to generated code.
    """

    corner: Shape
    name = "window"


Routine: TypeAlias = np.ufunc | Kernel | PythonCall | Control | Generated | PaddedCopy


@dataclass(eq=False, slots=True)
class Instruction:
    """`routine(*inputs, out=outputs)`. A ufunc's operands are already broadcast."""

    routine: Routine
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    #: Which of how many blocks of rows this is, if a larger instruction was cut into them.
    tile: tuple[int, int] | None = None

    def on(self, operands: Iterable[View], tile: tuple[int, int] | None = None) -> "Instruction":
        """The same routine on other inputs and outputs."""
        views, count = tuple(operands), len(self.inputs)
        return Instruction(self.routine, views[:count], views[count:], tile)

    @property
    def operands(self) -> tuple[View, ...]:
        return self.inputs + self.outputs

    @property
    def loop_axes(self) -> int:
        """How many leading axes the routine loops over. The rest are its core dimensions."""
        cores = core_dimensions(self.routine.signature)
        return len(self.outputs[0].shape) - (len(cores[len(self.inputs)]) if cores else 0)

    @property
    def stands_alone(self) -> bool:
        """Whether it is never cut into tiles, and makes a task of its own."""
        return isinstance(self.routine, PythonCall | Control)

    def __str__(self) -> str:
        if isinstance(control := self.routine, Control):
            return f"scan of {control.limit} steps" if control.name == "scan" else control.name
        if isinstance(self.routine, Generated):
            return self.routine.name
        results = ", ".join(f"{view.dtype}{list(view.shape)}" for view in self.outputs)
        arguments = ", ".join(str(list(view.shape)) for view in self.inputs)
        return f"{self.routine.__name__}({arguments}) -> {results}"


Program: TypeAlias = list[Instruction]


def writers_of(program: Program) -> dict[Buffer, list[Instruction]]:
    writers: dict[Buffer, list[Instruction]] = {}
    for instruction in program:
        for view in instruction.outputs:
            writers.setdefault(view.buffer, []).append(instruction)
    return writers


def overwritten_in(program: Program) -> set[Buffer]:
    """The buffers that are written after an instruction has read them for some other result."""
    read, found = set[Buffer](), set[Buffer]()
    for step in program:
        written = {view.buffer for view in step.outputs}
        found |= written & read
        read.update([view.buffer for view in step.inputs if view.buffer not in written])
    return found


def is_unbounded(program: Program) -> bool:
    routines = (step.routine for step in program)
    return any(x.is_unbounded for x in routines if isinstance(x, Control | Generated))
