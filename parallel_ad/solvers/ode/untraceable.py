"""A right-hand side that looks at values, as `if y < 1` and `math.sin(t)` do, in eager mode.

No one Graph stands for it. So it is called at every point, and recorded there for derivatives.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, TypeVar

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.errors import GraphError, TraceError
from parallel_ad.graph.mode import Watcher, changed_mode, current_mode, restoring_mode
from parallel_ad.graph.node import Node
from parallel_ad.graph.tensor import Tensor, alias, resolved, unwrap, wrap
from parallel_ad.ir.graph import Graph, Literal, Var
from parallel_ad.ir.recorder import Recorder, Source
from parallel_ad.ir.simplify import identity, simplified
from parallel_ad.solvers.ode.fields import Field, Point, Slope, taking_real_parts

T = TypeVar("T")
_MOST_GRAPHS = 64


class _OnePoint(Recorder):
    """Records a run whose Graph is used at this point only, so that Python may read values."""

    compiling = False

    def __init__(self) -> None:
        super().__init__()
        #: What the function closes over and has a gradient, each with its stand-in's Var.
        self.captured: dict[Node, tuple[Tensor, Var]] = {}
        self.constants: dict[Var, Array] = {}
        self.conditions: list[Var] = []

    def argument(self, value: Value, differentiable: bool) -> Tensor:
        node = Node(None, (), value.shape, value.dtype, level=0) if differentiable else None
        return self.input(value, node)

    def capture(self, value: Tensor | Array) -> Tensor:
        if not isinstance(value, Tensor) or value._node is None or not value.requires_grad:
            stand_in = self.input(value)
            self.constants[stand_in._slot] = stand_in._data
            return stand_in
        if value._node not in self.captured:
            kept = wrap(value._data, value._node) if type(value) is Tensor else value
            self.captured[value._node] = kept, self.argument(value, True)._slot
        node = Node(None, (), value.shape, value.dtype, level=0)
        return wrap(value._data, node, self.captured[value._node][1])

    def value_of(self, tensor: Tensor, how: str) -> Array:
        if tensor._slot is not None and tensor.dtype.kind in "biu":
            self.conditions.append(tensor._slot)
        return tensor._data

    def read_all(self, source: Source, examples: Sequence[Value]) -> list[Tensor]:
        refuse_draws()

    def read_once(self, source: Callable[[], Value]) -> Value:
        return source()

    def guard(self, read: Callable[[], T]) -> T:
        return read()

    def effect(self, action: Callable[..., object], values: Sequence[Value]) -> None:
        """The plain call has had the effect."""

    def backward(self, gradients: object, receive: object, groups: object) -> None:
        """As for `effect`."""


def _has_gradient(value: Value) -> bool:
    return isinstance(value, Tensor) and resolved(value).requires_grad


class _Lookout:
    """Notes whether a run uses what has a gradient, which a threshold hides from the result."""

    def __init__(self, outer: Watcher | None) -> None:
        self._outer, self.saw_gradient = outer, False

    def forward(self, operation: object, inputs: Sequence[Value], run: Callable[[], T]) -> T:
        self.saw_gradient |= any(map(_has_gradient, inputs))
        return run() if self._outer is None else self._outer.forward(operation, inputs, run)

    def backward(self, operation: object, grad: Value, run: Callable[[], T]) -> T:
        return run() if self._outer is None else self._outer.backward(operation, grad, run)


def refuse_draws() -> NoReturn:
    raise TraceError(
        "odeint cannot solve an equation that draws random numbers. Draw them beforehand."
    )


class Untraceable(Field):
    """Its parameters are the Tensors with gradients that `explore` has seen the function use."""

    is_fixed = False

    def __init__(self, function: Slope, times_vary: bool) -> None:
        self._function, self._times_vary, self._mode = function, times_vary, current_mode()
        self.captured: dict[Node, Tensor] = {}
        self._graphs: dict[Hashable, Graph] = {}
        self._calls = 0
        self._samples: list[tuple[Point, Array]] = []

    def explore(self, y: Value, time: Value) -> Value:
        """The slope, for the first solve."""
        point = Point(y, time)
        with changed_mode(watcher=(lookout := _Lookout(current_mode().watcher))):
            slope = self._call(point)
        if self._mode.recording and (lookout.saw_gradient or _has_gradient(slope)):
            for node, (tensor, _) in self._record(point)[0].captured.items():
                self.captured.setdefault(node, tensor)
        self._calls += 1
        if self._calls.bit_count() <= 2:
            self._samples.append((point, np.array(unwrap(slope))))
        return unwrap(slope)

    def check_unchanged(self) -> None:
        for point, slope in self._samples:
            if not np.array_equal(unwrap(self._call(point)), slope, equal_nan=True):
                self._changed()

    def _changed(self) -> NoReturn:
        raise GraphError(
            "odeint calls a func that reads values again for its gradient, but something that func "
            "uses has changed since the solve. Pass that in `args`, or take the gradient first."
        )

    def _call(self, point: Point) -> Value:
        mode = self._mode
        with changed_mode(recording=mode.recording, pinned=mode.pinned, stand_ins=mode.stand_ins):
            return self._function(*point)

    def _record(self, point: Point) -> tuple[_OnePoint, list[Var], list[Var]]:
        recorder = _OnePoint()
        given = Point(*map(recorder.argument, point, (True, self._times_vary)))
        arguments = [x._slot for x in given]

        def outputs() -> list[Var]:
            with changed_mode(tracer=recorder, watcher=None, recording=True):
                slope = recorder.var_of(recorder.adopt(alias(self._call(given))))
            # What Python has branched on stays in the Graph, where it marks a switch.
            return [slope, *recorder.conditions]

        return recorder, arguments, restoring_mode(outputs)

    def graph_at(self, parameters: Sequence[Value], point: Point) -> Graph:
        recorder, arguments, outputs = self._record(point)
        if not recorder.captured.keys() <= self.captured.keys():
            self._changed()
        own = [
            recorder.captured[node][1] if node in recorder.captured else Var(x.shape, x.dtype)
            for node, x in self.captured.items()
        ]
        graph = Graph([*recorder.constants, *own, *arguments], recorder.steps, outputs)
        graph = simplified(graph.with_constants(list(recorder.constants.values())))
        # A Graph keeps its pullbacks, which cost more to derive than to run.
        if (known := self._graphs.get(key := identity(Literal(graph)))) is None:
            if len(self._graphs) >= _MOST_GRAPHS:
                self._graphs.clear()
            known = self._graphs[key] = graph
        return known.derived("real parts", lambda: taking_real_parts(known))
