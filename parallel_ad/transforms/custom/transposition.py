"""Turns a user's rule for one mode into one for the other, which works if it is linear."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np

from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Operation, name_of
from parallel_ad.core.tensor import Value, conjugated, unwrap
from parallel_ad.engine.tape import Tape
from parallel_ad.ir.graph import Grads, Var, chosen
from parallel_ad.ops.activations import ActivationGrad, Gate
from parallel_ad.ops.arithmetic import Add, Divide, Ldexp, Multiply, Negative, Positive, Subtract
from parallel_ad.ops.complex_parts import Conjugate
from parallel_ad.ops.elementwise import Chain, ChainDivide, Elementwise, MutualChain
from parallel_ad.ops.matmul import MatMul, MatVec
from parallel_ad.ops.reductions import Extreme
from parallel_ad.ops.trigonometric import Degrees, Radians
from parallel_ad.runtime.context import context_variable
from parallel_ad.transforms.forward_pass import is_straight, random_like
from parallel_ad.transforms.pullbacks import not_none, present

#: From a gradient for each result, a gradient or None for each value. Both are as a rule has them.
Pullback: TypeAlias = Callable[[Sequence[Value]], Grads]
OF_TANGENTS = "the rule must be linear in the tangents, but passes them"
OF_GRADIENTS = "for forward mode, bwd must be linear in the gradient, but passes it"
_SUMS = (Add, Subtract, Negative, Positive)
_PRODUCTS = (Multiply, Chain, Divide, ChainDivide, MatMul, MatVec)
# These too are linear in one input.
_SCALING = (ActivationGrad, Conjugate, Degrees, Gate, Ldexp, MutualChain, Radians)
_TOLERANCE = 1e-3
_tangent_level: ContextVar[int | None] = context_variable("tangent_level", default=None)


def transposed_rule(
    linear: Callable[..., Grads], like: Sequence[Value | Var], name: str, demand: str
) -> Pullback:
    """The pullback of a function that is linear in vectors `like` these."""
    used: list[bool] = []

    def present_results(*vectors: Value) -> list[Value]:
        token = _tangent_level.set(current_mode().levels[-1])
        try:
            used.extend(present(results := linear(*vectors)))
        finally:
            _tangent_level.reset(token)
        return not_none(results)

    def pullback(seeds: Sequence[Value]) -> Grads:
        found, _ = tape.gradients(list(map(conjugated, chosen(seeds, used))), retain=True)
        return [x if x is None else conjugated(x) for x in found]

    # Any point would do, but at zeros or ones an iterative solver might take no step.
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        tape = Tape(present_results, [random_like(x, rng) for x in like], name, has_aux=False)
        if (culprit := _first_curved(tape)) and not _acts_linearly(linear, tape, rng):
            raise TypeError(f"{name}: {demand} through {name_of(culprit)}.")
    return pullback


def has_tangents(values: Iterable[Value]) -> bool:
    """Whether some depend on the tangents of a rule that is being transposed.

    A function that gets such values is itself linear in them, so its own code is transposed. Its
    rule might call it on tangents again, without end.
    """
    nodes = not_none([getattr(x, "_node", None) for x in values])
    return any(node.level == _tangent_level.get() for node in nodes)


def _first_curved(tape: Tape) -> Operation | None:
    """An operation that is known not to be linear in what depends on the tape's arguments."""
    readers: dict[Node | None, list[Node]] = {}
    for node in tape.nodes():
        for edge in node.edges:
            readers.setdefault(edge, []).append(node)
    moved, pending = set[Node](), list(tape.targets)
    while pending:
        if (node := pending.pop()) not in moved:
            moved.add(node)
            pending += readers.get(node, ())
    for node in filter(moved.__contains__, tape.nodes()):
        kind, flags = type(node.operation), [edge in moved for edge in node.edges]
        if issubclass(kind, _PRODUCTS):
            is_linear = is_straight(kind, flags)
        else:
            is_linear = issubclass(kind, _SUMS) or (issubclass(kind, _SCALING) and sum(flags) == 1)
        if issubclass(kind, (Elementwise, Extreme, *_PRODUCTS)) and not is_linear:
            return node.operation
    return None


def _acts_linearly(linear: Callable[..., Grads], tape: Tape, rng: np.random.Generator) -> bool:
    """Whether its slope also gives its value far away, as for a solver whose steps are curved.

    A traced loop is not looked into, so only eager mode needs this.
    """
    if current_mode().tracer is not None:
        return False
    far = [-1000 * random_like(node, rng) for node in tape.targets]
    weights = [random_like(y, rng) for y in tape.outputs]
    with changed_mode(recording=False):
        slopes, values = tape.gradients(weights, retain=True)[0], not_none(linear(*far))
    terms = [
        (np.conj(unwrap(a)) * unwrap(b) * sign).real.ravel()
        for firsts, seconds, sign in ((slopes, far, 1), (weights, values, -1))
        for a, b in zip(firsts, seconds, strict=True)
        if a is not None
    ]
    return bool(abs((flat := np.concatenate(terms)).sum()) <= _TOLERANCE * abs(flat).sum())
