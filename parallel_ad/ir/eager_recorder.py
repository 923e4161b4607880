"""Records a real, eager call, for a Graph that is valid only at that call's arguments.

The function may therefore read values and have side effects. The Graph gives its derivatives.
"""

import weakref
from collections.abc import Callable, Sequence

from parallel_ad.arrays import Array
from parallel_ad.core.mode import changed_mode, restoring_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Operation
from parallel_ad.core.pending import set_class
from parallel_ad.core.tensor import Operand, Tensor, Value, alias, unwrap, wrap
from parallel_ad.ir.graph import Results, Settings, Var
from parallel_ad.ir.recorder import Recorder, Source
from parallel_ad.ir.watched_array import WatchedArray


class EagerRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__(None)
        #: The closed-over Tensors that need a gradient, each with its stand-in's Var.
        self.captured: dict[Node, tuple[Tensor, Var]] = {}
        #: The truth values and integers that Python has read.
        self.conditions: list[Var] = []
        self._constants: dict[Var, WatchedArray] = {}
        self._latest: dict[int, Tensor] = {}
        self._made: list[weakref.ref[Tensor]] = []

    def argument(self, value: Value, differentiable: bool) -> Tensor:
        node = Node(None, (), value.shape, value.dtype, level=0) if differentiable else None
        self._made.append(weakref.ref(stand_in := self.input(value, node)))
        return stand_in

    def outputs_of(self, call: Callable[[], Sequence[Value]]) -> list[Var]:
        def recorded() -> list[Var]:
            with changed_mode(tracer=self, watcher=None, recording=True):
                return [self.var_of(self.adopt(alias(y))) for y in call()]

        try:
            return restoring_mode(recorded)
        finally:  # What the function has stored, as in a log, becomes a Tensor like any other.
            for made in self._made:
                if (tensor := made()) is not None:
                    set_class(tensor, Tensor)
                    tensor._node = tensor._slot = None

    def apply(self, operation: Operation, inputs: Sequence[Operand], settings: Settings) -> Results:
        result = super().apply(operation, inputs, settings)
        self._made += map(weakref.ref, result if isinstance(result, tuple) else [result])
        return result

    def detach(self, tensor: Tensor) -> Tensor:
        self._made.append(weakref.ref(stopped := super().detach(tensor)))
        return stopped

    def constants(self) -> dict[Var, Array]:
        """The other arrays that the function used, as they were then."""
        return {var: watched.as_used() for var, watched in self._constants.items()}

    def capture(self, value: Tensor | Array) -> Tensor:
        if not isinstance(value, Tensor) or value._node is None or not value.requires_grad:
            array = value._data if isinstance(value, Tensor) else value
            known = self._latest.get(id(array))
            if known is None or self._constants[known._slot].freeze_if_changed():
                known = self._latest[id(array)] = self.input(array)
                self._constants[known._slot] = WatchedArray(array)
            return wrap(known._data, None, known._slot)
        if value._node not in self.captured:
            is_result = type(value) is Tensor or value._is_pending
            kept = wrap(value._data, value._node) if is_result else value
            self.captured[value._node] = kept, self.argument(value, True)._slot
        node = Node(None, (), value.shape, value.dtype, level=0)
        return wrap(value._data, node, self.captured[value._node][1])

    def value_of(self, tensor: Tensor, how: str) -> Array:
        if self.owns(tensor) and tensor.dtype.kind in "biu":
            self.conditions.append(tensor._slot)
        return tensor._data

    def read_all(self, source: Source, examples: Sequence[Operand]) -> list[Tensor]:
        with changed_mode(tracer=None):
            return list(map(self.capture, source()))

    def not_replayed(self, why: str) -> None:
        """Nothing is replayed: the function runs again at every point."""

    def effect(self, action: Callable[..., object], values: Sequence[Value]) -> None:
        with changed_mode(tracer=None):
            action(*map(unwrap, values))

    def backward(self, gradients: object, receive: object, groups: object) -> None:
        """Do nothing: the solver's unrecorded calls of the function already add to `.grad`."""
