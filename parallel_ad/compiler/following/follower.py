"""The tracer of a compiled function. Its Python really runs, and its operations are put off."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.following import at_once, passes
from parallel_ad.compiler.following.calls import CallState
from parallel_ad.compiler.following.entries import TreeEntry
from parallel_ad.compiler.following.inputs import CallInputs, copy_of
from parallel_ad.compiler.following.operations import PICKING, put_off
from parallel_ad.compiler.following.scalars import InnerScalars
from parallel_ad.compiler.following.stretches import Stretch
from parallel_ad.core.error_state import error_state, harmless_state, raises_on_errors
from parallel_ad.core.mode import changed_mode, current_mode, mode_variable
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.operation import Operation
from parallel_ad.core.pending import Backing, Cell, Pending, pending
from parallel_ad.core.tensor import Parameter, Tensor, Value, settled, visible_data
from parallel_ad.core.views import ParameterView, become_follower, is_followed
from parallel_ad.ir.distances import distance
from parallel_ad.ir.graph import Literal, Settings, Step
from parallel_ad.ir.numbers import with_scalar_inputs, with_weak_numbers
from parallel_ad.ir.opaque import RecordedRule
from parallel_ad.ir.replay import Detach
from parallel_ad.ir.transcript import Transcript
from parallel_ad.native import extension
from parallel_ad.ops.indexing import SLICED_AT_TRACED
from parallel_ad.ops.sparse_lookup import as_rows, joined_to
from parallel_ad.stand_ins.arrays import PendingArray, share_backing, share_backing_if_lent
from parallel_ad.stand_ins.pieces import become, whole
from parallel_ad.state.tables import Table

T = TypeVar("T")
_SETTINGS = (type(None), bool, int, float, str)


class Following(CallState):
    def apply_in_python(
        self, operation: Operation, inputs: Sequence[Any], settings: Settings
    ) -> Any:
        try:
            return self._apply(operation, inputs, settings)
        except Exception:
            # If the function goes on, its path has depended on values that a replay would not test.
            self.note_obstacle("catches the error of an operation")
            raise

    def _apply(self, operation: Operation, inputs: Sequence[Any], settings: Settings) -> Any:
        mode = current_mode()
        if self.has_numbers:
            inputs = with_weak_numbers(inputs, operation)
        if self.thread == get_ident() and not raises_on_errors():
            if (watcher := mode.watcher) is None:
                return put_off(self, operation, inputs, settings, mode.recording)
            if type(watcher) is Transcript and watcher.is_only_watcher:
                operation._settings = settings
                adopted = [self.adopt(x) if type(x) is np.ndarray else x for x in inputs]
                given: Sequence[Any] = with_scalar_inputs(self, operation, adopted)
                work = partial(put_off, self, operation, given, settings, mode.recording)
                return watcher.forward(operation, given, work)
        self.not_replayed("has NumPy raise its errors, or has its operations watched")
        return at_once.eagerly(self, operation, inputs, settings)

    apply = getattr(extension, "follow", apply_in_python)

    def scalar_operand(
        self, operation: Operation, operands: Sequence[Value], position: int
    ) -> Value:
        self.inner_scalars = self.inner_scalars or InnerScalars()
        return self.inner_scalars.operand(self, operation, operands, position)

    def scalar_input(self, scalar: Value, array: Array) -> Cell:
        """`array` holds the scalar, in the dtype in which it is used."""
        return self.inputs.constant(array)

    def note_equal(self, scalar: Value, earlier: Cell) -> None:
        """Tells a rehearsal that a scalar shares the input of an earlier, equal one."""

    def repeat(self, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
        results = step.kind.apply(*operands, **step.settings)
        return results if isinstance(results, tuple) else (results,)

    def owns(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Pending) and tensor._cell.call is self and self.is_open

    def adopt(self, value: Value) -> Pending:
        """A Tensor of this call that holds the value as it is now."""
        if (tensor := self.own(value))._backing is not None:
            self.inputs.refresh(tensor)
        return tensor

    def own(self, value: Any) -> Pending:
        """Like `adopt`, without checking whether the user has written to it since its last use."""
        kind = type(value)
        if (kind is Pending or kind is PendingArray) and value._cell.call is self:
            return value  # type: ignore[no-any-return]
        if kind is np.ndarray:
            return self.inputs.of_array(value)
        if kind is ParameterView:
            return self.inputs.of_view(value)
        if hasattr(kind, "_settled"):
            return self.own(settled(value))
        if not issubclass(kind, Tensor):
            if (array := np.asarray(value)).ndim:
                return self.own(array)
            (cell := Cell(self, (), array.dtype, array)).source = array[()]
            return pending(PendingArray, cell, None)
        if value._in_pieces:
            return self.own(whole(value))
        return pending(Pending, self.inputs.of_tensor(value), value._node)

    def detach(self, tensor: Tensor) -> Tensor:
        assert isinstance(tensor, Pending)
        cell = tensor._cell
        if tensor._node is None or (cell.array is not None and cell.source is None):
            return tensor._with_node(None)
        # Its Cell is also that of a value in the graph, and a transform may give it a node again.
        with changed_mode(recording=False):
            return self.apply(Detach(), [tensor], {})  # type: ignore[no-any-return]

    def share(self, new: Any, tensor: Tensor) -> None:
        become(new, self.detach(source := self.adopt(tensor)))
        if (backing := source._backing) is not None:  # Each Tensor detects writes apart.
            new._backing = Backing(backing.array, backing.copy)

    def note_view(self, view: Pending) -> None:
        base, stand_ins = view._link.base, current_mode().stand_ins or ()
        if view._link.kind is SLICED_AT_TRACED:
            share_backing_if_lent(view)
        elif base._is_pending:
            share_backing(view)
        elif is_followed(base) and id(base) not in stand_ins:
            become_follower(view)

    def note_leaf(self, leaf: Leaf) -> None:
        if self.journal is not None:
            self.journal.leaves[leaf] = leaf.frozen

    def value_of(self, tensor: Tensor, how: str) -> Array:
        self.not_replayed(f"reads a value ({how})")
        return visible_data(tensor)

    def guard(self, read: Callable[[], T]) -> T:
        value = read()
        if (journal := self.journal) is not None:
            parts: Any = value if type(value) is tuple else (value,)
            if journal.has_effects or not all(type(x) in _SETTINGS for x in parts):
                self.note_obstacle("reads a setting that an earlier effect may have changed")
            else:
                journal.guards.append((read, value))
        return value

    def read(self, source: Callable[[], Value], example: Value) -> Value:
        return self._read(lambda: [source()], [example], draws=True)[0]

    def read_all(
        self, source: Callable[[], Sequence[Any]], examples: Sequence[Value], draws: bool = True
    ) -> list[PendingArray]:
        self.catch_up()
        return self._read(source, examples, draws)

    def _read(
        self, source: Callable[[], Sequence[Any]], examples: Sequence[Value], draws: bool
    ) -> list[PendingArray]:
        values = examples if self.rehearsal and draws else self.perform(source)
        cells = [Cell(self, x.shape, x.dtype, x) for x in map(copy_of, map(np.asarray, values))]
        if self.journal is not None:
            self.journal.read(source, cells, draws)
        return [pending(PendingArray, cell, None) for cell in cells]

    def read_once(self, source: Callable[[], Value]) -> Value:
        return self.read_all(lambda: [source()], (), draws=False)[0]

    def effect(self, action: Callable[..., object], values: Sequence[Value]) -> None:
        operands = [x if x is None or not _is_numeric(x) else self.adopt(x)._cell for x in values]
        self.flush()
        self.take_effect(action, operands)

    def update(
        self, state: Sequence[Tensor], action: Callable[..., object], values: Sequence[Value]
    ) -> None:
        if self.thread != get_ident():
            return self.effect(action, values)
        cells = [self.adopt(x)._cell for x in values]
        self.updates.append((action, cells))
        self.outdated.update(map(id, state))

    def take_rows(self, table: Table, indices: Value, padding: int | None) -> Value:
        cell = self.adopt(indices)._cell
        rows = as_rows(cell.value())
        taken = joined_to(table, rows, table._begin_read(rows).result(), padding)
        (values := Cell(self, taken.shape, taken.dtype, taken._data)).source = taken
        if taken._node is not None and taken._node.operation is not None:
            taken._node.operation._cells = (cell,)
        if self.journal is not None:
            self.journal.lookup(table, padding, cell, values)
        return pending(Pending, values, taken._node)

    def distance(self, start: Tensor, stop: Tensor) -> int | None:
        def origin(cell: Cell) -> Any:
            entry = cell.entry
            if cell.array is not None or entry.step is None or entry.several:
                return cell
            operands = (cell.stretch.cells[max(code, ~code)] for code in entry.codes)
            return entry.step, [
                x if type(x) is Literal else next(operands) for x in entry.step.inputs
            ]

        return distance(self.own(start)._cell, self.own(stop)._cell, origin)

    def note_pass(self, nodes: Iterable[Node]) -> None:
        """Only the recorder of a body needs to know this."""

    def rule_of(self, node: Node, operation: Operation) -> Operation:
        return RecordedRule(node, operation)

    run_pass, backward = passes.run_pass, passes.deliver


def _is_numeric(x: object) -> bool:
    return isinstance(x, Tensor) or (type(x) is np.ndarray and x.dtype.kind in "biufc")


extension.use_following(
    [
        Cell,
        Pending,
        PendingArray,
        Parameter,
        Tensor,
        Node,
        Stretch,
        TreeEntry,
        CallInputs,
        CallState,
        Backing,
        Leaf,
    ],
    *(mode_variable, error_state, harmless_state, PICKING, passes.LINKING),
)
