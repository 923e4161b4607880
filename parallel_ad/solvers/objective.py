"""A function of nested parameters, in the form that `scipy.optimize` takes."""

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array
from parallel_ad.compiler.jit import jit
from parallel_ad.core.mode import changed_mode, current_mode, no_grad
from parallel_ad.core.tensor import Parameter, Value, alias, unwrap
from parallel_ad.solvers.vectors import VectorLayout, as_arguments, joined
from parallel_ad.transforms.jacobians import hessian, hvp, jacobian
from parallel_ad.transforms.reverse import value_and_grad
from parallel_ad.transforms.signatures import Function
from parallel_ad.trees import Tree


class Objective:
    """`fun(parameters, *args)` and its derivatives, as compiled functions of one float64 vector.

    `x0` is a dict, list or tuple of real arrays, or one array. `fun` returns a scalar, or any
    arrays of residuals or constraints. Each method is compiled when it is first called.
    """

    def __init__(self, fun: Function, x0: Tree, args: object = ()) -> None:
        with no_grad():
            self._layout = layout = VectorLayout(x0, "Objective: x0")
        if layout.dtype.kind == "c":
            raise TypeError("Objective needs real parameters: give real and imaginary parts.")
        extra, leaves = as_arguments(args), trees.flatten(x0)[0]

        def of_vector(x: Value) -> Value:
            nested = layout.nested(x)
            parts = trees.flatten(nested)[0]
            # A list of scalars has become one vector.
            pairs = zip(leaves, parts if len(parts) == len(leaves) else nested, strict=True)
            stand_ins = {id(old): alias(new) for old, new in pairs if isinstance(old, Parameter)}
            with changed_mode(stand_ins={**(current_mode().stand_ins or {}), **stand_ins}):
                y = joined(fun(nested, *extra))
            if y.dtype.kind == "c":
                raise TypeError("Objective: fun must return real numbers, not complex ones.")
            return y.reshape(-1) if y.ndim else y

        #: The starting point, as a vector.
        self.x0 = _for_scipy(layout.start)
        self._fun, self._both = jit(of_vector), jit(value_and_grad(of_vector))
        self._jac, self._hess = jit(jacobian(of_vector)), jit(hessian(of_vector))
        self._hessp = jit(hvp(of_vector))

    def _run(self, compiled: Function, *given: Array) -> Tree:
        vectors = [np.asarray(x, self._layout.dtype) for x in given]
        if wrong := [x.shape for x in vectors if x.shape != self.x0.shape]:
            raise ValueError(f"Objective takes vectors of shape {self.x0.shape}, not {wrong[0]}.")
        with no_grad():
            return compiled(*vectors)

    def fun(self, x: Array) -> Array:
        return _for_scipy(self._run(self._fun, x))

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        """For `minimize(..., jac=True)`."""
        value, gradient = self._run(self._both, x)
        return _for_scipy(value), _for_scipy(gradient)

    def jac(self, x: Array) -> Array:
        """The gradient of a scalar, or the Jacobian with a row for each residual."""
        return _for_scipy(self._run(self._jac, x))

    def hess(self, x: Array) -> Array:
        return _for_scipy(self._run(self._hess, x))

    def hessp(self, x: Array, p: Array) -> Array:
        return _for_scipy(self._run(self._hessp, x, p))

    def nested(self, x: Array) -> Tree:
        """A vector, such as a result's `x`, nested like the parameters."""
        return self._run(lambda vector: self._layout.nested(vector.copy()), x)

    def vector(self, nested: Tree) -> Array:
        """The inverse of `nested`, for bounds and scales. A number fills a whole array."""
        with no_grad():
            return _for_scipy(self._layout.vector(nested, "Objective: the values", broadcast=True))


def _for_scipy(value: Value) -> Array:
    return np.array(unwrap(value), np.float64)[()]
