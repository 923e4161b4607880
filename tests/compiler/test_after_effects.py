"""After an effect, views and arguments show the new values under jit, as they do in eager mode."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ways import ways

import parallel_ad as pad

START = np.array([[1.0, 0.5], [-0.3, 0.8]])
VIEWS = {
    "transpose": lambda w: w.T,
    "view of a view": lambda w: w.T[::-1].reshape(2, 2, 1),
    "broadcast": lambda w: np.broadcast_to(w, (3, 2, 2)),
    "no view": lambda w: w,
}


def assert_agrees(run):
    for ours, theirs in zip(run(pad.jit), run(lambda function: function), strict=True):
        assert_allclose(*(x.data if isinstance(x, pad.Tensor) else x for x in (ours, theirs)))


def descend(x, optimizer):
    for _ in range(2):
        (x**3).sum().backward()
        optimizer.step()
    return pad.scan(lambda total, k: (total + k * x.sum(), None), 0.0, np.arange(3.0))[0]


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("given", [lambda w: w, lambda w: w[::-1]], ids=["whole", "kept view"])
def test_a_view_follows_the_steps(view, given):
    def run(compiled):
        w = pad.Parameter(START)
        optimizer, argument = pad.optim.SGD([w], lr=0.02), given(w)
        step = compiled(lambda x: descend(view(x), optimizer))
        return [*(step(argument) for _ in range(3)), step(w.T), w]

    assert_agrees(run)


def test_copies_keep_the_old_values_and_a_view_without_a_graph_gains_none():
    def run(compiled):
        w = pad.Parameter(START)
        optimizer = pad.optim.SGD([w], lr=0.02)

        @compiled
        def step():
            copy, detached = w.T.copy(), w.T.detach()
            with pad.no_grad():
                row = w[0]
            descend(w, optimizer)
            (w * row).sum().backward()
            optimizer.step()
            return copy, detached, row * 1

        return [*step(), *step(), *step(), w]

    assert_agrees(run)


def test_a_view_follows_running_statistics():
    def run(compiled):
        layer = pad.nn.BatchNorm1d(2)

        @compiled
        def step(x):
            first = layer.running_mean[:1]
            layer(x)
            return first * 1

        return [step(START) for _ in range(3)]

    assert_agrees(run)


def test_an_argument_that_the_optimizer_trains_is_read_again():
    def run(compiled):
        a, b = (pad.Tensor(k * START, requires_grad=True) for k in (1, 2))
        optimizer = pad.optim.SGD([a, b], lr=0.02)
        step = compiled(lambda x: descend(x, optimizer))
        return [*(step(x) for x in (a, a, a, b, a, b)), a, b]

    assert_agrees(run)


def test_other_arguments_share_one_recording():
    w = pad.Parameter(START)
    optimizer = pad.optim.SGD([w], lr=0.02)

    @pad.jit
    def step(x):
        descend(w, optimizer)
        return x * 2

    for _ in range(3):
        step(pad.Tensor(START, requires_grad=True))
    assert ways(step).recorded == 1


def test_two_losses_share_a_view():
    def run(compiled):
        w = pad.Parameter(START)

        @compiled
        def step():
            tied = w.T[::-1]
            for loss in [(tied**2).sum(), np.tanh(tied).sum()]:
                loss.backward()

        step(), step(), step()
        return [w.grad]

    assert_agrees(run)
