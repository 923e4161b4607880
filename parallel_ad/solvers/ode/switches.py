"""Finds the Steps of a Graph at which its result may jump: comparisons, signs, floors and such."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Graph, Literal, Mask, Step, Var, chosen, split
from parallel_ad.ir.replay import Detach, apply_step, replay
from parallel_ad.kernels.elementwise import chain_divide
from parallel_ad.ops.activations import Gate
from parallel_ad.ops.piecewise import RoundDecimals
from parallel_ad.ops.pooling import MaxPoolGrad
from parallel_ad.ops.shapes import Cast
from parallel_ad.ops.sorting import MatchByValue
from parallel_ad.solvers.typed import ZERO
from parallel_ad.transforms.call import Call
from parallel_ad.transforms.cond import Cond, cond
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.implicit import Solution
from parallel_ad.transforms.masking import can_fail
from parallel_ad.transforms.pullbacks import derive
from parallel_ad.transforms.scan import Scan, scan
from parallel_ad.transforms.while_loop import While, while_loop
from parallel_ad.trees import Tree


class SwitchSite(NamedTuple):
    #: Integers that change wherever the result may jump.
    mode: Value
    #: The switching function, if known: it is smooth, and constant along each change of the mode.
    level: Value | None
    #: Whether it depends on the state or a varied parameter, and not just on the time.
    sensitive: bool
    #: Whether it turns something on or off, or separates two such times, unlike a table's index.
    is_event: bool = False


class _Dependence(NamedTuple):
    """Which inputs of a Graph depend on what."""

    #: On the state or the time.
    moving: Mask
    #: On the state or a varied parameter.
    sensitive: Mask
    on_state: Mask

    @classmethod
    def all_of(cls, graph: Graph) -> "_Dependence":
        every = (True,) * len(graph.inputs)
        return cls(every, every, every)


class Switches(NamedTuple):
    """A Graph from a Field's inputs to the modes and then the known levels, all as vectors."""

    graph: Graph
    has_level: Mask
    sensitive: Mask
    #: Which are events that depend only on the time.
    scheduled: Mask

    def watched(self, only_scheduled: bool) -> Mask:
        pairs = zip(self.scheduled, self.sensitive, strict=True)
        return tuple([a or (b and not only_scheduled) for a, b in pairs])

    def signature(self, inputs: Sequence[Value], watched: Mask) -> Value:
        """One number that changes when any watched mode does."""

        def hashed(*values: Value) -> list[Value]:
            return [_hash(chosen(replay(self.graph, values)[: len(watched)], watched))]

        graph = self.graph.derived(("hash", watched), lambda: derive(hashed, self.graph.inputs)[0])
        return traced(replay(graph, inputs)[0])


def switches_of(graph: Graph, varied: Mask) -> Switches:
    """The switches in the Graph of a Field. `varied` says which of its parameters are."""

    def make() -> Switches:
        found: list[SwitchSite] = []

        def listed(*values: Value) -> list[Value]:
            fixed = (False,) * len(varied)
            masks = (*fixed, True, True), (*varied, True, False), (*fixed, True, False)
            found.extend(_find(graph, values, _Dependence(*masks)))
            levels = [x.level.reshape(-1) for x in found if x.level is not None]
            return [*(x.mode.astype(np.int64).reshape(-1) for x in found), *levels]

        made, _ = derive(listed, graph.inputs)
        has_level = tuple([x.level is not None for x in found])
        scheduled = tuple([x.is_event and not x.sensitive for x in found])
        return Switches(made, has_level, tuple([x.sensitive for x in found]), scheduled)

    return graph.derived(("switches", varied), make)


def _hash(modes: Sequence[Value]) -> Value:
    total, generator = traced(np.int64(0)), np.random.default_rng(0)
    for mode in modes:
        weights = generator.integers(1, 1 << 30, mode.shape)
        total = total + (traced(mode).astype(np.int64) * weights).sum()
    return total


def _compared(result: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return result, a - b


def _rounded(result: Value, x: Value, *_: Value) -> tuple[Value, Value]:
    return result, x


def _wrapped(result: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return np.rint((a - result) / b), a / b


def _at_zero(x: Value) -> tuple[Value, Value]:
    return np.sign(x), x


# From the result and the operands of a ufunc, its mode and its level.
_JUMPS: dict[object, Callable[..., tuple[Value, Value]]] = {
    **dict.fromkeys([np.less, np.less_equal, np.greater, np.greater_equal], _compared),
    **dict.fromkeys([np.equal, np.not_equal], _compared),
    **dict.fromkeys([np.sign, np.signbit, np.floor, np.ceil, np.trunc, np.rint], _rounded),
    np.heaviside: lambda result, x, _: _at_zero(x),
    np.arctan2: lambda result, y, _: _at_zero(y),
    np.copysign: lambda result, _, x: (np.signbit(x), x),
    np.floor_divide: lambda result, a, b: (result, a / b),
    **dict.fromkeys([np.remainder, np.fmod], _wrapped),
}
# From the operand of a ufunc, a mode that changes where the result turns from rising to falling.
_TURNS: dict[object, Callable[[Value], Value]] = {
    **dict.fromkeys([np.absolute, np.fabs, np.square, np.power], np.signbit),
    np.sin: lambda x: np.rint(x / np.pi),
    np.cos: lambda x: np.floor(x / np.pi),
}
_DIVISIONS = np.divide, np.reciprocal, chain_divide


def _find(graph: Graph, inputs: Sequence[Value], depends: _Dependence) -> list[SwitchSite]:
    """The switches that depend on the moving inputs."""
    moves, sensed, on_state = (graph.depending_on(chosen(graph.inputs, x)) for x in depends)
    matters, signs = _sources(graph, graph.outputs), _hidden_signs(graph)
    # A dose such as `t % 24 < 1` is off at both ends of a long step, but `t % 24` has wrapped.
    tests = [x.outputs[0] for x in graph.steps if _is_test(x) and x.outputs[0] not in on_state]
    known = {*_JUMPS, *_TURNS}
    events = _sources(graph, tests) & {x.outputs[0] for x in graph.steps if _ufunc(x) in known}
    values = dict(zip(graph.inputs, inputs, strict=True))
    # A comparison may be recorded as reading detached values, but its level needs their gradients.
    attached: dict[Var, Value] = {}
    found: list[SwitchSite] = []
    for step in graph.steps:
        operands = [x.value if isinstance(x, Literal) else values[x] for x in step.inputs]
        results = apply_step(step, operands)
        values.update(zip(step.outputs, results, strict=True))
        operands = [attached.get(var, x) for var, x in zip(step.inputs, operands, strict=True)]
        if step.kind is Detach:
            attached[step.outputs[0]] = operands[0]
        elif not matters.isdisjoint(step.outputs) and any(
            var in moves and var.is_inexact for var in step.inputs
        ):
            masks = (tuple([v in x for v in step.inputs]) for x in (moves, sensed, on_state))
            own = _Dependence(*masks)
            if step.graphs():
                found += _within(step, operands, own)
            else:
                output, ufunc = step.outputs[0], _ufunc(step)
                pairs = _modes_and_levels(step, operands, results, own.moving, own.sensitive)
                pairs = [*pairs, _at_zero(operands[0])] if output in signs else pairs
                found += [SwitchSite(*pair, any(own.sensitive), output in events) for pair in pairs]
                if output in events and ufunc in _TURNS and own.moving[0]:
                    # Nothing jumps at a turning point, so it never counts as sensitive.
                    found.append(SwitchSite(_TURNS[ufunc](operands[0].real), None, False, True))
    return found


def _sources(graph: Graph, ends: Sequence[Var]) -> set[Var]:
    """All that `ends` depend on, except a solver's iterations, which its solution hides."""
    reached = set(ends)
    for step in reversed(graph.steps):
        if reached.isdisjoint(step.outputs):
            continue
        if step.kind is Solution:
            reached.update(var for var in step.inputs[1:] if var.is_inexact)
        else:
            reached.update(step.inputs)
    return reached


def _ufunc(step: Step) -> object:
    return getattr(step.kind, "ufunc", None)


def _is_test(step: Step) -> bool:
    ufunc = _ufunc(step)
    is_test = _JUMPS.get(ufunc) is _compared or ufunc in (np.heaviside, np.sign, np.signbit)
    return is_test and any(var.is_inexact for var in step.inputs)


def _hidden_signs(graph: Graph) -> set[Var]:
    """The magnitudes that something is divided by, as in `x / abs(x)` and `x / sqrt(x * x)`."""
    dividing = [x for x in graph.steps if _ufunc(x) in _DIVISIONS]
    divisors = _sources(graph, [step.inputs[-1] for step in dividing])
    roots = {step.inputs[0] for step in graph.steps if _ufunc(step) in (np.sqrt, np.power)}

    def is_magnitude(step: Step) -> bool:
        is_square = _ufunc(step) in (np.square, np.power) or (
            _ufunc(step) is np.multiply and step.inputs[0] is step.inputs[1]
        )
        return _ufunc(step) in (np.absolute, np.fabs) or (is_square and step.outputs[0] in roots)

    found = [x for x in graph.steps if is_magnitude(x) and x.inputs[0].dtype.kind == "f"]
    return {step.outputs[0] for step in found} & divisors


def _modes_and_levels(
    step: Step, operands: Sequence[Value], results: Sequence[Value], moving: Mask, sensitive: Mask
) -> Sequence[tuple[Value, Value | None]]:
    output, (result, *_) = step.outputs[0], results
    whole_numbers = [(y, None) for y in results if y.dtype.kind in "biu"]
    if any(var.dtype.kind == "c" for var in step.inputs):
        return whole_numbers
    if _ufunc(step) in _JUMPS:
        mode, level = _JUMPS[_ufunc(step)](result, *map(traced, operands))
        return [(np.broadcast_to(mode, output.shape), np.broadcast_to(level, output.shape))]
    if step.kind is RoundDecimals:
        return [(np.rint(result * 10.0 ** step.settings["decimals"]), operands[0])]
    if step.kind is Cast and not output.is_inexact:
        return [(result, operands[0])]
    if step.settings.get("function") is np.searchsorted and not (moving[0] or sensitive[0]):
        return [(result, operands[1])]
    # These rules of functions with kinks compare values within one Step.
    if step.kind is Gate:
        return [(operands[1] > 0, operands[1])]
    if step.kind is MatchByValue:
        return [(np.argsort(x), None) for x in operands[1:]]
    if step.kind is MaxPoolGrad:
        ones = np.ones_like(operands[0])
        return [(MaxPoolGrad.apply(ones, *operands[1:], **step.settings) != 0, None)]
    return whole_numbers


def _within(step: Step, operands: list[Value], depends: _Dependence) -> list[SwitchSite]:
    """The switches in a Step's Graphs. Those that may not run merge into one, without a level."""
    if issubclass(step.kind, Call):
        return _find(step.settings["graph"], operands, depends)
    if step.kind is Cond:
        found: list[SwitchSite] = []
        for branch, taken in zip(step.graphs(), (operands[0], ~operands[0]), strict=True):
            find = partial(_find, branch, operands[1:], _Dependence(*(x[1:] for x in depends)))
            if not can_fail(branch):
                found += find()
            elif _may_switch(branch):
                mode = cond(taken, partial(_hash_of, find), lambda: ZERO)
                found.append(SwitchSite(mode, None, any(depends.sensitive)))
        return found
    if step.kind in (Scan, While) and _may_switch(step.settings["body"]):
        return [SwitchSite(_hash_of_loop(step, operands), None, any(depends.sensitive))]
    return []


def _may_switch(graph: Graph) -> bool:
    every = _Dependence.all_of(graph)
    return bool(derive(lambda *x: [s.mode for s in _find(graph, x, every)], graph.inputs)[1])


def _hash_of(find: Callable[[], list[SwitchSite]]) -> Value:
    return _hash([switch.mode for switch in find()])


def _hash_of_loop(step: Step, operands: list[Value]) -> Value:
    body, settings = step.settings["body"], step.settings
    constants, carries, rows = split(operands, settings["constants"], settings["carries"])
    every = _Dependence.all_of(body)

    def turn(state: Tree, row: Sequence[Value] = ()) -> tuple[Value, list[Value]]:
        inputs = [*constants, *state[1], *row]
        total = (3 * state[0] + _hash_of(partial(_find, body, inputs, every))) % (1 << 59)
        return total, [traced(y) for y in replay(body, inputs)[: len(carries)]]

    start = np.int64(0), [traced(x) for x in carries]
    if step.kind is While:
        return while_loop(lambda state: state[1][0], turn, start)[0]
    length, reverse = settings["length"], settings["reverse"]
    return scan(lambda state, row: (turn(state, row), None), start, rows, length, reverse)[0][0]
