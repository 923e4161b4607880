"""The log-probability of each row's label, which stores none of the other classes'."""

import numpy as np

from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.blocks import Block, Workspace
from parallel_ad.kernels.channels import laid_out
from parallel_ad.kernels.labels import label_log_probability, label_log_probability_grad, tiles_for
from parallel_ad.ops.elementwise import mutual_chain
from parallel_ad.ops.fused import PerSample
from parallel_ad.ops.normalization import Softmax, SoftmaxGrad


class LabelLogProbability(PerSample):
    """For logits (rows, classes), and a label in int64 for each row."""

    def compute(self, space: Workspace[Block], x: Block, labels: Block, *grad: Block) -> Block:
        x = space.reshaped(laid_out(space, space.reshaped(x, (1, *x.shape)), last=False), x.shape)
        routine = label_log_probability_grad if grad else label_log_probability
        out = space.empty(x.shape if grad else labels.shape, x.dtype)
        space.run(tiles_for(routine, x.shape, x.dtype.itemsize), [x, labels, *grad], out)
        return out

    def backward(self, grad: Value, x: Value, labels: Value, *_: Value) -> Gradients:
        return LabelLogProbabilityGrad.apply(x, labels, grad), None


class LabelLogProbabilityGrad(LabelLogProbability):
    """The gradient in the logits. A third input is that of the results, a number for each row."""

    def backward(self, grad: Value, x: Value, labels: Value, *factors: Value) -> Gradients:
        def in_factors() -> Value:
            slopes = self.apply(x, labels, np.ones(labels.shape, x.dtype))
            return mutual_chain(grad, slopes).sum(axis=1)

        def in_x() -> Value:
            return -SoftmaxGrad.apply(mutual_chain(grad, factors[0][:, None]), Softmax.apply(x))

        return in_x, None, in_factors
