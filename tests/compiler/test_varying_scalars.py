"""A scalar that changes from call to call becomes an input, inside bodies and checkpoints too."""

import types

import numpy as np
import pytest
from ways import ways

import parallel_ad as pad


def twice_used(h, dt):
    return np.sin(h * dt) * np.cos(h * dt) + np.tanh(h * dt) / 3


def nested(x, dt):
    return pad.fori_loop(0, 2, lambda _, h: pad.vmap(lambda v: np.sin(v) * dt)(h), x)


BODIES = {
    "scan": lambda x, dt: pad.scan(lambda h, row: (twice_used(h, dt) + row, None), x, x)[0],
    "fori_loop": lambda x, dt: pad.fori_loop(0, 3, lambda k, h: h + np.sin(h) * (k * dt), x),
    "while_loop": lambda x, dt: pad.while_loop(lambda h: h.sum() < 9 * dt, lambda h: h + dt / 2, x),
    "cond": lambda x, dt: pad.cond(x.sum() > 0, lambda h: h / dt, lambda h: h - dt, x),
    "operand of cond": lambda x, dt: pad.cond(x[0] > 0, np.multiply, np.add, x, dt),
    "result of cond": lambda x, dt: x * pad.cond(x[0] > 0, lambda: dt, lambda: -dt),
    "where": lambda x, dt: pad.fori_loop(0, 2, lambda _, h: np.where(h > dt, dt, h * 2), x),
    "vmap": lambda x, dt: pad.vmap(lambda v: pad.cond(v > 1, np.sin, lambda u: u * dt, v))(x),
    "nested": nested,
    "checkpoint": lambda x, dt: pad.checkpoint(twice_used)(x, dt),
}


@pytest.mark.parametrize("kind", [float, np.float32])
@pytest.mark.parametrize("name", BODIES)
def test_a_scalar_that_a_body_closes_over_becomes_an_input(name, kind):
    state = types.SimpleNamespace(dt=None, calls=0)

    def loss(x):
        return np.sin(BODIES[name](x, state.dt)).sum()

    def step(x):
        state.calls += 1
        return pad.value_and_grad(loss)(x)

    compiled, x, results = pad.jit(step), np.linspace(0.2, 1.7, 5, dtype=np.float32), []
    for dt in [*np.linspace(0.31, 0.93, 6), 0.31]:
        state.dt = kind(dt)
        results.append(compiled(x))
        for got, expected in zip(results[-1], step(x), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)
    assert ways(compiled).recorded == 2, compiled.explain()
    for as_literal, as_input in zip(results[0], results[-1], strict=True):
        assert as_literal.tobytes() == as_input.tobytes()


def test_an_int_in_a_body_becomes_an_input():
    compiled = pad.jit(lambda x, n: pad.fori_loop(0, 3, lambda k, h: h * n + (k + n), x))
    for n in range(2, 9):
        np.testing.assert_array_equal(compiled(np.ones(2), n), 2 * n**3 + n**2 + 2 * n + 2)
    assert ways(compiled).recorded == 2


def test_the_condition_of_where_does_not_widen_a_scalar():
    compiled = pad.jit(lambda flags, x, fill: np.where(flags, x, fill))
    for fill in 0.1, 0.2, 0.3:
        assert compiled(np.arange(2), np.ones(2, np.float32), fill).dtype == np.float32


PICKS = {
    "slice": lambda x, k: x[k * 3 : (k + 1) * 3],
    "int": lambda x, k: x[-k, :],
    "int and slice": lambda x, k: x[k, k % 3 : k % 3 + 2, ...],
    "element": lambda x, k: x[k, k % 4],
}


@pytest.mark.parametrize("rows", [200, 20_000])
@pytest.mark.parametrize("name", PICKS)
def test_an_int_that_picks_rows_makes_no_new_path(name, rows):
    data = np.random.default_rng(0).standard_normal((rows, 4))

    def function(k, data, w):
        return pad.value_and_grad(lambda v: (PICKS[name](data, k) * PICKS[name](v, k)).sum())(w)

    compiled = pad.jit(function)
    for k in range(1, 40):
        for got, expected in zip(
            *(f(k, data, data[:150]) for f in (compiled, function)), strict=True
        ):
            np.testing.assert_allclose(got, expected, rtol=1e-12, strict=True)
    assert ways(compiled).recorded <= 4 and not ways(compiled).eager


@pytest.mark.parametrize("rows", [20, 20_000])
def test_rows_that_vary_are_still_a_view_and_still_checked(rows):
    def function(k, data):
        before, batch = data[0] * 1, data[k : k + 2]
        batch *= 2
        data[k + 1] += 1
        local = data[:9] + before
        local[k][1:] = 7
        return batch + local.sum() + data[k + 3].sum()

    compiled, ours, theirs = pad.jit(function), np.ones((rows, 4)), np.ones((rows, 4))
    for k in range(6):
        np.testing.assert_array_equal(compiled(k, ours), function(k, theirs))
        np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(IndexError, match="9"):
        compiled(9, ours)
