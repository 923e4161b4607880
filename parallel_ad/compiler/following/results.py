"""Ends a followed call: computes what it returns, as arrays or as Tensors with their graphs."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from parallel_ad.compiler.following.calls import enter_all
from parallel_ad.compiler.following.entries import graph_of
from parallel_ad.compiler.following.follower import Following
from parallel_ad.compiler.following.journal import ResultPosition
from parallel_ad.compiler.programs.calls import call_compiled
from parallel_ad.compiler.programs.containers import SharedDataclass, outline_of, replaced
from parallel_ad.compiler.programs.program import taking_arguments
from parallel_ad.core import outputs
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.ownership import are_held, is_donatable
from parallel_ad.core.pending import Cell, Pending, pending
from parallel_ad.core.tensor import Tensor, Value, resolved, settled, wrap
from parallel_ad.engine.tape import Argument
from parallel_ad.engine.traversal import Traversal
from parallel_ad.observation import unobserved
from parallel_ad.stand_ins.arrays import STAND_INS


class CallResults:
    """Holds Cells, not the returned Tensors, so any Tensor still alive was kept by the function."""

    def __init__(self, call: Following, result: list[Any]) -> None:
        """`result` is a list of just the function's result, and is emptied."""
        self._call = call
        self._cells: list[Cell] = []
        self._nodes: list[Node | None] = []
        self._objects: list[object] = []
        self._outline = outline_of(result, self._take)
        self.has_live_graph = False

    def _take(self, leaf: Any) -> object:
        if not isinstance(leaf, Tensor):
            if not isinstance(leaf, np.ndarray) or type(settled(leaf)) is not np.ndarray:
                whole = leaf.instance if type(leaf) is SharedDataclass else leaf
                self._objects += [whole] * dataclasses.is_dataclass(type(whole))
                return settled(leaf)
            if leaf.dtype.kind not in "biufc":
                return leaf
        elif not leaf._is_pending and not leaf._in_pieces and _keeps_its_identity(leaf):
            return leaf
        tensor = self._call.adopt(resolved(leaf) if isinstance(leaf, Tensor) else leaf)
        cell = tensor._cell
        if isinstance(cell.source, np.generic):
            cell = self._call.inputs.constant(cell.value())
        self._cells.append(cell)
        self._nodes.append(tensor._node if current_mode().recording else None)
        return ResultPosition(len(self._cells) - 1)

    def compute(self) -> Any:
        call = self._call
        self._drop_freed_graphs()
        self.has_live_graph = any(self._nodes)
        if self.has_live_graph:
            if self._is_one_operation() and (values := self._as_one_operation()):
                return _filled(self._outline, values)
            call.not_replayed("returns a graph that is not that of one plan")
        call.flush()
        if call.journal is not None:
            call.journal.results(self._for_replay(), self._cells)
        cells, self._cells = self._cells[::-1], []
        values = [
            _array_of(cells) if x is None else pending(Pending, cells.pop(), x) for x in self._nodes
        ]
        return _filled(self._outline, values)

    def _for_replay(self) -> Any:
        return taking_arguments(self._outline, self._call.arguments)

    def settle_fields(self) -> None:
        """Replace the stand-ins in returned dataclasses by real arrays."""
        for result in self._objects:
            for field in dataclasses.fields(result):  # type: ignore[arg-type]
                value = getattr(result, field.name, None)
                if (real := replaced(value, _settled)) is not value:
                    object.__setattr__(result, field.name, real)

    def _sources(self) -> list[Node]:
        sources = [cell.source for cell in self._call.stretch.cells]
        return [x._node for x in sources if isinstance(x, Tensor) and x._node is not None]

    def _drop_freed_graphs(self) -> None:
        self._graphs: list[Traversal] = []
        if not any(self._nodes):
            return
        self._nodes = [None if x and x.edges and x.operation is None else x for x in self._nodes]
        sources = self._sources()
        for k, node in enumerate(self._nodes):
            if node is not None:
                graph = Traversal([node], sources)
                if any(x.operation is None for x in graph.inner):
                    self._nodes[k] = None
                else:
                    self._graphs.append(graph)

    def _is_one_operation(self) -> bool:
        """Whether one node for the whole stretch is freed, and raises, just as many would."""
        call, sources = self._call, set(self._sources())
        shared = set(self._graphs[0].inner).intersection(*(x.inner for x in self._graphs[1:]))
        if not shared or not call.is_following() or call.kept_tensors_matter():
            return False
        inner = {node for graph in self._graphs for node in graph.inner}
        return all(
            getattr(node.operation, "_stretch", None) is call.stretch.token
            or type(node.operation) in (Argument, outputs.Output)
            for node in inner
        ) and all(x in sources or not isinstance(x, Leaf) for g in self._graphs for x in g.ends)

    def _as_one_operation(self) -> Sequence[Value] | None:
        """Run the stretch as one node, with a compiled backward. None if it may not be recorded."""
        call, stretch = self._call, self._call.stretch
        if enter_all(call, self._cells) is None:
            return None
        updating = [cell for _, cells in call.updates for cell in cells if cell.array is None]
        pairs = zip_longest([*self._cells, *updating], self._nodes)
        wanted = tuple([cell.index if node is None else ~cell.index for cell, node in pairs])
        if (graph := stretch.entry.plans.get(key := ("with a graph", wanted))) is None:
            if not call.may_record():
                return None
            graph = unobserved(partial(graph_of, stretch.entry, wanted, marked=True))
            graph = stretch.entry.plans.setdefault(key, graph)
            call.tree.plans += 1
            call.new_entries += 1
        cells = [stretch.cells[k] for k in stretch.entry.numbers()[0]]
        inputs = [wrap(x.value(), getattr(x.source, "_node", None)) for x in cells]
        # A second derivative may never be wanted, and so is not prepared.
        prepares = not call.has_second_order
        run = partial(call_compiled, graph, inputs, prepares)
        results = unobserved(partial(call.outside, run, pinned=None, stand_ins=None))
        call.end_stretch()
        if call.updates:
            for cell, y in zip(updating, results[len(self._cells) :], strict=False):
                cell.array = y._data
            call.not_replayed("updates running statistics, and returns a graph")
        if call.journal is not None:
            live = [node is not None for node in self._nodes]
            call.journal.results_with_graph(self._for_replay(), graph, cells, live, prepares)
        return [y if node else y._data[()] for y, node in zip(results, self._nodes, strict=False)]


def _filled(outline: Any, values: Sequence[Value]) -> Any:
    def fill(x: Any) -> Any:
        if type(x) is SharedDataclass:
            return x.instance
        return values[x] if type(x) is ResultPosition else x

    return replaced(outline, fill)


def _keeps_its_identity(tensor: Tensor) -> bool:
    return isinstance(tensor._node, Leaf) and current_mode().recording


def _settled(leaf: Value) -> Value:
    return settled(leaf) if type(leaf) in STAND_INS else leaf


def _array_of(cells: list[Cell]) -> Value:
    """Pop the last Cell, and give its value as an array that nothing else refers to."""
    is_unshared = not are_held(cells[-1:], known=2)[0] and is_donatable(cells[-1], "array")
    array = cells.pop().value()
    if not array.ndim:
        return array[()]
    return array if is_unshared else array.copy()


def eager_results(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """What a followed call would give: new arrays, and Tensors that have a graph."""
    cells: list[Cell] = []

    def take(leaf: Any) -> object:
        if isinstance(leaf, Tensor):
            node = leaf._node
            if node and current_mode().recording and (node.operation is not None or not node.edges):
                return leaf
            leaf = resolved(leaf)._data
        if type(leaf) is not np.ndarray or leaf.dtype.kind not in "biufc":
            return leaf
        cells.append(Cell(None, leaf.shape, leaf.dtype, leaf))  # type: ignore[arg-type]
        return ResultPosition(len(cells) - 1)

    outline = outline_of([function(*args, **kwargs)], take)
    arrays = [_array_of(cells) for _ in range(len(cells))][::-1]
    return _filled(outline, arrays)
