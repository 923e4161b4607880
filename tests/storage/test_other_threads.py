"""A checkpoint taken while another thread is partway through an iteration."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_equal

import parallel_ad as pad
from parallel_ad.storage import files, run

schedules = pad.optim.lr_scheduler
X = np.random.default_rng(0).random((8, 3), np.float32)


class Training:
    def __init__(self, wrap=lambda step: step):
        pad.seed(0)
        self.model = pad.nn.Sequential(
            pad.nn.Linear(3, 4), pad.nn.BatchNorm1d(4), pad.nn.Dropout(0.3)
        )
        self.optimizer = pad.optim.Adam(self.model.parameters(), lr=0.1)
        self.decay = schedules.ExponentialLR(self.optimizer, 0.9)
        self.plateau = schedules.ReduceLROnPlateau(self.optimizer, factor=0.5, patience=0)
        self.acts = [
            wrap(lambda: (self.model(X) ** 2).mean().backward()),
            wrap(lambda: self.optimizer.step()),
            wrap(lambda: self.decay.step()),
            wrap(lambda: self.plateau.step(1.0)),
        ]

    def act(self, count):
        for number in range(count):
            self.acts[number % len(self.acts)]()
        return self

    def saved(self, path):
        pad.save_checkpoint(path, self.model, self.optimizer, [self.decay, self.plateau])
        return files.read(path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@contextmanager
def paused_after(work):
    with ThreadPoolExecutor(1) as trainer:
        trainer.submit(work).result()
        yield


@pytest.mark.parametrize("wrap", [lambda step: step, pad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("acts", range(4, 13))
def test_it_is_what_the_trainer_would_have_saved_after_its_last_iteration(path, acts, wrap):
    expected = Training(wrap=wrap).act(acts - acts % 4).saved(path)
    run = Training(wrap=wrap)
    with paused_after(lambda: run.act(acts)):
        assert_equal(run.saved(path), expected)


def counts(saved):
    record = saved[1]["checkpoint"]
    epochs = [schedule["state"]["last_epoch"] for schedule in record["schedulers"]]
    return [record["optimizers"][0]["state"][0]["step"], *epochs]


def test_the_counts_agree_while_the_trainer_runs_freely(path):
    run, stop, seen = Training(), threading.Event(), set()

    def train():
        while not stop.is_set():
            run.act(4)

    with ThreadPoolExecutor(1) as trainer:
        training = trainer.submit(train)
        try:
            while len(seen) < 15 and not training.done():
                [count] = set(counts(run.saved(path)))
                seen.add(count)
        finally:
            stop.set()
        training.result()


@pytest.mark.parametrize(("steps", "expected"), [(5, [5, 1, 1]), (6, [5, 1, 1]), (7, [7, 1, 1])])
def test_a_schedule_that_follows_every_third_step(path, steps, expected):
    run = Training()
    learn, follow = run.acts[:2], run.acts[2:]
    run.acts = learn * 3 + follow + learn * (steps - 3)
    with paused_after(lambda: run.act(len(run.acts))):
        assert counts(run.saved(path)) == expected


def test_no_step_is_left_out_for_a_schedule_that_goes_first(path):
    run = Training()
    run.acts = run.acts[2:] + run.acts[:2]
    with paused_after(lambda: run.act(8)):
        assert counts(run.saved(path)) == [2, 2, 2]


def test_the_trainer_saves_the_present_and_so_does_one_who_changes_it(path):
    assert counts(Training().act(6).saved(path)) == [2, 1, 1]
    run = Training()
    with paused_after(lambda: run.act(6)):
        run.model[0].bias.data = np.full(4, 7, np.float32)
        assert_equal(run.saved(path)[0]["model.0.bias"], 7)


def test_the_statistics_of_all_shards_of_an_unfinished_iteration_are_left_out(path):
    run = Training()
    sharded = pad.data_parallel(lambda x: run.model(x).mean(), run.model.parameters())
    run.acts[0] = lambda: sharded(X)
    with paused_after(lambda: run.act(9)):
        assert run.saved(path)[0]["model.1.num_batches_tracked"] == 2


def test_so_are_those_of_the_very_first_forward(path):
    run = Training()
    with paused_after(lambda: run.act(1)):
        assert run.saved(path)[0]["model.1.num_batches_tracked"] == 0


def test_statistics_that_belong_to_no_iteration_are_kept(path):
    run = Training()
    with paused_after(lambda: [run.act(8), run.model(X), run.model(X)]):
        assert run.saved(path)[0]["model.1.num_batches_tracked"] == 4
    with paused_after(lambda: run.act(5)):
        run.model(X)
        assert run.saved(path)[0]["model.1.num_batches_tracked"] == 7


def test_a_sparse_step_is_saved_only_with_its_schedules(path, monkeypatch):
    table = pad.nn.Embedding(5, 2, sparse=True)
    optimizer = pad.optim.SparseAdam(table.parameters(), lr=1.0)
    decay = schedules.ExponentialLR(optimizer, 0.5)
    with ThreadPoolExecutor(1) as trainer:
        trainer.submit(lambda: (table([1]).sum().backward(), optimizer.step())).result()
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="sparse table"):
            patch.setattr(run, "_PATIENCE", 0)
            pad.save_checkpoint(path, table, optimizer, decay)
        monkeypatch.setattr(run, "sleep", lambda _: trainer.submit(decay.step).result())
        pad.save_checkpoint(path, table, optimizer, decay)
    assert files.read(path)[1]["checkpoint"]["optimizers"][0]["param_groups"][0]["lr"] == 0.5
