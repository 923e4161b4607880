"""What an operation saved: where each value came from, and whether it was overwritten since.

An origin is an input's position, `~position` for an output, or None for anything else.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.graph.node import Node
from parallel_ad.graph.outputs import output_node
from parallel_ad.graph.tensor import Tensor, wrap

# The user may refill an input before backward. Up to this size we keep a copy. A larger array
# is only sampled, so that a change gives an error.
COPY_LIMIT_BYTES = 16 * 1024
_SAMPLES = 23  # As in native/eager.c.


def fingerprint(array: Array) -> bytes:
    # An odd step, so that the samples do not all fall in one column.
    return array.flat[:: array.size // _SAMPLES | 1].tobytes()


def keep_saved(
    operation: Any, inputs: Sequence[Any], edges: Sequence[Node | None], outputs: Sequence[Any]
) -> None:
    saved, origins = [], []
    for value in operation._saved:
        origin = None
        for position, candidate in enumerate(inputs):
            if value is candidate:
                origin, edge = position, edges[position]
                # Only the fresh result of another operation is out of the user's reach.
                if type(value) is np.ndarray and (
                    edge is None or not edge.edges or value.base is not None
                ):
                    if value.nbytes <= COPY_LIMIT_BYTES or value.dtype.kind in "biu":
                        value = value.copy("K")
                    else:
                        operation._fingerprints += ((value, fingerprint(value)),)
                break
        else:
            for position, candidate in enumerate(outputs):
                if value is candidate:
                    origin = ~position
                    break
        saved.append(value)
        origins.append(origin)
    operation._saved, operation._origins = tuple(saved), tuple(origins)


def reconnected(node: Node, operation: Any) -> list[Value]:
    """The saved values, with inputs and outputs as Tensors in their places in the graph."""
    values = []
    for value, origin in zip(operation._saved, operation._origins, strict=True):
        data, slot = (value._data, value._slot) if isinstance(value, Tensor) else (value, None)
        if origin is None:
            place = None
        elif origin >= 0:
            place = node.edges[origin]
        else:
            place = output_node(node, ~origin, np.asarray(data)) if operation._outputs else node
        values.append(value if place is None else wrap(np.asarray(data), place, slot))
    return values
