"""Runs a function on example values, and records the Operations that it applies as a Graph.

The Graph lets a gradient through exactly where the function did, so replaying it on Tensors
differentiates it.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.errors import TraceError
from parallel_ad.graph import trees
from parallel_ad.graph.mode import Tracer, changed_mode, current_mode, restoring_mode
from parallel_ad.graph.node import Node
from parallel_ad.graph.operation import PYTHON_SCALARS, Operation, as_operand, run
from parallel_ad.graph.tensor import Tensor, alias, unwrap, wrap
from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ir.numbers import Number, is_number, number
from parallel_ad.ir.opaque import RecordedRule, UserCall, UserForward
from parallel_ad.ir.replay import Detach
from parallel_ad.ir.simplify import simplified
from parallel_ad.ir.transcript import Transcript
from parallel_ad.ir.watching import WatchedArray
from parallel_ad.ops.indexing import Assign, Index, Scatter

T = TypeVar("T")
#: Gives the arrays of one read of outside state, such as a random draw.
Source = Callable[[], Sequence[Array]]
_TAKE_MASKS = frozenset({Index, Assign, Scatter})
_NO_SETTINGS: dict[str, Any] = {}


class Recorder:
    """What `jit` and the recording of a body have in common. They differ in what lies outside."""

    def __init__(self, exact: bool) -> None:
        self.steps: list[Step] = []
        #: Whether the example values are those that the function would really see.
        self.exact = exact
        # Each Var of ours: itself if no gradient can reach it, else its Detach, once that is made.
        self._detached: dict[Var, Var | None] = {}

    def input(self, example: Value, node: Node | None = None) -> Tensor:
        """A stand-in for a value that each replay supplies."""
        data = np.asarray(unwrap(example))
        var = Var(data.shape, data.dtype if data.dtype.isnative else data.dtype.newbyteorder("="))
        self._detached[var] = var if node is None else None
        stand_in = wrap(data.astype(var.dtype, copy=False), node, var)
        return (
            number(stand_in, getattr(example, "formula", None)) if is_number(example) else stand_in
        )

    def capture(self, value: Tensor | Array) -> Tensor:
        """The stand-in for something that the function closes over."""
        raise NotImplementedError

    def adopt(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            own = value._slot in self._detached or type(value._slot) is Literal
            return value if own else self.capture(value)
        if isinstance(value, np.ndarray):
            return self.capture(value)
        data = np.asarray(value)
        return wrap(data, None, Literal(data[()]))

    def detached(self, var: Any) -> Var:
        if (found := self._detached.get(var, var)) is None:
            found = self._detached[var] = var.twin()
            self._detached[found] = found
            self.steps.append(Step(Detach, _NO_SETTINGS, (var,), (found,)))
        return found

    def is_live(self, var: Var) -> bool:
        """Whether a gradient can flow from it to an input."""
        return self._detached.get(var, var) is not var

    def var_of(self, value: Value) -> Var:
        """What a Step or an output should read, with or without a way for gradients."""
        if not isinstance(value, Tensor):
            return Literal(value)
        live = value._node is not None and current_mode().recording
        return value._slot if live else self.detached(value._slot)

    def read(self, source: Callable[[], Value], example: Value) -> Tensor:
        return self.read_all(lambda: [source()], [example])[0]

    def read_all(self, source: Source, examples: Sequence[Value]) -> list[Tensor]:
        raise NotImplementedError

    def take_rows(self, table: Any, indices: Value, padding: int | None) -> Tensor | None:
        return None

    def rule_of(self, node: Node, operation: Operation) -> Operation:
        return RecordedRule(node, operation)

    def repeat(self, step: Step, operands: Sequence[Value]) -> list[Tensor]:
        self.exact = False
        values = [x if type(x) in PYTHON_SCALARS else self._operand(x, step.kind) for x in operands]
        inputs = [self.detached(x._slot) if isinstance(x, Tensor) else Literal(x) for x in values]
        outputs = [self.input(var.placeholder()) for var in step.outputs]
        self.steps.append(step._replace(inputs=tuple(inputs), outputs=_slots(outputs)))
        return outputs

    def apply(self, operation: Any, inputs: Sequence[Value], settings: dict[str, Any]) -> Value:
        operands = [self._operand(value, operation) for value in inputs]
        if not operation._builtin:
            numbers = tuple(k for k, x in enumerate(operands) if type(x) is Number)
            wrapped: dict[str, Any] = {
                "kind": type(operation),
                "settings": settings,
                "numbers": numbers,
            }
            forward = UserForward(**wrapped)
            *results, _ = self._watched(forward, operands, wrapped)
            wrapped["seen"] = forward.seen
            return tuple(results) if forward.seen.rule.several else results[0]
        if operation._takes_scalars and Number in map(type, operands):
            operands = _settled(operands, operation)
        return self._watched(operation, operands, settings)

    def _watched(self, operation: Any, operands: list[Value], settings: dict[str, Any]) -> Any:
        if type(watcher := current_mode().watcher) is not Transcript:
            return self._record(operation, operands, settings)
        operation._settings = settings
        record = partial(self._record, operation, operands, settings)
        return watcher.forward(operation, operands, record)

    def _operand(self, value: Value, operation: Any) -> Value:
        if isinstance(value, Tensor | np.generic):
            return self.adopt(value)
        if type(operation) is UserCall and getattr(value, "dtype", None) == np.dtype(object):
            return value  # The handle of a node that ran eagerly.
        operand = as_operand(value, operation)
        if not isinstance(operand, np.ndarray) or operand.dtype.kind not in "biufc":
            return operand  # A user's Operation may take any object, and gets it as it is.
        return self.adopt(operand[()] if type(value) in PYTHON_SCALARS else operand)

    def _record(self, operation: Any, operands: list[Value], settings: dict[str, Any]) -> Value:
        kind = type(operation)
        if getattr(operation, "sketch", None):
            operation.forward, self.exact = operation.sketch, False
        result = self._example(operation, operands)
        vars(operation).pop("forward", None)
        several = isinstance(result, tuple)
        outputs = [
            y if isinstance(y, Tensor) else wrap(np.asarray(y), None)
            for y in (result if several else [result])
        ]
        inputs = tuple([self.var_of(x) for x in operands])
        live = any(map(self.is_live, inputs))
        for y in outputs:
            y._slot = var = Var(y._data.shape, y._data.dtype)
            self._detached[var] = None if live and y._node is not None else var
        if kind in _TAKE_MASKS:
            for var, x in zip(inputs[1:], operands[1:], strict=True):
                if var.dtype.kind == "b":
                    var.sample = x._data
        self.steps.append(Step(kind, settings, inputs, _slots(outputs)))
        if operation._origins:
            operation._saved = _traced_saved(operation, operands, outputs)
        operation._fingerprints = ()
        return tuple(outputs) if several else outputs[0]

    def _example(self, operation: Any, operands: list[Value]) -> Value:
        """A `forward` may use the library itself, as it will at a replay."""
        plain = [wrap(x._data, x._node) if isinstance(x, Tensor) else x for x in operands]
        with changed_mode(tracer=None, watcher=None, pinned=None, stand_ins=None):
            if self.exact:
                return run(operation, plain, current_mode())
            with np.errstate(all="ignore"):
                try:
                    return run(operation, plain, current_mode())
                except Exception as error:
                    # The values may be meant for another branch. Only a wrong shape is an error.
                    try:
                        return run(operation, list(map(_harmless, plain)), current_mode())
                    except Exception:
                        raise error from None


def _slots(tensors: Sequence[Tensor]) -> tuple[Var, ...]:
    return tuple([tensor._slot for tensor in tensors])


def _harmless(x: Value) -> Value:
    """A value of the same shape that is a valid index, probability or covariance."""
    if not isinstance(x, Tensor) or x.dtype.kind not in "iufc":
        return x
    data = np.full(x.shape, 0.5 if x.dtype.kind in "fc" else 0, x.dtype)
    if x.dtype.kind in "fc" and x.ndim > 1:
        data += 0.25 * np.eye(x.shape[-2], x.shape[-1])
    elif x.dtype.kind in "fc" and x.ndim:
        data += 0.25 * np.sin(np.arange(x.size) ** 2)  # They may be the entries of a matrix.
    return wrap(data, x._node)


def _settled(operands: list[Value], operation: Operation) -> list[Value]:
    """Give Numbers the dtype that NumPy would give Python's, so that float32 stays float32."""
    kinds = [
        x._data.item() if type(x) is Number else getattr(x, "dtype", x)
        for x in operands
        if x is not None
    ]
    if all(type(kind) in PYTHON_SCALARS for kind in kinds):
        return operands
    dtype = np.result_type(*kinds)
    # A truth value widens nothing, and a narrow integer could not hold every Python int.
    stays = "bi" if dtype.kind in "iu" and _compares(operation) else "b"
    return [
        x.astype(dtype, copy=False) if type(x) is Number and x.dtype.kind not in stays else x
        for x in operands
    ]


def _compares(operation: Operation) -> bool:
    return all(types.endswith("?") or "O" in types for types in _loops_of(operation))


def _loops_of(operation: Operation) -> Sequence[str]:
    return getattr(getattr(operation, "ufunc", None), "types", ["unknown"])


def _traced_saved(operation: Operation, operands: list[Value], outputs: list[Tensor]) -> list[Any]:
    """What was saved, with inputs and outputs as their stand-ins, so the rule is traced too."""
    saved = list(operation._saved)
    for position, origin in enumerate(operation._origins):
        if origin is not None:
            value = operands[origin] if origin >= 0 else outputs[~origin]
            if isinstance(value, Tensor):
                saved[position] = wrap(value._data, None, value._slot)
    return saved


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
    result: Any


class _Body(Recorder):
    """Records a function for a transform. What it closes over becomes an input."""

    def __init__(self, caller: str, outer: Tracer | None) -> None:
        super().__init__(exact=False)
        self._caller, self._outer = caller, outer
        self.compiling = outer is not None and outer.compiling
        self.captured: dict[Var, Tensor | WatchedArray] = {}
        self.drawn: list[Var] = []
        self.draws = Draws([], [])
        self._stand_ins: dict[Hashable, Tensor] = {}

    def argument(self, example: Value, differentiable: bool) -> Tensor:
        data = np.asarray(unwrap(example))
        differentiable = differentiable and data.dtype.kind in "fc" and not is_number(example)
        node = Node(None, (), data.shape, data.dtype, level=0) if differentiable else None
        return self.input(example, node)

    def capture(self, value: Tensor | Array) -> Tensor:
        if self._outer is not None:
            value = self._outer.adopt(value)
        if isinstance(value, Tensor):
            key: Any = value._slot or id(value._data), value._node, type(value)
        elif (known := self._stand_ins.get(key := id(value))) is not None:
            watched: Any = self.captured[known._slot]
            if watched.freeze_if_changed():
                del self._stand_ins[key]
        if (stand_in := self._stand_ins.get(key)) is None:
            differentiable = isinstance(value, Tensor) and value.requires_grad
            stand_in = self._stand_ins[key] = self.argument(value, differentiable)
            kept = _unchanging(value) if isinstance(value, Tensor) else WatchedArray(value)
            self.captured[stand_in._slot] = kept
        return stand_in if type(stand_in) is Number else alias_of(stand_in)

    def value_of(self, tensor: Tensor, how: str) -> Array:
        if tensor._slot is not None:
            raise TraceError(
                f"{how} reads a value that {self._caller} is tracing, for which one run stands "
                "for many, as under jit. Use pad.cond or np.where to choose, pad.while_loop to "
                "repeat, and `pad.array(table)[index]` to index a plain array."
            )
        return tensor._data if self._outer is None else self._outer.value_of(tensor, how)

    def read_all(self, source: Source, examples: Sequence[Value]) -> list[Tensor]:
        values = [self.input(example) for example in examples]
        self.drawn += _slots(values)
        self.draws.sources.append(source)
        self.draws.examples.extend(value._data for value in values)
        return values

    def read_once(self, source: Callable[[], Value]) -> Value:
        return source() if self._outer is None else self._outer.read_once(source)

    def guard(self, read: Callable[[], T]) -> T:
        return read() if self._outer is None else self._outer.guard(read)

    def effect(self, action: Callable[..., object], values: Sequence[Value]) -> None:
        raise TraceError(
            f"{self._caller} cannot replay an effect, such as a backward(), an optimizer's step "
            "or an update of running statistics. Return the values and do that outside, or put "
            "the model in eval() mode."
        )

    def backward(self, gradients: object, receive: object, groups: object) -> None:
        self.effect(print, ())


def alias_of(tensor: Tensor) -> Tensor:
    return wrap(tensor._data, tensor._node, tensor._slot)


def _unchanging(tensor: Tensor) -> Tensor:
    """A later assignment must not show. But a Parameter is known by its identity."""
    return tensor if type(tensor) is not Tensor else alias_of(tensor)


def is_array(leaf: object) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | np.generic) or type(leaf) in PYTHON_SCALARS


def record(function: Callable[..., Any], examples: Sequence[Value], caller: str) -> Recording:
    """Record `function(*examples)`. A Var among the examples stands for any such array."""
    recorder = _Body(caller, current_mode().tracer)
    examples = [x.placeholder() if isinstance(x, Var) else x for x in examples]
    stand_ins = [recorder.argument(example, differentiable=True) for example in examples]
    for stand_in in stand_ins:
        if type(stand_in) is Number:
            stand_in.formula = None  # It is another number at each step.
    arguments = _slots(stand_ins)

    def traced() -> tuple[Any, list[Var]]:
        with changed_mode(tracer=recorder, watcher=None):
            result = function(*stand_ins)
            leaves = filter(is_array, trees.flatten(result)[0])
            return result, [recorder.var_of(recorder.adopt(alias(leaf))) for leaf in leaves]

    result, outputs = restoring_mode(traced)
    for value in recorder.captured.values():
        if isinstance(value, WatchedArray):
            value.freeze_if_changed()
    captured = [getattr(value, "array", value) for value in recorder.captured.values()]
    graph = Graph([*recorder.captured, *arguments, *recorder.drawn], recorder.steps, outputs)
    return Recording(simplified(graph), captured, recorder.draws, result)
