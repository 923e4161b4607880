"""A backward pass inside a followed call. Over a known graph it is one entry, and calls no rule."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import compress, count
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.compiler.following.calls import enter_all
from parallel_ad.compiler.following.entries import TreeEntry
from parallel_ad.compiler.following.operations import append_outputs
from parallel_ad.compiler.following.turns import Effect, in_turns
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.outputs import Output
from parallel_ad.core.pending import Cell, Pending, example_of, pending_tensors, with_saved_values
from parallel_ad.core.sparse_gradient import added, of_lookup, of_parts
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.engine.backward import Receiver, claim, visit_nodes
from parallel_ad.engine.rules import check_saved
from parallel_ad.engine.tape import Argument
from parallel_ad.engine.traversal import Traversal
from parallel_ad.ir.graph import Grads, Graph, Mask, split
from parallel_ad.native import twin
from parallel_ad.observation import unobserved
from parallel_ad.ops.sparse_lookup import SparseLookup, as_rows
from parallel_ad.transforms.pullbacks import derive

if TYPE_CHECKING:
    from parallel_ad.compiler.following.follower import Following

#: These are in graphs, but are not applied.
LINKING = frozenset({Argument, Output, SparseLookup})
_operation_of = attrgetter("operation")


class TableGradient(NamedTuple):
    """A table's gradient: from any dense uses, and the indices and part of each lookup."""

    dense: Value | None
    lookups: list[tuple[Cell, Pending, int | None]]


def run_pass(
    call: "Following",
    traversal: Traversal,
    seeds: Sequence[Value],
    retain: bool,
    differentiable: bool,
    in_groups: bool,
    to_deliver: bool,
) -> dict[Node, Value]:
    """With `in_groups`, the gradients go straight to `deliver`, which decides what runs when."""
    claimed = partial(claim, traversal, retain)
    if call.inputs.has_outside_graph and any(type(end) is Leaf for end in traversal.ends):
        call.not_replayed("differentiates a graph from before the call")
    # A differentiable pass needs nodes of its own, and a rule may ask whether it is inside a loss.
    calls_rules = differentiable or current_mode().partition is not None
    if calls_rules and call.is_following():
        if structure_of(call, traversal.inner, {}, {}) is not None and not _lookups(traversal):
            call.has_second_order |= differentiable
            return visit_nodes(traversal, seeds, claimed, differentiable)
    elif (found := _as_one_entry(call, traversal, seeds, retain, to_deliver)) is not None:
        if call.stretch.entry.calls_users and not in_groups:
            call.flush()
        return found
    call.not_replayed("differentiates operations that ran eagerly")
    call.flush()
    with changed_mode(tracer=None):
        return visit_nodes(traversal, seeds, claimed, differentiable)


def _lookups(traversal: Traversal) -> list[Node]:
    if SparseLookup not in map(type, map(_operation_of, traversal.inner)):
        return []
    return [x for x in traversal.inner if type(x.operation) is SparseLookup]


@twin
def structure_of(
    call: "Following", nodes: list[Node], visited: dict[Node, int], cells: dict[Cell, int]
) -> list[Hashable] | None:
    """Equal for graphs with the same pass. The Cells that they saved are numbered in `cells`.

    None if an operation is not one that the call has recorded, or has been freed.
    """
    key: list[Hashable] = []
    numbers: dict[Node | None, int] = {}
    for node in nodes:
        key.append(numbers.setdefault(node, len(numbers)))
        operation: Any = node.operation
        if operation is None and not node.edges:
            key += node.shape, node.dtype
            continue
        if operation is None or not (operation._entry or type(operation) in LINKING):
            return None
        if any(cell.call is not call for cell in operation._cells):
            return None
        key += operation._entry or operation.index, operation._varied
        key += [cells.setdefault(cell, len(cells)) for cell in operation._cells]
        key += [numbers.setdefault(x, len(numbers)) if x in visited else None for x in node.edges]
    return key


def _as_one_entry(
    call: "Following", whole: Traversal, seeds: Sequence[Value], retain: bool, as_cells: bool
) -> dict[Node, Value] | None:
    """None if it must run eagerly. Then nothing has been claimed."""
    if not call.is_following():
        return None
    # The gradients of lookups go to their tables as rows, outside the plan.
    traversal = whole
    if lookups := list(filter(whole.children.__contains__, _lookups(whole))):
        if not all(_operation_of(node)._cells for node in lookups):
            return None
        traversal = Traversal(whole.roots, lookups)
    given = list(map(partial(_cell_of_seed, call), seeds))
    numbers = dict(zip(dict.fromkeys(given), count(), strict=False))
    visited = list(map(traversal.children.__contains__, traversal.roots))
    nodes = [*compress(traversal.roots, visited), *traversal.inner, *traversal.ends]
    if (key := structure_of(call, nodes, traversal.children, numbers)) is None:
        return None
    key += [len(traversal.inner), *visited, *[(numbers[x], x.shape, x.dtype) for x in given]]
    if (known := call.tree.apart.get(name := tuple(key))) is None:
        if not call.may_record():
            return None
        known = unobserved(partial(_record, traversal, list(numbers), given))
        known = call.tree.apart.setdefault(name, known)
        call.tree.entries += len(known[0].steps)
        call.new_entries += len(known[0].steps)
    graph, reached = known
    if (codes := enter_all(call, list(numbers))) is None:
        return None
    if (entry := (last := call.stretch.entry).children.get(edge := (graph, *codes))) is None:
        if not call.may_record():
            return None
        (entry := TreeEntry(last, [y.twin() for y in graph.outputs])).compute_by(graph, codes)
        entry = call.added(edge, entry)

    operations = whole.claim(retain)
    if entry.calls_users:
        check_saved([x for x in operations.values() if not x._builtin])
    cells = append_outputs(call, entry)
    gradients = cells if as_cells and not lookups else pending_tensors(cells)
    found: dict[Node, Any] = dict(zip(compress(traversal.ends, reached), gradients, strict=True))
    for node in lookups:
        if (gradient := found.pop(node, None)) is not None:
            table, lookup = node.edges[0], operations[node]
            assert table is not None and isinstance(lookup, SparseLookup)
            if not isinstance(rows := found.get(table), TableGradient):
                rows = found[table] = TableGradient(rows, [])
            rows.lookups.append((lookup._cells[0], gradient, lookup.padding))
    return found


def _cell_of_seed(call: "Following", seed: Value) -> Cell:
    """A user's seed is a Tensor by now, so an array is the library's own."""
    if type(seed) is np.ndarray:
        return call.inputs.constant(seed)
    cell = call.adopt(seed)._cell
    return call.inputs.constant(cell.value()) if isinstance(cell.source, np.generic) else cell


def _record(traversal: Traversal, distinct: list[Cell], seeded: list[Cell]) -> tuple[Graph, Mask]:
    """The Graph from the distinct Cells to the gradients, and which ends get one."""

    def gradients(*given: Value) -> Grads:
        values = dict(zip(distinct, given, strict=True))
        seeds = [values[cell] for cell in seeded]

        def operations() -> dict[Node, Any]:
            return {
                node: with_saved_values(x, [values[cell] for cell in x._cells]) if x._entry else x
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
    """Each group is handed on before the work that only later ones need."""
    if not groups:
        share = _share(gradients, receive, {})
        call.flush()
        return call.take_effect(*share)
    left, shares = dict(gradients), []
    for group in map(dict.fromkeys, groups):
        shares.append(_share({x: left.pop(x) for x in group if x in left}, receive, group))
    in_turns(call, [*shares, _share(left, receive, {})])


def _share(gradients: Mapping[Leaf, Any], receive: Receiver, absent: dict[Leaf, None]) -> Effect:
    if {Cell}.issuperset(map(type, values := list(gradients.values()))):
        return partial(commit_gradients, receive, absent, list(gradients), ()), values
    dense, lookups, parts = {}, [], list[Cell]()
    for leaf, gradient in gradients.items():
        if type(gradient) is TableGradient:
            for indices, part, padding in gradient.lookups:
                lookups.append((leaf, leaf.shape, padding))
                parts += indices, part._cell
            gradient = gradient.dense
        if gradient is not None:
            dense[leaf] = gradient._cell if isinstance(gradient, Pending) else gradient
    if any(isinstance(x, Tensor) for x in dense.values()):  # A rule has given one in an eager pass.
        dense = {k: x._data.copy() if isinstance(x, Tensor) else x for k, x in dense.items()}
    action = partial(commit_gradients, receive, absent, list(dense), lookups)
    return action, [*dense.values(), *parts]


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
