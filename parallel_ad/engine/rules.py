"""Calls one node's rule, and makes each entry fit its input: shape, dtype, broadcasts."""

from collections.abc import Collection, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.arrays import Array, DType, Shape, read_only
from parallel_ad.core.deferred import Deferred
from parallel_ad.core.exposure import EXPOSED
from parallel_ad.core.mode import Mode, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Builtin, Gradients, Operation, name_of
from parallel_ad.core.saved import first_overwritten, reconnected
from parallel_ad.core.side_channels import SideChannels
from parallel_ad.core.tensor import Tensor, Value, alias, wrap
from parallel_ad.errors import GraphError
from parallel_ad.ops.reductions import summed
from parallel_ad.runtime.semaphore import reclaim_permit

#: The operations that one pass has claimed, by node.
Operations: TypeAlias = dict[Node, Operation]
#: What one edge adds to a gradient.
Part: TypeAlias = Value | Deferred | None
_fingerprints_of = attrgetter("_fingerprints")


def check_saved(operations: Collection[Operation]) -> None:
    # Most passes saved nothing that the user can reach, and this test of that loops in C.
    at_risk = EXPOSED or any(map(_fingerprints_of, operations))
    if at_risk and (found := first_overwritten(operations)):
        operation, array = found
        raise GraphError(
            f"An array of shape {array.shape} that {name_of(operation)} saved was overwritten "
            "before backward. Pass a copy, or change it after backward."
        )


def entries_of(node: Node, operation: Operation, grad: Any, mode: Mode) -> Sequence[Any]:
    """What the rule returns for each input, with its lazy entries not yet called.

    With several outputs, `grad` is a dict by their positions. If it is None, so is every entry.
    """
    if grad is None:
        return [None] * len(node.edges)
    saved = operation._saved
    if operation._outputs:
        grad = _gradient_tuple(operation, grad)
    if mode.recording and saved:
        saved = reconnected(node, operation)
    if not operation._builtin:
        grad, saved = _for_user_rule(node, operation, grad, saved, mode)
    if mode.watcher is None:
        entries = operation.backward(grad, *saved)
    else:
        entries = mode.watcher.backward(operation, grad, partial(operation.backward, grad, *saved))
    if not operation._builtin:
        reclaim_permit()
    return one_entry_each(entries, len(node.edges), operation)


def one_entry_each(entries: Any, inputs: int, operation: Operation) -> Sequence[Any]:
    if not isinstance(entries, (tuple, list)):
        entries = (entries,)
    if len(entries) != inputs:
        raise ValueError(
            f"{name_of(operation)}.backward returned {len(entries)} gradients for {inputs} "
            "inputs. Return one entry for each input, with None where there is no gradient."
        )
    return entries  # type: ignore[no-any-return]


def gradient_of(entry: Any, edge: Node, operation: Operation, position: int, mode: Mode) -> Part:
    """Turn one entry into a part of the input's gradient, or None."""
    if callable(entry):
        entry = entry() if mode.watcher is None else mode.watcher.backward(operation, None, entry)
    if type(entry) is np.ndarray:
        if not operation._builtin:
            entry = read_only(entry)  # It may be an array that the user keeps.
        elif entry.shape == edge.shape and entry.dtype is edge.dtype:
            return entry
    elif entry is None or isinstance(entry, Deferred):
        return entry
    return fitted(entry, edge, operation, position)


def fitted(grad: Value, edge: Node, operation: Any, position: int) -> Value:
    if isinstance(grad, Tensor):
        if grad._slot is None and not current_mode().recording:
            grad = read_only(grad._data)
    elif type(grad) is not np.ndarray:
        grad = read_only(grad)  # It may wrap an array that the user keeps.
    if grad.shape != edge.shape:
        grad = _unbroadcast(grad, edge, operation, position)
    if grad.dtype != edge.dtype:
        if grad.dtype.kind not in "biufc":
            raise TypeError(f"{name_of(operation)}.backward gave input {position} no array.")
        if grad.dtype.kind == "c" and edge.dtype.kind != "c":
            grad = grad.real
        grad = grad.astype(edge.dtype)
    return grad


def _unbroadcast(grad: Value, edge: Node, operation: Any, position: int) -> Value:
    extra = grad.ndim - len(edge.shape)
    kept = grad.shape[extra:]
    if extra < 0 or any(n not in (1, m) for n, m in zip(edge.shape, kept, strict=True)):
        raise ValueError(
            f"{name_of(operation)}.backward returned a gradient of shape {grad.shape} for input "
            f"{position}, which has shape {edge.shape}."
        )
    stretched = [extra + axis for axis, n in enumerate(edge.shape) if n != kept[axis]]
    grad = summed(grad, (*range(extra), *stretched))
    return grad.reshape(edge.shape) if stretched or not edge.shape else grad


def _gradient_tuple(operation: Operation, by_index: dict[int, Value]) -> tuple[Value | None, ...]:
    def unused(shape: Shape, dtype: DType) -> Array | None:
        return None if operation._builtin or dtype.kind not in "fc" else np.zeros(shape, dtype)

    outputs = enumerate(operation._outputs)
    return tuple(by_index[k] if k in by_index else unused(*output) for k, output in outputs)


def _for_user_rule(
    node: Node, operation: Operation, grad: Any, saved: Sequence[Any], mode: Mode
) -> tuple[object, Sequence[Any]]:
    """The gradient and the saved values, in forms that a user's rule cannot misuse."""

    def shared(value: Value | None) -> object:
        if value is None:
            return None
        if isinstance(value, Tensor):
            value = alias(value)
        else:
            value = wrap(read_only(value), None) if mode.recording else read_only(value)
        if not mode.recording or operation._side_channels is None:
            return value
        # Whatever the rule makes of this gradient then depends on the inputs in an unknown way.
        return value * _untraceable(
            np.ones((), value.dtype), node, operation, operation._side_channels
        )

    if mode.recording:
        pairs = zip(saved, operation._origins, strict=True)
        saved = [
            value if k is not None else _untraceable(value, node, operation) for value, k in pairs
        ]
    return tuple(map(shared, grad)) if operation._outputs else shared(grad), saved


def not_twice_differentiable(name: str) -> GraphError:
    return GraphError(
        f"Cannot differentiate {name} twice: its rule uses a value from `forward` that is not a "
        "saved input or output, such as an intermediate, or something kept on `self` or in a "
        "closure. Pass inputs and outputs to `self.save`, and compute the rest in `backward`."
    )


class _UnknownDependence(Builtin):
    """The operation of a value that depends on the inputs in an unknown way. Its rule raises."""

    def __init__(self, owner: str, inputs: int, channels: SideChannels | None) -> None:
        self.owner, self.inputs, self.channels = owner, inputs, channels

    def backward(self, grad: Value) -> Gradients:
        def entry(position: int) -> None:
            if self.channels is None or position in self.channels.sources:
                raise not_twice_differentiable(self.owner)

        return [partial(entry, position) for position in range(self.inputs)]


def _untraceable(
    value: Any, node: Node, operation: Operation, channels: SideChannels | None = None
) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "fc":
        return value
    unknown = _UnknownDependence(name_of(operation), len(node.edges), channels)
    return wrap(np.asarray(value), Node(unknown, node.edges, value.shape, value.dtype, node.level))
