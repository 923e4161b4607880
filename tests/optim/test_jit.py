"""A compiled step runs the same optimizer code, and one recording serves all settings."""

import numpy as np
import pytest
from ways import ways

import parallel_ad as pad
from parallel_ad.optim import lr_scheduler


def run(wrap, inside, outside=lambda optimizer: None, schedule=lambda optimizer: None):
    w = pad.Parameter(np.array([1.0, -2.0, 3.0]))
    optimizer = pad.optim.AdamW([w], lr=0.1)
    scheduler = schedule(optimizer)

    @wrap
    def step(x, number):
        optimizer.zero_grad()
        loss = ((w * x) ** 2).sum()
        loss.backward()
        inside(optimizer, scheduler, number, loss)

    for k in range(6):
        w.grad = np.full(3, 100.0)
        step(np.arange(3.0) + k, np.float64(0.5 / (k + 1)))
        outside(optimizer)
    group = optimizer.param_groups[0]
    return [*w.data, group["lr"], *group["betas"]], step


def halve(optimizer):
    optimizer.param_groups[0]["lr"] *= 0.5


def set_betas(optimizer, number):
    group = optimizer.param_groups[0]
    group["betas"] = number, group["betas"][1] * 0.9


CASES = {
    "rate set outside": {"inside": lambda o, *_: o.step(), "outside": halve},
    "rate scaled inside": {"inside": lambda o, *_: (o.step(), halve(o))},
    "rate from an argument": {
        "inside": lambda o, s, number, _: (o.param_groups[0].update(lr=number), o.step())
    },
    "constant rate set inside": {
        "inside": lambda o, *_: (o.param_groups[0].update(lr=0.3), o.step()),
        "outside": halve,
    },
    "betas": {"inside": lambda o, s, number, _: (set_betas(o, number), o.step())},
    "clipping": {"inside": lambda o, s, number, _: o.step(clip_norm=number, clip_value=9.0)},
    "schedule": {
        "inside": lambda o, s, *_: (o.step(), s.step()),
        "schedule": lambda o: lr_scheduler.OneCycleLR(o, 0.5, 6),
    },
    "plateau": {
        "inside": lambda o, s, _, loss: (o.step(), s.step(loss)),
        "schedule": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    },
}


@pytest.mark.parametrize("case", CASES)
def test_compiled_equals_eager_with_one_recording(case):
    expected, _ = run(lambda step: step, **CASES[case])
    found, step = run(pad.jit, **CASES[case])
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert ways(step).recorded == 1
    # These read a setting, and so are followed.
    assert ways(step).replayed == (0 if case in ("rate scaled inside", "betas") else 4)


def test_a_checked_call_reads_the_rate_that_its_schedule_has_just_set():
    case = {
        "inside": lambda o, s, *_: (s.step(), halve(o), o.step()),
        "schedule": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    }
    expected, _ = run(lambda step: step, **case)
    found, _ = run(lambda step: pad.jit(step, check=True), **case)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "action",
    [
        lambda o, s: o.state_dict(),
        lambda o, s: s.load_state_dict({"last_epoch": 0}),
        lambda o, s: o.add_param_group({"params": []}),
        lambda o, s: o.grad_norm,
        lambda o, s: s.last_epoch,
        lambda o, s: lr_scheduler.StepLR(o, 1),
    ],
)
def test_what_cannot_be_replayed_is_followed(action):
    _, step = run(
        pad.jit, lambda o, s, *_: action(o, s), schedule=lambda o: lr_scheduler.StepLR(o, 1)
    )
    assert ways(step).followed == 6
