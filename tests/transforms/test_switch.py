"""switch and associative_scan, eagerly and under the transforms."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ways import replayed

import parallel_ad as pad

X = np.array([0.5, 1.5, 2.0])
BRANCHES = [np.sin, np.square, lambda x: x * X, np.log, lambda x: x[::-1] ** 3]
INDICES = np.arange(-2, 7)


def chosen(index, x):
    return pad.switch(index, BRANCHES, x)


def plainly(index, x):
    return BRANCHES[np.clip(index, 0, 4)](x)


def test_an_index_is_clamped_whether_known_traced_or_batched():
    expected, compiled = [plainly(k, X) for k in INDICES], pad.jit(chosen)
    assert_allclose([chosen(int(k), X) for k in INDICES], expected)
    assert_allclose([replayed(compiled, k, X) for k in INDICES], expected)
    assert_allclose(pad.vmap(chosen, (0, None))(INDICES, X), expected)
    looped = pad.jit(lambda ks: pad.scan(lambda _, k: (None, chosen(k, X)), None, ks)[1])
    assert_allclose(replayed(looped, INDICES), expected)
    assert_allclose(compiled(np.uint8(200), X), expected[-1])
    assert pad.switch(10**30, [lambda: 1, lambda: 2]) == 2
    assert pad.jit(lambda k: pad.switch(k, [lambda: k]))(np.int64(3)) == 3


def test_two_orders_of_derivatives():
    def hessian(f):
        return pad.hessian(lambda x, k: (f(k, x) ** 2).sum())

    expected = [hessian(plainly)(X, k) for k in INDICES]
    assert_allclose(pad.vmap(hessian(chosen), (None, 0))(X, INDICES), expected)
    gradient = pad.jit(pad.grad(lambda x, k: chosen(k, x).sum()))
    assert_allclose(gradient(X, np.int64(3)), 1 / X)


def test_only_the_chosen_branch_runs():
    calls = []
    logged = [functools.partial(calls.append, k) for k in range(3)]
    compiled = pad.jit(lambda k: pad.switch(k, logged))
    for k in 2, 0, 1, 1, 9:
        compiled(np.int64(k))
    assert calls == [2, 0, 1, 1, 2]
    assert "runs switch in Python" in compiled.explain()

    def factor(k, a):
        return pad.switch(k, [np.negative, np.linalg.cholesky, np.abs], a)

    batch = np.array([-4.0, 4.0, -9.0]).reshape(3, 1, 1)
    assert_allclose(pad.jit(pad.vmap(factor))(np.arange(3), batch).ravel(), [4, 2, 9])


def test_a_branch_that_is_not_taken_leaves_its_parameter_alone():
    a, b = pad.Parameter(1.0), pad.Parameter(1.0)
    pad.jit(lambda k: pad.switch(k, [lambda: a * 2, lambda: b * 3] * 2).backward())(np.int64(2))
    assert (a.grad, b.grad) == (2, None)


def test_numbers_take_the_dtype_of_any_branch_and_a_disagreement_is_named():
    def f(k, x, last):
        return pad.switch(k, [lambda x: 0, lambda x: 1.5, last], x)

    assert pad.vmap(lambda k: f(k, np.float32(2), np.sin))(np.arange(3)).dtype == np.float32
    compiled = pad.jit(lambda k, x: pad.switch(k, [np.sin, np.cos, np.sum], x))
    assert compiled(np.int64(2), X) == 4
    assert "switch: the branches disagree" in compiled.explain()
    assert "cond" not in compiled.explain()


@pytest.mark.parametrize(
    ("index", "branches", "error", "message"),
    [
        (1.0, BRANCHES, TypeError, "switch: the index must be a single integer, not float64"),
        (True, BRANCHES, TypeError, "not bool"),
        (np.arange(2), BRANCHES, TypeError, r"not int64\[2\]"),
        ("a", BRANCHES, TypeError, "not str"),
        (0, [], ValueError, "switch needs at least one"),
        (0, np.sin, TypeError, "switch: branches must be a sequence"),
        (0, [np.sin, 3], TypeError, "switch: branches must be a sequence"),
    ],
)
def test_bad_input_to_switch(index, branches, error, message):
    with pytest.raises(error, match=message):
        pad.switch(index, branches, X)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 2, 3, 6, 7, 16, 21])
def test_running_products_keep_their_order(length, reverse):
    matrices = np.random.default_rng(length).integers(-2, 3, (length, 2, 2))
    order = slice(None, None, -1 if reverse else 1)
    expected = [functools.reduce(np.matmul, matrices[order][: k + 1]) for k in range(length)]
    found = pad.associative_scan(np.matmul, matrices, reverse)
    assert_array_equal(found[order], np.reshape(expected, (length, 2, 2)))
    assert found.dtype == matrices.dtype and not np.shares_memory(found, matrices)


def test_a_recurrence_in_containers_under_the_transforms():
    def compose(f, g):
        f["a"] *= g["a"]
        return {"a": f["a"], "b": g["a"] * f["b"] + g["b"]}

    def ours(a, b):
        return (pad.associative_scan(compose, {"a": a, "b": b}, axis=-1)["b"] ** 2).sum()

    def looped(a, b):
        states = pad.scan(lambda h, x: (x[0] * h + x[1],) * 2, np.zeros(2), (a.T, b.T))[1]
        return (states**2).sum()

    a, b = np.random.default_rng(0).random((2, 2, 5))
    assert_allclose(ours(a, b), looped(a, b))
    assert_allclose(replayed(pad.jit(pad.grad(ours, (0, 1))), a, b), pad.grad(looped, (0, 1))(a, b))
    assert_allclose(pad.hessian(ours)(a, b), pad.hessian(looped)(a, b))
    assert_allclose(pad.vmap(ours, (0, None))(np.stack([a, b]), b), [looped(a, b), looped(b, b)])


@pytest.mark.parametrize(
    ("fn", "elems", "error", "message"),
    [
        (3, X, TypeError, "associative_scan needs a function"),
        (np.add, None, ValueError, "holds no array"),
        (np.add, [1.0, 2.0], ValueError, r"elems\[0\] has shape \(\)"),
        (np.add, (X, X[1:]), ValueError, r"elems\[0\] has 3, elems\[1\] has 2"),
        (np.dot, X, TypeError, "fn must keep shapes"),
        (lambda a, b: a[0], (X, X), TypeError, "the result of fn is nested differently"),
    ],
)
def test_bad_input_to_associative_scan(fn, elems, error, message):
    with pytest.raises(error, match=message):
        pad.associative_scan(fn, elems)
