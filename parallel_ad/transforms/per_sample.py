"""per_sample_grad."""

from collections.abc import Callable

import numpy as np

from parallel_ad import trees
from parallel_ad.core.tensor import Value
from parallel_ad.transforms.reverse import (
    Argnums,
    grad,
    positions_of,
    select_arguments,
    whole_if_compiled,
)
from parallel_ad.transforms.signatures import P, Transformed, wraps
from parallel_ad.transforms.vmap import BatchedInput, map_over
from parallel_ad.trees import Tree


def per_sample_grad(
    function: Callable[P, Tree], argnums: Argnums = 0, batch_argnums: Argnums | None = None
) -> Transformed[P, Tree]:
    """Make a function that returns each sample's gradient, stacked along a new first axis.

    `function` is the loss of one sample. The arguments at `batch_argnums`, by default all that are
    not differentiated, hold the samples along their first axis. As in `vmap`, they take one batched
    pass if the function is pure and can be traced.
    """
    gradient = grad(function, argnums)

    @wraps(function)
    def differentiated(*args: Tree, **kwargs: Tree) -> Tree:
        if batch_argnums is None:
            varied = positions_of(argnums, len(args), "per_sample_grad: argnums")
            batched = [k for k in range(len(args)) if k not in varied]
        else:
            named = positions_of(batch_argnums, len(args), "per_sample_grad: batch_argnums")
            batched = sorted(set(named))
        of_batched, samples = select_arguments(gradient, batched, args, kwargs, "per_sample_grad")
        arrays, structure = trees.flatten(samples)
        _check_samples(arrays)

        def of_sample(*sample: Value) -> Tree:
            return of_batched(*trees.unflatten(structure, sample))

        shared = [x for k, x in enumerate(args) if k not in batched]
        roots = [function, *shared, *kwargs.values(), *trees.objects_in(structure)]
        inputs = list(map(BatchedInput, arrays))
        return map_over(of_sample, inputs, "per_sample_grad", roots, in_chunks=True)

    return whole_if_compiled(differentiated, per_sample_grad, function, argnums, batch_argnums)


def _check_samples(arrays: list[Value]) -> None:
    shapes = [np.shape(array) for array in arrays]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "per_sample_grad needs batched arrays with one first axis that is not empty, but they "
            f"have the shapes {shapes}. Name the batched arguments in `batch_argnums`."
        )
