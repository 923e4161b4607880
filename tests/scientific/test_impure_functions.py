"""Solvers, with functions that count, log, draw, branch or read what changes."""

import math

import numpy as np
import pytest
from scientific.checks import assert_close, both_ways

import parallel_ad as pad
from parallel_ad.integrate import odeint
from parallel_ad.optimize import bisect, fixed_point, root

# Each solver, whose function passes its argument through `seen`, and the closed form.
SOLVED = {
    "root": (lambda c, seen: root(lambda x: seen(x) * x - c, 1.0).x, np.sqrt),
    "bisect": (lambda c, seen: bisect(lambda x: c - seen(x) * x, 0, 3, xtol=1e-8), np.sqrt),
    "fixed_point": (lambda c, seen: fixed_point(lambda x: (seen(x) + c / x) / 2, 1.0), np.sqrt),
    "cg": (lambda c, seen: pad.linalg.cg(lambda v: c * seen(v), np.ones(1))[0][0], np.reciprocal),
    "odeint": (
        lambda c, seen: odeint(lambda y, _: -c * seen(y), 1, [0, 0.1], h0=1)[1, 0],
        lambda c: np.exp(-0.1 * c),
    ),
}
POINTS = np.array([2.0, 2.0, 3.0])


def values_in(log):
    return [x.item() for x in log]


@pytest.mark.parametrize("name", SOLVED)
@pytest.mark.parametrize("transform", [lambda f: f, pad.grad], ids=["value", "gradient"])
def test_a_function_that_logs_is_called_under_jit_as_in_eager_mode(name, transform):
    (solved, closed), logs = SOLVED[name], ([], [])
    for run, log in zip((lambda f: f, pad.jit), logs, strict=True):
        function = run(transform(lambda c, log=log: solved(c, lambda x: log.append(x) or x)))
        assert_close([function(c) for c in POINTS], list(map(transform(closed), POINTS)), 1e-6)
    assert len(logs[0]) > 3 * len(POINTS)
    assert_close(*map(values_in, logs))


@both_ways
@pytest.mark.parametrize("name", SOLVED)
def test_a_function_may_branch(name, run):
    solved, closed = SOLVED[name]
    slope = run(pad.grad(lambda c: solved(c, lambda x: x if x.sum() < 9 else 0 * x)))
    assert_close(slope(POINTS[0]), pad.grad(closed)(2.0), 1e-6)


@pytest.mark.parametrize("name", ["root", "odeint"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: pad.vmap(pad.grad(f)),
        lambda f: pad.grad(lambda c: pad.vmap(f)(c).sum()),
        lambda f: pad.jacrev(lambda c: f(c[0]) * c),
        lambda f: lambda c: pad.grad(pad.grad(f))(c[0]),
    ],
)
@both_ways
def test_transforms_of_a_function_that_counts(name, transform, run):
    (solved, closed), calls = SOLVED[name], []
    function = run(transform(lambda c: solved(c, lambda x: calls.append(1) or x)))
    assert_close(function(POINTS[1:]), transform(closed)(POINTS[1:]), 1e-5)


@pytest.mark.parametrize("name", ["bisect", "cg"])
def test_a_table_is_read_at_each_call(name):
    (solved, _), table = SOLVED[name], {"gain": np.ones(())}

    def function(c):
        return solved(c, lambda x: x * table["gain"].max())

    compiled = pad.jit(function)
    for gain in 1, 1, 1, 2, 3:
        table["gain"][...] = gain
        assert_close(compiled(POINTS[0]), function(POINTS[0]), 1e-6)


@pytest.mark.parametrize("source", ["generator", "dropout"])
def test_an_equation_that_draws_takes_new_numbers_at_each_point(source):
    def function(rng, rate):
        def noise():
            return rng.random() if source == "generator" else pad.nn.dropout(np.ones(9), rng=rng)

        return odeint(
            lambda y, t: rate * np.mean(noise()), 1.0, [0, 1], h0=1, atol=0.05, mxstep=40
        )[1, 0]

    first, second = np.random.default_rng(0), np.random.default_rng(0)
    compiled = pad.jit(function)
    assert_close([compiled(first, c) for c in POINTS], [function(second, c) for c in POINTS])
    assert first.random() == second.random() != np.random.default_rng(0).random(2)[1]
    with pytest.raises(pad.GraphError, match="Draw random numbers beforehand"):
        pad.grad(function, 1)(first, 2.0)


def test_a_function_may_refill_an_array_and_run_an_impure_loop():
    scratch, steps = np.zeros(()), []

    def residual(x, c):
        def step(i, total):
            steps.append(i)
            scratch[...] = i + 1
            return total + scratch * x

        return pad.fori_loop(0, 2, step, -c)

    assert_close(pad.value_and_grad(lambda c: root(residual, 0.0, (c,)).x)(6.0), (2, 1 / 3))
    assert steps == [0, 1] * (len(steps) // 2)


@both_ways
def test_a_function_of_plain_numbers_needs_no_tensor(run):
    found = run(lambda a: (fixed_point(math.cos, a), bisect(lambda x: math.cos(x) - x, 0, a)))(1.0)
    assert_close(found, [0.7390851332] * 2, 1e-7)


def test_a_solve_of_no_step_still_has_a_gradient_in_its_matrix():
    assert pad.grad(lambda c: pad.linalg.cg(lambda v: c * v, np.zeros(2))[0].sum())(2.0) == 0
    assert pad.linalg.cg(pad.Parameter(np.eye(2)), np.zeros(2))[0].requires_grad
