"""Each C kernel against its NumPy definition, on every layout and on each instruction set."""

import itertools
import os
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.kernels import elementwise, lookup, lu, products, rows, sums, tiling
from parallel_ad.native import IS_BUILT
from parallel_ad.ops.activations import Gelu, Sigmoid, Silu, Tanh
from parallel_ad.scaling import steps, workloads

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")
FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])
CHAINS = [
    elementwise.chain,
    elementwise.mutual_chain,
    elementwise.chain_divide,
    *(kind.gradient.ufunc for kind in (Sigmoid, Tanh, Silu, Gelu)),
]


def layouts(x):
    wide = np.repeat(x, 2, axis=-1)
    return [x, np.asfortranarray(x), wide[..., ::2], x[..., ::-1].copy()[..., ::-1]]


def assert_agrees(kernel, *arrays):
    with np.errstate(all="ignore"):
        expected = kernel.definition(*arrays)
    actual = kernel(*arrays)
    for got, wanted in zip(
        *((x if type(x) is tuple else [x]) for x in (actual, expected)), strict=True
    ):
        assert got.dtype == wanted.dtype
        tolerance = 40 * np.finfo(got.dtype).eps if got.dtype.kind == "f" else 0
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale)


@FLOATS
@pytest.mark.parametrize("shape", [(0, 3), (3, 1), (2, 7), (5, 16), (3, 4, 37), (70, 1100)])
def test_elementwise_and_row_kernels(dtype, shape):
    rng = np.random.default_rng(0)
    first, second = rng.standard_normal((2, *shape)).astype(dtype)
    for x, y in itertools.product(layouts(first), [*layouts(second)[:2], second * 0 + 1]):
        for kernel in (
            Sigmoid.ufunc,
            Gelu.ufunc,
            Silu.ufunc,
            rows.softmax,
            rows.log_softmax,
        ):
            assert_agrees(kernel, x)
        for kernel in (sums.row_sum, rows.row_max, rows.row_min):
            assert_agrees(kernel, x)
        for kernel in CHAINS:
            assert_agrees(kernel, x, y)
        for sharpness in 1, 30:
            assert_agrees(rows.softmax_grad, x, rows.softmax(y * sharpness))
            assert_agrees(rows.log_softmax_grad, x, rows.log_softmax(y * sharpness))
        assert_agrees(elementwise.gate, x, y, 0.25)
        assert_agrees(elementwise.select, x > y, x, dtype(2))
        assert_agrees(elementwise.adam, x, y, x, y * y, 0.1, 0.001, 0.01, 2.0, 1e-8, 0.99)
        assert_agrees(rows.normalize, x, dtype(0.01))
        assert_agrees(rows.normalize_grad, y, x, dtype(0.01))


@FLOATS
def test_special_values(dtype):
    x = np.array([-np.inf, -1e30, -800, -80, -0.0, 0, 3, 800, np.inf, np.nan], dtype)
    a, b = np.meshgrid(x, x)
    with np.errstate(all="ignore"):
        for kernel in (Sigmoid.ufunc, Gelu.ufunc, Silu.ufunc):
            assert_agrees(kernel, x)
        for kernel in CHAINS:
            assert_agrees(kernel, a, b)
        assert_agrees(elementwise.gate, a, b, 0.0)
        for kernel in (rows.softmax, rows.row_max, rows.row_min):
            assert_agrees(kernel, np.stack([a, b], axis=-1))


@FLOATS
def test_sigmoid_keeps_its_relative_accuracy_in_the_tail(dtype):
    x = np.linspace(-80, 5, 5001).astype(dtype)
    exact = 1 / (1 + np.exp(-x.astype(np.longdouble)))
    np.testing.assert_allclose(Sigmoid.ufunc(x), exact, rtol=3 * np.finfo(dtype).eps)


def test_long_float32_sums_stay_accurate():
    x = np.full(4_000_000, 0.1, np.float32)
    np.testing.assert_allclose(sums.row_sum(x), 400_000, rtol=3e-7)
    np.testing.assert_allclose(sums.row_sum(x.reshape(-1, 2).T), 200_000, rtol=3e-7)


@pytest.mark.parametrize("columns", [1, 2])
def test_long_float32_products_stay_accurate(columns):
    x, ones = np.full((1_000_003, 3), 0.1, np.float32), np.ones((1_000_003, columns), np.float32)
    found = products.matmul_add(x.T, ones, np.full((3, columns), 1000, np.float32))
    np.testing.assert_allclose(found, 101_000.3, rtol=5e-6)


@FLOATS
@pytest.mark.parametrize("m, k, n", [(1, 1, 1), (1, 5, 9), (9, 5, 1), (7, 1, 7), (19, 6, 70)])
@pytest.mark.parametrize("share", [0, 0.01, 0.2])
def test_products_in_which_zeros_win(dtype, m, k, n, share):
    rng = np.random.default_rng(0)
    values, odds = [np.nan, np.inf, -np.inf, 0, 2, -3], [share] * 3 + [1 / 3 - share] * 3
    a, b = (rng.choice(values, (4, *shape), p=odds).astype(dtype) for shape in [(m, k), (k, n)])
    with np.errstate(invalid="ignore"):
        exact = elementwise.mutual_chain.definition(a[..., None], b[:, None]).sum(axis=2)
    for left, right in itertools.product(layouts(a), layouts(b)):
        for found in (
            products.chain_matmul(left, right),
            products.chain_matmul.definition(left, right),
            products.chain_matmul_add(left, right, np.ones_like(exact)) - 1,
        ):
            np.testing.assert_array_equal(found, exact)


@FLOATS
def test_products(dtype):
    rng = np.random.default_rng(0)
    shapes = [
        *itertools.product([0, 1, 5, 19], repeat=3),
        (13, 800, 70),
        (301, 40, 531),
        (1, 99, 300),
        (5, 400, 150),
        (31, 130, 200),
    ]
    for m, k, n in shapes:
        a, b, c = (rng.standard_normal(s).astype(dtype) for s in [(m, k), (k, n), (m, n)])
        for left, right in itertools.product(layouts(a)[:3], layouts(b)):
            assert_agrees(products.matmul, left, right)
        for out in layouts(np.zeros_like(c)):
            products.matmul_add(a, b, c, out=(out,))
            np.testing.assert_allclose(out, a @ b + c, atol=2000 * np.finfo(dtype).eps)


def test_gradient_products_stay_native_on_every_instruction_set():
    compiled, x = pad.jit(pad.grad(lambda w, x: (x @ w)[0].sum())), np.array([[1, 2], [np.nan, 3]])
    np.testing.assert_array_equal(compiled(np.eye(2), x), [[1, 1], [2, 2]])
    assert "chain_matmul" in str(compiled.plan(np.eye(2), x))


def test_a_recurrent_network_needs_no_python_on_any_instruction_set():
    step = steps.built_in_step(workloads.WORKLOADS["lstm64"](hidden=8, steps=3), compiled=True)
    plan = step.func.plan(*step.args)
    assert "matmul_add" in plan and "in Python" not in plan


@FLOATS
def test_a_large_product_over_an_empty_axis(dtype):
    assert not products.product(np.ones((900, 0), dtype), np.ones((0, 900), dtype)).any()


@FLOATS
def test_lu(dtype):
    lu.load_lapack()
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 11, 11)).astype(dtype), rng.random((11, 3)).astype(dtype)
    for matrices in layouts(a):
        assert_agrees(lu.lu_factor, matrices)
    factors, pivots = lu.lu_factor(a)
    for given, transposed in itertools.product(layouts(factors), [np.True_, np.False_]):
        assert_agrees(lu.lu_solve, given, pivots, b, transposed)
    wild = np.array([-5, 2**31 - 1, *range(9)], np.int32)
    assert lu.lu_solve(factors, wild, b, np.False_).shape == (2, 11, 3)


@FLOATS
@pytest.mark.parametrize("width", [1, 3, 37])
def test_lookups(dtype, width):
    rng = np.random.default_rng(0)
    tables, values = (rng.random((2, n, width)).astype(dtype) for n in (5, 9))
    chosen = rng.integers(5, size=(2, 9))
    for table, value in itertools.product(layouts(tables), layouts(values)):
        for kernel, arrays in [
            (lookup.take_row, (table, chosen[:, 0])),
            (lookup.add_rows, (value, chosen, table)),
        ]:
            np.testing.assert_array_equal(kernel.ufunc(*arrays), kernel.definition(*arrays))
    wild = np.array([-1, 5, 2**62, -(2**63), 5, 5, 5, 5, 5])
    np.testing.assert_array_equal(lookup.add_rows.ufunc(values, wild, tables), tables)
    untouched = np.zeros((9, width), dtype)
    assert not lookup.take_row.ufunc(tables[0], wild, out=untouched).any()
    for place in lookup.place.ufunc, lookup.place.definition:
        assert place(np.array([-5, -1, 0, 4]), -5, 5).tolist() == [0, 4, 0, 4]
        with pytest.raises(IndexError, match="index -6 is not from -5 to 4"):
            place(np.array([0, -6]), -5, 5)


@pytest.mark.skipif("PARALLEL_AD_SIMD" in os.environ, reason="this is the inner run")
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="there is only one")
@pytest.mark.parametrize("instruction_set", ["avx2", "baseline"])
def test_narrower_instruction_sets(instruction_set):
    environment = {**os.environ, "PARALLEL_AD_SIMD": instruction_set}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    command += [str(Path(__file__).parents[1] / "ops" / "test_masked_nans.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@FLOATS
@pytest.mark.parametrize(
    "shapes",
    [
        ((300, 90), (90, 170)),
        ((33, 700), (700, 530)),
        ((1, 5, 99, 64), (3, 1, 64, 80)),
        ((900, 1), (1, 700)),
    ],
)
def test_tiled_products_and_rows(dtype, shapes):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    bias = rng.standard_normal(b.shape[-1]).astype(dtype)
    for left, right in zip(layouts(a), layouts(b)[::-1], strict=True):
        results = []
        for workers in (1, 3):
            with pad.Engine(workers):
                y = products.product(left, right, bias)
                results.append(
                    [y, tiling.by_rows(rows.normalize, y[..., ::-1], np.array(1, dtype))]
                )
        np.testing.assert_array_equal(*results)
        np.testing.assert_allclose(y, a @ b + bias, atol=3000 * np.finfo(dtype).eps)
        np.testing.assert_array_equal(results[0][1], rows.normalize(y[..., ::-1], dtype(1)))


@FLOATS
def test_an_unpickled_operand_gives_a_product_the_same_bits(dtype):
    """Its dtype is equal to the other's, but is another object."""
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(dtype) for shape in [(9, 17), (17, 1)])
    unpickled = pickle.loads(pickle.dumps(b))
    np.testing.assert_array_equal(products.product(a, unpickled), products.product(a, b))
