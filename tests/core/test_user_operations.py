import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.testing.gradients import check_grads

RNG = np.random.default_rng(0)


class Product(pad.Operation):
    def forward(self, a, b):
        self.save(a, b)
        return a @ b

    def backward(self, grad, a, b):
        return lambda: grad @ b.T, lambda: a.T @ grad


class Exp(pad.Operation):
    def __init__(self, rate=1.0):
        self.rate = rate

    def forward(self, x):
        y = np.exp(self.rate * x)
        self.save(y)
        return y

    def backward(self, grad, y):
        return self.rate * grad * y


def with_rule(rule, forward=lambda *inputs: sum(inputs)):
    methods = {"forward": lambda _, *x: forward(*x), "backward": lambda _, grad: rule(grad)}
    return type("Custom", (pad.Operation,), methods).apply


@pytest.mark.parametrize("unit", [1, 1 + 0.5j])
def test_one_rule_serves_every_order_and_complex_numbers(unit):
    a, b = RNG.normal(size=(2, 2, 2)) * unit
    check_grads(lambda a, b: Exp.apply(Product.apply(a, b), rate=0.3), (a, b), order=3)
    check_grads(lambda a: Product.apply(a, a), (a,), order=2)


def test_arrays_in_give_arrays_out():
    assert type(Exp.apply(np.zeros(2))) is np.ndarray


def test_a_function_entry_runs_only_if_its_gradient_is_needed():
    add = with_rule(lambda grad: (lambda: 1 / 0, lambda: grad))
    assert pad.grad(lambda x: add(2.0, x))(1.0) == 1


def test_broadcasts_and_dtypes_are_undone_outside_the_rule():
    add = with_rule(lambda grad: (grad, None))
    x = np.ones((3, 1), np.float32)
    found, nothing = pad.grad(lambda x, y: add(x, y).sum(), (0, 1))(x, np.ones((2, 3, 4)))
    np.testing.assert_array_equal(found, 8 * x, strict=True)
    assert not nothing.any()


def test_several_outputs():
    seen = []
    split = with_rule(lambda g: seen.append(g) or g[0] + 2 * g[1], lambda x: (x, 2 * x, x.argmax()))
    assert pad.grad(lambda x: split(x)[1].sum())(np.ones(2)).tolist() == [2, 2]
    assert seen[0][0].tolist() == [0, 0] and seen[0][2] is None


def test_a_saved_intermediate_gives_first_derivatives_only():
    class Sine(pad.Operation):
        def forward(self, x):
            self.save(np.cos(x))
            return np.sin(x)

        def backward(self, grad, slope):
            return grad * slope

    assert pad.grad(Sine.apply)(0.0) == 1
    assert pad.jvp(Sine.apply, (0.0,), (2.0,))[1] == 2
    with pytest.raises(pad.GraphError, match="Sine twice"):
        pad.hessian(Sine.apply)(0.0)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda grad: (grad, grad), "Custom.backward returned 2 gradients for 1"),
        (lambda grad: np.ones(5), r"Custom.backward .* shape \(5,\)"),
        (lambda grad: grad.__imul__(2), "read-only"),
    ],
)
def test_a_faulty_rule_raises_and_commits_nothing(rule, message):
    w = pad.Parameter(np.ones(2))
    with pytest.raises(ValueError, match=message):
        (with_rule(rule)(w) + w).backward()
    assert w.grad is None


def test_a_rule_cannot_change_a_shared_gradient_in_a_differentiated_pass():
    double = with_rule(lambda grad: grad.__imul__(2), lambda x: 2 * x)

    def f(x):
        return ((double(x) + x) ** 2 + (x + double(x)) ** 2).sum()

    assert pad.grad(f)(pad.Parameter([1.0])).tolist() == [36]


def test_a_rule_may_use_a_transform():
    class Softplus(pad.Operation):
        def forward(self, x):
            self.save(x)
            return np.log(1 + np.exp(x))

        def backward(self, grad, x):
            return pad.vjp(lambda x: np.log(1 + np.exp(x)), x)[1](grad)

    check_grads(Softplus.apply, (RNG.normal(size=3),), order=3)


def test_jit_gives_each_call_a_fresh_node_and_arrays():
    calls = []

    class Spy(Exp):
        def backward(self, grad, y):
            calls.append((self, type(grad), type(y)))
            return super().backward(grad, y)

    compiled = pad.jit(pad.grad(lambda x: Spy.apply(x, rate=2.0).sum()))
    for x in RNG.normal(size=(3, 2)):
        np.testing.assert_allclose(compiled(x), 2 * np.exp(2 * x))
    assert len({id(node) for node, *_ in calls}) == len(calls) >= 3
    assert {kind for _, *kinds in calls for kind in kinds} == {np.ndarray}
