"""The operations that a call has met since it last computed anything."""

from collections.abc import Sequence
from contextvars import copy_context
from itertools import compress, repeat
from operator import is_not

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.following.entries import TreeEntry
from parallel_ad.compiler.programs.plans import CompiledGraph
from parallel_ad.core.error_state import error_state
from parallel_ad.core.mode import Mode, mode_variable
from parallel_ad.core.ownership import are_held
from parallel_ad.core.pending import Cell
from parallel_ad.core.tensor import Tensor
from parallel_ad.ir.graph import Graph, Literal
from parallel_ad.ir.replay import replay

_PLAIN_MODE = Mode()
with np.errstate(all="ignore"):
    _IGNORING = error_state.get()


class Stretch:
    """Only the calling thread changes it, and only by appending, so any thread may read it."""

    __slots__ = ("cells", "entry", "frozen", "previews", "token")

    def __init__(self, root: TreeEntry) -> None:
        self.entry = root
        self.cells: list[Cell] = []
        #: The inputs that are frozen Parameters, by their numbers.
        self.frozen: dict[int, Tensor] = {}
        #: Values that were computed ahead of the plan, by their numbers.
        self.previews: dict[int, Array] = {}
        #: Marks its operations, which must not keep its Cells alive.
        self.token = object()

    def copy(self) -> "Stretch":
        """For another thread, which must see the same Cells however the call goes on."""
        twin = Stretch(self.entry)
        twin.cells = self.cells
        return twin

    def release(self) -> None:
        """Drop the Cells. Each points here, so one kept Cell would keep all the others alive."""
        self.cells, self.frozen, self.previews = [], {}, {}

    def held(self) -> tuple[int, ...]:
        """The numbers of the values that it makes, and that a Tensor or a node still holds."""
        made = self.entry.numbers()[1]
        return tuple(compress(made, are_held(map(self.cells.__getitem__, made))))

    def preview(self, numbers: Sequence[int]) -> list[Array]:
        """These values, computed eagerly. The plan is not cut, so its bits do not change."""
        cells, known = self.cells, self.previews
        if are_computed(arrays := [cells[k].array for k in numbers]):
            return arrays  # type: ignore[return-value]
        needed: dict[int, TreeEntry] = {}
        waiting = list(numbers)
        while waiting:
            cell = cells[number := waiting.pop()]
            if number not in known and cell.array is None and cell.entry.start not in needed:
                needed[cell.entry.start] = cell.entry
                waiting += [code if code >= 0 else ~code for code in cell.entry.codes]

        def value(code: int) -> Array:
            number = code if code >= 0 else ~code
            return known[number] if (array := cells[number].array) is None else array

        for start in sorted(needed):
            entry = needed[start]
            known.update(enumerate(evaluate(entry, list(map(value, entry.codes))), start))
        return list(map(value, numbers))

    def check(self, entry: TreeEntry) -> None:
        """Raise now what the operation of this new entry would raise in the plan."""
        numbers = [code if code >= 0 else ~code for code in entry.codes]
        if entry.ranges is not None:
            indices = self.preview([numbers[k] for k, _, _ in entry.ranges])
            pairs = zip(indices, entry.ranges, strict=True)
            if all(not x.size or low <= x.min() <= x.max() < high for x, (_, low, high) in pairs):
                return
        self.previews.update(enumerate(evaluate(entry, self.preview(numbers)), entry.start))


def are_computed(arrays: Sequence[Array | None]) -> bool:
    return all(map(is_not, arrays, repeat(None)))


def evaluate(entry: TreeEntry, operands: list[Array]) -> list[Array]:
    return copy_context().run(_evaluate, entry, operands)


def _evaluate(entry: TreeEntry, operands: list[Array]) -> list[Array]:
    mode_variable.set(_PLAIN_MODE)
    error_state.set(_IGNORING)
    graph = entry.graph
    assert graph is not None
    if graph.derived("has loops", lambda: any(step.graphs() for step in graph.steps)):
        return compiled_alone(graph).run(operands)
    if (step := entry.step) is None:
        # The gradients of a backward pass may be one array twice, and will be written to.
        return list(map(np.array, replay(graph, operands)))
    remaining = iter(operands)
    given = [x.value if isinstance(x, Literal) else next(remaining) for x in step.inputs]
    results = step.kind.apply(*given, **step.settings)
    return list(map(np.asarray, results)) if entry.several else [np.asarray(results)]


def compiled_alone(graph: Graph) -> CompiledGraph:
    return graph.derived("compiled alone", lambda: CompiledGraph(graph))
