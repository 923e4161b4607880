"""per_sample_grad."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.graph import trees
from parallel_ad.graph.randomness import key_stream, next_key
from parallel_ad.graph.tensor import alias
from parallel_ad.transforms.jacobians import over_the_pool
from parallel_ad.transforms.reverse import Function, grad


def per_sample_grad(
    function: Function,
    argnums: int | Sequence[int] = 0,
    batch_argnums: int | Sequence[int] | None = None,
) -> Function:
    """Make a function that returns each sample's gradient, stacked along a new first axis.

    `function` is the loss of one sample. The arguments at `batch_argnums`, by default all that are
    not differentiated, hold the samples along their first axis. Samples run on the pool's threads.
    """
    gradient = grad(function, argnums)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if batch_argnums is None:
            batched = sorted(set(range(len(args))) - _positions(argnums, len(args)))
        else:
            batched = sorted(_positions(batch_argnums, len(args)))
        arrays, structure = trees.flatten([args[position] for position in batched])
        count, key = _sample_count(arrays), next_key()

        def of_sample(index: int) -> Any:
            complete = list(args)
            sample = trees.unflatten(structure, (alias(array[index]) for array in arrays))
            for position, value in zip(batched, sample, strict=True):
                complete[position] = value
            with key_stream(key, index):
                return trees.flatten(gradient(*complete, **kwargs))

        samples = over_the_pool([functools.partial(of_sample, index) for index in range(count)])
        columns = zip(*(leaves for leaves, _ in samples), strict=True)
        stacked = (None if column[0] is None else np.stack(column) for column in columns)
        return trees.unflatten(samples[0][1], stacked)

    return differentiated


def _positions(numbers: int | Sequence[int], count: int) -> set[int]:
    positions = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    if not all(-count <= position < count for position in positions):
        raise TypeError(
            f"per_sample_grad was told of argument {numbers}, but the call has {count} "
            "positional arguments."
        )
    return {position % count for position in positions}


def _sample_count(arrays: list[Any]) -> int:
    shapes = [np.shape(array) for array in arrays]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "per_sample_grad needs batched arrays with one first axis that is not empty, but they "
            f"have the shapes {shapes}. Name the batched arguments in `batch_argnums`."
        )
    return lengths.pop()
