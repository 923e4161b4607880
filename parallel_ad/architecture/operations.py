"""PRAD's operations, composed from ours, so that their gradients are the true derivatives.

Their signatures have been checked before they run. Any input may have a leading batch axis.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np

from parallel_ad import nn
from parallel_ad.architecture.registry import (
    FIRST_VERSION,
    Settings,
    builtin,
    for_each_item,
    replaceable,
)
from parallel_ad.architecture.signatures import require_corner
from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ops.logic import without_gradient
from parallel_ad.ops.matmul import matmul
from parallel_ad.state.randomness import next_key

_PAIR = "(m,n),(m,n)->(m,n)"
_WITH_SCALAR = "(m,n),()->(m,n)"
PI_IN_FLOAT32 = float(np.float32(math.pi))
# Later versions of PRAD round pi to float32, which is the same as scaling the input by this.
_LATER_STRETCH = math.log(PI_IN_FLOAT32 - 2) / math.log(math.pi - 2)
_LARGEST_EXPONENT = math.log(np.finfo(np.float32).max)


def in_one_batch(matrices: Sequence[Value]) -> list[Value]:
    """The matrices, with those that a batch shares repeated for each item."""
    batch = max(x.shape[:-2] for x in matrices)
    return [x if x.shape[:-2] == batch else np.broadcast_to(x, batch + x.shape) for x in matrices]


def halves(x: Value) -> tuple[Value, Value]:
    middle = x.shape[-1] // 2
    return x[..., :middle], x[..., middle:]


def corner(x: Value, like: Value) -> Value:
    rows, columns = like.shape[-2:]
    return x if x.shape[-2:] == (rows, columns) else x[..., :rows, :columns]


def _row_sum(x: Value) -> Value:
    return x.sum(axis=-1, keepdims=True)


builtin("MatrixAdd", _PAIR, FIRST_VERSION)(operator.add)
builtin("HadamardProduct", _PAIR, FIRST_VERSION)(operator.mul)
builtin("MatrixMultiplyScalar", _WITH_SCALAR, FIRST_VERSION)(operator.mul)
builtin("MatrixTranspose", "(m,n)->(n,m)", FIRST_VERSION)(operator.attrgetter("mT"))
builtin("ReLU", since=FIRST_VERSION)(nn.relu)
builtin("Sigmoid", since=FIRST_VERSION)(nn.sigmoid)
builtin("Tanh", since=FIRST_VERSION)(np.tanh)
builtin("Softmax", since=FIRST_VERSION)(nn.softmax)
builtin("MatrixAddBroadcasting", "(m,n),(1,n)->(m,n)")(operator.add)
builtin("MatrixAddScalar", _WITH_SCALAR)(operator.add)
builtin("MatrixSum", "(m,n)->(m,1)")(_row_sum)


@builtin("MatrixAddThree", "(m,n),(m,n),(m,n)->(m,n)", FIRST_VERSION)
def add_three(a: Value, b: Value, c: Value) -> Value:
    return a + b + c


@builtin("FeatureAggregation", "(m,m),(m,n)->(m,n)")
@builtin("MatrixMultiply", "(m,k),(k,n)->(m,n)", FIRST_VERSION)
def multiply(a: Value, b: Value) -> Value:
    if a.ndim == 2 and b.ndim == 3 and b.shape[-1] == 1:
        # A batch of columns is one matrix, and one product is far quicker than many thin ones.
        return matmul(b.reshape(b.shape[:2]), a.T).reshape(len(b), len(a), 1)
    return matmul(a, b)


@replaceable("DeepLeakyReLU", "(c,m,n)->(c,m,n)", settings=True)
@builtin("LeakyReLU", since=FIRST_VERSION, settings=True)
def leaky_relu(x: Value, settings: Settings) -> Value:
    return nn.leaky_relu(x, settings.slope)


@builtin("StretchedSigmoid", since=FIRST_VERSION, settings=True)
def stretched_sigmoid(x: Value, settings: Settings) -> Value:
    return nn.stretched_sigmoid(x if settings.version == FIRST_VERSION else x * _LATER_STRETCH)


@builtin("AmplifiedSigmoid", since=FIRST_VERSION, settings=True)
def amplified_sigmoid(x: Value, settings: Settings) -> Value:
    if settings.version != FIRST_VERSION:
        # The gradient stays y * (1 - y), whatever the base.
        x = x + (x.detach() if isinstance(x, Tensor) else x) * (_LATER_STRETCH - 1)
    return nn.amplified_sigmoid(x)


@builtin("LayerNormalization", since=FIRST_VERSION, settings=True)
def layer_normalization(x: Value, settings: Settings) -> Value:
    centred = x - average(x)
    return centred / (np.sqrt(average(centred * centred)) + settings.epsilon)


@builtin("ApplyDropout", since=FIRST_VERSION, settings=True)
def dropout(x: Value, settings: Settings) -> Value:
    if not settings.training:
        return x * (1 - settings.dropout)
    rate = settings.dropout
    return x * without_gradient(_dropout_mask, next_key(), rate=rate, shape=x.shape, dtype=x.dtype)


def _dropout_mask(key: Array, rate: float, shape: Shape, dtype: DType) -> Array:
    return (np.random.default_rng(key).random(shape) >= rate).astype(dtype)


@builtin("ElementwiseSquare")
def square(x: Value) -> Value:
    return x * x


@replaceable("SelectiveMemory", "(m,n),(p,q),(r,s)->(m,n)")
def square_of_first(*inputs: Value) -> Value:
    return square(in_one_batch(inputs)[0])


@replaceable("ElementwiseInversion")
def complement(x: Value) -> Value:
    return 1 - x


@builtin("ElementwiseSquareAndSum", "(1,n),(1,n)->(1,2)")
def square_and_sum(u: Value, v: Value) -> Value:
    return side_by_side(_row_sum(u * u), _row_sum(v * v))


@builtin("MatrixAverage", "(m,n)->(m,1)")
def average(x: Value) -> Value:
    return _row_sum(x) / x.shape[-1]


@builtin("DeepMatrixElementwiseAdd", "(k,m,n)->(m,n)")
def add_stack(stack: Value) -> Value:
    return stack.sum(axis=-3)


@builtin("HadamardScaledProduct", "(m,n),(m,n),()->(m,n)", older=_PAIR)
def scaled_product(a: Value, b: Value, floor: Value | float = -math.inf) -> Value:
    largest = np.maximum(a.max((-2, -1), keepdims=True), b.max((-2, -1), keepdims=True))
    return a * b / np.maximum(largest, floor)


@replaceable("CosineScaling", _PAIR)
def cosine_scaling(x: Value, directions: Value) -> Value:
    products = x * directions, x * x, directions * directions
    dot, xx, dd = (product.sum(axis=-2, keepdims=True) for product in products)
    lengths = np.sqrt(xx) * np.sqrt(dd)
    return x * (1 - dot / np.where(lengths == 0, 1, lengths))


@replaceable("GraphAttention", "(m,n),(m,m),(1,2*n)->(m,m)")
def graph_attention(features: Value, adjacency: Value, weights: Value) -> Value:
    own, neighbour = (_row_sum(features * half) for half in halves(weights))
    return (own + neighbour.mT) * adjacency


def _a_distance_for_each(masses: Shape, distances: Shape, *_: Shape) -> None:
    require_corner("distances", distances, masses)


_GRAVITY = "(m,n),(p,q),(),()->(m,n)"


@replaceable("GravitationalInfluenceOnWeights", _GRAVITY, condition=_a_distance_for_each)
@replaceable("GravitationalInfluence", _GRAVITY, condition=_a_distance_for_each)
def gravitation(masses: Value, distances: Value, power: Value, strength: Value) -> Value:
    distances = corner(distances, masses)
    apart = distances != 0
    pulls = np.where(apart, masses / np.where(apart, distances, 1) ** power, 0)
    from_others: Value = pulls.sum((-2, -1), keepdims=True) - pulls
    return strength * masses * from_others


@builtin("RMSNorm", _PAIR)
def rms_norm(x: Value, gain: Value) -> Value:
    return gain * x / np.sqrt(average(x * x))


@builtin("ScaleAndShift", "(m,n),(m,1),(m,1)->(m,n)")
def scale_and_shift(x: Value, scale: Value, shift: Value) -> Value:
    return scale * x + shift


@builtin("Swish", _WITH_SCALAR)
def swish(x: Value, beta: Value) -> Value:
    return x * nn.sigmoid(beta * x)


@builtin("GELU")
def gelu(x: Value) -> Value:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@builtin("PiecewiseActivation")
def piecewise(x: Value) -> Value:
    upper = np.where(x < 18.7, 0.4119 * x + 0.3372, 7 * nn.sigmoid(x - 16) + 1.48)
    return np.where(x < 1.63, 3 * nn.sigmoid(x) - 1.5, upper)


@builtin("SineSoftmax")
def sine_softmax(x: Value) -> Value:
    e = np.exp(np.sin(x))
    return e / (_row_sum(e) + e)


@builtin("PairwiseSineSoftmax", "(m,2*h)->(m,2*h)")
def pairwise_sine_softmax(x: Value) -> Value:
    left, right = halves(np.sin(x))
    return nn.sigmoid(side_by_side(left - right, right - left))


@builtin("VariedSoftmax", "(1,n),(p,q)->(1,n)")
def varied_softmax(x: Value, temperatures: Value) -> Value:
    return math.sqrt(x.shape[-1]) * nn.softmax(x / temperatures.sum((-2, -1), keepdims=True))


@builtin("MultiRowModifiedSoftmax")
def modified_softmax(x: Value) -> Value:
    return math.sqrt(x.shape[-1]) * nn.softmax(np.minimum(10 * x, _LARGEST_EXPONENT))


@builtin("MatrixHorizontalConcatenate", "(m,a),(m,b)->(m,a+b)")
def side_by_side(a: Value, b: Value) -> Value:
    return np.concatenate(in_one_batch([a, b]), axis=-1)


@builtin("MatrixConcatenate", "(k,m,n)->(m,k*n)")
def stack_side_by_side(stack: Value) -> Value:
    return stack.swapaxes(-3, -2).reshape(*stack.shape[:-3], stack.shape[-2], -1)


@builtin("MatrixVerticalConcatenate", "(k,1,n)->(k,n)")
def stack_as_rows(stack: Value) -> Value:
    return stack.reshape(*stack.shape[:-2], -1)


@builtin("Flatten", "(k,m,n)->(k*m*n,1)")
def stack_as_column(stack: Value) -> Value:
    return stack.reshape(*stack.shape[:-3], -1, 1)


@builtin("MatrixRowConcatenate", "(m,n)->(1,m*n)")
def as_row(x: Value) -> Value:
    return x.reshape(*x.shape[:-2], 1, -1)


@builtin("MatrixVectorConcatenate", "(m,n),(1,k)->(1,m*n+k)")
def append_row(x: Value, row: Value) -> Value:
    return side_by_side(as_row(x), row)


@builtin("TakeLeft", "(m,2*h)->(1,h)")
def take_left(x: Value) -> Value:
    return x[..., :1, : x.shape[-1] // 2]


@builtin("TakeRight", "(m,2*h)->(m,h)")
def take_right(x: Value) -> Value:
    return x[..., x.shape[-1] // 2 :]


@builtin("MatrixBroadcast", "(m,n),rows,columns->(rows,columns)")
def tile(x: Value, rows: float, columns: float) -> Value:
    repeats = math.ceil(rows / x.shape[-2]), math.ceil(columns / x.shape[-1])
    return np.tile(x, repeats)[..., : int(rows), : int(columns)]


@builtin("Embedding", "(m,1),(v,n)->(m,n)")
def embedding(indices: Value, table: Value) -> Value:
    if table.ndim > 2:
        return for_each_item(embedding, (indices, table), (2, 2))
    rows = without_gradient(_row_numbers, indices, cores=(1,), count=len(table))
    return (table if isinstance(table, Tensor) else Tensor(table))[rows]


def _row_numbers(indices: Array, count: int) -> Array:
    if (outside := indices[~((indices > -1) & (indices < count))]).size:
        raise ValueError(f"index {outside[0]:g} is not among the table's rows, 0 to {count - 1}.")
    return indices[..., 0].astype(np.intp)
