"""The operators and ndarray methods of a Tensor, each a thin call into the registry."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parallel_ad.arrays import Shape, Value
from parallel_ad.graph.dispatch import IMPLEMENTATIONS, call_ufunc, implementation_of


def _binary(ufunc: np.ufunc) -> Callable[[Any, Value], Value]:
    return lambda self, other: IMPLEMENTATIONS[ufunc](self, other)


def _reflected(ufunc: np.ufunc) -> Callable[[Any, Value], Value]:
    return lambda self, other: IMPLEMENTATIONS[ufunc](other, self)


def _method(function: object) -> Callable[..., Value]:
    return lambda self, *args, **options: implementation_of(function)(self, *args, **options)


def _sequence(arguments: tuple[Any, ...]) -> Any:
    """Both `reshape(2, 3)` and `reshape((2, 3))` are allowed."""
    return arguments[0] if len(arguments) == 1 else arguments


class NumPyMethods:
    __slots__ = ()
    shape: Shape

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return implementation_of(function)(*args, **options)

    __add__, __radd__ = _binary(np.add), _reflected(np.add)
    __sub__, __rsub__ = _binary(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide), _reflected(np.divide)
    __pow__, __rpow__ = _binary(np.power), _reflected(np.power)
    __matmul__, __rmatmul__ = _binary(np.matmul), _reflected(np.matmul)
    __and__, __rand__ = _binary(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _binary(np.equal), _binary(np.not_equal)
    __hash__ = object.__hash__
    __neg__, __pos__ = _method(np.negative), _method(np.positive)
    __abs__, __invert__ = _method(np.absolute), _method(np.invert)
    __getitem__ = _method("__getitem__")

    sum, mean = _method(np.sum), _method(np.mean)
    max, min = _method(np.max), _method(np.min)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    any, all = _method(np.any), _method(np.all)
    dot, copy, astype = _method(np.dot), _method(np.copy), _method(np.astype)
    swapaxes, squeeze, ravel = _method(np.swapaxes), _method(np.squeeze), _method(np.ravel)
    conj = conjugate = _method(np.conjugate)
    real, imag = property(_method(np.real)), property(_method(np.imag))
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))

    def reshape(self, *shape: Any, **options: Any) -> Value:
        return IMPLEMENTATIONS[np.reshape](self, _sequence(shape), **options)

    def transpose(self, *axes: Any) -> Value:
        return IMPLEMENTATIONS[np.transpose](self, _sequence(axes) if axes else None)

    def flatten(self, order: str = "C") -> Value:
        return self.ravel(order).copy()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d Tensor")
        return self.shape[0]

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))
