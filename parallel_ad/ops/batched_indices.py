"""The index that does for a batch what each member's own index does for that member."""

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
    #: The transposition that puts what it picks in order: the batch's axis, then a member's axes.
    axes: list[int]

    def in_order(self, picked: Value) -> Value:
        return picked if self.axes == sorted(self.axes) else picked.transpose(self.axes)

    def to_store(self, value: Value, batched: bool) -> Value:
        """A value that broadcasts against what the index picks."""
        own = np.shape(value)[batched:]
        own = (1,) * (len(self.axes) - 1) + own
        shape = (len(value) if batched else 1, *own[len(own) - len(self.axes) + 1 :])
        value = value if np.shape(value) == shape else np.reshape(value, shape)
        back = np.argsort(self.axes).tolist()
        return value if back == self.axes == sorted(back) else value.transpose(back)


def batched_index(
    template: Template, arrays: Sequence[Value], batched: Batched, ndim: int, size: int | None
) -> BatchedIndex | None:
    """For an array whose members have `ndim` axes. `size` is None if they all share it.

    None if a boolean index differs between members, since then shapes may too.
    """
    masks = [x.dtype.kind == "b" for x in arrays]
    if any(
        mask and (flag or not x.ndim) for x, mask, flag in zip(arrays, masks, batched, strict=True)
    ):
        return None
    ranks = [
        1 if mask else x.ndim - flag for x, mask, flag in zip(arrays, masks, batched, strict=True)
    ]
    picks = max(ranks, default=0)
    named = [k for k, item in enumerate(template) if item is ARRAY or type(item) is int]
    taken = len(named) + sum(x.ndim - 1 for x, mask in zip(arrays, masks, strict=True) if mask)
    rest = ndim - taken + sum(item is None for item in template)
    # NumPy puts the arrays' axes in their place if they stand together, and otherwise first.
    together = not arrays or named[-1] - named[0] < len(named)
    before = named[0] if arrays and together else 0
    if any(item is Ellipsis for item in template[:before]):
        before += rest - (len(template) - len(named))

    if not any(batched):
        moved = [*range(1 + picks + rest)]
        moved.insert(0, moved.pop(0 if together else picks))
        return BatchedIndex((slice(None), *template), arrays, moved)
    arrays = [with_rank(x, picks) if flag else x for x, flag in zip(arrays, batched, strict=True)]
    if size is None:
        moved = [*range(1 + picks + rest)]
        moved.insert(0, moved.pop(before))
        return BatchedIndex(template, arrays, moved)
    others = range(1 + picks, 1 + picks + rest)
    axes = [0, *others[:before], *range(1, 1 + picks), *others[before:]]
    return BatchedIndex((ARRAY, *template), [with_rank(np.arange(size), picks), *arrays], axes)
