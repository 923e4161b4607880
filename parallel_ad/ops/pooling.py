"""The maximum of each window of (samples, channels, *lengths)."""

import itertools
from typing import Any

import numpy as np

from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.blocks import Block, Workspace
from parallel_ad.kernels.pooling import max_pool, max_pool_grad
from parallel_ad.kernels.windows import Window, grid_of
from parallel_ad.ops.batching import Batched, all_batched
from parallel_ad.ops.fused import Fused
from parallel_ad.ops.reductions import summed


class _Pooling(Fused):
    def __init__(self, windows: tuple[Window, ...]) -> None:
        self.windows = windows

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        members = all_batched(batched, inputs)
        size, samples = members[0].shape[:2]
        y = self.again(*(x.reshape(size * samples, *x.shape[2:]) for x in members))
        return y.reshape(size, samples, *y.shape[1:])


class MaxPool(_Pooling):
    saves_outputs = True

    def compute(self, space: Workspace, *inputs: Block) -> Any:
        return max_pool(space, inputs[0], self.windows)

    def backward(self, grad: Value, x: Value, y: Value) -> Gradients:
        return MaxPoolGrad.apply(grad, x, y, windows=self.windows)


class MaxPoolGrad(_Pooling):
    def compute(self, space: Workspace, *inputs: Block) -> Any:
        grad, x, y = inputs
        return max_pool_grad(space, grad, x, y, self.windows)

    def backward(self, grad: Value, _: Value, x: Value, y: Value) -> Gradients:
        values, inside = self._taps(x), self._taps(np.ones((1, 1, *x.shape[2:]), bool))
        chosen = ((values == y) | (values != values)) & inside
        ties = np.maximum(summed(chosen.astype(grad.dtype), (0,)), 1)
        return summed(np.where(chosen, self._taps(grad), 0.0), (0,)) / ties, None, None

    def _taps(self, x: Value) -> Value:
        """What each tap of the window sees, with zeros for padding."""
        slices = [
            [
                slice(at, at + (count - 1) * w.stride + 1, w.stride)
                for at in range(0, w.span, w.dilation)
            ]
            for w, count in zip(self.windows, grid_of(x.shape[2:], self.windows), strict=True)
        ]
        x = np.pad(x, [(0, 0), (0, 0), *((w.before, w.after) for w in self.windows)])
        return np.stack([x[(..., *tap)] for tap in itertools.product(*slices)])
