"""associative_scan: all running results of an associative function, in a logarithmic depth."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.indexing import along
from parallel_ad.transforms.containers import ArrayTree, own
from parallel_ad.trees import Tree

Arrays: TypeAlias = Sequence[Value]


def associative_scan(
    fn: Callable[[Tree, Tree], Tree], elems: Tree, reverse: bool = False, axis: int = 0
) -> Tree:
    """`[a, fn(a, b), fn(fn(a, b), c), ...]` for the elements `[a, b, c, ...]` along `axis`.

    `elems` is an array or a container of arrays. `fn` must be associative. It gets many elements at
    once, along that same axis. With `reverse`, the results are `[..., fn(c, b), c]`.
    """
    if not callable(fn):
        raise TypeError(f"associative_scan needs a function, not {type(fn).__name__}.")
    nest, axis = ArrayTree(elems, "associative_scan: elems"), operator.index(axis)
    axes = _axes_of(nest, axis)

    def part(arrays: Arrays, piece: slice) -> list[Value]:
        return [x[along(k, piece)] for x, k in zip(arrays, axes, strict=True)]

    def joined(*parts: Arrays) -> list[Value]:
        return [np.concatenate(xs, k) for *xs, k in zip(*parts, axes, strict=True)]

    def combined(left: Arrays, right: Arrays) -> list[Value]:
        # Copies, so that an assignment in `fn` reaches neither `elems` nor earlier results.
        result = fn(nest.of(map(own, left)), nest.of(map(own, right)))
        found = nest.arrays_in(result, "associative_scan: the result of fn")
        for position, (x, y) in enumerate(zip(left, found, strict=True)):
            if np.shape(y) != x.shape:
                raise TypeError(
                    f"associative_scan: fn must keep shapes, but made {np.shape(y)} of {x.shape} "
                    f"for elems{nest.path(position)}. It gets many elements at once, so write it "
                    "for batches, or use pad.vmap on it."
                )
        return found

    def running(arrays: Arrays, length: int) -> Arrays:
        """The running results of neighbouring pairs are every second one of those wanted."""
        levels = []
        while length > 1:
            levels.append((arrays, length))
            arrays = combined(part(arrays, slice(0, -1, 2)), part(arrays, slice(1, None, 2)))
            length //= 2
        odd = arrays
        for arrays, length in reversed(levels):
            even = part(arrays, slice(1))
            if length > 2:
                before = part(odd, slice((length - 1) // 2))
                even = joined(even, combined(before, part(arrays, slice(2, None, 2))))
            both = list(map(_interleaved, part(even, slice(length // 2)), odd, axes))
            odd = joined(both, part(even, slice(-1, None))) if length % 2 else both
        return odd

    order, length = slice(None, None, -1 if reverse else 1), nest.arrays[0].shape[axis]
    results = part(running(part(nest.arrays, order), length), order)
    return nest.of(x.copy() if reverse or length < 2 else x for x in results)


def _axes_of(nest: ArrayTree, axis: int) -> list[int]:
    if not nest.arrays:
        raise ValueError("associative_scan: elems holds no array.")
    lengths: dict[int, int] = {}
    for position, x in enumerate(nest.arrays):
        if not -np.ndim(x) <= axis < np.ndim(x):
            raise ValueError(
                f"associative_scan: elems{nest.path(position)} has shape {np.shape(x)}, and so no "
                f"axis {axis}. Pass one sequence as an array, since a list is a container."
            )
        lengths.setdefault(x.shape[axis], position)
    if len(lengths) > 1:
        found = ", ".join(f"elems{nest.path(k)} has {n}" for n, k in lengths.items())
        raise ValueError(f"associative_scan needs one length along axis {axis}, but {found}.")
    return [axis % x.ndim for x in nest.arrays]


def _interleaved(a: Value, b: Value, axis: int) -> Value:
    shape = (*a.shape[:axis], 2 * a.shape[axis], *a.shape[axis + 1 :])
    return np.stack([a, b], axis + 1).reshape(shape)
