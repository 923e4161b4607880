"""The tree of a function's recordings. A path from its root is one stretch of operations.

The values of a stretch are numbered as they come. An operand's *code* is that number if it has no
place in the graph, and the number's complement if it has. A scalar is a Literal.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Operation
from parallel_ad.core.pending import Cell
from parallel_ad.core.tensor import Tensor
from parallel_ad.ir import fallible
from parallel_ad.ir.graph import Graph, Literal, Settings, Step, Var
from parallel_ad.ir.nested import Nested
from parallel_ad.ir.replay import Detach
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.ops.indexing import Index
from parallel_ad.ops.shapes import Reshape, Transpose

#: A longer stretch is computed at once, which bounds the memory of an endless loop.
MOST_OPERATIONS = 50_000
#: The same limit for a stretch's copies of arrays, in bytes beyond the call's arguments.
MOST_COPIED = 256 << 20
_NO_STATE: dict[str, Any] = {}
_PICKING = frozenset({Index, Reshape, Transpose})


class TreeEntry:
    """One input or one operation of a stretch. Only its dicts and sets change once it is shared.

    `graph` makes its `outputs` from those operands that are no Literals.
    """

    __slots__ = (
        *("_numbers", "_strides", "calls_users", "children", "codes", "cost", "depth", "graph"),
        *("has_node", "has_run", "is_usual", "is_view", "layouts", "may_raise", "outputs"),
        *("copied", "parent", "picks", "places", "plans", "ranges", "several", "start", "state"),
        *("is_last", "picks_from", "step", "varying"),
    )

    def __init__(self, parent: "TreeEntry | None", outputs: Sequence[Var]) -> None:
        self.parent, self.outputs = parent, outputs
        self.layouts = tuple([(y.shape, y.dtype) for y in outputs])
        self.graph: Graph | None = None
        self.codes: Sequence[int] = ()
        #: The Graph's one Step, unless it is a backward pass.
        self.step: Step | None = None
        self.is_view = self.may_raise = self.calls_users = self.has_node = self.several = False
        #: Whether native/python/following.c can put its operation off.
        self.is_usual = False
        #: Whether the operation ran on real values, so that its saved arrays are valid.
        self.has_run = False
        #: If only a bad index can make it raise: positions in `codes`, each with its safe range.
        self.ranges: Sequence[tuple[int, int, int]] | None = None
        #: The number of the value whose elements it only picks or rearranges, if any.
        self.picks_from: int | None = None
        #: What `forward` leaves on the operation, with None at the `places` of the saved values.
        self.state: dict[str, Any] = _NO_STATE
        self.places: Sequence[int] = ()
        #: Where those values are among the operands that are no Literals, and then the outputs.
        self.picks: tuple[int, ...] = ()
        self.cost = 0.0
        #: The number of its first output, and how many operations lead to it.
        self.start: int = parent.start + len(parent.outputs) if parent else 0
        self.depth: int = parent.depth if parent else 0
        #: The bytes of the inputs so far that are the user's arrays, and so are copied.
        self.copied: int = parent.copied if parent else 0
        #: Whether the stretch is computed after it, for having grown too large.
        self.is_last = False
        self.children: dict[Hashable, TreeEntry] = {}
        #: The operands of the next operation, as its class and a position, whose scalars vary.
        self.varying: set[tuple[type, int]] = set()
        #: For a stretch that ends here: its plans, by what is wanted of it.
        self.plans: dict[Hashable, Any] = {}
        self._numbers: tuple[list[int], list[int]] | None = None
        self._strides: Sequence[tuple[int, ...] | None] = ()

    def strides_of(self, cell: Cell) -> tuple[int, ...] | None:
        return self._strides[cell.output] if self._strides else None

    def compute_by(self, graph: Graph, codes: Sequence[int]) -> None:
        self.graph, self.codes, self.depth = graph, codes, self.depth + 1
        self.calls_users = graph.calls_users

    def saved_among(self, values: Sequence[Cell]) -> tuple[Cell, ...]:
        return tuple([values[k] for k in self.picks])

    def path(self) -> "list[TreeEntry]":
        entries = [self]
        while (parent := entries[-1].parent) is not None:
            entries.append(parent)
        return entries[-2::-1]

    def numbers(self) -> tuple[list[int], list[int]]:
        """The numbers of the stretch's inputs, and of the values that it makes."""
        if self._numbers is None:
            found: tuple[list[int], list[int]] = [], []
            for x in self.path():
                found[x.graph is not None].extend(range(x.start, x.start + len(x.outputs)))
            self._numbers = found
        return self._numbers


def entry_for(
    parent: TreeEntry | None,
    operation: Operation,
    settings: Settings,
    operands: Sequence[Cell | Literal],
    codes: Sequence[int],
    result: Tensor | tuple[Tensor, ...],
    first: object,
) -> TreeEntry:
    """For an operation that has just given `result`, on arrays of which `first` was one."""
    results: Sequence[Tensor] = result if isinstance(result, tuple) else (result,)
    entry = TreeEntry(parent, [Var(y.shape, y.dtype) for y in results])
    inputs = [x if isinstance(x, Literal) else Var(x.shape, x.dtype) for x in operands]
    step = Step(type(operation), settings, tuple(inputs), tuple(entry.outputs))
    given = [k for k, x in enumerate(inputs) if not isinstance(x, Literal)]
    for k in fallible.masks_of(step):
        if isinstance(mask := operands[k], Cell):
            inputs[k].sample = mask.array
    entry.compute_by(Graph([inputs[k] for k in given], [step], entry.outputs), codes)
    entry.step = step
    entry.several, entry.may_raise = isinstance(result, tuple), fallible.may_raise(step)
    ranges = fallible.index_ranges(step) if entry.may_raise else None
    if ranges is not None and all(k in given for k, _, _ in ranges):
        entry.ranges = [(given.index(k), low, high) for k, low, high in ranges]
    if step.kind in _PICKING and codes and given[0] == 0:
        entry.picks_from = max(codes[0], ~codes[0])
    arrays: list[Array] = [y._data for y in results]
    if not all(y.flags.c_contiguous for y in arrays):
        entry._strides = [None if y.flags.c_contiguous else y.strides for y in arrays]
    entry.is_view = isinstance(first, Tensor) and any(
        np.may_share_memory(first._data, y) for y in arrays[:1]
    )
    entry.has_node = any(y._node is not None for y in results)
    if entry.has_node:
        cost = operation.cost
        entry.cost = math.inf if cost is None else cost * sum(y.size for y in arrays)
        _note_saved(entry, operation, settings, given)
    entry.is_usual = not (entry.several or entry.calls_users)
    return entry


def _note_saved(
    entry: TreeEntry, operation: Operation, settings: Settings, given: list[int]
) -> None:
    saved, picks, places = list(operation._saved), [], []
    for place, origin in enumerate(operation._origins):
        if origin is not None and (origin < 0 or origin in given):
            picks.append(len(given) + ~origin if origin < 0 else given.index(origin))
            places.append(place)
            saved[place] = None
        elif origin is not None and isinstance(operation, Nested):
            # As a scalar it stays a Literal, so a derivative's loop is seen to start like this one.
            saved[place] = saved[place][()]
    entry.places, entry.picks = places, tuple(picks)
    entry.state = {**vars(operation), "_saved": tuple(saved), "_settings": settings}
    entry.state.pop("_varied", None)  # This differs from call to call.


def graph_of(last: TreeEntry, wanted: Sequence[int], marked: bool = False) -> Graph:
    """The Graph of a stretch. If it is `marked`, gradients flow through it as they would eagerly.

    Its outputs are the `wanted` values, and then those of unused work that may raise an error.
    """
    values: list[Var] = []
    inputs: list[Var] = []
    steps: list[Step] = []
    risky: list[Sequence[Var]] = []
    stopped: dict[Var, Var] = {}

    def operand(code: int) -> Var:
        var = values[code if code >= 0 else ~code]
        if code < 0 or not marked or not var.is_inexact:
            return var
        if var not in stopped:
            stopped[var] = var.twin()
            steps.append(Step(Detach, {}, (var,), (stopped[var],)))
        return stopped[var]

    for entry in last.path():
        if entry.graph is None:
            inputs += (made := [var.twin() for var in entry.outputs])
        else:
            made = entry.graph.inlined(list(map(operand, entry.codes)), steps)
        values += made
        # Python may have used only the shape that a mask gave, which a replay must then check.
        if entry.may_raise or (entry.graph and any(map(fallible.masks_of, entry.graph.steps))):
            risky.append(made)
    outputs = list(map(operand, wanted))
    graph = drop_dead_work(Graph(inputs, steps, outputs))
    if not risky:
        return graph
    made_anyway = {var for step in graph.steps for var in step.outputs}
    unused = [made[0] for made in risky if made and made_anyway.isdisjoint(made)]
    return drop_dead_work(Graph(inputs, steps, [*outputs, *unused])) if unused else graph
