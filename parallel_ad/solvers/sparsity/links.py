"""A directed graph of which elements depend on which, and what its paths add up to.

An array of a function is stood for by an array of *nodes*. An operation that only moves elements
moves their nodes, and one that mixes elements makes new nodes with links to the old. A sum that is
then broadcast is one node, so the graph is about as large as the function's own work.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Shape

#: The node of an element that depends on nothing.
NOTHING = np.int32(0)
MOST_ENTRIES = 1 << 28


def too_dense(count: int) -> ValueError:
    return ValueError(
        f"Finding the pattern would take {count:,} entries, so it is not sparse. An operation such "
        "as a sum, a solve or your own Operation makes many results depend on many unknowns. If "
        "they really do not, pass `pattern`. Otherwise use pad.jvp, pad.vjp or pad.hvp."
    )


class Links:
    def __init__(self) -> None:
        self.count = 1
        #: While this is set, each link is made in the other direction.
        self.is_reversed = False
        self.has_cycles = False
        # The sizes of the blocks of nodes that were made together.
        self._blocks: list[int] = [1]
        self._ends: tuple[list[Array], list[Array]] = [], []

    def new(self, shape: Shape) -> Array:
        first = self._reserve([math.prod(shape)])
        return np.arange(first, self.count, dtype=np.int32).reshape(shape)

    def _reserve(self, blocks: Sequence[int]) -> int:
        first, self.count = self.count, self.count + sum(blocks)
        if self.count > MOST_ENTRIES:
            raise too_dense(self.count)
        self._blocks += blocks
        return first

    def link(self, nodes: Array, sources: Array | None) -> None:
        """Make each node depend on the source at its place. The two broadcast."""
        if sources is None:
            return
        if nodes.shape != sources.shape:
            nodes, sources = np.broadcast_arrays(nodes, sources)
        if nodes.size > MOST_ENTRIES:
            raise too_dense(nodes.size)
        self._ends[self.is_reversed].append(nodes.ravel())
        self._ends[not self.is_reversed].append(sources.ravel())

    def union(self, *given: Array | None) -> Array | None:
        """Nodes that depend on what any of these does, element by element."""
        parts = [x for x in given if x is not None]
        if all(x is parts[0] or np.array_equal(x, parts[0]) for x in parts[1:]):
            return parts[0] if parts else None
        shapes = {x.shape for x in parts}
        nodes = self.new(np.broadcast_shapes(*shapes) if len(shapes) > 1 else parts[0].shape)
        for part in parts:
            self.link(nodes, part)
        return nodes

    def reduced(self, nodes: Array | None, axes: Sequence[int] | None = None) -> Array | None:
        """One node for all along these axes, which keep a length of one, or for all elements."""
        if nodes is None:
            return None
        gone = range(nodes.ndim) if axes is None else [axis % nodes.ndim for axis in axes]
        shape = tuple([1 if k in gone else length for k, length in enumerate(nodes.shape)])
        if shape != nodes.shape:
            self.link(total := self.new(shape), nodes)
            nodes = total
        return nodes.reshape(()) if axes is None else nodes

    @property
    def size(self) -> int:
        return sum(x.size for x in self._ends[0])

    def _pairs(self) -> tuple[Array, Array]:
        nodes, sources = (np.concatenate([np.empty(0, np.int32), *x]) for x in self._ends)
        real = (nodes != NOTHING) & (sources != NOTHING)
        return nodes[real], sources[real]

    def repeat(self, body: "Links", times: int, shared: Array) -> Callable[[Array], Array]:
        """Add copies of another graph, whose first block stands for our nodes `shared`.

        The function that it returns gives a stack of the copies of some of the body's nodes.
        """
        table = np.concatenate([[NOTHING], shared])
        own = body.count - len(table)
        if (needed := times * max(own, body.size)) > MOST_ENTRIES:
            raise too_dense(needed)
        first = self._reserve(body._blocks[2:] * times)
        starts = (first - len(table) + own * np.arange(times)).astype(np.int32)

        def copies(nodes: Array) -> Array:
            moved = np.add.outer(starts, nodes)
            return np.where(nodes < len(table), table.take(nodes, mode="clip"), moved)

        self.link(*map(copies, body._pairs()))
        self.has_cycles |= body.has_cycles
        return copies

    def paths(self, results: Array, unknowns: Array) -> Any:
        """A boolean CSR array of which `results` have a path to which `unknowns`."""
        from scipy.sparse import csgraph

        self.link(rows := self.new((results.size,)), results.ravel())
        nodes, sources = self._pairs()
        ends = np.concatenate([rows, unknowns.ravel()])
        blocks = np.repeat(np.arange(len(self._blocks)), self._blocks)
        if self.has_cycles:  # All nodes of a cycle depend on the same, so they become one.
            graph = _matrix(nodes, sources, self.count)
            _, parts = csgraph.connected_components(graph, connection="strong")
            one = np.unique(parts, return_index=True)[1][parts]
            nodes, sources = (one[x][one[nodes] != one[sources]] for x in (nodes, sources))
        is_inner = _reached(nodes, sources, rows, self.count)
        is_inner &= _reached(sources, nodes, unknowns.ravel(), self.count)
        is_inner[ends] = False
        order = np.concatenate([ends, np.flatnonzero(is_inner)])
        graph = _matrix(nodes, sources, self.count)[order][:, order]
        found = _without_inner_nodes(graph, len(ends), blocks[order])
        return found[: len(rows)][:, len(rows) :]


def _matrix(rows: Array, columns: Array, count: int) -> Any:
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(rows), bool), (rows, columns)), (count, count))


def _reached(tails: Array, heads: Array, starts: Array, count: int) -> Array:
    """A mask of the nodes to which a path leads from `starts`. NOTHING serves as their root."""
    from scipy.sparse.csgraph import breadth_first_order

    tails, heads = np.concatenate([tails, np.zeros_like(starts)]), np.concatenate([heads, starts])
    mask = np.zeros(count, bool)
    mask[breadth_first_order(_matrix(tails, heads, count), 0, return_predecessors=False)[1:]] = True
    return mask


def _without_inner_nodes(graph: Any, outer: int, blocks: Array) -> Any:
    """Vertex elimination: links that bypass a node replace it, until the first `outer` are left.

    Each round takes all the nodes that would add fewer links than their neighbours. Ties are broken
    as if at random, so even a long chain needs few rounds, and first by blocks, so that a whole
    layer goes at once.
    """
    turn = 0
    while (count := graph.shape[0]) > outer:
        turn += 1
        leaving = np.diff(graph.indptr).astype(np.int64)
        arriving = np.bincount(graph.indices, minlength=count)
        bypasses = leaving * arriving
        cost = np.frexp(np.maximum(bypasses - leaving - arriving, 0))[1].astype(np.int64)
        rank = cost << 48 | _scrambled(blocks, turn) << 24 | _scrambled(np.arange(count), turn)
        tails = np.repeat(np.arange(outer, count), leaving[outer:])
        heads = graph.indices[graph.indptr[outer] :]
        tails, heads = tails[heads >= outer], heads[heads >= outer]
        stays = np.arange(count) < outer
        stays[np.where(rank[tails] > rank[heads], tails, heads)] = True
        if (most := bypasses[~stays].max(initial=0)) > MOST_ENTRIES:
            raise too_dense(most)
        kept, gone = np.flatnonzero(stays), np.flatnonzero(~stays)
        from_kept = graph[kept]
        graph = from_kept[:, kept] + from_kept[:, gone] @ graph[gone][:, kept]
        blocks = blocks[kept]
    return graph


def _scrambled(numbers: Array, turn: int) -> Array:
    """24 bits for each, in no order that neighbours in a graph would share."""
    mixed = (numbers.astype(np.uint64) + np.uint64(turn << 32)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(mixed >> np.uint64(40), np.int64)
