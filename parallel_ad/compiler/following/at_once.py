"""Operations that cannot be put off: a user's, and those whose shapes depend on values."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.following.entries import TreeEntry, entry_for
from parallel_ad.compiler.following.keys import key_of
from parallel_ad.core.exposure import owner_of
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.operation import Operation, run
from parallel_ad.core.pending import Cell, Pending, pending
from parallel_ad.core.tensor import Tensor, Value, settled, wrap
from parallel_ad.ir.graph import Graph, Literal, Settings, Step, Var
from parallel_ad.ir.opaque import UserForward, boxed, seen_in
from parallel_ad.stand_ins.arrays import PendingArray

if TYPE_CHECKING:
    from parallel_ad.compiler.following.follower import Following


def _run(operation: Operation, inputs: Sequence[Value], settings: Settings) -> Any:
    operation._settings = settings
    # Its `forward` may use the library itself.
    with changed_mode(tracer=None, pinned=None, stand_ins=None):
        work = partial(run, operation, inputs, mode := current_mode())
        return work() if mode.watcher is None else mode.watcher.forward(operation, inputs, work)


def _each(result: Tensor | tuple[Tensor, ...]) -> Sequence[Tensor]:
    return result if isinstance(result, tuple) else (result,)


def eagerly(
    call: "Following", operation: Operation, inputs: Sequence[Value], settings: Settings
) -> Value | tuple[Value, ...]:
    """Run an operation unrecorded. Stand-ins for arrays give stand-ins, as callers expect."""
    is_plain = all(type(x) is PendingArray or not isinstance(x, Tensor) for x in inputs)
    result = _run(operation, inputs, settings)
    if not is_plain or not any(type(x) is PendingArray for x in inputs):
        return result  # type: ignore[no-any-return]
    cells = [Cell(call, y.shape, y.dtype, _own(y._data)) for y in _each(result)]
    outputs = tuple([pending(PendingArray, cell, None) for cell in cells])
    return outputs if isinstance(result, tuple) else outputs[0]


def _own(array: Array) -> Array:
    """A Cell's value must not change when the user writes to what it was taken from."""
    return array if array.base is None else array.copy("K")


def recorded(
    call: "Following", operation: Operation, inputs: Sequence[Value], settings: Settings
) -> Value | tuple[Value, ...]:
    """Run the operation now, and record it outside any stretch, for replays and backward."""
    operands = [_operand(call, x, operation) for x in inputs]
    if not any(isinstance(x, Pending) for x in operands):
        call.not_replayed("applies an Operation to no array")
        return _run(operation, list(map(settled, inputs)), settings)  # type: ignore[no-any-return]
    if not operation._builtin:
        call.catch_up()
    real = [_real(x, operation) if isinstance(x, Pending) else x for x in operands]
    given = [x._cell for x in operands if isinstance(x, Pending)]
    result = _run(operation, real, settings)
    results = _each(result)
    arrays = [
        y._data if operation._builtin and _is_new(y._data, real) else y._data.copy("K")
        for y in results
    ]
    cells = [Cell(call, y.shape, y.dtype, y) for y in arrays]
    edges = [isinstance(x, Tensor) and x._node is not None for x in real]
    key = (
        *(type(operation), key_of(settings), current_mode().recording, *edges),
        *[(x.shape, x.dtype) if isinstance(x, Pending) else (key_of(x),) for x in operands],
        *[(y.shape, y.dtype) for y in cells],
        None if operation._builtin else seen_in(operation, real, result).key(),
    )
    if (entry := call.tree.apart.get(key)) is None and call.thread and call.may_record():
        entry = _record(operation, settings, operands, real, result)
        entry = call.tree.apart.setdefault(key, entry)
        call.new_entries, call.tree.entries = call.new_entries + 1, call.tree.entries + 1
    if entry is not None:
        handle = [] if operation._builtin else [Cell(call, (), np.dtype(object), boxed(None))]
        if entry.has_node:
            if handle:
                handle[0].array, operation = boxed(operation), _twin_in_graph(operation, results)
            operation._entry, operation._cells = entry, (*entry.saved_among(given + cells), *handle)
        if call.journal is not None:
            call.journal.at_once(entry.graph, given, cells + handle)
    made = Pending if Pending in map(type, operands) else PendingArray
    outputs = tuple([pending(made, cell, y._node) for cell, y in zip(cells, results, strict=True)])
    return outputs if isinstance(result, tuple) else outputs[0]


def _twin_in_graph(user: Operation, results: Sequence[Tensor]) -> Operation:
    """Put a copy of the operation in the graph. The user's own would be in a reference cycle."""
    twin = object.__new__(type(user))
    vars(twin).update(vars(user))
    node: Any = next(y._node for y in results if y._node is not None)
    (node.edges[0] if user._outputs else node).operation = twin
    return twin


def _operand(call: "Following", value: Value, operation: Operation) -> Value:
    is_array = isinstance(value, np.ndarray | Tensor) and value.dtype.kind in "biufc"
    if not is_array or hasattr(value, "mask"):
        return value
    tensor = call.own(value)
    if (
        not operation._builtin
        or isinstance(tensor._cell.source, np.generic)
        or (tensor._backing is not None and tensor._backing.copy is not None)
    ):
        tensor = call.adopt(tensor)
    if isinstance(tensor._cell.source, np.generic):
        return pending(type(tensor), call.inputs.constant(tensor._cell.value()), tensor._node)
    return tensor


def _real(x: Pending, operation: Operation) -> Tensor:
    # A user's `forward` may keep its inputs, or write to them.
    array = x._cell.value()
    return wrap(array if operation._builtin else array.copy("K"), x._node)


def _is_new(array: Array, inputs: Sequence[Value]) -> bool:
    return all(owner_of(array) is not owner_of(x._data) for x in inputs if isinstance(x, Tensor))


def _record(
    operation: Operation, settings: Settings, operands: list[Any], real: list[Value], result: Any
) -> TreeEntry:
    given = [x._cell if isinstance(x, Pending) else Literal(x) for x in operands]
    entry = entry_for(None, operation, settings, given, (), result, None)
    entry.has_run, entry.state, entry._strides = True, {}, ()
    if not operation._builtin:
        assert entry.graph is not None
        (step,) = entry.graph.steps
        seen = seen_in(operation, real, result)
        wrapped = {"kind": type(operation), "settings": settings, "numbers": (), "seen": seen}
        outputs = (*step.outputs, Var((), np.dtype(object)))
        steps = [Step(UserForward, wrapped, step.inputs, outputs)]
        entry.graph = Graph(entry.graph.inputs, steps, outputs)
    return entry
