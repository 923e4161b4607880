"""Python's ints in traced code give what Python gives."""

import operator

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.backends.cpu.codegen import fusion

ONES, BYTES = np.ones(2), np.arange(3, dtype=np.uint8)


def carried(change, start, steps=70):
    """A float made from what `change` makes of a Python int, again and again."""

    def function(x):
        return pad.fori_loop(0, steps, lambda _, s: (change(s[0]), s[1] + s[0] / 1), (start, x))[1]

    return function


def counted(term, steps=70):
    return lambda x: pad.fori_loop(0, steps, lambda i, total: total + term(i), x)


def stored(i):
    array = pad.array(BYTES)
    array[0] = 100 * i
    return array.sum()


BEYOND_INT64 = {
    "product": carried(lambda n: n * 3, 1),
    "sum": carried(lambda n: n + n, 1),
    "difference": carried(lambda n: n - 2**61, 0),
    "count from the edge": carried(lambda n: n + 1, 2**63 - 9),
    "negation": carried(operator.neg, -(2**63)),
    "absolute value": carried(abs, -(2**63)),
    "quotient": carried(lambda n: n // -1, -(2**63)),
    "first value": carried(lambda n: n // 2, 2**64),
    "power": counted(lambda i: 3**i / 1),
    "shift": counted(lambda i: (1 << i) / 1),
    "large literal": counted(lambda i: (i * 10**30) / 1),
    "root of a negative number": counted(lambda i: abs((i - 1.5) ** 0.5)),
    "power that turns negative": counted(lambda i: 2 ** (3 - i)),
}
REFUSED_BY_PYTHON = {
    "quotient": (counted(lambda i: 7 // (3 - i)), ZeroDivisionError),
    "true quotient": (counted(lambda i: 7 / (3 - i)), ZeroDivisionError),
    "quotient of floats": (counted(lambda i: 7.0 // (0.5 * i)), ZeroDivisionError),
    "remainder": (counted(lambda i: 7 % (3 - i)), ZeroDivisionError),
    "shift": (counted(lambda i: 7 >> (3 - i)), ValueError),
    "narrow array": (counted(lambda i: (pad.array(BYTES) + 100 * i).sum()), OverflowError),
    "assignment": (counted(stored), OverflowError),
}


@pytest.fixture(params=[0, 1e30], ids=["instructions", "generated"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(fusion, "REPAYING_CALLS", request.param)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("function", BEYOND_INT64.values(), ids=BEYOND_INT64)
def test_jit_and_vmap_give_what_python_gives(function, back_end):
    compiled = pad.jit(function)
    for _ in range(2):
        np.testing.assert_allclose(compiled(ONES), function(ONES))
    for mapped in pad.vmap(function), pad.jit(pad.vmap(function)):
        np.testing.assert_allclose(mapped(np.ones((2, 2)))[1], function(ONES))


@pytest.mark.parametrize(("function", "error"), REFUSED_BY_PYTHON.values(), ids=REFUSED_BY_PYTHON)
def test_jit_raises_what_python_raises(function, error, back_end):
    for run in function, pad.jit(function):
        with pytest.raises(error):
            run(ONES)


def test_a_call_with_effects_is_never_run_twice():
    w = pad.Parameter(1.0)

    @pad.jit
    def step(x):
        (w * 2).backward()
        return BEYOND_INT64["product"](x)

    for _ in range(3):
        np.testing.assert_allclose(step(ONES), BEYOND_INT64["product"](ONES))
    assert w.grad == 6


WITHIN_INT64 = {
    "negative power": counted(lambda i: 2**-i),
    "root": counted(lambda i: (0.5 * i) ** 0.5),
    "largest power": counted(lambda i: 2**i / 1, 63),
    "up to the edge": carried(lambda n: n + 1, 2**63 - 71),
    "congruence": carried(lambda n: (1103515245 * n + 12345) % 2**31, 1),
    "division of bytes": counted(lambda i: (pad.array(BYTES) / (100 * i + 1)).sum()),
    "comparison of bytes": counted(lambda i: (pad.array(BYTES) < 100 * i - 200).sum()),
    "clip of bytes": counted(lambda i: np.clip(pad.array(BYTES), -i, 100 * i).sum()),
    "exponent of floats": counted(lambda i: np.ldexp(pad.array(ONES), -i)),
}


@pytest.mark.parametrize("function", WITHIN_INT64.values(), ids=WITHIN_INT64)
@pytest.mark.usefixtures("only_traced")
def test_what_fits_stays_traced(function, back_end):
    found = pad.jit(pad.vmap(function))(np.ones((3, 2)))
    np.testing.assert_allclose(found[0], function(ONES), rtol=1e-14)


def test_what_cannot_overflow_is_not_checked():
    def function(x):
        x = pad.fori_loop(0, 9, lambda i, x: x + x[(3 * i + 1) % 2] * (i // 2 - i**2), x)
        return pad.while_loop(lambda s: s[1].sum() < 9, lambda s: (s[0] + 1, s[1] + s[0]), (0, x))

    assert "Unless" not in pad.jit(function).graph(ONES)
    assert "Unless" in pad.jit(carried(lambda n: n * 3, 1, steps=9)).graph(ONES)


@pytest.mark.parametrize("dtype", ["u1", "i1", "i4", "u8", "i8"])
@pytest.mark.parametrize("number", [-(2**70), -(2**63), -129, -1, 0, 256, 2**63, 2**64])
def test_integers_are_compared_with_any_int_and_clipped_to_any(dtype, number):
    def function(x):
        compared = [x < number, x == number, number <= x, x != number]
        return [*compared, np.clip(x, -abs(number), abs(number))]

    x = np.array([np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max], dtype)
    clipped = [min(max(n, -abs(number)), abs(number)) for n in x.tolist()]
    expected = [x < number, x == number, number <= x, x != number, np.array(clipped, dtype)]
    for ours, theirs in zip(pad.jit(function)(x), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("mean", [np.mean, np.nanmean, np.average, np.median, np.std])
def test_statistics_of_large_integers(mean):
    x = np.array([2**62, 2**62 + 2**40, 2**62 + 2**41, 2**62 + 2**43])
    np.testing.assert_allclose(pad.jit(mean)(x), mean(x))


@pytest.mark.parametrize(
    "function", [np.dot, np.inner, np.multiply.outer, lambda x, i: np.polyval([i, i], x)]
)
def test_a_counter_widens_bytes_where_numpy_makes_an_array_of_it(function):
    def looped(x):
        return pad.scan(lambda i, _: (i + 1, function(x, i)), 200, length=2)[1]

    expected = np.stack([function(BYTES, i) for i in (200, 201)])
    np.testing.assert_array_equal(pad.jit(looped)(BYTES), expected, strict=True)


def test_an_int_from_a_branch_never_wraps_to_the_dtype_of_the_other():
    def function(x):
        return pad.cond(x > 1, lambda: 300, lambda: x)

    assert [pad.jit(function)(x) for x in BYTES] == [0, 1, 300]
    assert pad.vmap(function)(BYTES[:2]).tolist() == [0, 1]
    assert pad.vmap(function)(BYTES).tolist() == [0, 1, 300]
    assert "Unless" not in pad.jit(lambda x: pad.cond(x > 1, lambda: 9, lambda: x)).graph(BYTES[0])


@pytest.mark.parametrize("rate", [lambda n: 2**-n, lambda n: 3 ** (2 - n), lambda n: pow(n, 3, 5)])
def test_powers_of_a_modules_counter(rate):
    class Schedule(pad.nn.Module):
        def __init__(self):
            self.count = 0

        def forward(self, x):
            self.count += 1
            return x * rate(self.count)

    compiled = pad.jit(Schedule())
    for count in range(1, 7):
        np.testing.assert_allclose(compiled(ONES), rate(count))


def test_a_power_of_a_counter_with_a_modulus():
    assert pad.jit(counted(lambda i: pow(i, 2, 5), 5))(ONES).tolist() == [11, 11]


def test_a_first_carry_that_does_not_fit_the_later_ones():
    def changes(x):
        return pad.scan(lambda previous, value: (value, value != previous), -1, x)[1]

    x = np.array([255, 255, 3], np.uint8)
    assert pad.jit(changes)(x).tolist() == [True, False, True]
    assert pad.vmap(changes)(x[None]).tolist() == [[True, False, True]]
