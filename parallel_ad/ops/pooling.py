"""The maximum of each window of (samples, channels, *lengths)."""

import itertools
from types import EllipsisType

import numpy as np

from parallel_ad.arrays import Shape
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.blocks import Block, BlockKernel, Workspace
from parallel_ad.kernels.pooling import tiles_for, window_max, window_max_grad
from parallel_ad.kernels.windows import Window, as_image, channels_last, grid_of
from parallel_ad.ops.fused import PerSample
from parallel_ad.ops.reductions import summed


class _Pooling(PerSample):
    def __init__(self, windows: tuple[Window, ...]) -> None:
        self.windows = windows

    def _run(
        self, space: Workspace[Block], kernel: BlockKernel, shape: Shape, *inputs: Block
    ) -> Block:
        """The kernel's result, of this shape. The windows slide over the first input."""
        out = space.empty((*shape[:2], *as_image(shape[2:])), inputs[0].dtype, (0, 2, 3, 1))
        images = [channels_last(space, y, shape[1:2]) for y in inputs]
        space.run(tiles_for(kernel, inputs[0].shape, self.windows), images, out)
        return space.reshaped(out, shape)


class MaxPool(_Pooling):
    saves_outputs = True

    def compute(self, space: Workspace[Block], x: Block) -> Block:
        shape = x.shape[:2] + grid_of(x.shape[2:], self.windows)
        return self._run(space, window_max, shape, x)

    def backward(self, grad: Value, x: Value, y: Value) -> Gradients:
        return MaxPoolGrad.apply(grad, x, y, windows=self.windows)


class MaxPoolGrad(_Pooling):
    def compute(self, space: Workspace[Block], grad: Block, x: Block, y: Block) -> Block:
        return self._run(space, window_max_grad, x.shape, x, y, grad)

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
        taps: list[tuple[EllipsisType | slice, ...]] = list(itertools.product([...], *slices))
        return np.stack([x[tap] for tap in taps])
