"""Records the function that `jit` compiles, as pure segments with an effect after each.

Effects are recorded but not performed: the first call replays its plan like any other.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.compiler.segments import Effect, Segment, Source
from parallel_ad.engine.backward import backward
from parallel_ad.engine.commit import commit
from parallel_ad.errors import TraceError
from parallel_ad.graph.mode import changed_mode
from parallel_ad.graph.node import Leaf, Node
from parallel_ad.graph.tensor import Tensor, escaped_trace, unwrap, wrap
from parallel_ad.graph.views import forbid_writes
from parallel_ad.ir.graph import Var
from parallel_ad.ir.numbers import Formulas, Number
from parallel_ad.ir.recorder import Recorder
from parallel_ad.ir.watching import WatchedArray

T = TypeVar("T")
_NO_WRITES = "jit cannot replay an assignment to an argument. Assign to a .copy() and return it."


class Tracer(Recorder):
    compiling = True

    def __init__(self) -> None:
        super().__init__(exact=True)
        self.segments = [Segment(self.steps)]
        self.closed_over: dict[Var, WatchedArray] = {}
        self.guards: list[tuple[Callable[[], Any], Any]] = []
        self.formulas = Formulas()
        #: For the leaf of each stand-in, the Tensor that it stands for.
        self.sources: dict[Node, Source] = {}
        self._arrays: dict[int, Var] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._leaves: dict[int, Leaf] = {}

    def argument(self, example: Any, position: int) -> Tensor:
        stand_in = self._stand_in(example, position)
        if type(stand_in) is Number:  # `x += 1` changes nothing that the caller can see.
            stand_in.formula = self.formulas, self.formulas.argument(position)
            return stand_in
        return forbid_writes(stand_in, _NO_WRITES)

    def _stand_in(self, example: Any, source: Source) -> Tensor:
        if (dtype := np.asarray(unwrap(example)).dtype).kind not in "biufc":
            raise TypeError(f"jit takes arrays of numbers, not of {dtype}.")
        if not isinstance(example, Tensor) or example._node is None:
            return self.input(example)
        leaf = Leaf(example.shape, example.dtype)
        if source is example:  # One leaf, however often an effect makes us read it again.
            leaf = self._leaves.setdefault(id(example), leaf)
        leaf.frozen, self.sources[leaf] = example._node.frozen, source
        return self.input(example, leaf)

    def capture(self, value: Tensor | Array) -> Tensor:
        if isinstance(value, Tensor):
            if value._slot is not None:
                raise escaped_trace()
            if (stand_in := self._stand_ins.get(id(value))) is None:
                stand_in = forbid_writes(self._stand_in(value, value), _NO_WRITES)
                self._stand_ins[id(value)] = stand_in
                self.segments[-1].tensors[stand_in._slot] = value
            return stand_in
        var = self._arrays.get(id(value))
        if var is None or self.closed_over[var].freeze_if_changed():
            var = self._arrays[id(value)] = self.input(value)._slot
            self.closed_over[var] = WatchedArray(value)
        return wrap(value.astype(var.dtype, copy=False), None, var)

    def value_of(self, tensor: Tensor, how: str) -> Array:
        raise TraceError(
            f"{how} reads a value that jit is tracing, so later calls would replay a stale one. "
            "Use pad.cond or np.where to choose, pad.while_loop to repeat, an int or bool "
            "argument to branch on, or return the value and read it outside the compiled function."
        )

    def read_all(
        self, source: Callable[[], Sequence[Array]], examples: Sequence[Value]
    ) -> list[Tensor]:
        values = [self.input(example) for example in examples]
        self.segments[-1].reads.append((source, [value._slot for value in values]))
        return values

    def read_once(self, source: Callable[[], Value]) -> Value:
        with changed_mode(tracer=None):
            example = source()
        return self.read(source, example)

    def guard(self, read: Callable[[], T]) -> T:
        self.guards.append((read, value := read()))
        return value

    def effect(
        self, action: Callable[..., object], values: Sequence[Value], sources: Sequence[Source] = ()
    ) -> None:
        leaving = [self.detached(self.adopt(x)._slot) for x in values if isinstance(x, Tensor)]
        operands = [Var if isinstance(x, Tensor) else x for x in values]
        self.segments[-1].leaving = leaving
        self.segments[-1].effect = Effect(action, operands, sources)
        self.steps = []
        self.segments.append(Segment(self.steps))
        self._stand_ins = {}  # The effect may have changed any Tensor's data.

    def backward(self, leaves: Sequence[Any], gradients: Sequence[Value]) -> None:
        pairs = [(x, grad) for x, grad in zip(leaves, gradients, strict=True) if x in self.sources]
        sources = [self.sources[leaf] for leaf, _ in pairs]
        self.effect(_deliver, [self.adopt(grad) for _, grad in pairs], sources)


def _deliver(*tensors_then_gradients: Any) -> None:
    count = len(tensors_then_gradients) // 2
    tensors, gradients = tensors_then_gradients[:count], tensors_then_gradients[count:]
    leaves = [tensor._node for tensor in tensors]
    if all(type(leaf) is Leaf for leaf in leaves) and len(set(leaves)) == count:
        commit(leaves, gradients)
    else:
        backward(tensors, gradients)
