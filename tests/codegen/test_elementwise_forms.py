"""Each elementwise form against its ufunc or its Kernel's definition."""

import itertools

import numpy as np
import pytest

from parallel_ad.backends.cpu.codegen import elementwise, fusion
from parallel_ad.backends.cpu.instructions.views import external
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.backends.cpu.plan import Plan
from parallel_ad.kernels import elementwise as kernels
from parallel_ad.kernels import lookup, random

ARITY = {"chain": 2, "mutual_chain": 2, "chain_divide": 2, "gate": 3, "select": 3}
FORMS = [
    (routine, np.dtype(name))
    for name in "dfqbI?"
    for routine in elementwise.forms_for(np.dtype(name))
    # These take only int64, and have tests of their own.
    if routine not in (lookup.place, random.random_bits, random.random_fraction)
]


@pytest.fixture(autouse=True)
def even_alone(always, monkeypatch):
    monkeypatch.setattr(fusion, "_gains_alone", lambda step: True)


def generated(routine, inputs, dtype):
    """Python numbers among the inputs are constants of the plan."""
    builder, out = Builder(), external(inputs[0].shape, np.dtype(dtype))
    views = [
        external(x.shape, x.dtype) if np.ndim(x) else builder.scalar(x, inputs[0].dtype)
        for x in inputs
    ]
    builder.emit(routine, [view.broadcast(out.shape) for view in views], out)
    plan = Plan(builder.cut())
    assert all(str(step).startswith("fused") for task in plan.tasks for step in task.instructions)
    values = {view.buffer: x for view, x in zip(views, inputs, strict=True) if np.ndim(x)}
    values[out.buffer] = np.empty(out.shape, dtype)
    plan.run(values)
    return values[out.buffer]


def edges(dtype):
    if dtype.kind == "b":
        return np.array([0, 1, 2, 255], np.uint8).view(bool)
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        return np.array([0, 1, 2, 7, 8, 63, 64, 100, -1, -2, -7, limits.min, limits.max]).astype(
            dtype
        )
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny / 3, info.tiny, 1e-20, 0.5, 1, 2.5, 30, 1e7]
    sizes += [info.max, np.inf]
    return np.array([*sizes, *(-size for size in np.array(sizes, dtype)), np.nan], dtype)


def reference(routine, inputs):
    with np.errstate(all="ignore"):
        if routine is kernels.copy:
            return inputs[0] != 0 if inputs[0].dtype == bool else inputs[0]
        inputs = [x.view(np.uint8) != 0 if x.dtype == bool else x for x in inputs]
        return getattr(routine, "definition", routine)(*inputs)


@pytest.mark.parametrize(("routine", "dtype"), FORMS, ids=lambda x: getattr(x, "__name__", str(x)))
def test_edge_values(routine, dtype):
    count = getattr(routine, "nin", ARITY.get(routine.__name__, 1 + ("_grad" in routine.__name__)))
    inputs = [x.ravel() for x in np.meshgrid(*[edges(dtype)] * count)]
    if routine is kernels.select:
        inputs[0] = inputs[0] > 0
    expected = reference(routine, inputs)
    found = generated(routine, inputs, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected)
        return
    info = np.finfo(dtype)
    # The Kernels give 0 in place of a denormal slope, as they do in C, and gelu's is a fit.
    tiny = info.smallest_subnormal if type(routine) is np.ufunc else info.tiny * abs(inputs[0])
    dear = elementwise.form_of(routine, tuple(x.dtype for x in inputs))[1] > 1
    dear |= routine in (np.radians, np.degrees)  # NumPy rounds the factor otherwise.
    with np.errstate(all="ignore"):
        close = abs(found - expected) <= (4 * info.eps * abs(expected) + tiny) * dear
        close |= "gelu" in routine.__name__ and abs(found - expected) < 1e-6
    close |= (found == expected) | np.isnan(found) & np.isnan(expected)
    assert close.all(), [x[~close] for x in (*inputs, found, expected)]
    if type(routine) is np.ufunc and not routine.__name__.endswith(("imum", "fmax", "fmin")):
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("ufunc", "low", "high", "most"),
    [
        (np.exp, -1, 1, 1.2),
        (np.expm1, -1, 1, 2),
        (np.log, 0, 1e30, 1.2),
        (np.log1p, -1, 1e30, 1.6),
        (np.tanh, -25, 25, 3),
        (np.sin, -3e6, 3e6, 2.5),
        (np.cos, -3e6, 3e6, 2.5),
    ],
)
def test_units_in_the_last_place(ufunc, low, high, most, dtype):
    if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
        pytest.skip("no wider type to compare with")
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    if high == 1:
        low, high = np.log(info.smallest_subnormal), np.log(info.max) * (1 - info.eps)
    sizes = np.exp(rng.uniform(-40, 70, 20_000))
    x = np.concatenate(
        [rng.uniform(low, high, 20_000), rng.uniform(-4, 4, 20_000), sizes, -sizes, sizes**-1]
    )
    x = np.concatenate([x, np.arange(2000) * np.pi / 2]).astype(dtype)
    x = x[(low < x) & (x < high)]
    exact = ufunc(x.astype(np.longdouble))
    error = abs(generated(ufunc, [x], dtype) - exact) / np.spacing(abs(exact).astype(dtype))
    assert error.max() <= most


@pytest.mark.parametrize("exponent", [-12, -2, -1.5, -0.5, 0, 0.5, 1, 1.5, 3, 7])
def test_powers_with_a_simple_exponent(exponent):
    x = edges(np.dtype(float))
    x = x[(abs(x) > 1e-25) & (abs(x) < 1e25) | (x == 0) | ~np.isfinite(x)]
    with np.errstate(all="ignore"):
        expected = x ** float(exponent)  # In NumPy 2.0, only the operator takes 0.5 as a root.
    np.testing.assert_allclose(generated(np.power, [x, exponent], float), expected, rtol=2e-15)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations("?bIqQfd", 2)))
def test_casts(source, target):
    x = np.array([0, 1, 2, 3.75, 100, 127] * 3).astype(source)
    x = x if "?" in source + target or {source, target} & {*"IQ"} else np.concatenate([x, -x])
    np.testing.assert_array_equal(generated(kernels.copy, [x], target), x.astype(target))


@pytest.mark.parametrize("ufunc", [np.arctan2, np.hypot, np.power])
def test_other_ufuncs_are_numpys_own_loops(ufunc):
    a, b = np.random.default_rng(0).random((2, 21))
    np.testing.assert_array_equal(generated(ufunc, [a, b], float), ufunc(a, b))
