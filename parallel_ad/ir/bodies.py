"""Records the body of a loop, a branch or a transform as a Graph of its own."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array
from parallel_ad.core.error_state import error_state, raises_on_errors
from parallel_ad.core.introspection import LIBRARIES, callers, module_name
from parallel_ad.core.mode import Tracer, changed_mode, current_mode, restoring_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import PYTHON_SCALARS, Operation
from parallel_ad.core.tensor import Operand, Tensor, Value, alias, outline, unwrap
from parallel_ad.errors import TraceError
from parallel_ad.ir.chained_indices import join_indices
from parallel_ad.ir.distances import Origin
from parallel_ad.ir.fallible import may_raise, sizing
from parallel_ad.ir.graph import Graph, Literal, Results, Settings, Var, chosen, leading_to, split
from parallel_ad.ir.integers import ANY
from parallel_ad.ir.masked_writes import FEWEST_BYTES, narrow_choices
from parallel_ad.ir.numbers import Number, is_number, with_scalar_inputs
from parallel_ad.ir.opaque import UserForward
from parallel_ad.ir.recorder import Recorder, Source, slots_of
from parallel_ad.ir.replay import Detach, replay
from parallel_ad.ir.simplify import merge_common_work, simplified
from parallel_ad.ir.watched_array import WatchedArray
from parallel_ad.observation import unobserved
from parallel_ad.ops.checks import unless
from parallel_ad.ops.indexing import Assign, Index
from parallel_ad.stand_ins.pieces import Sharded, first_part
from parallel_ad.stand_ins.traced_arrays import TracedArray, is_plain, marked_plain
from parallel_ad.trees import Tree

# These derive operations that the Python loop would never have run, so their errors do not count.
_DERIVING = tuple(f"parallel_ad.{x}" for x in ("transforms", "engine", "solvers", "ops.assignment"))


class Draws(NamedTuple):
    """A body's reads of outside state, such as random draws, which each run repeats in order."""

    sources: list[Source]
    examples: list[Array]

    def taken(self, count: int) -> Sequence[Value]:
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


class RecordedBody(NamedTuple):
    """The Graph's inputs are the captured values, then the arguments, then the draws."""

    graph: Graph
    captured: list[Value]
    draws: Draws
    #: The result, whose arrays are the Graph's outputs, in order.
    result: Tree


class _BodyRecorder(Recorder):
    """Records a function for a transform. What it closes over becomes an input."""

    def __init__(self, caller: str, outer: Tracer | None, is_derived: bool) -> None:
        super().__init__(outer)
        self._caller, self._is_derived = caller, is_derived
        #: Why the function cannot be traced. It is kept since the function may catch the error.
        self.refusal: TraceError | None = None
        # The value behind each captured Var, for computing the masks that decide shapes.
        self._originals: dict[Var, Value] = {}
        self._error_state, self._mode = error_state.get(), current_mode()
        # The first result of each operation of the user's that may raise on some values. It must
        # run even if it is unused, as a `cholesky` that checks a matrix is.
        self._risky: list[Tensor] = []
        self.captured: dict[Var, Tensor | WatchedArray] = {}
        self.drawn: list[Var] = []
        self.draws = Draws([], [])
        self._stand_ins: dict[Hashable, Tensor] = {}
        #: If wanted: what each captured Var that is no Tensor held when it was first used.
        self.constants: dict[Var, Any] | None = None

    def argument(self, example: Any, differentiable: bool) -> Tensor:
        # A value first used inside the body's own `no_grad` block must still keep its graph.
        recording = self._mode.recording or current_mode().recording
        differentiable = differentiable and recording and not is_number(example)
        data = np.asarray(outline(example))
        has_node = differentiable and data.dtype.kind in "fc"
        node = Node(None, (), data.shape, data.dtype, level=0) if has_node else None
        stand_in = self.input(example, node)
        return marked_plain(stand_in) if is_plain(example) else stand_in

    def adopt(self, value: Operand) -> Tensor:
        if type(value) is not Sharded:
            return super().adopt(value)
        if (stand_in := self._stand_ins.get(value.pieces)) is None:  # Captured without joining.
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
            is_kept = isinstance(kept, Tensor) and type(original) is not np.ndarray
            self._originals[stand_in._slot] = cast(Tensor, kept) if is_kept else original
            if self.constants is not None and not isinstance(original, Tensor):
                is_plain_array = type(original) is np.ndarray
                self.constants[stand_in._slot] = original.copy("K") if is_plain_array else original
        return stand_in if type(stand_in) is Number else _alias_of(stand_in)

    def apply(self, operation: Operation, inputs: Sequence[Operand], settings: Settings) -> Results:
        if self._outer is not None and self.compiling:
            inputs = with_scalar_inputs(self._outer, operation, inputs)
        return super().apply(operation, inputs, settings)

    def outputs(self, leaves: Iterable[Operand]) -> list[Var]:
        if self._outer is not None and self.compiling:
            leaves = [with_scalar_inputs(self._outer, Detach(), [leaf])[0] for leaf in leaves]
        results = [self.adopt(alias(leaf)) for leaf in leaves]
        outputs = list(map(self.var_of, results))
        # A `grad` inside the body drops the function's value, but its rules raise the same errors.
        risky = [x for x in self._risky if x._node not in self.visited]
        if not risky:
            return outputs
        graph = merge_common_work(Graph((), self.steps, [*outputs, *slots_of(risky)]))
        wanted, checks = split(graph.outputs, len(outputs))
        used = {step.outputs[0] for step in leading_to(wanted, graph.steps)}
        if not (unused := chosen(risky, [x not in used for x in checks])):
            return outputs
        if not results:
            self._refuse("may raise, and gives no array")
        return list(map(self.var_of, _depending_on(unused, results)))

    def _refuse(self, reason: str) -> NoReturn:
        self.refusal = TraceError(f"{self._caller} cannot trace a function that {reason}.")
        raise self.refusal

    def _record(self, operation: Operation, operands: list[Any], settings: Settings) -> Results:
        if error_state.get() is not self._error_state and raises_on_errors():
            self._refuse("has NumPy raise its errors")
        for k in () if self._is_derived else sizing(type(operation), settings, operands):
            if isinstance(x := operands[k], Tensor):
                operands[k] = _alias_of(x)
                operands[k]._data = self._value_in_every_run(x._slot)
        work = partial(super()._record, operation, operands, settings)
        # The purity check slows each call, and only a user's Operation can be impure.
        result = work() if type(operation) is UserForward else unobserved(work)
        if not self._is_derived:
            step = self.steps[-1]
            if not step.runs_unused and may_raise(step) and _is_users_call():
                self._risky.append(_alias_of(result[0] if isinstance(result, tuple) else result))
        return result

    def _value_in_every_run(self, var: Var) -> Array:
        """The value of a Var that decides a shape, and so may depend only on captured values."""
        graph = Graph((), leading_to([var], self.steps), [var])
        inputs = [x for x in graph.read() - graph.makers().keys() if type(x) is not Literal]
        if not all(x in self._originals for x in inputs):
            self._refuse("has a shape that depends on traced values")
        values = [outside_value(self._outer, self._originals[x]) for x in inputs]
        with changed_mode(tracer=None, watcher=None, partition=None):
            return np.asarray(replay(Graph(inputs, graph.steps, [var]), values)[0])

    def origin_of(self) -> Origin:
        """It looks through what the body closes over, into the bodies around it."""
        own = super().origin_of()
        if not isinstance(self._outer, Recorder):
            return own
        outer = self._outer.origin_of()
        outside = {var: x._slot for var, x in self.captured.items() if isinstance(x, Tensor)}

        def origin(var: Var) -> Any:
            return found if type(found := own(var)) is tuple else outer(outside.get(var) or var)

        return origin

    def value_of(self, tensor: Tensor, how: str) -> Array:
        if tensor._slot is not None and not tensor._is_pending:
            self._refuse(f"reads a traced value ({how})")
        return tensor._data if self._outer is None else self._outer.value_of(tensor, how)

    def read_all(self, source: Source, examples: Sequence[Operand]) -> list[Tensor]:
        values = [self.input(example) for example in examples]
        self.drawn += slots_of(values)
        self.draws.sources.append(source)
        self.draws.examples.extend(value._data for value in values)
        return values

    def not_replayed(self, why: str) -> None:
        self._refuse(why)

    def effect(self, action: Callable[..., object], values: Sequence[Value]) -> None:
        self._refuse("has an effect, such as a backward(), a step or an update of statistics")

    def backward(self, gradients: object, receive: object, groups: object) -> None:
        self.effect(print, ())


def outside_value(outer: Tracer | None, x: Value) -> Array:
    """The value of something that a body has captured from this tracer, to decide a shape."""
    if not isinstance(x, Tensor) or outer is None:
        return np.asarray(unwrap(x))
    if not isinstance(outer, _BodyRecorder):
        return outer.value_of(x, "A mask or a count in a loop")
    return x._data if outer._is_derived else outer._value_in_every_run(x._slot)


def _is_users_call() -> bool:
    """Whether the user's code asked for the operation that is being recorded."""
    for module in map(module_name, callers()):
        if module.startswith(_DERIVING) or not module.startswith(LIBRARIES):
            return not module.startswith(_DERIVING)
    return False


def _depending_on(unused: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """The same results, made to depend on `unused`, so that no pass drops it."""
    never: Any = np.any(np.stack([np.any(x != x) for x in unused])) & False
    # Floats are preferred, since a plan calls Python to pass on an integer such as a loop counter.
    kinds = "f" if any(y.dtype.kind == "f" for y in results) else "biuc"

    def guarded(y: Tensor) -> Value:
        if y.nbytes < FEWEST_BYTES:
            return unless(never, y, "Never raised.")
        first = {"template": (0,) * y.ndim}  # One element, so that no step goes over them all.
        return Assign.apply(y, unless(never, Index.apply(y, **first), "Never raised."), **first)

    return cast(list[Tensor], [guarded(y) if y.dtype.kind in kinds else y for y in results])


def _alias_of(tensor: Tensor) -> Tensor:
    return tensor._with_node(tensor._node)


def _unchanging(tensor: Tensor) -> Tensor:
    """An alias, which later assignments leave alone. A Parameter stays, as its identity counts."""
    is_result = type(tensor) in (Tensor, TracedArray) or tensor._is_pending
    return _alias_of(tensor) if is_result else tensor


def is_array(leaf: object) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | np.generic) or type(leaf) in PYTHON_SCALARS


def record(
    function: Callable[..., Tree],
    examples: Sequence[Operand | Var],
    caller: str,
    varied: bool = True,
    is_derived: bool = False,
    constants: dict[Var, Any] | None = None,
) -> RecordedBody:
    """Record `function(*examples)`. A Var among the examples stands for any such array.

    With `varied=False`, no replay needs a gradient in the arguments. `is_derived` says that the
    function replays a Graph, and so already has the masks that the Graph was recorded with.
    `constants` gets the values of the captured inputs that are no Tensors.
    """
    recorder = _BodyRecorder(caller, current_mode().tracer, is_derived)
    recorder.constants = constants
    arrays = [x.placeholder() if isinstance(x, Var) else x for x in examples]
    stand_ins = [recorder.argument(x, differentiable=varied) for x in arrays]
    for stand_in in stand_ins:
        if type(stand_in) is Number:
            stand_in.bounds = ANY  # Its value changes from step to step.
    arguments = slots_of(stand_ins)

    def traced() -> tuple[Tree, list[Var]]:
        with changed_mode(tracer=recorder, watcher=None):
            result = function(*stand_ins)
            leaves = filter(is_array, trees.flatten(result)[0])
            return result, recorder.outputs(leaves)

    result, outputs = restoring_mode(traced)
    if recorder.refusal is not None:
        raise recorder.refusal
    captured = [x if isinstance(x, Tensor) else x.as_used() for x in recorder.captured.values()]
    graph = Graph([*recorder.captured, *arguments, *recorder.drawn], recorder.steps, outputs)
    if captured and current_mode().recording:
        # Values read only under `no_grad`, or by dead work, must not give the results a graph. A
        # Detach further on does not count, since `odeint` looks through those for its switches.
        steps = [x for x in leading_to(outputs, graph.steps) if x.kind is not Detach]
        live = Graph((), steps, outputs).read()
        for k, (var, x) in enumerate(zip(recorder.captured, captured, strict=True)):
            if var not in live and isinstance(x, Tensor) and getattr(first_part(x), "_node", None):
                is_eager = current_mode().tracer is None
                captured[k] = x.detach() if is_eager or x._in_pieces else x._with_node(None)
    return RecordedBody(
        unobserved(lambda: narrow_choices(join_indices(simplified(graph)))),
        captured,
        recorder.draws,
        result,
    )
