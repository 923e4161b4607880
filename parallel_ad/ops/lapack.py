"""The base of operations that are one call of a kernel in kernels/factors.py."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.kernels.blocks import Strided
from parallel_ad.kernels.factors import MAX_ELEMENTS
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.lu import load_lapack, run_lapack
from parallel_ad.ops.matrices import MatrixOperation
from parallel_ad.runtime import blas


class LapackCall(MatrixOperation):
    """The kernel takes the inputs from `first_read` on, all of one dtype, and then the flags."""

    kernel: ClassVar[Kernel]
    first_read: ClassVar[int] = 0
    flags: tuple[np.generic, ...] = ()
    #: The position of a result that is real even for a complex matrix.
    real_result: ClassVar[int | None] = None
    _uses_blas = False  # `call` limits BLAS itself: some routines start threads at any size.

    def core_shapes(self, rows: int, columns: int) -> Sequence[Shape]:
        """The shapes of the results for one matrix of the last input."""
        return [(rows, columns)]

    def result_dtype(self, position: int, given: DType) -> DType:
        return np.finfo(given).dtype if position == self.real_result else given

    def native_shapes(self, inputs: Sequence[Strided]) -> list[Shape] | None:
        """The shapes of the results, if the C kernel takes inputs of these shapes and dtypes."""
        last = inputs[-1]
        cores = self.core_shapes(*last.shape[-2:])
        largest = max(map(math.prod, [*cores, inputs[0].shape[-2:]]))
        if last.dtype.char not in "fdFD" or largest > MAX_ELEMENTS:
            return None
        batch = last.shape[:-2]
        if inputs[0].shape[:-2] != batch:
            batch = np.broadcast_shapes(inputs[0].shape[:-2], batch)
        return None if 0 in (*batch, *last.shape) else [batch + core for core in cores]

    def call(self, *inputs: Array) -> Any:
        load_lapack()
        if self.kernel.ufunc is None or not (shapes := self.native_shapes(inputs)):
            return blas.single_threaded(partial(self.kernel.definition, *inputs, *self.flags))
        dtype = inputs[0].dtype
        out = tuple([np.empty(x, self.result_dtype(k, dtype)) for k, x in enumerate(shapes)])
        run_lapack(self.kernel, (*inputs, *self.flags), out)
        return out if len(out) > 1 else out[0]


class SavesResults(LapackCall):
    def forward(self, *inputs: Array) -> Array | tuple[Array, ...]:
        results: Array | tuple[Array, ...] = self.call(*inputs[self.first_read :])
        self._saved = results if isinstance(results, tuple) else (results,)
        return results
