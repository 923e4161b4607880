"""Exponentials, logarithms and roots."""

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.ops.elementwise import SavesInputs, SavesOutput, chain, chain_divide


class Exp(SavesOutput, ufunc=np.exp):
    def backward(self, grad: Value, y: Value) -> Value:
        return chain(grad, y)


class Log(SavesInputs, ufunc=np.log):
    def backward(self, grad: Value, x: Value) -> Value:
        return chain_divide(grad, x)


class Sqrt(SavesOutput, ufunc=np.sqrt):
    def backward(self, grad: Value, y: Value) -> Value:
        return chain_divide(grad, 2 * y)


class Tanh(SavesOutput, ufunc=np.tanh):
    def backward(self, grad: Value, y: Value) -> Value:
        return chain(grad, 1.0 - y * y)
