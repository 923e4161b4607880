"""What a compiled function reads at each call, and what it gives, followed and replayed."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ways import replayed, ways

import parallel_ad as pad
from parallel_ad.compiler.programs import plans

X = np.linspace(-1, 1, 6).reshape(2, 3)


def test_it_records_again_only_for_other_arithmetic():
    compiled = pad.jit(lambda x, scale, power=1: (x * scale) ** power)
    for scale in np.arange(4.0):
        assert_allclose(compiled(X + scale, scale), (X + scale) * scale)
    assert (ways(compiled).recorded, ways(compiled).replayed) == (1, 2)
    assert compiled(X.astype("f4"), 2.0).dtype == np.float32
    assert_allclose(compiled(X[0], 2.0), X[0] * 2)
    assert_allclose(compiled(X, 2.0, power=3), (X * 2) ** 3)
    assert ways(compiled).recorded == 4


def test_floats_keep_numpys_promotion():
    def function(x, a, b):
        a += 1
        return x * (a / b - 1), np.where(x > a, b, x), x * np.sqrt(a), x**b

    x = np.arange(1, 4, dtype="f4")
    compiled = pad.jit(function)
    compiled(x, 7.0, 5.0)
    for got, expected in zip(compiled(x, 0.5, 2.0), function(x, 0.5, 2.0), strict=True):
        assert got.dtype == expected.dtype
        assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "view",
    [lambda a: a, lambda a: a.T, lambda a: a[::-1, ::2], lambda a: np.broadcast_to(a[0], (4, 3))],
)
def test_closed_over_arrays_are_read_at_every_call(view):
    array = X.copy()
    seen = view(array)
    compiled = pad.jit(lambda s: s * seen + pad.nn.sigmoid(seen))
    replayed(compiled, 2.0)
    array += 5
    assert_allclose(compiled(2.0), 2 * seen + pad.nn.sigmoid(seen))


def test_closed_over_arrays_given_to_linalg_are_read_at_every_call():
    a = np.eye(2)
    compiled = pad.jit(lambda b: pad.linalg.solve_triangular(a, b) * np.broadcast_to(2.0, 3))
    replayed(compiled, X)
    a *= 2
    assert_allclose(compiled(X), X)


def test_a_view_of_a_float_is_an_array():
    assert_allclose(replayed(pad.jit(lambda x, s: x * np.broadcast_to(s, 3)), X, 2.0), 2 * X)


def test_an_array_that_the_function_refills():
    def function(x):
        picker, total = np.zeros(3), 0
        for k in range(3):
            picker[:] = np.arange(3) == k
            total = total + (k + 1) * (x @ picker)
        return total

    assert_allclose([compiled(X) for compiled in [pad.jit(function)] * 3], [function(X)] * 3)


def test_parameters_are_read_at_every_call_even_with_a_new_shape():
    w = pad.Parameter(np.ones(3))
    compiled = pad.jit(pad.no_grad()(lambda s: (w * s).sum()))
    assert replayed(compiled, 2.0) == 6
    w.data = np.full(3, 2.0)
    assert compiled(2.0) == 12
    w.data = np.ones(5, "f4")
    assert compiled(2.0) == 10


def test_arguments_of_any_layout():
    compiled = pad.jit(lambda x: np.tanh(x) @ x.T)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), offset=1).reshape(2, 3)
    for x in (X, np.asfortranarray(X), X[::-1], X.astype(">f8"), unaligned, X[:0]):
        assert_allclose([compiled(x), replayed(compiled, x)], [np.tanh(x) @ x.T] * 2)


def test_outputs_are_fresh_arrays():
    closed = np.ones(3)

    @pad.jit
    def compiled(x):
        y = x + 1
        return [x, y, y, y.T, y[0], closed]

    arrays = [X, closed, *compiled(X), *replayed(compiled, X), *compiled(X)]
    for k, array in enumerate(arrays):
        assert type(array) is np.ndarray and array.flags.writeable
        assert not any(np.shares_memory(array, other) for other in arrays[:k])


@pytest.mark.parametrize(
    "read",
    [
        lambda x, w: (x * w).data,
        lambda x, w: x.sum().item(),
        lambda x, w: 1 if x.sum() > 0 else 0,
        lambda x, w: np.asarray(x),
        lambda x, w: w.data,
        lambda x, w: w.grad,
    ],
)
def test_a_function_that_reads_a_value_is_followed(read):
    compiled, w = pad.jit(read), pad.Parameter(X)
    for k in 1, 2, 3, -4:
        w.data, w.grad = X * k, X - k
        assert_array_equal(compiled(X + k, w), read(X + k, w))
    assert ways(compiled).followed == 4


def test_a_value_that_the_function_keeps_can_be_used_later():
    kept = []
    keep = pad.jit(lambda x: kept.append(x * 2))
    for k in range(3):
        keep(X + k)
        assert_array_equal(kept[k] + 1, (X + k) * 2 + 1)
    assert_array_equal(pad.jit(lambda x: x + kept[0])(X), 3 * X)


def test_a_shape_may_depend_on_values():
    compiled = pad.jit(lambda x: x[x > 0].mean())
    for x in X, X, X, -2 * X, X + 5, X:
        assert_allclose(compiled(x), x[x > 0].mean())


def test_bad_indices_and_pivots_are_refused_at_replay():
    pick = pad.jit(lambda x, index: x[index])
    replayed(pick, X, np.array([0]))
    with pytest.raises(IndexError):
        pick(X, np.array([10**9]))
    solve = pad.jit(lambda pivots: pad.linalg.lu_solve((np.eye(2), pivots), X))
    assert_allclose(replayed(solve, np.array([0, 1])), X)
    with pytest.raises(ValueError, match="pivots"):
        solve(np.array([0, 10**6]))


def test_dropout_draws_what_eager_would():
    def function(x):
        return pad.nn.dropout(x), pad.nn.dropout(x, 0.25)

    x, masks = np.ones(200), []
    for run in (function, pad.jit(function)):
        pad.seed(3)
        masks.append([run(x) for _ in range(4)])
    assert_array_equal(*masks)
    assert not np.array_equal(*masks[1][2:])


def test_a_training_step_follows_eager():
    def trajectory(wrap):
        w = pad.Parameter(np.ones((3, 2)))
        optimizer = pad.optim.Adam([w], lr=0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            hidden = np.tanh(x @ w)
            (hidden**2).sum().backward()
            optimizer.step()
            with pad.no_grad():
                return (hidden.T + w[:2]).sum()

        return [step(X + k).item() for k in range(4)]

    assert_allclose(trajectory(pad.jit), trajectory(lambda step: step))


def test_backward_reaches_tensors_from_outside():
    w = pad.Parameter(X)
    compiled = pad.jit(lambda a, b: (a * b * b).sum().backward())
    compiled(w * 1, w)
    assert_allclose(w.grad, 3 * X**2)
    a, b = (pad.Tensor(X + k, requires_grad=True) for k in (1, 2))
    compiled(a, a)
    a.grad = None
    compiled(a, b)
    assert_allclose([a.grad, b.grad], [(X + 2) ** 2, 2 * (X + 1) * (X + 2)])


@pytest.mark.parametrize("unit", [1.0, 1 + 2j])
def test_a_result_keeps_its_graph(unit):
    def function(x):
        return np.tanh(x @ w), (w * w).sum(), x + 1

    gradients = []
    for run in (function, pad.jit(function)):
        w = pad.Parameter(X.T * unit)
        batch = X.copy()
        run(batch), run(batch)
        first, _, _ = run(batch)
        batch += 1
        second, penalty, _ = run(batch)
        (abs(first * second).sum() + penalty.real).backward()
        gradients.append(w.grad)
    assert_allclose(*gradients)


def test_jit_nests_with_transforms():
    cube = pad.jit(lambda x: x**3)
    assert pad.grad(pad.grad(cube))(2.0) == 12
    assert pad.jit(pad.grad(pad.grad(cube)))(2.0) == 12


class Scaled(pad.Operation):
    def __init__(self, log):
        self.log = log

    def forward(self, x, scale):
        self.log.append((self, type(x), type(scale)))
        y = np.exp(x * scale)
        self.save(y, scale)
        return y, np.argmax(x), x * 2

    def backward(self, grad, y, scale):
        assert grad[1] is None
        self.log.append((self, type(grad[0]), type(y)))
        return lambda: grad[0] * y * scale + 2 * grad[2], None


def test_a_users_operation_gets_a_fresh_node_and_ndarrays():
    log = []
    compiled = pad.jit(pad.grad(lambda x, scale: Scaled.apply(x, scale, log=log)[0].sum()))
    for scale in (2.0, 3.0):
        assert_allclose(compiled(X + 1, scale), scale * np.exp((X + 1) * scale))
    nodes = [entry[0] for entry in log]
    assert nodes[0] is nodes[1] and nodes[2] is nodes[3] and nodes[0] is not nodes[2]
    assert [entry[1:] for entry in log] == [(np.ndarray, float), (np.ndarray, np.ndarray)] * 2


def test_a_users_operation_differentiates_three_times():
    def function(x):
        return Scaled.apply(x, 2.0, log=[])[0]

    compiled = pad.jit(pad.grad(pad.grad(pad.grad(function))))
    for x in (0.1, 0.7):
        assert_allclose(compiled(x), 8 * np.exp(2 * x))


class SavesSlope(pad.Operation):
    def forward(self, x):
        self.save(np.cos(x))
        return np.sin(x)

    def backward(self, grad, slope):
        return grad * slope


def test_other_saved_arrays_are_fresh_but_cannot_be_differentiated():
    first = pad.grad(SavesSlope.apply)
    compiled = pad.jit(first)
    assert_allclose(list(map(compiled, X[0])), np.cos(X[0]))
    with pytest.raises(pad.GraphError, match="SavesSlope"):
        pad.jit(pad.grad(first))(0.1)


def test_the_rules_of_users_operations_overlap():
    barrier = threading.Barrier(2, timeout=20)

    class Meets(pad.Operation):
        def forward(self, x):
            return x + 1

        def backward(self, grad):
            barrier.wait()
            return grad

    compiled = pad.jit(pad.grad(lambda x: (Meets.apply(x) + Meets.apply(2 * x)).sum()))
    with pad.Engine(2):
        assert_allclose([compiled(X) for _ in range(3)], 3)


def test_check_finds_a_plan_that_differs_from_eager_mode(monkeypatch):
    compiled = pad.jit(lambda x: np.sin(x) + 1, check=True)
    for _ in range(3):
        compiled(X)
    assert ways(compiled).followed == 3
    monkeypatch.setattr(plans, "optimized", lambda graph: graph.giving(graph.steps[0].outputs))
    with pytest.raises(pad.TraceError, match="check=True"):
        compiled(X[0])


def test_an_operation_that_rejects_made_up_values_is_recorded_on_real_ones():
    def function(x, weights):
        return np.quantile(x, 0.5, 1, method="inverted_cdf", weights=weights + 0)

    weights = np.array([1, 0, 3])
    assert_array_equal(replayed(pad.jit(function), X, weights), function(X, weights))
    with pytest.raises(ValueError, match="eights"):
        pad.jit(function)(X, -weights)


def test_check_applies_effects_once():
    w = pad.Parameter(X)
    step = pad.jit(lambda: (w * 3).sum().backward(), check=True)
    step(), step()
    assert_array_equal(w.grad, np.full(X.shape, 6))


def test_many_threads_call_one_function():
    w = np.random.default_rng(0).standard_normal((96, 96))
    compiled = pad.jit(pad.grad(lambda x: sum(np.tanh(x @ w * k).sum() for k in range(4))))
    inputs = [w * k / 50 for k in range(48)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(compiled, inputs))
    assert_array_equal(results, [compiled(x) for x in inputs])


def test_a_method_can_be_compiled():
    class Model:
        def __init__(self, w):
            self.w = w

        @pad.jit
        def predict(self, x):
            return x * self.w

    assert [Model(w).predict(2.0) for w in (3, 4)] == [6, 8]


def test_the_plan_shows_merged_and_dropped_work():
    def loss(w, xs):
        np.exp(w)
        return sum(np.tanh(w @ x).sum() + np.tanh(w @ x).sum() for x in xs)

    text = pad.jit(pad.grad(loss)).plan(np.eye(32), np.ones((10, 32)))
    assert (text.count("matmul"), text.count("tanh"), text.count("exp")) == (2, 10, 0)
