"""pad.save_checkpoint and pad.load_checkpoint."""

import threading
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.state.randomness import default_generator
from parallel_ad.storage import files

schedules = pad.optim.lr_scheduler


class Net(pad.nn.Module):
    def __init__(self, width=4):
        self.first, self.last = pad.nn.Linear(3, width), pad.nn.Linear(width, 1)
        self.register_buffer("offset", default_generator().random(1).astype(np.float32))
        self.noise = np.random.default_rng(default_generator().integers(100))

    def forward(self, x):
        return self.last(pad.nn.dropout(np.tanh(self.first(x)), 0.3)) + self.offset


class Training:
    def __init__(self, seed, kind="AdamW", width=4, **settings):
        pad.seed(seed)
        self.model, self.data = Net(width), np.random.default_rng(seed)
        self.optimizer = getattr(pad.optim, kind)(self.model.parameters(), lr=0.1, **settings)
        self.schedule = schedules.CosineAnnealingLR(self.optimizer, 10)
        self.parts = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.schedule,
            "generators": {"data": self.data},
        }

    def step(self, x):
        (self.model(x) ** 2).mean().backward()
        self.optimizer.step(clip_norm=1.0)
        self.schedule.step()

    def train(self, steps, wrap=lambda step: step):
        step = wrap(self.step)
        for _ in range(steps):
            step((self.data.random((8, 3)) + self.model.noise.random()).astype(np.float32))
        return self

    def bits(self):
        moments = self.optimizer.state_dict()["state"].values()
        arrays = [*self.model.state_dict().values(), *(a for m in moments for a in m.values())]
        generators = (self.data, self.model.noise, default_generator())
        return (
            [np.asarray(array).tobytes() for array in arrays],
            [generator.bit_generator.state for generator in generators],
            (self.schedule.last_epoch, self.schedule.get_last_lr()),
        )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("AdamW", {"amsgrad": True}), ("SGD", {"momentum": 0.9}), ("RMSprop", {"centered": True})],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(path, kind, settings, compiled):
    wrap = pad.jit if compiled else lambda step: step
    unbroken = Training(0, kind, **settings).train(8, wrap).bits()
    first_half = Training(0, kind, **settings).train(3, wrap)
    pad.save_checkpoint(path, **first_half.parts, metadata={"step": np.int64(3), "note": "é"})
    resumed = Training(1, kind).train(1, wrap)
    assert pad.load_checkpoint(path, **resumed.parts) == {"step": 3, "note": "é"}
    assert resumed.train(5, wrap).bits() == unbroken


def test_the_metadata_or_the_model_alone(path):
    saved = Training(0).train(2)
    pad.save_checkpoint(path, **saved.parts, metadata=[1])
    other = Training(1)
    before = other.bits()
    assert pad.load_checkpoint(path) == [1] and other.bits() == before
    pad.load_checkpoint(path, other.model)
    np.testing.assert_equal(other.model.state_dict(), saved.model.state_dict())
    assert other.optimizer.state_dict()["state"] == {}


def reordered(run):
    return {"optimizer": pad.optim.AdamW(run.model.parameters()[::-1]), "scheduler": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: {"model": Net(5), "optimizer": None, "scheduler": None}, r"shape \(3, 4\)"),
        (lambda run: {"model": {"net": run.model}}, "missing 'net.first.weight'"),
        (lambda run: {"optimizer": [run.optimizer] * 2}, r"saved optimizers are \['AdamW'\]"),
        (reordered, "'first.weight' where this one has 'last.bias'"),
        (lambda run: {"scheduler": schedules.StepLR(run.optimizer, 5)}, "CosineAnnealingLR"),
        (lambda run: {"generators": {"other": run.data}}, "No generator was saved as 'other'"),
        (lambda run: {"generators": {"data": np.random.Generator(np.random.SFC64())}}, "kind"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(path, change, message):
    pad.save_checkpoint(path, **Training(0).train(2).parts)
    run = Training(1).train(1)
    parts = run.parts | change(run)
    before = run.bits()
    with pytest.raises(ValueError, match=message):
        pad.load_checkpoint(path, **parts)
    assert run.bits() == before


def test_a_damaged_checkpoint_changes_nothing(path):
    pad.save_checkpoint(path, **Training(0).train(2).parts)
    arrays, header = files.read(path)
    run = Training(1).train(1)
    before = run.bits()

    def refused(message):
        with pytest.raises(ValueError, match=message):
            pad.load_checkpoint(path, **run.parts)
        assert run.bits() == before

    path.write_bytes(path.read_bytes()[:-1])
    refused("truncated")
    pad.save(path, arrays)
    refused("plain arrays")
    record = header["checkpoint"]
    for key in record:
        files.write(path, arrays, checkpoint={k: v for k, v in record.items() if k != key})
        refused("damaged")
    files.write(path, arrays | {"optimizer0.last.bias.exp_avg": np.ones(9)}, checkpoint=record)
    refused(r"exp_avg.*\(9,\)")
    del arrays["optimizer0.last.bias.exp_avg"]
    files.write(path, arrays, checkpoint=record)
    refused("damaged.*exp_avg")


def test_what_could_not_be_resumed_is_not_saved(path):
    run = Training(0)
    endless = []
    endless.append(endless)
    for change, error, message in [
        ({"model": run.model.first}, ValueError, "not in the model"),
        ({"model": run.model.state_dict()}, TypeError, "'first.weight' is ndarray"),
        ({"model": endless}, ValueError, "contains itself"),
        ({"optimizer": None}, ValueError, "pass that too"),
        ({"optimizer": run.schedule}, TypeError, "optimizer must be"),
        ({"generators": run.data}, TypeError, "must be a dict"),
        ({"metadata": {"when": object()}}, TypeError, "JSON"),
        ({"metadata": endless}, ValueError, "nest"),
    ]:
        with pytest.raises(error, match=message):
            pad.save_checkpoint(path, **run.parts | change)
    assert not path.exists()


@pytest.mark.parametrize("kind", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_every_kind_of_generator(path, kind):
    generator = np.random.Generator(getattr(np.random, kind)(0))
    generator.random(3, np.float32)  # Leaves half of a draw buffered.
    pad.save_checkpoint(path, {}, generators={"g": generator})
    expected = generator.random(9, np.float32)
    pad.load_checkpoint(path, {}, generators={"g": generator})
    np.testing.assert_array_equal(generator.random(9, np.float32), expected)


def test_a_checkpoint_is_of_one_step_while_threads_train(path):
    weights = [pad.Parameter(np.zeros(2000)) for _ in range(6)]
    optimizer, stop = pad.optim.SGD(weights, lr=1.0, momentum=1.0), threading.Event()

    def train():
        while not stop.is_set():
            sum(w.sum() for w in weights).backward()
            optimizer.step()

    threads = [threading.Thread(target=train) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        seen = set()
        while len(seen) < 10:
            pad.save_checkpoint(path, weights, optimizer)
            arrays, header = files.read(path)
            [count] = {entry["step"] for entry in header["checkpoint"]["optimizers"][0]["state"]}
            assert len({a[0] for name, a in arrays.items() if name.startswith("model")}) == 1
            assert len({a[0] for name, a in arrays.items() if name.startswith("optim")}) <= 1
            seen.add(count)
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_draws_for_another_threads_unfinished_step_are_not_counted(path):
    pad.seed(0)
    w = pad.Parameter(np.ones(50))
    optimizer, meeting = pad.optim.Adam([w]), threading.Barrier(2)

    def step(between=lambda: None):
        pad.nn.dropout(w, 0.5).sum().backward()
        between()
        optimizer.step()

    def train():
        step()
        step(between=lambda: (meeting.wait(), meeting.wait()))

    trainer = threading.Thread(target=train)
    trainer.start()
    meeting.wait()
    pad.save_checkpoint(path, [w], optimizer)
    meeting.wait()
    trainer.join()
    unbroken = w.data
    pad.load_checkpoint(path, [w], optimizer)
    step()
    np.testing.assert_array_equal(w.data, unbroken)


def test_two_optimizers_and_tied_weights(path):
    def make(value):
        a, b = pad.Parameter(value), pad.Parameter([value * 1j])
        return {"a": a, "tied": a, "more": [b]}, [pad.optim.Adam([a]), pad.optim.RMSprop([b])]

    def step(model, optimizers):
        np.abs(model["a"] * model["more"][0]).sum().backward()
        for optimizer in optimizers:
            optimizer.step()

    (model, optimizers), (other, other_optimizers) = make(1.0), make(2.0)
    step(model, optimizers)
    pad.save_checkpoint(path, model, optimizers)
    pad.load_checkpoint(path, other, other_optimizers)
    step(model, optimizers)
    step(other, other_optimizers)
    assert other["tied"].item() == model["a"].item() != 1
    assert other["more"][0].item() == model["more"][0].item() != 1j


def test_a_file_of_format_version_1_opens():
    """The file is never to be written again: it stands for those on users' disks."""
    model = {"w": pad.Parameter(np.zeros((1, 2), np.float32)), "z": pad.Parameter(0j)}
    optimizer, data = pad.optim.SGD(model), np.random.default_rng()
    schedule = schedules.StepLR(optimizer, 1, 0.5)
    path = Path(__file__).with_name("version1.safetensors")
    metadata = pad.load_checkpoint(path, model, optimizer, schedule, generators={"data": data})
    assert metadata == {"epoch": 1}
    assert (model["w"].tolist(), model["z"].item()) == ([[0.0, 1.0]], 1 + 1j)
    assert (schedule.last_epoch, schedule.get_last_lr()) == (1, [0.5])
    assert data.random() == np.random.default_rng(2).random()
    assert default_generator().random() == np.random.default_rng(1).random()
    model["w"].grad, model["z"].grad = np.zeros((1, 2)), 0j
    optimizer.step()
    assert (model["w"].tolist(), model["z"].item()) == ([[-0.25, 0.75]], 1 + 0.75j)
