"""PRAD's operations on plane vectors. A row is their magnitudes, followed by their angles."""

import math

import numpy as np

from parallel_ad.architecture.operations import PI_IN_FLOAT32, halves, in_one_batch, side_by_side
from parallel_ad.architecture.registry import builtin
from parallel_ad.arrays import Array, Value
from parallel_ad.graph.tensor import Tensor
from parallel_ad.ops.logic import without_gradient

_PAIR = "(m,2*h),(m,2*h)->(m,2*h)"
_WIDEST_TURN = float(np.float32(1.5 * PI_IN_FLOAT32))


@builtin("VectorAttention", _PAIR)
def vector_attention(vectors: Value, probabilities: Value) -> Value:
    magnitude, angle = halves(vectors)
    p, _ = halves(probabilities)
    turned = np.fmod(angle + _WIDEST_TURN * (1 - p), 2 * PI_IN_FLOAT32)
    return side_by_side(magnitude * (1.5 - p), turned)


@builtin("ElementwiseVectorAdd", _PAIR)
def vector_add(u: Value, v: Value) -> Value:
    (r, a), (s, b) = halves(u), halves(v)
    x, y = r * np.cos(a) + s * np.cos(b), r * np.sin(a) + s * np.sin(b)
    return side_by_side(np.hypot(x, y), np.arctan2(y, x))


@builtin("Vectorize", "(m,n),(m,n)->(m,2*n)")
def vectorize(magnitudes: Value, angles: Value) -> Value:
    magnitudes, angles = in_one_batch([magnitudes, angles])
    flat = (angles if isinstance(angles, Tensor) else Tensor(angles)).reshape(-1)
    return side_by_side(magnitudes, flat[without_gradient(_first_alike, magnitudes)])


def _first_alike(x: Array) -> Array:
    """Each entry's first match in its matrix, by value and neighbours, as a flat position."""
    edge = np.full((*x.shape[:-1], 1), math.inf)
    padded = np.concatenate([edge, x, edge], axis=-1)
    matrix = np.arange(x.size).reshape(x.shape) // math.prod(x.shape[-2:])
    keys = np.stack([matrix, padded[..., :-2], x, padded[..., 2:]], axis=-1).reshape(-1, 4)
    _, first, group = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return first[group].reshape(x.shape)
