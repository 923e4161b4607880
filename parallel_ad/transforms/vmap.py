"""vmap: records a function on one member of a batch, and replays its Graph on all of them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.engine.anomaly import is_detecting
from parallel_ad.graph import trees
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.pieces import Sharded, first_part
from parallel_ad.graph.tensor import Tensor, alias, constant, outline
from parallel_ad.ir.bodies import is_array, record
from parallel_ad.ir.graph import Var, chosen
from parallel_ad.kernels.memory import recycling
from parallel_ad.transforms.batching import as_batch, is_batched
from parallel_ad.transforms.chunks import chunks_for_memory, chunks_for_workers, replay_in_chunks
from parallel_ad.transforms.containers import Nest, traced
from parallel_ad.transforms.reverse import Function


def vmap(function: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """Make a function that does `function` for each member of a batch, in one pass over them all.

    `in_axes` is the batch's axis in each positional argument, or None for one that all members
    share: one value for all, or containers like the arguments', which may stop at any depth.
    Keyword arguments are batched along axis 0. `out_axes` says likewise where the axis goes.
    """
    if not callable(function):
        raise TypeError(f"vmap needs a function, not {type(function).__name__}.")
    if isinstance(in_axes, dict):
        raise TypeError(
            "vmap: in_axes needs an entry for each argument. For one, write `({...},)`."
        )

    @functools.wraps(function, updated=())
    def batched(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = trees.flatten((args, kwargs))
        axes = trees.broadcast_prefix(in_axes, args, "vmap: in_axes")
        axes += [0] * (len(leaves) - len(axes))
        mapped = [axis is not None and x is not None for x, axis in zip(leaves, axes, strict=True)]
        names = [
            ("args" if path.startswith("[0]") else "kwargs") + path[3:]
            for path in trees.paths(structure)
        ]
        inputs = list(map(_axis_first, *(chosen(items, mapped) for items in (leaves, axes, names))))
        _check_sizes(inputs, chosen(names, mapped))

        def of_member(*members: Value) -> Any:
            remaining = iter(members)
            given = [
                next(remaining) if m else _shared(x) for x, m in zip(leaves, mapped, strict=True)
            ]
            positional, named = trees.unflatten(structure, given)
            return function(*positional, **named)

        return map_over(of_member, inputs, "vmap", out_axes)

    return batched


def _shared(leaf: Any) -> Any:
    """An array becomes a Tensor, so that a batched index can select from it."""
    return (
        traced(leaf)
        if isinstance(leaf, np.ndarray | Tensor) and leaf.dtype.kind in "biufc"
        else leaf
    )


def _as_axis(axis: Any) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"vmap: an axis must be an integer or None, not {axis!r}.")
    return operator.index(axis)


def _axis_first(leaf: Any, axis: Any, name: str) -> Value:
    (x,) = Nest(leaf, f"vmap: {name}").arrays
    if not -np.ndim(x) <= (axis := _as_axis(axis)) < np.ndim(x):
        raise ValueError(
            f"vmap: {name} has shape {np.shape(x)}, and so no axis {axis} to batch along. Give "
            "None in in_axes for an argument that all members share."
        )
    return np.moveaxis(traced(x), axis, 0) if axis else traced(x)


def _check_sizes(inputs: Sequence[Value], names: Sequence[str]) -> None:
    sizes = {len(x): name for x, name in zip(inputs[::-1], names[::-1], strict=True)}
    if not sizes:
        raise ValueError("vmap needs at least one array whose entry in in_axes is not None.")
    if len(sizes) > 1:
        found = ", ".join(f"{name} has {size}" for size, name in reversed(sizes.items()))
        raise ValueError(f"vmap needs one batch size, but {found}.")


def map_over(
    function: Callable[..., Any],
    inputs: Sequence[Value],
    caller: str,
    out_axes: Any = 0,
    in_chunks: bool = False,
) -> Any:
    """`function` for each member of the inputs, whose batch axes come first."""
    size = len(inputs[0])
    if size and is_detecting():
        result, variables, outputs = _in_turn(function, inputs, caller, out_axes)
        shared: list[Value] = []
    else:
        members = [outline(x)[0, ...] if size else Var(x.shape[1:], x.dtype) for x in inputs]
        varied = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        graph, shared, draws, result = record(function, members, caller, varied)
        inputs, variables = [*inputs, *draws.taken(size)], graph.outputs
        count = chunks_for_memory(graph, len(shared), size) if in_chunks else 1
        mode = current_mode()
        if mode.tracer is not None and mode.tracer.compiling and mode.partition is None:
            count = max(count, chunks_for_workers(graph, len(shared), size))
        with recycling():
            outputs = replay_in_chunks(graph, shared, inputs, count)
    leaves, structure = trees.flatten(result)
    axes = trees.broadcast_prefix(out_axes, result, f"{caller}: out_axes")
    remaining = zip(outputs, variables, strict=True)
    in_use = {_memory_of(outline(first_part(x))) for x in (*shared, *inputs)}

    def placed(leaf: Any, axis: int | None, path: str) -> Any:
        if leaf is None or (axis is None and not is_array(leaf)):
            return leaf
        if not is_array(leaf):
            raise TypeError(f"{caller}: the result{path} is no array but {type(leaf).__name__}.")
        y, var = next(remaining)
        if axis is None and is_batched(y, var):
            raise ValueError(f"{caller}: out_axes is None for the result{path}, which is batched.")
        if axis is not None:
            if not -var.ndim - 1 <= (axis := _as_axis(axis)) <= var.ndim:
                raise ValueError(
                    f"{caller}: out_axes is {axis} for the result{path}, which has shape "
                    f"{var.shape} for each member."
                )
            y = as_batch(traced(y), var, size)
            y = np.moveaxis(y, 0, axis) if axis else y
        return _finished(y, in_use)

    return trees.unflatten(structure, map(placed, leaves, axes, trees.paths(structure)))


def _in_turn(
    function: Callable[..., Any], inputs: Sequence[Value], caller: str, out_axes: Any
) -> tuple[Any, Sequence[Var], list[Value]]:
    """The first member's result, its arrays' Vars, and those arrays for the whole batch.

    A batch also runs the branches that a member does not take, whose NaNs are no anomaly.
    """
    tensors = [x if isinstance(x, Tensor) else constant(x) for x in inputs]
    results = [function(*[alias(x[k]) for x in tensors]) for k in range(len(inputs[0]))]
    axes = trees.broadcast_prefix(out_axes, results[0], f"{caller}: out_axes")
    leaves = zip(*[trees.flatten(result)[0] for result in results], strict=True)
    columns = [(ys, axis) for ys, axis in zip(leaves, axes, strict=True) if is_array(ys[0])]
    variables = [Var(np.shape(ys[0]), np.result_type(ys[0])) for ys, _ in columns]
    return results[0], variables, [ys[0] if axis is None else np.stack(ys) for ys, axis in columns]


def _memory_of(x: Value) -> int:
    return id(x if getattr(x, "base", None) is None else x.base)


def _finished(y: Value, in_use: set[int]) -> Value:
    """An array shares no memory with the arguments or the other results, as after a loop."""
    if isinstance(y, Tensor):
        if type(y) is Sharded or y._slot or y._node or current_mode().in_transform:
            return alias(y)
        y = y._data
    if isinstance(y, np.ndarray) and (_memory_of(y) in in_use or not y.flags.writeable):
        return y.copy()
    in_use.add(_memory_of(y))
    return y
