"""Logs the Operations of an eager run without changing it, so that `checkpoint` can repeat them."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parallel_ad.core.mode import Watcher, current_mode
from parallel_ad.core.operation import Operation
from parallel_ad.core.pending import Pending
from parallel_ad.core.saved import COPY_LIMIT_BYTES
from parallel_ad.core.tensor import Operand, Tensor, Value, alias, unwrap
from parallel_ad.ir.examples import note_masks
from parallel_ad.ir.graph import Graph, Literal, Step, Var, is_numeric
from parallel_ad.ir.replay import Detach
from parallel_ad.ir.simplify import drop_dead_work

T = TypeVar("T")


class _Made(NamedTuple):
    """Holds weak references, so that the log keeps none of the run's memory."""

    var: Var
    data: "weakref.ref[object]"
    operation: "weakref.ref[Any] | None"


def _value_of(tensor: Tensor) -> object:
    """The object that all aliases of the Tensor share."""
    return tensor._cell if isinstance(tensor, Pending) else tensor._data


class Transcript:
    """A Watcher that builds a Graph. A value that no logged Operation made is an input.

    Backward passes inside the function may call it from several threads, so each change is atomic.
    """

    def __init__(self, outer: Watcher | None) -> None:
        self._outer = outer
        #: Whether no Watcher around it needs the values of the operations.
        self.is_only_watcher: bool = outer is None or getattr(outer, "is_only_watcher", False)
        self._steps: list[Step] = []
        self._made: dict[int, _Made] = {}
        self._given: dict[Hashable, tuple[Var, Value]] = {}

    def forward(self, operation: Operation, inputs: Sequence[Value], run: Callable[[], T]) -> T:
        if self._outer is not None:
            run = partial(self._outer.forward, operation, inputs, run)
        if not any(isinstance(x, Tensor) for x in inputs):
            return run()
        operands, outputs = tuple([self._operand(x) for x in inputs]), []
        result = run()
        results: tuple[Any, ...] = result if isinstance(result, tuple) else (result,)
        for y in results:
            outputs.append(Var(y.shape, y.dtype))
            maker = y._node and weakref.ref(y._node.operation)
            self._made[id(_value_of(y))] = _Made(outputs[-1], weakref.ref(_value_of(y)), maker)
        step = Step(type(operation), operation._settings, operands, tuple(outputs))
        note_masks(step, inputs)
        self._steps.append(step)
        return result

    def backward(self, operation: Operation, grad: Value | None, run: Callable[[], T]) -> T:
        return run() if self._outer is None else self._outer.backward(operation, grad, run)

    def made(self, value: object) -> Var | None:
        if not isinstance(value, Tensor) or (made := self._made.get(id(_value_of(value)))) is None:
            return None
        maker = made.operation and made.operation()
        same_place = value._node is None or (maker is not None and value._node.operation is maker)
        return made.var if same_place and made.data() is _value_of(value) else None

    def _operand(self, value: Operand) -> Var:
        var = self.made(value) or self._input(value)
        live = isinstance(value, Tensor) and value._node is not None and current_mode().recording
        if live or type(var) is Literal or not var.is_inexact:
            return var
        self._steps.append(Step(Detach, {}, (var,), (stopped := var.twin(),)))
        return stopped

    def _input(self, value: Any) -> Var:
        if isinstance(value, Tensor) and (value._node is not None or value._slot is not None):
            key: Hashable = value._slot or id(value._data), value._node
            value = alias(value)
        else:
            value = np.array(value) if isinstance(value, list) else unwrap(value)
            if not is_numeric(value):
                return Literal(value)
            # The function may overwrite it. A large one is checksummed when it is saved instead.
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
