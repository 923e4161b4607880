"""The library's code is not observed, so each use of its own state must be replayed or followed."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ways import replayed, ways

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.optim import lr_scheduler

X = np.random.default_rng(0).standard_normal((4, 3))
CALLS = 6


def world():
    pad.seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).astype(float)
    optimizer = pad.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    return SimpleNamespace(
        model=model,
        norm=model[1],
        w=model[0].weight,
        optimizer=optimizer,
        schedule=lr_scheduler.ExponentialLR(optimizer, 0.9),
        plateau=lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
        saved=model.state_dict(),
        rng=np.random.default_rng(0),
    )


def trajectory(action, wrap):
    """The action comes between a forward and a backward, and the state moves on between calls."""
    s, found = world(), []

    @wrap
    def step(x):
        loss = np.sin(s.model(x)).sum()
        seen = action(s, x)
        loss.backward()
        return seen

    for k in range(CALLS):
        seen = step(X * (k + 1))
        found += [0 if seen is None else np.array(pad.array(seen).data), s.w.grad.copy()]
        s.optimizer.step(clip_norm=5.0), s.plateau.step(k % 3)
        found += [*s.model.state_dict().values(), s.optimizer.param_groups[0]["lr"]]
    return found, step


def ways_of(action):
    (expected, _), (found, step) = (trajectory(action, wrap) for wrap in (lambda f: f, pad.jit))
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-7, atol=1e-10)
    return ways(step)


def assign_gradient(w, value):
    w.grad = value


def refilled_gradient(s, x):
    s.w.grad = (scratch := np.ones((3, 3))).copy()
    s.model[2].weight.grad = scratch * 2
    scratch[:] = 5


def under_a_snapshot(s, x):
    with pad.snapshot([s.norm.running_mean]):
        return x * s.norm.running_mean


def with_another_momentum(s, x):
    s.norm.momentum = 0.7
    s.norm(x)
    s.norm.momentum = 0.1


def assigned_in_place(s, x):
    s.norm.running_mean[1:] += 1


class ReadsTheMean(pad.Operation):
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        return x + self.layer.running_mean.data


REPLAYED = {
    "nothing": lambda s, x: None,
    "zero_grad": lambda s, x: s.optimizer.zero_grad(),
    "Module.zero_grad": lambda s, x: s.model.zero_grad(),
    "a new gradient": lambda s, x: assign_gradient(s.w, np.ones((3, 3))),
    "a gradient from an argument": lambda s, x: assign_gradient(s.w, x[:3] * 1),
    "a refilled gradient": refilled_gradient,
    "schedule": lambda s, x: s.schedule.step(),
    "plateau": lambda s, x: s.plateau.step(x.sum()),
    "dropout": lambda s, x: nn.dropout(x) + nn.dropout(x, rng=s.rng),
    "running mean": lambda s, x: x * s.norm.running_mean,
    "a layer twice": lambda s, x: s.norm(x).detach(),
    "ufunc.at": lambda s, x: np.add.at(y := x * 1, [0, 0], 1.0) or y,
    "an index from argmax": lambda s, x: s.w.detach()[np.argmax(np.sin(x[0]))] * 1,
}
RIGHT = {
    "get_last_lr": lambda s, x: x * s.schedule.get_last_lr()[0],
    "a group's rate": lambda s, x: x * s.optimizer.param_groups[0]["lr"],
    "grad_norm": lambda s, x: x * (s.optimizer.grad_norm or 0),
    "last_epoch": lambda s, x: x * s.plateau.last_epoch,
    "the plateau's state": lambda s, x: x * s.plateau.state_dict()["num_bad_epochs"],
    "data": lambda s, x: x * s.norm.running_mean.data,
    "text": lambda s, x: x * repr(s.norm.num_batches_tracked).count("3"),
    "state_dict": lambda s, x: s.model.state_dict()["1.running_var"],
    "load_state_dict": lambda s, x: s.model.load_state_dict(s.saved) and None,
    "deepcopy": lambda s, x: copy.deepcopy(s.norm).running_mean,
    "pickle": lambda s, x: pickle.loads(pickle.dumps(s.norm.running_mean)),
    "snapshot": under_a_snapshot,
    "momentum": with_another_momentum,
    "assignment": assigned_in_place,
    "eval": lambda s, x: (s.norm.eval()(x).detach(), s.norm.train())[0],
    "initialiser": lambda s, x: nn.init.normal_(s.norm.running_mean) * x,
    "a new layer": lambda s, x: nn.Linear(3, 3)(x).detach(),
    "seed": lambda s, x: pad.seed(1) or nn.dropout(x),
    "an Operation": lambda s, x: ReadsTheMean.apply(x, layer=s.norm),
    "a loop": lambda s, x: pad.fori_loop(0, 2, lambda _, y: y + s.norm.running_mean, pad.array(x)),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_what_a_replay_repeats(name):
    assert ways_of(REPLAYED[name]).replayed == CALLS - 2


@pytest.mark.parametrize("name", RIGHT)
def test_other_uses_of_state_come_out_as_in_eager_mode(name):
    assert not ways_of(RIGHT[name]).eager


def in_an_engine(path):
    with pad.Engine(2):
        pass


UNREPEATABLE = {
    "Engine": in_an_engine,
    "set_workers": lambda _: pad.set_workers(pad.get_workers()),
    "save": lambda path: pad.save(path, {"x": X}),
    "profile": lambda _: pad.profile(np.sin, X),
    "draw": lambda path: pad.draw(WEIGHT * 2, path + ".dot"),
    "DataLoader": lambda _: list(pad.DataLoader(X, batch_size=2)),
    "concurrently": lambda _: pad.testing.concurrently(int),
    "hook": lambda _: WEIGHT.register_hook(np.copy)(),
    "requires_grad": lambda _: setattr(WEIGHT, "requires_grad", True),
}
WEIGHT = pad.Parameter(X)


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_what_no_replay_repeats_is_always_followed(name, tmp_path):
    action, path = UNREPEATABLE[name], str(tmp_path / "file")
    compiled = pad.jit(lambda x: (action(path), x * 2)[1])
    assert_allclose([compiled(X) for _ in range(4)], [X * 2] * 4)
    assert ways(compiled).followed == 4


def test_running_statistics_do_not_cut_the_plan():
    assert ways_of(REPLAYED["nothing"]).plans == 1


def test_running_statistics_are_kept_when_the_function_raises_or_returns_a_graph():
    def statistics(wrap):
        layer = nn.BatchNorm1d(3, dtype=float)
        forward, failing = wrap(layer), wrap(lambda x: (layer(x), x[9]))
        for k in range(4):
            (forward(X + k) ** 3).sum().backward()
            with pytest.raises(IndexError):
                failing(X * k)
        return layer.running_mean.data, layer.running_var.data, layer.weight.grad

    assert_allclose(statistics(pad.jit), statistics(lambda f: f))


def test_each_replay_assigns_a_gradient_of_its_own():
    w = pad.Parameter(X)
    compiled = pad.jit(lambda: assign_gradient(w, np.ones(X.shape)))
    for _ in range(4):
        compiled()
        assert (w.grad == 1).all()
        w.grad[0] = 7


def test_a_distribution_beside_a_module_does_not_prevent_a_replay():
    def function(x, module=pad.special):
        return pad.stats.norm.logpdf(module.logsumexp(x, axis=0), scale=2.0)

    assert_allclose(replayed(pad.jit(function), X), function(X))
