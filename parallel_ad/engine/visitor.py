"""Visits the nodes of a traversal, each once all its children have reported.

The order in which one thread would visit them is the *graph order*. It depends on the graph's
structure alone, and every sum follows it. So `ParallelVisitor`, which visits in any order, gives
the same bits as `visit_serially`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.tensor import Value
from parallel_ad.engine.accumulation import accumulate, total_of
from parallel_ad.engine.rules import entries_of, gradient_of, one_entry_each
from parallel_ad.engine.traversal import Traversal
from parallel_ad.native import IS_BUILT, extension
from parallel_ad.runtime import sync, tasks
from parallel_ad.runtime.tasks import Released, Task

#: Is given each end's gradient as soon as that is whole, and returns what the pass should keep.
Tap = Callable[[Node, Value], Value]


def visit_serially(
    traversal: Traversal,
    operations: dict[Node, Any],
    seeds: Sequence[Value],
    tap: Tap | None = None,
) -> dict[Node, Value]:
    mode = current_mode()
    if mode.tracer is not None:  # Or the first rules would compute, and so freeze, whole arrays.
        seeds = [mode.tracer.adopt(seed) for seed in seeds]
    waiting = dict(traversal.children)
    sums: dict[Node, Value] = {}
    gradients: dict[Node, Value] = {}
    ready = []
    for root, seed in zip(traversal.roots, seeds, strict=True):
        if root in waiting:
            sums[root] = accumulate(sums.get(root), seed, root)
            waiting[root] -= 1
            if not waiting[root]:
                ready.append(root)
    if IS_BUILT and not (mode.recording or mode.tracer or mode.watcher or tap):
        steps = total_of, entries_of, gradient_of, accumulate, one_entry_each
        extension.visit(ready, waiting, sums, operations, gradients, mode, steps)  # The loop below.
    while ready:
        node = ready.pop()
        grad = total_of(sums.pop(node, None), node)
        operation = operations.pop(node, None)
        if operation is None:
            gradients[node] = grad if tap is None or grad is None else tap(node, grad)
            continue
        entries = None if grad is None else entries_of(node, operation, grad, mode)
        for position, edge in enumerate(node.edges):
            if edge in waiting:
                if entries is not None:
                    part = gradient_of(entries[position], edge, operation, position, mode)
                    if part is not None:
                        sums[edge] = accumulate(sums.get(edge), part, edge)
                if waiting[edge] == 1:
                    ready.append(edge)
                else:
                    waiting[edge] -= 1
        if tap is not None:  # Ends go first. They pass nothing on, so no sum's order changes.
            recent = slice(-len(node.edges), None)
            ready[recent] = sorted(ready[recent], key=lambda node: node not in operations)
    return gradients


class _Inbox:
    """What one node has received in one pass. The visitor's lock guards all but `so_far`."""

    __slots__ = ("added", "adding", "early", "expected", "node", "routes", "so_far")

    def __init__(self, node: Node) -> None:
        self.node = node
        #: For each input that needs a gradient: its position, its inbox, and our turn there.
        self.routes: list[tuple[int, _Inbox, int]] = []
        self.expected = 0
        self.added = 0
        self.early: dict[int, Value] = {}
        # Only the thread that set `adding` touches `so_far`, and it does so outside the lock.
        self.adding = False
        self.so_far: Value | None = None


class ParallelVisitor:
    def __init__(
        self, traversal: Traversal, operations: dict[Node, Any], tap: Tap | None = None
    ) -> None:
        self._traversal, self._tap = traversal, tap
        self._operations = operations
        self._mode = current_mode()
        self._gradients: dict[Node, Value] = {}
        # Guards the dependency counters, which are the inboxes.
        self._lock = sync.make_lock()

    def run(self, seeds: Sequence[Value]) -> dict[Node, Value]:
        released: list[tuple[Task, float]] = []
        for position, inbox, turn in self._plan_turns():
            released += self._report(inbox, turn, seeds[position])
        tasks.run_tasks(released)
        return self._gradients

    def _plan_turns(self) -> list[tuple[int, _Inbox, int]]:
        """Walk as `visit_serially` does, to give every edge its turn. Returns the roots' routes."""
        children = self._traversal.children
        inboxes = {node: _Inbox(node) for node in children}
        start: list[tuple[int, _Inbox, int]] = []
        ready: list[tuple[Sequence[Node | None], list[tuple[int, _Inbox, int]]]]
        ready = [(self._traversal.roots, start)]
        while ready:
            edges, routes = ready.pop()
            for position, edge in enumerate(edges):
                if edge in inboxes:
                    inbox = inboxes[edge]
                    routes.append((position, inbox, inbox.expected))
                    inbox.expected += 1
                    if inbox.expected == children[edge] and edge in self._operations:
                        ready.append((edge.edges, inbox.routes))
        return start

    def _visit(self, inbox: _Inbox) -> Released:
        node, routes = inbox.node, inbox.routes
        grad = total_of(inbox.so_far, node)
        inbox.so_far, inbox.routes = None, []
        with self._lock:
            operation = self._operations.pop(node, None)
        if operation is None:
            if self._tap is not None and grad is not None:
                grad = self._tap(node, grad)
            with self._lock:
                self._gradients[node] = grad
            return ()
        entries = None if grad is None else entries_of(node, operation, grad, self._mode)
        released: list[tuple[Task, float]] = []
        for position, parent, turn in routes:
            entry = None if entries is None else entries[position]
            send = partial(self._send, entry, operation, position, parent, turn)
            if callable(entry) and node.cost >= tasks.WORTH_A_THREAD_NS:
                released.append((send, node.cost))
            else:
                released += send()
        return released

    def _send(self, entry: Any, operation: Any, position: int, to: _Inbox, turn: int) -> Released:
        return self._report(to, turn, gradient_of(entry, to.node, operation, position, self._mode))

    def _report(self, inbox: _Inbox, turn: int, part: Value) -> Released:
        """Add `part` in its turn. The thread that adds the last part releases the node."""
        with self._lock:
            if inbox.adding or turn != inbox.added:
                inbox.early[turn] = part
                return ()
            inbox.adding = True
        while True:
            if part is not None:
                inbox.so_far = accumulate(inbox.so_far, part, inbox.node)
            with self._lock:
                inbox.added += 1
                if inbox.added == inbox.expected:
                    return [(partial(self._visit, inbox), inbox.node.cost)]
                if inbox.added not in inbox.early:
                    inbox.adding = False
                    return ()
                part = inbox.early.pop(inbox.added)
