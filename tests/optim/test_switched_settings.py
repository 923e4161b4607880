"""Settings that are switched on and off in the middle of a run."""

import numpy as np
import pytest

import parallel_ad as pad

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("clip", [None, 100], ids=["native", "numpy"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("momenta", [[0, 0, 0.9, 0.9], [0.9, 0.9, 0, 0, 0.9, 0.9]])
def test_momentum_begins_and_pauses_as_in_pytorch(momenta, sparse, clip):
    table = pad.nn.Embedding(3, 2, sparse=sparse, dtype=float)
    weight = torch.tensor(table.weight.data.copy(), requires_grad=True)
    ours = pad.optim.SGD(table.parameters(), 0.1, dampening=0.5)
    theirs = torch.optim.SGD([weight], 0.1, dampening=0.5)
    for momentum in momenta:
        ours.param_groups[0]["momentum"] = theirs.param_groups[0]["momentum"] = momentum
        (table([0, 2]) ** 2).sum().backward()
        ours.step(clip_value=clip)
        theirs.zero_grad()
        (weight[[0, 2]] ** 2).sum().backward()
        theirs.step()
        np.testing.assert_allclose(table.weight.data, weight.detach(), rtol=1e-12)
