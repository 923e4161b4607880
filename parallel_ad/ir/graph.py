"""A Graph is a pure function: a list of Steps, each of which applies one Operation to Vars."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, NamedTuple, TypeAlias, TypeGuard, TypeVar, cast

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.operation import Operation
from parallel_ad.core.tensor import Tensor, Value

T = TypeVar("T")
NUMERIC = np.ndarray, np.generic, int, float, complex
#: One flag for each input, or for each output.
Mask: TypeAlias = tuple[bool, ...]
#: The keyword arguments that an Operation is made with.
Settings: TypeAlias = dict[str, Any]
#: What an Operation gives in a recording.
Results: TypeAlias = Tensor | tuple[Tensor, ...]
#: A gradient for each of several values, where None means zero.
Grads: TypeAlias = Sequence[Value | None]


class Var:
    """A value of a Graph, of which only the shape and dtype are known."""

    __slots__ = ("dtype", "sample", "shape")

    def __init__(self, shape: Shape, dtype: DType, sample: Array | None = None) -> None:
        self.shape = shape
        self.dtype = dtype
        #: For a boolean index, the value that it was recorded with, on which shapes depend.
        self.sample = sample

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_inexact(self) -> bool:
        return self.dtype.kind in "fc"

    def twin(self) -> "Var":
        return Var(self.shape, self.dtype, self.sample)

    def placeholder(self) -> Array:
        """An array to record with, where the real value is not known."""
        return np.zeros(self.shape, self.dtype)


class Literal(Var):
    """A scalar, an array that never changes, or any other object. No Step defines it."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        array = np.asarray(value if isinstance(value, NUMERIC) else None)
        super().__init__(array.shape, array.dtype)
        self.value: Any = value


class Step(NamedTuple):
    """`outputs = kind.apply(*inputs, **settings)`."""

    kind: type[Operation]
    settings: Settings
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]

    def operation(self) -> Operation:
        """A fresh Operation, whose `forward` has not run."""
        operation = self.kind(**self.settings)
        operation._settings = self.settings
        return operation

    @property
    def runs_unused(self) -> bool:
        """A user's Operation may count or log its calls, so it runs even if nothing needs it."""
        return getattr(self.kind, "runs_unused", False)

    def graphs(self) -> list["Graph"]:
        return [value for value in self.settings.values() if type(value) is Graph]

    def all_steps(self) -> "Iterator[Step]":
        """Itself, and the Steps of the Graphs within it."""
        yield self
        for graph in self.graphs():
            yield from graph.all_steps()

    def with_graphs(self, rewrite: "Callable[[Graph], Graph]") -> "Step":
        inner = {name: rewrite(x) for name, x in self.settings.items() if type(x) is Graph}
        return self._replace(settings=self.settings | inner) if inner else self

    def reading(self, replaced: Mapping[Var, Var]) -> "Step":
        """The same Step with some of its inputs replaced."""
        if replaced.keys().isdisjoint(self.inputs):
            return self
        inputs = tuple([replaced.get(var, var) for var in self.inputs])
        for old, new in zip(self.inputs, inputs, strict=True):
            if old.sample is not None and new.sample is None:
                new.sample = old.sample
        return Step(self.kind, self.settings, inputs, self.outputs)


@dataclass(eq=False)
class Graph:
    """Never changed once it is made, so threads and other Graphs can share it and its parts."""

    inputs: Sequence[Var]
    steps: Sequence[Step]
    outputs: Sequence[Var]
    _derived: dict[Hashable, object] = field(default_factory=dict, init=False, repr=False)

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """Cache `make()`, such as this Graph's pullback, by key. Racing threads get one result."""
        if key not in self._derived:
            self._derived.setdefault(key, make())
        return cast(T, self._derived[key])

    def giving(self, outputs: Iterable[Var]) -> "Graph":
        return Graph(self.inputs, self.steps, tuple(outputs))

    def taking(self, values: Sequence[Var]) -> "Graph":
        """The Graph that takes these results as further inputs, and no longer makes them."""
        taken, steps = set(values), []
        for step in self.steps:
            outputs = tuple([y.twin() if y in taken else y for y in step.outputs])
            steps.append(step._replace(outputs=outputs))
        return Graph([*self.inputs, *values], leading_to(self.outputs, steps), self.outputs)

    def with_constants(self, values: Sequence[object]) -> "Graph":
        """The Graph whose first inputs always have these values."""
        fixed: dict[Var, Var] = dict(zip(self.inputs, map(Literal, values), strict=False))
        if not fixed:
            return self
        steps = [step.reading(fixed) for step in self.steps]
        return Graph(self.inputs[len(fixed) :], steps, [fixed.get(y, y) for y in self.outputs])

    @property
    def calls_users(self) -> bool:
        """Whether it runs the `forward` or the rule of a user's Operation."""
        return any(hasattr(step.kind, "calls_users") for step in self.all_steps())

    def __repr__(self) -> str:
        return f"<Graph of {len(self.steps)} steps>"

    def read(self) -> set[Var]:
        return {var for step in self.steps for var in step.inputs}.union(self.outputs)

    def makers(self) -> dict[Var, Step]:
        return {var: step for step in self.steps for var in step.outputs}

    def readers(self) -> Counter[Var]:
        """How often each value is read, as an input of a Step or as an output."""
        return Counter([*(x for step in self.steps for x in step.inputs), *self.outputs])

    def all_steps(self) -> Iterable[Step]:
        """Its own Steps, and those of the Graphs within them."""
        return (inner for step in self.steps for inner in step.all_steps())

    def depending_on(self, sources: Iterable[Var]) -> set[Var]:
        reached = set(sources)
        for step in self.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return reached

    def differentiable_in(self, sources: Iterable[Var]) -> set[Var]:
        """`depending_on`, for the values that a derivative may reach."""
        reached = set(sources)
        for step in self.steps:
            if hasattr(step.kind, "backward") and not reached.isdisjoint(step.inputs):
                reached.update([y for y in step.outputs if y.is_inexact])
        return reached

    def inlined(self, inputs: Sequence[Var], into: list[Step]) -> list[Var]:
        """Append a copy of the Steps that reads `inputs`, and return its outputs."""
        renamed = dict(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            outputs = tuple([var.twin() for var in step.outputs])
            into.append(step.reading(renamed)._replace(outputs=outputs))
            renamed.update(zip(step.outputs, outputs, strict=True))
        return [renamed.get(var, var) for var in self.outputs]


def leading_to(wanted: Iterable[Var], steps: Sequence[Step]) -> list[Step]:
    """The Steps that these values depend on."""
    needed, found = set(wanted), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            found.append(step)
    return found[::-1]


def in_dependency_order(steps: Sequence[Step]) -> list[Step]:
    """Each Step after those that make its inputs."""
    places = {var: k for k, step in enumerate(steps) for var in step.outputs}
    return delayed(steps, [[places[x] for x in step.inputs if x in places] for step in steps])


def delayed(items: Sequence[T], needs: Sequence[Iterable[int]]) -> list[T]:
    """A stable topological sort. `needs[k]` has the positions that must come before item `k`."""
    sorter, ready, ordered = TopologicalSorter(dict(enumerate(needs))), list[int](), []
    sorter.prepare()
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        sorter.done(place := heapq.heappop(ready))
        ordered.append(items[place])
    return ordered


def is_numeric(x: object) -> TypeGuard[Array]:
    return isinstance(x, np.ndarray) and x.dtype.kind in "biufc"


def chosen(items: Iterable[T], mask: Iterable[object]) -> list[T]:
    return [item for item, wanted in zip(items, mask, strict=True) if wanted]


def spread(items: Iterable[T], mask: Iterable[object]) -> list[T | None]:
    """The inverse of `chosen`, with None in the gaps."""
    remaining = iter(items)
    return [next(remaining) if present else None for present in mask]


def merged(items: Iterable[T], mask: Iterable[object], others: Iterable[T]) -> list[T]:
    """`others`, with the `items` in the places that the mask marks."""
    remaining = iter(items)
    return [next(remaining) if flag else other for flag, other in zip(mask, others, strict=True)]


def either(a: Iterable[bool], b: Iterable[bool]) -> Mask:
    return tuple([x or y for x, y in zip(a, b, strict=True)])


def split(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Consecutive parts of these lengths, and then the rest."""
    parts, start = [], 0
    for count in counts:
        parts.append(list(items[start : start + count]))
        start += count
    return [*parts, list(items[start:])]
