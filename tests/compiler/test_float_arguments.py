"""A pure function is replayed though its float arguments are new at every call."""

import math
import sys
from math import cos

import numpy as np
import pytest
from ways import ways

import parallel_ad as pad
from parallel_ad.compiler.jit import Compiled
from parallel_ad.native import IS_BUILT

X = np.linspace(0.2, 1.7, 5)
TIMES = [0.31 + 0.0713 * k for k in range(9)]


def forcing(t):
    return cos(3 * t)


REPLAYED = {
    "directly": lambda t, x: np.sin(x * t) - t / x,
    "arithmetic": lambda t, x: x * (1 - t / 3) ** 2.5 + (2**-t) % 0.3 - abs(round(t, 3)),
    "NumPy": lambda t, x: x * np.exp(-t) + np.clip(t, 0.0, 5.0) + np.interp(t, X, X * X),
    "math": lambda t, x: x * math.sin(t) + math.atan2(1.0, t) * math.pi + forcing(t),
    "a plain array": lambda t, x: x + np.sin(X * t),
    "a condition that holds": lambda t, x: x * max(t, 0.1) + int(t) + math.floor(t),
    "isinstance": lambda t, x: x * t if isinstance(t, float) and np.ndim(t) == 0 else x,
    "a literal that stays": lambda t, x: x ** np.sign(t) * t,
    "a complex number": lambda t, x: np.exp(1j * t * x),
    "where": lambda t, x: np.where(x > t, t, x),
    "its gradient": lambda t, x: pad.grad(lambda s: np.sin(s * x).sum() * s)(t * 2),
    "a loop": lambda t, x: pad.fori_loop(0, 3, lambda k, h: h + t * np.sin(h + k * t) * (t / 2), x),
    "a carry": lambda t, x: pad.scan(lambda c, _: (c * 0.9 + 1, c * x), t, length=3)[1],
    "a branch": lambda t, x: pad.cond(x[0] > t, lambda h: h * t, lambda h: h - t, x),
    "a batch": lambda t, x: pad.vmap(lambda v, s: v * s, (0, None))(x, t),
    "a checkpoint": lambda t, x: pad.grad(lambda v: pad.checkpoint(lambda u: u * u * t)(v).sum())(
        x
    ),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", REPLAYED)
def test_a_replay_takes_a_new_float_and_gives_the_bits_of_a_followed_call(name, dtype):
    function, x = REPLAYED[name], X.astype(dtype)
    compiled = pad.jit(function)
    for t in TIMES:
        result, followed = compiled(t, x), pad.jit(function)(t, x)
        np.testing.assert_array_equal(result, followed, strict=True)
        np.testing.assert_allclose(result, function(t, x), rtol=1e-5)
    assert ways(compiled).replayed == len(TIMES) - 3, compiled.explain()


def caught(t, x):
    try:
        float.hex(t)
    except TypeError:
        return x * t
    return x * t if t < 0.7 else -x


FOLLOWED = {
    "float()": lambda t, x: x * float(t),
    "an array of it": lambda t, x: x[:2] * np.array([t, 1.0]),
    "text": lambda t, x: x * t + len(f"{t:.3g}"),
    "type": lambda t, x: -x if type(t) is float and t > 0.7 else x * t,
    "identity": lambda t, x: x * t if t is not TIMES[-1] else x,
    "a handler": caught,
    "a method": lambda t, x: x * t.real,
    "an exponent": lambda t, x: x**t,
    "a key": lambda t, x: x * t + (t in {TIMES[-1]}),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_no_formula_describes_is_followed(name):
    compiled = pad.jit(FOLLOWED[name])
    for t in TIMES:
        np.testing.assert_allclose(compiled(t, X), FOLLOWED[name](t, X), rtol=1e-14)
    assert ways(compiled).replayed == 0
    for _ in range(4):
        compiled(TIMES[1], X)
    assert ways(compiled).replayed, "but a float that comes again is replayed"


def test_each_way_that_a_float_decides_has_its_replay():
    def function(t, x):
        return x * t if t > 0 else x + t

    compiled = pad.jit(function)
    for t in [*TIMES, *(-t for t in TIMES)]:
        np.testing.assert_array_equal(compiled(t, X), function(t, X))
    before = ways(compiled).replayed
    for t in 2.5, -2.5, math.nan, -0.0, math.inf:
        np.testing.assert_array_equal(compiled(t, X), function(t, X))
    assert ways(compiled).replayed == before + 5


def test_python_raises_what_it_would_and_before_any_effect():
    w = pad.Parameter(np.ones(2))

    @pad.jit
    def step(t):
        1 / t
        (w * (t + 1) ** 0.5).sum().backward()

    for t in TIMES:
        step(t)
    with pytest.raises(ZeroDivisionError):
        step(0.0)
    np.testing.assert_allclose(w.grad, sum((t + 1) ** 0.5 for t in TIMES))
    assert ways(step).replayed == len(TIMES) - 3


def test_a_formula_whose_type_changes_is_not_replayed():
    compiled = pad.jit(lambda t, x: x * t**0.5)
    for t in *TIMES, -4.0:
        np.testing.assert_allclose(compiled(t, X), X * t**0.5, strict=True)


def test_a_rehearsal_draws_nothing_and_takes_no_step():
    def run(wrap):
        pad.seed(0)
        w = pad.Parameter(np.ones(50))
        optimizer = pad.optim.Adam([w], lr=0.1)

        @wrap
        def step(beta):
            (pad.nn.dropout(w * w, 0.5).sum() * beta).backward()
            optimizer.step()

        for t in TIMES:
            step(t)
        return w.data, step

    (got, compiled), (expected, _) = run(pad.jit), run(lambda f: f)
    np.testing.assert_allclose(got, expected, rtol=1e-12)
    assert ways(compiled).replayed == len(TIMES) - 3


def test_a_float_that_an_effect_takes_is_not_frozen():
    def run(wrap):
        w = pad.Parameter(np.ones(3))
        optimizer = pad.optim.SGD([w], lr=0.1)

        @wrap
        def step(limit):
            (w * w).sum().backward()
            optimizer.step(clip_norm=limit)

        for t in TIMES:
            step(t)
        return w.data

    np.testing.assert_allclose(run(pad.jit), run(lambda f: f), rtol=1e-12)


def test_a_rehearsal_prints_nothing(capsys):
    compiled = pad.jit(lambda t, x: print("called") or x * t)
    for t in TIMES:
        compiled(t, X)
    assert capsys.readouterr().out.count("called") == ways(compiled).followed


def test_floats_in_containers_and_among_the_results():
    def advance(state, options):
        t, y = state
        return t + options["dt"], y * options["rate"] - options["dt"]

    compiled, state = pad.jit(advance), (0.0, X)
    for dt in TIMES:
        expected, state = (f(state, {"rate": 0.5, "dt": dt}) for f in (advance, compiled))
        assert (type(state[0]), state[0]) == (float, expected[0])
        np.testing.assert_array_equal(state[1], expected[1])
    assert ways(compiled).replayed == len(TIMES) - 3
    np.testing.assert_array_equal(compiled((1.0, X), {"rate": 2.0, "dt": 0.5})[1], X * 2 - 0.5)


def test_floats_that_happened_to_be_equal_may_differ_later():
    def function(a, b, x):
        return pad.fori_loop(0, 2, lambda _, h: h * a + np.sin(h) * b, x)

    compiled = pad.jit(function)
    for a, b in [*zip(TIMES, TIMES, strict=True), (0.4, 0.9)]:
        np.testing.assert_allclose(compiled(a, b, X), function(a, b, X), rtol=1e-14)


def test_a_float_that_is_both_an_argument_and_a_constant():
    compiled = pad.jit(lambda t, x: np.clip(x, TIMES[2], t) * TIMES[2] + t)
    for t in TIMES:
        np.testing.assert_array_equal(compiled(t, X), np.clip(X, TIMES[2], t) * TIMES[2] + t)


def test_the_sum_of_floats_has_pythons_rounding():
    compiled = pad.jit(lambda terms, x: x * sum(terms))
    for terms in [*([1.0 * k, 2.0 * k, 3.0 * k] for k in range(6)), [1e16, 1.0, -1e16]]:
        np.testing.assert_array_equal(compiled(terms, X), X * sum(terms))
    assert bool(ways(compiled).replayed) == (sys.version_info < (3, 12))


@pytest.mark.skipif(not IS_BUILT, reason="needs the C extension")
@pytest.mark.parametrize(
    "function", [pad.grad(lambda t, x: t * np.sin(t)), REPLAYED["directly"], REPLAYED["math"]]
)
def test_new_floats_take_the_native_shortcut(function, monkeypatch):
    compiled, x = pad.jit(function), X.astype(np.float32)
    for t in TIMES:
        compiled(t, x)
    monkeypatch.delattr(Compiled, "_call")
    np.testing.assert_allclose(compiled(7.5, x), function(7.5, x), rtol=1e-5)
