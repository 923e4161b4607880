"""A user's Operation that hands values to its rule outside the graph."""

import time
import types

import numpy as np
import pytest

import parallel_ad as pad

X, STASH = np.array([0.5, -2.0]), {}


def square(keep, fetch, setup=lambda self: None):
    def forward(self, x):
        keep(self, x)
        return x * x

    def backward(self, grad, *saved):
        return 2 * grad * fetch(self, *saved)

    methods = {"__init__": setup, "forward": forward, "backward": backward}
    return type("Square", (pad.Operation,), methods)


def in_a_closure():
    last = None

    class Square(pad.Operation):
        def forward(self, x):
            nonlocal last
            last = x
            return x * x

        def backward(self, grad):
            return 2 * grad * last

    return Square


def in_a_global():
    class Square(pad.Operation):
        def forward(self, x):
            STASH["slope"] = 2 * x
            return x * x

        def backward(self, grad):
            return grad * STASH["slope"]

    return Square


def in_a_workspace():
    workspace = np.zeros(2)
    return square(lambda _, x: np.copyto(workspace, x), lambda _: workspace)


def in_a_dict_on_self():
    class Square(pad.Operation):
        def __init__(self):
            self.cache = {}

        def forward(self, x):
            self.cache["slope"] = 2 * x
            return x * x

        def backward(self, grad):
            return grad * self.cache["slope"]

    return Square


KEEPERS = {
    "input": lambda: square(lambda self, x: setattr(self, "x", x), lambda self: self.x),
    "intermediate": lambda: square(lambda self, x: setattr(self, "y", x / 2), lambda s: 2 * s.y),
    "floats": lambda: square(lambda self, x: self.save(*x.tolist()), lambda _, *x: np.array(x)),
    "saved function": lambda: square(lambda self, x: self.save(lambda: x), lambda _, f: f()),
    "saved object": lambda: square(
        lambda self, x: self.save(types.SimpleNamespace(x=x)), lambda _, kept: kept.x
    ),
    "closure": in_a_closure,
    "global": in_a_global,
    "workspace": in_a_workspace,
    "dict": in_a_dict_on_self,
}
SECOND_ORDER = {
    "hessian": lambda f: pad.hessian(f)(X),
    "hvp": lambda f: np.stack([pad.hvp(f)(X, unit) for unit in np.eye(2)]),
    "reverse over forward": lambda f: pad.jacrev(pad.jacfwd(f))(X),
    "forward over reverse": lambda f: pad.jacfwd(pad.grad(f))(X),
    "jit outside": lambda f: pad.jit(pad.hessian(f))(X),
    "jit inside": lambda f: pad.hessian(pad.jit(f))(X),
    "jit between": lambda f: pad.jacobian(pad.jit(pad.grad(f)))(X),
}


@pytest.mark.parametrize("way", SECOND_ORDER)
@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_second_derivative_is_refused(keeper, way):
    kind = KEEPERS[keeper]()
    for _ in range(2):  # The second run finds what the first left.
        with pytest.raises(pad.GraphError, match=r"Square twice.*on `self`"):
            SECOND_ORDER[way](lambda x: (kind.apply(x) * x).sum())


@pytest.mark.parametrize("keeper", KEEPERS)
def test_first_derivatives_are_right_in_both_modes(keeper):
    apply = KEEPERS[keeper]().apply
    for jacobian in pad.jacrev(apply), pad.jacfwd(apply), pad.jit(pad.jacfwd(apply)):
        np.testing.assert_array_equal(jacobian(X), np.diag(2 * X))
    np.testing.assert_array_equal(pad.jvp(apply, (X,), (np.ones(2),))[1], 2 * X)


@pytest.mark.parametrize("way", SECOND_ORDER)
def test_constants_and_masks_on_self_serve_every_order(way):
    weights = np.array([3.0, 5.0])

    class MeanSquareOfPositives(pad.Operation):
        def forward(self, x):
            self.scale, self.mask, self.shape = 1 / len(x), x > 0, x.shape
            self.save(x)
            return self.scale * (weights * self.mask * x * x).sum()

        def backward(self, grad, x):
            return 2 * self.scale * grad * weights * self.mask * x

    np.testing.assert_array_equal(SECOND_ORDER[way](MeanSquareOfPositives.apply), np.diag([3, 0]))


@pytest.mark.parametrize("way", SECOND_ORDER)
def test_an_input_with_no_gradient_may_stay_on_self(way):
    class Weighted(pad.Operation):
        def forward(self, x, weights, factor):
            self.weights, self.factor = weights, factor
            self.save(x)
            return factor * (weights * x * x).sum()

        def backward(self, grad, x):
            return 2 * self.factor * grad * self.weights * x, None, None

    found = SECOND_ORDER[way](lambda x: Weighted.apply(x, np.array([3.0, 5]), 0.5))
    np.testing.assert_array_equal(found, np.diag([3, 5]))


@pytest.mark.parametrize("way", SECOND_ORDER)
def test_what_the_rule_does_not_read_may_stay_on_self(way):
    times = []

    class Logged(pad.Operation):
        def forward(self, x):
            self.x, self.peak = x, x.max()
            times.append(time.perf_counter())
            self.save(x)
            return (x * x).sum()

        def backward(self, grad, x):
            times.append(time.perf_counter())
            return (2 * grad * x).reshape(self.x.shape)

    np.testing.assert_array_equal(SECOND_ORDER[way](Logged.apply), 2 * np.eye(2))


def test_a_function_on_self_may_read_any_attribute():
    class Square(pad.Operation):
        def forward(self, x):
            self.x, self.slope = x, lambda: 2 * self.x
            return x * x

        def backward(self, grad):
            return grad * self.slope()

    with pytest.raises(pad.GraphError, match="Square twice"):
        pad.hessian(lambda x: Square.apply(x).sum())(X)


def test_an_input_on_self_may_be_refilled_before_backward():
    x = pad.Tensor(array := X.copy(), requires_grad=True)
    y = KEEPERS["input"]().apply(x)
    array[:] = 0
    y.backward()
    np.testing.assert_array_equal(x.grad, 2 * X)
