"""The samples that this process computes on, and how values are cut for them and joined again."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from parallel_ad.arrays import Shape, unmasked
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.tensor import Tensor, Value, operand, wrap
from parallel_ad.ops.indexing import Index, along
from parallel_ad.ops.joining import Concatenate
from parallel_ad.ops.shapes import Copy, Reshape, Transpose
from parallel_ad.stand_ins.pieces import Cut, Pieces, Sharded, whole

#: `total, token = add_others(own, token)`. Each call takes the last one's token, which keeps them
#: in one order in every process, in the backward pass and in compiled code too.
AddOthers = Callable[[Tensor, Value], Sequence[Tensor]]


class Shards:
    """The `runs` are consecutive. If they leave samples out, `add_others` must cover those."""

    def __init__(
        self,
        samples: int,
        runs: Sequence[range],
        add_others: AddOthers | None = None,
        hides_layout: bool = False,
    ) -> None:
        self.hides_layout = hides_layout
        self.samples, self.runs, self.add_others = samples, tuple(runs), add_others
        self.token: Value = np.zeros(())
        self.tracer = (mode := current_mode()).tracer
        # Joining may happen inside a loop's body or a checkpoint, but is no part of those.
        self._outside = changed_mode(
            recording=True, tracer=mode.tracer, watcher=mode.watcher, stand_ins=None, partition=None
        )

    def sharded(self, values: Sequence[Value], cut: Cut) -> Sharded:
        parts = [x if isinstance(x, Tensor) else wrap(np.asarray(x), None) for x in values]
        return Pieces(self, parts, cut, cut.shape(parts[0].shape, self.samples)).tensor()

    def cut_of(self, value: Value) -> Cut | None:
        """The cut of a value in these shards, and None for any other."""
        return value.pieces.cut if type(value) is Sharded and value.pieces.owner is self else None

    def parts(self, value: Value, cut: Cut | None) -> Sequence[Value]:
        """What each shard gets of a value: its own samples, or with no cut all of it."""
        if type(value) is Sharded and cut is not None and self.cut_of(value) == cut:
            return value.pieces.parts
        value = whole(value)
        if cut is None:
            return [value] * len(self.runs)
        if not isinstance(value, Tensor):
            value = operand(np.asarray(unmasked(value, "data_parallel")))
        shape, axis, inner = value.shape, cut.axis, cut.inner
        if cut.outer > 1:
            value, axis = Reshape.apply(value, shape=_opened(shape, cut)), axis + 1
        parts = [
            Index.apply(value, template=along(axis, slice(run.start * inner, run.stop * inner)))
            for run in self.runs
        ]
        if cut.outer == 1:
            return parts
        pairs = zip(parts, self.runs, strict=True)
        return [Reshape.apply(x, shape=cut.shape(shape, len(run))) for x, run in pairs]

    def joined(self, pieces: Sequence[Tensor], cut: Cut) -> Tensor:
        with self._outside:
            parts: list[Value] = [Reshape.apply(x, shape=_opened(x.shape, cut)) for x in pieces]
            shape, axis = parts[0].shape, cut.axis + 1
            if self.add_others:  # The others' samples are added to zeros.
                zero = operand(np.zeros((), parts[0].dtype))
                before, after = (
                    np.broadcast_to(zero, Cut(axis, 1, cut.inner).shape(shape, count))
                    for count in (self.runs[0].start, self.samples - self.runs[-1].stop)
                )
                parts = [before, *parts, after]
            own = cast(Tensor, Concatenate.apply(*parts, axis=axis))
            total = self.total([Reshape.apply(own, shape=cut.shape(pieces[0].shape, self.samples))])
            return total if self.hides_layout else _laid_out_like(pieces[0], total)

    def total(self, parts: Sequence[Tensor]) -> Tensor:
        """The sum of one value from every shard, in their order."""
        with self._outside:
            own: Tensor = functools.reduce(operator.add, parts)
            if self.add_others is None:
                return own
            total, self.token = self.add_others(own, self.token)
            return total if own._node else total.detach()


def _laid_out_like(piece: Tensor, value: Tensor) -> Tensor:
    """The order of the axes in memory decides whether a reshape is a view."""
    strides = piece._memory().strides
    if piece._memory().flags.c_contiguous or not all(strides):
        return value
    order = sorted(range(piece.ndim), key=lambda axis: -abs(strides[axis]))
    if value._memory().transpose(order).flags.c_contiguous:
        return value
    packed = Copy.apply(Transpose.apply(value, axes=tuple(order)))
    return Transpose.apply(packed, axes=tuple(np.argsort(order).tolist()))


def _opened(shape: Shape, cut: Cut) -> Shape:
    """The shape in which the samples are the slowest part of the axis after `cut.axis`."""
    axis = cut.axis
    return (*shape[:axis], cut.outer, shape[axis] // cut.outer, *shape[axis + 1 :])
