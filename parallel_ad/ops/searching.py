"""Functions that find positions or count. Their results are Tensors with no gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.graph.dispatch import implements
from parallel_ad.graph.tensor import Tensor, unwrap
from parallel_ad.ops.indexing import ARRAY, Scatter
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import without_gradient


def _search(function: Callable[..., Any]) -> None:
    @implements(function)
    def search(*args: Any, **options: Any) -> Value:
        given: dict[Any, Any] = {**dict(enumerate(args)), **options}
        arrays = {key: x for key, x in given.items() if isinstance(x, Tensor | np.ndarray)}
        settings = {key: x for key, x in given.items() if key not in arrays}
        keys, count = list(arrays), len(args)

        def call(*values: Array) -> Any:
            named = {**settings, **dict(zip(keys, values, strict=True))}
            return function(*[named.pop(position) for position in range(count)], **named)

        call.__name__ = function.__name__
        return without_gradient(call, *arrays.values())


for _function in (
    *(np.argsort, np.argpartition, np.nanargmax, np.nanargmin, np.searchsorted, np.digitize),
    *(np.nonzero, np.flatnonzero, np.argwhere, np.count_nonzero, np.isin, np.unravel_index),
):
    _search(_function)


def _of_shape(function: Callable[..., Any]) -> None:
    implements(function)(lambda arr, *args, **options: function(unwrap(arr), *args, **options))


for _query in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    _of_shape(_query)


@implements(np.bincount)
def bincount(x: Value, /, weights: Value = None, minlength: int = 0) -> Value:
    counts = without_gradient(np.bincount, x, minlength=minlength)
    if weights is None:
        return counts
    weights = as_value(weights).astype(np.float64, casting="safe")
    if weights.shape != np.shape(x):
        raise ValueError("bincount needs one weight for each element.")
    return Scatter.apply(weights, x, templates=[(ARRAY,)], shape=counts.shape, dtype=weights.dtype)
