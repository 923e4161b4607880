import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ways import replayed, ways

import parallel_ad as pad
from parallel_ad import nn

rng = np.random.default_rng(0)


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_a_compiled_model_follows_the_mode_and_has_a_replay_for_each():
    model, x = nn.Sequential(nn.Dropout()), np.ones(200)
    predict = pad.jit(model)
    for _ in range(2):
        model.train()
        assert set(replayed(predict, x)) == {0, 2}
        assert (predict(x) != predict(x)).any()
        model.eval()
        assert (replayed(predict, x) == 1).all()
    assert ways(predict).followed == 4


def test_compiled_evaluation_sees_the_latest_statistics():
    layer, x = nn.BatchNorm1d(2, affine=False), rng.normal(3, size=(8, 2))
    forward = pad.jit(layer)
    for _ in range(3):
        layer.train()
        forward(x)
        layer.eval()
        np.testing.assert_allclose(forward(x), layer(x), rtol=1e-6)
    assert layer.num_batches_tracked.item() == 3


def test_a_compiled_model_reads_its_buffers_at_every_call():
    model = nn.Module()
    model.scale = nn.Buffer(2.0)
    scaled = pad.jit(lambda x: x * model.scale)
    assert replayed(scaled, np.ones(1)) == 2
    model.load_state_dict({"scale": 3.0})
    assert scaled(np.ones(1)) == 3


@pytest.mark.parametrize(
    "function",
    [nn.Conv1d(3, 2, 2), nn.BatchNorm1d(3), nn.MaxPool1d(2), nn.RMSNorm(4), nn.gelu, nn.softplus],
    ids=["Conv1d", "BatchNorm1d", "MaxPool1d", "RMSNorm", "gelu", "softplus"],
)
def test_a_refilled_batch_is_read_at_every_call(function):
    batch = np.empty((2, 3, 4))
    compiled = pad.jit(lambda: function(batch))
    for _ in range(4):
        batch[...] = rng.normal(size=batch.shape)
        with pad.no_grad():
            np.testing.assert_allclose(compiled(), function(batch))


def test_a_replay_checks_labels_and_changes_no_gradient():
    table = nn.Embedding(3, 3)
    step = pad.jit(lambda tokens, labels: nn.cross_entropy(table(tokens), labels).backward())
    good = np.array([0, 1])
    replayed(step, good, good)
    before = table.weight.grad.copy()
    for tokens, labels in (good - 1, good), (good, good + 2):
        with pytest.raises(IndexError, match="from 0 to 2"):
            step(tokens, labels)
    np.testing.assert_array_equal(table.weight.grad, before)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_running_statistics_count_every_thread(compiled, frequent_switches):
    layer = nn.BatchNorm1d(1000, momentum=None, dtype=np.float64)
    batches = rng.normal(size=(120, 3, 1000))

    def step(x):
        layer(x).sum().backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(pad.jit(step) if compiled else step, batches))
    state = layer.state_dict()
    assert state["num_batches_tracked"] == 120
    np.testing.assert_allclose(state["running_mean"], batches.mean(axis=(0, 1)), atol=1e-12)
    np.testing.assert_allclose(state["running_var"], batches.var(axis=1, ddof=1).mean(axis=0))
    assert (layer.bias.grad == 360).all()


@pytest.mark.parametrize(
    "capture",
    [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))],
    ids=["state_dict", "deepcopy", "pickle"],
)
def test_state_is_of_one_instant_while_another_thread_loads(capture, frequent_switches):
    model = nn.Sequential(*[nn.BatchNorm1d(1) for _ in range(8)])
    states = [{k: np.full_like(v, n) for k, v in model.state_dict().items()} for n in (1, 2)]
    model.load_state_dict(states[0])
    done = threading.Event()

    def load():
        while not done.is_set():
            for state in states:
                model.load_state_dict(state)

    with ThreadPoolExecutor(1) as pool:
        loader = pool.submit(load)
        try:
            seen = [{a.item() for a in capture(model).state_dict().values()} for _ in range(25)]
        finally:
            done.set()
        loader.result()
    assert all(len(values) == 1 for values in seen)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_gradients_have_the_same_bits_for_any_workers(compiled):
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.GELU(), nn.Flatten(), nn.Linear(32 * 36, 10)),
    )
    x, labels = rng.normal(size=(32, 1, 16, 16)).astype(np.float32), rng.integers(10, size=32)

    def step(x, labels):
        nn.cross_entropy(model(x), labels).backward()

    results = set()
    for workers in (1, 2, 3):
        model.zero_grad()
        with pad.Engine(workers):
            (pad.jit(step) if compiled else step)(x, labels)
        results.add(b"".join(p.grad.tobytes() for p in model.parameters()))
    assert len(results) == 1


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_shards_update_running_statistics_as_one_batch(compiled, frequent_switches):
    x = rng.normal(size=(64, 50))
    sharded, serial = (nn.BatchNorm1d(50, dtype=np.float64) for _ in range(2))

    def loss(x):
        return sharded(x).mean()

    step = pad.data_parallel(pad.jit(loss) if compiled else loss, sharded.parameters(), shards=8)
    with pad.Engine(3):
        for _ in range(3):
            step(x)
            serial(x)
    np.testing.assert_allclose(sharded.running_mean.data, serial.running_mean.data, rtol=1e-10)


def test_running_statistics_that_are_an_argument_show_their_update():
    layer, x = nn.BatchNorm1d(1, momentum=0.5), np.float32([[1], [3]])

    @pad.jit
    def step(mean):
        layer(x)
        return mean * 1

    assert [step(layer.running_mean).item() for _ in range(2)] == [1, 1.5]
