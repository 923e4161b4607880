"""Records the body of a loop, a branch or a transform as a Graph of its own."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn, TypeVar

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array
from parallel_ad.core.error_state import error_state, raises_on_errors
from parallel_ad.core.mode import Tracer, changed_mode, current_mode, restoring_mode
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.operation import PYTHON_SCALARS, Operation
from parallel_ad.core.tensor import Tensor, Value, alias, outline, unwrap
from parallel_ad.errors import TraceError
from parallel_ad.ir.fallible import may_raise, sizing
from parallel_ad.ir.graph import Graph, Literal, Settings, Var
from parallel_ad.ir.integers import ANY
from parallel_ad.ir.numbers import Number, is_number, with_scalar_inputs
from parallel_ad.ir.opaque import UserForward
from parallel_ad.ir.recorder import Recorder, Source, slots_of
from parallel_ad.ir.replay import Detach, replay
from parallel_ad.ir.simplify import simplified
from parallel_ad.ir.unused_errors import depending_on, is_users_call, unused_among
from parallel_ad.ir.watching import WatchedArray
from parallel_ad.observation import unobserved
from parallel_ad.stand_ins.pieces import Sharded
from parallel_ad.stand_ins.traced_arrays import TracedArray, is_plain, marked_plain
from parallel_ad.trees import Tree

T = TypeVar("T")


class Draws(NamedTuple):
    """What a body reads from outside each time that it runs, in order."""

    sources: list[Source]
    examples: list[Array]

    def taken(self, count: int) -> list[Value]:
        """The values for `count` runs of the body, each stacked along a new first axis."""
        if not self.sources:
            return []
        sources, layouts = self.sources, [(x.shape, x.dtype) for x in self.examples]

        def source() -> list[Array]:
            stacks = [np.empty((count, *shape), dtype) for shape, dtype in layouts]
            for index in range(count):
                drawn = [x for each in sources for x in each()]
                for stack, x in zip(stacks, drawn, strict=True):
                    stack[index] = x
            return stacks

        if (tracer := current_mode().tracer) is None:
            return source()
        examples = [np.broadcast_to(x, (count, *x.shape)) for x in self.examples]
        return tracer.read_all(source, examples)


class Recording(NamedTuple):
    """The Graph's inputs are the captured values, then the arguments, then the draws."""

    graph: Graph
    captured: list[Value]
    draws: Draws
    #: The result, whose arrays are the Graph's outputs, in order.
    result: Tree


class _Body(Recorder):
    """Records a function for a transform. What it closes over becomes an input."""

    def __init__(self, caller: str, outer: Tracer | None, is_derived: bool) -> None:
        super().__init__()
        self._caller, self._outer, self._is_derived = caller, outer, is_derived
        #: Why it cannot be traced. The function may have caught this.
        self.refusal: TraceError | None = None
        # For each captured value, what the function really used.
        self._originals: dict[Var, Value] = {}
        self._error_state, self._mode = error_state.get(), current_mode()
        # The first result of each operation of the user's that may raise on some values.
        self._risky: list[Tensor] = []
        self.compiling = outer is not None and outer.compiling
        self.captured: dict[Var, Tensor | WatchedArray] = {}
        self.drawn: list[Var] = []
        self.draws = Draws([], [])
        self._stand_ins: dict[Hashable, Tensor] = {}

    def argument(self, example: Value, differentiable: bool) -> Tensor:
        # What is first met in a `no_grad` block is still given to the loop with its graph.
        recording = self._mode.recording or current_mode().recording
        differentiable = differentiable and recording and not is_number(example)
        data = np.asarray(outline(example))
        has_node = differentiable and data.dtype.kind in "fc"
        node = Node(None, (), data.shape, data.dtype, level=0) if has_node else None
        stand_in = self.input(example, node)
        return marked_plain(stand_in) if is_plain(example) else stand_in

    def adopt(self, value: Value) -> Tensor:
        if type(value) is not Sharded:
            return super().adopt(value)
        if (stand_in := self._stand_ins.get(value.pieces)) is None:  # Captured as it is, in pieces.
            stand_in = self._stand_ins[value.pieces] = self.argument(value, value.requires_grad)
            self.captured[stand_in._slot] = value.pieces.tensor()
        return _alias_of(stand_in)

    def capture(self, value: Tensor | Array) -> Tensor:
        original = value
        if self._outer is not None:
            value = self._outer.adopt(value)
        if isinstance(value, Tensor):
            key: Hashable = value._slot or id(value._data), value._node, id(type(value))
        elif (known := self._stand_ins.get(key := id(value))) is not None:
            watched = self.captured[known._slot]
            if isinstance(watched, WatchedArray) and watched.freeze_if_changed():
                del self._stand_ins[key]
        if (stand_in := self._stand_ins.get(key)) is None:
            # A frozen Parameter stays in the graph, as it does outside a body.
            differentiable = isinstance(value, Tensor) and value._node is not None
            stand_in = self._stand_ins[key] = self.argument(value, differentiable)
            kept = _unchanging(value) if isinstance(value, Tensor) else WatchedArray(value)
            self.captured[stand_in._slot] = kept
            self._originals[stand_in._slot] = original if type(original) is np.ndarray else kept
        return stand_in if type(stand_in) is Number else _alias_of(stand_in)

    def apply(self, operation: Operation, inputs: Sequence[Value], settings: Settings) -> Value:
        if self.compiling:
            inputs = with_scalar_inputs(self, operation, inputs)
        return super().apply(operation, inputs, settings)

    def scalar_operand(
        self, operation: Operation, operands: Sequence[Value], position: int
    ) -> Value:
        assert self._outer is not None  # It is compiling.
        return self._outer.scalar_operand(operation, operands, position)

    def outputs(self, leaves: Iterable[Value]) -> list[Var]:
        if self.compiling:
            leaves = [with_scalar_inputs(self, Detach(), [leaf])[0] for leaf in leaves]
        results = [self.adopt(alias(leaf)) for leaf in leaves]
        outputs = list(map(self.var_of, results))
        # Where the body's own `grad` has been, values are unused as a rule, and rules raise too.
        risky = [x for x in self._risky if x._node not in self.visited]
        if not (unused := unused_among(risky, self.steps, outputs)):
            return outputs
        if not results:
            self._refuse("may raise, and gives no array")
        return list(map(self.var_of, depending_on(unused, results)))

    def _refuse(self, reason: str) -> NoReturn:
        self.refusal = TraceError(f"{self._caller} cannot trace a function that {reason}.")
        raise self.refusal

    def _record(self, operation: Operation, operands: list[Value], settings: Settings) -> Value:
        if error_state.get() is not self._error_state and raises_on_errors():
            self._refuse("has NumPy raise its errors")
        for k in () if self._is_derived else sizing(type(operation), settings, operands):
            if isinstance(x := operands[k], Tensor):
                operands[k] = x._with_node(x._node)
                operands[k]._data = self._value_in_every_run(x._slot)
        work = partial(super()._record, operation, operands, settings)
        # Watching slows each call down, and the library's own operations have nothing to show.
        result = work() if type(operation) is UserForward else unobserved(work)
        if not self._is_derived:
            step = self.steps[-1]
            if not step.runs_unused and may_raise(step) and is_users_call():
                self._risky.append(_alias_of(result[0] if isinstance(result, tuple) else result))
        return result

    def _value_in_every_run(self, var: Var) -> Array:
        """A shape depends on it, so it must follow from what the body closes over alone."""
        needed, steps = {var}, []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                needed = needed.difference(step.outputs).union(step.inputs)
                steps.append(step)
        inputs = [x for x in needed if type(x) is not Literal]
        if not all(x in self._originals for x in inputs):
            self._refuse("has a shape that depends on traced values")
        values = [self._outside_value(self._originals[x]) for x in inputs]
        with changed_mode(tracer=None, watcher=None, partition=None):
            return np.asarray(replay(Graph(inputs, steps[::-1], [var]), values)[0])

    def _outside_value(self, x: Value) -> Array:
        outer = self._outer
        if not isinstance(x, Tensor) or outer is None:
            return np.asarray(unwrap(x))
        if not isinstance(outer, _Body):
            return outer.value_of(x, "A mask or a count in a loop")
        return x._data if outer._is_derived else outer._value_in_every_run(x._slot)

    def value_of(self, tensor: Tensor, how: str) -> Array:
        if tensor._slot is not None and not tensor._is_pending:
            self._refuse(f"reads a traced value ({how})")
        return tensor._data if self._outer is None else self._outer.value_of(tensor, how)

    def read_all(self, source: Source, examples: Sequence[Value]) -> list[Tensor]:
        values = [self.input(example) for example in examples]
        self.drawn += slots_of(values)
        self.draws.sources.append(source)
        self.draws.examples.extend(value._data for value in values)
        return values

    def read_once(self, source: Callable[[], Value]) -> Value:
        return source() if self._outer is None else self._outer.read_once(source)

    def guard(self, read: Callable[[], T]) -> T:
        return read() if self._outer is None else self._outer.guard(read)

    def note_leaf(self, leaf: Leaf) -> None:
        if self._outer is not None:
            self._outer.note_leaf(leaf)

    def not_replayed(self, why: str) -> None:
        self._refuse(why)

    def effect(self, action: Callable[..., object], values: Sequence[Value]) -> None:
        self._refuse("has an effect, such as a backward(), a step or an update of statistics")

    def backward(self, gradients: object, receive: object, groups: object) -> None:
        self.effect(print, ())


def _alias_of(tensor: Tensor) -> Tensor:
    return tensor._with_node(tensor._node)


def _without_graph(x: Value) -> Value:
    return x.detach() if current_mode().tracer is None or x._in_pieces else x._with_node(None)


def _unchanging(tensor: Tensor) -> Tensor:
    """A later assignment must not show. But a Parameter is known by its identity."""
    return (
        _alias_of(tensor) if type(tensor) in (Tensor, TracedArray) or tensor._is_pending else tensor
    )


def is_array(leaf: object) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | np.generic) or type(leaf) in PYTHON_SCALARS


def record(
    function: Callable[..., Tree],
    examples: Sequence[Value],
    caller: str,
    varied: bool = True,
    is_derived: bool = False,
) -> Recording:
    """Record `function(*examples)`. A Var among the examples stands for any such array.

    Without `varied`, no replay will need a gradient in the arguments. A function that `is_derived`
    from a Graph is given the masks that the Graph was recorded with.
    """
    recorder = _Body(caller, current_mode().tracer, is_derived)
    examples = [x.placeholder() if isinstance(x, Var) else x for x in examples]
    stand_ins = [recorder.argument(example, differentiable=varied) for example in examples]
    for stand_in in stand_ins:
        if type(stand_in) is Number:
            stand_in.bounds = ANY  # It is another number at each step.
    arguments = slots_of(stand_ins)

    def traced() -> tuple[Tree, list[Var]]:
        with changed_mode(tracer=recorder, watcher=None):
            result = function(*stand_ins)
            leaves = filter(is_array, trees.flatten(result)[0])
            return result, recorder.outputs(leaves)

    result, outputs = restoring_mode(traced)
    if recorder.refusal is not None:
        raise recorder.refusal
    for value in recorder.captured.values():
        if isinstance(value, WatchedArray):
            value.freeze_if_changed()
    captured = [getattr(value, "array", value) for value in recorder.captured.values()]
    graph = Graph([*recorder.captured, *arguments, *recorder.drawn], recorder.steps, outputs)
    if captured and current_mode().recording:
        # What it reads only under `no_grad`, or for nothing, must not put results into the graph.
        # A later Detach does not count, since `odeint` looks through those for its switches.
        needed, live = set[object](outputs), set[object](outputs)
        for step in reversed(graph.steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                live.update(() if step.kind is Detach else step.inputs)
        captured = [
            _without_graph(x) if var not in live and getattr(x, "_node", None) else x
            for var, x in zip(recorder.captured, captured, strict=True)
        ]
    return Recording(unobserved(partial(simplified, graph)), captured, recorder.draws, result)
