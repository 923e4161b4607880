"""A check on values that also holds in compiled loops, where Python cannot look at them."""

from typing import Any, ClassVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.lookup import unless_failed, unless_unlike_python
from parallel_ad.ops.batching import Broadcasting


class UnlessFailed(Broadcasting):
    kernel: ClassVar[Kernel] = unless_failed

    def __init__(self, message: str) -> None:
        self.letters = np.frombuffer(message.encode(), np.uint8)
        self._name = message.split()[0].rstrip(":")

    def forward(self, x: Array, failed: Array) -> Any:
        return self.kernel.definition(x, failed, self.letters)

    def sketch(self, x: Array, failed: Array) -> Any:
        """While recording, the values may be placeholders."""
        return self.kernel.definition(x, np.zeros_like(failed), self.letters)

    def backward(self, grad: Value) -> Gradients:
        return grad, None


class UnlessUnlikePython(UnlessFailed):
    """For the int64 that stands for a Python int. It raises NumberError."""

    kernel = unless_unlike_python

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self._name = "int"


def unless(failed: Value, x: Value, message: str) -> Value:
    """`x`, or a RuntimeError where `failed`, which must broadcast to its shape."""
    return UnlessFailed.apply(x, failed, message=message)
