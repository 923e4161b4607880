"""One batch in a fixed number of shards over the pool, with the same bits at any worker count."""

import itertools
import operator
from collections.abc import Callable, Iterable
from contextvars import copy_context
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from parallel_ad import trees
from parallel_ad.compiler.jit import Compiled
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Leaf
from parallel_ad.core.tensor import Operand, Tensor, Value
from parallel_ad.engine.backward import deliver, leaf_gradients
from parallel_ad.engine.visitor import Tap
from parallel_ad.kernels.memory import recycling
from parallel_ad.runtime.engine import current_scheduler
from parallel_ad.sharding import loops  # noqa: F401  It registers its rules.
from parallel_ad.sharding.partition import Partition
from parallel_ad.sharding.shards import AddOthers, Shards
from parallel_ad.stand_ins.arrays import as_plain
from parallel_ad.stand_ins.instances import is_instance
from parallel_ad.stand_ins.pieces import Cut, whole
from parallel_ad.state.effects import snapshot
from parallel_ad.transforms.signatures import Function, P, Transformed, wraps
from parallel_ad.trees import Tree

T = TypeVar("T")
#: A NumPy scalar, which is a traced value inside `jit`.
Loss: TypeAlias = np.floating[Any]


def data_parallel(
    loss: Callable[P, Operand],
    parameters: Iterable[Tensor],
    shards: int = 4,
    reduction: Literal["mean", "sum"] = "mean",
    *,
    in_axes: Tree = 0,
) -> Transformed[P, Loss]:
    """Make a function that does `loss(*batch).backward()` in shards, and returns the loss.

    `loss` is called once, with the whole batch, and sees the values that `parameters` had at one
    instant. Each operation that keeps samples separate runs in `shards` pieces. `in_axes` is the
    axis of the samples in the positional arguments, or a tuple with one for each, where None marks
    an argument that has none. The result is the same for either `reduction`.
    """
    sharding = Sharding(loss, parameters, shards, reduction, in_axes)

    @wraps(loss)
    def sharded(*arguments: Tree, **settings: Tree) -> Loss:
        def work() -> Loss:
            batch = batch_in(arguments, in_axes)
            done = sharding.run(arguments, settings, batch, range(batch.samples))
            deliver(done.gradients)
            return done.loss

        return as_one_call(work)

    return compiled_like(loss, sharded)


def compiled_like(loss: Function, step: Transformed[P, Loss]) -> Transformed[P, Loss]:
    """Compile `step` if `loss` is compiled: from the first call on, so that results repeat."""
    compiled: Any = Compiled(step, loss._check, always=True) if isinstance(loss, Compiled) else step
    return cast("Transformed[P, Loss]", compiled)


def as_one_call(work: Callable[[], T]) -> T:
    """Run with a permit, in a copy of the context, since Ctrl-C can skip the end of a block."""
    return current_scheduler().with_permit(partial(copy_context().run, work))


class BatchArrays(NamedTuple):
    samples: int
    #: The arguments that hold the samples, each with its axis.
    arrays: list[tuple[Value, Cut]]


def batch_in(arguments: tuple[Tree, ...], in_axes: Tree) -> BatchArrays:
    leaves, _ = trees.flatten(arguments)
    wanted = trees.broadcast_prefix(in_axes, arguments, "data_parallel: in_axes")
    axes = map(_axis_of, leaves, wanted)
    pairs = zip(leaves, axes, strict=True)
    arrays = [(x, Cut(axis)) for x, axis in pairs if axis is not None]
    lengths = sorted({x.shape[cut.axis] for x, cut in arrays})
    if len(lengths) > 1:
        raise ValueError(
            f"data_parallel: the batch's arrays have different lengths, {lengths}. Give each one's "
            "batch axis in in_axes, and None for whatever holds no samples."
        )
    if not lengths or not lengths[0]:
        raise ValueError(
            "data_parallel: the batch is empty. Pass its arrays by position, with an axis in "
            "in_axes."
        )
    return BatchArrays(lengths[0], arrays)


def runs_of(samples: range, count: int) -> list[range]:
    """`count` runs of about one length."""
    ends = (len(samples) * k // count for k in range(count + 1))
    return [samples[start:stop] for start, stop in itertools.pairwise(ends)]


def _axis_of(leaf: object, axis: int | None) -> int | None:
    if leaf is None or axis is None:
        return None
    if not isinstance(leaf, np.ndarray | Tensor) or not leaf.ndim:
        raise TypeError(
            f"data_parallel cuts a positional argument along its axis {axis}, which this "
            f"{type(leaf).__name__} lacks. Pass samples as arrays, and the rest by keyword or with "
            "None in in_axes."
        )
    if not -leaf.ndim <= axis < leaf.ndim:
        raise ValueError(
            f"data_parallel: in_axes names axis {axis} of an array of shape {leaf.shape}."
        )
    return operator.index(axis) % leaf.ndim


class ShardedPass(NamedTuple):
    loss: Loss
    gradients: dict[Leaf, Value]
    #: The Parameters and Buffers that the loss used.
    state: dict[Leaf, Tensor]


class Sharding:
    def __init__(
        self, loss: Function, parameters: Tree, shards: int, reduction: str, in_axes: Tree
    ) -> None:
        name = "data_parallel"
        if not callable(loss):
            raise TypeError(f"{name}: loss must be a function, not {type(loss).__name__}.")
        if isinstance(shards, bool) or not hasattr(shards, "__index__") or shards < 1:
            raise ValueError(f"{name}: shards must be a whole number from 1, not {shards!r}.")
        if reduction not in ("mean", "sum"):
            raise ValueError(f"{name}: reduction must be 'mean' or 'sum', not {reduction!r}.")
        for axis in trees.flatten(in_axes)[0]:
            if axis is not None and (isinstance(axis, bool) or not hasattr(axis, "__index__")):
                raise TypeError(
                    f"{name}: in_axes must be a whole number or None, or a tuple with one for "
                    f"each positional argument, but it holds {axis!r}."
                )
        self._loss, self._weights = loss, _tensors_in(parameters)
        self._count = operator.index(shards)

    def run(
        self,
        arguments: tuple[Tree, ...],
        settings: dict[str, Tree],
        batch: BatchArrays,
        own: range,
        add_others: AddOthers | None = None,
        ranks: int = 1,
        tap: Tap | None = None,
    ) -> ShardedPass:
        """Compute on the samples `own`. The gradients of all the `ranks` add up to the loss's."""
        # A shard of one sample would not show how the whole value lies in memory.
        runs = runs_of(own, max(min(self._count, len(own) // 2), 1))
        traced = current_mode().tracer is not None
        with snapshot(self._weights), recycling():
            shards = Shards(batch.samples, runs, add_others, 1 < ranks <= batch.samples < 2 * ranks)
            is_cut = len(runs[0]) < batch.samples
            partition = Partition(shards, batch.arrays if is_cut else None)
            with changed_mode(partition=partition):
                value = cast(Tensor, whole(_checked(self._loss(*arguments, **settings))))
            outputs, seeds = [value], [np.full(value.shape, 1 / ranks, value.dtype)]
            # Tensors that outlive the call may be joined later, outside this pass.
            token, shards.token = shards.token, np.zeros(())
            if isinstance(token, Tensor) and token.requires_grad:
                outputs, seeds = [value, token], [*seeds, np.zeros(())]
            gradients = leaf_gradients(outputs, seeds, False, "data_parallel", tap)
            loss: Any = value.detach().reshape(())
        loss = as_plain(loss) if traced else loss.data[()]
        return ShardedPass(loss, gradients, partition.state)


def _tensors_in(parameters: Tree) -> list[Tensor]:
    nested = isinstance(parameters, Tensor | dict) or not isinstance(parameters, Iterable)
    tensors, _ = trees.flatten(parameters if nested else list(parameters))
    if is_instance(parameters):  # It may hold settings beside them.
        tensors = [x for x in tensors if not isinstance(x, int | float)]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"data_parallel: parameters must be Parameters, not {type(tensor).__name__}."
            )
    return tensors


def _checked(value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.size != 1 or value.dtype.kind != "f":
        found = type(value).__name__
        if isinstance(value, Tensor):
            found = f"{value.dtype} of shape {value.shape}"
        raise TypeError(
            "data_parallel needs a loss that returns one real number computed from Parameters, "
            f"but it returned {found}."
        )
    return value
