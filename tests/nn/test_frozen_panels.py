"""Frozen weights stay packed between calls, and nobody can tell but by the speed."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.kernels import panels
from parallel_ad.native import IS_BUILT
from parallel_ad.state import frozen

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")
BOTH_MODES = pytest.mark.parametrize("wrap", [lambda f: f, pad.jit], ids=["eager", "jit"])


@pytest.fixture(autouse=True)
def packings(monkeypatch):
    made = []
    monkeypatch.setattr(frozen, "KEPT", {})
    monkeypatch.setattr(panels, "relay", lambda *x, out: (made.append(1), np.copyto(*out, *x)))
    return made


def inputs(rows=5, dtype=np.float32):
    return np.random.default_rng(0).standard_normal((rows, 700)).astype(dtype)


def layer_of(bias=True, dtype=np.float32):
    return nn.Linear(700, 209, bias, dtype=dtype).requires_grad_(False)


def predictor(layer, wrap, uses=panels.FEWEST_USES + 1):
    """Each prediction is made so often that the weight is packed."""
    call = pad.no_grad()(wrap(layer))
    return lambda x: [np.asarray(call(x)) for _ in range(uses)][-1]


def assert_current(predict, layer):
    state, x = layer.state_dict(), inputs()
    assert_allclose(predict(x), x @ state["weight"] + state.get("bias", 0), atol=1e-4)


@BOTH_MODES
@pytest.mark.parametrize("bias", [True, False])
def test_a_frozen_weight_is_packed_once_and_let_go_with_its_array(wrap, bias, packings):
    predict = predictor(layer := layer_of(bias), wrap)
    for _ in range(3):
        assert_current(predict, layer)
    assert len(packings) == len(frozen.KEPT) == 1
    del predict, layer
    gc.collect()
    assert not frozen.KEPT


@BOTH_MODES
def test_each_call_reads_the_kept_panels(wrap):
    predict = predictor(layer_of(bias=False), wrap)
    predict(inputs())
    next(iter(frozen.KEPT.values())).panels[...] = 0
    assert not predict(inputs())[:, :128].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [2, 7, 13, 18, 36, 48])
def test_freezing_changes_no_bit(rows, dtype, packings):
    layer, x = layer_of(dtype=dtype), inputs(rows, dtype)
    run = pad.no_grad()(lambda: (layer(x), pad.grad(lambda x: np.sin(layer(x)).sum())(x)))
    packed = [run() for _ in range(panels.FEWEST_USES)][-1]
    assert packings
    layer.requires_grad_(True)
    with pad.no_grad():
        for kept, plain in zip(packed, run(), strict=True):
            assert_array_equal(np.asarray(kept), np.asarray(plain))


def written_through_data(layer):
    layer.weight.data[0] += 1


def written_through_a_view(layer):
    layer.weight.T.detach().data[3] = 2


def written_through_numpy(layer):
    with pad.no_grad():
        np.asarray(layer.weight)[5] = 2


def given_an_array(layer):
    layer.weight.data = np.ones((700, 209), np.float32)


def loaded(layer):
    layer.load_state_dict(state := layer_of().state_dict())
    predictor(layer, lambda f: f)(inputs())
    state["weight"][...] = 0


def trained(layer):
    layer.requires_grad_(True)(inputs()).sum().backward()
    pad.optim.SGD(layer.parameters(), lr=0.01).step()
    layer.requires_grad_(False)


def trained_as_a_sparse_table(layer):
    layer.requires_grad_(True)
    nn.embedding(np.array([1, 2]), layer.weight, sparse=True).sum().backward()
    pad.optim.SGD(layer.parameters(), lr=0.01).step()
    layer.requires_grad_(False)


@BOTH_MODES
@pytest.mark.parametrize(
    "change",
    [
        written_through_data,
        written_through_a_view,
        written_through_numpy,
        given_an_array,
        loaded,
        trained,
        trained_as_a_sparse_table,
        lambda layer: nn.init.zeros_(layer.weight),
    ],
)
def test_every_change_of_the_weight_is_seen(wrap, change, packings):
    predict = predictor(layer := layer_of(), wrap)
    for _ in range(2):
        assert_current(predict, layer)
        change(layer)
    assert_current(predict, layer)
    packings.clear()
    assert_current(predict, layer)
    assert not packings


@BOTH_MODES
def test_a_frozen_weight_that_is_replaced_at_every_step_is_not_packed_each_time(wrap, packings):
    predict = predictor(layer := layer_of(), wrap, uses=1)
    for _ in range(8):
        assert_current(predict, layer)
        layer.load_state_dict(layer_of().state_dict())
    assert len(packings) <= 2


@BOTH_MODES
def test_a_snapshot_keeps_its_weights(wrap):
    predict = predictor(layer := layer_of(), wrap)
    before = predict(inputs())
    with pad.snapshot(layer.parameters()):
        layer.load_state_dict(layer_of().state_dict())
        assert_array_equal(predict(inputs()), before)
    assert_current(predict, layer)


@BOTH_MODES
def test_what_gains_little_or_has_no_room_is_not_kept(wrap, monkeypatch, packings):
    for rows in 1, 49:
        predictor(layer_of(), wrap)(inputs(rows))
    predictor(layer_of().requires_grad_(True), wrap)(inputs())
    monkeypatch.setattr(frozen, "MOST_KEPT_BYTES", 1000)
    assert_current(predictor(layer := layer_of(), wrap), layer)
    assert not packings


@BOTH_MODES
def test_threads_share_one_packed_copy(wrap):
    predict = predictor(layer := layer_of(), wrap)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_current(predict, layer), range(8)))
    assert len(frozen.KEPT) == 1


def test_adapters_train_through_frozen_layers_as_in_eager_mode(packings):
    def trained(wrap):
        pad.seed(0)
        adapter, base = nn.Linear(700, 700), nn.Sequential(layer_of(), nn.BatchNorm1d(209))
        optimizer = pad.optim.SGD(adapter.parameters(), lr=0.1)

        @wrap
        def step(x):
            np.sin(base(adapter(x))).mean().backward()
            optimizer.step()

        for _ in range(6):
            step(inputs(16))
        return adapter.weight.data

    assert_allclose(trained(pad.jit), trained(lambda f: f), atol=1e-5)
    assert len(packings) == 2
