"""A NaN or infinity that the loss masks or drops gives the gradients that a finite value would."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad
from parallel_ad import nn

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
BAD = pytest.mark.parametrize("bad", [np.nan, np.inf])


def draw(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def spoilt(x, index, bad):
    x = x.copy()
    x[index] = bad
    return x


def assert_unaffected(function, clean, dirty, tolerance=1e-9):
    expected = function(*clean)
    for run in function, pad.jit(function):
        for found, wanted in zip(run(*dirty), expected, strict=True):
            assert np.isfinite(wanted).all()
            assert_allclose(found, wanted, rtol=0, atol=tolerance * (1 + np.abs(wanted).max()))


def with_second_order(loss, count):
    first = pad.grad(loss, tuple(range(count)))
    second = pad.grad(lambda *x: sum((abs(g) ** 2).sum() for g in first(*x)), tuple(range(count)))
    return lambda *x: [*first(*x), *second(*x)]


ROW_BY_ROW = {
    "matmul": lambda x, w: x @ w,
    "transposed": lambda x, w: (w @ x.T).T,
    "vector": lambda x, w: np.dot(x, w[0]),
    "rows apart": lambda x, w: np.stack([w @ row for row in x]),
    "batched": lambda x, w: x[:, None] @ np.stack([w * k for k in range(len(x))]),
    "shared by a batch": lambda x, w: w @ x[:, :, None],
    "einsum": lambda x, w: np.einsum("bi,ij,bj->b", x, w, x),
    "outer": lambda x, w: np.outer(x[:, 0], w[0]),
    "two layers": lambda x, w: nn.linear(np.tanh(nn.linear(x, w, w[0])), w, w[1]),
    "sigmoid": lambda x, w: nn.sigmoid(x @ w),
    "softmax": lambda x, w: nn.softmax(x @ w / 8),
    "log_softmax": lambda x, w: nn.log_softmax(x @ w),
    "logsumexp": lambda x, w: pad.special.logsumexp(x @ w, axis=1),
    "layer_norm": lambda x, w: nn.layer_norm(x @ w, w[0], w[1]),
    "rms_norm": lambda x, w: nn.rms_norm(x @ w, w[0]),
}


@BAD
@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_a_row_that_the_loss_drops(name, bad):
    def loss(x, w):
        return np.sin(ROW_BY_ROW[name](x, w)[:-1]).sum()

    x, w = draw((5, 24), (24, 24))
    assert_unaffected(with_second_order(loss, 2), [x, w], [spoilt(x, (-1, slice(3)), bad), w])


@pytest.mark.parametrize(
    "dtype, rows, width",
    [("f", 700, 160), ("d", 2500, 9), ("D", 300, 40), ("F", 4, 3), ("e", 6, 3), ("g", 6, 3)],
)
def test_large_products_and_other_dtypes(dtype, rows, width):
    keep = (np.arange(rows) % 3 > 0)[:, None]

    def loss(x, w):
        return np.where(keep, x @ w + x @ w.T + (x @ w[0])[:, None], 0).real.sum()

    x, w = draw((rows, width), (width, width), dtype=dtype)
    dirty = [spoilt(x, ~keep[:, 0], np.nan), w]
    assert_unaffected(pad.grad(loss, (0, 1)), [x, w], dirty, 30 * np.finfo(dtype).eps)


def test_what_the_loss_does_use_still_shows():
    x, w = np.array([[1.0, np.inf, 3], [np.nan, 5, 6], [7, np.nan, np.nan]]), np.ones((3, 2))
    gradient = pad.grad(lambda w, x: (x @ w * [[1, -1], [1, 0], [0, 0]]).sum())
    for run in gradient, pad.jit(gradient):
        assert_array_equal(run(w, x), [[np.nan, -1], [np.inf, -np.inf], [9, -3]])
    assert np.isnan((pad.Tensor(x) @ np.zeros((3, 2))).data).all()


@BAD
@pytest.mark.parametrize("kind", ["boolean", "additive", "causal"])
def test_masked_keys_and_values(kind, bad):
    seen = np.arange(6) < 4
    mask = {"boolean": seen, "additive": np.where(seen, 0, -np.inf), "causal": None}[kind]

    def attend(q, k, v):
        return nn.attention(q, k, v, mask, causal=kind == "causal")[:, :4]

    gradients = with_second_order(lambda *x: np.sin(attend(*x)).sum(), 3)
    clean = draw(*[(2, 6, 3)] * 3)
    dirty = [spoilt(x, (slice(None), ~seen), bad) for x in clean]
    assert_unaffected(lambda *x: [attend(*x), *gradients(*x)], clean, dirty)


def test_padding_in_multihead_attention():
    layer, (x,) = nn.MultiheadAttention(4, 2, dtype=np.float64), draw((5, 2, 4))
    padding = np.arange(5) >= np.array([[3], [4]])

    def gradients(x):
        layer.zero_grad()
        np.where(padding.T[..., None], 0, layer(x, x, x, padding)[0]).sum().backward()
        return [p.grad for p in layer.parameters()]

    for found, wanted in zip(gradients(spoilt(x, padding.T, np.nan)), gradients(x), strict=True):
        assert_allclose(found, wanted, atol=1e-12, equal_nan=False)


@BAD
@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2}, {"groups": 2}])
def test_pixels_that_only_dropped_outputs_see(options, bad):
    def loss(x, w):
        return np.sin(nn.conv2d(x, w, **options)[..., :2]).sum()

    x, w = draw((2, 4, 7, 7), (4, 4 // options.get("groups", 1), 3, 3))
    assert_unaffected(pad.grad(loss, (0, 1)), [x, w], [spoilt(x, (..., -1), bad), w])


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_samples_that_only_dropped_outputs_see(mode):
    gradients = with_second_order(lambda x, v: np.sin(np.convolve(x, v, mode)[:4]).sum(), 2)
    x, v = draw(9, 3)
    assert_unaffected(gradients, [x, v], [spoilt(x, -1, np.nan), v])


def test_a_corner_reaches_only_the_kernel_elements_that_meet_it():
    x, w = spoilt(np.ones((1, 4, 5, 5)), (0, 0, 0, 0), np.inf), np.ones((4, 4, 3, 3))
    _, slopes = pad.grad(lambda x, w: nn.conv2d(x, w, padding=1).sum(), (0, 1))(x, w)
    assert_array_equal(slopes[0, 0], [[np.inf, np.inf, 16], [np.inf, np.inf, 20], [16, 20, 16]])


SOLVERS = {
    "solve": lambda a, b: np.linalg.solve(a, b),
    "triangular": lambda a, b: pad.linalg.solve_triangular(a, b),
    "lu": lambda a, b: pad.linalg.lu_solve(pad.linalg.lu_factor(a), b, trans=1),
    "cholesky": lambda a, b: pad.linalg.cho_solve(pad.linalg.cho_factor(a), b),
}
OF_STACKS = {
    "solve": lambda a: np.linalg.solve(a, np.eye(3)),
    "triangular": lambda a: pad.linalg.solve_triangular(a, np.eye(3)),
    "inv": np.linalg.inv,
    "qr": lambda a: np.linalg.qr(a)[1],
    "expm": lambda a: pad.linalg.expm(a / 9),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_right_hand_side_that_the_loss_drops(name):
    gradients = pad.grad(lambda a, b: np.sin(SOLVERS[name](a, b)[:, :-1]).sum(), (0, 1))
    a, b = draw((3, 3), (3, 4))
    a += 6 * np.eye(3)
    assert_unaffected(gradients, [a, b], [a, spoilt(b, (1, -1), np.nan)])


@pytest.mark.parametrize("name", OF_STACKS)
def test_a_matrix_of_a_stack_that_the_loss_drops(name):
    gradients = pad.grad(lambda stack, a: np.sin(OF_STACKS[name](stack + a)[:-1]).sum(), (0, 1))
    stack, a = draw((3, 3, 3), (3, 3))
    a += 6 * np.eye(3)
    assert_unaffected(gradients, [stack, a], [spoilt(stack, -1, np.nan), a])
