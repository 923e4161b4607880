"""Runs a function on example values, and records the Operations that it applies as a Graph.

The Graph lets a gradient through exactly where the function did, so replaying it on Tensors
differentiates it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import Tracer, current_mode
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.operation import PYTHON_SCALARS, Operation, as_operand
from parallel_ad.core.tensor import Operand, Tensor, Value, outline, settled, wrap
from parallel_ad.ir.distances import Origin, distance
from parallel_ad.ir.examples import note_masks, run_on_examples
from parallel_ad.ir.graph import Literal, Results, Settings, Step, Var, is_numeric
from parallel_ad.ir.integers import checked_literal
from parallel_ad.ir.numbers import Number, in_loop_dtypes, is_number, number
from parallel_ad.ir.opaque import RecordedRule, UserCall, UserForward
from parallel_ad.ir.replay import Detach
from parallel_ad.ir.transcript import Transcript
from parallel_ad.stand_ins.arrays import TracedFloat
from parallel_ad.stand_ins.traced_arrays import is_plain, marked_plain
from parallel_ad.state.tables import Table

#: Gives the arrays of one read of outside state, such as a random draw.
Source = Callable[[], Sequence[Array]]
T = TypeVar("T")
_NO_SETTINGS: Settings = {}


class Recorder:
    """The base of Tracers that build a Graph. Subclasses decide how to treat closed-over values."""

    is_real = False

    def __init__(self, outer: Tracer | None) -> None:
        self._outer = outer
        self.compiling = outer is not None and outer.compiling
        self.steps: list[Step] = []
        #: The nodes that its backward passes have been through.
        self.visited: set[Node | None] = set()
        # For each Var made here: itself if it has no gradient, else its Detach's output, or None.
        self._detached: dict[Var, Var | None] = {}

    def input(self, example: Operand, node: Node | None = None) -> Tensor:
        """A stand-in for a value that each replay supplies."""
        data = np.asarray(outline(example))
        var = Var(data.shape, data.dtype if data.dtype.isnative else data.dtype.newbyteorder("="))
        self._detached[var] = var if node is None else None
        stand_in = wrap(data.astype(var.dtype, copy=False), node, var)
        if type(example) is Number:
            return number(stand_in, example.bounds)
        if type(example) is int:
            checked_literal(example)
        return number(stand_in) if is_number(example) else stand_in

    def capture(self, value: Value) -> Tensor:
        """The stand-in for something that the function closes over."""
        raise NotImplementedError

    def adopt(self, value: Operand) -> Tensor:
        if isinstance(value, Tensor):
            return value if self.owns(value) else self.capture(value)
        if isinstance(value, TracedFloat | np.ndarray):
            return self.capture(settled(value))
        data = np.asarray(value)
        return marked_plain(wrap(data, None, Literal(data[()])))

    def scalar_operand(
        self, operation: Operation, operands: Sequence[Value], position: int
    ) -> Value:
        assert self._outer is not None  # Only called while compiling.
        return self._outer.scalar_operand(operation, operands, position)

    def detached(self, var: Var) -> Var:
        if (found := self._detached.get(var, var)) is None:
            found = self._detached[var] = var.twin()
            self._detached[found] = found
            self.steps.append(Step(Detach, _NO_SETTINGS, (var,), (found,)))
        return found

    def detach(self, tensor: Tensor) -> Tensor:
        stopped = wrap(tensor._data, None, self.detached(tensor._slot))
        return marked_plain(stopped) if tensor._is_plain else stopped

    def share(self, new: Tensor, tensor: Tensor) -> None:
        tensor = self.detach(self.adopt(tensor))
        new._data, new._slot = tensor._data, tensor._slot

    def owns(self, tensor: Tensor) -> bool:
        return tensor._slot in self._detached or type(tensor._slot) is Literal

    def flush(self) -> None:
        """Nothing is pending, since nothing really runs."""

    def is_live(self, var: Var) -> bool:
        """Whether a gradient can flow from it to an input."""
        return self._detached.get(var, var) is not var

    def var_of(self, value: Operand) -> Var:
        """The Var that a Step or an output should read: a detached one if no gradient may flow."""
        if not isinstance(value, Tensor):
            return Literal(value)
        live = value._node is not None and current_mode().recording
        return value._slot if live else self.detached(value._slot)

    def read(self, source: Callable[[], Array], example: Operand) -> Tensor:
        return self.read_all(lambda: [source()], [example])[0]

    def read_all(self, source: Source, examples: Sequence[Operand]) -> list[Tensor]:
        raise NotImplementedError

    def read_once(self, source: Callable[[], Array]) -> Value:
        return source() if self._outer is None else self._outer.read_once(source)

    def guard(self, read: Callable[[], T]) -> T:
        return read() if self._outer is None else self._outer.guard(read)

    def note_leaf(self, leaf: Leaf) -> None:
        if self._outer is not None:
            self._outer.note_leaf(leaf)

    def take_rows(self, table: Table, indices: Value, padding: int | None) -> Tensor | None:
        return None

    def distance(self, start: Tensor, stop: Tensor) -> int | None:
        return distance(start._slot, stop._slot, self.origin_of())

    def origin_of(self) -> Origin:
        makers = {y: step for step in self.steps for y in step.outputs if len(step.outputs) == 1}
        return lambda var: (makers[var], makers[var].inputs) if var in makers else var

    def note_pass(self, nodes: Iterable[Node]) -> None:
        self.visited.update(nodes)

    def rule_of(self, node: Node, operation: Operation) -> Operation:
        return RecordedRule(node, operation)

    def repeat(self, step: Step, operands: Sequence[Operand]) -> list[Tensor]:
        operation = step.operation()
        values = [x if type(x) in PYTHON_SCALARS else self._operand(x, operation) for x in operands]
        inputs = [self.detached(x._slot) if isinstance(x, Tensor) else Literal(x) for x in values]
        outputs = [self.input(var.placeholder()) for var in step.outputs]
        self.steps.append(step._replace(inputs=tuple(inputs), outputs=slots_of(outputs)))
        return outputs

    def apply(self, operation: Operation, inputs: Sequence[Operand], settings: Settings) -> Results:
        operands = [self._operand(value, operation) for value in inputs]
        if not operation._builtin:
            numbers = tuple(k for k, x in enumerate(operands) if type(x) is Number)
            wrapped: Settings = {"kind": type(operation), "settings": settings, "numbers": numbers}
            forward = UserForward(**wrapped)
            *results, _ = self._watched(forward, operands, wrapped)
            wrapped["seen"] = forward.seen
            return tuple(results) if forward.seen.rule.several else results[0]
        if operation._takes_scalars and Number in map(type, operands):
            operands = in_loop_dtypes(operands, operation)
        return self._watched(operation, operands, settings)

    def _watched(self, operation: Operation, operands: list[Any], settings: Settings) -> Results:
        if type(watcher := current_mode().watcher) is not Transcript:
            return self._record(operation, operands, settings)
        operation._settings = settings
        record = partial(self._record, operation, operands, settings)
        return watcher.forward(operation, operands, record)

    def _operand(self, value: Operand, operation: Operation) -> Operand:
        if isinstance(value, Tensor | np.generic):
            return self.adopt(value)
        if type(operation) is UserCall and getattr(value, "dtype", None) == np.dtype(object):
            return value  # The handle of a node that ran eagerly.
        operand: Operand = as_operand(value, operation)
        if not is_numeric(operand):
            return operand  # A user's Operation may take any object, and gets it as it is.
        return self.adopt(operand[()] if type(value) in PYTHON_SCALARS else operand)

    def _record(self, operation: Operation, operands: list[Any], settings: Settings) -> Results:
        if sketch := getattr(operation, "sketch", None):
            operation.forward = sketch
        result = run_on_examples(operation, operands)
        if sketch:
            del operation.forward
        results = result if isinstance(result, tuple) else [result]
        outputs = [y if isinstance(y, Tensor) else wrap(np.asarray(y), None) for y in results]
        inputs = tuple([self.var_of(x) for x in operands])
        live = any(map(self.is_live, inputs))
        are_plain = all(map(is_plain, operands))
        for y in map(marked_plain, outputs) if are_plain else outputs:
            y._slot = var = Var(y._data.shape, y._data.dtype)
            self._detached[var] = None if live and y._node is not None else var
        self.steps.append(step := Step(type(operation), settings, inputs, slots_of(outputs)))
        note_masks(step, operands)
        if operation._origins:
            operation._saved = _traced_saved(operation, operands, outputs)
        operation._fingerprints = ()
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def slots_of(tensors: Sequence[Tensor]) -> tuple[Var, ...]:
    return tuple([tensor._slot for tensor in tensors])


def _traced_saved(
    operation: Operation, operands: list[Operand], outputs: list[Tensor]
) -> list[object]:
    """What was saved, with inputs and outputs as their stand-ins, so the rule is traced too."""
    saved = list(operation._saved)
    for position, origin in enumerate(operation._origins):
        if origin is not None:
            value = operands[origin] if origin >= 0 else outputs[~origin]
            if isinstance(value, Tensor):
                saved[position] = wrap(value._data, None, value._slot)
    return saved
