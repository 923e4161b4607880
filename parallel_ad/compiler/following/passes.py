"""A backward pass inside a followed call. Over a known graph it is one entry, and calls no rule."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, Shape, Value
from parallel_ad.compiler.following.entries import Entry
from parallel_ad.compiler.following.operations import append
from parallel_ad.engine.backward import Receiver, claim, visit_nodes
from parallel_ad.engine.rules import check_saved
from parallel_ad.engine.tape import Argument
from parallel_ad.engine.traversal import Traversal
from parallel_ad.graph.mode import changed_mode
from parallel_ad.graph.node import Leaf, Node
from parallel_ad.graph.outputs import Output
from parallel_ad.graph.pending import Cell, Pending, example_of, pending, realised
from parallel_ad.graph.sparse_gradient import added, of_lookup, of_parts
from parallel_ad.graph.tensor import Tensor
from parallel_ad.ir.graph import Graph, Mask, chosen, split
from parallel_ad.observation import unobserved
from parallel_ad.ops.sparse_lookup import SparseLookup, as_rows
from parallel_ad.transforms.pullbacks import derive

if TYPE_CHECKING:
    from parallel_ad.compiler.following.follower import Following


class Rows(NamedTuple):
    """A table's gradient: from dense uses if there are any, and the indices and part of each lookup."""

    dense: Value
    lookups: list[tuple[Cell, Value, int | None]]


def run_pass(
    call: "Following",
    traversal: Traversal,
    seeds: Sequence[Value],
    retain: bool,
    differentiable: bool,
) -> dict[Node, Value]:
    claimed = partial(claim, traversal, retain)
    if call.inputs.has_outside_graph and any(type(end) is Leaf for end in traversal.ends):
        call.not_replayed("differentiates a graph from before the call")
    lookups = [x for x in traversal.inner if type(x.operation) is SparseLookup]
    if call.is_following() and not (lookups and differentiable) and _is_known(call, traversal):
        if differentiable:  # Its operations need nodes of their own.
            call.has_second_order = True
            return visit_nodes(traversal, seeds, claimed, differentiable)
        if (found := _as_one_entry(call, traversal, lookups, seeds, retain)) is not None:
            return found
    call.not_replayed("differentiates operations that ran eagerly")
    call.flush()
    with changed_mode(tracer=None):
        return visit_nodes(traversal, seeds, claimed, differentiable)


def _is_known(call: "Following", traversal: Traversal) -> bool:
    """Whether the call has recorded all the operations. A freed one is left for eager mode."""
    for node in traversal.inner:
        operation = node.operation
        if type(operation) is Output or type(operation) is Argument:
            continue
        if operation is None or not (operation._entry or operation._cells):
            return False
        if any(cell.call is not call for cell in operation._cells):
            return False
    return True


def _as_one_entry(
    call: "Following", whole: Traversal, lookups: list[Node], seeds: Sequence[Value], retain: bool
) -> dict[Node, Value] | None:
    """None if the call has given up recording, before it has claimed anything."""
    # The gradients of lookups go to their tables as rows, outside the plan.
    lookups = [node for node in lookups if node in whole.children]
    traversal = Traversal(whole.roots, lookups) if lookups else whole
    numbers: dict[Node | None, int] = {node: k for k, node in enumerate(traversal.children)}
    cells = [call.adopt(seed)._cell for seed in seeds]
    cells = [
        call.inputs.constant(x.value()) if isinstance(x.source, np.generic) else x for x in cells
    ]
    key: list[Hashable] = [*map(numbers.get, traversal.roots)]
    for node in traversal.inner:
        operation = node.operation
        cells += getattr(operation, "_cells", ())
        what = operation._entry or getattr(operation, "index", None)
        key.append((numbers.get(node), what, operation._varied, *map(numbers.get, node.edges)))
    key += [(end.shape, end.dtype) for end in traversal.ends]
    distinct = {cell: k for k, cell in enumerate(dict.fromkeys(cells))}
    key += map(distinct.__getitem__, cells)

    if (known := call.tree.apart.get(name := tuple(key))) is None:
        if not call.may_record():
            return None
        known = unobserved(partial(_record, traversal, list(distinct), cells))
        known = call.tree.apart.setdefault(name, known)
        call.tree.entries += len(known[0].steps)
        call.new_entries += len(known[0].steps)
    graph, reached = known
    stretch = call.stretch
    if not all(cell.stretch is stretch or call.enter(cell) for cell in distinct):
        return None
    codes = [cell.index for cell in distinct]
    if (entry := stretch.entry.children.get(edge := (graph, *codes))) is None:
        if not call.may_record():
            return None
        (entry := Entry(stretch.entry, [y.twin() for y in graph.outputs])).compute_by(graph, codes)
        entry = call.added(edge, entry)

    operations = whole.claim(retain)
    if entry.calls_users:
        check_saved([x for x in operations.values() if not x._builtin])
    gradients = [pending(Pending, cell, None) for cell in append(call, entry)]
    found: dict[Node, Value] = dict(zip(chosen(traversal.ends, reached), gradients, strict=True))
    for node in lookups:
        if (gradient := found.pop(node, None)) is not None:
            table, lookup = node.edges[0], operations[node]
            assert table is not None
            if not isinstance(rows := found.get(table), Rows):
                rows = found[table] = Rows(rows, [])
            rows.lookups.append((lookup._cells[0], gradient, lookup.padding))
    if entry.calls_users:
        del cells, distinct, operations
        call.flush()
    return found


def _record(traversal: Traversal, distinct: list[Cell], cells: list[Cell]) -> tuple[Graph, Mask]:
    """The Graph from the distinct Cells to the gradients, and which ends get one."""

    def gradients(*given: Value) -> list[Value]:
        values = dict(zip(distinct, given, strict=True))
        seeds = [values[cell] for cell in cells[: len(traversal.roots)]]

        def operations() -> dict[Node, Any]:
            return {
                node: realised(x, [values[cell] for cell in x._cells]) if x._entry else x
                for node, x in traversal.claim(retain=True).items()
            }

        found = visit_nodes(traversal, seeds, operations, differentiable=False)
        return list(map(found.get, traversal.ends))

    return derive(gradients, list(map(example_of, distinct)), varied=False)


def deliver(
    call: "Following",
    gradients: Mapping[Leaf, Value],
    receive: Receiver,
    groups: Sequence[Sequence[Leaf]],
) -> None:
    left = dict(gradients)
    for group in map(dict.fromkeys, groups):
        _deliver(call, {x: left.pop(x) for x in group if x in left}, receive, group)
    _deliver(call, left, receive, {})


def _deliver(
    call: "Following", gradients: dict[Leaf, Value], receive: Receiver, absent: dict[Leaf, None]
) -> None:
    dense, lookups, parts = {}, [], []
    for leaf, gradient in gradients.items():
        if type(gradient) is Rows:
            for indices, part, padding in gradient.lookups:
                lookups.append((leaf, leaf.shape, padding))
                parts += indices, part._cell
            gradient = gradient.dense
        if gradient is not None:
            dense[leaf] = gradient._cell if isinstance(gradient, Pending) else gradient
    if any(isinstance(x, Tensor) for x in dense.values()):  # A rule has given one in an eager pass.
        dense = {k: x._data.copy() if isinstance(x, Tensor) else x for k, x in dense.items()}
    call.effect_on(
        partial(commit_gradients, receive, absent, list(dense), lookups), [*dense.values(), *parts]
    )


def commit_gradients(
    receive: Receiver,
    absent: dict[Leaf, None],
    leaves: Sequence[Leaf],
    lookups: Sequence[tuple[Leaf, Shape, int | None]],
    *arrays: Array,
) -> None:
    """The arrays are the gradients of `leaves`, and then the indices and the part of each lookup.

    The leaves in `absent` are passed on too, if they have no gradient.
    """
    found: dict[Leaf, Any] = dict(zip(leaves, arrays, strict=False))
    if lookups:
        _, rest = split(arrays, len(leaves))
        for (leaf, shape, padding), indices, part in zip(
            lookups, rest[::2], rest[1::2], strict=True
        ):
            pair = as_rows(indices), part
            gradient = of_parts((pair if padding is None else of_lookup(*pair, padding),), shape)
            found[leaf] = added(found[leaf], gradient) if leaf in found else gradient
    receive(absent | found if absent else found)
