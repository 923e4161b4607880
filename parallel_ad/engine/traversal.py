"""Finds the part of the graph that a pass will visit, and claims it."""

from collections.abc import Collection, Sequence

from parallel_ad.core.node import Node
from parallel_ad.engine.rules import Operations
from parallel_ad.errors import GraphFreedError
from parallel_ad.runtime import sync, tasks

# Guards the freeing of nodes, so that of two passes over one graph, one gets all of it.
_claim_lock = sync.make_lock()
# What it costs to visit one node as a task, with waits for the GIL, as a share of waking a helper.
_COST_OF_A_TASK = 0.3
# With one worker's share of a tiled node as 1, how much of it can go beside other nodes.
_OVERLAP_OF_TILES = 0.5


class Traversal:
    """The nodes below `roots`, each with its dependency counter: how many children will report.

    A transform gives its arguments as `targets`, where the walk stops, and their level as `floor`.
    Nodes of a lower level cannot depend on the targets, and are left alone.
    """

    def __init__(
        self, roots: Sequence[Node], targets: Collection[Node] = (), floor: int = 0
    ) -> None:
        self.roots = roots
        self.children: dict[Node, int] = {}
        #: The nodes that have a rule to call, and those whose gradients are the results.
        self.inner: list[Node] = []
        self.ends: list[Node] = []
        #: Whether the roots also depend on something that this pass does not differentiate.
        self.reaches_outside = False
        #: The nanoseconds of work in nodes that are worth a thread.
        self.costly = 0.0
        self._in_tiles = 0.0  # The part of that which workers share in any case.
        self._kept: Operations = {}
        if self._discover(set(targets), floor, tasks.WORTH_A_THREAD_NS):
            self._skip_what_is_frozen()

    def repays_threads(self, workers: int) -> bool:
        """Whether the costly nodes make up for scheduling all the cheap ones as tasks too.

        Tiled nodes gain by running during another's Python. Many workers leave too little of them.
        """
        overlapped = self.costly - self._in_tiles * (1 - _OVERLAP_OF_TILES / workers)
        overhead = len(self.inner) * tasks.WORTH_A_THREAD_NS * _COST_OF_A_TASK
        return workers > 1 and overlapped > overhead

    def _discover(self, targets: set[Node], floor: int, threshold: float) -> bool:
        """Fill the fields above. Returns whether it met a frozen leaf."""
        met_frozen = False
        children, inner = self.children, self.inner
        pending: list[Sequence[Node | None]] = [self.roots]
        while pending:
            for node in pending.pop():
                if node is None:
                    continue
                if node in children:
                    children[node] += 1
                elif floor and node.level < floor:
                    self.reaches_outside = True
                elif (edges := node.edges) and not (targets and node in targets):
                    children[node] = 1
                    inner.append(node)
                    pending.append(edges)
                    if node.cost >= threshold:
                        self.costly += node.cost
                        if getattr(node.operation, "_runs_in_tiles", False):
                            self._in_tiles += node.cost
                elif node in targets or not (floor or node.frozen):
                    children[node] = 1
                    self.ends.append(node)
                    if node.edges:
                        self.reaches_outside = True
                else:
                    met_frozen |= node.frozen
        return met_frozen

    def _skip_what_is_frozen(self) -> None:
        """Visit no node from which only frozen leaves can be reached. It is still claimed."""
        readers: dict[Node | None, list[Node]] = {}
        for node in self.inner:
            for edge in node.edges:
                readers.setdefault(edge, []).append(node)
        useful, pending = set(), list(self.ends)
        while pending:
            if (node := pending.pop()) not in useful:
                useful.add(node)
                pending += readers.get(node, ())
        self.children = {node: count for node, count in self.children.items() if node in useful}

    def claim(self, retain: bool) -> Operations:
        """Take each node's operation for one pass; unless `retain`, out of the graph for good."""
        with _claim_lock:
            return dict(self._kept) or self._take_operations(retain)

    def keep(self) -> None:
        """For a pullback that is kept: it must work after another pass has freed its nodes."""
        self._kept = self._kept or self.claim(retain=True)

    def _take_operations(self, retain: bool) -> Operations:
        operations = {}
        for node in self.inner:
            if (operation := node.operation) is None:
                raise freed_error(node)
            operations[node] = operation
        for node in () if retain else operations:
            node.kind, node.operation = type(node.operation), None
        return operations


def freed_error(node: Node) -> GraphFreedError:
    return GraphFreedError(
        f"backward already ran through {node.kind.__name__} and freed what it saved.\n"
        "Pass retain_graph=True to the first call to run it again."
    )
