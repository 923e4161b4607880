"""vmap: records a function on one member of a batch, and replays its Graph on all of them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from parallel_ad import trees
from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Tensor, Value, alias, constant, outline, settled
from parallel_ad.engine.anomaly import is_detecting
from parallel_ad.errors import TraceError
from parallel_ad.ir.bodies import is_array, record
from parallel_ad.ir.graph import Var, chosen, is_numeric
from parallel_ad.kernels.memory import recycling
from parallel_ad.ops.numpy_types import moveaxis
from parallel_ad.stand_ins.instances import is_instance
from parallel_ad.stand_ins.pieces import Sharded, first_part
from parallel_ad.stand_ins.work_arrays import WorkArray
from parallel_ad.transforms.batching import as_batch, is_batched
from parallel_ad.transforms.chunks import chunks_for_memory, chunks_for_workers, replay_in_chunks
from parallel_ad.transforms.containers import ArrayTree, own, traced
from parallel_ad.transforms.fallback import check_draws, traced_or_looped
from parallel_ad.transforms.reverse import whole_if_compiled
from parallel_ad.transforms.signatures import Function, P, Transformed, wraps
from parallel_ad.trees import Tree


def vmap(
    function: Callable[P, Tree], in_axes: Tree = 0, out_axes: Tree = 0
) -> Transformed[P, Tree]:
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

    @wraps(function)
    def batched(*args: Tree, **kwargs: Tree) -> Tree:
        leaves, whole = trees.flatten((args, kwargs))
        axes = trees.broadcast_prefix(in_axes, args, "vmap: in_axes")
        axes += [0] * (len(leaves) - len(axes))
        mapped = [axis is not None and x is not None for x, axis in zip(leaves, axes, strict=True)]
        paths = trees.paths(whole)
        names = [("args" if path.startswith("[0]") else "kwargs") + path[3:] for path in paths]
        inputs = list(map(_batch, *(chosen(items, mapped) for items in (leaves, axes, names))))
        _check_sizes(inputs, chosen(names, mapped))
        structure, mapped = trees.pruned(whole, mapped)
        parts = trees.flatten_like(structure, (args, kwargs), "vmap: the arguments")
        shared = [part for part, flag in zip(parts, mapped, strict=True) if not flag]

        def call(members: Iterable[Value], others: Iterable[Tree]) -> Tree:
            sources = iter(others), iter(members)
            positional, named = trees.unflatten(structure, [next(sources[m]) for m in mapped])
            return function(*positional, **named)

        def of_member(*members: Value) -> Tree:
            if current_mode().tracer is None:
                return call(members, shared)
            return _with_stand_ins(shared, partial(call, members))

        objects = [x for x in trees.flatten(shared)[0] if not is_numeric(x)]
        roots = [function, *objects, *trees.objects_in(whole), *filter(is_instance, shared)]
        return map_over(of_member, inputs, "vmap", roots, out_axes)

    return whole_if_compiled(batched, vmap, function, in_axes, out_axes)


class BatchedInput(NamedTuple):
    array: Value
    axis: int = 0

    @property
    def size(self) -> int:
        return int(np.shape(self.array)[self.axis])

    def axis_first(self) -> Value:
        x = traced(self.array) if current_mode().tracer else settled(self.array)
        return moveaxis(x, self.axis, 0) if self.axis else x


def _with_stand_ins(shared: list[Tree], call: Callable[[list[Tree]], Tree]) -> Tree:
    """`call` with each shared array as a Tensor, so that a batched index can select from it.

    It must not change one, or its container: in a loop, later members and the caller would see it.
    """
    originals, structure = trees.flatten(shared)
    before: list[Tree] = [
        traced(x) if type(x) in (np.ndarray, WorkArray) and is_numeric(x) else x for x in originals
    ]
    slots = [(x, x._slot) for x, old in zip(before, originals, strict=True) if x is not old]
    given = trees.unflatten(structure, before)
    # A dataclass without arrays, such as a set of options, keeps its identity.
    given = [
        old if is_instance(old) and np.ndarray not in map(type, trees.flatten(old)[0]) else new
        for old, new in zip(shared, given, strict=True)
    ]
    result = call(given)
    after, structure_after = trees.flatten(given)
    is_same = structure_after == structure and all(map(operator.is_, before, after))
    if not is_same or any(x._slot is not slot for x, slot in slots):
        raise TraceError("vmap cannot trace a function that changes an argument that is shared.")
    return result


def _as_axis(axis: object) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"vmap: an axis must be an integer or None, not {axis!r}.")
    return operator.index(axis)


def _batch(leaf: Tree, axis: object, name: str) -> BatchedInput:
    (x,) = ArrayTree(leaf, f"vmap: {name}").arrays
    if not -np.ndim(x) <= (axis := _as_axis(axis)) < np.ndim(x):
        raise ValueError(
            f"vmap: {name} has shape {np.shape(x)}, and so no axis {axis} to batch along. Give "
            "None in in_axes for an argument that all members share."
        )
    return BatchedInput(x, axis)


def _check_sizes(inputs: Sequence[BatchedInput], names: Sequence[str]) -> None:
    sizes = {x.size: name for x, name in zip(inputs[::-1], names[::-1], strict=True)}
    if not sizes:
        raise ValueError("vmap needs at least one array whose entry in in_axes is not None.")
    if len(sizes) > 1:
        found = ", ".join(f"{name} has {size}" for size, name in reversed(sizes.items()))
        raise ValueError(f"vmap needs one batch size, but {found}.")


class _BatchResults(NamedTuple):
    #: One member's result, and a Var for each of its arrays.
    example: Tree
    variables: Sequence[Var]
    #: Those arrays for the whole batch, but without its axis where they are the same for all.
    arrays: Sequence[Value]
    #: What they may share memory with.
    sources: Sequence[Value]


def map_over(
    function: Function,
    inputs: Sequence[BatchedInput],
    caller: str,
    roots: Sequence[object] | None = None,
    out_axes: Tree = 0,
    in_chunks: bool = False,
) -> Tree:
    """`function` for each member of the inputs. `roots` are as for `traced_or_looped`."""
    size = inputs[0].size

    def trace() -> Callable[[], _BatchResults]:
        return _record(function, [x.axis_first() for x in inputs], caller, in_chunks)

    def loop() -> _BatchResults:
        return _in_turn(function, [x.axis_first() for x in inputs], caller, out_axes)

    # A batch also runs the branches that a member does not take, whose NaNs must not be reported.
    results = loop() if size and is_detecting() else traced_or_looped(caller, roots, trace, loop)
    return _placed(results, size, caller, out_axes)


def _record(
    function: Function, inputs: Sequence[Value], caller: str, in_chunks: bool
) -> Callable[[], _BatchResults]:
    size = len(inputs[0])
    members = [outline(x)[0, ...] if size else Var(x.shape[1:], x.dtype) for x in inputs]
    varied = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    graph, shared, draws, result = record(function, members, caller, varied)
    check_draws(graph, draws, caller)

    def replay() -> _BatchResults:
        given = [*inputs, *draws.taken(size)]
        count = chunks_for_memory(graph, len(shared), size) if in_chunks else 1
        mode = current_mode()
        if mode.tracer is not None and mode.tracer.compiling and mode.partition is None:
            count = max(count, chunks_for_workers(graph, len(shared), size))
        with recycling():
            outputs = replay_in_chunks(graph, shared, given, count)
        return _BatchResults(result, graph.outputs, outputs, [*shared, *given])

    return replay


def _in_turn(
    function: Function, inputs: Sequence[Value], caller: str, out_axes: Tree
) -> _BatchResults:
    if not (size := len(inputs[0])):
        raise ValueError(
            f"{caller} has no member to call the function on, and cannot trace it to learn the "
            "shapes of its results: it raises, reads values or has a side effect."
        )
    if is_detecting():  # Anomaly detection sees only the operations on Tensors.
        inputs = [x if isinstance(x, Tensor) else constant(x) for x in inputs]
    rows, structure = list[list[Tree]](), None
    for index in range(size):
        result = function(*[own(x[index]) for x in inputs])
        if not rows:
            structure = trees.flatten(result)[1]
        what = f"{caller}: the result of member {index}"
        leaves = trees.flatten_like(structure, result, what, exactly=True)
        # Copies, since the next member may assign to what this one returned.
        rows.append([y.copy() if isinstance(y, np.ndarray) else alias(y) for y in leaves])
    example = trees.unflatten(structure, rows[0])
    axes = trees.broadcast_prefix(out_axes, example, f"{caller}: out_axes")
    variables, arrays = [], []
    for ys, axis, path in zip(zip(*rows, strict=True), axes, trees.paths(structure), strict=True):
        layouts = [np.shape(y) if is_array(y) else type(y).__name__ for y in ys]
        if other := [x for x in layouts if x != layouts[0]]:
            raise ValueError(
                f"{caller}: the result{path} is {layouts[0]} for one member and {other[0]} for "
                "another, so they cannot be stacked. Instead of a boolean index, use np.where."
            )
        if is_array(ys[0]):
            variables.append(Var(np.shape(ys[0]), np.result_type(ys[0])))
            equal = (np.array_equal(y, ys[0], equal_nan=True) for y in ys[1:])
            is_shared = axis is None and (current_mode().tracer is not None or all(equal))
            arrays.append(ys[0] if is_shared else np.stack(ys))
    return _BatchResults(example, variables, arrays, ())


def _placed(results: _BatchResults, size: int, caller: str, out_axes: Tree) -> Tree:
    """The result, with the batch's axis where `out_axes` wants it."""
    leaves, structure = trees.flatten(results.example)
    axes = trees.broadcast_prefix(out_axes, results.example, f"{caller}: out_axes")
    remaining = zip(results.arrays, results.variables, strict=True)
    in_use = {_memory_of(outline(first_part(x))) for x in results.sources}

    def placed(leaf: Tree, axis: int | None, path: str) -> Tree:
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
            y = moveaxis(y, 0, axis) if axis else y
        return _finished(y, in_use)

    return trees.unflatten(structure, map(placed, leaves, axes, trees.paths(structure)))


def _memory_of(x: object) -> int:
    return id(x if (base := getattr(x, "base", None)) is None else base)


def _finished(y: Value, in_use: set[int]) -> Value:
    """Copy an ndarray that shares memory with an argument or another result, as a loop would."""
    if isinstance(y, Tensor):
        if type(y) is Sharded or y._slot or y._node or current_mode().in_transform:
            return alias(y)
        y = y._data
    if isinstance(y, np.ndarray) and (_memory_of(y) in in_use or not y.flags.writeable):
        return y.copy()
    in_use.add(_memory_of(y))
    return y
