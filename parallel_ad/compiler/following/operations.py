"""Puts one operation off: finds its entry in the tree, or records it, and makes its Tensors."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.following import at_once
from parallel_ad.compiler.following.entries import TreeEntry, entry_for
from parallel_ad.compiler.following.keys import key_of
from parallel_ad.compiler.following.scalars import as_input, varying_rows
from parallel_ad.compiler.following.stretches import Stretch
from parallel_ad.core.mode import changed_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import PYTHON_SCALARS, Operation, as_operand
from parallel_ad.core.outputs import output_node
from parallel_ad.core.pending import Cell, Pending, example_of, pending
from parallel_ad.core.tensor import Operand, Tensor, Value, wrap
from parallel_ad.ir.examples import run_on_examples
from parallel_ad.ir.fallible import INDEXING, first_index, selects
from parallel_ad.ir.graph import Literal, Settings
from parallel_ad.ir.opaque import UserCall
from parallel_ad.native import twin
from parallel_ad.observation import unobserved
from parallel_ad.ops.fused import Fused
from parallel_ad.ops.indexing import ARRAY, Index, Lookup
from parallel_ad.ops.logic import WithoutGradient
from parallel_ad.runtime.signals import raise_if_signalled
from parallel_ad.stand_ins.arrays import STAND_INS, PendingArray, all_real
from parallel_ad.stand_ins.containers import VIEWS
from parallel_ad.transforms.pullbacks import derive

if TYPE_CHECKING:
    from parallel_ad.compiler.following.follower import Following

# To pick a part of a larger array of the user's, it is not copied: the operation runs at once.
_COPIED_FOR_ROWS, _COPIED_FOR_SLICES = 256 << 10, 32 << 20
PICKING = frozenset({*INDEXING, Lookup})


def put_off(
    call: "Following",
    operation: Operation,
    inputs: Sequence[Value],
    settings: Settings,
    recording: bool,
) -> Value | tuple[Value, ...]:
    """native/python/following.c does the same, faster, for a usual operation that has its entry."""
    kind, part = type(operation), None
    counts: tuple[Hashable, ...] = ()
    if not operation._builtin:
        return at_once.recorded(call, operation, inputs, settings)
    if kind is Index and len(inputs) == 1 and (rows := varying_rows(call, inputs[0], **settings)):
        settings = {"template": (ARRAY,) * len(rows)}
        operation, inputs = Index(**settings), [_uncopied(call, inputs[0]), *rows]
    if kind in PICKING or kind is WithoutGradient:
        if selects(kind, settings) or _picks_from_much(call, kind, inputs):
            return at_once.recorded(call, operation, inputs, settings)
        if kind is Index and len(inputs) == 1:
            part = settings["template"]
        elif kind in INDEXING:
            counts = _counts_of_masks(call, kind, inputs, settings)

    operands: list[Any] = []
    edges: list[Node | None] = []
    made: type[Pending] = PendingArray
    for value in inputs:
        x: Any = _operand(call, value, operation)
        node = None
        if isinstance(x, Pending):
            if x._backing is not None:
                call.inputs.refresh(x, part)
            made = Pending if type(x) is Pending else made
            node, x = x._node if recording else None, x._cell
            if isinstance(x.source, np.generic):  # A transform may differentiate a scalar.
                x = x.source if node is None else call.inputs.constant(x.value())
        operands.append(x)
        edges.append(node)
    level = max([node.level for node in edges if node is not None], default=0)
    has_scalars = not all(type(x) is Cell for x in operands)

    stretch = call.stretch
    for x in operands:
        if type(x) is Cell and x.stretch is not stretch and not call.enter(x):
            return at_once.eagerly(call, operation, inputs, settings)
    start = stretch.entry
    while True:
        if has_scalars and start.varying and not _enter_scalars(call, start, operation, operands):
            return at_once.eagerly(call, operation, inputs, settings)
        codes = [
            (x.index if edge is None else ~x.index) if type(x) is Cell else (key_of(x),)
            for x, edge in zip(operands, edges, strict=True)
        ]
        key: Any = kind, key_of(settings) if settings else None, *codes, *counts
        if (entry := stretch.entry.children.get(key)) is not None:
            break
        if _holds_stand_ins(settings):  # Reading one ends the stretch, so it cannot come later.
            return kind.apply(*inputs, **all_real(settings))
        if not call.may_record():
            return at_once.eagerly(call, operation, inputs, settings)
        if not (has_scalars and _note_scalars(call, start, operation, operands)):
            record = partial(_record, stretch, kind, settings, operands, edges, codes)
            entry = call.added(key, unobserved(record))
            break

    if entry.may_raise and not entry.calls_users:
        unobserved(partial(stretch.check, entry))
    cells = append_outputs(call, entry)
    node = None
    if entry.has_node:
        given = [x for x in operands if type(x) is Cell] if has_scalars else operands
        operation._entry, operation._cells = entry, entry.saved_among(given + cells)
        operation._stretch = stretch.token  # type: ignore[attr-defined]
        if not entry.several:
            node = Node(operation, edges, cells[0].shape, cells[0].dtype, level, entry.cost, False)
    if not entry.several:
        result: Value | tuple[Value, ...] = pending(made, cells[0], node)
    elif not entry.has_node:
        result = tuple([pending(made, cell, None) for cell in cells])
    else:
        operation._varied = tuple([edge is not None and not edge.frozen for edge in edges])
        hub = Node(operation, edges, (), np.dtype(object), level, entry.cost, False)
        result = tuple([pending(made, y, output_node(hub, k, y)) for k, y in enumerate(cells)])  # type: ignore[arg-type]
    # A user's code may do anything, so it runs where the function has it.
    if entry.calls_users or entry.is_last:
        call.flush()
    return result


def _holds_stand_ins(value: object) -> bool:
    if type(value) is dict:
        return any(map(_holds_stand_ins, value.values()))
    if type(value) is tuple or type(value) is list:
        return any(map(_holds_stand_ins, value))
    return type(value) in STAND_INS or type(value) in VIEWS


@twin
def append_outputs(call: "Following", entry: TreeEntry) -> list[Cell]:
    """Add the entry to the stretch, and return the Cells of its outputs."""
    stretch, cells = call.stretch, []
    for output, var in enumerate(entry.outputs):
        cell = Cell(call, var.shape, var.dtype, None)
        cell.stretch, cell.index, cell.entry, cell.output = (
            stretch,
            entry.start + output,
            entry,
            output,
        )
        cells.append(cell)
    stretch.cells += cells
    stretch.entry = entry
    return cells


def _operand(call: "Following", value: Value, operation: Operation) -> object:
    """A Tensor of this call, or else a scalar or None."""
    if not isinstance(value, Tensor):
        if type(value) in PYTHON_SCALARS or issubclass(type(value), np.number | np.bool):
            return value
        if type(operation) is UserCall and getattr(value, "dtype", None) == np.dtype(object):
            return value  # The handle of a user's Operation that ran before the call.
        if (value := as_operand(value, operation)) is None:
            return None
    return call.own(value)


def _picks_from_much(call: "Following", kind: type, inputs: Sequence[Value]) -> bool:
    if kind is not Index and kind is not Lookup:
        return False
    x = inputs[0]
    backing = x._backing if type(x) is PendingArray or type(x) is Pending else None
    array = x if backing is None else backing.array
    limit = _COPIED_FOR_SLICES if len(inputs) == 1 else _COPIED_FOR_ROWS
    return type(array) is np.ndarray and array.nbytes > limit


def _uncopied(call: "Following", x: Value) -> Value:
    """Rows of a large array are picked at once, so all of it need not be compared with its copy."""
    if type(x) is not PendingArray or x._backing is None or call.journal is not None:
        return x
    array = x._backing.array
    return call.inputs.stand_in(array) if array.nbytes > _COPIED_FOR_ROWS else x


def _counts_of_masks(
    call: "Following", kind: type, inputs: Sequence[Value], settings: Settings
) -> tuple[Hashable, ...]:
    """How many elements each boolean index picks, which decides the result's shape."""
    masks = [x for x in inputs[first_index(kind, settings) :] if x.dtype.kind == "b"]
    return tuple([("mask", np.count_nonzero(call.adopt(x)._cell.value())) for x in masks])


def _enter_scalars(
    call: "Following", start: TreeEntry, operation: Operation, operands: list[Any]
) -> bool:
    """Make inputs of the scalars that differ from call to call."""
    for k, x in enumerate(operands):
        varies = (type(operation), k) in start.varying and type(x) is not Cell
        if varies and (array := as_input(operation, operands, k)) is not None:
            operands[k] = call.scalar_input(x, array)
            if not call.enter(operands[k]):
                return False
    return True


def _note_scalars(
    call: "Following", start: TreeEntry, operation: Operation, operands: list[Any]
) -> bool:
    """Whether a scalar has turned out to vary. As an input it gives the bits of a Literal."""
    found = False
    for k, x in enumerate(operands):
        place: Any = type(operation), k
        if type(x) is Cell or place in start.varying or as_input(operation, operands, k) is None:
            continue
        if call.tree.scalars.setdefault((start.depth, place), key := key_of(x)) != key:
            start.varying.add(place)
            found = True
    return found


def _record(
    stretch: Stretch,
    kind: type[Operation],
    settings: Settings,
    operands: list[Any],
    edges: list[Node | None],
    codes: list[Any],
) -> TreeEntry:
    """Record on example values. If the operation rejects those, use the real ones."""
    record = partial(_record_on, stretch.entry, kind, settings, operands, edges, codes)
    try:
        return record(example_of)
    except Exception as error:
        raise_if_signalled(error)

    def real(cell: Cell) -> Array:
        (array,) = stretch.preview([cell.index])
        if cell.strides() is None:
            return array.copy()
        example = example_of(cell)
        example[...] = array
        return example

    return record(real)


def _record_on(
    parent: TreeEntry,
    kind: type[Operation],
    settings: Settings,
    operands: list[Any],
    edges: list[Node | None],
    codes: list[Any],
    array_for: Callable[[Cell], Array],
) -> TreeEntry:
    """Run a twin of the operation on examples, to learn its shapes and what it saves."""
    twin = kind(**settings)
    if not twin._takes_scalars:
        operands = [np.asarray(x)[()] if type(x) in PYTHON_SCALARS else x for x in operands]
    examples = list(map(partial(_example, array_for), operands, edges))
    if examples and not any(isinstance(x, Tensor) for x in examples):
        # A Python number must stay one, since it takes the dtype of the others.
        k = next((k for k, x in enumerate(examples) if isinstance(x, np.generic)), 0)
        examples[k] = wrap(np.asarray(examples[k]), None)
    if sketch := getattr(twin, "sketch", None):
        twin.forward = sketch
    with changed_mode(recording=True):
        result: Any = run_on_examples(twin, examples)
    vars(twin).pop("forward", None)
    if not examples:
        result = (
            tuple(wrap(y, None) for y in result) if type(result) is tuple else wrap(result, None)
        )
    given = [x if type(x) is Cell else Literal(x) for x in operands]
    numbers = [code for code in codes if type(code) is int]
    entry = entry_for(parent, twin, settings, given, numbers, result, examples and examples[0])
    if isinstance(twin, Fused) and not hasattr(twin, "compute"):

        def plain(*inputs: Value) -> Sequence[Value]:
            results = twin.plain(*inputs)
            return results if entry.several else [results]

        entry.graph, _ = derive(plain, list(map(array_for, operands)), varied=False)
    return entry


def _example(array_for: Callable[[Cell], Array], x: Cell | Operand, edge: Node | None) -> Operand:
    if not isinstance(x, Cell):
        return x
    return wrap(array_for(x), edge and Node(None, (edge,), x.shape, x.dtype, 0, borrowed=False))
