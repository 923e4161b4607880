"""An eager pass overlaps the nodes of ordinary models, where that repays handing the GIL around."""

import numpy as np
import pytest
from many_cores import check_same_bits, jobs_of

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime.tasks import gil_enabled

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="Without C, tiles are Python tasks too.")
MODELS = {
    "convolutional": lambda: ([nn.Conv2d(64, 64, 3, padding=1) for _ in range(3)], (8, 64, 16, 16)),
    "transformer": lambda: ([nn.TransformerEncoderLayer(256, 4, 1024, 0.0)], (64, 16, 256)),
    "dense": lambda: ([nn.Linear(256, 256) for _ in range(4)], (256, 256)),
}


def pass_of(name):
    layers, shape = MODELS[name]()
    model, x = nn.Sequential(*layers), np.random.default_rng(0).standard_normal(shape, np.float32)

    def call():
        model.zero_grad()
        model(x).sum().backward()
        return [p.grad for p in model.parameters()]

    return call


@pytest.mark.parametrize("name", MODELS)
def test_nodes_overlap_on_few_workers(name):
    check_same_bits(call := pass_of(name))
    assert any(job.in_python for job in jobs_of(call, workers=2))
    if gil_enabled():
        assert not any(job.in_python for job in jobs_of(call, workers=64))


def test_a_sum_that_overflows_in_a_shared_commit_changes_no_gradient():
    small, large = pad.Parameter(np.ones(3, "f4")), pad.Parameter(np.zeros(1 << 20, "f4"))
    scale = np.ones(1 << 20, "f4")
    scale[-1] = 3e38
    (small.sum() + large @ scale).backward()
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        (small.sum() + large @ scale).backward()
    assert (small.grad == 1).all() and (large.grad == scale).all()
