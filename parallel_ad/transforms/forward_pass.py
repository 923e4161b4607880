"""Forward mode: one sweep over a graph's nodes, from the arguments to the results."""

import threading
from collections import Counter
from collections.abc import Callable, Container, Sequence
from contextvars import copy_context
from typing import Any, TypeGuard, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import Mode, changed_mode, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Operation
from parallel_ad.core.outputs import Output
from parallel_ad.core.pending import with_saved_values
from parallel_ad.core.tensor import Tensor, Value, known
from parallel_ad.engine.backward import run_pass
from parallel_ad.engine.reach import PIECEWISE_LINEAR, with_reach
from parallel_ad.engine.rules import Operations, check_saved
from parallel_ad.engine.tape import Argument
from parallel_ad.engine.traversal import Traversal, freed_error
from parallel_ad.ir.graph import Grads, Literal, Step, Var
from parallel_ad.ir.nested import Nested
from parallel_ad.kernels.memory import recycling
from parallel_ad.ops.arithmetic import Divide, Multiply
from parallel_ad.ops.decompositions import Decomposition, unknown_where
from parallel_ad.ops.elementwise import Chain, ChainDivide
from parallel_ad.ops.indexing import Scatter
from parallel_ad.ops.kinks import Kinked
from parallel_ad.ops.matmul import Linear, MatMul, MatVec
from parallel_ad.ops.reductions import Sum
from parallel_ad.ops.svd_qr import Qr
from parallel_ad.runtime.signals import raise_if_signalled
from parallel_ad.transforms.tangents import disconnected, tangent_of, transposed

# An eager sweep stays this many nodes behind the function, and then takes as many at a time. A
# decomposition's rule looks back at how its matrix was made (engine/factors.py).
_LAG = 16
T = TypeVar("T")
_STRAIGHT = (*PIECEWISE_LINEAR, Sum, Scatter, Argument, Output)


class ForwardPass:
    """The tangents of the nodes that depend on a transform's arguments, which are of this level."""

    def __init__(
        self, level: int, arguments: Sequence[Node], directions: Grads, is_constant: bool = False
    ) -> None:
        """If the graph `is_constant`, the tangents can be differentiated only in the directions."""
        self._level, self._is_constant = level, is_constant
        self._tangents: dict[Node, Any] = dict(zip(arguments, directions, strict=True))

    def push(self, roots: Sequence[Node], differentiable: bool, is_curved: bool = False) -> Grads:
        """`is_curved` says whether the roots may go on into a function with curvature."""

        def run() -> Grads:
            operations = self._pending(roots)
            watcher: object = current_mode().watcher
            watcher = None if watcher is self else watcher
            with changed_mode(recording=differentiable, watcher=watcher, partition=None):
                if _decomposes(operations):
                    return self._all_at_once(roots, operations, differentiable)
                self._visit(roots, operations, is_curved)
            return list(map(self._known, roots))

        # In a copied context, since Ctrl-C can skip an `__exit__`.
        with recycling():
            return copy_context().run(run)

    def _known(self, node: Node | None) -> Any:
        level, tangent = getattr(node, "tangent", (None, None))
        return tangent if level == self._level else self._tangents.get(node)  # type: ignore[arg-type]

    def _is_pending(self, node: Node | None) -> TypeGuard[Node]:
        if node is None or node.level < self._level or not node.edges or node in self._tangents:
            return False
        return getattr(node, "tangent", (None,))[0] != self._level

    def _pending(self, roots: Sequence[Node]) -> Operations:
        """The nodes below the roots that have no tangent yet, each after its inputs."""
        operations: Operations = {}
        stack: list[tuple[Node | None, bool]] = [(root, False) for root in reversed(roots)]
        seen = set()
        while stack:
            node, is_due = stack.pop()
            if is_due and node is not None:
                if node.operation is None:
                    raise freed_error(node)
                operations[node] = node.operation
            elif node not in seen and self._is_pending(node):
                seen.add(node)
                # The residuals of a custom rule are constants to it, and may have no tangent.
                edges = node.edges[getattr(node.operation, "unmoved", 0) :]
                stack += (node, True), *[(edge, False) for edge in reversed(edges)]
        return operations

    def _visit(self, roots: Sequence[Node], operations: Operations, is_curved: bool) -> None:
        mode = current_mode()
        operations = _ready(roots, operations, mode)
        if mode.recording and self._is_constant:
            operations = {node: disconnected(x) for node, x in operations.items()}
        curved = _curved(roots if is_curved else (), operations) if mode.recording else ()
        readers = Counter([*roots, *(edge for node in operations for edge in node.edges)])
        for node, operation in operations.items():
            tangents = list(map(self._known, node.edges))
            moves = any(x is not None for x in tangents)
            self._note(
                node, tangent_of(node, operation, tangents, mode, node in curved) if moves else None
            )
            for edge in node.edges:
                readers[edge] -= 1
                if not readers[edge] and edge in operations:
                    self._tangents.pop(edge, None)

    def _note(self, node: Node, tangent: Any) -> None:
        self._tangents[node] = tangent

    def _all_at_once(
        self, roots: Sequence[Node], operations: Operations, differentiable: bool
    ) -> Grads:
        """Transpose the pullback of all these nodes, which takes the memory of reverse mode.

        The vectors of a repeated eigenvalue have no tangent, though a function of them may have
        one. Only a rule that sees that function's gradient can tell.
        """
        edges = dict.fromkeys([*roots, *(edge for node in operations for edge in node.edges)])
        ends = [
            x for x in edges if x is not None and x not in operations and self._known(x) is not None
        ]
        # The tangents of a node with several results are those of its Output nodes.
        hubs = [x for x in ends if x.dtype.hasobject]
        outputs = [x for x in operations if x.edges[0] in hubs]
        self._visit(outputs, {x: operations[x] for x in outputs}, is_curved=False)
        ends = [x for x in (*ends, *outputs) if x not in hubs and self._known(x) is not None]
        traversal, directions = Traversal(roots, ends, self._level), list(map(self._known, ends))

        def pullback(*seeds: Value) -> Grads:
            return list(map(run_pass(traversal, seeds, retain=True, differentiable=True).get, ends))

        # Seeds of zero would hide a dependence on an arbitrary basis.
        rng = np.random.default_rng(0)
        seeds = [random_like(root, rng) for root in roots]
        pushed, gradients = transposed(pullback, seeds, directions, differentiable)
        # An undefined tangent of an eigenvector is NaN, which a later factor of zero would erase.
        pairs = [(g, x) for g, x in zip(gradients, directions, strict=True) if g is not None]
        lost: Any = sum((np.isnan(gradient) & (x != 0)).any() for gradient, x in pairs) > 0
        lost = lost if (value := known(lost)) is None else value
        return [x if x is None else unknown_where(lost, x) for x in pushed]


class RunningPass(ForwardPass):
    """A Watcher that follows an eager function closely, and frees the graph behind it.

    It stops for good at anything that needs the graph, and leaves the rest to `push`.
    """

    allows_plans = True

    def __init__(
        self, level: int, arguments: Sequence[Node], directions: Grads, is_outermost: bool
    ) -> None:
        """It `is_outermost` if no gradient will be taken of what the function closes over."""
        super().__init__(level, arguments, directions)
        self._is_outermost, self._thread = is_outermost, threading.get_ident()
        self._recent: list[Node] | None = []

    def forward(self, operation: Operation, inputs: Sequence[Value], run: Callable[[], T]) -> T:
        result, mode, recent = run(), current_mode(), self._recent
        # A transform or a checkpoint within the function still needs the nodes that it makes.
        is_own = mode.watcher is self and mode.levels[-1:] == (self._level,)
        if recent is not None and is_own and threading.get_ident() == self._thread:
            for y in result if isinstance(result, tuple) else (result,):
                if isinstance(y, Tensor) and self._is_pending(node := y._node):
                    recent.append(node)
            if len(recent) >= 2 * _LAG:
                self._recent = recent[-_LAG:] if self._advance(recent[:-_LAG], recent) else None
        return result

    def backward(self, operation: Operation, grad: Value | None, run: Callable[[], T]) -> T:
        return run()

    def _advance(self, nodes: Sequence[Node], recent: Sequence[Node]) -> bool:
        operations = self._pending(recent)
        edges = (edge for node in operations for edge in node.edges)
        reaches_outside = any(x is not None and x.level < self._level for x in edges)
        if _decomposes(operations) or (reaches_outside and not self._is_outermost):
            return False
        try:
            self.push(nodes, differentiable=False)
        except Exception as error:  # The result may not need that tangent.
            raise_if_signalled(error)
            return False
        for node in nodes:
            node.operation, node.edges = None, ()
        return True

    def _note(self, node: Node, tangent: Any) -> None:
        node.tangent = self._level, tangent  # So it lives as long as the value does.


def _decomposes(operations: Operations) -> bool:
    return any(isinstance(x, Decomposition | Qr) for x in operations.values())


def random_like(node: Node | Var | Value, rng: np.random.Generator) -> Array:
    real, imaginary = rng.uniform(0.5, 1.5, (2, *node.shape))
    return np.asarray(real + 1j * imaginary if node.dtype.kind == "c" else real, node.dtype)


def _ready(roots: Sequence[Node], operations: Operations, mode: Mode) -> Operations:
    """The operations as a backward pass would have them, to call their rules."""
    tracer = mode.tracer
    if tracer is not None and tracer.is_real:
        applied = [x for x in operations.values() if type(x) not in (Argument, Output)]
        if not all(x._entry and all(y.call is tracer for y in x._cells) for x in applied):
            tracer.not_replayed("differentiates operations that ran eagerly")
    operations = {node: with_saved_values(x) if x._entry else x for node, x in operations.items()}
    check_saved(operations.values())
    operations |= with_reach(roots, operations, set(map(type, operations.values())))
    if tracer is not None:
        tracer.note_pass(operations)
        operations |= {
            node: tracer.rule_of(node, x) for node, x in operations.items() if not x._builtin
        }
    return operations


def has_kinks(operation: Any) -> bool:
    graphs = operation.graphs() if isinstance(operation, Nested) else ()
    inner = (step.kind for graph in graphs for step in graph.all_steps())
    return isinstance(operation, Kinked) or any(issubclass(kind, Kinked) for kind in inner)


def _curved(curved_roots: Sequence[Node], operations: Operations) -> set[Node | None]:
    """The nodes after a kink whose way to the roots is not piecewise linear."""
    after_kinks: set[Node | None] = set()
    for node, operation in operations.items():
        if has_kinks(operation) or not after_kinks.isdisjoint(node.edges):
            after_kinks.add(node)
    curved: set[Node | None] = set(curved_roots)
    for node, operation in reversed(operations.items()) if after_kinks else ():
        moved = [edge in after_kinks for edge in node.edges]
        if isinstance(operation, Nested):
            steps = [x for graph in operation.graphs() for x in graph.all_steps() if not x.graphs()]
            bends = not all(is_straight_in(x, x.inputs) for x in steps)
        else:
            bends = not is_straight(type(operation), moved)
        if node in curved or bends:
            curved.update(node.edges)
    return curved


def is_straight_in(step: Step, moved: Container[Var]) -> bool:
    flags = [x in moved and x.is_inexact and type(x) is not Literal for x in step.inputs]
    is_constant = not any(flags) or not hasattr(step.kind, "backward")
    return is_constant or is_straight(step.kind, flags)


def is_straight(kind: type, moved: Sequence[bool]) -> bool:
    """Whether an operation is piecewise linear in its `moved` inputs together."""
    if issubclass(kind, Multiply | Chain | MatMul | MatVec | Linear):
        return not all(moved[:2])
    return not moved[1] if issubclass(kind, Divide | ChainDivide) else issubclass(kind, _STRAIGHT)
