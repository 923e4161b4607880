"""What an operation saved: where each value came from, and whether it was overwritten since.

An origin is an input's position, `~position` for an output, or None for anything else.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.exposure import EXPOSED, Checksums, checksum, owner_of
from parallel_ad.core.node import REWRITTEN, Borrowed, Node
from parallel_ad.core.outputs import output_node
from parallel_ad.core.tensor import Tensor, Value, outline, settled, wrap

if TYPE_CHECKING:
    from parallel_ad.core.operation import Operation

# The user may refill an input before backward. Up to this size we keep a copy. Of a larger array
# we keep a checksum, so that a change gives an error.
COPY_LIMIT_BYTES = 16 * 1024


def borrowed_from(array: Array, inputs: Sequence[Any], edges: Sequence[Node | None]) -> Borrowed:
    """What `Node.borrowed` says of an array that may be one of the inputs, or a view of one."""
    owner = owner_of(array)
    for candidate, edge in zip(inputs, edges, strict=True):
        if type(candidate) is np.ndarray and owner_of(candidate) is owner:
            return True if edge is None else edge.borrowed
    return False


def guarded(operation: "Operation", value: Array, borrowed: Borrowed) -> Array:
    """What to keep of a saved array: itself, with a checksum if need be, or a copy."""
    if borrowed is REWRITTEN:
        # A part would keep all of the array alive, and make the next assignment copy it.
        if 4 * value.nbytes <= owner_of(value).nbytes:
            return value.copy("K")
        borrowed = False
    if borrowed is False and id(owner_of(value)) not in EXPOSED:
        return value
    if value.nbytes <= COPY_LIMIT_BYTES or value.dtype.kind not in "fc":
        return value.copy("K")
    # A read-only flag proves nothing: a file, a buffer or an older view may still be written.
    known = None if isinstance(borrowed, bool) else borrowed
    operation._fingerprints = (*operation._fingerprints, (value, checksum(value, known)))
    return value


def keep_saved(
    operation: "Operation",
    inputs: Sequence[Any],
    edges: Sequence[Node | None],
    outputs: Sequence[Any],
) -> None:
    saved, origins = [], []
    outputs = outputs if operation._builtin else [*map(settled, outputs)]  # As `save` does.
    for value in operation._saved:
        origin, is_array = None, type(value) is np.ndarray
        for position, candidate in enumerate(inputs):
            if value is candidate:
                origin, edge = position, edges[position]
                # A Parameter or a view is copied if that is cheap, so that it may be changed.
                if is_array and value.nbytes <= COPY_LIMIT_BYTES and not _is_fresh(value, edge):
                    value = value.copy("K")
                elif is_array:
                    value = guarded(operation, value, True if edge is None else edge.borrowed)
                break
        else:
            for position, candidate in enumerate(outputs):
                if value is candidate:
                    origin = ~position
                    break
            if is_array:
                # A user's Operation may save a workspace that its next call fills again.
                borrowed = borrowed_from(value, inputs, edges) if operation._builtin else True
                value = guarded(operation, value, borrowed)
        saved.append(value)
        origins.append(origin)
    operation._saved, operation._origins = tuple(saved), tuple(origins)
    if not operation._builtin:  # It may keep an input on itself, and not call `save`.
        for name, value in list(vars(operation).items()):
            if type(value := settled(value)) is np.ndarray:
                borrowed = borrowed_from(value, inputs, edges)
                setattr(operation, name, guarded(operation, value, borrowed))


def _is_fresh(value: Array, edge: Node | None) -> bool:
    return edge is not None and bool(edge.edges) and value.base is None


def first_overwritten(operations: Iterable["Operation"]) -> tuple["Operation", Array] | None:
    """An operation whose saved array has changed since, with that array. Each is read once."""
    now: Checksums = {}
    for operation in operations:
        for array, saved in operation._fingerprints:
            if checksum(array, now) != saved and id(array) not in operation._unread:
                return operation, array
        for array in operation._saved if EXPOSED else ():
            if type(array) is np.ndarray and id(owner := owner_of(array)) in EXPOSED:
                before, _ = EXPOSED[id(owner)]
                checked = any(array is other for other, _ in operation._fingerprints)
                is_due = before is not None and not checked and id(array) not in operation._unread
                if is_due and checksum(owner, now) != before:
                    return operation, array
    return None


def reconnected(node: Node, operation: "Operation") -> list[Value]:
    """The saved values, with inputs and outputs as Tensors in their places in the graph."""
    values = []
    for value, origin in zip(operation._saved, operation._origins, strict=True):
        if origin is None:
            place = None
        elif origin >= 0:
            place = node.edges[origin]
        elif operation._outputs:
            place = output_node(node, ~origin, np.asarray(outline(value)))
        else:
            place = node
        if place is not None:
            value = value if isinstance(value, Tensor) else wrap(np.asarray(value), None)
            value = value._with_node(place)
        values.append(value)
    return values
