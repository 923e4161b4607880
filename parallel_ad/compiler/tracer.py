"""Runs a function on example values, and records each operation as instructions.

Effects are recorded but not performed: the first call replays its plan like any other.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.compiler.buffers.builder import Builder
from parallel_ad.compiler.buffers.lowering import lowering_of
from parallel_ad.compiler.buffers.program import PythonCall
from parallel_ad.compiler.buffers.views import Buffer, View, fresh
from parallel_ad.compiler.opaque import ReplayedRule, UserCall, boxed, replay_forward
from parallel_ad.compiler.segments import Effect, Segment, Source
from parallel_ad.compiler.sources import ClosedOver, external
from parallel_ad.engine.backward import backward
from parallel_ad.engine.commit import commit
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.node import Leaf, Node
from parallel_ad.graph.operation import (
    PYTHON_SCALARS,
    Operation,
    as_operand,
    escaped_trace,
    name_of,
    run,
)
from parallel_ad.graph.tensor import Tensor, wrap
from parallel_ad.graph.views import forbid_writes

T = TypeVar("T")
# On Python floats these are operators, whose result is a Python float again.
_OPERATORS = {np.add, np.subtract, np.multiply, np.divide, np.power, np.square, np.negative}
_OPERATORS |= {np.positive, np.absolute, np.remainder, np.floor_divide}
_PYTHON_CALL_NS = 15_000.0
_USER_CODE_NS = 200_000.0
_NO_WRITES = "jit cannot replay an assignment to an argument. Assign to a .copy() and return it."


class Tracer:
    def __init__(self, draws: bool = False) -> None:
        self.builder = Builder()
        self.segments = [Segment()]
        self.closed_over: list[ClosedOver] = []
        self.guards: list[tuple[Callable[[], Any], Any]] = []
        #: For the leaf of each traced stand-in, the Tensor that it stands for.
        self.sources: dict[Node, Source] = {}
        #: The buffers that leave as arrays of their own, and their examples if `draws`.
        self.exported: dict[Buffer, View] = {}
        self.examples: dict[Buffer, Array] = {}
        #: With `draws`, what `read` got before any effect, so that a replay can be given the same.
        self.drawn: list[Array] | None = [] if draws else None
        self._arrays: dict[int, ClosedOver] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._leaves: dict[int, Leaf] = {}
        self._own: set[Buffer] = {self.builder.constants}
        self._weak: set[View] = set()  # What would be a Python float in eager mode.

    def input(self, example: Any, source: Source | None = None) -> Tensor:
        """A stand-in for an argument or Tensor, whose array each replay supplies."""
        data = np.asarray(example._data if isinstance(example, Tensor) else example)
        if data.dtype.kind not in "biufc":
            raise TypeError(f"jit takes arrays of numbers, not of {data.dtype}.")
        view = external(data.shape, data.dtype.newbyteorder("="))
        self._own.add(view.buffer)
        if type(example) in PYTHON_SCALARS:
            self._weak.add(view)
        leaf = None
        if source is not None and isinstance(example, Tensor) and example._node is not None:
            leaf = Leaf(view.shape, view.dtype)
            if source is example:  # One leaf, however often an effect makes us read it again.
                leaf = self._leaves.setdefault(id(example), leaf)
            self.sources[leaf] = source
        stand_in = wrap(data.astype(view.dtype, copy=False), leaf, view)
        # On a Python float, `x += 1` changes nothing that the caller can see.
        return stand_in if type(example) in PYTHON_SCALARS else forbid_writes(stand_in, _NO_WRITES)

    def adopt(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            if value._slot is not None:
                if value._slot.buffer not in self._own:
                    raise escaped_trace()
                return value
            if (stand_in := self._stand_ins.get(id(value))) is None:
                stand_in = self._stand_ins[id(value)] = self.input(value, value)
                self.segments[-1].tensors.append(value)
                self.segments[-1].tensor_views.append(stand_in._slot)
            return stand_in
        if not isinstance(value, np.ndarray):
            data = np.asarray(value)
            return wrap(data, None, self.builder.scalar(value, data.dtype))
        known = self._arrays.get(id(value))
        if known is None or known.freeze_if_changed():
            known = self._arrays[id(value)] = ClosedOver(value)
            self.closed_over.append(known)
            self._own.add(known.view.buffer)
        return wrap(value.astype(known.view.dtype, copy=False), None, known.view)

    def read(self, source: Callable[[], Array], example: Array) -> Tensor:
        if self.drawn is not None and len(self.segments) == 1:
            with changed_mode(tracer=None):
                self.drawn.append(example := np.asarray(source()))
        value = self.input(np.asarray(example))
        self.segments[-1].reads.append((source, value._slot))
        return value

    def guard(self, read: Callable[[], T]) -> T:
        self.guards.append((read, value := read()))
        return value

    def export(self, value: Value) -> View:
        """The view of a buffer that will be a new array with this value, shared with nothing."""
        tensor = self.adopt(value)
        view: View = tensor._slot
        view = self.builder.recomputed(view) or view
        if view.buffer.external or not (view.is_contiguous and view.is_whole and view.size):
            view, source = fresh(view.shape, view.dtype), view
            self.builder.copy_into(view, source)
        view.buffer.external = True
        self.exported[view.buffer] = view
        if self.drawn is not None:
            self.examples[view.buffer] = tensor._data
        return view

    def effect(
        self, action: Callable[..., object], values: Sequence[Value], sources: Sequence[Source] = ()
    ) -> None:
        operands = [self.export(x) if isinstance(x, Tensor) else x for x in values]
        self.segments[-1].effect = Effect(action, operands, sources)
        self.end_segment()

    def end_segment(self) -> None:
        self.segments[-1].program = self.builder.cut()
        self.segments.append(Segment())
        self._stand_ins = {}  # The effect may have changed any Tensor's data.

    def backward(self, leaves: Sequence[Any], gradients: Sequence[Value]) -> None:
        pairs = [(x, grad) for x, grad in zip(leaves, gradients, strict=True) if x in self.sources]
        sources = [self.sources[leaf] for leaf, _ in pairs]
        self.effect(_deliver, [self.adopt(grad) for _, grad in pairs], sources)

    def apply(self, operation: Any, inputs: Sequence[Value], settings: dict[str, Any]) -> Value:
        operands = [self._operand(value, operation) for value in inputs]
        weak = self._weak and [self._is_weak(operand) for operand in operands]
        stays_weak = False
        if weak and any(weak) and operation._takes_scalars:
            operands, stays_weak = self._settle_scalars(operation, operands, weak)
        start = time.perf_counter_ns()
        if lowering := lowering_of(operation.__class__):
            result = run(operation, operands, current_mode())
        else:
            result = self._run_untraced(operation, operands)
        elapsed = time.perf_counter_ns() - start
        several = isinstance(result, tuple)
        outputs = [
            x if isinstance(x, Tensor) else wrap(np.asarray(x), None)
            for x in (result if several else [result])
        ]
        slots = [x._slot if isinstance(x, Tensor) else x for x in operands]

        views: Any = lowering and lowering(self.builder, operation, slots, outputs[0]._data)
        if views is None:
            views = self._call_python(operation, settings, slots, outputs, elapsed)
        for output, view in zip(outputs, [views] if type(views) is View else views, strict=False):
            output._slot = view
            self._own.add(view.buffer)
        if stays_weak:
            self._weak.add(outputs[0]._slot)
        if node := next((y._node for y in outputs if y._node is not None), None):
            saved = _traced_saved(operation, operands, outputs)
            if operation._builtin:
                operation._saved, operation._fingerprints = saved, ()
            else:
                node = node.edges[0] if several and node.edges[0] else node
                handle = wrap(boxed(operation), None, views[-1])
                self._own.add(views[-1].buffer)
                node.operation = ReplayedRule(operation, node, handle, saved)
        return tuple(outputs) if several else outputs[0]

    def _operand(self, value: Value, operation: Operation) -> Value:
        if not isinstance(value, Tensor | np.generic):
            value = as_operand(value, operation)
            if not isinstance(value, np.ndarray):
                return value
            if value.dtype.kind not in "biufc":
                return value  # A user's Operation may take any object, and gets it as it is.
        return self.adopt(value)

    def _is_weak(self, operand: Value) -> bool:
        return isinstance(operand, Tensor) and operand._node is None and operand._slot in self._weak

    def _settle_scalars(
        self, operation: Any, operands: list[Value], weak: list[bool]
    ) -> tuple[list[Value], bool]:
        """Give traced Python floats the dtype that NumPy would, so that float32 stays float32."""
        if not operation._builtin:
            return operands, False
        pairs = list(zip(operands, weak, strict=True))
        kinds = [
            x._data.item() if is_weak else getattr(x, "dtype", x)
            for x, is_weak in pairs
            if x is not None
        ]
        if all(type(kind) in PYTHON_SCALARS for kind in kinds):
            return operands, getattr(operation, "ufunc", None) in _OPERATORS
        dtype = np.result_type(*kinds)
        return [x.astype(dtype, copy=False) if is_weak else x for x, is_weak in pairs], False

    def _run_untraced(self, operation: Operation, operands: list[Value]) -> Value:
        """A Python call's `forward` may use the library itself, as it will at a replay."""

        def plain(x: Value) -> Value:
            if not isinstance(x, Tensor):
                return x
            weak = not operation._builtin and self._is_weak(x)
            return x._data.item() if weak else wrap(x._data, x._node)

        with changed_mode(tracer=None):
            return run(operation, [plain(x) for x in operands], current_mode())

    def _call_python(
        self,
        operation: Operation,
        settings: dict[str, Any],
        slots: list[Any],
        outputs: list[Tensor],
        elapsed: float,
    ) -> list[View]:
        make = partial(type(operation), **settings)
        views = [fresh(y.shape, y.dtype) for y in outputs]
        users = not operation._builtin
        if users:
            views.append(fresh((), np.dtype(object)))
        # A traced Python float reaches a user's forward as a Python float.
        template = [
            (_ITEM if users and x in self._weak else _ARRAY) if type(x) is View else x
            for x in slots
        ]
        floor = _USER_CODE_NS if users or isinstance(operation, UserCall) else _PYTHON_CALL_NS
        function = partial(_call, partial(replay_forward if users else _forward, make), template)
        call = PythonCall(function, name_of(operation), max(elapsed, floor), always=users)
        self.builder.emit(call, [slot for slot in slots if type(slot) is View], *views)
        return views


_ARRAY, _ITEM = object(), object()


def _call(function: Callable[..., T], template: list[Any], *arrays: Array) -> T:
    remaining = iter(arrays)
    return function(
        *[
            next(remaining) if x is _ARRAY else next(remaining).item() if x is _ITEM else x
            for x in template
        ]
    )


def _forward(make: Callable[[], Operation], *inputs: Any) -> tuple[Any, ...]:
    results = make().forward(*inputs)
    return results if isinstance(results, tuple) else (results,)


def _traced_saved(operation: Operation, operands: list[Value], outputs: list[Tensor]) -> list[Any]:
    """What was saved, with inputs and outputs as their stand-ins, so the rule is traced too."""
    saved = list(operation._saved)
    for position, origin in enumerate(operation._origins):
        if origin is not None:
            value = operands[origin] if origin >= 0 else outputs[~origin]
            if isinstance(value, Tensor):
                saved[position] = wrap(value._data, None, value._slot)
    return saved


def _deliver(*tensors_then_gradients: Any) -> None:
    count = len(tensors_then_gradients) // 2
    tensors, gradients = tensors_then_gradients[:count], tensors_then_gradients[count:]
    leaves = [tensor._node for tensor in tensors]
    if all(type(leaf) is Leaf for leaf in leaves) and len(set(leaves)) == count:
        commit(leaves, gradients)
    else:
        backward(tensors, gradients)
