"""Records the function that `jit` compiles, as pure segments with an effect after each.

Effects are recorded but not performed: the first call replays its plan like any other.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from parallel_ad.arrays import Array, DType, Shape, Value
from parallel_ad.compiler.delivery import deliver_replayed
from parallel_ad.compiler.segments import Effect, Segment, Source, TableRead
from parallel_ad.engine.backward import Receiver
from parallel_ad.engine.tape import Argument
from parallel_ad.errors import TraceError
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.node import Leaf, Node
from parallel_ad.graph.tables import Table
from parallel_ad.graph.tensor import Tensor, alias, escaped_trace, unwrap, wrap
from parallel_ad.graph.views import base_of, forbid_writes, is_followed
from parallel_ad.ir.graph import Step, Var
from parallel_ad.ir.numbers import Formulas, Number
from parallel_ad.ir.recorder import Recorder
from parallel_ad.ir.watching import WatchedArray
from parallel_ad.ops.sparse_lookup import as_rows

T = TypeVar("T")
_NO_WRITES = "jit cannot replay an assignment to an argument. Assign to a .copy() and return it."


class Tracer(Recorder):
    compiling = True

    def __init__(self) -> None:
        super().__init__(exact=True)
        self.segments = [Segment(self.steps)]
        self.closed_over: dict[Var, WatchedArray] = {}
        self.guards: list[tuple[Callable[[], object], object]] = []
        self.formulas = Formulas()
        #: For the leaf of each stand-in, the Tensor that it stands for.
        self.sources: dict[Node, Source] = {}
        self._arrays: dict[int, Var] = {}
        self._stand_ins: dict[int, Tensor] = {}
        # After an effect: the views of Parameters and Buffers that were taken again since.
        self._views: dict[Var, Tensor] | None = None
        self._leaves: dict[int, Leaf] = {}
        #: The tables of its sparse lookups, with their shapes and dtypes.
        self.tables: list[tuple[Tensor, Shape, DType]] = []
        # For the leaf of each lookup: its indices, and its table's shape and padding row.
        self._taken: dict[Leaf, tuple[Tensor, tuple[Shape, int | None]]] = {}
        self._positions: dict[Var, int] = {}
        # Each Tensor argument's stand-in, itself and its position; and those that were changed.
        self._given: list[tuple[Tensor, Tensor, int]] = []
        self._changed: dict[int, tuple[Tensor, int]] = {}

    def argument(self, example: Value, position: int) -> Tensor:
        stand_in = self._stand_in(example, position)
        self._positions[stand_in._slot] = position
        if type(stand_in) is Number:  # `x += 1` changes nothing that the caller can see.
            stand_in.formula = self.formulas, self.formulas.argument(position)
            return stand_in
        if isinstance(example, Tensor):
            self._given.append((stand_in, example, position))
        return forbid_writes(stand_in, _NO_WRITES)

    def _stand_in(self, example: Value, source: Source) -> Tensor:
        if (dtype := np.asarray(unwrap(example)).dtype).kind not in "biufc":
            raise TypeError(f"jit takes arrays of numbers, not of {dtype}.")
        if not isinstance(example, Tensor) or example._node is None:
            return self.input(example)
        leaf = Leaf(example.shape, example.dtype)
        if source is example:  # One leaf, however often an effect makes us read it again.
            leaf = self._leaves.setdefault(id(example), leaf)
        leaf.frozen, self.sources[leaf] = example._node.frozen, source
        return self.input(example, leaf)

    def adopt(self, value: Value) -> Tensor:
        """As in eager mode, arguments and views such as `w.T` show what an effect changed."""
        tensor = super().adopt(value)
        if self._views is None or tensor is not value:
            return tensor
        base = base_of(tensor)
        if (changed := self._changed.get(id(base))) is not None:
            base, position = changed
            # It is read again like a closed-over Tensor, so the trace serves no other.
            self.formulas.assume_same(position, base)
            if id(tensor) in self._changed:
                return self.capture(base)
        return self._taken_again(tensor, self._views) if is_followed(base) else tensor

    def _taken_again(self, view: Tensor, taken: dict[Var, Tensor]) -> Tensor:
        if current_mode().stand_ins:
            taken = {}  # The base may have a stand-in, which does not outlive its transform.
        if view._slot not in taken:
            with changed_mode(tracer=self, recording=view._node is not None):
                taken[view._slot] = view._link.kind.take(view._link.base, view._link.argument)
        return taken[view._slot]

    def note_changes(self, tensors: Iterable[Tensor]) -> None:
        changed = set(map(id, tensors))
        for stand_in, given, position in self._given:
            if id(base_of(given)) in changed:
                self._changed[id(stand_in)] = given, position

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
        self._begin_segment()
        self._stand_ins, self._views = {}, {}  # The effect may have changed any Tensor's data.

    def take_rows(self, table: Table, indices: Value, padding: int | None) -> Tensor:
        indices = self.adopt(indices)
        rows = as_rows(indices._data if self.exact else np.zeros(indices.shape))
        values = table._begin_read(rows).result()
        leaf = Leaf(values.shape, values.dtype)
        leaf.frozen, self.sources[leaf] = table._node.frozen, table
        self._taken[leaf] = alias(indices).astype(np.int64, copy=False), (table.shape, padding)
        self.tables.append((table, table.shape, table.dtype))
        if (position := self._positions.get(indices._slot)) is not None:
            lookup = TableRead(table, padding, True, position)
        else:
            lookup = TableRead(table, padding, False, self._made_beforehand(indices._slot))
        stand_in = self.input(values, leaf)
        self.segments[-1].lookups[stand_in._slot] = lookup
        # As an Operation's result, which unlike a leaf may be assigned to.
        return wrap(values, Node(Argument(), (leaf,), leaf.shape, leaf.dtype, 0), stand_in._slot)

    def _made_beforehand(self, var: Var) -> int:
        """Have a value leave the segment before the current one, and return its place there."""
        current = self.segments[-1]
        needed, others, read = _needed_for([var], current.steps)
        if not read.isdisjoint((*current.tensors, *current.lookups)):
            self._begin_segment()
        else:  # Then the segment still reads all its Tensors and rows at one instant.
            if len(self.segments) == 1 or self.segments[-2].effect is not None:
                self.segments.insert(-1, Segment([]))
            self.segments[-2].steps += needed
            self.segments[-2].reads += current.reads
            current.steps[:], current.reads = others, []
        self.segments[-2].leaving.append(var)
        return len(self.segments[-2].leaving) - 1

    def _begin_segment(self) -> None:
        self.steps = []
        self.segments.append(Segment(self.steps))

    def backward(
        self, gradients: Mapping[Leaf, Value], receive: Receiver, groups: Sequence[Sequence[Leaf]]
    ) -> None:
        left = {leaf: grad for leaf, grad in gradients.items() if leaf in self.sources}
        for group in map(dict.fromkeys, groups):
            own = [x for x in left if getattr(self.sources[x], "_node", None) in group]
            self._deliver({leaf: left.pop(leaf) for leaf in own}, receive, group)
            # What this group does not need can wait until it is on its way.
            before = self.segments[-2]
            before.steps, self.steps[:], _ = _needed_for(before.leaving, before.steps)
        self._deliver(left, receive, {})

    def _deliver(
        self, gradients: Mapping[Leaf, Value], receive: Receiver, absent: dict[Leaf, None]
    ) -> None:
        leaves = sorted(gradients, key=self._taken.__contains__)
        taken = [self._taken[leaf] for leaf in leaves if leaf in self._taken]
        values = [*(self.adopt(gradients[leaf]) for leaf in leaves), *(x for x, _ in taken)]
        action = partial(deliver_replayed, receive, absent, [layout for _, layout in taken])
        self.effect(action, values, [self.sources[leaf] for leaf in leaves])


def _needed_for(
    results: Sequence[Var], steps: list[Step]
) -> tuple[list[Step], list[Step], set[Var]]:
    """The Steps that the results depend on, the other Steps, and all that the first ones read."""
    read = set(results)
    needed, others = [], []
    for step in reversed(steps):
        if read.isdisjoint(step.outputs):
            others.append(step)
        else:
            needed.append(step)
            read.update(step.inputs)
    return needed[::-1], others[::-1], read
