"""The Operation that users subclass, and how applying one grows the graph."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray

from parallel_ad.arrays import Array, Value
from parallel_ad.errors import TraceError
from parallel_ad.graph.mode import Mode, current_mode
from parallel_ad.graph.node import Node
from parallel_ad.graph.outputs import output_node
from parallel_ad.graph.saved import keep_saved
from parallel_ad.graph.tensor import Tensor, resolved, wrap
from parallel_ad.threads import blas

PYTHON_SCALARS = frozenset({bool, int, float, complex})
# BLAS does not start threads for arrays this small, and limiting it costs more than the work.
_TINY_FOR_BLAS = 1024
_PLAIN = PYTHON_SCALARS | {ndarray}
_FIRST_OUTPUT = (~0,)
_new = object.__new__


class Operation:
    """A differentiable function: subclass it, and call `MyOperation.apply(*inputs, **settings)`.

    `forward(self, *arrays)` returns an ndarray or a tuple of them, and may call `self.save`.
    `backward(self, grad, *saved)` returns one entry for each input: an array, None, or a function
    without arguments that is called only if that input needs a gradient.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    #: Nanoseconds of backward work for each element of the output. None: worth a thread.
    cost: float | None = None

    _builtin: ClassVar[bool] = False
    _uses_blas: ClassVar[bool] = True
    _takes_scalars: ClassVar[bool] = True
    _saved: Sequence[Any] = ()
    _origins: Sequence[int | None] = ()
    _fingerprints: Sequence[tuple[Array, bytes]] = ()
    _outputs: Sequence[Any] = ()
    _origin_line = ""

    def save(self, *values: Any) -> None:
        """Keep values for `backward`, which receives them after the gradient."""
        self._saved = values

    @classmethod
    def apply(cls, *inputs: Value, **settings: Any) -> Value:
        """Run a fresh node, made with `settings`. Plain arrays in give plain arrays out."""
        operation, mode = cls(**settings), current_mode()
        if mode.tracer is not None:
            return mode.tracer.apply(operation, inputs, settings)
        if mode.pinned:
            inputs = tuple(resolved(x) if isinstance(x, Tensor) else x for x in inputs)
        if mode.watcher is not None:
            return mode.watcher.forward(operation, inputs, partial(run, operation, inputs, mode))
        return run(operation, inputs, mode)


class Builtin(Operation):
    """An operation of the library, which promises more than a user's and so runs faster.

    It changes none of its arguments. It saves only inputs, outputs and values that depend on
    shapes alone, and its rule never branches on array values, so `jit` can trace the rule. With
    several outputs, the gradient of an unused one is None.
    """

    cost: float = 1.0
    _builtin = True
    _uses_blas = False
    _takes_scalars = False


def name_of(operation: Operation) -> str:
    return str(getattr(operation, "_name", type(operation).__name__))


def as_operand(value: Any, operation: Operation) -> Any:
    """What `forward` gets for an input that is not a Tensor."""
    # Python scalars stay as they are where they can, so that float32 stays float32.
    if value is None or (type(value) in PYTHON_SCALARS and operation._takes_scalars):
        return value
    if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name_of(operation)} would ignore a masked array's mask; use np.where.")
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" and operation._builtin:
        raise TypeError(f"{name_of(operation)} needs numbers, not {type(value).__name__}.")
    return array


def run(operation: Operation, inputs: Sequence[Value], mode: Mode) -> Value:
    """Call `forward`, and make a node for the result if any input needs a gradient."""
    arrays: list[Any] = []
    edges: list[Node | None] = []
    level, any_tensor = -1, False
    for value in inputs:
        node = None
        if type(value) is Tensor or (type(value) not in _PLAIN and isinstance(value, Tensor)):
            if value._slot is not None and mode.tracer is None:
                raise escaped_trace()
            any_tensor, node, value = True, value._node, value._data
            if node is not None and node.level > level:
                level = node.level
        elif type(value) is not ndarray:
            value = as_operand(value, operation)
        arrays.append(value)
        edges.append(node)
    recording = level >= 0 and mode.recording
    # Saved arrays are matched to inputs by identity, so no two inputs may be one object.
    if recording and (count := len(arrays)) > 1 and (count > 2 or arrays[0] is arrays[1]):
        arrays = _distinct(arrays)

    try:
        if operation._uses_blas and any(np.size(array) > _TINY_FOR_BLAS for array in arrays):
            result = blas.single_threaded(partial(operation.forward, *arrays))
        else:
            result = operation.forward(*arrays)
    except Exception as error:
        _explain(error, operation, arrays)
        raise

    if type(result) is not ndarray and isinstance(result, tuple):
        return _several_outputs(operation, arrays, edges, result, level, mode, any_tensor)
    if not any_tensor:
        return result
    data = result if type(result) is ndarray else _as_output(result, operation)
    if not recording or (dtype := data.dtype).kind not in "fc":
        return wrap(data, None)
    if saved := operation._saved:
        if saved[0] is result and len(saved) == 1:
            operation._origins = _FIRST_OUTPUT
        else:
            keep_saved(operation, arrays, edges, (result,))
    # Every operation comes through here, and calling the two constructors would add a fifth.
    node, tensor, cost = _new(Node), _new(Tensor), operation.cost
    node.operation, node.edges, node.level = operation, edges, level
    node.shape, node.dtype = data.shape, dtype
    node.cost = math.inf if cost is None else cost * data.size
    tensor._data, tensor._node, tensor._slot = data, node, None
    return tensor


def _several_outputs(
    operation: Operation,
    arrays: list[Any],
    edges: list[Node | None],
    results: tuple[Any, ...],
    level: int,
    mode: Mode,
    any_tensor: bool,
) -> tuple[Value, ...]:
    if not any_tensor:
        return tuple(results)
    outputs = [_as_output(result, operation) for result in results]
    if level < 0 or not mode.recording:
        return tuple(wrap(data, None) for data in outputs)
    keep_saved(operation, arrays, edges, results)
    operation._outputs = [(data.shape, data.dtype) for data in outputs]
    size = sum(data.size for data in outputs)
    cost = math.inf if operation.cost is None else operation.cost * size
    hub = Node(operation, edges, (), np.dtype(object), level, cost)
    return tuple(wrap(data, output_node(hub, k, data)) for k, data in enumerate(outputs))


def _distinct(arrays: list[Any]) -> list[Any]:
    seen: set[int] = set()
    for position, array in enumerate(arrays):
        if id(array) in seen and type(array) is np.ndarray:
            arrays[position] = array.view()
        seen.add(id(array))
    return arrays


def _as_output(result: Any, operation: Operation) -> Array:
    if not isinstance(result, (np.generic, ndarray, int, float, complex)):
        raise TypeError(
            f"{name_of(operation)}.forward must return an ndarray or a tuple of them, not "
            f"{type(result).__name__}. Pass Tensors and Parameters to `apply` as inputs."
        )
    return np.asarray(result)


def _explain(error: Exception, operation: Operation, arrays: list[Any]) -> None:
    shapes = ", ".join(str(np.shape(array)) for array in arrays[:8] if array is not None)
    where = f"{name_of(operation)} on inputs of shape {shapes}"
    if operation._builtin and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{where}: {error.args[0]}",)
    else:
        error.add_note(f"Raised by {where}.")


def escaped_trace() -> TraceError:
    return TraceError(
        "This Tensor was made while jit traced a function, and is used outside that trace or on "
        "another thread. Return it from the function instead of storing it."
    )
