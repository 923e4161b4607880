"""Rewrites an index for `vmap`, so that one lookup serves every member of the batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.batching import Batched, with_rank

Template = tuple[Any, ...]
#: Marks the place of an array in a template.
ARRAY = "array"


class BatchedIndex(NamedTuple):
    template: Template
    arrays: Sequence[Value]
    #: The transposition of the indexed result that gives the batch axis, then a member's axes.
    axes: list[int]

    def in_order(self, picked: Value) -> Value:
        return picked if self.axes == sorted(self.axes) else picked.transpose(self.axes)

    def to_store(self, value: Value, batched: bool) -> Value:
        """`value`, reshaped and transposed to be assigned at this index."""
        own = np.shape(value)[batched:]
        own = (1,) * (len(self.axes) - 1) + own
        shape = (len(value) if batched else 1, *own[len(own) - len(self.axes) + 1 :])
        value = value if np.shape(value) == shape else np.reshape(value, shape)
        back = np.argsort(self.axes).tolist()
        return value if back == self.axes == sorted(back) else value.transpose(back)


def batched_index(
    template: Template, arrays: Sequence[Value], batched: Batched, ndim: int, size: int | None
) -> BatchedIndex | None:
    """The index for an array whose members have `ndim` axes. `size` is None if it is not batched.

    Returns None if a boolean index differs between members, since then shapes may too.
    """
    each = [(x.ndim, x.dtype.kind == "b", flag) for x, flag in zip(arrays, batched, strict=True)]
    if any(is_mask and (flag or not rank) for rank, is_mask, flag in each):
        return None
    picks = max((1 if is_mask else rank - flag for rank, is_mask, flag in each), default=0)
    named = [k for k, item in enumerate(template) if item is ARRAY or type(item) is int]
    taken = len(named) + sum(rank - 1 for rank, is_mask, _ in each if is_mask)
    rest = ndim - taken + sum(item is None for item in template)
    # Advanced indexing leaves the arrays' axes in place if adjacent, and else puts them first.
    together = not arrays or named[-1] - named[0] < len(named)
    before = named[0] if arrays and together else 0
    if any(item is Ellipsis for item in template[:before]):
        before += rest - (len(template) - len(named))

    def to_front(axis: int) -> list[int]:
        return [axis, *(k for k in range(1 + picks + rest) if k != axis)]

    if not any(batched):
        return BatchedIndex((slice(None), *template), arrays, to_front(0 if together else picks))
    arrays = [with_rank(x, picks) if flag else x for x, flag in zip(arrays, batched, strict=True)]
    if size is None:
        return BatchedIndex(template, arrays, to_front(before))
    others = range(1 + picks, 1 + picks + rest)
    axes = [0, *others[:before], *range(1, 1 + picks), *others[before:]]
    return BatchedIndex((ARRAY, *template), [with_rank(np.arange(size), picks), *arrays], axes)
