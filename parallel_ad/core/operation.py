"""The Operation that users subclass, and how applying one grows the graph."""

import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, ClassVar, TypeAlias, overload

import numpy as np

from parallel_ad.arrays import Array, DType, Shape, unmasked
from parallel_ad.core.deferred import Deferred
from parallel_ad.core.mode import Mode, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.outputs import output_node
from parallel_ad.core.saved import COPY_LIMIT_BYTES, borrowed_from, guarded, keep_saved
from parallel_ad.core.side_channels import SideChannels
from parallel_ad.core.tensor import Tensor, Value, escaped_trace, resolved, settled, wrap
from parallel_ad.native import extension
from parallel_ad.runtime import blas

PYTHON_SCALARS = frozenset({bool, int, float, complex})
#: What a rule gives for one input: its gradient, None, or a function that computes it on demand.
InputGradient: TypeAlias = Value | Deferred | Callable[[], Value | Deferred | None] | None
#: What `backward` returns: an entry for each input, or with one input just that entry.
Gradients: TypeAlias = InputGradient | Sequence[InputGradient]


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
    #: Saved arrays that the user could overwrite, each with its checksum.
    _fingerprints: Sequence[tuple[Array, bytes]] = ()
    #: The ids of saved arrays that its rule seldom reads. It checks those itself when it does.
    _unread: Container[int] = ()
    _outputs: Sequence[tuple[Shape, DType]] = ()
    _varied: tuple[bool, ...] = ()  # With several outputs: which inputs need a gradient.
    _settings: dict[str, Any]  # What it was made with, for a Watcher, `again` or another run.
    _side_channels: SideChannels | None = None  # If a user's `forward` left anything in one.
    _origin_line = ""  # This and the next are set by `detect_anomaly`.
    _constant_inputs: Container[int] = ()
    #: Under `jit`: what recorded it, and the Cells of what it saves (core/pending.py).
    _entry: Any = None
    _cells: Sequence[Any] = ()

    def save(self, *values: object) -> None:
        """Keep values for `backward`, which receives them after the gradient."""
        self._saved = tuple(map(settled, values))  # Only a real ndarray is guarded from writes.

    @overload
    @classmethod
    def apply(cls, first: Tensor, /, *inputs: object, **settings: object) -> Tensor: ...
    @overload
    @classmethod
    def apply(cls, first: object, x: Tensor, /, *inputs: object, **settings: object) -> Tensor: ...
    @overload
    @classmethod
    def apply(cls, /, *inputs: object, **settings: object) -> Value: ...
    @classmethod
    def apply(cls, /, *inputs: Any, **settings: Any) -> Any:
        """Run a fresh node, made with `settings`. Plain arrays in give plain arrays out."""
        if (mode := current_mode()).partition is not None:
            return mode.partition.apply(cls, inputs, settings)
        operation = cls(**settings)
        if mode.pinned or mode.stand_ins:
            inputs = tuple([resolved(x) if isinstance(x, Tensor) else x for x in inputs])
        if mode.tracer is not None:
            return mode.tracer.apply(operation, inputs, settings)
        if mode.watcher is not None:
            operation._settings = settings
            return mode.watcher.forward(operation, inputs, partial(run, operation, inputs, mode))
        result = run_in_c(operation, inputs, mode.recording)
        if result is not NotImplemented:
            return result
        operation._settings = settings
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
    #: Whether its kernels share their work among the workers, and so shorten as those grow.
    _runs_in_tiles = False
    _takes_scalars = False

    def save(self, *values: object) -> None:
        self._saved = values

    def again(self, *inputs: object, **changes: object) -> Value:
        """In a `batch` method (ops/batching.py): apply this operation, with some other settings."""
        return self.apply(*inputs, **{**self._settings, **changes})


def name_of(operation: Operation) -> str:
    return str(getattr(operation, "_name", type(operation).__name__))


def as_operand(value: Any, operation: Operation) -> Any:
    """What `forward` gets for an input that is not a Tensor."""
    # Python scalars stay as they are where they can, so that float32 stays float32.
    if value is None or (type(value) in PYTHON_SCALARS and operation._takes_scalars):
        return value
    array = np.asarray(unmasked(value, name_of(operation)) if hasattr(value, "mask") else value)
    if array.dtype.kind not in "biufc" and operation._builtin:
        advice = " A sparse matrix works with `@`, and in pad.sparse." * hasattr(value, "tocsr")
        advice += " Select numeric columns, and use `.astype(float)`." * hasattr(value, "iloc")
        raise TypeError(f"{name_of(operation)} needs numbers, not {type(value).__name__}.{advice}")
    return array


def run(operation: Operation, inputs: Sequence[object], mode: Mode) -> Any:
    """Call `forward`, and make a node for the result if any input needs a gradient.

    native/python/eager.c does the same, faster, in the common case.
    """
    arrays: list[Any] = []
    edges: list[Node | None] = []
    level, any_tensor = -1, False
    for value in inputs:
        node = None
        if isinstance(value, Tensor):
            if value._slot is not None and mode.tracer is None:
                raise escaped_trace()
            any_tensor, node, value = True, value._node, value._data
            if node is not None and node.level > level:
                level = node.level
        elif type(value) is not np.ndarray:
            value = as_operand(value, operation)
        arrays.append(value)
        edges.append(node)
    recording = level >= 0 and mode.recording
    # Saved arrays are matched to inputs by identity, so no two inputs may be one object.
    if recording and (count := len(arrays)) > 1 and (count > 2 or arrays[0] is arrays[1]):
        arrays = _distinct(arrays)
    # Only what depends on a transform's argument can be differentiated twice.
    channels = None
    if level > 0 and recording and not operation._builtin:
        channels = SideChannels(operation, arrays, [edge is not None for edge in edges])

    try:
        if operation._uses_blas and any(np.size(array) > blas.TINY for array in arrays):
            result = blas.single_threaded(partial(operation.forward, *arrays))
        else:
            result = operation.forward(*arrays)
    except Exception as error:
        _explain(error, operation, arrays)
        raise

    if channels is not None and channels.found_after(operation):
        operation._side_channels = channels
    return _finish(operation, arrays, edges, result, level if recording else -1, any_tensor)


def _finish(
    operation: Operation,
    arrays: Sequence[Any],
    edges: Sequence[Node | None],
    result: Any,
    level: int,
    any_tensor: bool,
) -> Value | tuple[Value, ...]:
    """Wrap what `forward` returned. A negative `level` means that there is no node to make."""
    several = isinstance(result, tuple)
    if not any_tensor:
        plain: Array | tuple[Array, ...] = tuple(result) if several else result
        return plain
    results = result if several else (result,)
    outputs = [_as_output(value, operation) for value in results]
    if level < 0 or not (several or outputs[0].dtype.kind in "fc"):
        return tuple(wrap(data, None) for data in outputs) if several else wrap(outputs[0], None)
    keep_saved(operation, arrays, edges, results)
    cost = math.inf if operation.cost is None else operation.cost * sum(x.size for x in outputs)
    # A user's Operation may return a buffer that it keeps.
    lent = (borrowed_from(data, arrays, edges) if operation._builtin else True for data in outputs)
    borrowed = any(each is not False for each in lent) if several else next(lent)
    if not several:
        (data,) = outputs
        return wrap(data, Node(operation, edges, data.shape, data.dtype, level, cost, borrowed))
    operation._outputs = [(data.shape, data.dtype) for data in outputs]
    operation._varied = tuple([edge is not None and not edge.frozen for edge in edges])
    hub = Node(operation, edges, (), np.dtype(object), level, cost, borrowed)
    return tuple(wrap(data, output_node(hub, k, data)) for k, data in enumerate(outputs))


def _distinct(arrays: list[Any]) -> list[Any]:
    seen: set[int] = set()
    for position, array in enumerate(arrays):
        if id(array) in seen and type(array) is np.ndarray:
            arrays[position] = array.view()
        seen.add(id(array))
    return arrays


def _as_output(result: Any, operation: Operation) -> Array:
    if not isinstance(result, (np.generic, np.ndarray, int, float, complex)):
        raise TypeError(
            f"{name_of(operation)}.forward must return an ndarray or a tuple of them, not "
            f"{type(result).__name__}. Pass Tensors and Parameters to `apply` as inputs."
        )
    return np.asarray(result)


def _explain(error: BaseException, operation: Operation, arrays: Sequence[Any]) -> None:
    if not isinstance(error, Exception):
        return
    shapes = ", ".join(str(np.shape(array)) for array in arrays[:8] if array is not None)
    where = f"{name_of(operation)} on inputs of shape {shapes}"
    if operation._builtin and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{where}: {error.args[0]}",)
    else:
        error.add_note(f"Raised by {where}.")


extension.use_graph(Tensor, Node, _finish, _explain, guarded, COPY_LIMIT_BYTES)
run_in_c = extension.run
