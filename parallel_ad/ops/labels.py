"""The log-probability of each row's label, which stores none of the other classes'."""

from typing import Any

import numpy as np

from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.blocks import Block, Workspace
from parallel_ad.kernels.labels import over_labels
from parallel_ad.ops.batching import Batched, all_batched
from parallel_ad.ops.elementwise import mutual_chain
from parallel_ad.ops.fused import Fused
from parallel_ad.ops.normalization import Softmax, SoftmaxGrad


class LabelLogProbability(Fused):
    """For logits (rows, classes), and a label in int64 for each row."""

    def compute(self, space: Workspace, *inputs: Block) -> Any:
        return over_labels(space, *inputs)

    def backward(self, grad: Value, x: Value, labels: Value, *_: Value) -> Gradients:
        return LabelLogProbabilityGrad.apply(x, labels, grad), None

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        members = all_batched(batched, inputs)
        size, rows = members[1].shape
        y = self.again(*(x.reshape(size * rows, *x.shape[2:]) for x in members))
        return y.reshape(size, rows, *y.shape[1:])


class LabelLogProbabilityGrad(LabelLogProbability):
    """A third input, a number for each row, times the slopes in that row's logits."""

    def backward(self, grad: Value, x: Value, labels: Value, *factors: Value) -> Gradients:
        def in_factors() -> Value:
            slopes = self.apply(x, labels, np.ones(labels.shape, x.dtype))
            return mutual_chain(grad, slopes).sum(axis=1)

        def in_x() -> Value:
            return -SoftmaxGrad.apply(mutual_chain(grad, factors[0][:, None]), Softmax.apply(x))

        return in_x, None, in_factors
