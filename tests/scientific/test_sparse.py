import numpy as np
import pytest
import scipy.sparse
from scientific.checks import (
    assert_batches,
    assert_close,
    assert_compiles_natively,
    both_ways,
    needs_extension,
)

import parallel_ad as pad

RNG = np.random.default_rng(0)
DENSE = RNG.normal(size=(7, 5)) * (RNG.random((7, 5)) < 0.4)
X, IDS = RNG.normal(size=(5, 3)), np.array([2, 0, 2, 1, 0])


def both(function):
    return pad.value_and_grad(lambda *args: np.sin(function(*args)).sum())


@both_ways
@pytest.mark.parametrize(
    "kind", ["csr_array", "csr_matrix", "csc_array", "coo_array", "lil_array", "dia_array"]
)
def test_every_format_multiplies_on_either_side(kind, run):
    matrix = getattr(scipy.sparse, kind)(DENSE)
    transposed = matrix.T
    assert_close(run(both(lambda x: matrix @ x))(X), both(lambda x: DENSE @ x)(X))
    assert_close(run(both(lambda x: x @ transposed))(X.T), both(lambda x: x @ DENSE.T)(X.T))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 3, 16, 37, 100])
def test_products_of_any_width_run_without_python(width, dtype):
    matrix = pad.sparse.csr_array(scipy.sparse.csr_array(DENSE), dtype=dtype)
    x, tolerance = RNG.normal(size=(5, width)).astype(dtype), 1e3 * np.finfo(dtype).eps
    assert_close(matrix @ x, DENSE @ x, tolerance, tolerance)
    gradient = pad.grad(lambda p: np.sin(matrix.with_data(p[0]) @ p[1]).sum())
    assert_compiles_natively(gradient, (matrix.data, x), rtol=tolerance, atol=tolerance)


@needs_extension
def test_a_large_product_is_shared_and_keeps_its_bits():
    matrix = scipy.sparse.csr_array((RNG.random(30_000), RNG.integers(3000, size=(2, 30_000))))
    x, step = RNG.normal(size=(3000, 32)), both(lambda x: matrix @ x)
    compiled, bits = pad.jit(step), set()
    for workers in 1, 3:
        engine = pad.Engine(workers)
        with engine.activate():
            bits.add((step(x)[1].tobytes(), compiled(x)[1].tobytes()))
        engine.close()
    assert len(bits) == 1 and str(compiled.plan(x)).count("sparse_row") > 4
    assert_close(compiled(x)[1], matrix.T @ np.cos(matrix @ x))


@pytest.mark.parametrize("change", ["sort_indices", "sum_duplicates", "eliminate_zeros"])
@pytest.mark.parametrize(
    "wrap",
    [
        pad.sparse.csr_array,
        lambda a: pad.sparse.csr_array((a.data, a.indices, a.indptr), a.shape),
        lambda a: pad.sparse.csr_array(a).with_data(a.data),
    ],
)
def test_scipy_may_reorder_the_original_in_place(wrap, change):
    original = scipy.sparse.csr_array(([0.0, 1, 4, 2, 3], [0, 1, 0, 1, 1], [0, 4, 5]), (2, 2))
    dense, wrapped = original.toarray(), wrap(original)
    compiled = pad.jit(lambda x: (wrapped @ x, original @ x, pad.sparse.csr_array(original) @ x))
    compiled(np.eye(2))
    getattr(original, change)()
    np.testing.assert_array_equal([wrapped.toarray(), *compiled(np.eye(2))], [dense] * 4)
    original.data *= 2
    np.testing.assert_array_equal(compiled(np.eye(2)), [dense, 2 * dense, 2 * dense])


def test_a_compiled_function_follows_its_matrix():
    matrix = scipy.sparse.csr_array(DENSE)
    closed, given = pad.jit(lambda x: matrix @ x), pad.jit(lambda a, x: a @ x)

    def check():
        assert_close([closed(X), given(matrix, X)], [matrix @ X] * 2)

    check()
    matrix.data *= 2
    check()
    matrix.data = matrix.data + 1
    check()
    matrix.indices[:] = 4 - matrix.indices
    check()
    matrix = scipy.sparse.csr_array(DENSE[::-1])
    check()


def test_a_masked_nan_stays_out_of_the_gradients():
    matrix = pad.sparse.coo_array((np.array([2.0, np.nan]), ([0, 1], [0, 0])))
    assert pad.grad(lambda x: (matrix @ x)[0])(np.ones(1)) == 2
    diagonal = pad.sparse.coo_array((np.ones(2), ([0, 1], [0, 1])))
    gradient = pad.grad(lambda v: (diagonal.with_data(v) @ np.array([3, np.nan]))[0])(np.ones(2))
    assert list(gradient) == [3, 0]


def test_arithmetic_is_that_of_the_dense_matrix():
    a, other = pad.sparse.csr_array(scipy.sparse.csr_array(DENSE)), scipy.sparse.eye_array(7, 5)
    found = (2 * a - a / X[:, 0] + other).T
    expected = (2 * DENSE - DENSE / X[:, 0] + np.eye(7, 5)).T
    assert_close([found.toarray(), found.to_scipy().toarray()], [expected] * 2)
    assert_close([found.diagonal(), found.sum(0)], [expected.diagonal(), expected.sum(0)])


def test_products_and_solves_batch():
    matrix = pad.sparse.csr_array(scipy.sparse.csr_array(DENSE[:5] + 4 * np.eye(5)))
    values, x = matrix.data + 0.1 * RNG.normal(size=(3, matrix.nnz)), RNG.normal(size=(3, 5, 2))
    for function in (lambda a, x: a @ x), pad.sparse.spsolve:

        def loss(values, x, function=function):
            return np.sin(function(matrix.with_data(values), x)).sum()

        assert_batches(pad.value_and_grad(loss, (0, 1)), values, x)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "softmax"])
def test_segments_batch_and_run_without_python(name):
    step = both(lambda x, ids: getattr(pad.sparse, f"segment_{name}")(x, ids, 3))
    assert_compiles_natively(step, X, IDS)
    assert_batches(step, np.stack([X, -X]), np.stack([IDS, 2 - IDS]))


@pytest.mark.parametrize("bad", [-1, 3])
def test_an_id_out_of_range_is_refused(bad):
    def total(ids):
        return pad.sparse.segment_sum(X, ids, 3)

    compiled, wrong = pad.jit(total), np.where(IDS == 1, bad, IDS)
    compiled(IDS)
    for attempt in total, compiled, lambda ids: pad.vmap(total)(np.stack([IDS, ids, IDS])):
        with pytest.raises(IndexError):
            attempt(wrong)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: pad.sparse.coo_array(([1.0], ([3], [0])), (2, 2)), ValueError, "Row 3"),
        (lambda: pad.sparse.coo_array(([1.0], ([-1], [0])), (2, 2)), ValueError, "negative"),
        (lambda: pad.sparse.coo_array(([1.0, 2.0], ([0], [0]))), ValueError, "as many values"),
        (lambda: pad.sparse.csr_array(([1.0], [0], [0, 2])), ValueError, "indptr"),
        (lambda: pad.sparse.csr_array(DENSE), TypeError, "takes"),
        (
            lambda: pad.Tensor(X) @ scipy.sparse.csr_array(DENSE),
            ValueError,
            r"\(5, 3\) and \(7, 5\)",
        ),
        (
            lambda: pad.sparse.spsolve(scipy.sparse.csr_array((5, 5)), X),
            np.linalg.LinAlgError,
            "Singular",
        ),
        (lambda: pad.sparse.segment_sum(X, IDS * 1.0), TypeError, "integers"),
        (lambda: pad.sparse.segment_sum(X, IDS[1:]), ValueError, "one id for each row"),
    ],
)
def test_bad_input_is_named(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()
