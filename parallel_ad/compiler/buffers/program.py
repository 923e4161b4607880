"""The flat program that passes rewrite: a list of instructions, each after all that it reads.

Most buffers have one writer. Some are written in pieces, and an instruction that also reads its
output adds to the piece that earlier ones wrote. All writers come before any other reader.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.buffers.views import Buffer, View
from parallel_ad.kernels.kernel import Kernel, core_dimensions


@dataclass(eq=False)
class PythonCall:
    """Work with no native form. `function` maps the input arrays to a tuple of results."""

    function: Callable[..., tuple[Array, ...]]
    name: str
    cost: float
    #: A user's code may count or log its calls, so it runs even if its result is unused.
    always: bool = False
    signature = None

    @property
    def __name__(self) -> str:
        return self.name


Routine: TypeAlias = np.ufunc | Kernel | PythonCall


class Instruction:
    """`routine(*inputs, out=outputs)`. A ufunc's operands are already broadcast."""

    __slots__ = ("inputs", "outputs", "routine", "tile")

    def __init__(
        self,
        routine: Routine,
        inputs: tuple[View, ...],
        outputs: tuple[View, ...],
        tile: tuple[int, int] | None = None,
    ) -> None:
        self.routine = routine
        self.inputs = inputs
        self.outputs = outputs
        #: Which of how many blocks of rows this is, if a larger instruction was cut into them.
        self.tile = tile

    @property
    def operands(self) -> tuple[View, ...]:
        return self.inputs + self.outputs

    @property
    def loop_axes(self) -> int:
        """How many leading axes the routine loops over. The rest are its core dimensions."""
        cores = core_dimensions(self.routine.signature)
        return len(self.outputs[0].shape) - (len(cores[len(self.inputs)]) if cores else 0)

    def __str__(self) -> str:
        results = ", ".join(f"{view.dtype}{list(view.shape)}" for view in self.outputs)
        arguments = ", ".join(str(list(view.shape)) for view in self.inputs)
        return f"{self.routine.__name__}({arguments}) -> {results}"


Program: TypeAlias = list[Instruction]


def writers_of(program: Program) -> dict[Buffer, list[Instruction]]:
    writers: dict[Any, list[Instruction]] = {}
    for instruction in program:
        for view in instruction.outputs:
            writers.setdefault(view.buffer, []).append(instruction)
    return writers
