"""What kernels are made of: `outputs[i, j] = form(*inputs[i, j])`, over all i and j.

An axis that a loop has taken keeps its place, with a length of 1.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from parallel_ad.arrays import DType, Shape
from parallel_ad.backends.cpu.codegen.elementwise import Form
from parallel_ad.backends.cpu.codegen.values import Scalar
from parallel_ad.backends.cpu.instructions.program import Routine


class Inside(NamedTuple):
    """In place of memory: whether the offset, an index along an axis, is from 0 up to `length`."""

    length: int


class Known(NamedTuple):
    """In place of memory: the bytes of a constant."""

    data: bytes


class Access(NamedTuple):
    """Offset and strides are in bytes."""

    memory: Hashable
    offset: int
    strides: Shape
    dtype: DType
    #: The lengths and strides of axes that the form indexes by itself.
    core: tuple[tuple[int, int], ...] = ()
    #: The loops around it, each with its stride.
    terms: tuple[tuple[Hashable, int], ...] = ()
    #: For an operand that the form reads only in a window: that window's bytes, from `offset`.
    window: tuple[int, int] | None = None

    @property
    def is_stored(self) -> bool:
        return type(self.memory) not in (Inside, Known)


class Reducer(NamedTuple):
    #: From the total so far, or None, and the operands, to the next total.
    step: Callable[..., Scalar]
    combine: Callable[[Scalar, Scalar], Scalar]
    identity: float
    #: The routine that combines the results of tiles.
    routine: Routine


class Statement(NamedTuple):
    """A form gets an operand with core axes or a window as a `Core`, such outputs last."""

    form: Form | Reducer
    shape: Shape
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    #: Roughly how many instructions the form takes.
    work: int = 1
    #: Whether a Reducer goes on from what its output holds.
    accumulates: bool = False
    #: Whether it accumulates across a vector's lanes, of which the last iteration repeats some.
    by_lanes: bool = False
    #: Whether it only starts or stores a total, and so stands for no instruction.
    is_extra: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operands(self) -> tuple[Access, ...]:
        return self.inputs + self.outputs

    def reduces(self, axis: int) -> bool:
        reducing = isinstance(self.form, Reducer) and self.shape[axis] > 1
        return reducing and not self.outputs[0].strides[axis]

    @property
    def kept_shape(self) -> Shape:
        return tuple([1 if self.reduces(axis) else n for axis, n in enumerate(self.shape)])

    def changed(self, shape: Shape, change: Callable[[Access], Access]) -> "Statement":
        inputs, outputs = tuple(map(change, self.inputs)), tuple(map(change, self.outputs))
        return self._replace(shape=shape, inputs=inputs, outputs=outputs)


class ControlFlow(NamedTuple):
    """A loop or a branch, as a `Control` describes it. `depth` names it in terms."""

    bodies: "tuple[tuple[Any, ...], ...]"
    branches: bool
    depth: int
    limit: int
    flag: Access | None
    counter: Access | None
    #: How many steps it takes between two checks for Ctrl-C: a power of two.
    poll_every: int

    @property
    def inputs(self) -> tuple[Access, ...]:
        own = () if self.flag is None else (self.flag,)
        return (*own, *[x for body in self.bodies for item in body for x in item.inputs])

    @property
    def outputs(self) -> tuple[Access, ...]:
        own = () if self.counter is None else (self.counter,)
        return (*own, *[x for body in self.bodies for item in body for x in item.outputs])

    @property
    def operands(self) -> tuple[Access, ...]:
        return self.inputs + self.outputs


Item: TypeAlias = Statement | ControlFlow


def with_accesses(item: Item, change: Callable[[Access], Access]) -> Item:
    if isinstance(item, Statement):
        return item.changed(item.shape, change)
    return item._replace(
        bodies=tuple([tuple([with_accesses(x, change) for x in body]) for body in item.bodies]),
        flag=item.flag and change(item.flag),
        counter=item.counter and change(item.counter),
    )


def replaced(values: Shape, axis: int, *new: int) -> Shape:
    return (*values[:axis], *new, *values[axis + 1 :])
