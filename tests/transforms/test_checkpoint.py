import tracemalloc

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.testing.gradients import check_grads

X = np.linspace(0.2, 1.4, 4)


def block(x):
    for _ in range(20):
        x = np.tanh(x) * np.where(x > 0, x, 0.5)
    return x


@pytest.mark.parametrize("nested", [False, True])
def test_only_the_inputs_are_kept(nested):
    w = pad.Parameter(np.ones(20_000))
    function = pad.checkpoint(block) if nested else block

    def held(function):
        tracemalloc.start()
        y = function(w)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        w.grad = None
        y.backward()
        return size, w.grad

    plain, expected = held(lambda x: block(block(x)))
    small, found = held(pad.checkpoint(lambda x: function(function(x))))
    assert small < 4 * w.nbytes and plain > 40 * w.nbytes
    np.testing.assert_allclose(found, expected)


def test_closed_over_tensors_get_gradients_at_the_weights_of_forward_time():
    w, unused = pad.Parameter(X), pad.Parameter(X)
    hidden = w * 2
    used, _ = pad.checkpoint(lambda x: (x * w * hidden, unused * x))(np.ones(4))
    w.data = w.data * 100
    used.backward()
    np.testing.assert_allclose(w.grad, 4 * X)
    assert unused.grad is None


def test_a_snapshot_is_respected():
    w = pad.Parameter(X)
    with pad.snapshot([w]):
        w.data = X * 100
        y = pad.checkpoint(lambda: w * w * w)()
    y.backward()
    np.testing.assert_allclose(w.grad, 3 * X**2)


@pytest.mark.parametrize(
    "drop",
    [lambda x: pad.nn.dropout(x, 0.5), lambda x: x * (np.random.default_rng().random(200) < 0.5)],
)
def test_random_draws_are_those_of_the_forward_pass(drop):
    w = pad.Parameter(np.ones(200))
    y = pad.checkpoint(drop)(w)
    y.backward()
    assert 0 < np.count_nonzero(w.grad) < 200
    np.testing.assert_array_equal(w.grad, y.data)


def test_side_effects_happen_once_and_later_changes_do_not_count():
    w, buffer, calls = pad.Parameter(X), np.zeros(4), []

    def step(x):
        calls.append(scale)
        buffer[:] = scale
        return x * buffer * scale

    y = w
    for scale in (2.0, 3.0):  # noqa: B007
        y = pad.checkpoint(step)(y)
    y.backward()
    assert calls == [2, 3] and w.grad.tolist() == [36] * 4


def test_an_overwritten_large_array_is_an_error():
    batch = np.ones(10_000)
    y = pad.checkpoint(lambda w: np.exp(w + batch))(pad.Parameter(1.0))
    batch[:] = 2
    with pytest.raises(pad.GraphError, match="overwritten"):
        y.backward()


@pytest.mark.parametrize("unit", [1, 1 - 0.5j])
def test_any_order_with_containers_and_assignment(unit):
    def f(x, y):
        def inner(p, *, scale):
            z = np.exp(p["x"] * y)
            z[1:] *= z[:-1] + z[z.real.argmax()]
            return {"z": z * scale, "same": p["x"], "count": 3, "part": pad.checkpoint(abs)(z)}

        return pad.checkpoint(inner)({"x": x}, scale=0.5)

    check_grads(f, (X * unit, 0.3 * unit), order=3)


def test_assigning_to_an_argument_shows_outside():
    def f(x):
        y = x * 1
        z = pad.checkpoint(lambda y: np.exp(y.__imul__(y)))(y)
        return (y + z).sum()

    np.testing.assert_allclose(pad.grad(f)(X), 2 * X * (1 + np.exp(X**2)))


def test_a_retained_graph_runs_twice():
    w = pad.Parameter(X)
    y = pad.checkpoint(lambda x: x * x)(w)
    y.backward(retain_graph=True)
    y.backward()
    np.testing.assert_allclose(w.grad, 4 * X)


def test_anomalies_are_still_seen():
    with pad.detect_anomaly(), np.errstate(all="ignore"), pytest.raises(pad.AnomalyError):
        pad.checkpoint(np.log)(pad.Parameter(-1.0))
