"""The checks that every function gets, on the samples of its record."""

import re
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from ops.records import all_records
from ways import ways

import parallel_ad as pad
from parallel_ad import trees
from parallel_ad.core.dispatch import IMPLEMENTATIONS
from parallel_ad.native import IS_BUILT
from parallel_ad.testing import check_grads

RECORDS = list(all_records().values())
# Registry entries that are not functions of arrays.
NOT_FUNCTIONS = {
    "__array_namespace__",
    "backward",
    "out",
    "in place",
    "restore view",
    "ufunc",
    "updating",
}
MANUAL = (Path(__file__).parents[2] / "docs" / "generated-code.md").read_text()
LEFT_TO_PYTHON = set(re.findall(r"`([\w.]+)`", MANUAL.partition("## What is left to Python")[2]))


def short_name(record):
    return re.sub(r"^(numpy|scipy|parallel_ad(\.\w+)*)\.", "", record.name)


def each(records):
    return pytest.mark.parametrize("record", list(records), ids=lambda record: record.name)


def dtypes_of(record, single=True):
    double = [np.float64, np.complex128][: 1 + record.complex]
    return double + [np.float32, np.complex64][: len(double) * single]


@contextmanager
def naming(sample, dtype):
    try:
        yield
    except Exception as error:
        error.add_note(f"In {np.dtype(dtype)}: {sample}")
        raise


def is_inexact(value):
    return hasattr(value, "dtype") and hasattr(value, "shape") and value.dtype.kind in "fc"


def leaves_of(result):
    return [x.data if isinstance(x, pad.Tensor) else x for x in trees.flatten(result)[0]]


def as_tensors(arrays):
    return [pad.Tensor(x, requires_grad=is_inexact(x)) for x in arrays]


def assert_close(found, expected, dtype, same_dtype=True):
    tolerance = 2e-4 if np.finfo(dtype).bits == 32 else 1e-10
    for ours, theirs in zip(leaves_of(found), leaves_of(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        if np.asarray(theirs).dtype.kind in "fc":
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(ours, theirs)
        assert not same_dtype or np.asarray(ours).dtype == np.asarray(theirs).dtype


def with_gradients(function, varied):
    """Gives the result, and the gradients in the `varied` inputs of a weighted sum of it."""

    def loss(*arrays):
        result = function(*arrays)
        total = 0.0
        for y in filter(is_inexact, trees.flatten(result)[0]):
            weights = np.cos(np.arange(1, y.size + 1)) * (1 + 0.5j if y.dtype.kind == "c" else 1)
            total = total + np.sum(np.real(y * weights.astype(y.dtype).reshape(y.shape)))
        return total, result

    return pad.grad(loss, tuple(varied), has_aux=True)


def differentiable(arrays):
    return [k for k, x in enumerate(arrays) if is_inexact(x)]


def check_value(record, sample, dtype):
    arrays = sample.draw(dtype)
    found = sample.bind(record.run)(*as_tensors(arrays))
    expected = sample.bind(record.reference)(*sample.draw(dtype))
    assert_close(found, expected, dtype, record.keeps_dtype)
    for after, before in zip(arrays, sample.draw(dtype), strict=True):
        np.testing.assert_array_equal(after, before, "An input was changed.")


def check_derivatives(record, sample, dtype, order):
    arrays, function = sample.draw(dtype), sample.bind(record.run)
    if differentiable(arrays) and any(map(is_inexact, leaves_of(function(*as_tensors(arrays))))):
        check_grads(function, arrays, order)


def test_every_registered_function_has_a_record():
    missing = [key for key in IMPLEMENTATIONS if key not in {*all_records(), *NOT_FUNCTIONS}]
    assert not missing, "Add records in tests/ops/samples/."


@each(RECORDS)
def test_value_and_dtype_match_the_reference(record):
    for dtype in dtypes_of(record):
        for sample in record.calls:
            with naming(sample, dtype):
                check_value(record, sample, dtype)


@each(record for record in RECORDS if record.gradient)
def test_first_and_second_derivatives(record):
    for dtype in dtypes_of(record, single=False):
        for sample in record.calls:
            with naming(sample, dtype):
                check_derivatives(record, sample, dtype, order=2)


@each(RECORDS)
def test_gradients_in_single_precision_and_one_input_at_a_time(record):
    any_gradient = False
    for dtype in dtypes_of(record)[1 + record.complex :]:
        for sample in record.calls:
            arrays, function = sample.draw(dtype), sample.bind(record.run)
            if not (varied := differentiable(arrays)):
                continue
            wide = [x.astype(np.result_type(x, 1.0, "d")) if is_inexact(x) else x for x in arrays]
            with naming(sample, dtype):
                expected, _ = with_gradients(function, varied)(*wide)
                for k, gradient in zip(varied, expected, strict=True):
                    (found,), _ = with_gradients(function, [k])(*arrays)
                    assert (found.shape, found.dtype) == (arrays[k].shape, arrays[k].dtype)
                    scale = max(1, np.abs(gradient).max(initial=0))
                    np.testing.assert_allclose(found, gradient, rtol=0, atol=1e-3 * scale)
                    any_gradient |= found.any()
    assert any_gradient == record.gradient


@each(RECORDS)
def test_jit_replays_on_fresh_values(record, request):
    """Also checks the manual's list of what a plan leaves to Python."""
    generating = request.config.getoption("--always-generate")
    if not generating:
        request.getfixturevalue("no_generated_code")
    dtypes = dtypes_of(record)
    # The first sample runs in every dtype, and the others take turns.
    turns = [(sample, dtypes[k % len(dtypes)]) for k, sample in enumerate(record.calls)]
    turns += [(record.calls[0], dtype) for dtype in dtypes[1:]]
    for turn, (sample, dtype) in enumerate(turns):
        function = sample.bind(record.run)
        if record.gradient:
            function = with_gradients(function, differentiable(sample.draw(dtype)))
        compiled = pad.jit(function)
        for seed in range(3):
            with naming(sample, dtype):
                found = compiled(*sample.draw(dtype, seed))
                expected = function(*map(pad.Tensor, sample.draw(dtype, seed)))
                assert_close(found, expected, dtype)
        with naming(sample, dtype):
            assert not ways(compiled).eager, compiled.explain()
            assert ways(compiled).replayed == 1 or not record.jit, compiled.explain()
        if IS_BUILT and record.jit and not generating and not turn:
            in_python = "in Python" in compiled.plan(*sample.draw(dtype))
            assert in_python == (short_name(record) in LEFT_TO_PYTHON), "Update the manual."


@pytest.fixture(scope="module")
def engines():
    with ExitStack() as stack:
        engines = [pad.Engine(workers) for workers in (1, 2, 3, 8)]
        for engine in engines:
            stack.callback(engine.close)
        yield engines


class Costly(pad.Operation):
    """Declares no cost, so the engine gives its branch a thread however small the arrays are."""

    def forward(self, y):
        return y.copy()

    def backward(self, grad):
        return grad


@each(record for record in RECORDS if record.gradient and record.alias_of is None)
def test_same_bits_for_any_number_of_workers(record, engines):
    sample = record.calls[0]
    arrays, function = sample.draw(np.float32), sample.bind(record.run)

    def branches(*inputs):
        results = trees.flatten([function(*inputs) for _ in range(3)])[0]
        return [Costly.apply(y) * 1.1**k for k, y in enumerate(filter(is_inexact, results))]

    bits = set()
    for engine in engines:
        with engine.activate():
            gradients, _ = with_gradients(branches, differentiable(arrays))(*arrays)
        bits.add(b"".join(gradient.tobytes() for gradient in gradients))
    assert len(bits) == 1


@each(record for record in RECORDS if record.varied is not None)
def test_varied_shapes_axes_and_broadcasts(record):
    @settings(
        max_examples=8,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(record.varied)
    def check(sample):
        check_value(record, sample, np.float64)
        check_derivatives(record, sample, np.float64, order=1)

    check()
