"""per_sample_grad."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad import trees
from parallel_ad.core.tensor import Value
from parallel_ad.transforms.reverse import Function, grad, whole_if_compiled
from parallel_ad.transforms.vmap import Batch, map_over


def per_sample_grad(
    function: Function,
    argnums: int | Sequence[int] = 0,
    batch_argnums: int | Sequence[int] | None = None,
) -> Function:
    """Make a function that returns each sample's gradient, stacked along a new first axis.

    `function` is the loss of one sample. The arguments at `batch_argnums`, by default all that are
    not differentiated, hold the samples along their first axis. As in `vmap`, they take one batched
    pass if the function is pure and can be traced.
    """
    gradient = grad(function, argnums)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if batch_argnums is None:
            batched = sorted(set(range(len(args))) - _positions(argnums, len(args)))
        else:
            batched = sorted(_positions(batch_argnums, len(args)))
        arrays, structure = trees.flatten([args[position] for position in batched])
        _check_samples(arrays)

        def of_sample(*sample: Value) -> Any:
            complete = list(args)
            for position, value in zip(batched, trees.unflatten(structure, sample), strict=True):
                complete[position] = value
            return gradient(*complete, **kwargs)

        shared = [x for k, x in enumerate(args) if k not in batched]
        roots = [function, *shared, *kwargs.values()]
        inputs = list(map(Batch, arrays))
        return map_over(of_sample, inputs, "per_sample_grad", roots, in_chunks=True)

    return whole_if_compiled(differentiated, per_sample_grad, function, argnums, batch_argnums)


def _positions(numbers: int | Sequence[int], count: int) -> set[int]:
    positions = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    if not all(-count <= position < count for position in positions):
        raise TypeError(
            f"per_sample_grad was told of argument {numbers}, but the call has {count} "
            "positional arguments."
        )
    return {position % count for position in positions}


def _check_samples(arrays: list[Any]) -> None:
    shapes = [np.shape(array) for array in arrays]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "per_sample_grad needs batched arrays with one first axis that is not empty, but they "
            f"have the shapes {shapes}. Name the batched arguments in `batch_argnums`."
        )
