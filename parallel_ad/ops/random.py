"""The operations behind `pad.random`."""

from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.kernel import on_workers
from parallel_ad.kernels.random import fraction_of, random_bits, random_fraction, threefry
from parallel_ad.ops.elementwise import Elementwise, chain
from parallel_ad.ops.kinks import Marker
from parallel_ad.ops.tail_integrals import gamma_quantile_slope


class RandomBits(Elementwise, ufunc=random_bits):
    """64 bits for each key and counter."""

    operand_dtype, scalar_dtypes = np.dtype(np.int64), "i"
    scalar = staticmethod(threefry)

    def forward(self, *inputs: Array) -> Any:
        routine: Any = self.ufunc
        return on_workers(routine.ufunc or routine.definition, *inputs)


class RandomFraction(RandomBits, ufunc=random_fraction):
    """A float64 from 0 up to 1 for each key and counter."""

    @staticmethod
    def scalar(key: Array, counter: Array) -> Any:
        return fraction_of(threefry(key, counter))


class GammaSample(Marker):
    """Inputs: a shape parameter, and a sample. It moves with that as a quantile would."""

    def forward(self, a: Array, sample: Array) -> Array:
        self.save(a, y := sample.view())
        return y

    def backward(self, grad: Value, a: Value, y: Value) -> Gradients:
        return lambda: chain(grad, gamma_quantile_slope(np.broadcast_to(a, y.shape), y)), None
