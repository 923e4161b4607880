"""Writes down the Operations of a run that is really happening, where Python may do as it likes."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import Watcher, current_mode
from parallel_ad.core.operation import Operation
from parallel_ad.core.saved import COPY_LIMIT_BYTES
from parallel_ad.core.tensor import Tensor, Value, alias, unwrap
from parallel_ad.ir.examples import note_masks
from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ir.replay import Detach
from parallel_ad.ir.simplify import drop_dead_work

T = TypeVar("T")


class _Made(NamedTuple):
    """Weak, so that writing down a run keeps none of its memory."""

    var: Var
    data: "weakref.ref[Array]"
    operation: "weakref.ref[Operation] | None"


def _value_of(tensor: Value) -> Value:
    """What its aliases have in common."""
    return tensor._cell if tensor._is_pending else tensor._data


class Transcript:
    """A Watcher. Whatever the Operations use, and none of them made, is an input.

    Passes inside the function may call it from several threads, and each of its changes is atomic.
    """

    def __init__(self, outer: Watcher | None) -> None:
        self._outer = outer
        #: Whether no Watcher around it needs the values of the operations.
        self.is_only_watcher: bool = outer is None or getattr(outer, "is_only_watcher", False)
        self._steps: list[Step] = []
        self._made: dict[int, _Made] = {}
        self._given: dict[Hashable, tuple[Var, Value]] = {}

    def forward(self, operation: Operation, inputs: Sequence[Value], run: Callable[[], T]) -> T:
        if not any(isinstance(x, Tensor) for x in inputs):
            return run() if self._outer is None else self._outer.forward(operation, inputs, run)
        operands = tuple([self._operand(x) for x in inputs])
        result = run() if self._outer is None else self._outer.forward(operation, inputs, run)
        outputs = []
        results: tuple[Value, ...] = result if isinstance(result, tuple) else (result,)
        for y in results:
            outputs.append(Var(y.shape, y.dtype))
            maker = y._node and weakref.ref(y._node.operation)
            self._made[id(_value_of(y))] = _Made(outputs[-1], weakref.ref(_value_of(y)), maker)
        step = Step(type(operation), operation._settings, operands, tuple(outputs))
        note_masks(step, inputs)
        self._steps.append(step)
        return result

    def backward(self, operation: Operation, grad: Value, run: Callable[[], T]) -> T:
        return run() if self._outer is None else self._outer.backward(operation, grad, run)

    def made(self, value: Value) -> Var | None:
        if not isinstance(value, Tensor) or (made := self._made.get(id(_value_of(value)))) is None:
            return None
        maker = made.operation and made.operation()
        same_place = value._node is None or (maker is not None and value._node.operation is maker)
        return made.var if same_place and made.data() is _value_of(value) else None

    def _operand(self, value: Value) -> Var:
        var = self.made(value) or self._input(value)
        live = isinstance(value, Tensor) and value._node is not None and current_mode().recording
        if live or type(var) is Literal or not var.is_inexact:
            return var
        self._steps.append(Step(Detach, {}, (var,), (stopped := var.twin(),)))
        return stopped

    def _input(self, value: Value) -> Var:
        if isinstance(value, Tensor) and (value._node is not None or value._slot is not None):
            key: Hashable = value._slot or id(value._data), value._node
            value = alias(value)
        else:
            value = np.array(value) if isinstance(value, list) else unwrap(value)
            if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
                return Literal(value)
            # The function may refill an array. The Operation that saves a large one watches it.
            if value.nbytes <= COPY_LIMIT_BYTES or value.dtype.kind in "biu":
                value = value.copy("K")
            key = id(value)
        return self._given.setdefault(key, (Var(value.shape, value.dtype), value))[0]

    def graph_for(self, outputs: Sequence[Var]) -> tuple[Graph, list[Value]]:
        """The Steps that lead to these outputs, and the values of their inputs."""
        graph = drop_dead_work(Graph((), self._steps, outputs))
        read = graph.read()
        given = {var: value for var, value in self._given.values() if var in read}
        return Graph(list(given), graph.steps, outputs), list(given.values())
