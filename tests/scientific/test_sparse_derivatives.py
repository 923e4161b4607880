"""Sparse Jacobians and Hessians agree with dense ones, have tight patterns, and find them once."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from ways import replayed, ways

import parallel_ad as pad
from parallel_ad import nn, sparse
from parallel_ad.ops.patterns import pattern_of
from parallel_ad.solvers.sparsity import dependence, structures
from parallel_ad.solvers.sparsity.colouring import colouring_of

N = 12
RNG = np.random.default_rng(0)
X = RNG.uniform(0.5, 1.5, N)
INDICES = RNG.integers(0, N, 9)
BAND = np.triu(np.tril(RNG.uniform(1, 2, (N, N)), 1), -2)
STENCIL = np.array([[[[0, 1.0, 0], [1, -4, 1], [0, 1, 0]]]])
FILTERS = RNG.uniform(1, 2, (4, 1, 2))


def chain(x):
    return np.concatenate([x[:1], x[2:] - 2 * np.sin(x[1:-1]) + x[:-2] ** 2, x[-1:]])


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def arrowhead(x):
    return np.concatenate([np.sum(x**2)[None], x[1:] ** 2 * x[0]])


def assigned(x):
    y = x * x
    y[::3] = np.sin(x[1::3])
    y[INDICES[:3]] = x[:3] ** 3
    y[5] = 0
    return y


def sweep(x):
    def body(i, y):
        y[i] = pad.cond(i % 4 == 0, lambda: x[i] ** 2, lambda: y[i - 1] * x[i])
        return y

    return pad.fori_loop(1, len(x), body, x * 1)


def diffused(x):
    return pad.scan(lambda u, _: (u * np.roll(u, 1), None), x, length=3)[0]


def delayed(x):
    return pad.scan(lambda c, v: ((c[1], v), c[0] * v * x[0]), (x[1], 0.5), x, reverse=True)[1]


def iterated(x):
    def step(c):
        return c[0] + 1, np.sin(c[1][:, ::-1]) * c[1]

    return pad.while_loop(lambda c: c[0] < 3, step, (0, x.reshape(-1, 2)))[1]


@pad.custom_vjp
def cubed(x):
    return pad.stop_gradient(x) ** 3


cubed.defvjp(lambda x: (cubed(x), x), lambda x, g: (3 * x * x * g,))

TIGHT = {
    "custom rule": lambda x: cubed(np.diff(x)),
    "windows": lambda x: pad.scan(lambda c, i: (c, x[i : i + 3].prod()), 0, np.arange(N - 2))[1],
    "slices": chain,
    "arrowhead": arrowhead,
    "assignment": assigned,
    "gather": lambda x: x[INDICES] * x[:9],
    "segments": lambda x: sparse.segment_sum(x[:9] ** 2, INDICES, N),
    "reductions": lambda x: (x.reshape(3, 4) ** 2).sum(0)[:3] * x.reshape(3, 4).prod(1),
    "norms": lambda x: np.linalg.norm(x.reshape(4, 3), axis=1),
    "softmax": lambda x: nn.softmax(x.reshape(4, 3), 1) * np.arange(1.0, 4),
    "running": lambda x: np.cumsum(x.reshape(3, 4) ** 2, 0) + np.cumprod(x.reshape(3, 4), 1),
    "constant matrix": lambda x: BAND @ x**2 + np.sin(x) @ BAND,
    "stacked products": lambda x: x.reshape(3, 2, 2) @ x.reshape(3, 2, 2),
    "stacked solves": lambda x: np.linalg.inv(x.reshape(3, 2, 2) + 3 * np.eye(2)),
    "sparse matrix": lambda x: scipy.sparse.csr_array(BAND) @ x**2,
    "masked pairs": lambda x: (np.eye(N, k=2) * np.sin(x[:, None] * x)).sum(1),
    "where": lambda x: np.where(np.arange(N) % 2 == 0, x**2, np.roll(x, 3) ** 3),
    "convolve": lambda x: np.convolve(x**2, [1.0, 0, -2, 3], "same"),
    "stencil": lambda x: nn.conv2d(x.reshape(1, 1, 3, 4) ** 2, STENCIL, padding=1),
    "groups": lambda x: nn.conv1d(x.reshape(1, 2, 6) ** 2, FILTERS, stride=2, groups=2),
    "transposed": lambda x: nn.conv_transpose1d(x.reshape(1, 4, 3) ** 2, FILTERS),
    "sweep": sweep,
    "steps": diffused,
    "delay": delayed,
    "checkpoint": pad.checkpoint(chain),
    "nested jit": pad.jit(chain),
    "detached": lambda x: x**2 * np.floor(x[::-1] + 1) * np.roll(x, 1).detach(),
}


def entries(matrix):
    ones = np.ones(matrix.nnz, bool)
    return scipy.sparse.csr_array((ones, matrix.indices, matrix.indptr), matrix.shape).toarray()


def eagerly(derivative, *args):
    """As a SciPy array, without the time that compiling takes."""
    return derivative(pad.Tensor(args[0], requires_grad=True), *args[1:]).to_scipy()


@pytest.mark.parametrize("name", TIGHT)
def test_patterns_are_exact_and_values_agree(name):
    f = TIGHT[name]
    dense, found = pad.jacobian(f)(X).reshape(-1, N), eagerly(sparse.jacobian(f), X)
    assert_allclose(found.toarray(), dense, atol=1e-12)
    assert_array_equal(entries(found), dense != 0)

    def scalar(x):
        return np.sin(f(x)).sum()

    dense, found = pad.hessian(scalar)(X), eagerly(sparse.hessian(scalar), X)
    assert_allclose(found.toarray(), dense, atol=1e-10)
    assert (found != found.T).nnz == 0
    if name not in ("assignment", "where", "masked pairs"):  # These discard curved terms.
        assert found.nnz <= 1.3 * np.count_nonzero(dense)


class Reversed(pad.Operation):
    def forward(self, x):
        return x[::-1] * 2

    def backward(self, grad):
        return np.asarray(grad)[::-1] * 2


def clipped(x):
    y = x * x
    y[x > 1] = 0
    return y


@pytest.mark.parametrize(
    ("f", "count"),
    [
        (lambda x: np.where(x > 1, x**2, np.roll(x, 1)), 2 * N),
        (lambda x: pad.cond(x[0] > 1, np.sin, lambda x: x[::-1], x), 2 * N),
        (lambda x: pad.switch((x[0] > 1) * 2, [np.sin, np.cos, lambda x: x[::-1]], x), 2 * N),
        (lambda x: np.take_along_axis(m := x.reshape(3, 4), m.argmax(1)[:, None], 1), N),
        (lambda x: sparse.segment_sum(x, (x > 1) * 1, 2), 2 * N),
        (lambda x: np.sort(x.reshape(3, 4)), 4 * N),
        (lambda x: nn.max_pool1d(x.reshape(1, 1, N), 2), N),
        (clipped, N),
        (iterated, 2 * N),
        (Reversed.apply, N * N),
    ],
)
def test_one_pattern_holds_for_all_values(f, count):
    jacobian = sparse.jacobian(f)
    for x in np.zeros(N), X[::-1] + 0.1:
        found = eagerly(jacobian, x)
        assert found.nnz == count
        assert_allclose(found.toarray(), pad.jacrev(f)(x).reshape(-1, N))


@pytest.fixture
def searches(monkeypatch):
    """How often a pattern has been found, and how often one has been coloured."""
    counts = {"pattern_of": 0, "colouring_of": 0}

    def counted(name, function):
        return lambda *args: counts.update({name: counts[name] + 1}) or function(*args)

    for name in counts:
        monkeypatch.setattr(structures, name, counted(name, getattr(structures, name)))
    return counts


def test_calls_are_replayed_while_times_and_arrays_change(searches):
    def f(t, y, rates, edges, *, scale):
        return scale * np.cos(t) * rates * y[edges] * y

    jacobian, edges = sparse.jacobian(f, argnums=1), np.roll(np.arange(N), 1)
    for t in np.linspace(0, 1, 9).tolist():
        args = t, X + t, X * t, edges.copy()
        found = jacobian(*args, scale=2)
        assert type(found) is scipy.sparse.csr_array and found.nnz == 2 * N
        assert_allclose(found.toarray(), pad.jacobian(f, 1)(*args, scale=2))
        found.eliminate_zeros()  # This changes the indices in place.
    assert ways(jacobian).replayed >= 4
    assert searches["pattern_of"] <= 2 and searches["colouring_of"] == 1


@pytest.mark.parametrize("way", ["closure", "argument", "Tensor", "outer jit", "in a loop"])
def test_indices_and_zeros_may_change_between_calls(way):
    indices, matrix = INDICES.copy(), BAND.copy()
    tensor = pad.Tensor(indices)

    def f(x, own=None):
        return (matrix @ x**2)[tensor if way == "Tensor" else indices if own is None else own]

    jacobian = sparse.jacobian(f)

    def looped(x, own):
        return pad.scan(lambda c, _: (c, jacobian(c, own).toarray()), x, length=1)[1][0]

    call = {
        "argument": lambda x, own: jacobian(x, own).toarray(),
        "outer jit": pad.jit(lambda x, own: jacobian(x, own).toarray()),
        "in a loop": pad.jit(looped),
    }.get(way, lambda x, _: jacobian(x).toarray())
    for change in range(3):
        for _ in range(3):
            assert_allclose(call(X, indices), (matrix * 2 * X)[indices])
        if change:
            matrix[:, 0] = 1
        else:
            indices[:] = tensor.data[:] = np.roll(indices, 1)


def test_an_index_that_the_function_overwrites():
    def f(x):
        places = np.arange(3)
        first = x[places]
        places += 5
        return first * x[places]

    assert_allclose(sparse.jacobian(f)(X).toarray(), pad.jacobian(f)(X))


def test_a_function_that_reads_values_and_counts_its_calls(searches):
    calls = np.zeros(1, int)

    def f(x, t, calls):
        calls[0] += 1
        y = x * t if x[0] > 0 else np.roll(x, 1) ** 2
        y[x > 1] = x[::-1][x > 1]
        return y

    jacobian = sparse.jacobian(f)
    for t, x in enumerate([X, -X, X, -X, X[::-1]], 1):
        expected = pad.jacobian(f)(x, t / 2, calls.copy())
        assert_allclose((found := jacobian(x, t / 2, calls)).toarray(), expected)
        assert found.nnz == N and calls[0] == t
    assert searches == {"pattern_of": 3, "colouring_of": 3}


def colours_for(dense, is_symmetric=False):
    matrix = scipy.sparse.csr_array(dense)
    pattern = pattern_of("csr", matrix.indices, matrix.indptr, matrix.shape)
    columns, rows, places = colouring_of(pattern, is_symmetric, only_rows=False)
    seeds = [x.of == np.arange(x.total)[:, None] for x in (columns, rows)]
    products = np.concatenate([(seeds[0] @ dense.T).ravel(), (seeds[1] @ dense).ravel()])
    assert_allclose(products[places], matrix.data)
    return columns.total, rows.total


def test_dense_rows_and_columns_take_few_colours():
    band, row = np.triu(np.tril(RNG.uniform(1, 2, (60, 60)), 1), -1), np.zeros((60, 60))
    row[7] = RNG.uniform(1, 2, 60)
    assert colours_for(band) == (3, 0)
    assert colours_for(np.eye(60) + row) == (0, 2)
    assert colours_for(np.eye(60) + row.T) == (2, 0)
    assert colours_for(band + row + row.T) == (4, 1)
    assert colours_for(band + band.T + row + row.T, is_symmetric=True) == (4, 0)
    for _ in range(40):
        random = RNG.random((20, 20)) * (RNG.random((20, 20)) < RNG.random((20, 1)) ** 6)
        colours_for(random[:15]), colours_for(random.T), colours_for(random + random.T, True)


def test_many_unknowns():
    def f(x):
        sums = pad.scan(lambda c, v: ((v, c[1] + v * v), c[0] * v), (0.0, 0.0), x)
        return np.concatenate([sums[0][1][None], sums[1][1:] * x[0], (x / x.sum())[:1]])

    x = np.linspace(1, 2, n := 17_000)
    found = sparse.jacobian(f)(x)
    assert found.nnz == 5 * n - 4
    assert_allclose(found @ x, np.r_[2 * x @ x, 3 * x[0] * x[1:] * x[:-1], 0], atol=1e-12)
    with pytest.raises(ValueError, match="not sparse"):
        sparse.jacobian(lambda x: x - x.mean())(x)


def test_a_long_loop_takes_powers_of_its_step(monkeypatch):
    def f(x):
        return pad.scan(lambda u, _: (np.sin(np.roll(u, 2)) * x[0], None), x, length=5)[0]

    monkeypatch.setattr(dependence, "_MANY_LINKS", 0)
    monkeypatch.delattr(dependence.Links, "repeat")
    assert_array_equal(entries(eagerly(sparse.jacobian(f), X)), pad.jacobian(f)(X) != 0)


def test_a_given_pattern_is_used_as_it_is(searches):
    band = scipy.sparse.diags_array([1.0, 1, 1], offsets=[-1, 0, 1], shape=(N, N))
    for pattern in band, band.toarray() != 0, sparse.jacobian(lambda x: x * 0, band)(X):
        found = sparse.jacobian(chain, pattern)(X)
        assert found.nnz == 3 * N - 2
        assert_allclose(found.toarray(), pad.jacobian(chain)(X))
    found = sparse.hessian(rosenbrock, scipy.sparse.tril(band))(X)
    assert_allclose(found.toarray(), scipy.optimize.rosen_hess(X))
    assert searches["pattern_of"] == 0
    assert sparse.jacobian(Reversed.apply, np.eye(N)[::-1])(X).sum() == 2 * N


def test_scipy_takes_them():
    def residuals(x, target, *, weight):
        return weight * (chain(x) - target)

    options = {"args": (chain(X),), "kwargs": {"weight": 2.0}, "gtol": 1e-12}
    fit = scipy.optimize.least_squares(residuals, X + 0.01, sparse.jacobian(residuals), **options)
    assert_allclose(fit.x, X, atol=1e-4)
    options = {"jac": pad.grad(rosenbrock), "hess": sparse.hessian(rosenbrock)}
    least = scipy.optimize.minimize(rosenbrock, np.full(N, 1.1), method="Newton-CG", **options)
    assert_allclose(least.x, 1, atol=1e-2)

    def decay(t, y, rate):
        return -rate * y

    jac = sparse.jacobian(decay, argnums=1)
    path = scipy.integrate.solve_ivp(decay, (0, 1), X, "BDF", jac=jac, args=(2.0,), rtol=1e-6)
    assert_allclose(path.y[:, -1], X * np.exp(-2), rtol=1e-3)


@pytest.mark.parametrize(
    ("ours", "dense", "f"),
    [(sparse.jacobian, pad.jacobian, arrowhead), (sparse.hessian, pad.hessian, rosenbrock)],
)
def test_under_transforms(ours, dense, f):
    derivative, batch = ours(f), np.stack([X, X[::-1]])
    found = replayed(pad.jit(derivative), X)
    assert type(found) is sparse.SparseArray
    assert_allclose(found.toarray(), dense(f)(X))
    assert_allclose(pad.vmap(lambda x: derivative(x) @ x)(batch), [dense(f)(x) @ x for x in batch])
    expected = pad.grad(lambda x: (dense(f)(x) ** 2).sum())(X)
    gradient = pad.grad(lambda x: (derivative(x).data ** 2).sum())
    assert_allclose(gradient(X), expected)
    assert_allclose(pad.jit(gradient)(X), expected)


def test_zeros_of_a_differentiated_matrix_are_entries():
    def total(matrix):
        return sparse.jacobian(lambda x: matrix @ x**2)(X).sum()

    assert_allclose(pad.grad(total)(BAND), np.tile(2 * X, (N, 1)))


def test_shapes_containers_and_dtypes():
    @dataclasses.dataclass
    class Pair:
        a: np.ndarray
        b: float

    found = sparse.jacobian(lambda p: {"y": p.a * p.b, "z": p.b})(Pair(np.ones((2, 1)), 3.0))
    assert_array_equal(found.toarray(), [[3, 0, 1], [0, 3, 1], [0, 0, 1]])
    assert sparse.jacobian(chain)(X.astype(np.float32)).dtype == np.float32
    assert_array_equal(sparse.jacobian(np.square)([1, 2]).toarray(), [[2, 0], [0, 4]])
    assert sparse.hessian(np.sum)(X).nnz == sparse.jacobian(lambda x: np.ones(3))(X).nnz == 0
    w = pad.Parameter(X)
    assert type(sparse.jacobian(lambda x: w * x)(X)) is scipy.sparse.csr_array
    assert_allclose(sparse.jacobian(lambda _: w * w)(w).to_scipy().diagonal(), 2 * X)


def test_threads_share_one():
    jacobian, points = sparse.jacobian(chain), [X[:n] for n in (5, 7, 5, 7) * 4]
    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(points, pool.map(jacobian, points), strict=True):
            assert_allclose(found.toarray(), pad.jacobian(chain)(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sparse.jacobian(3), TypeError, "sparse.jacobian needs a function"),
        (lambda: sparse.jacobian(chain, [1, 2]), TypeError, "sparse or dense matrix"),
        (lambda: sparse.jacobian(chain, np.eye(3))(X), ValueError, r"shape \(3, 3\).* 12 results"),
        (lambda: sparse.jacobian(chain, argnums=(0, 1)), TypeError, "one position"),
        (lambda: sparse.jacobian(chain, argnums=1)(X), TypeError, "argnums is 1"),
        (lambda: sparse.jacobian(chain)(X * 1j), TypeError, "real unknowns"),
        (lambda: sparse.jacobian(np.fft.fft)(X), TypeError, "not complex numbers"),
        (lambda: sparse.hessian(chain)(X), TypeError, "sparse.hessian: .* a scalar"),
        (lambda: sparse.jacobian(lambda x: x[INDICES + 9])(X), IndexError, "out of bounds"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_compiled_function_may_make_its_jacobian_at_every_call():
    product = pad.jit(lambda x: pad.sparse.jacobian(np.sin)(x) @ x)
    for x in np.random.default_rng(0).random((3, 4)):
        np.testing.assert_allclose(product(x), np.cos(x) * x)
    assert "replayed: 1" in product.explain()
