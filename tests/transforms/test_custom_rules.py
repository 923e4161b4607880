"""custom_vjp and custom_jvp. Each rule here differs from its function's own derivative."""

import pickle

import numpy as np
import pytest
from scipy import special
from ways import ways

import parallel_ad as pad

X = np.array([0.3, -1.2, 2.0])


def by_vjp(function, slope):
    """`function`, with the slope `slope(x, y)`. The rule calls it again, as is usual."""
    f = pad.custom_vjp(function)
    f.defvjp(lambda x: (y := f(x), (x, y)), lambda saved, g: (g * slope(*saved),))
    return f


def by_jvp(function, slope):
    f = pad.custom_jvp(function)
    f.defjvp(lambda xs, ts: (y := f(*xs), ts[0] * slope(*xs, y)))
    return f


both = pytest.mark.parametrize("ruled", [by_vjp, by_jvp])
compiled_or_not = pytest.mark.parametrize("compile", [lambda f: f, pad.jit], ids=["eager", "jit"])
PLACES = {
    "alone": lambda f: f,
    "vmap": pad.vmap,
    "scan": lambda f: lambda x: pad.scan(lambda _, v: (None, f(v)), None, x)[1],
    "while": lambda f: (
        lambda x: pad.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]
    ),
    "cond in vmap": lambda f: pad.vmap(lambda v: pad.cond(v > 0, f, f, v)),
    "checkpoint": pad.checkpoint,
    "inner jit": pad.jit,
}


@both
@compiled_or_not
@pytest.mark.parametrize("place", PLACES)
def test_the_rule_serves_every_mode_and_order(ruled, compile, place, only_traced):
    # With y' = x y, the next derivatives are (1 + x**2) y and (3 x + x**3) y.
    f, y = PLACES[place](ruled(np.sin, lambda x, y: x * y)), np.sin(X)

    def backward(f):
        return pad.grad(lambda x: f(x).sum())

    def forward(f):
        return lambda x: pad.jvp(f, (x,), (np.ones(3),))[1]

    def derivatives(x):
        second = [backward(backward(f)), forward(backward(f)), forward(forward(f))]
        return [g(x) for g in (f, backward(f), forward(f), *second[: 1 if place == "while" else 3])]

    for found, factor in zip(compile(derivatives)(X), [1, X, X, *[1 + X**2] * 3], strict=False):
        np.testing.assert_allclose(found, factor * y)
    if place == "scan":
        np.testing.assert_allclose(compile(backward(backward(backward(f))))(X), (3 * X + X**3) * y)


@both
def test_a_rule_in_a_loop_needs_no_python(ruled, only_traced):
    f = ruled(lambda x: np.sin(x), lambda x, y: np.clip(x, -0.1, 0.1))
    gradient = pad.jit(pad.grad(lambda x: pad.fori_loop(0, 3, lambda _, c: f(c), x)))
    np.testing.assert_allclose([gradient(np.array(1.0)) for _ in range(4)], 1e-3)
    assert ways(gradient).replayed
    assert "Python" not in gradient.plan(np.array(1.0))


@both
@compiled_or_not
def test_rules_close_over_traced_values(ruled, compile, only_traced):
    def slope(x, scale):
        return pad.grad(ruled(np.sin, lambda x, y: scale * x))(x)

    found = compile(pad.vmap(slope))(X, X + 1)
    np.testing.assert_allclose(found, X * (X + 1))
    np.testing.assert_allclose(compile(pad.grad(slope, 1))(2.0, 3.0), 2.0)


@both
@compiled_or_not
def test_what_a_function_closes_over_gets_its_own_gradient(ruled, compile, only_traced):
    def f(x, a):
        return ruled(lambda x: np.sin(a * x), lambda x, y: 10 * a)(x)

    np.testing.assert_allclose(compile(pad.grad(f, (0, 1)))(2.0, 3.0), [30, 2 * np.cos(6)])
    np.testing.assert_allclose(compile(pad.jacfwd(f, (0, 1)))(2.0, 3.0), [30, 2 * np.cos(6)])
    mixed = compile(pad.grad(pad.grad(f, 1), 0))(2.0, 3.0)
    np.testing.assert_allclose(mixed, np.cos(6) - 6 * np.sin(6))


@both
@compiled_or_not
def test_a_second_derivative_goes_both_through_the_rule_and_into_it(ruled, compile):
    def loss(x, a):
        return (ruled(lambda x: np.sin(a) * x, lambda x, y: 3.0)(x) ** 2).sum()

    found = compile(pad.grad(lambda a: pad.grad(loss, 1)(X, a)))(0.4)
    assert found == pytest.approx(2 * np.cos(0.8) * (X @ X))


@both
@compiled_or_not
def test_parameters_and_backward(ruled, compile, only_traced):
    w = pad.Parameter(X)
    rounded = ruled(np.floor, lambda x, y: 1.0)
    loss = compile(lambda: (rounded(w) ** 2).sum())
    for _ in range(4):
        loss().backward()
    np.testing.assert_allclose(w.grad, 8 * np.floor(X))


@both
def test_a_replay_sees_what_the_rule_reads(ruled):
    settings = {"slope": 2.0}
    gradient = pad.jit(pad.grad(ruled(np.sin, lambda x, y: settings["slope"])))
    assert [gradient(np.array(1.0)) for _ in range(4)] == [2] * 4
    assert ways(gradient).replayed
    settings["slope"] = 5.0
    assert gradient(np.array(1.0)) == 5


def test_a_replay_sees_a_new_rule():
    gradient = pad.jit(pad.grad(f := by_jvp(np.sin, lambda x, y: 2.0)))
    assert [gradient(np.array(1.0)) for _ in range(4)] == [2] * 4
    f.defjvps(lambda t, y, x: 3 * t)
    assert gradient(np.array(1.0)) == 3


@both
@compiled_or_not
def test_code_that_takes_no_tensors(ruled, compile):
    f = ruled(
        lambda x: special.struve(0, np.asarray(x)), lambda x, y: special.struve(1, np.asarray(x))
    )
    np.testing.assert_allclose(compile(pad.grad(lambda x: f(x).sum()))(X), special.struve(1, X))
    np.testing.assert_allclose(compile(pad.vmap(pad.jacfwd(f)))(X), special.struve(1, X))


@compiled_or_not
def test_containers_defaults_and_arguments_without_gradient(compile, only_traced):
    @lambda f: pad.custom_vjp(f, nondiff_argnames=["how"])
    def f(p, how, count=2, unused=None):
        return {"y": how(p["a"]) * p["b"] * count, "index": np.argmax(p["a"])}

    def backward(how, residuals, g):
        assert (how, residuals, g["index"]) == (np.sin, "any", None)
        return {"a": 7 * g["y"], "b": None}, None, None

    f.defvjp(lambda *args: (f(*args), "any"), backward)
    found = compile(pad.grad(lambda p: f(p, how=np.sin)["y"].sum()))({"a": X, "b": 2.0})
    assert (found["a"].tolist(), found["b"]) == ([7] * 3, 0)


@pad.custom_jvp
def product(a, b):
    return a * b


product.defjvps(lambda t, y, a, b: 2 * t * b, None)


@compiled_or_not
def test_a_rule_may_apply_its_function_to_tangents(compile, only_traced):
    solve = pad.custom_jvp(lambda a, b: np.linalg.solve(a, b))
    solve.defjvp(lambda xs, ts: (y := solve(*xs), solve(xs[0], ts[1] - ts[0] @ y)))

    def loss(solve, x):
        return pad.fori_loop(0, 2, lambda _, y: solve(np.diag(x) + 4, y), x).prod()

    for transform in pad.grad, pad.jacfwd, pad.hessian:
        found = compile(transform(lambda x: loss(solve, x)))(X)
        np.testing.assert_allclose(found, transform(lambda x: loss(np.linalg.solve, x))(X))


@compiled_or_not
@pytest.mark.parametrize("bend", [lambda g: np.clip(g, -9, 9), lambda g: g / np.sqrt(g @ g)])
def test_forward_mode_refuses_a_bwd_that_is_not_linear(compile, bend):
    f = pad.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (bend(g),))
    with pytest.raises(TypeError, match="bwd must be linear"):
        compile(lambda x: pad.jvp(f, (x,), (x,)))(X)


@compiled_or_not
def test_a_rule_may_solve_by_steps_that_are_not_linear(compile):
    def solve(b):
        def descend(y):
            rest = b - scales * y
            return y + rest * (rest @ rest) / (rest @ (scales * rest))

        return pad.while_loop(lambda y: abs(b - scales * y).max() > 1e-9, descend, 0 * b)

    scales, f, g = np.array([1.0, 1.1, 1.3]), pad.custom_vjp(solve), pad.custom_jvp(solve)
    f.defvjp(lambda b: (solve(b), None), lambda _, grad: (solve(grad),))
    g.defjvp(lambda xs, ts: (solve(*xs), solve(*ts)))
    found = compile(lambda x: (pad.jvp(f, (x,), (x,))[1], pad.vjp(g, x)[1](x)[0]))(X)
    np.testing.assert_allclose(found, [X / scales] * 2, 1e-5)


def test_an_assignment_to_a_result_or_an_argument_stays_there():
    def overwritten(y):
        y[0] = 4
        return y

    def total(x):
        y = x * 1
        overwritten(pad.stop_gradient(y))
        overwritten(pad.cond(x[0] > 0, lambda: y, lambda: -y))
        overwritten(by_vjp(lambda x: x, np.multiply)(y))
        by_vjp(overwritten, np.multiply)(y)
        pad.scan(lambda _, row: (None, overwritten(row)), None, y[None])
        return y.sum()

    found = total(X), pad.jit(total)(X), pad.value_and_grad(total)(X)[0]
    np.testing.assert_allclose(found, X.sum())


def test_defjvps_and_pickles():
    assert pickle.loads(pickle.dumps(product)) is product
    assert pad.grad(product, (0, 1))(3.0, 5.0) == (10, 0)
    assert pad.jvp(product, (3.0, 5.0), (1.0, 1.0)) == (15, 10)


@compiled_or_not
@both
def test_a_holomorphic_rule_is_written_as_for_real_numbers(ruled, compile):
    def gradient(f):
        return compile(pad.grad(lambda z: abs(f(z) + 1j).sum()))(X + 0.5j)

    np.testing.assert_allclose(gradient(ruled(np.sin, lambda x, y: np.cos(x))), gradient(np.sin))


def test_each_rule_of_a_python_loop_keeps_its_own_values():
    def f(x):
        for scale in 2.0, 3.0:
            same = pad.custom_jvp(lambda x: x)
            same.defjvp(lambda xs, ts: (xs[0], scale * ts[0]))  # noqa: B023
            x = same(x)
        return x

    assert pad.grad(f)(1.0) == pad.jvp(f, (1.0,), (1.0,))[1] == pad.jit(pad.grad(f))(1.0) == 6


@compiled_or_not
def test_stop_gradient(compile):
    def f(x):
        fixed = pad.stop_gradient({"x": x, "name": "kept"})
        assert fixed["name"] == "kept"
        return x * fixed["x"] ** 2

    assert compile(pad.grad(f))(3.0) == compile(pad.jacfwd(f))(3.0) == 9
    assert compile(pad.hessian(f))(3.0) == 0


@compiled_or_not
@pytest.mark.parametrize(
    ("kind", "rules", "error", "message"),
    [
        (pad.custom_vjp, (), TypeError, "no rule yet"),
        (pad.custom_vjp, (np.sin, None), TypeError, "fwd must return a pair"),
        (pad.custom_vjp, (lambda x: (x, x), lambda x, g: g), TypeError, "must return a tuple"),
        (pad.custom_vjp, (lambda x: (x, x), lambda x, g: (g[0],)), ValueError, "has shape"),
        (pad.custom_jvp, (lambda xs, ts: ts[0],), TypeError, "must return a pair"),
        (pad.custom_jvp, (lambda xs, ts: (xs[0], ts[0] ** 2),), TypeError, "must be linear"),
        (pad.custom_jvp, (lambda xs, ts: (xs[0], abs(ts[0])),), TypeError, "must be linear"),
    ],
)
def test_bad_rules(compile, kind, rules, error, message):
    f = kind(np.sin)
    if rules:
        getattr(f, f"def{kind.__name__[-3:]}")(*rules)
    with pytest.raises(error, match=message):
        compile(pad.grad(lambda x: f(x).sum()))(X)
