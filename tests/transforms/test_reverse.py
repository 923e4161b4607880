from collections import namedtuple

import numpy as np
import pytest

import parallel_ad as pad

Point = namedtuple("Point", "x y")


def test_gradients_are_nested_like_their_arguments():
    def f(p, scale):
        return scale * (p["w"].sum() + p["rest"][0].x * p["rest"][0].y)

    p = {"w": np.ones(2, np.float32), "rest": [Point(2.0, 3.0), None], "unused": np.ones(1)}
    value, (found, in_scale) = pad.value_and_grad(f, (0, -1))(p, 2.0)
    assert (value, in_scale, found["rest"]) == (16, 8, [Point(6, 4), None])
    assert type(found["rest"][0]) is Point and isinstance(in_scale, float)
    np.testing.assert_array_equal(found["w"], np.float32([2, 2]), strict=True)
    np.testing.assert_array_equal(found["unused"], np.zeros(1), strict=True)


def test_aux_comes_back_as_arrays():
    f = pad.value_and_grad(lambda x: (x.sum(), {"twice": 2 * x, "note": "hi"}), has_aux=True)
    (_, aux), _ = f(np.ones(2))
    assert type(aux["twice"]) is np.ndarray and aux["note"] == "hi"


def test_any_order():
    derivative = np.exp
    f = lambda x: x * derivative(x)  # noqa: E731
    for order in range(1, 6):
        f = pad.grad(f)
        assert f(0.0) == pytest.approx(order)


def test_levels_are_not_confused():
    assert pad.grad(lambda x: x * pad.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert pad.grad(lambda x: x * pad.grad(lambda y: x * y)(x))(3.0) == 6
    assert pad.grad(lambda x: pad.grad(lambda y: x)(x) + 0 * x)(3.0) == 0


def test_a_closed_over_parameter_gives_tensors_and_gets_no_grad():
    w = pad.Parameter(3.0)
    gradient = pad.grad(lambda x: w * x * x)
    slope = gradient(2.0)
    assert isinstance(slope, pad.Tensor) and w.grad is None
    slope.backward()
    assert w.grad == 4
    with pad.no_grad():
        assert gradient(2.0) == 12 and isinstance(gradient(2.0), float)


def test_only_its_own_nodes_are_freed():
    w = pad.Parameter(3.0)
    square = w * w
    with pad.no_grad():
        assert pad.grad(lambda x: x * square)(1.0) == 9
        assert pad.grad(lambda x: x * x)(square) == 18
    square.backward()
    assert w.grad == 6


def test_a_pullback_can_be_reused_after_its_value_is_changed():
    value, pullback = pad.vjp(lambda x, y: {"e": np.exp(x), "s": x + y}, np.zeros(2), 1.0)
    value["e"][:] = 0
    for _ in range(2):
        in_x, in_y = pullback({"s": np.ones(2), "e": np.array([1.0, 2.0])})
        assert (in_x.tolist(), in_y) == ([2, 3], 2)


def test_gradients_share_nothing():
    for x in (np.ones(2), pad.Parameter(np.ones(2))):
        first, second = pad.grad(lambda a, b: ((a + b) ** 2).sum(), (0, 1))(x, x)
        first *= 0
        assert second.tolist() == [4, 4]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pad.grad(np.exp)(1), TypeError, "float"),
        (lambda: pad.grad(np.exp)(np.ones(2)), TypeError, "jacobian"),
        (lambda: pad.grad(lambda x: 1j * x)(1.0), TypeError, "complex"),
        (lambda: pad.grad(lambda x: (x, x))(1.0), TypeError, "has_aux"),
        (lambda: pad.grad(lambda x: None)(1.0), TypeError, "NoneType"),
        (lambda: pad.grad(np.exp, 1)(1.0), TypeError, "argnums"),
        (lambda: pad.grad(np.exp, (0, -1))(1.0), ValueError, "twice"),
        (lambda: pad.vjp(np.exp, np.ones(2))[1](np.ones(3)), ValueError, "shape"),
        (lambda: pad.grad(lambda x: (x * x).backward())(1.0), pad.GraphError, "pad.grad"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()
