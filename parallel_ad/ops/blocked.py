"""The base of the operations that run block kernels."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Builtin
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.blocks import EAGER, Block, Workspace
from parallel_ad.native import extension


class Blocked(Builtin):
    """`compute` serves both `forward` and `jit`. All floating-point inputs have one dtype."""

    cost = (
        0.0 if extension.kernel_dtypes else 10.0
    )  # The C kernels share their tiles out themselves.
    saves_outputs: ClassVar[bool] = False

    def compute(self, space: Workspace, *inputs: Block) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: Array) -> Any:
        # NumPy would align them too, but not keep their layout.
        result = self.compute(EAGER, *[x if x.flags.aligned else x.copy("K") for x in inputs])
        outputs = result if type(result) is tuple else (result,)
        self.save(*inputs, *outputs * self.saves_outputs)
        return result


def in_one_dtype(inputs: Sequence[Value]) -> list[Value]:
    """That of their result, in this machine's byte order."""
    dtype = np.result_type(*[x.dtype for x in inputs])
    return [x if x.dtype == dtype else x.astype(dtype) for x in inputs]
