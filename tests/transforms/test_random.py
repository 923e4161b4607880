"""pad.random: the distributions, the independence of keys, and the same numbers in every way."""

import numpy as np
import pytest
from scipy import special, stats
from ways import ways

import parallel_ad as pad
from parallel_ad import random
from parallel_ad.compiler.passes import lift_work
from parallel_ad.kernels.random import random_bits, random_fraction

KEY, N = random.key(7), 40_000
UNLIKELY = 1e-4


def word(x):
    return np.array(x, np.uint64).astype(np.int64)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, 0x6B20015999BA4EFE),
        (2**64 - 1, 2**64 - 1, 0x1CB996FCBB002BE7),
        (0x13198A2E03707344, 0x243F6A8885A308D3, 0xC4923A9C483DF7A0),
    ],
)
def test_the_published_vectors_of_threefry(key, counter, expected):
    assert random_bits.definition(word(key), word(counter)) == word(expected)


@pytest.mark.parametrize("routine", [random_bits, random_fraction])
def test_the_c_is_the_definition(routine):
    keys, counters = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 75))
    found = (routine.ufunc or routine.definition)(keys[::2], counters[::-2])
    np.testing.assert_array_equal(found, routine.definition(keys[::2], counters[::-2]))


CONTINUOUS = {
    "uniform": (
        lambda k, **o: random.uniform(k, (N,), minval=-2, maxval=3, **o),
        stats.uniform(-2, 5),
    ),
    "normal": (lambda k, **o: random.normal(k, (N,), **o), stats.norm()),
    "exponential": (lambda k, **o: random.exponential(k, (N,), **o), stats.expon()),
    **{
        f"gamma {a}": (lambda k, a=a, **o: random.gamma(k, a, (N,), **o), stats.gamma(a))
        for a in (0.2, 1.0, 3.5, 1e4)
    },
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name, dtype):
    draw, distribution = CONTINUOUS[name]
    x = draw(KEY, dtype=dtype)
    assert (x.shape, x.dtype) == ((N,), dtype)
    assert stats.kstest(x, distribution.cdf).pvalue > UNLIKELY
    ranks = distribution.cdf(x)
    for lag in 1, 2:
        assert_independent(ranks[lag:][:: 2 * lag], ranks[:-lag][:: 2 * lag])


def assert_independent(u, v):
    table = np.histogram2d(u, v, 8, [(0, 1)] * 2)[0]
    assert stats.chisquare(table.ravel()).pvalue > UNLIKELY


def assert_counts_follow(draws, distribution):
    edges = np.unique(distribution.ppf(np.linspace(0.005, 0.995, 30)))
    edges = edges[distribution.cdf(edges) < 1]
    counts = np.bincount(np.searchsorted(edges, draws), minlength=len(edges) + 1)
    expected = len(draws) * np.diff([0, *distribution.cdf(edges), 1])
    assert stats.chisquare(counts, expected).pvalue > UNLIKELY


@pytest.mark.parametrize("mean", [0.3, 9.99, 10.0, 47.5, 1e9])
def test_poisson(mean):
    draws = random.poisson(KEY, [[mean], [0], [20]], (3, N))
    assert_counts_follow(draws[0], stats.poisson(mean))
    assert not draws[1].any()


def test_bernoulli_and_categorical():
    assert_counts_follow(random.bernoulli(KEY, 0.2, (N,)), stats.bernoulli(0.2))
    p = np.array([0.1, 0.2, 0.3, 0.4])
    logits = np.stack([np.log(p) + 5, [-np.inf, 0, -np.inf, -np.inf]], 1)
    draws = random.categorical(KEY, logits, axis=0, shape=(N, 2))
    assert_counts_follow(draws[:, 0], stats.rv_discrete(values=(range(4), p)))
    assert (draws[:, 1] == 1).all()
    assert sorted(random.categorical(KEY, np.log(p), shape=(4,), replace=False)) == [0, 1, 2, 3]


@pytest.mark.parametrize(("low", "high"), [(-3, 4), (0, 2**31 - 1), (0, 2**31), (-(2**63), 2**62)])
def test_randint(low, high):
    draws = random.randint(KEY, (N,), low, high)
    assert low <= draws.min() <= draws.max() < high
    bins = min(high - low, 16)
    counts = np.bincount([(int(x) - low) * bins // (high - low) for x in draws])
    assert stats.chisquare(counts).pvalue > UNLIKELY
    assert stats.chisquare(np.bincount(draws % min(bins, 7))).pvalue > UNLIKELY
    np.testing.assert_array_equal(draws, random.randint(KEY, (N,), np.array(low), np.array(high)))


def test_randint_takes_all_of_a_narrow_dtype():
    assert {*random.randint(KEY, (9000,), 0, 256, np.uint8).tolist()} == {*range(256)}


def test_permutations_are_equally_likely():
    orders = pad.vmap(lambda key: random.permutation(key, 4))(random.split(KEY, 6000))
    assert (
        stats.chisquare(counts := np.unique(orders, axis=0, return_counts=True)[1]).pvalue
        > UNLIKELY
    )
    assert len(counts) == 24
    x = np.arange(40).reshape(2, 20)
    together, apart = (random.permutation(KEY, x, 1, independent=flag) for flag in (False, True))
    assert (np.diff(together, axis=0) == 20).all()
    assert (np.diff(apart, axis=0) != 20).any()
    np.testing.assert_array_equal(np.sort(apart), x)


@pytest.mark.parametrize(
    "others",
    [
        lambda key: [random.key(8)],
        lambda key: random.split(key),
        lambda key: [random.fold_in(key, 0), random.fold_in(key, 1), random.split(key)[0]],
        lambda key: random.split(random.split(key)[1]),
    ],
)
def test_keys_give_independent_streams(others):
    streams = [random.uniform(key, (N,)) for key in (KEY, *others(KEY))]
    for k, u in enumerate(streams):
        for v in streams[:k]:
            assert_independent(u, v)
            assert not np.isin(u, v).any()


def test_the_first_draws_of_many_keys_are_independent():
    for keys in random.split(KEY, N), pad.vmap(random.key)(np.arange(N)):
        u = pad.vmap(random.uniform)(keys)
        assert_independent(u[::2], u[1::2])


DRAWS = {
    "uniform": lambda key: random.uniform(key, (3, 5), np.float32, 1.0, np.arange(2.0, 7)),
    "normal": lambda key: random.normal(key, (5001,)),
    "one normal": lambda key: random.normal(key),
    "exponential": lambda key: random.exponential(key, (3,)),
    "gamma": lambda key: random.gamma(key, np.array([0.5, 4.0]), (9, 2)),
    "bernoulli": lambda key: random.bernoulli(key, 0.3, (9,)),
    "categorical": lambda key: random.categorical(key, np.arange(3.0), shape=(9,)),
    "randint": lambda key: random.randint(key, (9,), -5, np.array(2**40)),
    "poisson": lambda key: random.poisson(key, np.array([2.0, 30.0])),
    "permutation": lambda key: random.permutation(key, np.arange(6.0)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_every_way_gives_the_same_numbers(name):
    draw, keys = DRAWS[name], random.split(KEY, 5)
    expected, compiled = np.stack([draw(key) for key in keys]), pad.jit(draw)
    in_a_loop = pad.jit(lambda keys: pad.scan(lambda _, key: (None, draw(key)), None, keys)[1])
    for found in np.stack([compiled(key) for key in keys]), pad.vmap(draw)(keys), in_a_loop(keys):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14)
    assert ways(compiled).replayed
    assert "Python" not in in_a_loop.explain() + in_a_loop.plan(keys)


def test_the_same_bits_at_any_worker_count():
    def draws(workers):
        with pad.Engine(workers):
            return pad.jit(lambda key: random.normal(key, (200_001,)))(KEY).tobytes()

    assert draws(1) == draws(3)


def test_gradients_of_a_location_and_a_scale():
    def loss(p):
        u = random.uniform(KEY, (4,), minval=p[0], maxval=p[1])
        return np.sin(u + p[0] * random.normal(KEY, (4,)) + random.exponential(KEY) / p[1]).sum()

    pad.testing.check_grads(loss, (np.array([0.5, 2.0]),), order=2)


def test_a_gamma_sample_moves_as_its_quantile():
    a, step = np.array([0.05, 0.7, 3.0, 200.0]), 1e-4
    total = lambda a: random.gamma(KEY, a).sum()  # noqa: E731
    share = special.gammainc(a, x := random.gamma(KEY, a))
    above, below = (special.gammaincinv(a * (1 + h), share) for h in (step, -step))
    for gradient in pad.grad(total), pad.jit(pad.jacfwd(total)):
        np.testing.assert_allclose(gradient(a), (above - below) / (2 * step * a), 1e-4)
    curvature = (above - 2 * x + below) / (step * a) ** 2
    np.testing.assert_allclose(np.diag(pad.hessian(total)(a)), curvature, 1e-3, 1e-7)


def test_gamma_at_the_ends():
    np.testing.assert_array_equal(
        random.gamma(KEY, [0, -1, np.nan, np.inf]), [0, np.nan, np.nan, np.inf]
    )
    assert pad.grad(lambda a: random.gamma(KEY, a))(1e-9) == 0


def chain(x):
    def step(i, x):
        return 0.9 * x + random.normal(random.fold_in(KEY, i), (2,))

    return pad.fori_loop(3, 303, step, x)


def test_small_draws_leave_their_loop(monkeypatch):
    def body_of(compiled):
        np.testing.assert_allclose(compiled(np.zeros(2)), chain(np.zeros(2)), 1e-12)
        return compiled.graph(np.zeros(2)).rpartition("body(")[2]

    assert "Random" not in body_of(pad.jit(chain))
    monkeypatch.setattr(lift_work, "_MOST_STACKED_BYTES", 0)
    assert "Random" in body_of(pad.jit(chain))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.normal(0), TypeError, "needs a key, not int"),
        (lambda: random.normal(random.split(KEY)), ValueError, "takes one key"),
        (lambda: random.key(1.5), TypeError, "one integer, not float"),
        (lambda: random.key(2**64), OverflowError, "64 bits"),
        (lambda: random.normal(KEY, (-1,)), ValueError, "negative"),
        (lambda: random.normal(KEY, 2.0), TypeError, "shape must be an integer"),
        (lambda: random.normal(KEY, (), int), TypeError, "floating-point dtype"),
        (lambda: random.uniform(KEY, (), minval=np.zeros(3)), ValueError, r"\(3,\) does not fit"),
        (lambda: random.randint(KEY, (), 0, 300, np.uint8), OverflowError, "does not fit"),
        (lambda: random.randint(KEY, (), 0, 1.5), TypeError, "integer bounds"),
        (lambda: random.poisson(KEY, -1.0), RuntimeError, "lam must be"),
        (lambda: random.categorical(KEY, [0.0], shape=2, replace=False), ValueError, "2 of 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
