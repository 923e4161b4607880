"""Schedules that share an optimizer with each other and with the user, and that are restored."""

import itertools
import json
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parallel_ad as pad
from parallel_ad.optim import lr_scheduler

KINDS = {
    "lambda": lambda s, o: s.LambdaLR(o, lambda epoch: 1 / (1 + epoch)),
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "milestones": lambda s, o: s.MultiStepLR(o, [0, 4, 7, 7], 0.5),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "constant": lambda s, o: s.ConstantLR(o, 0.25, 4),
    "linear": lambda s, o: s.LinearLR(o, 0.2, 0.9, 6),
    "polynomial": lambda s, o: s.PolynomialLR(o, 8, 2.0),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 6),
    "cosine to a floor": lambda s, o: s.CosineAnnealingLR(o, 20, 0.001),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.001),
    "cycle": lambda s, o: s.OneCycleLR(o, [0.5, 2.0], 20),
    "sequence": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=3), s.ExponentialLR(o, 0.8)], [4]
    ),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, factor=0.5, patience=1),
    "sequence to a cycle": lambda s, o: s.SequentialLR(
        o,
        [s.LambdaLR(o, lambda epoch: epoch / 4), s.OneCycleLR(o, 1.0, 20, cycle_momentum=False)],
        [4],
    ),
}


class Run:
    def __init__(self, *kinds, library=pad, rates=(0.1, 0.7)):
        self.weights = [pad.Parameter(0.0) if library is pad else library.zeros(1) for _ in rates]
        groups = [{"params": [w], "lr": lr} for w, lr in zip(self.weights, rates, strict=True)]
        self.optimizer = library.optim.SGD(groups, momentum=0.5)
        self.schedules = [KINDS[kind](library.optim.lr_scheduler, self.optimizer) for kind in kinds]

    def step(self):
        self.optimizer.step()
        for schedule in self.schedules:
            schedule.step(*[1.0] * ("Plateau" in type(schedule).__name__))

    def settings(self, steps, assigned_at=(), wrap=lambda step: step):
        seen, step = [], wrap(self.step)
        for count in range(steps):
            if count in assigned_at:
                self.optimizer.param_groups[1]["lr"] = 0.3
            seen.append([(group["lr"], group["momentum"]) for group in self.optimizer.param_groups])
            step()
        return seen


@pytest.mark.parametrize("first", KINDS)
def test_every_pair_has_pytorchs_rates(first):
    torch = pytest.importorskip("torch")
    # Two cycles in PyTorch overwrite each other's peaks, which it keeps in the groups.
    seconds = [kind for kind in KINDS if not ("cycle" in first and "cycle" in kind)]
    for others, order in itertools.product([(), *zip(seconds)], [1, -1]):
        runs = [Run(first, *others, library=library) for library in (pad, torch)]
        for run in runs:
            run.schedules = run.schedules[::order]
        ours, theirs = (run.settings(12, assigned_at=(2, 9)) for run in runs)
        assert_allclose(ours, theirs, 1e-9, 1e-15, err_msg=f"{others} {order}")


def test_two_schedules_compound_under_jit():
    expected = Run("linear", "plateau", "step").settings(10, [5])
    assert Run("linear", "plateau", "step").settings(10, [5], pad.jit) == expected


def restore_optimizer_first(old, new, path):
    new.optimizer.load_state_dict(old.optimizer.state_dict())
    restore_schedules_alone(old, new, path)


def restore_schedules_first(old, new, path):
    restore_schedules_alone(old, new, path)
    new.optimizer.load_state_dict(old.optimizer.state_dict())


def restore_schedules_alone(old, new, path):
    for saved, schedule in zip(old.schedules, new.schedules, strict=True):
        schedule.load_state_dict(json.loads(json.dumps(saved.state_dict())))


def restore_from_arrays(old, new, path):
    for saved, schedule in zip(old.schedules, new.schedules, strict=True):
        pad.save(path, saved.state_dict())
        schedule.load_state_dict(pad.load(path))


def restore_checkpoint(old, new, path):
    pad.save_checkpoint(path, old.weights, old.optimizer, old.schedules)
    pad.load_checkpoint(path, new.weights, new.optimizer, new.schedules)


@pytest.mark.parametrize(
    "restore",
    [
        restore_optimizer_first,
        restore_schedules_first,
        restore_schedules_alone,
        restore_from_arrays,
        restore_checkpoint,
    ],
)
def test_a_restored_run_goes_on_as_the_saved_one(restore, tmp_path):
    for kinds in [*zip(KINDS), *itertools.pairwise(KINDS)]:
        old, new = Run(*kinds), Run(*kinds, rates=(5.0, 6.0))
        old.settings(5, assigned_at=[3])
        restore(old, new, tmp_path / "state")
        assert new.settings(6) == old.settings(6), kinds


def test_a_state_without_rates_gets_those_of_the_schedule_or_of_a_loaded_optimizer():
    run = Run("exponential", rates=(1.0, 2.0))
    run.schedules[0].load_state_dict({"last_epoch": 2})
    assert_allclose(run.schedules[0].get_last_lr(), [0.81, 1.62])
    run.optimizer.param_groups[0]["lr"] = 7.0
    other = Run("exponential")
    other.optimizer.load_state_dict(run.optimizer.state_dict())
    other.schedules[0].load_state_dict({"last_epoch": 2})
    assert_allclose(other.schedules[0].get_last_lr(), [7.0, 1.62])


def test_a_state_for_other_groups_changes_nothing():
    run, other = Run("step"), Run("step", rates=[1.0])
    other.settings(3)
    with pytest.raises(ValueError, match="for 1 groups, but this optimizer has 2"):
        run.schedules[0].load_state_dict(other.schedules[0].state_dict())
    assert (run.schedules[0].last_epoch, run.schedules[0].get_last_lr()) == (0, [0.1, 0.7])


def test_a_warm_up_from_zero_and_a_group_that_joins_late():
    optimizer = pad.optim.SGD([pad.Parameter(0.0)], lr=1.0)
    warm_up = lr_scheduler.LinearLR(optimizer, 0.0, total_iters=4)
    decay = lr_scheduler.ExponentialLR(optimizer, 0.5)
    decay.step(), warm_up.step(), decay.step()
    optimizer.add_param_group({"params": [pad.Parameter(0.0)]})
    warm_up.step()
    assert warm_up.get_last_lr() == [0.25, 0.5]


def test_a_change_made_during_another_threads_step_is_not_undone(monkeypatch):
    run = Run("step", "exponential", rates=[1.0])
    slow, quick = run.schedules
    other, rate = threading.Thread(target=quick.step), slow._rate

    def overtaken(*arguments):
        if other.ident is None:
            other.start(), other.join()
        return rate(*arguments)

    monkeypatch.setattr(slow, "_rate", overtaken)
    slow.step()
    assert np.allclose(slow.get_last_lr(), 0.9)
