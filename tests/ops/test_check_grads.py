import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.testing import check_grads

X = np.array([0.3, -1.2, 0.8])


class Cube(pad.Operation):
    def __init__(self, rule):
        self.rule = rule

    def forward(self, x):
        self.save(x)
        return x**3

    def backward(self, grad, x):
        return grad * self.rule(x)


def cube(rule):
    return lambda x: Cube.apply(x, rule=rule)


@pytest.mark.parametrize("dtype", "fdFD")
def test_a_right_rule_passes_and_one_that_is_slightly_off_fails(dtype):
    x = (X + 0.5j if dtype in "FD" else X).astype(dtype)
    check_grads(cube(lambda x: 3 * x * x), (x,), order=3)
    error = 1.03 if dtype in "fF" else 1.00001
    with pytest.raises(AssertionError, match=r"order 1 in args\[0\]"):
        check_grads(cube(lambda x: 3 * error * x * x), (x,))


def test_a_function_that_computes_in_single_precision():
    check_grads(lambda x: np.tanh(x.astype(np.float32)), (X,))
    with pytest.raises(AssertionError):
        check_grads(lambda x: cube(lambda x: 3.2 * x * x)(x.astype(np.float32)), (X,))


def test_a_rule_that_is_right_only_to_first_order():
    function = cube(lambda x: 3 * x * (x.detach() if isinstance(x, pad.Tensor) else x))
    check_grads(function, (X,), order=1)
    with pytest.raises(AssertionError, match="order 2"):
        check_grads(function, (X,))


def test_a_conjugated_rule_fails():
    with pytest.raises(AssertionError):
        check_grads(cube(lambda z: 3 * np.conj(z * z)), (X + 1j,))


def test_a_gradient_that_is_not_finite_fails():
    with pytest.raises(AssertionError, match="not finite"):
        check_grads(cube(lambda x: x * np.nan), (X,))


def test_the_message_names_the_nested_argument():
    def function(power, tree):
        return {"good": tree["a"] ** power, "bad": cube(lambda x: x)(tree["b"][1])}

    with pytest.raises(AssertionError, match=r"args\[1\]\['b'\]\[1\]"):
        check_grads(function, (2, {"a": 1.5, "b": [X, X]}))


def test_parameters_are_left_alone():
    w = pad.Parameter(X)
    check_grads(lambda x: np.tanh(x * w), (pad.Parameter(X),))
    assert w.grad is None


@pytest.mark.parametrize(
    ("function", "args", "order", "message"),
    [
        (np.exp, X, 1, "must be a tuple"),
        (np.exp, (3,), 1, "floating-point or complex"),
        (np.exp, (X,), 0, "at least 1"),
        (np.isnan, (X,), 1, "no floating-point result"),
    ],
)
def test_nothing_to_check_is_an_error(function, args, order, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_grads(function, args, order)


@pytest.mark.parametrize(
    ("dtype", "around"),
    [
        (np.float64, lambda y, x: 1e-12 * y),
        (np.float32, lambda y, x: 1e-6 * y),
        (np.float16, lambda y, x: y),
        (np.float64, lambda y, x: (y, 1e9 * x)),
    ],
)
def test_a_wrong_rule_does_not_hide_within_the_tolerances(dtype, around):
    x = X.astype(dtype)
    check_grads(lambda x: around(cube(lambda x: 3 * x * x)(x), x), (x,), order=1)
    with pytest.raises(AssertionError, match="order 1"):
        check_grads(lambda x: around(cube(lambda x: 3.5 * x * x)(x), x), (x,), order=1)


def test_a_function_with_no_finite_result_does_not_pass():
    with pytest.raises(AssertionError, match="no result is finite"):
        check_grads(lambda x: x + np.nan, (X,))
