"""Every optimizer and schedule beside PyTorch's, step by step."""

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.optim import tiles

torch = pytest.importorskip("torch")

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.7), "eps": 1e-3, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.9, 0.5), "amsgrad": True, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "betas": (0.9, 0.5), "weight_decay": 0.3, "amsgrad": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True}),
    ("RMSprop", {"centered": True, "momentum": 0.9, "maximize": True}),
]


def draw(rng, shape, dtype):
    parts = rng.standard_normal((2, *shape))
    return np.array(parts[0] + 1j * parts[1] if dtype == np.complex128 else parts[0], dtype)


def assert_follows_pytorch(name, settings, dtype, shapes, steps=8, clip=None):
    rng = np.random.default_rng(0)
    ours = [pad.Parameter(draw(rng, shape, dtype)) for shape in shapes]
    theirs = [torch.tensor(p.data, requires_grad=True) for p in ours]
    optimizer, reference = (
        getattr(library.optim, name)([{"params": p[:1], "lr": 0.02}, {"params": p[1:]}], **settings)
        for library, p in ((pad, ours), (torch, theirs))
    )
    clip = clip or {}
    for step in range(steps):
        for k, (p, q) in enumerate(zip(ours, theirs, strict=True)):
            grad = None if (step + k) % 4 == 3 else draw(rng, p.shape[::-1], dtype).T
            p.grad, q.grad = grad, None if grad is None else torch.tensor(grad.copy())
        optimizer.step(**clip)
        if "clip_value" in clip:
            torch.nn.utils.clip_grad_value_(theirs, clip["clip_value"])
        if "clip_norm" in clip:
            norm = torch.nn.utils.clip_grad_norm_(theirs, clip["clip_norm"])
            assert optimizer.grad_norm == pytest.approx(norm.item())
        reference.step()
        tolerance = 2e-5 if dtype == np.float32 else 1e-11
        for p, q in zip(ours, theirs, strict=True):
            assert (type(p.data), p.dtype, p.grad) == (np.ndarray, dtype, None)
            np.testing.assert_allclose(p.data, q.detach().numpy(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_optimizer(name, settings, dtype):
    assert_follows_pytorch(name, settings, dtype, [(3, 4), (5,), (), (0, 2)])


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_optimizer_in_tiles(name, settings, monkeypatch):
    monkeypatch.setattr(tiles, "TILE", 16)
    monkeypatch.setattr(tiles, "WORTH_THREADS", 16)
    with pad.Engine(workers=3):
        assert_follows_pytorch(name, settings, np.float64, [(7, 9), (9,), (16,), (), (17,), (2,)])


@pytest.mark.parametrize(
    "clip",
    [{"clip_norm": 1}, {"clip_norm": 1e3}, {"clip_value": 0.5}, {"clip_norm": 1, "clip_value": 1}],
)
def test_clipping(clip):
    settings = {"lr": 0.1, "weight_decay": 0.1}
    assert_follows_pytorch("SGD", settings, np.float64, [(3, 4), (5,), ()], clip=clip)


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_training_goes_on_from_pytorchs_state(name, settings):
    q = torch.tensor([1.0, -2.0], dtype=torch.float64, requires_grad=True)
    reference = getattr(torch.optim, name)([q], **settings)
    q.grad = torch.tensor([0.5, 3.0], dtype=torch.float64)
    reference.step()
    p = pad.Parameter(q.detach().numpy())
    optimizer = getattr(pad.optim, name)([p])
    optimizer.load_state_dict(reference.state_dict())
    p.grad = q.grad.numpy().copy()
    optimizer.step()
    reference.step()
    np.testing.assert_allclose(p.data, q.detach().numpy(), rtol=1e-12)


SCHEDULES = [
    lambda s, o: s.LambdaLR(o, lambda epoch: 1 / (1 + epoch)),
    lambda s, o: s.LambdaLR(o, [lambda epoch: 0.9**epoch, lambda epoch: epoch / 3]),
    lambda s, o: s.StepLR(o, 4),
    lambda s, o: s.MultiStepLR(o, [7, 3, 7], gamma=0.5),
    lambda s, o: s.ExponentialLR(o, 0.9),
    lambda s, o: s.ConstantLR(o),
    lambda s, o: s.LinearLR(o),
    lambda s, o: s.LinearLR(o, 1.0, 0.1, 12),
    lambda s, o: s.PolynomialLR(o, 12, 2.0),
    lambda s, o: s.CosineAnnealingLR(o, 15, 0.01),
    lambda s, o: s.CosineAnnealingWarmRestarts(o, 4),
    lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.01),
    lambda s, o: s.OneCycleLR(o, 0.5, 25),
    lambda s, o: s.OneCycleLR(o, [0.5, 2.0], 25, anneal_strategy="linear", cycle_momentum=False),
    lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1), s.CosineAnnealingLR(o, 20)], [5]),
    lambda s, o: s.ReduceLROnPlateau(o, patience=1, cooldown=2, min_lr=[1e-3, 0]),
    lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 0, threshold=0.3, threshold_mode="abs"),
    lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 2, threshold=0.2),
]


@pytest.mark.parametrize("name", ["SGD", "Adam"])
@pytest.mark.parametrize("make", SCHEDULES)
def test_schedule(make, name):
    def settings_by_step(library, parameter):
        groups = [{"params": [parameter()], "lr": lr} for lr in (0.1, 0.7)]
        optimizer = getattr(library.optim, name)(groups)
        schedule = make(library.optim.lr_scheduler, optimizer)
        seen = []
        for metric in np.random.default_rng(0).random(25):
            for group in optimizer.param_groups:
                seen += [group["lr"], *group.get("betas", [group.get("momentum")])]
            optimizer.step()
            schedule.step(*[metric] * ("Plateau" in type(schedule).__name__))
        return seen

    ours = settings_by_step(pad, lambda: pad.Parameter(0.0))
    theirs = settings_by_step(torch, lambda: torch.zeros(1, requires_grad=True))
    np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-15)
