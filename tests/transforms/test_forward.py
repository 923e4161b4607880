"""Forward mode: one sweep, in memory that does not grow with a loop's length."""

import gc
import tracemalloc

import numpy as np
import pytest
from scipy import special
from ways import ways

import parallel_ad as pad
from parallel_ad.transforms import tangents

X, V = np.random.default_rng(0).random((2, 2000))


def step(x):
    return x + 0.01 * np.sin(np.roll(x, 1) * x)


def in_python(n, x):
    for _ in range(n):
        x = step(x)
    return x


def with_forces(n, x):
    return pad.fori_loop(0, n, lambda _, x: x - 0.01 * pad.grad(lambda x: np.cos(x).sum())(x), x)


def counted(n, x):
    return pad.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, step(s[1])), (0, x))[1]


def scanned(n, x):
    return pad.scan(lambda x, _: (step(x), None), x, length=n)[0]


@pytest.mark.parametrize("loop", [in_python, with_forces, counted, pad.jit(scanned)])
def test_an_eager_sweep_frees_the_graph_behind_it(loop):
    def peak(n):
        def f(x):
            return loop(n, x)

        np.testing.assert_allclose(
            pad.jvp(f, (X,), (V,))[1].sum(), pad.grad(lambda x: f(x).sum())(X) @ V
        )
        gc.collect()
        tracemalloc.start()
        pad.jvp(f, (X,), (V,))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(60) < peak(20) + 20 * X.nbytes


@pytest.mark.parametrize("loop", [counted, scanned, with_forces])
def test_a_compiled_sweep_is_one_loop_that_stacks_nothing(loop, only_traced):
    def both(x, v):
        return pad.jvp(lambda x: loop(77, x), (x,), (v,))

    compiled, x, v = pad.jit(both), X[:5], V[:5]
    np.testing.assert_allclose(compiled(x, v), both(x, v))
    text = compiled.graph(x, v).partition("optimised")[2]
    assert text.count("body(") == 1
    assert "[77" not in text


def test_shortcuts_give_what_transposing_does(monkeypatch):
    def f(a, z):
        b = np.where(a > 0.5, a @ a.T, np.stack([a[0], a[:, 1], a @ a[2]]) ** a).astype(np.float32)
        b[1:, [0, 0]] = np.concatenate([a, 1 / a])[4:, :2].sum(0)
        return pad.nn.linear(b, a, a[0]) * z / (z + 1), abs(z) + np.maximum(a, 0.3)

    args = X[:9].reshape(3, 3), X[:3] + 1j * V[:3]
    directions = V[:9].reshape(3, 3), V[:3] - 1j * X[:3]
    transposed, find = [], tangents._by_transposing
    monkeypatch.setattr(tangents, "_by_transposing", lambda *x: transposed.append(x[1]) or find(*x))
    found = pad.jvp(f, args, directions)[1]
    assert {type(x).__name__ for x in transposed} == {"Absolute"}
    monkeypatch.setattr(tangents, "_shortcut_for", lambda kind: None)
    np.testing.assert_allclose(found, pad.jvp(f, args, directions)[1], 1e-5)


def test_work_without_a_tangent_is_harmless_unless_it_is_needed():
    def f(x, is_needed):
        logged = special.jv(x, 2.0)
        return in_python(20, x) + (logged if is_needed else 0)

    expected = pad.jvp(lambda x: in_python(20, x), (X[:3],), (V[:3],))
    np.testing.assert_allclose(pad.jvp(lambda x: f(x, False), (X[:3],), (V[:3],)), expected)
    with pytest.raises(TypeError, match="no derivative"):
        pad.jvp(lambda x: f(x, True), (X[:3],), (V[:3],))


def test_a_long_sweep_keeps_the_graph_that_a_parameter_needs():
    w = pad.Parameter(1.5)

    def slope(w):
        return pad.jvp(lambda x: in_python(20, in_python(20, x) * w), (X[:3],), (V[:3],))[1].sum()

    slope(w).backward()
    np.testing.assert_allclose(w.grad, (slope(1.5 + 1e-6) - slope(1.5 - 1e-6)) / 2e-6, 1e-6)


def test_a_pullback_from_within_stays_usable():
    def f(x):
        y, pullback = pad.vjp(np.sin, x)
        return pullback(in_python(20, y))[0]

    np.testing.assert_allclose(pad.jvp(f, (X[:3],), (V[:3],))[1], pad.jacrev(f)(X[:3]) @ V[:3])


@pytest.mark.parametrize("compile", [lambda f: f, pad.jit])
@pytest.mark.parametrize(("outer", "expected"), [(np.negative, 0), (np.square, np.nan)])
def test_a_kink_in_a_loop_sees_the_curvature_after_it(compile, outer, expected):
    def f(x):
        return outer(pad.fori_loop(0, 2, lambda _, total: total + abs(x), 0.0))

    np.testing.assert_array_equal(compile(pad.grad(pad.jacfwd(f)))(0.0), expected)


@pytest.mark.parametrize("compile", [lambda f: f, pad.jit])
def test_linearize(compile):
    calls = []

    def f(p, x):
        calls.append(None)
        return {"y": scanned(3, x * p["a"]), "fixed": np.ones(2)}, "note"

    args = {"a": 2.0}, X[:3]
    y, push, aux = pad.linearize(f, *args, has_aux=True)
    directions = [({"a": 1.0}, V[:3]), ({"a": -2.0}, X[:3])]
    found = [compile(push)(*x) for x in directions]
    assert (len(calls), aux) == (1, "note")
    for tangent, x in zip(found, directions, strict=True):
        value, expected = pad.jvp(lambda *args: f(*args)[0], args, x)
        np.testing.assert_allclose([y["y"], tangent["y"]], [value["y"], expected["y"]])
        assert not tangent["fixed"].any()
    with pytest.raises(ValueError, match="linearize: an argument has shape"):
        push({"a": 1.0}, V)


def test_the_pushforward_can_be_transposed_and_batched():
    _, push = pad.linearize(step, X[:3])
    jacobian = pad.jacrev(step)(X[:3])
    np.testing.assert_allclose(pad.vmap(push)(np.eye(3)).T, jacobian)
    np.testing.assert_allclose(pad.vjp(push, V[:3])[1](X[:3])[0], X[:3] @ jacobian)


@pytest.mark.parametrize("compile", [lambda f: f, pad.jit])
def test_the_hessian_of_a_vector(compile):
    found = compile(pad.hessian(lambda x: scanned(2, x)))(X[:3])
    each = [pad.hessian(lambda x, k=k: scanned(2, x)[k])(X[:3]) for k in range(3)]
    np.testing.assert_allclose(found, each, atol=1e-15)


@pytest.mark.parametrize("outer", [lambda f: f, pad.grad, pad.jacfwd], ids=["", "grad", "jacfwd"])
@pytest.mark.parametrize("once", [pad.linearize, pad.vjp])
def test_a_loop_applies_a_linear_map_from_before_it(once, outer, only_traced):
    def function(z):
        return pad.fori_loop(0, 2, lambda _, y: np.sin(y * z[::-1]), z)

    def power(x):
        _, linear = once(function, x)
        image = linear if once is pad.linearize else lambda v: linear(v)[0]
        return pad.fori_loop(0, 3, lambda _, v: image(v) + x, x).prod()

    compiled = pad.jit(outer(power))
    for x in np.random.default_rng(0).random((4, 3)):
        assert compiled(x) == pytest.approx(outer(power)(x))
    assert ways(compiled).replayed
