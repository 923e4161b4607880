"""A right-hand side that is impure, or looks at values as `if y < 1` and `math.sin(t)` do.

No single Graph represents it, so it is called at every point, and recorded there for derivatives.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import Watcher, changed_mode, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Operation
from parallel_ad.core.tensor import Tensor, Value, resolved, unwrap
from parallel_ad.errors import GraphError, TraceError
from parallel_ad.ir.eager_recorder import EagerRecorder
from parallel_ad.ir.graph import Graph, Literal, Var
from parallel_ad.ir.simplify import identity, simplified
from parallel_ad.solvers.ode.fields import Field, OdePoint, Slope, taking_real_parts

T = TypeVar("T")
_MOST_GRAPHS = 64


def _has_gradient(value: Value) -> bool:
    return isinstance(value, Tensor) and resolved(value).requires_grad


class _GradientWatcher:
    """Notes whether a run uses a Tensor with a gradient, which a comparison may hide."""

    def __init__(self, outer: Watcher | None) -> None:
        self._outer, self.saw_gradient = outer, False

    def forward(self, operation: Operation, inputs: Sequence[Value], run: Callable[[], T]) -> T:
        self.saw_gradient |= any(map(_has_gradient, inputs))
        return run() if self._outer is None else self._outer.forward(operation, inputs, run)

    def backward(self, operation: Operation, grad: Value | None, run: Callable[[], T]) -> T:
        return run() if self._outer is None else self._outer.backward(operation, grad, run)


class UntraceableField(Field):
    """Its parameters are the Tensors with gradients that `explore` has seen the function use."""

    is_fixed = False

    def __init__(self, function: Slope, times_vary: bool, caller: str) -> None:
        self._caller = caller
        self._function, self._times_vary, self._mode = function, times_vary, current_mode()
        self.captured: dict[Node, Tensor] = {}
        self._graphs: dict[Hashable, Graph] = {}
        self._calls = 0
        self._samples: list[tuple[OdePoint, Array]] = []

    def explore(self, y: Value, time: Value) -> Value:
        """The slope, for the first solve."""
        point = OdePoint(y, time)
        with changed_mode(watcher=(watcher := _GradientWatcher(current_mode().watcher))):
            slope = self._call(point)
        if self._mode.recording and (watcher.saw_gradient or _has_gradient(slope)):
            for node, (tensor, _) in self._record(point)[0].captured.items():
                self.captured.setdefault(node, tensor)
        self._calls += 1
        if self._calls.bit_count() <= 2:  # Ever fewer calls, for `check_unchanged`.
            self._samples.append((point, np.array(unwrap(slope))))
        return unwrap(slope)

    def check_unchanged(self) -> None:
        for point, slope in self._samples:
            if not np.array_equal(unwrap(self._call(point)), slope, equal_nan=True):
                self._changed()

    def _changed(self) -> NoReturn:
        raise GraphError(
            f"{self._caller} calls a function that it cannot trace again for its gradient, but its "
            "results have changed since the solve. Draw random numbers beforehand, and change "
            "nothing that the function uses before the gradient is taken."
        )

    def _call(self, point: OdePoint) -> Value:
        mode = self._mode
        with changed_mode(recording=mode.recording, pinned=mode.pinned, stand_ins=mode.stand_ins):
            try:
                return self._function(*point)
            except TraceError as error:
                error.add_note(
                    f"{self._caller} records single calls of its function. For a derivative, that "
                    "must not keep results in an array from outside. Make the array inside it."
                )
                raise

    def _record(self, point: OdePoint) -> tuple[EagerRecorder, list[Var], list[Var]]:
        recorder = EagerRecorder()
        given = list(map(recorder.argument, point, (True, self._times_vary)))
        arguments = [x._slot for x in given]
        slope = recorder.outputs_of(lambda: [self._call(OdePoint(*given))])
        # The conditions that Python branched on stay in the Graph, where they mark switches.
        return recorder, arguments, [*slope, *recorder.conditions]

    def graph_at(self, parameters: Sequence[Value], point: OdePoint) -> Graph:
        recorder, arguments, outputs = self._record(point)
        if not recorder.captured.keys() <= self.captured.keys():
            self._changed()
        own = [
            recorder.captured[node][1] if node in recorder.captured else Var(x.shape, x.dtype)
            for node, x in self.captured.items()
        ]
        constants = recorder.constants()
        graph = Graph([*constants, *own, *arguments], recorder.steps, outputs)
        graph = simplified(graph.with_constants(list(constants.values())))
        # A Graph keeps its pullbacks, which cost more to derive than to run.
        if (known := self._graphs.get(key := identity(Literal(graph)))) is None:
            if len(self._graphs) >= _MOST_GRAPHS:
                self._graphs.clear()
            known = self._graphs[key] = graph
        return known.derived("real parts", lambda: taking_real_parts(known))


class Exploring(Field):
    """An UntraceableField during the first solve, which finds its parameters."""

    is_fixed = False

    def __init__(self, field: UntraceableField) -> None:
        self._field = field

    def slope(self, parameters: Sequence[Value], point: OdePoint) -> Value:
        return self._field.explore(*point)
