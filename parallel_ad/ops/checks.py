"""Checks on values that also run in compiled code, where Python cannot look at the values."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.lookup import unless_failed, unless_unlike_python
from parallel_ad.ops.batching import Broadcasting


class Checked(Broadcasting):
    """Returns its input, after calling `check` on it, which may raise."""

    def __init__(self, check: Callable[[Array], None], name: str) -> None:
        self.check, self._name = check, name

    def forward(self, x: Array) -> Array:
        self.check(x)
        return x.view()

    def sketch(self, x: Array) -> Array:
        """Replaces `forward` while recording, when the values may be placeholders."""
        return x.view()

    def backward(self, grad: Value) -> Gradients:
        return grad


class UnlessFailed(Broadcasting):
    """Returns `x`, or raises where `failed`. Unlike `Checked`, it needs no Python to run."""

    kernel: ClassVar[Kernel] = unless_failed

    def __init__(self, message: str) -> None:
        self.letters = np.frombuffer(message.encode(), np.uint8)
        self._name = message.split()[0].rstrip(":")

    def forward(self, x: Array, failed: Array) -> Any:
        return self.kernel.definition(x, failed, self.letters)

    def sketch(self, x: Array, failed: Array) -> Any:
        return self.kernel.definition(x, np.zeros_like(failed), self.letters)

    def backward(self, grad: Value) -> Gradients:
        return grad, None


class UnlessUnlikePython(UnlessFailed):
    """Raises NumberError where the int64 that stands for a Python int would differ from it."""

    kernel = unless_unlike_python

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self._name = "int"


def unless(failed: Value, x: Value, message: str) -> Value:
    """`x`, or a RuntimeError where `failed`, which must broadcast to its shape."""
    return UnlessFailed.apply(x, failed, message=message)
