import signal

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.optim import step as module

KINDS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("AdamW", {}),
    ("Adam", {"amsgrad": True, "maximize": True}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(module, "WORTH_OVERWRITING", 0)


def addresses(*arrays):
    return [array.ctypes.data for array in arrays]


def ready(scale=1.0, **options):
    w = pad.Parameter(np.linspace(1, 2, 1000, dtype="f"))
    optimizer = pad.optim.Adam([w], lr=0.1, **options)
    for _ in range(2):
        optimizer.step()
        (w * w).sum().backward()
    w.grad = w.grad * scale
    return w, optimizer


def state_of(optimizer):
    return [x for name, x in optimizer.state_dict()["state"][0].items() if name != "step"]


@pytest.mark.parametrize(("name", "options"), KINDS)
def test_it_gives_the_bits_of_a_step_into_new_arrays(name, options):
    def trained(overwrites):
        w = pad.Parameter(np.linspace(1, 2, 1000))
        optimizer = getattr(pad.optim, name)([w], lr=0.1, **options)
        for _ in range(3):
            np.sin(w).sum().backward()
            place, held = addresses(w.grad), overwrites or (w.grad, optimizer.state_dict())
            optimizer.step()
            assert (addresses(w.data) == place) == (held is True)
        return w.data, optimizer.state_dict()

    np.testing.assert_equal(trained(True), trained(False))


def test_running_arrays_stay_where_they_are_unless_a_schedule_may_need_the_old_ones():
    w, optimizer = ready()
    before = addresses(*state_of(optimizer))
    optimizer.step()
    assert addresses(*state_of(optimizer)) == before
    pad.optim.lr_scheduler.StepLR(optimizer, 10)
    w.sum().backward()
    optimizer.step()
    assert not set(addresses(*state_of(optimizer))) & set(before)


def test_what_anyone_holds_even_by_a_view_is_left_alone():
    w, optimizer = ready()
    held = [w.data, w.grad[::2], *state_of(optimizer)]
    copies = [array.copy() for array in held]
    optimizer.step()
    np.testing.assert_equal(held, copies)


def test_an_overflow_raises_before_anything_changes_or_warns_after_everything_has():
    w, optimizer = ready(1e30)
    before = w.grad.copy(), [array.copy() for array in state_of(optimizer)]
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        optimizer.step()
    np.testing.assert_equal((w.grad, state_of(optimizer)), before)
    with pytest.warns(RuntimeWarning, match="overflow encountered in an optimizer's step"):
        optimizer.step()
    assert w.grad is None


def test_ctrl_c_waits_for_the_end(monkeypatch):
    (w, optimizer), run = ready(amsgrad=True), module.run_updates
    monkeypatch.setattr(
        module, "run_updates", lambda x: (run(x), signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert w.grad is None and optimizer.state_dict()["state"][0]["step"] == 2
