"""Every NumPy function gives NumPy's result, or raises, on booleans, integers and float16."""

import numpy as np
import pytest
from ops.records import all_records
from ops.test_records import each, leaves_of, naming

import parallel_ad as pad

pytestmark = pytest.mark.filterwarnings("ignore")

# Each dtype, and whether its values come near its limits.
RANGES = [("?", False), ("i1", True), ("u1", True), ("i8", False), ("i8", True), ("u8", True)]
RANGES += [("f2", False), ("f2", True)]
RECORDS = [x for x in all_records().values() if x.name.startswith("numpy") and not x.alias_of]


def narrowed(x, spec, dtype, extreme):
    if dtype.kind == "b":
        return x > (spec.low + spec.high) / 2
    unit = x / (np.abs(x).max(initial=0) or 1)
    if dtype.kind == "f":
        return (6e4 * unit if extreme else x).astype(dtype)
    if dtype.kind == "u" and (unit < 0).any():
        unit = (unit + 1) / 2
    if not extreme:
        return (5 * unit).astype(dtype)
    return (0.99 * np.iinfo(dtype).max * unit).astype(dtype) | 1  # Odd, so no float64 holds it.


def variants(sample, dtype, extreme):
    """The inputs with all narrowed, and with only the first or the last."""
    arrays = sample.draw(np.float64)
    floats = [k for k, x in enumerate(arrays) if x.dtype.kind == "f"]
    for chosen in dict.fromkeys(map(tuple, [floats, floats[:1], floats[-1:]])):
        yield [
            np.asarray(narrowed(x, spec, dtype, extreme)) if k in chosen else x
            for k, (x, spec) in enumerate(zip(arrays, sample.inputs, strict=True))
        ]


def results_of(function, arrays, wrap=np.asarray):
    """None if it raises."""
    try:
        return [np.asarray(y) for y in leaves_of(function(*[wrap(x.copy()) for x in arrays]))]
    except (TypeError, ValueError, IndexError, ArithmeticError, pad.TraceError):
        return None


def agrees(ours, theirs, half):
    if ours.shape != theirs.shape or theirs.dtype.kind not in "fc" or ours.dtype.kind not in "fc":
        return np.array_equal(ours, theirs)
    bits = 16 if half else np.finfo(ours.dtype).bits
    tolerance, finite = {16: 2e-2, 32: 1e-4}.get(bits, 1e-9), np.isfinite(theirs)
    ours, theirs = ours.astype(complex), theirs.astype(complex)
    scale = np.abs(theirs[finite]).max(initial=0)
    close = np.isclose(ours, theirs, tolerance, tolerance * scale)
    return np.where(finite, close, ~np.isfinite(ours))


def check(record, sample, arrays, compiled):
    reference, function = sample.bind(record.reference), sample.bind(record.run)
    if (expected := results_of(reference, arrays)) is None:
        return
    # Where a step of NumPy's own overflows, the result of double precision is as good.
    wide = results_of(reference, arrays, lambda x: x.astype(float)) or expected
    half = any(x.dtype == np.float16 for x in arrays)
    runs = [results_of(function, arrays, pad.Tensor)]
    if compiled and results_of(function := pad.jit(function), arrays) is not None:
        runs.append(results_of(function, arrays))
    for found in filter(None, runs):
        for ours, theirs, exact in zip(found, expected, wide, strict=True):
            if theirs.dtype.kind == "f" and theirs.size and np.isnan(theirs).all():
                theirs = theirs.astype(ours.dtype)  # NumPy takes a shortcut with its own dtype.
            assert ours.dtype == theirs.dtype or (half and not record.keeps_dtype)
            if record.name == "numpy.top_k" and ours is found[1]:
                continue  # NumPy leaves open which of equal values it takes.
            right = agrees(ours, theirs, half)
            if ours.dtype.kind in "fc":
                right = right | agrees(ours, exact.astype(ours.dtype), half)
            assert np.all(right), f"{ours} for {theirs}, from {arrays}"


@each(RECORDS)
def test_value_and_dtype_are_numpys(record):
    for dtype, extreme in RANGES:
        for sample in record.calls:
            if dtype == "u8" and "end_values" in sample.arguments[1]:
                continue  # The ramp goes below zero, and the cast of that is undefined.
            for turn, arrays in enumerate(variants(sample, np.dtype(dtype), extreme)):
                with naming(sample, dtype):
                    check(record, sample, arrays, compiled=not turn and (extreme or dtype == "?"))


def test_a_python_int_widens_a_dot_product():
    found = np.dot(3, pad.Tensor(np.int8([100, -100])))
    np.testing.assert_array_equal(found.data, np.array([300, -300]), strict=True)


def test_geomspace_has_exact_ends():
    found = np.geomspace(pad.Tensor(5.0), 1000, 2, dtype=int)
    np.testing.assert_array_equal(found.data, [5, 1000])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8])
@pytest.mark.parametrize(
    "function",
    [
        *(np.sum, np.prod, np.cumsum, np.cumprod, np.nanprod, np.nancumsum),
        *(np.add.reduce, np.multiply.reduce, np.add.accumulate, np.multiply.accumulate),
        lambda x, dtype: np.add.reduceat(x, [0, 1], dtype=dtype),
    ],
)
def test_sums_and_products_keep_the_dtype_that_is_asked_for(function, dtype):
    x = np.array([3, 100, 120, 77])
    found = function(pad.Tensor(x), dtype=dtype)
    np.testing.assert_array_equal(found.data, function(x, dtype=dtype), strict=True)
