"""A dense step writes over what nobody holds, and gives the bits of the rule's NumPy form."""

import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad
from parallel_ad.native import IS_BUILT

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")


def started(size=50_000):
    w = pad.Parameter(np.ones(size))
    optimizer = pad.optim.Adam([w], lr=0.1)
    (w * w).sum().backward()
    optimizer.step()
    (w * w).sum().backward()
    return w, optimizer


def test_a_step_allocates_no_array():
    w, optimizer = started()
    tracemalloc.start()
    try:
        optimizer.step()
        assert tracemalloc.get_traced_memory()[1] < w.size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "hold",
    [
        lambda w, _: w.data,
        lambda w, _: w.grad,
        lambda w, _: w.grad[::2],
        lambda w, _: memoryview(w.grad),
        lambda _, optimizer: optimizer.state_dict()["state"][0]["exp_avg"],
    ],
)
def test_what_somebody_holds_keeps_its_values(hold):
    w, optimizer = started(10)
    held = hold(w, optimizer)
    before = np.array(held)
    for _ in range(3):
        optimizer.step()
        (w * w).sum().backward()
    assert_array_equal(held, before)


def test_a_weak_reference_never_sees_a_gradient_turn_into_a_weight():
    w, optimizer = started(10)
    gradient = weakref.ref(w.grad)
    optimizer.step()
    assert gradient() is None


def test_one_array_as_the_gradient_of_two_parameters():
    a, b = pad.Parameter(np.zeros(3)), pad.Parameter(np.ones(3))
    a.grad = b.grad = np.full(3, 2.0)
    pad.optim.SGD([a, b], lr=1.0).step()
    assert (a.data.tolist(), b.data.tolist()) == ([-2] * 3, [-1] * 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SGD", {"weight_decay": 0.1, "maximize": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
def test_the_native_rule_matches_numpys_at_any_worker_count(kind, settings, dtype):
    def trained(workers, in_c):
        rng = np.random.default_rng(0)
        shapes = (), (0,), (7, 3), (300, 401)
        weights = [pad.Parameter(rng.standard_normal(shape).astype(dtype)) for shape in shapes]
        optimizer = getattr(pad.optim, kind)(weights, lr=0.01, **settings)
        if not in_c:
            optimizer._native_rule = lambda *_: None
        with pad.Engine(workers):
            for clip_norm in None, None, 1.0:
                for w in weights:
                    w.grad = np.sin(w.data.T).T
                optimizer.step(clip_norm=clip_norm)
        return np.concatenate([w.data.ravel() for w in weights])

    assert_array_equal(trained(1, True), trained(3, True))
    assert_allclose(trained(1, True), trained(1, False), rtol=0, atol=4 * np.finfo(dtype).eps)
