"""The backward loop: visit each node once its dependency counter has reached zero.

A visit calls the node's rule, and reports a gradient to each input, which counts that input down.
The order in which one thread visits the nodes is the *graph order*. It depends on the graph's
structure alone, and every sum follows it. So `ParallelVisitor`, which runs the same loop on the
pool's threads in any order, gives the same bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any, TypeAlias

from numpy import ndarray

from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.tensor import Value
from parallel_ad.engine.accumulation import PartialSum, accumulate, total_of
from parallel_ad.engine.rules import Operations, Part, entries_of, gradient_of, one_entry_each
from parallel_ad.engine.traversal import Traversal
from parallel_ad.runtime import sync, tasks
from parallel_ad.runtime.observing import Released, Task, note_report

#: Is given each end's gradient as soon as that is complete, and returns what the pass should keep.
Tap = Callable[[Node, Value], Value]
#: An edge, as a child and the position of one of its inputs. A seed's child is None.
_Edge: TypeAlias = tuple[Node | None, int]


class Visitor:
    """One pass, on the calling thread. It removes each operation from `operations` as it goes."""

    def __init__(self, traversal: Traversal, operations: Operations, tap: Tap | None) -> None:
        self._roots, self._children = traversal.roots, traversal.children
        self._operations, self._tap = operations, tap
        self._mode = mode = current_mode()
        #: Whether the loop may take its shortcuts for built-in rules on plain arrays.
        self._is_plain = not (mode.recording or mode.tracer or mode.watcher)
        #: A node of at least this cost is a task, and takes none of the shortcuts.
        self._task_cost = math.inf
        #: The dependency counters: how many of each node's children have yet to report.
        self._waiting = self._children.copy()
        self._sums: dict[Node, PartialSum] = {}
        self._ready: list[tuple[Node, PartialSum]] = []
        self._gradients: dict[Node, Value] = {}

    def run(self, seeds: Sequence[Value | None]) -> dict[Node, Value]:
        """The gradient at each end that got one."""
        self._report_seeds(seeds)
        self._visit(self._ready)
        return self._gradients

    def _report_seeds(self, seeds: Sequence[Value | None]) -> Released:
        released: list[tuple[Task, float]] = []
        for position, root in enumerate(self._roots):
            if root in self._children:
                released += self._report((None, position), root, seeds[position])
        return released

    def _visit(self, ready: list[tuple[Node, Any]]) -> Released:
        """Visit nodes until `ready` is empty, or this has released tasks, which it returns."""
        children, operations, tap = self._children, self._operations, self._tap
        is_plain, task_cost = self._is_plain, self._task_cost
        released: list[tuple[Task, float]] = []
        while ready and not released:
            node, grad = ready.pop()
            if type(grad) is not ndarray:
                grad = total_of(grad, node)
            if (operation := operations.pop(node, None)) is None:
                if tap is not None and grad is not None:
                    grad = tap(node, grad)
                if grad is not None:
                    self._gradients[node] = grad
                continue
            # With small arrays a call costs as much as a rule, so `plain` cases are written out.
            edges, plain = node.edges, is_plain and operation._builtin and node.cost < task_cost
            if plain and type(grad) is ndarray:
                saved = operation._saved
                entries = operation.backward(grad, *saved) if saved else operation.backward(grad)
                if type(entries) is ndarray:
                    entries = (entries,)
                if type(entries) is not tuple or len(entries) != len(edges):
                    entries = one_entry_each(entries, len(edges), operation)
            else:
                entries = entries_of(node, operation, grad, self._mode)
            position = -1
            for parent in edges:
                position += 1
                if parent not in children:
                    continue
                part = entries[position]
                if plain and type(part) is FunctionType:
                    part = part()
                fits = plain and type(part) is ndarray and part.dtype is parent.dtype
                if not fits or part.shape != parent.shape:
                    released += self._send(node, operation, position, parent, part)
                elif children[parent] == 1 and parent.cost < task_cost:
                    ready.append((parent, part))
                else:
                    released += self._report((node, position), parent, part)
            entries = saved = part = ()  # They would keep arrays alive during the next rule.
            if tap is not None:  # Ends go first. They pass nothing on, so no sum's order changes.
                recent = slice(-len(edges), None)
                ready[recent] = sorted(ready[recent], key=lambda x: x[0] not in self._operations)
        return [*released, (partial(self._visit, ready), 0.0)] if ready else released

    def _send(self, node: Node, operation: Any, position: int, to: Node, entry: Any) -> Released:
        part = gradient_of(entry, to, operation, position, self._mode)
        return self._report((node, position), to, part)

    def _report(self, edge: _Edge, node: Node, part: Part) -> Released:
        """Add `part` to the node's gradient and count the node down. At zero it is ready."""
        so_far = accumulate(self._sums.pop(node, None), part, node)
        self._waiting[node] = left = self._waiting[node] - 1
        if left:
            self._sums[node] = so_far
        else:
            self._ready.append((node, so_far))
        return ()


class _DryRun(Visitor):
    """Finds each edge's turn: how many reports to the same node come before it in graph order."""

    def __init__(self, traversal: Traversal, operations: Operations) -> None:
        super().__init__(traversal, operations.copy(), None)
        self.turns: dict[_Edge, int] = {}
        self.run([None] * len(self._roots))  # Without gradients, no rule is called.

    def _report(self, edge: _Edge, node: Node, part: Part) -> Released:
        self.turns[edge] = self._children[node] - self._waiting[node]
        return super()._report(edge, node, part)


class ParallelVisitor(Visitor):
    """One pass on the pool. Each costly node is a task, and so is each of its lazy entries."""

    def __init__(self, traversal: Traversal, operations: Operations, tap: Tap | None) -> None:
        super().__init__(traversal, operations, tap)
        self._task_cost = tasks.WORTH_A_THREAD_NS
        self._turns = _DryRun(traversal, operations).turns
        # Guards `_waiting` and the two fields below.
        self._lock = sync.make_lock()
        #: By node and turn, the parts that arrived before their turn.
        self._early: dict[tuple[Node, int], Part] = {}
        #: The nodes to whose sum some thread is adding, which it does outside the lock.
        self._adding: set[Node] = set()

    def run(self, seeds: Sequence[Value | None]) -> dict[Node, Value]:
        tasks.run_tasks(self._report_seeds(seeds))
        return self._gradients

    def _send(self, node: Node, operation: Any, position: int, to: Node, entry: Any) -> Released:
        send = partial(super()._send, node, operation, position, to, entry)
        is_a_task = callable(entry) and node.cost >= self._task_cost
        return [(send, node.cost)] if is_a_task else send()

    def _report(self, edge: _Edge, node: Node, part: Part) -> Released:
        """Add `part` in its turn. The thread that adds the last part releases the node."""
        turn = self._turns[edge]
        with self._lock:
            if node in self._adding or turn != self._children[node] - self._waiting[node]:
                self._early[node, turn] = part
                note_report(node, is_last=False)
                return ()
            self._adding.add(node)
        while True:
            self._sums[node] = accumulate(self._sums.pop(node, None), part, node)
            turn += 1
            with self._lock:
                self._waiting[node] -= 1
                note_report(node, is_last=not self._waiting[node])
                if not self._waiting[node]:
                    return [(partial(self._visit, [(node, self._sums.pop(node))]), node.cost)]
                if (node, turn) not in self._early:
                    self._adding.remove(node)
                    return ()
                part = self._early.pop((node, turn))
