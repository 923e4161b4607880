"""Tables with a trainable row for each integer, and sums, means and maxima of their rows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Parameter, Value, typed_as_tensor
from parallel_ad.nn.arguments import in_float32_if_half, one_of, whole
from parallel_ad.nn.module import Module
from parallel_ad.ops.activations import as_inexact
from parallel_ad.ops.indexing import ARRAY, Lookup, Scatter
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import without_gradient
from parallel_ad.ops.sparse_lookup import sparse_lookup
from parallel_ad.state.randomness import default_generator
from parallel_ad.state.tables import as_table

_MODES = ("sum", "mean", "max")
_DRAWN_AT_ONCE = 1 << 18


@typed_as_tensor
def embedding(
    input: ArrayLike, weight: Value, padding_idx: int | None = None, *, sparse: bool = False
) -> Value:
    """The rows of `weight` that the integers of `input` name. `padding_idx` gets no gradient.

    With `sparse`, a Parameter's gradient is a `SparseGradient` of the rows that were named.
    """
    indices, weight = _integers("embedding", "indices", input), _matrix("embedding", weight)
    padding = _padding_row(padding_idx, weight.shape[0])
    if sparse:
        return sparse_lookup(weight, indices, padding)
    return Lookup.apply(weight, indices, frozen=padding)


@typed_as_tensor
def embedding_bag(
    input: ArrayLike,
    weight: Value,
    offsets: ArrayLike | None = None,
    *,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Value:
    """The sum, mean or maximum of the rows of `weight` in each bag. An empty bag gives zeros.

    The bags are the rows of a 2-D `input`, or the runs of a 1-D one that start at `offsets`. With
    `include_last_offset`, one more offset ends the last bag. `padding_idx` is in no bag.
    """
    name = "embedding_bag"
    one_of(name, "mode", mode, _MODES)
    indices, weight = _integers(name, "indices", input), _matrix(name, weight)
    if indices.ndim != (2 if offsets is None else 1):
        raise ValueError(
            f"{name} needs 2-D indices, or 1-D ones and offsets, but got shape {indices.shape} "
            f"and {'no ' if offsets is None else ''}offsets."
        )
    if offsets is None:
        offsets, include_last_offset = np.arange(len(indices)) * indices.shape[1], False
    if (offsets := _integers(name, "offsets", offsets)).ndim != 1:
        raise ValueError(f"{name}: offsets must be 1-D, not of shape {offsets.shape}.")
    if (count := len(offsets) - bool(include_last_offset)) < 0:
        raise ValueError(f"{name}: with include_last_offset there must be at least one offset.")

    flat, padding = indices.reshape(-1), _padding_row(padding_idx, weight.shape[0])
    rows = as_inexact(embedding(flat, weight, padding, sparse=sparse))
    if per_sample_weights is not None:
        rows = rows * _factors(per_sample_weights, indices, mode).astype(rows.dtype, copy=False)
    # Rows that are in no bag go to an extra bag at the end, which is dropped.
    bags = without_gradient(_bags_of, flat, offsets, count=count, padding=padding)
    if mode == "max":
        padded = np.concatenate([rows, np.zeros((1, rows.shape[1]), rows.dtype)])
        winners: Any = without_gradient(_largest, rows, bags, count=count)
        return np.take_along_axis(padded, winners, 0)
    return in_float32_if_half(lambda rows: _pooled(rows, bags, count, mode), rows)


def _pooled(rows: Value, bags: Value, count: int, mode: str) -> Value:
    shape = (count + 1, rows.shape[1])
    sums = Scatter.apply(rows, bags, templates=[(ARRAY,)], shape=shape, dtype=rows.dtype)[:count]
    if mode == "sum":
        return sums
    return sums / without_gradient(_sizes, bags, count=count).astype(rows.dtype)


def _integers(owner: str, name: str, given: ArrayLike) -> Value:
    if (value := as_value(given)).dtype.kind not in "iu":
        raise TypeError(f"{owner}: {name} must be integers, not {value.dtype}.")
    return value


def _matrix(owner: str, given: Value) -> Value:
    if (weight := as_value(given)).ndim != 2:
        raise ValueError(f"{owner}: weight must be a matrix, not of shape {weight.shape}.")
    return weight


def _padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    if whole("embedding", "padding_idx", padding_idx, -rows) >= rows:
        raise ValueError(f"embedding: padding_idx must be below {rows}, not {padding_idx}.")
    return padding_idx % rows


def _factors(given: Value, indices: Value, mode: str) -> Value:
    if mode != "sum":
        raise ValueError(f'embedding_bag: per_sample_weights need mode="sum", not {mode!r}.')
    if (factors := as_value(given)).shape != indices.shape:
        raise ValueError(
            f"embedding_bag: per_sample_weights have shape {factors.shape}, but the indices have "
            f"shape {indices.shape}."
        )
    return factors.reshape(-1, 1)


def _bags_of(indices: Array, offsets: Array, count: int, padding: int | None) -> Array:
    if not len(offsets):
        return np.zeros(len(indices), np.intp)
    sizes: Array = np.diff(offsets.astype(np.intp), append=len(indices))
    if offsets[0] != 0 or (sizes < 0).any():
        raise ValueError(
            f"embedding_bag: offsets must start at 0, never fall, and stay within the "
            f"{len(indices)} indices, but they are {np.array2string(offsets, threshold=12)}."
        )
    bags = np.repeat(np.arange(len(sizes)), sizes)
    return bags if padding is None else np.where(indices == padding, count, bags)


def _sizes(bags: Array, count: int) -> Array:
    return np.maximum(np.bincount(bags, minlength=count)[:count, np.newaxis], 1)


def _largest(rows: Array, bags: Array, count: int) -> Array:
    """For each bag and column, the first of `rows` with the maximum or a NaN, or else len(rows)."""
    winners = np.full((count, rows.shape[1]), len(rows))
    if (members := np.flatnonzero(bags < count)).size:
        filled, starts, places = np.unique(bags[members], return_index=True, return_inverse=True)
        values = rows[members]
        wins = (values == np.maximum.reduceat(values, starts)[places]) | np.isnan(values)
        candidates = np.where(wins, members[:, np.newaxis], len(rows))
        winners[filled] = np.minimum.reduceat(candidates, starts)
    return winners


class _EmbeddingTable(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        dtype: DTypeLike = np.float32,
    ) -> None:
        owner = type(self).__name__
        self.num_embeddings = rows = whole(owner, "num_embeddings", num_embeddings)
        self.embedding_dim = width = whole(owner, "embedding_dim", embedding_dim)
        self.padding_idx, self.sparse = _padding_row(padding_idx, rows), bool(sparse)
        self.weight = Parameter(np.empty((0, width), dtype))
        # A piece at a time, since a table may fill most of the memory.
        values = np.empty((rows, width), self.weight.dtype)
        for piece in np.array_split(values, values.size // _DRAWN_AT_ONCE + 1):
            piece[...] = default_generator().normal(size=piece.shape)
        if padding_idx is not None:
            values[padding_idx] = 0
        self.weight._replace_data(values)

    def _note_layout(self, name: str, value: object) -> None:
        super()._note_layout(name, value)
        if name == "weight" and isinstance(value, Parameter):
            value._node.looked_up = True
            if vars(self).get("sparse"):
                as_table(value)


class Embedding(_EmbeddingTable):
    """A table with one trainable row for each integer. Row `padding_idx` stays zero."""

    def forward(self, indices: ArrayLike) -> Value:
        return embedding(indices, self.weight, self.padding_idx, sparse=self.sparse)


class EmbeddingBag(_EmbeddingTable):
    """`embedding_bag` of a trainable table."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        one_of("EmbeddingBag", "mode", mode, _MODES)
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse=sparse, dtype=dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: ArrayLike,
        offsets: ArrayLike | None = None,
        per_sample_weights: Value | None = None,
    ) -> Value:
        return embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
