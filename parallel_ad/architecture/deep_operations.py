"""PRAD's operations on stacks: the channels of an image, or the results of attention heads."""

import numpy as np

from parallel_ad import nn
from parallel_ad.architecture.operations import side_by_side
from parallel_ad.architecture.registry import Settings, for_each_item, replaceable
from parallel_ad.core.tensor import Value
from parallel_ad.ops.matmul import matmul

_CONVOLUTION = "(c,m,n),(f,c,p,q),(f,1)->(f,m+2*{padding}-p+1,n+2*{padding}-q+1)"


@replaceable("DeepConvolution", _CONVOLUTION, settings=True)
def convolve(image: Value, filters: Value, biases: Value, settings: Settings) -> Value:
    def with_shared_filters(image: Value, filters: Value, biases: Value) -> Value:
        return nn.conv2d(image, filters, biases.reshape(-1), padding=settings.padding)

    if filters.ndim == 4 and biases.ndim == 2:
        return with_shared_filters(image, filters, biases)
    return for_each_item(with_shared_filters, (image, filters, biases), (3, 4, 2))


@replaceable("DeepMaxPool", "(c,{pool}*m,{pool}*n)->(c,m,n)", settings=True)
def max_pool(image: Value, settings: Settings) -> Value:
    return nn.max_pool2d(image, settings.pool)


@replaceable("DeepBatchNormalization", "(c,m,n)->(c,m,n)")
def normalize_channels(image: Value) -> Value:
    centred = image - image.mean(axis=(-2, -1), keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=(-2, -1), keepdims=True) + 1e-6)


@replaceable("DeepScaleAndShift", "(c,m,n),(m,c),(m,c)->(c,m,n)")
def scale_and_shift(image: Value, scale: Value, shift: Value) -> Value:
    return image * scale.mT[..., None] + shift.mT[..., None]


@replaceable("DeepConcatenate", "(k,m,n)->(k*k-k,m,2*n)")
def ordered_pairs(stack: Value) -> Value:
    left, right = np.nonzero(~np.eye(stack.shape[-3], dtype=bool))
    return side_by_side(stack[..., left, :, :], stack[..., right, :, :])


@replaceable("DeepPairwiseAttention", "(k,m,n),(1,n)->(k,1,m)")
def pairwise_attention(stack: Value, weights: Value) -> Value:
    return matmul(weights[..., None, :, :], stack.mT)


@replaceable("DeepMatrixElementwiseMultiplySum", "(k,m,n),(k,1,m)->(m,n)")
def weighted_sum(stack: Value, weights: Value) -> Value:
    return (stack * weights.mT).sum(axis=-3)


@replaceable("MatrixMultiplyAndSum", "(m,k),(c,k,n)->(1,c)")
def sums_of_products(x: Value, stack: Value) -> Value:
    # The sum of a product needs only the column sums of one factor and the row sums of the other.
    return matmul(x.sum(axis=-2, keepdims=True), stack.sum(axis=-1).mT)
