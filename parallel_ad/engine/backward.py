"""One backward pass, from seeds to gradients, and the public `backward` that commits them."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from functools import partial
from operator import attrgetter
from typing import Any, cast

import numpy as np

from parallel_ad.arrays import read_only, unmasked
from parallel_ad.core.dispatch import implements
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.pending import with_saved_values
from parallel_ad.core.sparse_gradient import SparseGradient, of_parts
from parallel_ad.core.tensor import Tensor, Value, conjugated, escaped_trace, resolved
from parallel_ad.engine.anomaly import check_totals
from parallel_ad.engine.commit import commit
from parallel_ad.engine.reach import with_reach
from parallel_ad.engine.rules import Operations, check_saved
from parallel_ad.engine.traversal import Traversal
from parallel_ad.engine.visitor import ParallelVisitor, Tap, Visitor
from parallel_ad.errors import GraphError
from parallel_ad.kernels.memory import recycling
from parallel_ad.runtime import blas
from parallel_ad.runtime.engine import current_engine, current_scheduler
from parallel_ad.runtime.observing import task_observer
from parallel_ad.stand_ins.pieces import whole

#: Takes the gradients of a pass, by leaf. A leaf that got no gradient has None.
Receiver = Callable[[dict[Leaf, Any]], object]
_entry_of = attrgetter("_entry")


def seed_for(output: Value | Node, grad: Any, caller: str) -> Value:
    """Check a seed against its output, and give it the output's dtype. None means ones."""
    if grad is None:
        return np.ones(output.shape, output.dtype) if output.shape else np.array(1, output.dtype)
    tracer = current_mode().tracer
    if not isinstance(grad, Tensor):
        grad = np.asarray(unmasked(grad, caller))
        grad = grad if tracer is None else tracer.adopt(grad)
    if grad.shape != output.shape:
        raise ValueError(
            f"{caller}: the seed gradient has shape {grad.shape}, but the output has shape "
            f"{output.shape}."
        )
    if not np.can_cast(grad.dtype, output.dtype, "same_kind"):
        raise TypeError(f"{caller}: a {grad.dtype} seed does not suit a {output.dtype} output.")
    seed: Value = grad if grad.dtype == output.dtype else grad.astype(output.dtype)
    return seed


def run_pass(
    traversal: Traversal,
    seeds: Sequence[Value],
    retain: bool,
    differentiable: bool = False,
    tap: Tap | None = None,
    to_deliver: bool = False,
) -> dict[Node, Value]:
    """The gradient at each end of the traversal that any gradient reached.

    They are Tensors if the pass is `differentiable` or traced, and otherwise arrays of their own.
    With `to_deliver`, they go straight to `deliver`, so a tracer may leave them uncomputed.
    """
    tracer: Any = current_mode().tracer
    if tracer is not None and tracer.is_real:
        found: dict[Node, Value] = tracer.run_pass(
            traversal, seeds, retain, differentiable, tap is not None, to_deliver
        )
        return found
    return visit_nodes(traversal, seeds, partial(claim, traversal, retain), differentiable, tap)


def claim(traversal: Traversal, retain: bool) -> Operations:
    """Claim the operations of one pass, and compute what `jit` has left pending in them."""
    operations = traversal.claim(retain or current_mode().recording)
    if any(map(_entry_of, operations.values())):
        operations |= {node: with_saved_values(x) for node, x in operations.items() if x._entry}
    return operations


def visit_nodes(
    traversal: Traversal,
    seeds: Sequence[Value],
    claimed: Callable[[], Operations],
    differentiable: bool,
    tap: Tap | None = None,
) -> dict[Node, Value]:
    """Call every rule, bypassing a tracer's own `run_pass`. `claimed` gives the operations."""
    engine, mode = current_engine(), current_mode()
    tracer, traced = mode.tracer, mode.tracer is not None

    def visit() -> dict[Node, Value]:
        # Rules are written as for real numbers, which is right for conjugated gradients.
        start = [conjugated(_as_seed(seed, differentiable or traced)) for seed in seeds]
        operations = claimed()
        check_saved(operations.values())
        kinds = set(map(type, operations.values()))
        operations |= with_reach(traversal.roots, operations, kinds)
        if tracer is not None:
            tracer.note_pass(traversal.children)
            users = [node for node, operation in operations.items() if not operation._builtin]
            operations |= {node: tracer.rule_of(node, operations[node]) for node in users}
            # With plain seeds, the first rules would compute whole arrays and record constants.
            start = [tracer.adopt(seed) for seed in start]
        workers = (task_observer.get() or engine).workers
        in_parallel = traversal.repays_threads(workers) and not traced
        visitor = (ParallelVisitor if in_parallel else Visitor)(traversal, operations, tap)
        if traversal.costly or any(getattr(kind, "_uses_blas", False) for kind in kinds):
            found = blas.single_threaded(partial(visitor.run, start))
        else:
            found = visitor.run(start)
        ends = [end for end in traversal.ends if end in found]
        if mode.watcher is not None:
            check_totals(mode.watcher, [found[end] for end in ends])
        seen: set[int] = set()
        return {end: _unshared(conjugated(found[end]), seen) for end in ends}

    def run() -> dict[Node, Value]:
        # Rules on Tensors are not sharded, or threads would exchange shards in any order.
        partition = None if differentiable else mode.partition
        with changed_mode(recording=differentiable, partition=partition), recycling():
            return engine._scheduler.with_permit(visit)

    # In a copied context, since Ctrl-C can skip an `__exit__` and leave the caller under no_grad.
    return copy_context().run(run)


def _as_seed(seed: Value, keep_tensor: bool) -> Value:
    if isinstance(seed, Tensor):
        return whole(seed) if keep_tensor else read_only(seed._read("A seed"))
    return read_only(seed)


def _unshared(gradient: Any, seen: set[int]) -> Any:
    """Copy a view, or an array that was sent to two inputs: users change gradients in place."""
    if type(gradient) is np.ndarray:
        if gradient.base is not None or id(gradient) in seen:
            gradient = gradient.copy()
    elif type(gradient) is SparseGradient:
        return of_parts([(rows, _unshared(x, seen)) for rows, x in gradient._parts], gradient.shape)
    elif not isinstance(gradient, Tensor):
        gradient = np.array(gradient, order="C")
    seen.add(id(gradient))
    return gradient


@implements("backward")
def backward(
    outputs: Value | Iterable[Value], grads: Any = None, retain_graph: bool = False
) -> None:
    """Add the gradients of several outputs to their Parameters' `.grad`, in one traversal.

    `grads` has one seed for each output; None, for one or for all, means ones.
    """
    if isinstance(outputs, (Tensor, np.ndarray)) or not hasattr(outputs, "__iter__"):
        listed: list[object] = [outputs]
        grads = [grads]
    else:
        listed = list(outputs)
        grads = [None] * len(listed) if grads is None else list(grads)
    if len(grads) != len(listed):
        raise ValueError(f"backward got {len(grads)} seed gradients for {len(listed)} outputs.")
    gradients = partial(leaf_gradients, listed, grads, retain_graph, "backward", to_deliver=True)
    current_scheduler().with_permit(lambda: deliver(gradients()))


def leaf_gradients(
    outputs: Sequence[Any],
    grads: Sequence[Any],
    retain: bool,
    caller: str,
    tap: Tap | None = None,
    to_deliver: bool = False,
) -> dict[Leaf, Value]:
    """What one pass would add to each `.grad`."""
    mode = current_mode()
    roots = [_root(output, mode.tracer is not None, caller) for output in outputs]
    seeds = [seed_for(y, grad, caller) for y, grad in zip(outputs, grads, strict=True)]
    traversal = Traversal(roots)
    if mode.in_transform and any(end.level for end in traversal.ends):
        raise GraphError(
            f"{caller}() cannot run through the arguments of a function that is being "
            "differentiated. Use pad.grad inside it, which nests."
        )
    found = run_pass(traversal, seeds, retain, tap=tap, to_deliver=to_deliver)
    if {Leaf}.issuperset(map(type, found)):
        return cast(dict[Leaf, Value], found)
    # The other ends are arguments of transforms that have returned.
    return {end: gradient for end, gradient in found.items() if isinstance(end, Leaf)}


def deliver(gradients: dict[Leaf, Any]) -> None:
    """Commit the gradients: now, or under `jit` at every replay."""
    if (tracer := current_mode().tracer) is None:
        commit(gradients)
    else:
        tracer.backward(gradients, commit, ())


def _root(output: object, traced: bool, caller: str) -> Node:
    if not isinstance(output, Tensor):
        raise TypeError(
            f"{caller} needs a Tensor computed from a Parameter, not {type(output).__name__}."
        )
    if output._slot is not None and not traced:
        raise escaped_trace()
    if (node := resolved(output)._node) is None:
        raise GraphError(
            f"{caller} got a Tensor with no graph: it depends on no Parameter and on nothing "
            "with requires_grad, or it was computed under no_grad."
        )
    return node
