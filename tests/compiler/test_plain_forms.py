"""Calls that eager mode leaves to NumPy give the same in a plan, without Python."""

import numpy as np
import pytest
import scipy.sparse
from scientific.checks import assert_close, assert_compiles_natively

import parallel_ad as pad
from parallel_ad.native import IS_BUILT

pytestmark = pytest.mark.usefixtures("no_generated_code")
RNG = np.random.default_rng(0)
EDGES = np.array(
    [[0.5, -2.675, np.inf, 0.5, 1250], [np.nan] * 5, [0, -np.inf, np.nan, 3, 1e-9], [4, 1, 1, 2, 7]]
)
SPARSE = scipy.sparse.csr_array(np.triu(RNG.normal(size=(5, 5))) * (1 + 2j))
CALLS = {
    "round": lambda x: [np.round(x, decimals) for decimals in (0, 2, -2)],
    "isclose": lambda x: [np.isclose(x, x[::-1], 0.5, equal_nan=flag) for flag in (False, True)],
    "tests": lambda x: [np.isposinf(x), np.isneginf(x), np.isreal(x), np.iscomplex(x + 1j)],
    "sinc": np.sinc,
    "frexp": lambda x: np.frexp(x[3]),
    "unwrap": lambda x: [np.unwrap(x[3]), np.unwrap(x, 2, axis=0, period=2)],
    "nanmax": lambda x: [np.nanmax(x, 1), np.nanmin(x, 0, keepdims=True), np.nanargmin(x, 0)],
    "median": lambda x: [np.median(x[1:], 1), np.nanmedian(x[[1, 3]], 1), np.nanmedian(x[2, 2:])],
    "percentile": lambda x: [np.percentile(x[3], [0, 30, 100]), np.nanquantile(x[2, 2:], 0.25)],
    "accumulate": lambda x: [np.maximum.accumulate(x, 1), np.minimum.accumulate(x)],
    "digitize": lambda x: [
        np.digitize(x, bins, right)
        for bins in ([0, 1, 1, 4], [4, 1, 0], [1, 1], [2])
        for right in (False, True)
    ],
    "searchsorted": lambda x: np.searchsorted([0, 1, 4], x, "right"),
    "isin": lambda x: [
        np.isin(x, [1, np.nan]),
        np.isin(x, np.arange(40, dtype=x.dtype), False, True),
    ],
    "choose": lambda x: [
        np.choose(x[3].astype(int) - 2, x[:3], mode=mode) for mode in ("wrap", "clip")
    ],
    "unravel_index": lambda x: [np.unravel_index(x[3].astype(int), (2, 2, 3), k) for k in "CF"],
    "convolve": lambda x: [
        np.convolve(x[row], x[other, :taps], mode)
        for row, other, taps in [(3, 0, 2), (3, 0, 4), (0, 3, 1)]
        for mode in ("full", "same", "valid")
    ],
    "correlate": lambda x: np.correlate(x[3, :2] + 1j, x[3] * (1 - 2j), "full"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", "df")
@pytest.mark.parametrize("name", CALLS)
def test_edge_values_are_numpys(name, dtype):
    compiled, x = pad.jit(CALLS[name]), EDGES.astype(dtype)
    assert_close(compiled(x), CALLS[name](x), rtol=1e-6, atol=1e-6)
    assert not IS_BUILT or "in Python" not in compiled.plan(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.nanargmax(np.where(x[0] > 0, x, np.nan)), "All-NaN"),
        (lambda x: np.digitize(0.5, x), "monotonically"),
        (lambda x: np.choose(x.astype(int), [1, 2, 3, 4]), "invalid entry"),
        (lambda x: np.unravel_index(x.astype(int), (2, 2))[0], "out of bounds"),
        (lambda x: np.quantile(x, x[0]), "range"),
    ],
)
def test_bad_values_in_a_loop_raise_as_in_numpy(function, message):
    compiled = pad.jit(lambda xs: pad.scan(lambda _, x: (None, function(x)), None, xs)[1])
    compiled(np.array([[1.0, 2, 3]] * 2))
    with pytest.raises(ValueError, match=message):
        compiled(np.array([[1.0, 2, 3], [-1, 3, 2]]))


def _spectral(a):
    values, vectors = np.linalg.eigh(a)
    return (vectors * np.exp(-1j * values)) @ vectors.conj().T


MATRIX_CALLS = {
    "eigh": _spectral,
    "projection": lambda a: (v := np.linalg.eigh(a)[1][:, :2]) @ v.conj().T,
    "polar": lambda a: (svd := np.linalg.svd(a[:, :3])).U[:, :3] @ svd.Vh,
    "pinv": lambda a: np.linalg.pinv(a[:, :3]),
    "lu_solve": lambda a: pad.linalg.lu_solve(((x := pad.linalg.lu_factor(a))[0] * 2, x[1]), a[0]),
    "sparse": lambda a: SPARSE @ a,
    "running": lambda a: np.maximum.accumulate(a.real) * np.sinc(a.real),
    "convolve": lambda a: np.convolve(a[0], a[1, :3], "same"),
}


@pytest.mark.parametrize("name", MATRIX_CALLS)
def test_gradients_in_a_loop_with_distinct_and_repeated_values(name):
    weights = np.cos(np.arange(25.0)).reshape(5, 5)

    def member(a):
        y = MATRIX_CALLS[name](a)
        return (y * weights.ravel()[: y.size].reshape(y.shape)).real.sum()

    gradients = lambda stack: pad.scan(lambda _, a: (None, pad.grad(member)(a)), None, stack)[1]  # noqa: E731
    stack = np.stack(
        [weights @ weights + weights[::-1] ** 3 + np.eye(5), np.diag([1, 1, 2, 3, 3.0])]
    )
    assert_compiles_natively(gradients, stack, atol=1e-9)
    assert_compiles_natively(gradients, stack + 0.5j * np.tril(stack, -1), atol=1e-9)
