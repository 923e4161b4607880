"""Sparse lookups, bags and their optimizers beside PyTorch's."""

import numpy as np
import pytest

import parallel_ad as pad

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.3, "lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 1e-2}),
    ("SparseAdam", {}),
    ("SparseAdam", {"lr": 0.1, "betas": (0.5, 0.7), "eps": 1e-2, "maximize": True}),
]


def as_mode(function, compiled):
    return pad.jit(function) if compiled else function


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_trajectories(name, settings, compiled):
    rng = np.random.default_rng(0)
    ours = pad.nn.Embedding(30, 5, padding_idx=3, sparse=True, dtype=float)
    theirs = torch.nn.Embedding.from_pretrained(
        torch.tensor(ours.weight.data), freeze=False, padding_idx=3, sparse=True
    )
    optimizer = getattr(pad.optim, name)(ours.parameters(), **settings)
    reference = getattr(torch.optim, name)(theirs.parameters(), **settings)

    def passes(table, left, right):
        ((table(left) * table(right)).sum(axis=-1) ** 2).mean().backward()
        (table(left[:, 0] // 2) ** 3).sum().backward()

    step = as_mode(lambda *batch: (passes(ours, *batch), optimizer.step()), compiled)
    for _ in range(6):
        left, right = rng.integers(12, size=(4, 1)), rng.integers(30, size=(4, 3))
        step(left, right)
        passes(theirs, torch.tensor(left), torch.tensor(right))
        reference.step(), reference.zero_grad()
        np.testing.assert_allclose(ours.weight.data, theirs.weight.detach(), rtol=1e-9, atol=1e-12)
    for key, value in reference.state_dict()["state"].get(0, {}).items():
        value = value.to_dense() if key == "momentum_buffer" else value
        np.testing.assert_allclose(optimizer.state_dict()["state"][0][key], value, atol=1e-9)


@pytest.mark.parametrize("name", ["Adagrad", "SparseAdam"])
def test_training_goes_on_from_pytorchs_state(name):
    theirs, rows = torch.nn.Embedding(6, 3, sparse=True), np.array([1, 4, 1])
    reference = getattr(torch.optim, name)(theirs.parameters(), lr=0.1)

    def step(table, optimizer, rows):
        (table(rows) ** 2).sum().backward()
        optimizer.step(), optimizer.zero_grad()

    step(theirs, reference, torch.tensor(rows))
    ours = pad.nn.Embedding(6, 3, sparse=True)
    optimizer = getattr(pad.optim, name)(ours.parameters())
    ours.load_state_dict(theirs.state_dict(), layout="torch")
    optimizer.load_state_dict(reference.state_dict(), layout="torch")
    step(theirs, reference, torch.tensor(rows)), step(ours, optimizer, rows)
    np.testing.assert_allclose(ours.weight.data, theirs.weight.detach(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("mode", "offsets", "options"),
    [
        *((mode, None, {}) for mode in ("sum", "mean", "max")),
        *((mode, [0, 0, 2, 3, 9, 12], {"padding_idx": -2}) for mode in ("sum", "mean", "max")),
        ("sum", [0, 5, 5, 12], {"include_last_offset": True, "per_sample_weights": True}),
    ],
)
def test_bags(mode, offsets, options, sparse, compiled):
    rng = np.random.default_rng(1)
    arrays = rng.standard_normal((7, 3)), rng.standard_normal(12)
    indices = np.array([1, 6, 5, 0, 0, 5, 2, 3, 1, 4, 6, 6]).reshape(-1 if offsets else (4, 3))

    def loss(function, table, factors, indices, offsets, sparse):
        own = options | ({"per_sample_weights": factors} if "per_sample_weights" in options else {})
        bags = function(indices, table, offsets, mode=mode, sparse=sparse, **own)
        (bags**3).sum().backward()
        return bags.detach()

    ours, theirs = map(pad.Parameter, arrays), [torch.tensor(x, requires_grad=True) for x in arrays]
    table, factors = ours
    found = as_mode(loss, compiled)(
        pad.nn.embedding_bag, table, factors, indices, offsets and np.array(offsets), sparse
    )
    given = torch.tensor(indices), offsets and torch.tensor(offsets)
    np.testing.assert_allclose(
        found, loss(torch.nn.functional.embedding_bag, *theirs, *given, False)
    )
    assert isinstance(table.grad, pad.SparseGradient) == sparse
    np.testing.assert_allclose(table.grad, theirs[0].grad)
    if "per_sample_weights" in options:
        np.testing.assert_allclose(factors.grad, theirs[1].grad)
