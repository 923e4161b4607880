"""Functions such as `abs` and `norm` at zero, where the gradient is 0 by convention.

The convention says nothing of the next derivative. `norm(x)**2` has the Hessian 2 I at zero, but
the chain rule sees only zero times an infinite curvature, so that gives NaN.
"""

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value, known
from parallel_ad.ops.batching import Batched, Broadcasting, aligned, all_batched
from parallel_ad.ops.elementwise import chain, chain_divide
from parallel_ad.ops.matrices import conj
from parallel_ad.ops.reach import Singular


class Marker(Broadcasting):
    """Returns its last input, and exists only for its rule. The compiler drops it."""

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        last = all_batched(batched, inputs)[-1]
        return self.again(*aligned((*batched[:-1], True), (*inputs[:-1], last)))


class UnknownSlope(Marker):
    """Inputs: a mask, some arguments and a gradient, whose derivative in them is NaN if masked."""

    def __init__(self, transposed: bool = False) -> None:
        self.transposed = transposed

    def forward(self, *inputs: Array) -> Array:
        self.save(*inputs)
        return inputs[-1].view()

    def across(self, direction: Value, *arguments: Value) -> Value:
        """The component of `direction` that leaves the kink. An override must be a projection."""
        return direction

    def backward(self, grad: Value, at: Value, *saved: Value) -> Gradients:
        *arguments, value = saved

        def in_argument() -> Value:
            zero = np.zeros((), grad.dtype)
            across = self.across(value if self.transposed else grad, *arguments)
            if self.transposed:  # The value is a tangent, so even a zero `grad` must give NaN.
                return np.where(at & (across != 0), grad * np.nan, zero)
            return self.across(chain(across, np.where(at, np.nan, zero)), *arguments)

        def in_value() -> Value:
            return self.apply(at, *arguments, grad, transposed=not self.transposed)

        return None, *[in_argument] * len(arguments), in_value


class Kinked(Singular):
    """An operation with a kink where the last value that it saved is zero."""

    #: Whether the result meets a nonlinear function before anything sums it.
    curved = False

    def may_be_singular(self, *saved: Value) -> bool:
        return (values := known(saved[-1])) is None or not values.all()

    def hides_curvature(self, at: Value, grad: Value) -> Value:
        """For a piecewise linear function: the kinks at which the loss may still have curvature.

        A gradient of zero suggests an outer function such as a square, even outside this graph.
        """
        return at if self.curved else at & (grad == 0)

    def marked(self, gradient: Value, at: Value, *arguments: Value) -> Value:
        """`gradient`, with a NaN derivative in `arguments` at the kinks `at`. Needs `reach`."""
        if self.reach is False:
            return gradient
        at = at if self.reach is True else at & self.reach
        return UnknownSlope.apply(at, *arguments, gradient)


class Length(Marker, Kinked):
    """Attaches the gradient to `(sum(abs(x)**order) / count)**(1 / order)`, as in `norm` and `std`.

    The inputs are `x`, `count` and that value, detached, with the summed axes kept.
    """

    _takes_scalars = True

    def __init__(self, order: float = 2.0) -> None:
        self.order = order

    def may_be_singular(self, *saved: Value) -> bool:
        return super().may_be_singular(*(saved[:1] if self.order < 2 else saved))

    def forward(self, x: Array, count: Array, length: Array) -> Array:
        self.save(x, count, y := np.asarray(length).view())
        return y

    def backward(self, grad: Value, x: Value, count: Value, y: Value) -> Gradients:
        at = y == 0
        grad, y = chain_divide(np.where(at, 0.0, grad), count), np.where(at, 1.0, y)
        if self.order == 2:
            in_x = chain(chain_divide(grad, y), conj(x))
        else:
            zero = x == 0
            share = (np.where(zero, 1.0, abs(x) / y)) ** (self.order - 1)
            in_x = chain(grad, conj(np.sign(x)) * share)
            # Below order 2, the curvature is infinite at any entry of zero.
            at = at | zero if self.order < 2 else at
        in_x = in_x if self.reach is None else self.marked(in_x, at, x)
        return in_x, lambda: chain(grad, y / -self.order), None
