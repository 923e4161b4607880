"""A network unrolled into a list of instructions, each with a known shape.

Once all further time steps would be alike, the list ends, and its last step is repeated for them.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from parallel_ad.architecture.architecture_file import Entry
from parallel_ad.architecture.wiring_file import AXES, Constant
from parallel_ad.arrays import Shape

#: The step, then the layer and the nested index as far as there are such loops.
Coordinates: TypeAlias = tuple[int, ...]


class Site(NamedTuple):
    """One run of one of the file's operations."""

    entry: Entry
    at: Coordinates

    def __str__(self) -> str:
        where = ", ".join(f"{axis} {k}" for axis, k in zip(AXES, self.at, strict=False))
        return f"operation {self.entry.id!r} at {where}"


class Read(NamedTuple):
    """An input or a weight, at one index of the axes that it is stacked on."""

    name: str
    position: Coordinates
    #: Whether the position's step advances with the reader's.
    moving: bool = False


class Earlier(NamedTuple):
    """Passes on what an operation gave in the step before."""

    id: str
    position: Coordinates


class GradientTap(NamedTuple):
    """Passes a value on, and collects its gradient in a slot."""

    slot: str
    position: Coordinates


#: None stacks its inputs.
Action: TypeAlias = Site | Read | Earlier | GradientTap | Constant | None


@dataclass(slots=True)
class NetworkInstruction:
    """An input is the number of the instruction that gives it."""

    action: Action
    inputs: tuple[int, ...]
    #: None if a fault kept it from being known.
    shape: Shape | None


class Repeat(NamedTuple):
    """The instructions from `start` to the end run for `step`, and for each step after it."""

    step: int
    start: int
    #: For each Earlier among them, the instruction that gives its value for the next step.
    carried: dict[int, int]


@dataclass
class NetworkPlan:
    steps: int
    instructions: list[NetworkInstruction] = field(default_factory=list)
    #: For each result slot, the instructions that fill it.
    results: dict[str, dict[Coordinates, int]] = field(default_factory=dict)
    #: For each gradient slot, the weight whose whole gradient it is, or else its own shape.
    gradients: dict[str, str | Shape] = field(default_factory=dict)
    #: Whether the wiring has a batch axis of its own, which leaves no room for the caller's.
    has_batch: bool = False
    repeat: Repeat | None = None

    def add(self, action: Action, inputs: tuple[int, ...], shape: Shape | None) -> int:
        """Append an instruction, and give its number."""
        self.instructions.append(NetworkInstruction(action, inputs, shape))
        return len(self.instructions) - 1

    def result_shape(self, slot: str) -> tuple[Shape, Shape]:
        """The axes that the slot is stacked on, and the shape of one result."""
        last, number = next(reversed(self.results[slot].items()))
        return (self.steps, *(k + 1 for k in last[1:])), self.instructions[number].shape or ()

    @cached_property
    def releases(self) -> list[list[int]]:
        """For each instruction, the values that can be freed after it."""
        last_reader = {x: k for k, each in enumerate(self.instructions) for x in each.inputs}
        kept = {x for filled in self.results.values() for x in filled.values()}
        kept.update(self.repeat.carried.values() if self.repeat else ())
        releases: list[list[int]] = [[] for _ in self.instructions]
        for value, reader in last_reader.items():
            if value not in kept:
                releases[reader].append(value)
        return releases
